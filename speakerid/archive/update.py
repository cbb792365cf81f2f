"""Incremental indexing: one transaction for each recording that is new or has changed."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from speakerid.archive.extraction import ExtractedCluster, extract_clusters
from speakerid.archive.matching import link_cluster
from speakerid.archive.sketches import SketchTable
from speakerid.archive.store import RecordingKey, RecordingState, open_store
from speakerid.data.recordings import Data, Recording, read_recordings
from speakerid.data.source import get_audio_name
from speakerid.errors import AudioError, SpeakerIdError, warn
from speakerid.parallel import Workers
from speakerid.system import System
from speakerid.timelines.timeline import Timeline


@dataclass
class IndexUpdate:
    """The outcome of `ArchiveIndex.update`, in numbers of recordings.

    Attributes
    ----------
    added, changed
        Recordings that were diarized, for the first time or again.
    unchanged
        Recordings whose content was already indexed, including moved files.
    removed
        Recordings that were deleted from the index.
    left_out
        The error message of each unusable recording.
    """

    added: int = 0
    changed: int = 0
    unchanged: int = 0
    removed: int = 0
    left_out: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible data."""
        return asdict(self)


@dataclass(frozen=True)
class ListedRecording:
    """A recording, and the directory, manifest or file that listed it."""

    recording: Recording
    origin: Path

    @property
    def key(self) -> RecordingKey:
        """The recording's resolved path and excerpt, which identify it in the index."""
        recording = self.recording
        excerpt = recording.start or 0.0, recording.end, recording.channel, recording.offset
        return RecordingKey(Path(os.path.realpath(recording.path)), json.dumps(excerpt))


@dataclass(frozen=True)
class _Analysis:
    """A worker's result for one recording.

    Attributes
    ----------
    stored_key
        The key under which the same audio is already indexed, if it is.
    timeline, clusters
        The diarization result, if the recording is new or has changed.
    error
        The reason why the recording is unusable, if it is.
    """

    state: RecordingState | None = None
    stored_key: RecordingKey | None = None
    timeline: Timeline | None = None
    clusters: Sequence[ExtractedCluster] = ()
    error: AudioError | None = None


def list_recordings(data: Data, channel: int | str | None) -> dict[RecordingKey, ListedRecording]:
    """List the distinct recordings of `data`. Raises `SpeakerIdError` if one is not a file."""
    data_sources = [data] if isinstance(data, str | os.PathLike | Recording) else data
    listing = {}
    for data_source in data_sources:
        for recording in read_recordings(data_source, channel=channel):
            if recording.command or recording.features:
                source_kind = "a shell command" if recording.command else "precomputed features"
                raise SpeakerIdError(
                    f"{recording.id}: the source is {source_kind}; expected an audio file"
                )
            origin = recording.path if isinstance(data_source, Recording) else data_source
            listed = ListedRecording(recording, Path(os.path.realpath(origin)))
            listing[listed.key] = listed
    if not listing:
        raise SpeakerIdError("data is empty; expected at least one recording", "no-recordings")
    return listing


class Updater:
    """One update of the existing index at `path`, whose model is `system`."""

    def __init__(self, path: Path, system: System) -> None:
        self._path, self._system = path, system
        self._report = IndexUpdate()
        self._hash_file = cache(_hash_file)  # A manifest may list many excerpts of one file.
        with open_store(path) as store:
            self._stored_states = store.load_recording_states()
            self._sketches: SketchTable = store.load_sketches()
        self._missing_keys: dict[tuple[bytes, str], RecordingKey] = {}

    def run(self, listing: dict[RecordingKey, ListedRecording], workers: Workers) -> IndexUpdate:
        """Index the recordings of `listing`, then delete the stale recordings from the index."""
        self._missing_keys = {
            (state.sha256, key.excerpt): key
            for key, state in self._stored_states.items()
            if key not in listing and _is_missing(key.path)
        }
        for analysis in workers.map(self._analyze_recording, list(listing.values()), "Indexing"):
            self._commit_analysis(analysis)
        # Delete last, so that a transcoded or trimmed recording inherits its previous labels.
        self._delete_stale_recordings(listing)
        return self._report

    def _analyze_recording(self, listed: ListedRecording) -> _Analysis:
        """Diarize a recording unless its content is already indexed. Runs on a worker thread."""
        key, name = listed.key, get_audio_name(listed.recording)
        stored_state = self._stored_states.get(key)
        try:
            stat_result = key.path.stat()
            file_status = (
                f"{stat_result.st_size} {stat_result.st_mtime_ns} {stat_result.st_ctime_ns}"
            )
            has_same_status = stored_state is not None and stored_state.file_status == file_status
            sha256 = (
                stored_state.sha256
                if stored_state and has_same_status
                else self._hash_file(key.path)
            )
        except OSError as error:
            return _Analysis(error=AudioError(f"{name}: cannot read: {error.strerror}"))
        state = RecordingState(key, listed.origin, file_status, sha256, name)
        if stored_state and stored_state.sha256 == sha256:
            return _Analysis(state, stored_key=key)
        if previous_key := self._missing_keys.pop((sha256, key.excerpt), None):
            return _Analysis(state, stored_key=previous_key)
        try:
            timeline, clusters = extract_clusters(self._system, listed.recording)
        except AudioError as error:
            return _Analysis(state, error=error)
        return _Analysis(state, timeline=timeline, clusters=clusters)

    def _commit_analysis(self, analysis: _Analysis) -> None:
        """Write a worker's result to the index, and count it in the report."""
        state = analysis.state
        if analysis.error:
            warn(f"skipped {analysis.error}")
            self._report.left_out.append(str(analysis.error))
            if state and state.key in self._stored_states:  # The stored turns are stale.
                self._delete_recordings([state.key])
        elif state and analysis.stored_key:
            if state != self._stored_states[analysis.stored_key]:
                with open_store(self._path, write=True) as store:
                    store.update_recording_state(analysis.stored_key, state)
            self._report.unchanged += 1
        elif state and analysis.timeline is not None:
            self.store_recording(state, analysis.timeline, analysis.clusters)
            if state.key in self._stored_states:
                self._report.changed += 1
            else:
                self._report.added += 1

    def store_recording(
        self, state: RecordingState, timeline: Timeline, clusters: Sequence[ExtractedCluster]
    ) -> None:
        """Link the clusters to stored speakers and store them, in one transaction."""
        with open_store(self._path, write=True) as store:
            # This also loads the clusters that concurrent updates have added.
            last_id = int(self._sketches.cluster_ids.max(initial=0))
            self._sketches = self._sketches.concatenate(store.load_sketches(last_id))
            # The recording's old clusters are still candidates, so an edit keeps its labels.
            speaker_ids = [
                link_cluster(store, self._system, self._sketches, cluster.models)
                for cluster in clusters
            ]
            store.delete_recording(state.key)
            recording_id = store.insert_recording(state, timeline)
            for cluster, linked_id in zip(clusters, speaker_ids, strict=True):
                speaker_id = linked_id or store.insert_speaker()
                store.insert_cluster(self._system.fusion, recording_id, speaker_id, cluster)

    def _delete_stale_recordings(self, listing: dict[RecordingKey, ListedRecording]) -> None:
        """Delete the stored recordings that the origins of `listing` no longer contain."""
        origins = {listed.origin for listed in listing.values()}
        listed_paths = {key.path for key in listing}
        with open_store(self._path) as store:
            states = store.load_recording_states()
        stale_keys = []
        for key in states.keys() - listing.keys():
            origin = states[key].origin
            is_under_origin = origin in origins or not origins.isdisjoint(key.path.parents)
            # A file that still exists may be unlisted only because its directory is unreadable.
            was_removed_from_listing = origin in origins and (
                key.path in listed_paths or not origin.is_dir()
            )
            if was_removed_from_listing or (is_under_origin and _is_missing(key.path)):
                stale_keys.append(key)
        self._delete_recordings(stale_keys)

    def _delete_recordings(self, keys: Sequence[RecordingKey]) -> None:
        if keys:
            with open_store(self._path, write=True) as store:
                for key in keys:
                    store.delete_recording(key)
            self._report.removed += len(keys)


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _is_missing(path: Path) -> bool:
    """Return whether `path` is known not to exist, as opposed to being inaccessible."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
