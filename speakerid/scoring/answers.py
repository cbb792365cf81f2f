"""The results of `verify`, `identify` and `compare`, with their text and JSON formats."""

from dataclasses import asdict, dataclass, fields
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Answer:
    """The fields that `Decision` and `Identification` share.

    Attributes
    ----------
    file
        The name of the test recording.
    threshold
        The decision threshold of this trial: an LLR if the model has LLRs, otherwise a score.
    score_threshold
        The `threshold` argument, which is compared with the score. None if it was omitted.
    extrapolated
        Whether the false-accept rate is below the lowest that the calibration measured.
    speech_seconds
        The duration of speech in the test recording.
    narrowband
        Whether the trial was scored in the telephone band.
    warnings
        The warnings issued for this recording.
    """

    file: str
    threshold: float | None
    score_threshold: float | None = None
    extrapolated: bool
    speech_seconds: float
    narrowband: bool
    warnings: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible data."""
        return asdict(self)

    def _format_summary(self, outcome: str, trial: Decision | Candidate) -> str:
        """Return one line with the file, the outcome, the score or LLR, and the threshold."""
        details = [self._format_score_or_llr(trial)]
        if self.score_threshold is not None:
            details.append(f"threshold {self.score_threshold:.2f}")
        elif self.threshold is not None:
            decimals = 2 if trial.llr is None else 1
            details.append(f"threshold {self.threshold:.{decimals}f}")
        details.append(f"{self.speech_seconds:.1f} s of speech")
        if self.narrowband:
            details.append("telephone band")
        return f"{self.file}: {outcome} ({', '.join(details)})"

    def _format_score_or_llr(self, trial: Decision | Candidate) -> str:
        """Format the score or the LLR, whichever was compared with the threshold."""
        if trial.llr is None or self.score_threshold is not None:
            return f"score {trial.score:.2f}"
        return f"LLR {trial.llr:.1f}"


@dataclass(frozen=True, kw_only=True)
class Decision(Answer):
    """The result of one verification trial. It is truthy if the trial is accepted.

    Attributes
    ----------
    score
        The fused score before calibration.
    llr
        The calibrated natural-log likelihood ratio, or None if the model has no LLRs.
    accepted
        Whether the trial is accepted. None without a calibration or a threshold.
    """

    score: float
    llr: float | None
    accepted: bool | None

    @property
    def is_decided(self) -> bool:
        """Whether a decision was made: `accepted` is not None."""
        return self.accepted is not None

    def __bool__(self) -> bool:
        return bool(self.accepted)

    def __str__(self) -> str:
        outcome = {True: "accepted", False: "rejected", None: "no decision"}[self.accepted]
        return self._format_summary(outcome, self)


@dataclass(frozen=True)
class Candidate:
    """An enrolled speaker with the score and the LLR of the test recording."""

    speaker: str
    score: float
    llr: float | None

    @property
    def ranking_score(self) -> float:
        """The value by which candidates are ranked: `llr`, or `score` if `llr` is None."""
        return self.score if self.llr is None else self.llr


@dataclass(frozen=True, kw_only=True)
class Identification(Answer):
    """The result of an identification. The threshold and band are those of the best candidate.

    Attributes
    ----------
    speaker
        The identified speaker. None for an unknown speaker, or if there is no threshold.
    candidates
        The best-scoring enrolled speakers, in descending order.
    """

    speaker: str | None
    candidates: tuple[Candidate, ...]

    @property
    def is_decided(self) -> bool:
        """Whether a threshold or `closed_set` produced a decision."""
        return self.speaker is not None or self.threshold is not None

    def as_decision(self) -> Decision:
        """Convert to the verification result of the best candidate."""
        best_candidate = self.candidates[0]
        shared_fields = {field.name: getattr(self, field.name) for field in fields(Answer)}
        accepted = bool(self) if self.is_decided else None
        return Decision(
            score=best_candidate.score, llr=best_candidate.llr, accepted=accepted, **shared_fields
        )

    def __bool__(self) -> bool:
        return self.speaker is not None

    def __str__(self) -> str:
        outcome = (self.speaker or "unknown") if self.is_decided else "no decision"
        lines = [self._format_summary(outcome, self.candidates[0])]
        if len(self.candidates) > 1 or not self.is_decided:
            for candidate in self.candidates:
                lines.append(f"  {candidate.speaker}: {self._format_score_or_llr(candidate)}")
        return "\n".join(lines)
