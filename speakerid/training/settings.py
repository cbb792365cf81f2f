"""The options of training, and the defaults of each method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from speakerid.errors import SpeakerIdError, require
from speakerid.features.frontend import Frontend
from speakerid.features.utterance import Vad
from speakerid.features.vad import resolve_vad
from speakerid.scoring.normalization import Norm
from speakerid.streams.gmm import FrameSource
from speakerid.streams.gmm_ubm import GmmUbm, Parameter, check_map_settings, parse_parameters

Method = Literal["isv", "gmm-ubm", "ivector"]
FrontendSettings = dict[str, Any]

# The frontends differ as much as possible, so that the errors of their streams are less correlated.
_DENOISED: FrontendSettings = {"denoise": True, "speech_range": 45}
_TELEPHONE: FrontendSettings = {"high": 3900, "n_filters": 32, "speech_range": 45}
_HIGH_RESOLUTION: FrontendSettings = {"deltas": 1, "root": 0.15, "speech_range": 45}
WIDEBAND_FRONTENDS: tuple[FrontendSettings, ...] = (
    _DENOISED,
    _DENOISED | {"scale": 1500.0, "root": 0.1, "speech_range": 35},
    _HIGH_RESOLUTION | {"scale": 3000.0, "n_filters": 60, "n_cepstra": 30},
    _DENOISED | {"scale": "linear", "n_filters": 50},
    {"normalization": "mean", "speech_range": 30},
)
# A long window on the lowest band resolves the harmonics, so this frontend captures pitch.
PITCH_FRONTEND: FrontendSettings = (
    _HIGH_RESOLUTION
    | {"rate": 4000, "window": 0.052, "preemphasis": 0.0, "high": 700}
    | {"scale": "linear", "n_filters": 30, "n_cepstra": 24}
)
TELEPHONE_FRONTENDS: tuple[FrontendSettings, ...] = (
    _TELEPHONE | {"scale": "linear"},
    _TELEPHONE | {"scale": 2000.0, "normalization": "mean", "speech_range": 30},
    _TELEPHONE | _DENOISED | {"root": 0.1},
    _TELEPHONE
    | {"scale": "linear", "normalization": "mean", "low": 200, "high": 3600, "n_cepstra": 13},
)


@dataclass(frozen=True)
class Defaults:
    """The defaults of a method.

    Attributes
    ----------
    components, rank
        Upper limits. Lower values are used for a small corpus.
    wide, narrow, telephone_only
        The frontends for wideband trials, for both bands, and for narrowband trials only.
    """

    components: int
    rank: int
    norm: Norm | None
    augment: bool
    wide: tuple[FrontendSettings, ...] = ({},)
    narrow: tuple[FrontendSettings, ...] = ()
    telephone_only: tuple[FrontendSettings, ...] = ()


DEFAULTS = {
    "isv": Defaults(
        128, 48, "adaptive-s", True, WIDEBAND_FRONTENDS, (PITCH_FRONTEND,), TELEPHONE_FRONTENDS
    ),
    "gmm-ubm": Defaults(512, 0, None, False),
    "ivector": Defaults(
        256, 300, "adaptive-s", True, WIDEBAND_FRONTENDS[:1], TELEPHONE_FRONTENDS[:1]
    ),
}
_CHOICES: dict[str, tuple[str | None, ...]] = {
    "method": get_args(Method),
    "norm": (*get_args(Norm), "none", None),
    "start": ("split", "kmeans"),
}
_RANGES = {
    "n_components": (1, 65_536),
    "rank": (1, 1000),
    "rate": (8000, 48_000),
    "seed": (0, 2**32 - 1),
}


@dataclass(frozen=True)
class Settings:
    """The options of `train`. None selects a default that depends on the method and the data.

    Attributes
    ----------
    rank
        The rank of the session subspace, or the dimension of the i-vectors.
    vad
        A VAD, or its name in `VADS`.
    frontends
        Frontends, or settings for frontends at the model's rate. Their streams are fused.
    start
        How the UBM is initialized.
    relevance, top, adapt
        For ``gmm-ubm``: the MAP relevance factor, the components scored per frame (None means
        all), and the adapted parameters.
    """

    method: Method = "isv"
    n_components: int | None = None
    rank: int | None = None
    norm: Norm | Literal["none"] | None = None
    augment: bool | None = None
    rate: int | None = None
    vad: str | Vad = "learned"
    frontends: Sequence[Frontend | Mapping[str, Any]] = ()
    start: Literal["split", "kmeans"] = "split"
    relevance: float = GmmUbm.relevance
    top: int | None = GmmUbm.top
    adapt: tuple[Parameter, ...] = GmmUbm.adapt
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                names = ", ".join(filter(None, choices))
                raise SpeakerIdError(f"{name} must be one of {names}, not {value!r}")
        for name, (minimum, maximum) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not minimum <= value <= maximum:
                raise SpeakerIdError(f"{name} must be from {minimum:,} to {maximum:,}, not {value}")
        resolve_vad(self.vad)
        object.__setattr__(self, "adapt", parse_parameters(self.adapt))
        check_map_settings(self.relevance, self.top)
        for name in "relevance", "top", "adapt":
            require(
                self.method == "gmm-ubm" or getattr(self, name) == getattr(GmmUbm, name),
                f"{name} applies only to the method gmm-ubm, not {self.method}",
            )

    @property
    def defaults(self) -> Defaults:
        """The defaults of `method`."""
        return DEFAULTS[self.method]

    @property
    def cohort_norm(self) -> Norm | None:
        """The score normalization to use, or None."""
        return None if self.norm == "none" else self.norm or self.defaults.norm

    @property
    def detector(self) -> Vad:
        """The VAD that `vad` names."""
        return resolve_vad(self.vad)

    def create_frontends(self, rate: int) -> tuple[Frontend, ...]:
        """Create the configured `frontends` at `rate` Hz, or the method's defaults if empty."""
        narrowband = self.defaults.narrow + self.defaults.telephone_only
        wideband = () if rate <= 8000 and narrowband else self.defaults.wide
        frontends = []
        for frontend in self.frontends or wideband + narrowband:
            if isinstance(frontend, Frontend):
                frontends.append(frontend)
            else:
                frontends.append(Frontend.from_settings({"rate": rate, **frontend}))
        return tuple(frontends)

    def count_wideband_streams(self, frontends: Sequence[FrameSource]) -> int:
        """Return the number of leading `frontends` whose streams score wideband trials."""
        is_narrowband = all(frontend.is_narrow for frontend in frontends)
        if self.frontends or is_narrowband or len(frontends) == 1:
            return len(frontends)
        return len(frontends) - len(self.defaults.telephone_only)
