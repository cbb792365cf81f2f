"""Enrollment checks, which reject recordings that belong to another speaker.

Every decision uses a calibrated LLR or a false-accept rate, so it holds for any model. The result
does not depend on the order of the recordings.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from speakerid.errors import AudioError, Remedy
from speakerid.scoring.decisions import Criterion, Gallery, Probe
from speakerid.scoring.fusion import Fusion
from speakerid.scoring.stats import RecordingStats, SpeakerModels, SpeakerStats
from speakerid.system import System

MIN_SPEECH_SECONDS = 1.0  # Shorter audio may be a false positive of the VAD, such as a cough.
# A recording with a lower LLR is rejected. benchmarks/enrollment.py measures the error rates.
MISMATCH_LLR = -1.5
# The score of a single word depends on its text as much as on its speaker, so it is less reliable.
SHORT_CLIP_SECONDS, SHORT_CLIP_MISMATCH_LLR = 1.5, -3.0
WARNING_LLR = -0.5
MAX_SEED_RECORDINGS = 12  # The longest recordings, which are scored in all pairs.
MAX_GROWTH_ITERATIONS = 3
MAJORITY_DURATION_RATIO = 2

FORCE_REMEDY = Remedy("force", "to enroll it anyway", True)


@dataclass(eq=False)
class CandidateRecording:
    """A recording to enroll, with the outcome of its checks."""

    fusion: Fusion
    recording: RecordingStats
    error: AudioError | None = None
    warning: str | None = None

    @property
    def stats(self) -> SpeakerStats:
        """The sufficient statistics of the recording."""
        return self.recording.stats

    @cached_property
    def model(self) -> SpeakerModels:
        """The speaker model of this recording alone, as a batch of one."""
        return self.fusion.model(self.stats)

    @cached_property
    def probe(self) -> SpeakerModels:
        """The recording prepared as the test utterance of a trial."""
        return self.fusion.probe(self.stats, self.model)

    def reject(self, cause: str, code: str = "other-speaker") -> None:
        """Set `error` to an `AudioError` with the rejection reason `cause` and `code`."""
        self.error = AudioError(f"{self.recording.name}: {cause}", code, remedy=FORCE_REMEDY)
        self.error.file = self.recording.name


def compute_llr(system: System, model: SpeakerModels, probe: SpeakerModels) -> float:
    """Compute the LLR of one trial. `system` must have LLRs."""
    assert system.calibration
    return system.calibration.to_llr(system.fusion.score(model, probe)).item()


class SpeakerCheck:
    """Checks the new recordings of one speaker, and sets `error` on those that fail.

    Parameters
    ----------
    system
        The database's model. Without LLRs, recordings are not compared with each other.
    name
        The speaker's name.
    enrolled_stats
        The summed statistics of the speaker's enrolled recordings; empty for a new speaker.
    candidates
        The new recordings, without duplicates.
    """

    def __init__(
        self,
        system: System,
        name: str,
        enrolled_stats: SpeakerStats,
        candidates: Iterable[CandidateRecording],
    ) -> None:
        self.name = name
        self.is_new = not enrolled_stats.seconds
        self._system = system
        self._fusion = system.fusion
        self._enrolled_stats = enrolled_stats
        self.warnings: list[str] = []
        self._has_llrs = system.score_kind == "llr"
        self._candidates = sorted(
            candidates, key=lambda candidate: (-candidate.stats.seconds, candidate.recording.digest)
        )

    @property
    def accepted(self) -> list[CandidateRecording]:
        """The candidates that no check has rejected, longest first."""
        return [candidate for candidate in self._candidates if not candidate.error]

    def check_consistency(self) -> None:
        """Reject recordings whose LLR against the speaker's other recordings is too low.

        See `_apply_thresholds` for the thresholds. All recordings of a new speaker are rejected
        unless `_has_majority` is true. Does nothing if the model has no LLRs.
        """
        if not (self._has_llrs and self._candidates):
            return
        if not self.is_new:
            self._compare_with_enrolled()
        if len(self.accepted) > 1:
            self._compare_with_each_other()
        if self.is_new and not self._has_majority():
            for candidate in self.accepted:
                candidate.reject(
                    f"the recordings given for {self.name} are of different speakers, "
                    "and none has a majority"
                )

    def check_against_gallery(
        self, gallery: Gallery, warning_criterion: Criterion, rejection_criterion: Criterion | None
    ) -> None:
        """Check `gallery` for a duplicate of a new speaker, then for mislabelled recordings.

        A duplicate that meets `warning_criterion` adds a warning. If it also meets
        `rejection_criterion`, all recordings of the new speaker are rejected instead.
        """
        duplicate = None
        if self.is_new and self.accepted:
            pooled_probe = Probe(self._build_probe(self.accepted))
            duplicate = gallery.identify(pooled_probe, warning_criterion).speaker
        if duplicate is None:
            self._compare_with_competitors(gallery)
        elif rejection_criterion and gallery.identify(pooled_probe, rejection_criterion):
            for candidate in self.accepted:
                candidate.reject(f"is identified as {duplicate}, who is already enrolled")
        else:
            self.warnings.append(
                f"{self.name}: may be the same speaker as {duplicate}; if so, merge them"
            )

    def check_duration(self) -> None:
        """Reject the candidates if their total speech is shorter than `MIN_SPEECH_SECONDS`.

        Candidates that match the speaker's enrolled model are exempt.
        """
        accepted = self.accepted
        seconds = _sum_seconds(accepted)
        if not accepted or seconds >= MIN_SPEECH_SECONDS:
            return
        if not self.is_new and (not self._has_llrs or self._compute_pooled_llr(accepted) > 0):
            return
        for candidate in accepted:
            candidate.reject(
                f"too little speech to enroll {self.name}: {seconds:.2f} s in total; "
                f"expected at least {MIN_SPEECH_SECONDS:g} s",
                "no-speech",
            )

    def build_model(self, candidates: Sequence[CandidateRecording]) -> SpeakerModels:
        """Build the model of the enrolled recordings together with `candidates`."""
        stats = (candidate.stats for candidate in candidates)
        return self._fusion.model(sum(stats, self._enrolled_stats))

    def _build_probe(self, candidates: Sequence[CandidateRecording]) -> SpeakerModels:
        """Build one probe from the pooled speech of `candidates`."""
        if len(candidates) == 1:
            return candidates[0].probe
        stats = (candidate.stats for candidate in candidates)
        return self._fusion.probe(sum(stats, self._fusion.empty))

    @cached_property
    def _enrolled_model(self) -> SpeakerModels:
        """The speaker model of the enrolled recordings, without any new recording."""
        return self.build_model([])

    def _compute_pooled_llr(self, candidates: Sequence[CandidateRecording]) -> float:
        """Return the LLR of the pooled speech of `candidates` against the enrolled model."""
        return compute_llr(self._system, self._enrolled_model, self._build_probe(candidates))

    def _compare_with_enrolled(self) -> None:
        """Reject the candidates that do not match the enrolled model.

        The model excludes all candidates, so a majority of impostor clips cannot bias it.
        """
        for candidate in self.accepted:
            self._apply_thresholds(candidate, self._compute_pooled_llr([candidate]))
        accepted = self.accepted
        # Short clips that pass individually may fall below `MISMATCH_LLR` when pooled.
        if len(accepted) > 1 and _sum_seconds(accepted) >= SHORT_CLIP_SECONDS:
            pooled_llr = self._compute_pooled_llr(accepted)
            if pooled_llr < MISMATCH_LLR:
                for candidate in accepted:
                    self._reject_mismatch(candidate, pooled_llr)

    def _compare_with_competitors(self, gallery: Gallery) -> None:
        """Reject each recording that is identified as another speaker.

        The recording must also score higher against that speaker than against `self.name`.
        Otherwise, false accepts in `gallery` would cause correct recordings to be rejected.
        """
        accepted, criterion = self.accepted, Criterion()
        if self.is_new and len(accepted) < 2:
            return
        for recording in accepted:
            probe = Probe(recording.probe)
            result = gallery.identify(probe, criterion)
            if result.speaker in (None, self.name):
                continue
            other_recordings = [other for other in accepted if other is not recording]
            model = self.build_model(other_recordings) if self.is_new else self._enrolled_model
            target_gallery = replace(gallery, names=[self.name], models=model)
            target_score = target_gallery.identify(probe, criterion).candidates[0].ranking_score
            competitor_score = result.candidates[0].ranking_score
            if competitor_score > target_score:
                recording.reject(f"is identified as {result.speaker}, not as {self.name}")

    def _compare_with_each_other(self) -> None:
        """Cluster the mutually matching candidates, and check the others against that cluster.

        Each iteration adds the candidates that have a positive LLR against the cluster's model.
        """
        cluster = self._find_seed_cluster() if self.is_new else []
        llrs: dict[CandidateRecording, float] = {}
        for _ in range(MAX_GROWTH_ITERATIONS):
            remaining = [candidate for candidate in self.accepted if candidate not in cluster]
            if not remaining:
                return
            model = self.build_model(cluster)
            llrs = {
                candidate: compute_llr(self._system, model, candidate.probe)
                for candidate in remaining
            }
            matches = [candidate for candidate, llr in llrs.items() if llr > 0]
            if not matches:
                break
            cluster += matches
        for candidate, llr in llrs.items():
            self._apply_thresholds(candidate, llr)

    def _find_seed_cluster(self) -> list[CandidateRecording]:
        """Return the initial cluster: the recording with the most matches, and its matches.

        All pairs of the `MAX_SEED_RECORDINGS` longest recordings are scored. A pair matches if its
        LLR is positive.
        """
        assert self._system.calibration
        seeds = self.accepted[:MAX_SEED_RECORDINGS]
        models = self._fusion.empty_model.stack((seed.model for seed in seeds), len(seeds))
        trials_by_probe = (self._fusion.score(models, seed.probe) for seed in seeds)
        is_match = np.array(
            [self._system.calibration.to_llr(trials) > 0 for trials in trials_by_probe]
        )
        np.fill_diagonal(is_match, True)
        center_index = is_match.sum(axis=1).argmax()  # Ties select the longest recording.
        return [seeds[index] for index in np.flatnonzero(is_match[center_index])]

    def _has_majority(self) -> bool:
        """Return whether the accepted candidates are the majority.

        They are if they outnumber the rejected candidates, or have at least
        `MAJORITY_DURATION_RATIO` times their speech duration.
        """
        accepted = self.accepted
        rejected = [candidate for candidate in self._candidates if candidate.error]
        if len(accepted) > len(rejected):
            return True
        return _sum_seconds(accepted) >= MAJORITY_DURATION_RATIO * _sum_seconds(rejected)

    def _apply_thresholds(self, candidate: CandidateRecording, llr: float) -> None:
        """Reject `candidate` if `llr` < `MISMATCH_LLR`, or warn if `llr` < `WARNING_LLR`.

        A recording shorter than `SHORT_CLIP_SECONDS` is rejected below `SHORT_CLIP_MISMATCH_LLR`
        instead, and gets no warning.
        """
        is_short = candidate.stats.seconds < SHORT_CLIP_SECONDS
        if llr < (SHORT_CLIP_MISMATCH_LLR if is_short else MISMATCH_LLR):
            self._reject_mismatch(candidate, llr)
        elif llr < WARNING_LLR and not is_short:
            candidate.warning = (
                f"{candidate.recording.name}: matches the other recordings of {self.name} poorly "
                f"(LLR {llr:.1f}; expected at least {WARNING_LLR:g})"
            )

    def _reject_mismatch(self, candidate: CandidateRecording, llr: float) -> None:
        candidate.reject(f"does not match the other recordings of {self.name} (LLR {llr:.1f})")


def _sum_seconds(candidates: Iterable[CandidateRecording]) -> float:
    return sum(candidate.stats.seconds for candidate in candidates)
