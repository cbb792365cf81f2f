"""Assessment of the duration and variety of a speaker's enrolled speech."""

from dataclasses import dataclass

MIN_ENROLLMENT_SECONDS = 10
RECOMMENDED_ENROLLMENT_SECONDS = 30


@dataclass(frozen=True)
class Sufficiency:
    """An assessment of a speaker's enrolled speech.

    Attributes
    ----------
    speech_seconds
        The total duration of speech.
    enough_speech
        Whether `speech_seconds` is at least 10.
    advice
        Recommendations to improve recognition, most effective first.
    """

    speech_seconds: float
    enough_speech: bool
    advice: tuple[str, ...]

    def __str__(self) -> str:
        verdict = "enough" if self.enough_speech else "not enough"
        return "; ".join([f"{self.speech_seconds:.1f} s of speech is {verdict}", *self.advice])


def assess_sufficiency(seconds: float, recording_count: int, is_narrowband: bool) -> Sufficiency:
    """Assess a speaker with `seconds` of speech in `recording_count` recordings.

    The speech is sufficient from `MIN_ENROLLMENT_SECONDS`. Advice is added below
    `RECOMMENDED_ENROLLMENT_SECONDS`, for a single recording, and if `is_narrowband`.
    """
    advice = []
    if seconds < RECOMMENDED_ENROLLMENT_SECONDS:
        advice.append(_format_duration_advice(seconds))
    if recording_count == 1:
        advice.append("add a recording from another day or microphone")
    if is_narrowband:
        advice.append("the enrollment is telephone-band; add wideband audio for wideband tests")
    return Sufficiency(round(seconds, 2), seconds >= MIN_ENROLLMENT_SECONDS, tuple(advice))


def format_duration_warning(seconds: float) -> str:
    """Format the warning for a speaker with less than `MIN_ENROLLMENT_SECONDS` of speech."""
    return f"has only {seconds:.1f} s of speech; {_format_duration_advice(seconds)}"


def _format_duration_advice(seconds: float) -> str:
    if seconds < MIN_ENROLLMENT_SECONDS:
        return (
            f"add speech to reach at least {MIN_ENROLLMENT_SECONDS} s, "
            f"preferably {RECOMMENDED_ENROLLMENT_SECONDS} s"
        )
    return f"add speech to reach the recommended {RECOMMENDED_ENROLLMENT_SECONDS} s"
