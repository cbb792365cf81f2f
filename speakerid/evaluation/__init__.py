"""Detection metrics, confidence intervals, tables, plots and reports."""

from speakerid.evaluation.api import Evaluation, evaluate
from speakerid.evaluation.results import Comparison, compare

__all__ = ["Comparison", "Evaluation", "compare", "evaluate"]
