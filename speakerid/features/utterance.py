"""A chunk of audio, analyzed once for all streams: its spectra, speech frames and bandwidth.

The constants of this package affect scores. `Preprocessor.version` identifies them in a model
file, so a change to any of them requires a new version.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import soxr

from speakerid.data.audio import MAX_RATE, Audio, get_audio_name, read_pieces
from speakerid.errors import AudioError, require
from speakerid.features import bandwidth
from speakerid.features.cleaning import normalize_samples
from speakerid.features.energy import (
    compute_frame_energies,
    dilate_mask,
    estimate_speech_level,
)
from speakerid.features.gating import gate_frames
from speakerid.features.spectrum import Framing, compute_power_spectrum
from speakerid.features.tones import remove_tones
from speakerid.formats.features import PreprocessorRecord
from speakerid.formats.records import Part, to_record
from speakerid.timelines.timeline import Segment
lazy from speakerid.features.hum import remove_hum

FRAMES_PER_SECOND = 100
MIN_PREPROCESSOR_RATE = 8000
MAX_CLIPPED_FRACTION = 0.005  # Above this fraction of samples, a recording is flagged as clipped.
SILENT_LEVEL_DB = -150

# Ranges below the speech level, in dB.
DIGITAL_SILENCE_RANGE_DB = 80
DYNAMIC_RANGE_LIMIT_DB = 60
SPEECH_DURATION_RANGE_DB = 45
PAUSE_RANGE_DB = 20  # A louder nonspeech frame is treated as interference, not as a pause.


class DetectionRule(NamedTuple):
    """The detection threshold on the odds of speech: a clipped power of the utterance's duration.

    The threshold rises with duration, because longer audio has more false alarms, and a short
    word has lower speech probabilities.
    """

    even_odds_seconds: float
    exponent: float
    min_odds: float
    max_odds: float

    def compute_threshold(self, seconds: float) -> float:
        """Return the speech probability threshold for an utterance of duration `seconds`."""
        odds = (seconds / self.even_odds_seconds) ** self.exponent
        odds = min(max(odds, self.min_odds), self.max_odds)
        return odds / (1 + odds)


DETECTION_RULES = {1: DetectionRule(3, 2.5, 0.2, 8), 2: DetectionRule(3.4, 6, 0.1, 12)}

_get_standard_framing = cache(Framing)  # Shares the cached properties between utterances.


@runtime_checkable
class Vad(Protocol):
    """A voice activity detector. To be saved in a model, it must be listed in `vad.VADS`."""

    record: ClassVar[Any]
    """The `Part` subclass in which it is stored, whose tag is its key in `VADS`."""

    def __call__(self, utterance: Utterance) -> np.ndarray:
        """Return the speech probability of each 10 ms frame, shape (n_frames,)."""

    def store(self) -> Part:
        """Return the settings as an instance of `record`."""


@dataclass(frozen=True)
class Preprocessor:
    """The settings for decoding, cleaning, speech frame selection and bandwidth detection.

    The defaults are those of older model files. `frontend.create_preprocessor` returns the
    settings for a new model.
    """

    rate: int
    vad: Vad
    click_ratio: float = 4
    """The amplitude ratio by which a click exceeds all samples within 25 ms of it."""
    tones: Literal["all", "mains", "none"] = "all"
    """The stationary tones to subtract."""
    margin_seconds: float = 0.3
    """Frames this close to speech are context for deltas and for the noise estimate."""
    keep_margin: bool = False
    """Treat the whole margin as speech, for a VAD that misses weak sounds."""
    min_seconds: float = 0.1
    """The minimum duration of speech in a usable utterance."""
    narrowband_db: float = -32
    """Audio whose upper band is weaker than this, relative to the voice band, is narrowband."""
    find_upsampling: bool = True
    """Also classify audio as narrowband if its upper band is a resampling artifact."""
    energy_gating: bool = False
    """Also treat as speech the frames of the margin that rise above the noise floor."""
    version: Literal[1, 2] = 1
    """The version of the algorithms and their constants. Version 2 has another `DetectionRule`."""

    def __post_init__(self) -> None:
        """Raise `SpeakerIdError` if `rate` or `margin_seconds` is out of range."""
        require(
            MIN_PREPROCESSOR_RATE <= self.rate <= MAX_RATE,
            f"rate is {self.rate}; expected {MIN_PREPROCESSOR_RATE} to {MAX_RATE} Hz",
        )
        require(
            0 <= self.margin_seconds <= 10,
            f"margin_seconds is {self.margin_seconds}; expected 0 to 10",
        )

    def read_utterances(
        self,
        audio: Audio,
        *,
        channel: int | str | None = None,
        segments: Sequence[Segment] | None = None,
        digest: bool = False,
    ) -> Utterances:
        """Read a recording, or only its `segments`, in chunks of one to two minutes."""
        return Utterances(self, audio, channel, segments, digest)

    def clean_samples(self, samples: np.ndarray) -> np.ndarray:
        """Return a peak-normalized copy of (n_samples,) `samples` without DC, clicks or tones."""
        cleaned = normalize_samples(samples, self.rate, self.click_ratio)
        if self.tones == "all":
            remove_tones(cleaned, self.rate)
        elif self.tones == "mains":
            remove_hum(cleaned, self.rate)
        return cleaned

    def store(self) -> PreprocessorRecord:
        """Return the settings as a record for the model file."""
        return to_record(self, PreprocessorRecord, vad=self.vad.store())


class FrameSelection(NamedTuple):
    """The frames that a frontend processes, and those of them that it returns."""

    context_indices: np.ndarray
    """Indices into the spectrum of the speech frames and their margins."""
    kept_indices: np.ndarray
    """Indices into `context_indices` of the speech frames."""


class Utterance:
    """Mono samples at the preprocessor's rate, with the analysis that all streams share.

    Parameters
    ----------
    samples
        Shape (n_samples,). They are not modified.
    preprocessor
        The settings of the analysis.
    offset
        Seconds from the start of the recording.
    speech_probabilities
        Shape (n_frames,), to use instead of running the VAD. Frames are 10 ms apart.

    Attributes
    ----------
    cleaned
        The result of `Preprocessor.clean_samples`.
    framing
        The framing of the standard spectrum.
    loudness, smoothed_loudness
        The energy in dB of each frame in the voice band, and its moving average.
    level
        The speech level in dB: the 90th percentile of `smoothed_loudness` over the speech frames.
    is_speech, is_near_speech
        Frame masks: the VAD's decisions, and those with their margins.
    """

    def __init__(
        self,
        samples: np.ndarray,
        preprocessor: Preprocessor,
        offset: float = 0,
        speech_probabilities: np.ndarray | None = None,
    ) -> None:
        self.samples = samples
        self.preprocessor = preprocessor
        self.rate = preprocessor.rate
        self.offset = offset
        self.cleaned = preprocessor.clean_samples(samples)
        self.framing = _get_standard_framing(self.rate)
        self._spectra: dict[Framing, np.ndarray] = {}
        # The voice band gives the same energies for narrowband and wideband audio.
        voice_power = self.get_band_power(*bandwidth.VOICE_BAND)
        self.loudness, self.smoothed_loudness = compute_frame_energies(voice_power)
        if speech_probabilities is None:
            speech_probabilities = preprocessor.vad(self)
        self._set_speech_masks(speech_probabilities)

    @property
    def seconds(self) -> float:
        """The duration of the samples."""
        return len(self.samples) / self.rate

    @property
    def speech_seconds(self) -> float:
        """The duration of the speech frames within `SPEECH_DURATION_RANGE_DB` of `level`."""
        is_audible = self._is_kept & self._get_range_mask(SPEECH_DURATION_RANGE_DB)
        return int(np.count_nonzero(is_audible)) / FRAMES_PER_SECOND

    @property
    def is_narrow(self) -> bool:
        """Whether the speech is narrowband, by `narrowband_db` or by `find_upsampling`."""
        if self.rate < bandwidth.MIN_WIDEBAND_RATE:
            return True
        settings, power = self.preprocessor, self.compute_power(self.framing)
        # The frames that energy gating adds may contain wideband noise next to narrowband speech.
        mask = self.is_speech if settings.energy_gating else self._is_kept
        if bandwidth.measure_upper_band_db(power, self.framing, mask) < settings.narrowband_db:
            return True
        if not settings.find_upsampling:
            return False
        return bandwidth.has_stopband(power, self.framing, mask) or self.is_mirrored

    @property
    def is_mirrored(self) -> bool:
        """Whether the upper band is a spectral image left by an unfiltered resampler."""
        if self.rate < bandwidth.MIN_WIDEBAND_RATE:
            return False
        return bandwidth.is_mirrored(self.compute_power(self.framing), self.framing, self._is_kept)

    @property
    def rejection_reason(self) -> str | None:
        """The error message for an unusable utterance, or None if it is usable.

        An utterance is rejected if its duration or `speech_seconds` is below
        `preprocessor.min_seconds`, if `level` is below `SILENT_LEVEL_DB`, or if the speech
        probability exceeds `_detection_threshold` for less than ``min_seconds / 2`` seconds.
        """
        min_seconds = self.preprocessor.min_seconds
        if len(self.loudness) < round(min_seconds * FRAMES_PER_SECOND):
            return f"is too short: at least {min_seconds:g} s is needed"
        if self.level < SILENT_LEVEL_DB:
            return "is silent"
        n_speech_frames = np.count_nonzero(self.speech_probabilities > self._detection_threshold)
        if (
            n_speech_frames / FRAMES_PER_SECOND < min_seconds / 2
            or self.speech_seconds < min_seconds
        ):
            return "holds no speech"
        return None

    def compute_power(self, framing: Framing) -> np.ndarray:
        """Return the cached power spectrum of `cleaned`, shape (n_bins, n_frames)."""
        power = self._spectra.get(framing)
        if power is None:
            samples = self.cleaned
            if framing.rate != self.rate:
                samples = soxr.resample(samples, self.rate, framing.rate, quality="LQ")
            power = self._spectra[framing] = compute_power_spectrum(samples, framing)
        return power

    def get_band_power(self, low_hz: float, high_hz: float) -> np.ndarray:
        """Return the rows of the standard spectrum from `low_hz` to `high_hz`."""
        return self.compute_power(self.framing)[self.framing.get_bins(low_hz, high_hz)]

    def crop(self, start: float, end: float) -> Utterance:
        """Return seconds `start` to `end` of the recording, reusing the speech probabilities."""
        n_frames = len(self.loudness)
        start_frame = min(max(self._get_frame_index(start), 0), n_frames - 1)
        end_frame = min(max(self._get_frame_index(end), start_frame + 1), n_frames)
        hop = self.framing.hop_samples
        return Utterance(
            self.samples[start_frame * hop : end_frame * hop],
            self.preprocessor,
            self.offset + start_frame / FRAMES_PER_SECOND,
            self.speech_probabilities[start_frame:end_frame],
        )

    def restrict_to_frames(self, mask: np.ndarray) -> Self:
        """Return a copy that uses only the frames in the (n_frames,) `mask`. Spectra are shared."""
        restricted = copy(self)
        restricted._set_speech_masks(self.speech_probabilities * mask, mask)
        return restricted

    def segments_to_mask(self, segments: Sequence[Segment]) -> np.ndarray:
        """Return the (n_frames,) mask of the frames within the recording's `segments`."""
        mask = np.zeros(len(self.loudness), bool)
        for segment in segments:
            start_frame = max(self._get_frame_index(segment.start), 0)
            end_frame = max(self._get_frame_index(segment.end), 0)
            mask[start_frame:end_frame] = True
        return mask

    def select_speech_frames(self, range_db: float, framing: Framing) -> FrameSelection:
        """Select the speech frames of `framing` that are within `range_db` of `level`."""
        key = (range_db, framing.rate, framing.hop)
        if key not in self._selections:
            is_audible = self._get_range_mask(max(range_db, DIGITAL_SILENCE_RANGE_DB))
            is_context = self.is_near_speech & is_audible
            is_kept = self._is_kept & self._get_range_mask(range_db)
            n_frames = self.compute_power(framing).shape[1]
            hop_ratio = framing.hop / self.framing.hop
            if n_frames != len(is_context) or hop_ratio != 1:
                standard_indices = ((np.arange(n_frames) + 0.5) * hop_ratio).astype(int)
                is_context = is_context.take(standard_indices, mode="clip")
                is_kept = is_kept.take(standard_indices, mode="clip")
            self._selections[key] = FrameSelection(
                is_context.nonzero()[0], is_kept[is_context].nonzero()[0]
            )
        return self._selections[key]

    def quality(self) -> dict[str, float]:
        """Return the quality measures for calibration: the dynamic range of the speech in dB."""
        mask = self.is_near_speech & self._get_range_mask(DYNAMIC_RANGE_LIMIT_DB)
        energies_db = np.sort(self.loudness[mask])
        return {"dynamic_range_db": self.level - float(energies_db[len(energies_db) // 10])}

    @property
    def _detection_threshold(self) -> float:
        """The speech probability that must be exceeded for at least ``min_seconds / 2`` seconds."""
        return DETECTION_RULES[self.preprocessor.version].compute_threshold(self.seconds)

    def _set_speech_masks(
        self, probabilities: np.ndarray, is_allowed: np.ndarray | None = None
    ) -> None:
        """Derive `level` and the frame masks from `probabilities`, and clear cached selections.

        If the (n_frames,) mask `is_allowed` is given, the speech margins are limited to it.
        """
        settings = self.preprocessor
        self.speech_probabilities = probabilities
        self.is_speech = probabilities > 0.5
        if np.count_nonzero(self.is_speech) < settings.min_seconds * FRAMES_PER_SECOND:
            # The probabilities of a short word may stay below 0.5, so the threshold is lowered.
            self.is_speech = probabilities > min(0.6 * self._detection_threshold, 0.5)
        self.level = estimate_speech_level(self.smoothed_loudness, self.is_speech)
        margin_frames = round(settings.margin_seconds * FRAMES_PER_SECOND)
        self.is_near_speech = dilate_mask(self.is_speech, margin_frames)
        if is_allowed is not None:
            self.is_near_speech &= is_allowed

        if settings.keep_margin:
            self._is_kept = self.is_near_speech
        elif settings.energy_gating:
            self._is_kept = gate_frames(
                self.loudness,
                self.smoothed_loudness,
                self.level,
                probabilities,
                self.is_speech,
                self.is_near_speech,
            )
        else:
            is_pause = self.loudness < self.level - PAUSE_RANGE_DB
            self.is_near_speech &= self.is_speech | is_pause
            self._is_kept = self.is_speech
        self._selections: dict[tuple[float, ...], FrameSelection] = {}

    def _get_frame_index(self, recording_seconds: float) -> int:
        """Convert a time in the recording to a frame index, limited to the utterance's end."""
        return round(min(recording_seconds - self.offset, self.seconds) * FRAMES_PER_SECOND)

    def _get_range_mask(self, range_db: float) -> np.ndarray:
        """Return the mask of the frames that are less than `range_db` below `level`."""
        return self.loudness > self.level - range_db


class Utterances:
    """An iterable over the utterances of a recording that contain speech.

    Iteration raises `AudioError` with the code ``no-speech`` if there are none. The attributes of
    `source`, such as its warnings, are complete when iteration ends.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        audio: Audio,
        channel: int | str | None,
        segments: Sequence[Segment] | None,
        digest: bool,
    ) -> None:
        self._preprocessor = preprocessor
        self._audio = audio
        self._segments = segments
        self.source = read_pieces(audio, preprocessor.rate, channel=channel, digest=digest)

    def __iter__(self) -> Iterator[Utterance]:
        """Yield each chunk that contains speech. Raise `AudioError` if no chunk does."""
        offset = 0.0
        has_speech = False
        rejection_reasons = set()
        for samples in self.source:
            utterance = Utterance(samples, self._preprocessor, offset)
            offset += utterance.seconds
            if self._segments is not None:
                utterance = utterance.restrict_to_frames(utterance.segments_to_mask(self._segments))
            if reason := utterance.rejection_reason:
                rejection_reasons.add(reason)
            else:
                has_speech = True
                yield utterance
        if not has_speech:
            name = get_audio_name(self._audio)
            raise AudioError(f"{name}: {min(rejection_reasons)}", "no-speech")
