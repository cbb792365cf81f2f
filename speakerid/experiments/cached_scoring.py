"""Scoring a trial list with many systems, which share cached frames and statistics."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial, reduce
from itertools import batched, count
from operator import add, attrgetter
from typing import Any, cast

import numpy as np

from speakerid.data.recordings import Catalog, Data, Recording, read_recordings
from speakerid.data.scores import ScoreKind, Scores
from speakerid.data.trials import Trials
from speakerid.errors import AudioError
from speakerid.features.precomputed import FeatureUtterance, PrecomputedFeatures
from speakerid.features.store import Store, StoredArray, compute_cache_key
from speakerid.formats import archive
from speakerid.parallel.dask import open_workers
from speakerid.scoring.fusion import Fusion, Role
from speakerid.scoring.stats import RecordingStats, SpeakerStats
from speakerid.streams import Stream
from speakerid.streams.gmm import FrameSource
from speakerid.system import System

SHARD_RECORDING_COUNT = 48


@dataclass(frozen=True)
class _CacheEntry:
    """The arrays of one recording, and its diagnostics from decoding.

    `arrays` has a dict for each stream: the frames of each utterance, or the packed statistics.
    `error` is the message of an unusable recording.
    """

    arrays: tuple[dict[str, StoredArray], ...] = ()
    name: str = ""
    seconds: float = 0
    wideband_seconds: float = 0
    warnings: tuple[str, ...] = ()
    digest: str = ""
    error: str = ""

    def load_arrays(self, stream_index: int) -> dict[str, np.ndarray]:
        """Load the arrays of stream `stream_index` from disk, by name."""
        return {name: np.asarray(array) for name, array in self.arrays[stream_index].items()}


@dataclass(frozen=True)
class _Shard:
    """A batch of recordings processed and cached together. `key` changes if any file changes."""

    recordings: tuple[Recording, ...]
    key: str


@dataclass(frozen=True)
class _CachedScores:
    unscored_indices: np.ndarray  # A stored array cannot contain NaN.
    values: np.ndarray
    kind: ScoreKind
    failed: dict[str, str]
    model: str | None


type _ComputeArrays = Callable[[Recording], tuple[_CacheEntry, list[dict[str, np.ndarray]]]]


class CachedScorer:
    """Scores one trial list with any number of uncalibrated systems whose streams are GMMs.

    The results are those of `System.score`. Frames are computed once for each frontend,
    sufficient statistics once for each UBM, and scores once for each system, also across runs.
    """

    def __init__(
        self,
        trials: Trials,
        enroll: Data,
        test: Data,
        store: Store,
        *,
        jobs: int | None = None,
        scheduler: Any = None,
    ) -> None:
        """Resolve the names in `trials` to recordings, and compute the protocol's cache key.

        Models are looked up in `enroll`, and test utterances in `test`. `store` is the cache.
        `jobs` (the worker count) and `scheduler` (a Dask scheduler) are passed to `open_workers`.
        """
        self._trials = trials
        self._enroll, self._test = read_recordings(enroll), read_recordings(test)
        self._store, self._jobs, self._scheduler = store, jobs, scheduler
        enroll_groups = list(map(Catalog(self._enroll).find, trials.models))
        test_groups = list(map(Catalog(self._test).find, trials.tests))
        self._enroll_shards = _create_shards(enroll_groups)
        self._test_shards = _create_shards(test_groups)
        self._protocol_key = compute_cache_key(
            [shard.key for shard in (*self._enroll_shards, *self._test_shards)],
            [[recording.id for recording in group] for group in (*enroll_groups, *test_groups)],
            hashlib.sha256(trials.pairs().data).hexdigest(),
        )

    def score(self, system: System) -> Scores:
        """Return the scores of `system`, computing them only on a cache miss."""
        key = compute_cache_key("scores", self._protocol_key, system.fingerprint)
        cached = self._store.get_or_compute(
            key, _CachedScores, partial(self._compute_scores, system)
        )
        values = cached.values.copy()
        values[cached.unscored_indices] = np.nan
        settings = system.list_settings()
        return Scores(
            self._trials, values, cached.kind, cached.failed, cached.model, settings=settings
        )

    def _compute_scores(self, system: System) -> _CachedScores:
        """Score the trials with `system` from cached frames and statistics."""
        scores = replace(system, fusion=self._prepare_fusion(system.fusion)).score(
            self._trials,
            enroll=self._enroll,
            test=self._test,
            jobs=self._jobs,
            scheduler=self._scheduler,
        )
        unscored_indices = np.flatnonzero(np.isnan(scores.values))
        values = np.nan_to_num(scores.values)
        return _CachedScores(unscored_indices, values, scores.kind, scores.failed, scores.model)

    def _prepare_fusion(self, fusion: Fusion) -> _CachedFusion:
        """Fill the cache for `fusion`, and return a copy of it that reads from the cache."""
        streams: list[Any] = [fused.stream for fused in fusion.streams]
        frames_key = _hash_records(
            fusion.preprocessor.store(),
            [stream.frontend.store() for stream in streams],
            fusion.weights,
        )
        collectors = tuple(
            replace(fused, stream=cast(Stream, _FrameCollector(stream.frontend)), cohort=None)
            for fused, stream in zip(fusion.streams, streams, strict=True)
        )
        extract_frames = partial(_extract_frames, replace(fusion, streams=collectors))
        all_shards = [*self._enroll_shards, *self._test_shards]
        frames = self._map_shards(extract_frames, frames_key, all_shards, "Extracting features")

        # A GMM-UBM scores test frames directly, so only enrollment recordings need statistics.
        shards = all_shards if fusion.is_symmetric else self._enroll_shards
        statistics_key = _hash_records(frames_key, list(map(_get_statistics_key, streams)))
        accumulate_statistics = partial(_accumulate_statistics, streams, frames)
        statistics = self._map_shards(
            accumulate_statistics, statistics_key, shards, "Accumulating statistics"
        )
        fusion_fields = {
            attribute.name: getattr(fusion, attribute.name) for attribute in fields(fusion)
        }
        return _CachedFusion(**fusion_fields, frames=frames, statistics=statistics)

    def _map_shards(
        self, compute_arrays: _ComputeArrays, key: str, shards: list[_Shard], progress_label: str
    ) -> dict[Recording, _CacheEntry]:
        """Return each recording's cache entry, running `compute_arrays` on uncached `shards`."""
        shard_keys = [
            compute_cache_key(str(self._store.directory), key, shard.key) for shard in shards
        ]
        entries = [_load_shard(self._store, shard_key) for shard_key in shard_keys]
        pending_indices = [index for index, entry in enumerate(entries) if entry is None]
        if pending_indices:
            tasks = [(shard_keys[index], shards[index]) for index in pending_indices]
            paths = [recording.path for _, shard in tasks for recording in shard.recordings]
            with open_workers(self._jobs, self._scheduler) as workers:
                workers.check_paths_visible([self._store.directory, *paths])
                write_shard = partial(_write_shard, self._store, compute_arrays)
                results = workers.map(write_shard, tasks, progress_label, fork=True)
                for index, result in zip(pending_indices, results, strict=True):
                    entries[index] = result
        return {
            recording: entry
            for shard, shard_entries in zip(shards, entries, strict=True)
            for recording, entry in zip(shard.recordings, shard_entries or (), strict=True)
        }


@dataclass(frozen=True, eq=False)
class _CachedFusion(Fusion):
    """A fusion that loads each recording's frames or statistics instead of reading its audio."""

    frames: Mapping[Recording, _CacheEntry] = field(default_factory=dict)
    statistics: Mapping[Recording, _CacheEntry] = field(default_factory=dict)

    def accumulate(self, audio: Any, *, role: Role = Role.ANY, **_: Any) -> RecordingStats:
        """Return the statistics of the recording `audio` from its cached statistics or frames.

        `audio` is a `Recording` of the trial list. The other options of `Fusion.accumulate` are
        ignored. Raises `AudioError` if feature extraction failed for `audio`.
        """
        needs_statistics = role is Role.ANY or self.is_symmetric
        entry = (self.statistics if needs_statistics else self.frames)[audio]
        if entry.error:
            raise AudioError(entry.error)
        stream_stats = list(self.empty.streams)
        for index, stream in enumerate(self._feature_streams):
            if not (arrays := entry.load_arrays(index)):
                continue
            if needs_statistics:
                stream_stats[index] = stream.unpack(arrays)
            else:
                utterances = map(FeatureUtterance, arrays.values())
                utterance_stats = (
                    stream.accumulate(utterance, probe_only=True) for utterance in utterances
                )
                stream_stats[index] = reduce(add, utterance_stats)
        stats = SpeakerStats(tuple(stream_stats), entry.seconds, entry.wideband_seconds)
        return RecordingStats(entry.name, stats, entry.warnings, digest=bytes.fromhex(entry.digest))

    @cached_property
    def _feature_streams(self) -> list[Any]:
        """Copies of the streams whose frontends accept precomputed frames."""
        streams: list[Any] = [fused.stream for fused in self.streams]
        return [
            replace(stream, frontend=PrecomputedFeatures(stream.ubm.n_features))
            for stream in streams
        ]


@dataclass(frozen=True)
class _FrameCollector:
    """A stream for `Fusion.accumulate` only, whose statistics are a tuple of frame arrays."""

    frontend: FrameSource
    empty = ()

    def accumulate(self, utterance: Any, *, probe_only: bool = False) -> tuple[np.ndarray]:
        """Return the (n_frames, n_features) frames of `utterance` as a one-element tuple."""
        return (self.frontend.frames(utterance),)


def _extract_frames(
    collector: Fusion, recording: Recording
) -> tuple[_CacheEntry, list[dict[str, np.ndarray]]]:
    """Return the cache entry of `recording`, and each stream's frames by utterance index."""
    result = collector.try_accumulate(recording)
    if isinstance(result, AudioError):
        return _CacheEntry(error=str(result)), []
    entry = _CacheEntry(
        name=result.name,
        seconds=float(result.stats.seconds),
        wideband_seconds=float(result.stats.wideband_seconds),
        warnings=result.warnings,
        digest=result.digest.hex(),
    )
    return entry, [
        {f"{index:06}": frames for index, frames in enumerate(utterance_frames)}
        for utterance_frames in result.stats.streams
    ]


def _accumulate_statistics(
    streams: Sequence[Any], frames: Mapping[Recording, _CacheEntry], recording: Recording
) -> tuple[_CacheEntry, list[dict[str, np.ndarray]]]:
    """Return the cache entry of `recording`, and each stream's packed sufficient statistics."""
    entry, packed_stats = frames[recording], []
    for index, stream in enumerate(streams if not entry.error else ()):
        utterance_stats = list(map(stream.statistics, entry.load_arrays(index).values()))
        packed_stats.append(stream.pack(reduce(add, utterance_stats)) if utterance_stats else {})
    return entry, packed_stats


def _write_shard(
    store: Store, compute_arrays: _ComputeArrays, task: tuple[str, _Shard]
) -> tuple[_CacheEntry, ...]:
    """Write a shard's arrays to one file in `store`, then store and return its cache entries."""
    key, shard = task
    entries, array_indices = [], count()
    with store.open_array_writer(key) as writer:

        def write_array(array: np.ndarray) -> StoredArray:
            """Append `array` to the shard's file, and return a reference to it."""
            name = str(next(array_indices))
            writer.add(name, array.ravel())
            return replace(writer.blocks()[name][0], shape=array.shape)

        for recording in shard.recordings:
            entry, stream_arrays = compute_arrays(recording)
            stored_arrays = tuple(
                {name: write_array(array) for name, array in arrays.items()}
                for arrays in stream_arrays
            )
            entries.append(replace(entry, arrays=stored_arrays))
    store.put(key, tuple(entries))
    return tuple(entries)


def _load_shard(store: Store, key: str) -> tuple[_CacheEntry, ...] | None:
    """Return a shard's entries, or None if they or their arrays are missing."""
    entries = store.get(key, tuple[_CacheEntry, ...])
    arrays = [
        array for entry in entries or () for stream in entry.arrays for array in stream.values()
    ]
    last_array = max(arrays, key=lambda array: array.offset, default=None)
    return entries if last_array is None or last_array.is_complete else None


def _create_shards(groups: Iterable[list[Recording]]) -> list[_Shard]:
    """Split the distinct recordings of `groups` into shards of `SHARD_RECORDING_COUNT`."""
    recordings = dict.fromkeys(recording for group in groups for recording in group)
    return [
        _Shard(batch, compute_cache_key([_get_source_key(recording) for recording in batch]))
        for batch in batched(recordings, SHARD_RECORDING_COUNT, strict=False)
    ]


def _get_source_key(recording: Recording) -> object:
    """Return a cache-key component that changes if the audio of `recording` may have changed."""
    if not recording.command:  # A command's inputs are unknown, so its output is never reused.
        with suppress(OSError):
            paths = [recording.path, *(recording.vad or ())[:1]]
            get_size_and_times = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns")
            file_stats = [get_size_and_times(path.stat()) for path in paths]
            return recording, recording.path.resolve(), file_stats
    return secrets.token_hex(8)


def _get_statistics_key(stream: Any) -> object:
    """Return the parameters of `stream` that determine its statistics, for a cache key."""
    record = stream.store()
    alignment = getattr(record, "alignment", None)  # Only ISV and i-vector records have it.
    return list(stream.pack(stream.empty)), record.ubm, alignment


def _hash_records(*records: object) -> str:
    """Return the SHA-256 hex digest of the serialized `records`."""
    return hashlib.sha256(archive.dumps(records)).hexdigest()
