"""Scanning the headers of the training recordings, and splitting them into shards."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import NamedTuple

from speakerid.data.audio import describe
from speakerid.data.kaldi import read_features
from speakerid.data.recordings import Recording
from speakerid.errors import AudioError, SpeakerIdError, format_truncated_list
from speakerid.features.precomputed import HOP_SECONDS
from speakerid.features.store import compute_cache_key
from speakerid.parallel import Workers

SHARD_SECONDS = 300
MAX_UNUSABLE_FRACTION = 0.2
BYTES_PER_SECOND = 4000  # An estimate, for compressed audio whose header has no duration.


@dataclass(frozen=True)
class RecordingGroup:
    """Recordings of one speaker, of at most about `SHARD_SECONDS` in total.

    An unlabelled recording counts as a speaker. `is_first` marks the speaker's first group.
    """

    speaker_index: int
    recordings: tuple[Recording, ...]
    is_first: bool


@dataclass(frozen=True)
class Shard:
    """The unit of work for one worker. `key` changes when any of its files changes."""

    index: int
    groups: tuple[RecordingGroup, ...]
    key: str


@dataclass(frozen=True)
class Corpus:
    """The training recordings.

    Attributes
    ----------
    speaker_seconds
        The duration of each speaker's recordings.
    rate
        8000 if most of the audio has at most that sample rate, otherwise 16000.
    n_features
        The dimension of precomputed features, or 0 for audio.
    failures
        The error message of each recording with an unreadable header, by its id.
    """

    shards: tuple[Shard, ...]
    recording_count: int
    speaker_seconds: tuple[float, ...]
    rate: int
    n_features: int
    failures: dict[str, str]

    @property
    def groups(self) -> list[RecordingGroup]:
        """The recording groups of all shards, in shard order."""
        return [group for shard in self.shards for group in shard.groups]

    @property
    def speaker_count(self) -> int:
        return len(self.speaker_seconds)

    @property
    def seconds(self) -> float:
        """The sum of the speakers' durations, in seconds."""
        return sum(self.speaker_seconds)

    @property
    def key(self) -> str:
        """The cache key of the corpus, computed from its shards' keys."""
        return compute_cache_key([shard.key for shard in self.shards])

    def find_speaker_indices(self, names: set[str]) -> frozenset[int]:
        """Return the indices of the speakers in `names`."""
        return frozenset(
            group.speaker_index
            for group in self.groups
            if get_speaker_name(group.recordings[0]) in names
        )

    def check_failures(self, failures: dict[str, str]) -> None:
        """Raise `SpeakerIdError` if more than `MAX_UNUSABLE_FRACTION` of the recordings failed."""
        if len(failures) > MAX_UNUSABLE_FRACTION * self.recording_count:
            examples = format_truncated_list(list(failures.values()), max_count=3)
            raise SpeakerIdError(
                f"{len(failures):,} of {self.recording_count:,} recordings are unusable, which is "
                f"too many (at most {MAX_UNUSABLE_FRACTION:.0%} are skipped): {examples}"
            )


class _Header(NamedTuple):
    seconds: float = 0
    rate: int = 0
    n_features: int = 0
    file_version: tuple[int, ...] = ()
    error: str = ""


class _Entry(NamedTuple):
    recording: Recording
    header: _Header


def get_speaker_name(recording: Recording) -> str | None:
    """Return the recording's speaker label, or else its model label."""
    return recording.speaker or recording.model


def scan_corpus(recordings: Sequence[Recording], workers: Workers) -> Corpus:
    """Read the headers of `recordings`, and split the readable ones into shards by speaker."""
    headers = workers.map(_read_header, recordings, "Listing", batch=64, fork=True)
    entries_by_speaker: dict[object, list[_Entry]] = defaultdict(list)
    failures = {}
    for recording, header in zip(recordings, headers, strict=True):
        if header.error:
            failures[recording.id] = header.error
        else:
            speaker = get_speaker_name(recording) or (recording.id,)
            entries_by_speaker[speaker].append(_Entry(recording, header))

    readable_headers = [entry.header for entry in chain.from_iterable(entries_by_speaker.values())]
    total_seconds = sum(header.seconds for header in readable_headers)
    narrowband_seconds = sum(header.seconds for header in readable_headers if header.rate <= 8000)
    dimension_counts = Counter(header.n_features for header in readable_headers)
    corpus = Corpus(
        shards=tuple(_iter_shards(list(entries_by_speaker.values()))),
        recording_count=len(recordings),
        speaker_seconds=tuple(map(_sum_seconds, entries_by_speaker.values())),
        rate=8000 if narrowband_seconds > total_seconds / 2 else 16_000,
        n_features=dimension_counts.most_common(1)[0][0] if dimension_counts else 0,
        failures=failures,
    )
    corpus.check_failures(failures)
    return corpus


def _read_header(recording: Recording) -> _Header:
    """Return a recording's duration, format and file version, or its error message."""
    try:
        if recording.features:
            n_frames, n_features = read_features(recording).shape
            seconds, rate = n_frames * HOP_SECONDS, 0
        else:
            info = describe(recording)
            seconds, rate, n_features = info.seconds or 0, info.rate, 0
    except AudioError as error:
        return _Header(error=str(error))
    stat = recording.path.stat()
    file_version: tuple[int, ...] = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    if recording.command:  # A command's inputs are unknown, so include its output length.
        file_version += (round(seconds * rate),)
    return _Header(seconds or stat.st_size / BYTES_PER_SECOND, rate, n_features, file_version)


def _sum_seconds(entries: list[_Entry]) -> float:
    return sum(entry.header.seconds for entry in entries)


def _iter_shards(entries_by_speaker: list[list[_Entry]]) -> Iterator[Shard]:
    """Pack the speakers' recording groups into shards of about `SHARD_SECONDS`."""
    shard_index, shard_seconds = 0, 0.0
    groups: list[RecordingGroup] = []
    key_parts: list[object] = []
    for speaker_index, entries in enumerate(entries_by_speaker):
        for group_index, group in enumerate(_split_into_groups(entries)):
            recordings = tuple(entry.recording for entry in group)
            groups.append(RecordingGroup(speaker_index, recordings, is_first=group_index == 0))
            key_parts += [
                (speaker_index, recording.id, recording.source, header.file_version)
                for recording, header in group
            ]
            shard_seconds += _sum_seconds(group)
            if shard_seconds >= SHARD_SECONDS:
                yield Shard(shard_index, tuple(groups), compute_cache_key(shard_index, key_parts))
                shard_index += 1
                shard_seconds, groups, key_parts = 0, [], []
    if groups:
        yield Shard(shard_index, tuple(groups), compute_cache_key(shard_index, key_parts))


def _split_into_groups(entries: list[_Entry]) -> list[list[_Entry]]:
    """Split one speaker's recordings into groups of `SHARD_SECONDS`, interleaving the sessions."""
    entries_by_session = defaultdict(list)
    for entry in entries:
        entries_by_session[entry.recording.session].append(entry)
    groups: list[list[_Entry]] = []
    group_seconds = float(SHARD_SECONDS)
    interleaved_entries = chain.from_iterable(zip_longest(*entries_by_session.values()))
    for entry in filter(None, interleaved_entries):
        if group_seconds >= SHARD_SECONDS:
            groups.append([])
            group_seconds = 0
        groups[-1].append(entry)
        group_seconds += entry.header.seconds
    return groups
