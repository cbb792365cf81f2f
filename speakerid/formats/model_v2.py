"""Translation of a model of format 2 to the current format."""

from typing import Any

# The start of the fingerprint of the pretrained model that was released in format 2.
PRETRAINED_FINGERPRINT = bytes.fromhex("3750d169431881d5")
PRETRAINED_MODEL_COMMAND = "git show 988443d:speakerid/starter.sid > old.sid"


def translate(tree: dict[str, Any]) -> dict[str, Any]:
    """Return `tree` with ``kind="mlp"`` added to its calibration, if it has one."""
    calibration = tree["calibration"]
    if calibration:
        calibration = {"kind": "mlp"} | calibration
    return tree | {"calibration": calibration}
