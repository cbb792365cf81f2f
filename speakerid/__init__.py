"""Speaker recognition with Gaussian mixtures."""

# Names load on first use, so that a program pays only for the libraries that it needs.
lazy from importlib import metadata

lazy from speakerid.archive import ArchiveIndex
lazy from speakerid.checking import check
lazy from speakerid.data.recordings import Recording, read_recordings
lazy from speakerid.data.scores import read_scores
lazy from speakerid.data.split import split_trials
lazy from speakerid.data.trials import Trials, read_trials
lazy from speakerid.errors import AudioError, SpeakerIdError, SpeakerIdWarning
lazy from speakerid.evaluation import evaluate
lazy from speakerid.experiments import run_experiment
lazy from speakerid.features.frontend import Frontend
lazy from speakerid.gmm.estimator import GaussianMixture
lazy from speakerid.speakers import SpeakerDatabase
lazy from speakerid.system import System, load
lazy from speakerid.timelines.reading import read_timeline
lazy from speakerid.timelines.timeline import Segment, Timeline
lazy from speakerid.training import train

__all__ = [
    "ArchiveIndex",
    "AudioError",
    "Frontend",
    "GaussianMixture",
    "Recording",
    "Segment",
    "SpeakerDatabase",
    "SpeakerIdError",
    "SpeakerIdWarning",
    "System",
    "Timeline",
    "Trials",
    "check",
    "evaluate",
    "load",
    "read_recordings",
    "read_scores",
    "read_timeline",
    "read_trials",
    "run_experiment",
    "split_trials",
    "train",
]


def __getattr__(name: str) -> str:
    if name == "__version__":
        return metadata.version(__name__)
    raise AttributeError(f"module 'speakerid' has no attribute {name!r}")
