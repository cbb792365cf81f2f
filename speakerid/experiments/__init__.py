"""Training, scoring and evaluating a grid of systems, with cached intermediate results."""

from speakerid.experiments.runner import Experiment, run_experiment

__all__ = ["Experiment", "run_experiment"]
