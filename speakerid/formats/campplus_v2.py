"""The calibration that was fitted for CAM++ fused with the pretrained model of format 2."""

from pathlib import Path
from typing import Any

from speakerid.formats import archive, model_v2

CALIBRATION_PATH = Path(__file__).parents[1] / "assets" / "campplus-calibration.zip"


def read_campplus_calibration() -> dict[str, Any]:
    """Return the content tree of the packaged calibration."""
    with CALIBRATION_PATH.open("rb") as file:
        return model_v2.translate(archive.read(file, CALIBRATION_PATH)[1])["calibration"]
