"""A system's training metadata, and text descriptions of a system."""

from dataclasses import dataclass

from speakerid.scoring.calibration import Calibration
from speakerid.scoring.decisions import UNCALIBRATED_ADVICE
from speakerid.scoring.description import describe_fusion, summarize_fusion
from speakerid.scoring.fusion import Fusion

MIN_SPEAKERS_TO_CALIBRATE = 20  # A smaller corpus has too few speakers for a held-out set.


@dataclass(frozen=True)
class Training:
    """The data on which a system was trained."""

    recordings: int
    speakers: int
    speech_seconds: float
    augmented: bool
    seed: int


def format_summary(
    fusion: Fusion, calibration: Calibration | None, training: Training | None, credit: str
) -> str:
    """Return a multi-line summary of a system's settings, training data and calibration."""
    lines = summarize_fusion(fusion)
    if training:
        lines.append(_format_training(training))
    if calibration:
        lines.append(_format_calibration(calibration))
    else:
        lines.append(f"The model is not calibrated: {UNCALIBRATED_ADVICE}")
        if training and training.speakers < MIN_SPEAKERS_TO_CALIBRATE:
            lines.append(
                f"With at least {MIN_SPEAKERS_TO_CALIBRATE} labelled speakers, "
                "training also calibrates the model"
            )
    if credit:
        lines.append(credit)
    return "\n".join(lines)


def format_score_label(fusion: Fusion, training: Training | None, fingerprint: bytes) -> str:
    """Return the line that identifies a model in the header of a score file."""
    settings = describe_fusion(fusion)
    size_note = f"{settings['streams']} x {settings['components']} components"
    training_note = f", trained on {training.recordings:,} recordings" if training else ""
    return f"{settings['method']}, {size_note}{training_note} (fingerprint {fingerprint.hex()[:8]})"


def _format_training(training: Training) -> str:
    return (
        f"Trained on {training.recordings:,} recordings of "
        f"{training.speakers or 'unlabelled'} speakers, "
        f"{training.speech_seconds / 60:,.1f} minutes of speech, "
        f"{'with' if training.augmented else 'without'} augmentation"
    )


def _format_calibration(calibration: Calibration) -> str:
    description = calibration.describe()
    llr_note = "" if calibration.has_llrs else "; it gives decisions, but no LLRs"
    return (
        f"Calibrated on {description['targets']:,} target and "
        f"{description['nontargets']:,} nontarget trials, "
        f"which measure false-accept rates down to {description['lowest_far']:.2g}{llr_note}"
    )
