"""Precomputed features, behind the interfaces of the preprocessor and the frontend."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from speakerid.data.audio import Audio, as_source
from speakerid.data.catalog import Recording
from speakerid.errors import AudioError, SpeakerIdError
from speakerid.formats.features import PrecomputedFeaturesRecord
from speakerid.formats.records import Storable
from speakerid.timelines.timeline import Segment
lazy from speakerid.data.kaldi import read_features

HOP_SECONDS = 0.01  # Kaldi's default; an archive does not store the hop.


@dataclass(frozen=True, eq=False)
class FeatureUtterance:
    """The counterpart of `Utterance` for precomputed features."""

    samples: np.ndarray  # (n_frames, n_features)

    rate = round(1 / HOP_SECONDS)
    is_narrow = False

    @property
    def speech_seconds(self) -> float:
        """The duration of all frames."""
        return len(self.samples) * HOP_SECONDS

    def quality(self) -> dict[str, float]:
        """Return no quality measures, because they require audio."""
        return {}


class FeatureUtterances:
    """The counterpart of `Utterances` for one archive entry. It also serves as its `source`."""

    warnings = ()
    clipped = 0.0

    def __init__(self, recording: Recording) -> None:
        self.frames, self.source = read_features(recording), self

    @property
    def digest(self) -> hashlib._Hash:
        """The SHA-256 hash of the frames."""
        return hashlib.sha256(self.frames.tobytes())

    def __iter__(self) -> Iterator[FeatureUtterance]:
        """Yield the whole archive entry as one utterance."""
        yield FeatureUtterance(self.frames)


@dataclass(frozen=True)
class PrecomputedFeatures(Storable):
    """The preprocessor and frontend of a model that takes frames from a Kaldi archive."""

    n_features: int

    record = PrecomputedFeaturesRecord
    is_narrow = False

    def read_utterances(
        self,
        audio: Audio,
        *,
        channel: int | str | None = None,
        segments: Sequence[Segment] | None = None,
        digest: bool = False,
    ) -> FeatureUtterances:
        """Read the archive entry of `audio`.

        Raises `AudioError` if there is no entry, or if its dimension differs from `n_features`.
        """
        source = as_source(audio)
        if not (isinstance(source.content, Recording) and source.content.features):
            raise AudioError(
                f"{source.name}: this model has no frontend; expected features from an ark/scp"
            )
        if segments is not None:
            raise SpeakerIdError(
                "segments require audio, but this model takes precomputed features; "
                "expected segments=None"
            )
        utterances = FeatureUtterances(source.content)
        if (n_features := utterances.frames.shape[1]) != self.n_features:
            raise AudioError(
                f"{source.name}: has {n_features} features; expected {self.n_features} per frame"
            )
        return utterances

    def frames(self, utterance: FeatureUtterance) -> np.ndarray:
        """Return the frames unchanged, shape (n_frames, n_features)."""
        return utterance.samples
