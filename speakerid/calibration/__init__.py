"""Calibration: from scores and quality measures to LLRs and thresholds."""

from typing import Any

from speakerid.calibration.model import MlpCalibration
from speakerid.calibration.network import NetworkCalibration

CALIBRATIONS: dict[str, Any] = {"mlp": MlpCalibration, "network": NetworkCalibration}
"""The calibration classes that a model file can hold, by the tags of their records."""
