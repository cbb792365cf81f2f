"""Enrollment: accumulating recordings, checking them, storing them, and reporting the outcome."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import batched, chain, islice
from typing import Any

import numpy as np

from speakerid.errors import AudioError, SpeakerIdError, format_truncated_list, warn
from speakerid.features.utterance import MAX_CLIPPED_FRACTION
from speakerid.formats.database import StoredRecording, Tables, compute_recording_id
from speakerid.parallel import Workers, limit_blas_threads
from speakerid.scoring.decisions import Criterion, Gallery
from speakerid.scoring.packing import pack_stats
from speakerid.scoring.stats import RecordingStats
from speakerid.speakers.checks import CandidateRecording, SpeakerCheck
from speakerid.speakers.excerpts import Excerpt
from speakerid.speakers.names import check_new_name
from speakerid.speakers.store import SpeakerStore
from speakerid.speakers.sufficiency import MIN_ENROLLMENT_SECONDS, format_duration_warning
from speakerid.system import System

MAX_BATCH_RECORDINGS = 200  # The statistics of this many recordings are checked together.
# The probability that one call wrongly rejects a new speaker as a duplicate of an enrolled one.
DUPLICATE_FAR = 0.001

Accumulated = tuple[Excerpt, RecordingStats] | AudioError


@dataclass
class Enrollment:
    """The outcome of enrolling one speaker.

    Attributes
    ----------
    speaker
        The speaker's name.
    is_new
        Whether the name was not enrolled before.
    added, repeated
        The numbers of added recordings and of ignored duplicates.
    speech_seconds, total_seconds
        The duration of the added speech, and the total including earlier enrollments.
    recordings
        The ids of the added recordings.
    left_out, codes, errors
        The message, the error code and the exception of each skipped recording.
    warnings
        Problems that did not prevent enrollment.
    """

    speaker: str
    is_new: bool = True
    added: int = 0
    repeated: int = 0
    speech_seconds: float = 0
    total_seconds: float = 0
    recordings: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    codes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[SpeakerIdError] = field(default_factory=list, repr=False, compare=False)

    @property
    def has_failed(self) -> bool:
        """Whether every recording was skipped."""
        return not (self.added or self.repeated)

    def add_error(self, error: SpeakerIdError) -> None:
        """Append the error of a skipped recording."""
        self.errors.append(error)
        self.left_out.append(str(error))
        self.codes.append(error.code)

    def make_error(self) -> AudioError:
        """Combine `errors` into one `AudioError`.

        If `errors` contains a single `AudioError`, that error is returned unchanged.
        """
        first_error = self.errors[0]
        if len(self.errors) == 1 and isinstance(first_error, AudioError):
            return first_error
        causes = format_truncated_list([error.cause for error in self.errors], max_count=3)
        message = f"cannot enroll {self.speaker}: {causes}"
        return AudioError(message, first_error.code, remedy=first_error.remedy)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields except `errors` as JSON-compatible data."""
        names = [attribute.name for attribute in fields(self) if attribute.compare]
        values = {name: getattr(self, name) for name in names}
        values["speech_seconds"] = round(self.speech_seconds, 2)
        values["total_seconds"] = round(self.total_seconds, 2)
        return values

    def __str__(self) -> str:
        if self.has_failed:
            causes = format_truncated_list(self.left_out, max_count=3)
            return f"cannot enroll {self.speaker}: {causes}"
        noun = "recording" if self.added == 1 else "recordings"
        added_note = f"{self.speech_seconds:.1f} s of speech from {self.added} {noun}"
        repeated_note = f"; {self.repeated} already enrolled" if self.repeated else ""
        if self.is_new:
            return f"{self.speaker}: enrolled with {added_note}{repeated_note}"
        total_note = f"now {self.total_seconds:.1f} s"
        return f"{self.speaker}: already enrolled; added {added_note}, {total_note}{repeated_note}"


@dataclass
class _PendingSpeaker:
    """The recordings of one speaker that are checked and stored together."""

    report: Enrollment
    excerpts: dict[CandidateRecording, Excerpt]
    digest_counts: Counter[bytes]
    """The number of occurrences of each recording in the input, by digest."""
    check: SpeakerCheck
    is_last: bool
    """Whether the speaker has no recordings in a later batch."""


@dataclass
class Enroller:
    """Enrolls speakers in batches of bounded size, with one transaction per speaker and batch.

    Attributes
    ----------
    store
        The database to write.
    force
        Enroll recordings that fail a check, with a warning.
    is_migration
        The speakers come from another database, so neither names nor recordings are checked.
    """

    store: SpeakerStore
    force: bool = False
    is_migration: bool = False

    def enroll(
        self,
        speakers: Mapping[str, Sequence[Excerpt | AudioError]],
        jobs: int | None = None,
        on_done: Callable[[Enrollment], object] | None = None,
    ) -> list[Enrollment]:
        """Enroll the excerpts of each name in `speakers`, and return one report per speaker.

        An `AudioError` among the excerpts is reported as a skipped recording. `jobs` is the number
        of cores. `on_done` is called with each report once its speaker is stored.
        """
        excerpts = list(chain.from_iterable(speakers.values()))
        accumulate = partial(_try_accumulate, self.store.system, self.force or self.is_migration)
        results = Workers(jobs).map(accumulate, excerpts, batch=4, fork=True)
        duplicate_criterion = Criterion(DUPLICATE_FAR).split_across_trials(len(speakers))
        reports = []
        for batch in self._iter_batches(speakers, results):
            if not self.is_migration:
                self._check_batch(batch, duplicate_criterion)
            for pending in batch:
                self._store_recordings(pending)
                if pending.is_last:
                    _emit_warnings(pending.report)
                    reports.append(pending.report)
                    if on_done:
                        on_done(pending.report)
        next(results, None)  # Exhausting the iterator shuts down the workers.
        return reports

    def _iter_batches(
        self, speakers: Mapping[str, Sequence[Excerpt | AudioError]], results: Iterator[Accumulated]
    ) -> Iterator[list[_PendingSpeaker]]:
        """Group `results` into batches of at most `MAX_BATCH_RECORDINGS` recordings.

        Only a speaker with more recordings than that limit spans several batches.
        """
        batch: list[_PendingSpeaker] = []
        batch_size = 0
        for name, excerpts in speakers.items():
            report, remaining_count = Enrollment(name), len(excerpts)
            chunks = batched(islice(results, len(excerpts)), MAX_BATCH_RECORDINGS, strict=False)
            for chunk in chunks:
                if batch_size + len(chunk) > MAX_BATCH_RECORDINGS:
                    yield batch
                    batch, batch_size = [], 0
                remaining_count -= len(chunk)
                batch.append(self._prepare_speaker(report, chunk, is_last=not remaining_count))
                batch_size += len(chunk)
        yield batch

    def _prepare_speaker(
        self, report: Enrollment, results: Iterable[Accumulated], is_last: bool
    ) -> _PendingSpeaker:
        """Drop unusable and repeated recordings, and read the speaker's enrolled statistics."""
        name, system = report.speaker, self.store.system
        stored_recordings: list[StoredRecording] = []
        enrolled_stats = system.fusion.empty
        similar_names = []
        if self.store.is_initialized:
            with self.store.open_tables() as tables:
                stored_recordings = tables.list_recordings(name)
                enrolled_stats = self.store.sum_stats(tables, name)
                similar_names = tables.find_similar_names(name)
        if stored_recordings and not report.added:
            report.is_new, report.total_seconds = False, enrolled_stats.seconds
        if not stored_recordings and not self._accept_new_name(report, similar_names):
            results = []

        excerpts = {}
        digest_counts: Counter[bytes] = Counter()
        for result in results:
            if isinstance(result, AudioError):
                report.add_error(result)
                continue
            excerpt, recording = result
            if excerpt.is_enrolled(stored_recordings, recording.digest):
                report.repeated += 1
                continue
            digest_counts[recording.digest] += 1
            if digest_counts[recording.digest] == 1:
                excerpts[CandidateRecording(system.fusion, recording)] = excerpt
        check = SpeakerCheck(system, name, enrolled_stats, excerpts)
        return _PendingSpeaker(report, excerpts, digest_counts, check, is_last)

    def _accept_new_name(self, report: Enrollment, similar_names: Sequence[str]) -> bool:
        """Return whether the new name is valid. A validation error is added to `report`."""
        try:
            if not self.is_migration:
                check_new_name(report.speaker, similar_names)
        except SpeakerIdError as error:
            report.add_error(error)
            return False
        return True

    @limit_blas_threads()
    def _check_batch(self, batch: list[_PendingSpeaker], duplicate_criterion: Criterion) -> None:
        """Run the consistency, gallery, within-batch and duration checks on each speaker."""
        for pending in batch:
            pending.check.check_consistency()
        if self.store.system.calibration and any(pending.check.accepted for pending in batch):
            if gallery := self.store.load_gallery_or_none():
                for pending in batch:
                    pending.check.check_against_gallery(gallery, Criterion(), duplicate_criterion)
            self._compare_within_batch([pending for pending in batch if pending.check.accepted])
        for pending in batch:
            pending.check.check_duration()

    def _compare_within_batch(self, batch: list[_PendingSpeaker]) -> None:
        """Check each speaker against the provisional models of the other speakers in `batch`.

        All models are built first, so the result does not depend on the order of `batch`.
        """
        if len(batch) < 2:
            return
        system = self.store.system
        names = [pending.report.speaker for pending in batch]
        provisional_models = (
            pending.check.build_model(pending.check.accepted) for pending in batch
        )
        models = system.fusion.empty_model.stack(provisional_models, len(batch))
        for index, pending in enumerate(batch):
            other_indices = np.delete(np.arange(len(batch)), index)
            other_names = [names[other_index] for other_index in other_indices]
            gallery = Gallery(system.fusion, system.calibration, other_names, models[other_indices])
            pending.check.check_against_gallery(
                gallery, Criterion().split_across_trials(len(batch)), None
            )

    def _store_recordings(self, pending: _PendingSpeaker) -> None:
        """Store the accepted recordings and rebuild the speaker's model, in one transaction."""
        report, name = pending.report, pending.report.speaker
        accepted = []
        for candidate in pending.excerpts:
            if candidate.error and not self.force:
                report.add_error(candidate.error)
            else:
                accepted.append(candidate)
        if not accepted:
            return
        enrolled_names: set[str] = set()
        with self.store.open_tables(write=True, create=True) as tables:
            # Checked again, because a similar name may have been stored since the first check.
            is_known = tables.has_speaker(name)
            if not is_known and not self._accept_new_name(report, tables.find_similar_names(name)):
                return
            for candidate in accepted:
                names_with_digest = tables.find_speakers_by_digest(candidate.recording.digest)
                enrolled_names.update(names_with_digest)
                report.repeated += pending.digest_counts[candidate.recording.digest] - 1
                if name in names_with_digest:  # A concurrent process enrolled this recording.
                    report.repeated += 1
                else:
                    self._insert_recording(tables, report, pending.excerpts[candidate], candidate)
            report.total_seconds = float(self.store.rebuild_model(tables, name).seconds[0])
        report.warnings += pending.check.warnings
        if other_names := sorted(enrolled_names - {name}):
            report.warnings.append(
                f"{name}: some of this audio is also enrolled as "
                f"{format_truncated_list(other_names)}"
            )

    def _insert_recording(
        self, tables: Tables, report: Enrollment, excerpt: Excerpt, candidate: CandidateRecording
    ) -> None:
        """Store one recording's statistics, and add its id, duration and warnings to `report`."""
        recording = candidate.recording
        digests, seconds = frozenset([recording.digest]), recording.stats.seconds
        stored = StoredRecording(compute_recording_id(digests), seconds, excerpt.origin, digests)
        packed_stats = pack_stats(self.store.system.fusion, recording.stats)
        tables.put_recording(report.speaker, stored, packed_stats)
        report.added += 1
        report.speech_seconds += seconds
        report.recordings.append(stored.id)
        report.warnings += recording.warnings
        if candidate.error:  # With `force`, a failed check is reported as a warning.
            report.warnings.append(candidate.error.cause)
        elif candidate.warning:
            report.warnings.append(candidate.warning)
        if recording.clipped > MAX_CLIPPED_FRACTION:
            report.warnings.append(
                f"{recording.name}: is clipped in {recording.clipped:.1%} of its samples; "
                "reduce the recording gain"
            )


def _emit_warnings(report: Enrollment) -> None:
    """Emit a `SpeakerIdWarning` for each skipped recording and warning of a successful `report`."""
    if report.has_failed:
        return
    if report.total_seconds < MIN_ENROLLMENT_SECONDS:
        report.warnings.append(f"{report.speaker}: {format_duration_warning(report.total_seconds)}")
    for message in report.left_out:
        warn(f"skipped {message}")
    for message in report.warnings:
        warn(message)


def _try_accumulate(system: System, force: bool, excerpt: Excerpt | AudioError) -> Accumulated:
    """Call `Excerpt.accumulate`, but return an `AudioError` instead of raising it."""
    if isinstance(excerpt, AudioError):
        return excerpt
    try:
        return excerpt.accumulate(system, force)
    except AudioError as error:
        return error
