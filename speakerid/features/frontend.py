"""The MFCC frontend: from audio to normalized cepstral frames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
lazy from librosa import mel_frequencies  # `librosa.filters` takes a second to import.

from speakerid.data.audio import MAX_RATE, MIN_RATE, Audio, read_pieces
from speakerid.errors import SpeakerIdError
from speakerid.features.cmvn import normalize_frames
from speakerid.features.mfcc import append_deltas, build_dct_matrix, subtract_noise
from speakerid.features.spectrum import (
    Framing,
    SparseFilters,
    build_triangular_filters,
    compute_power_spectrum,
)
from speakerid.features.utterance import (
    MIN_PREPROCESSOR_RATE,
    FrameSelection,
    Preprocessor,
    Utterance,
    Vad,
)
from speakerid.features.vad import EnergyVad, LearnedVad, NoVad, resolve_vad
from speakerid.formats.features import FrontendRecord
from speakerid.formats.records import Storable

Normalization = Literal["mean-variance", "mean", "sliding", "warp", "none"]
CORNER_FREQUENCIES = {"mel": 700.0, "linear": 1e8}
MAX_FILTERS = 256
MIN_ENERGY = 1e-30


@dataclass(frozen=True, eq=False)
class FilterBank:
    """Triangular filters, evenly spaced in ``log(1 + frequency / corner)``."""

    design: tuple[float, ...]
    """The rate, FFT size, filter count, and the lowest, highest and corner frequencies in Hz."""
    weights: np.ndarray
    """Shape (n_fft // 2 + 1, n_filters)."""

    @classmethod
    def build(cls, design: tuple[float, ...]) -> FilterBank:
        """Compute the weights for `design`. Raises `SpeakerIdError` if a filter has no bin."""
        rate, n_fft, n_filters, low, high, corner = design
        scale = CORNER_FREQUENCIES["mel"] / corner  # Maps `corner` to that of the mel scale.
        edges = mel_frequencies(int(n_filters) + 2, fmin=low * scale, fmax=high * scale, htk=True)
        weights = build_triangular_filters(np.fft.rfftfreq(int(n_fft), 1 / rate) * scale, edges)
        if not weights.any(axis=0).all():
            raise SpeakerIdError(
                f"n_filters is {n_filters}, too many for {low:g} to {high:g} Hz with an FFT size "
                f"of {n_fft}; use fewer filters or a longer window"
            )
        return cls(design, weights.astype(np.float32))


class TimedFrames(NamedTuple):
    """Feature frames with their positions in the recording."""

    frames: np.ndarray
    """Shape (n_frames, n_features), float32."""
    times: np.ndarray
    """The center of each frame in seconds from the start of the recording, shape (n_frames,)."""


@dataclass(frozen=True)
class Frontend(Storable):
    """MFCC settings. Times are in seconds, and frequencies in Hz.

    Raises `SpeakerIdError` if a setting is out of range.
    """

    rate: int = 16_000
    """The sample rate to which audio is resampled."""
    window: float = 0.025
    hop: float = 0.01
    preemphasis: float = 0.97
    n_filters: int = 40
    low: float = 20
    """The lower edge of the filter bank."""
    high: float | None = None
    """The upper edge of the filter bank; by default 95% of the Nyquist frequency."""
    scale: Literal["mel", "linear"] | float = "mel"
    """The filter spacing, or the frequency at which it changes from linear to logarithmic."""
    denoise: bool = False
    """Subtract the mean spectrum of the quietest tenth of the frames."""
    root: float = 0
    """If above 0, compress energies by this exponent instead of the logarithm."""
    n_cepstra: int = 20
    energy: bool = False
    """Replace c0 with the frame's log energy."""
    deltas: int = 2
    """The number of delta orders."""
    speech_range: float | None = 35
    """Keep the speech frames within this many dB of the speech level. None keeps all frames."""
    normalization: Normalization = "mean-variance"
    normalization_window: float = 3
    """The window of the ``sliding`` and ``warp`` normalizations."""
    floor: float = 3e-7
    """Added to each filter's energy, relative to the speech level."""
    denoise_floor: float = 0.1
    """The minimum fraction of each energy that `denoise` leaves."""
    filters: FilterBank | None = field(default=None, repr=False, compare=False)
    """Built from the settings and saved with them, so that models survive library upgrades."""

    record = FrontendRecord

    def __post_init__(self) -> None:
        """Validate the settings, and build `filters` unless it already matches them."""
        self._check_types()
        high = 0.475 * self.rate if self.high is None else self.high
        corner = (
            CORNER_FREQUENCIES.get(self.scale, 0) if isinstance(self.scale, str) else self.scale
        )
        self._check_ranges(high, corner)
        n_fft = self.framing.n_fft
        design = (self.rate, n_fft, self.n_filters, self.low, high, corner)
        if self.filters is None or self.filters.design != design:
            object.__setattr__(self, "filters", FilterBank.build(design))
            return
        weights, expected_shape = self.filters.weights, (n_fft // 2 + 1, self.n_filters)
        if weights.shape != expected_shape or weights.min() < 0:
            raise SpeakerIdError(
                f"filters.weights has shape {weights.shape}; "
                f"expected nonnegative values of shape {expected_shape}"
            )

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Frontend:
        """Build a frontend from user input. An unknown setting raises `SpeakerIdError`."""
        known_names = [setting.name for setting in fields(cls) if setting.repr]
        for name in settings:
            if name not in known_names:
                raise SpeakerIdError(
                    f"{name}: unknown frontend setting; a frontend's settings are "
                    f"{', '.join(known_names)}"
                )
        return cls(**settings)

    @property
    def n_features(self) -> int:
        """The dimension of a frame."""
        return self.n_cepstra * (1 + self.deltas)

    @cached_property
    def framing(self) -> Framing:
        """The settings of the power spectrum."""
        return Framing(self.rate, self.window, self.hop, self.preemphasis)

    @property
    def is_narrow(self) -> bool:
        """Whether the filter bank lies within the telephone band."""
        return (self.high or self.rate / 2) <= 4000

    def __call__(
        self, samples: np.ndarray, rate: int, *, vad: str | Vad | None = None
    ) -> np.ndarray:
        """Apply `read` to `samples` of shape (n_samples,) or (n_samples, n_channels) at `rate`."""
        return self.read((samples, rate), vad=vad)

    def read(
        self,
        audio: Audio,
        *,
        channel: int | str | None = None,
        vad: str | Vad | Preprocessor | None = None,
    ) -> np.ndarray:
        """Compute the frames of a recording.

        Parameters
        ----------
        audio
            A path, `Recording`, file object, file contents, or ``(samples, rate)``.
        channel
            The channel of multichannel audio, counted from 1.
        vad
            A VAD, its name, or a model's preprocessor; by default the learned VAD.

        Returns
        -------
        np.ndarray
            Shape (n_frames, n_features), float32.

        Raises
        ------
        AudioError
            If the audio is unreadable, or has no speech and `speech_range` is not None.
        """
        chunks = [
            self.frames(utterance) for utterance in self._iter_utterances(audio, channel, vad)
        ]
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

    def read_with_times(
        self,
        audio: Audio,
        *,
        channel: int | str | None = None,
        vad: str | Vad | Preprocessor | None = None,
    ) -> TimedFrames:
        """Return the frames of `read` and the time of each, as ``(frames, times)``."""
        frames, times = [], []
        for utterance in self._iter_utterances(audio, channel, vad):
            frames.append(self.frames(utterance))
            times.append(self.get_frame_times(utterance))
        return TimedFrames(np.concatenate(frames), np.concatenate(times))

    def read_unprocessed(self, audio: Audio, *, channel: int | str | None = None) -> np.ndarray:
        """Return the features of every frame, without cleaning, VAD or level normalization.

        `speech_range` is ignored, and `floor` is relative to the largest filter energy. The
        parameters and the result are otherwise those of `read`.
        """
        chunks = []
        for samples in read_pieces(audio, self.rate, channel=channel):
            energies = self._sparse_filters.apply(compute_power_spectrum(samples, self.framing))
            floor = max(self.floor * float(energies.max()), MIN_ENERGY)
            chunks.append(self._compute_frames(energies, floor, np.arange(energies.shape[1])))
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

    def frames(self, utterance: Utterance) -> np.ndarray:
        """Return the normalized speech frames of `utterance`, shape (n_frames, n_features)."""
        context_indices, kept_indices = self._select_frames(utterance)
        if not len(kept_indices):
            return np.empty((0, self.n_features), np.float32)
        power = utterance.compute_power(self.framing)
        energies = self._sparse_filters.apply(power, gain=10 ** (-utterance.level / 10))
        if len(context_indices) < power.shape[1]:
            energies = energies.take(context_indices, axis=1)
        return self._compute_frames(energies, self.floor, kept_indices)

    def get_frame_times(self, utterance: Utterance) -> np.ndarray:
        """Return the center of each row of `frames`, in seconds from the recording's start."""
        context_indices, kept_indices = self._select_frames(utterance)
        hop_seconds = self.framing.hop_samples / self.rate
        return utterance.offset + (context_indices[kept_indices] + 0.5) * hop_seconds

    def _iter_utterances(
        self, audio: Audio, channel: int | str | None, vad: str | Vad | Preprocessor | None
    ) -> Iterator[Utterance]:
        """Yield the preprocessed chunks of `audio`; with `speech_range=None`, also nonspeech."""
        preprocessor = self._default_preprocessor if vad is None else vad
        if not isinstance(preprocessor, Preprocessor):
            preprocessor = create_preprocessor_for_frontends([self], resolve_vad(preprocessor))
        if self.speech_range is not None:
            yield from preprocessor.read_utterances(audio, channel=channel)
            return
        offset = 0.0
        for samples in read_pieces(audio, preprocessor.rate, channel=channel):
            yield Utterance(samples, preprocessor, offset)
            offset += len(samples) / preprocessor.rate

    def _select_frames(self, utterance: Utterance) -> FrameSelection:
        """Return the speech frames of `utterance`, or all frames if `speech_range` is None."""
        if self.speech_range is None:
            indices = np.arange(utterance.compute_power(self.framing).shape[1])
            return FrameSelection(indices, indices)
        return utterance.select_speech_frames(self.speech_range, self.framing)

    def _compute_frames(
        self, energies: np.ndarray, floor: float, kept_indices: np.ndarray
    ) -> np.ndarray:
        """Map (n_filters, n_frames) `energies`, which are overwritten, to normalized frames."""
        if self.denoise:
            energies = subtract_noise(energies, self.denoise_floor)
        energies += floor
        frames = append_deltas(self._compute_cepstra(energies), self.deltas, kept_indices)
        normalize_frames(frames, self.normalization, round(self.normalization_window / self.hop))
        return frames

    def _compute_cepstra(self, energies: np.ndarray) -> np.ndarray:
        """Map (n_filters, n_frames) `energies` to (n_cepstra, n_frames) cepstra."""
        compressed, dct_matrix = np.log(energies), self._dct_matrix
        if self.root:
            compressed *= np.float32(self.root)
            np.exp(compressed, out=compressed)
            dct_matrix = dct_matrix / compressed.mean(axis=1)  # Cancels per-filter channel gains.
        cepstra = dct_matrix @ compressed
        if self.energy:
            cepstra[0] = np.log(energies.sum(axis=0))
        return cepstra

    def _check_types(self) -> None:
        """Raise `SpeakerIdError` if a setting has the wrong type."""
        for name in "rate", "n_filters", "n_cepstra", "deltas":
            self._check_setting(name, isinstance(getattr(self, name), Integral), "an integer")
        for name in "energy", "denoise":
            self._check_setting(name, isinstance(getattr(self, name), bool), "true or false")
        for name in (
            *("window", "hop", "preemphasis", "low", "root"),
            *("normalization_window", "floor", "denoise_floor"),
        ):
            self._check_setting(name, isinstance(getattr(self, name), Real), "a number")
        for name in "high", "speech_range":
            self._check_setting(
                name, isinstance(getattr(self, name), Real | None), "a number or null"
            )
        self._check_setting("scale", isinstance(self.scale, Real | str), "a name or a number")

    def _check_ranges(self, high: float, corner: float) -> None:
        """Raise `SpeakerIdError` if a setting is out of range. `high` and `corner` are in Hz."""
        nyquist, methods = self.rate / 2, get_args(Normalization)
        self._check_setting("rate", MIN_RATE <= self.rate <= MAX_RATE, f"{MIN_RATE} to {MAX_RATE}")
        self._check_setting("window", 0.002 <= self.window <= 0.1, "0.002 to 0.1")
        self._check_setting("hop", 0.002 <= self.hop <= self.window, f"0.002 to {self.window}")
        for name in "preemphasis", "root":
            self._check_setting(name, 0 <= getattr(self, name) <= 1, "0 to 1")
        for name in "floor", "denoise_floor":
            self._check_setting(name, 0 < getattr(self, name) < 1, "above 0 and below 1")
        self._check_setting("high", 0 < high <= nyquist, f"above 0 and at most {nyquist:g}")
        self._check_setting("low", 0 <= self.low < high, f"at least 0 and below {high:g}")
        self._check_setting("scale", corner > 0, "'mel', 'linear' or a frequency above 0")
        self._check_setting("n_filters", 1 <= self.n_filters <= MAX_FILTERS, f"1 to {MAX_FILTERS}")
        self._check_setting(
            "n_cepstra", 1 <= self.n_cepstra <= self.n_filters, f"1 to {self.n_filters}"
        )
        self._check_setting("deltas", 0 <= self.deltas <= 3, "0 to 3")
        if self.speech_range is not None:
            self._check_setting("speech_range", self.speech_range >= 10, "at least 10")
        self._check_setting("normalization", self.normalization in methods, f"one of {methods}")
        min_window = 2 * self.hop
        is_valid = min_window <= self.normalization_window < np.inf
        self._check_setting("normalization_window", is_valid, f"finite and at least {min_window:g}")

    def _check_setting(self, name: str, is_valid: bool, expected: str) -> None:
        """Raise `SpeakerIdError` with the value of the setting `name` unless `is_valid`."""
        if not is_valid:
            raise SpeakerIdError(f"frontend {name} is {getattr(self, name)!r}; expected {expected}")

    @cached_property
    def _default_preprocessor(self) -> Preprocessor:
        """The preprocessor that is used if no `vad` is given.

        With ``speech_range=None`` the audio may not be speech and all frames are kept, so the
        energy VAD is used, only to estimate the signal level.
        """
        vad = EnergyVad() if self.speech_range is None else LearnedVad()
        return create_preprocessor_for_frontends([self], vad)

    @cached_property
    def _sparse_filters(self) -> SparseFilters:
        """The filter bank in sparse form."""
        assert self.filters is not None
        return SparseFilters(self.filters.weights)

    @cached_property
    def _dct_matrix(self) -> np.ndarray:
        """The DCT matrix, of shape (n_cepstra, n_filters)."""
        return build_dct_matrix(self.n_cepstra, self.n_filters)


def create_preprocessor_for_frontends(frontends: Iterable[Frontend], vad: Vad) -> Preprocessor:
    """Return the preprocessor of a new model, at the highest rate of its `frontends`."""
    rate = max(MIN_PREPROCESSOR_RATE, *(frontend.rate for frontend in frontends))
    return create_preprocessor(rate, vad)


def create_preprocessor(rate: int, vad: Vad) -> Preprocessor:
    """Return the preprocessor of a new model that uses `vad` at `rate` Hz."""
    # These VADs are also used for nonspeech audio, which may be tonal, so only hum is removed.
    if isinstance(vad, EnergyVad | NoVad):
        return Preprocessor(rate, vad, tones="mains", keep_margin=True, version=2)
    return Preprocessor(rate, vad, energy_gating=isinstance(vad, LearnedVad), version=2)
