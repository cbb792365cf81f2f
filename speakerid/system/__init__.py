"""A trained system: VAD, streams and calibration, saved as one model file."""

from speakerid.system.description import MIN_SPEAKERS_TO_CALIBRATE, Training
from speakerid.system.loading import PRETRAINED_MODEL_PATH, load
from speakerid.system.recognition import AudioOrVoiceprint, Channel
from speakerid.system.system import System

__all__ = [
    "MIN_SPEAKERS_TO_CALIBRATE",
    "PRETRAINED_MODEL_PATH",
    "AudioOrVoiceprint",
    "Channel",
    "System",
    "Training",
    "load",
]
