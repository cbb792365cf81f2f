"""Database management: merging speakers, recalibrating, and migrating to another model."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from speakerid.errors import AudioError, Remedy, SpeakerIdError, warn
from speakerid.files import PathLike
from speakerid.formats.database import DatabaseError, Tables, compute_recording_id
from speakerid.scoring.calibration import Calibration
from speakerid.scoring.decisions import DEFAULT_FAR
from speakerid.scoring.stats import SpeakerModels
from speakerid.speakers.checks import MAX_SEED_RECORDINGS, compute_llr
from speakerid.speakers.enrollment import Enroller, Enrollment
from speakerid.speakers.excerpts import Excerpt
from speakerid.speakers.store import SpeakerStore
from speakerid.system import System

# A merge is irreversible, so the LLR must favor the same-speaker hypothesis.
MIN_MERGE_LLR = 0.0


def check_merge(store: SpeakerStore, tables: Tables, name: str, into: str) -> None:
    """Raise `SpeakerIdError` if the LLR of `name` against `into` is below `MIN_MERGE_LLR`.

    The code is ``other-speaker``, or ``not-found`` if scoring needs audio files that are
    unreadable. Does nothing if the model has no LLRs.
    """
    if store.system.score_kind != "llr":
        return
    remedy = Remedy("force", "to merge them anyway", True)
    probe = _build_speaker_probe(store, tables, name)
    if probe is None:
        cause = (
            f"cannot compare {name} with {into}: GMM-UBM scoring needs the audio files of {name}, "
            "and none is readable"
        )
        raise SpeakerIdError(cause, "not-found", remedy=remedy)
    llr = compute_llr(store.system, store.read_models(tables, [into]), probe)
    if llr < MIN_MERGE_LLR:
        cause = f"{name} does not match {into} (LLR {llr:.1f}; expected at least {MIN_MERGE_LLR:g})"
        raise SpeakerIdError(cause, "other-speaker", remedy=remedy)


def merge_speakers(store: SpeakerStore, tables: Tables, name: str, into: str) -> None:
    """Move the recordings of `name` to `into`, skipping duplicates, and remove `name`."""
    known_digests: set[bytes] = set()
    for recording in tables.list_recordings(into):
        known_digests |= recording.digests
    for recording in tables.list_recordings(name):
        if new_digests := recording.digests - known_digests:
            # Groups from format 1 can overlap, and would then have the same id.
            moved = replace(recording, id=compute_recording_id(new_digests))
            tables.put_recording(into, moved, tables.read_stats(name, recording.id))
    tables.remove_speaker(name)
    store.rebuild_model(tables, into)


def check_recalibration(current: Calibration | None, new: Calibration | None, force: bool) -> None:
    """Check that the calibration `new` can replace `current`.

    Raises `SpeakerIdError` (``weaker-calibration``) if `new` is None, lacks the LLRs of `current`,
    or raises `lowest_far` to above `DEFAULT_FAR`. With `force=True`, it warns instead. A smaller
    increase of `lowest_far` only causes a warning.
    """
    if current is None:
        return
    regressions = []
    if new is None:
        regressions.append("the new model has no calibration")
    else:
        if current.has_llrs and not new.has_llrs:
            regressions.append(
                "the new calibration has too few target trials for LLRs, "
                "which the enrollment check needs"
            )
        if new.lowest_far > current.lowest_far:
            message = (
                f"the new calibration measures false-accept rates down to {new.lowest_far:.2g}, "
                f"and the current one down to {current.lowest_far:.2g}"
            )
            if new.lowest_far > DEFAULT_FAR:
                regressions.append(message)
            else:
                warn(message)
    if not regressions:
        return
    cause = f"recalibration degrades the LLRs or false-accept thresholds: {'; '.join(regressions)}"
    if not force:
        remedy = Remedy("force", "to recalibrate anyway", True)
        raise SpeakerIdError(cause, "weaker-calibration", remedy=remedy)
    warn(cause)


def migrate_database(
    store: SpeakerStore,
    path: Path,
    system: System | None,
    network: PathLike | None,
    jobs: int | None,
    on_done: Callable[[Enrollment], object] | None,
) -> list[Enrollment]:
    """Enroll every speaker of `store` in a new database, and return one report per speaker.

    The database is built in a temporary directory and then renamed to `path`. The other parameters
    are those of `SpeakerDatabase.move`, with `system` as its loaded `model`.
    """
    _check_path_unused(path)
    with store.open_tables() as tables:
        excerpts = {
            speaker.name: list(map(Excerpt.from_stored, tables.list_recordings(speaker.name)))
            for speaker in tables.list_speakers()
        }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Use a temporary directory, so that a failure also removes SQLite's journal file.
        with tempfile.TemporaryDirectory(prefix=".", suffix=".part", dir=path.parent) as directory:
            target = SpeakerStore(Path(directory, path.name), system, network)
            reports = Enroller(target, is_migration=True).enroll(excerpts, jobs, on_done)
            _check_path_unused(path)
            if target.path.exists():
                target.path.rename(path)
    except DatabaseError as error:
        error.path = path
        raise
    except OSError as error:
        raise DatabaseError(f"cannot write the database: {error.strerror}", path=path) from error
    return reports


def _check_path_unused(path: Path) -> None:
    if path.exists():
        raise DatabaseError("the file already exists; expected a new path", "invalid", path=path)


def _build_speaker_probe(store: SpeakerStore, tables: Tables, name: str) -> SpeakerModels | None:
    """Build a probe of the speaker `name`. Return None if required audio files are unreadable."""
    system = store.system
    if system.fusion.is_symmetric:
        return store.read_models(tables, [name])
    # GMM-UBM scoring needs the frames of the test utterance, which a database does not store.
    longest_first = sorted(
        tables.list_recordings(name), key=lambda recording: -recording.speech_seconds
    )
    stats = system.fusion.empty
    for excerpt in map(Excerpt.from_stored, longest_first[:MAX_SEED_RECORDINGS]):
        if isinstance(excerpt, Excerpt):
            with suppress(AudioError):
                stats += excerpt.accumulate(system, force=True)[1].stats
    return system.fusion.probe(stats) if stats.seconds else None
