"""Audio to enroll, and its conversion to and from the `Origin` that a database stores."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from speakerid.calibration.signatures import AcousticFeatures
from speakerid.data.audio import Source, as_source, is_audio
from speakerid.data.catalog import Recording
from speakerid.data.channels import parse_channel
from speakerid.data.recordings import read_recordings
from speakerid.diarization.identification import make_multiple_speakers_error
from speakerid.errors import AudioError, Remedy, SpeakerIdError
from speakerid.formats import database_v1
from speakerid.formats.database import Origin, StoredRecording, compute_recording_id
from speakerid.scoring.stats import RecordingStats
from speakerid.system import System
from speakerid.timelines.timeline import Segment

# A multi-speaker recording is reduced to the speaker with at least this fraction of the speech.
MIN_DOMINANT_FRACTION = 0.8


@dataclass(frozen=True)
class EnrolledRecording:
    """One of a speaker's recordings in a database.

    Attributes
    ----------
    recording
        The id of the recording.
    source
        Its file path, or a description of its source.
    speech_seconds
        The duration of its speech.
    """

    recording: str
    source: str
    speech_seconds: float

    @classmethod
    def from_stored(cls, stored: StoredRecording) -> Self:
        """Create an instance from a database row."""
        if stored.origin:
            source = stored.origin.name
        else:
            source = f"{len(stored.digests)} recordings from database format 1, stored as one sum"
        return cls(stored.id, source, round(stored.speech_seconds, 2))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible data."""
        return asdict(self)


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Audio to enroll: a whole recording, or some segments of one."""

    source: Source
    channel: int | str | None = None
    segments: Sequence[Segment] | None = None
    expected_id: str | None = None
    """The recording id from an earlier enrollment. A different id indicates a changed file."""

    @classmethod
    def from_stored(cls, stored: StoredRecording) -> Self | AudioError:
        """Return the excerpt of `stored`, or an `AudioError` if `stored` has no file path."""
        origin, name = stored.origin, EnrolledRecording.from_stored(stored).source
        if not origin:
            cause = "database format 1 stored no paths; enroll the original audio files again"
            return AudioError(f"{name}: {cause}", "not-found")
        if not origin.path:
            cause = "was not enrolled from a file, so its audio cannot be read; enroll it again"
            return AudioError(f"{name}: {cause}", "not-found")
        recording = Recording(
            name,
            Path(origin.path),
            start=origin.start,
            end=origin.end,
            channel=origin.channel,
            features=origin.features,
            vad=origin.vad and (Path(origin.vad[0]), origin.vad[1]),
            offset=origin.offset,
        )
        segments = [Segment(start, end) for start, end in origin.segments or ()]
        source = as_source(recording, name, raw_rate=origin.raw_rate)
        return cls(source, None, segments or None, stored.id)

    @property
    def origin(self) -> Origin:
        """The path and read parameters that a database stores to reload this audio."""
        content, raw_rate = self.source.content, self.source.raw_rate
        if isinstance(content, str):
            content = Recording("", Path(content))
        if not isinstance(content, Recording) or content.command:  # A command is never run again.
            return Origin(self.source.name)
        is_named_by_path = self.source.name == self.source.content
        intervals = tuple((segment.start, segment.end) for segment in self.segments or ())
        return Origin(
            name=str(content.path) if is_named_by_path else self.source.name,
            path=str(content.path),
            start=content.start and float(content.start),
            end=content.end and float(content.end),
            channel=parse_channel(content.channel or self.channel),
            offset=content.offset,
            features=content.features,
            vad=content.vad and (str(content.vad[0]), content.vad[1]),
            raw_rate=round(raw_rate) if raw_rate else None,
            segments=intervals or None,
        )

    def accumulate(self, system: System, force: bool) -> tuple[Excerpt, RecordingStats]:
        """Return the part of this excerpt to enroll, and its statistics.

        Unless `force` is true or `segments` is set, a recording with several speakers is reduced
        to its dominant speaker. Raises `AudioError` if no speaker has `MIN_DOMINANT_FRACTION` of
        the speech, or if the audio is unusable.
        """
        # Compute the side information that a later recalibration needs, even if it is unused now.
        fusion = system.fusion
        if not issubclass(fusion.auxiliary_type, AcousticFeatures):
            fusion = replace(fusion, auxiliary_type=AcousticFeatures)
        if force or self.segments:
            recording = fusion.accumulate(self.source, channel=self.channel, segments=self.segments)
        else:
            speaker_check = replace(system.diarizer, fusion=fusion).check_speakers
            recording = fusion.accumulate(
                self.source, channel=self.channel, speaker_check=speaker_check
            )
        if self.expected_id not in (None, compute_recording_id([recording.digest])):
            raise AudioError(f"{recording.name}: has changed since it was enrolled", "changed")
        clusters = recording.clusters
        if not clusters:
            return self, recording

        dominant_cluster = clusters[0]
        dominant_fraction = dominant_cluster.stats.seconds / sum(
            cluster.stats.seconds for cluster in clusters
        )
        if dominant_fraction < MIN_DOMINANT_FRACTION:
            advice = "diarize it and enroll the segments of one speaker"
            error = make_multiple_speakers_error(recording, clusters, advice)
            error.remedy = Remedy("force", "if it has only one speaker", True)
            raise error
        note = f"only the dominant speaker ({dominant_fraction:.0%} of the speech) is enrolled"
        warning = str(make_multiple_speakers_error(recording, clusters, note))
        excerpt, recording = replace(self, segments=dominant_cluster.segments).accumulate(
            system, force
        )
        return excerpt, replace(recording, warnings=(*recording.warnings, warning))

    def is_enrolled(self, stored: Sequence[StoredRecording], digest: bytes) -> bool:
        """Return whether `stored` contains this excerpt, whose samples have the hash `digest`."""
        if any(digest in recording.digests for recording in stored):
            return True
        format_1_groups = [recording for recording in stored if not recording.origin]
        content = self.source.content
        has_features = isinstance(content, Recording) and content.features
        if not format_1_groups or self.segments or has_features:
            return False
        format_1_digest = database_v1.compute_digest(self.source, self.channel)
        return any(format_1_digest in group.digests for group in format_1_groups)


def list_sources(audio: Any) -> list[Source]:
    """Flatten one or more recordings to a list, expanding directories and manifests.

    `audio` is an `Audio` value or a possibly nested iterable of them. Raises `SpeakerIdError` if it
    is empty.
    """
    if isinstance(audio, str | os.PathLike) and Path(audio).exists():
        return [as_source(recording) for recording in read_recordings(audio)]
    if is_audio(audio) or isinstance(audio, np.ndarray) or not isinstance(audio, Iterable):
        return [as_source(audio)]  # `as_source` raises for an array without a sample rate.
    sources = [source for element in audio for source in list_sources(element)]
    if not sources:
        raise SpeakerIdError("audio is empty; expected at least one recording")
    return sources


def list_excerpts(
    audio: Any, channel: int | str | None, segments: Sequence[Segment] | None = None
) -> list[Excerpt]:
    """List one excerpt per recording in `audio`, or one per channel of `segments`.

    `audio` is as in `list_sources`, and must be one recording if `segments` is given. `channel`
    overrides the channel of each segment.
    """
    sources = list_sources(audio)
    if segments is None:
        return [Excerpt(source, channel) for source in sources]
    if len(sources) != 1 or not segments:
        raise SpeakerIdError(
            f"received {len(sources)} recordings and {len(segments)} segments; "
            "expected one recording and at least one segment"
        )
    segments_by_channel: dict[int | None, list[Segment]] = {}
    for segment in segments:
        segments_by_channel.setdefault(segment.channel, []).append(segment)
    return [
        Excerpt(sources[0], channel or segment_channel, channel_segments)
        for segment_channel, channel_segments in segments_by_channel.items()
    ]
