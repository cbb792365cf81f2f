"""The regression features of a trial: polynomials of its side information, and a tanh layer."""

from dataclasses import dataclass

import numpy as np

from speakerid.errors import require
from speakerid.scoring.quality import QualityMeasure
from speakerid.scoring.stats import ScoredTrials

MAX_RIPPLE_POWER = 2  # In dB squared.


@dataclass(frozen=True, eq=False)
class CalibrationFeatures:
    """Features that are symmetric in the model and the test.

    Attributes
    ----------
    measures
        The names of the quality measures.
    signatures
        The names of the signature similarities. ``disagreement`` denotes the weighted standard
        deviation of the stream scores.
    low, high
        (n_measures + n_signatures,): the range to which each input is clipped.
    hidden
        (n_hidden_units, n_polynomial_features): the weights of the tanh layer.
    """

    measures: tuple[str, ...]
    signatures: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    hidden: np.ndarray | None = None

    def __post_init__(self) -> None:
        input_shape = (len(self.measures) + len(self.signatures),)
        check_shape("terms.low", self.low, input_shape)
        check_shape("terms.high", self.high, input_shape)
        if self.hidden is not None:
            check_shape("terms.hidden", self.hidden, (len(self.hidden), self._polynomial_count))

    def __len__(self) -> int:
        return self._polynomial_count + (0 if self.hidden is None else len(self.hidden))

    def __call__(self, trials: ScoredTrials) -> np.ndarray:
        """Return the (n_trials, len(self)) polynomial features and hidden activations."""
        model_measures, test_measures, similarity = self._scale_inputs(trials)
        narrowband_count = trials.model_quality["narrowband"] + trials.test_quality["narrowband"]
        narrowband_count = narrowband_count[:, None]
        linear_terms = np.concatenate(
            [np.ones_like(narrowband_count), model_measures + test_measures], axis=1
        )
        band_terms = [
            linear_terms,
            (narrowband_count >= 1) * linear_terms,
            (narrowband_count == 2) * linear_terms,
        ]
        quadratic_terms = [
            model_measures * test_measures,
            model_measures * model_measures + test_measures * test_measures,
        ]
        polynomial = np.concatenate(
            [*band_terms, *quadratic_terms, similarity, similarity**2], axis=1
        )
        if self.hidden is None:
            return polynomial
        activations = np.tanh(apply_weights(polynomial, self.hidden)).T
        return np.concatenate([polynomial, activations], axis=1)

    def compute_contrasts(self, trials: ScoredTrials) -> np.ndarray:
        """Return the (n_trials, n_contrasts) features that predict a shared channel."""
        model_measures, test_measures, similarity = self._scale_inputs(trials)
        is_fine_structure = [name == "ripple" for name in self.signatures]
        is_duration = [name == QualityMeasure.SECONDS for name in self.measures]
        return np.column_stack(
            [
                np.ones(len(model_measures)),
                np.abs(model_measures - test_measures),
                similarity[:, is_fine_structure],
                np.minimum(model_measures, test_measures)[:, is_duration],
                trials.model_quality["narrowband"] != trials.test_quality["narrowband"],
            ]
        )

    @property
    def _polynomial_count(self) -> int:
        return 3 + 5 * len(self.measures) + 2 * len(self.signatures)

    def _scale_inputs(self, trials: ScoredTrials) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the model measures, test measures and similarities, each scaled to [-1, 1]."""
        inputs = gather_inputs(trials, self.measures, self.signatures)
        scaled = ((inputs - self.low) / (self.high - self.low + 1e-9)).clip(0, 1) * 2 - 1
        scaled[np.isnan(scaled)] = 0  # A database may predate a measure.
        model_measures, test_measures = scaled[..., : len(self.measures)]
        return model_measures, test_measures, scaled[0, :, len(self.measures) :]


def check_shape(name: str, array: np.ndarray | None, expected: tuple[int, ...]) -> None:
    """Raise `SpeakerIdError` unless `array` is None or has the shape `expected`."""
    if array is not None:
        message = f"calibration.{name} has shape {array.shape}; expected {expected}"
        require(array.shape == expected, message)


def apply_weights(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return ``weights @ features.T``, with rounding that does not depend on the trial count."""
    return np.matvec(weights, features).T


def gather_inputs(
    trials: ScoredTrials, measures: tuple[str, ...], signatures: tuple[str, ...]
) -> np.ndarray:
    """Return the named quality measures and similarities of each trial, before scaling.

    The shape is (2, n_trials, n_measures + n_signatures), for the model and the test. Durations
    are converted to a log scale.
    """
    similarity = _select_fields(trials.signature_similarity, signatures)
    if "disagreement" in signatures:
        deviations = trials.stream_scores - trials.scores[:, None]
        disagreement = np.sqrt(np.vecdot(trials.weights, deviations**2))
        similarity[:, signatures.index("disagreement")] = disagreement
    inputs = np.array(
        [
            np.concatenate([_select_fields(quality, measures), similarity], axis=1)
            for quality in (trials.model_quality, trials.test_quality)
        ]
    )
    if QualityMeasure.SECONDS in measures:
        seconds = inputs[..., measures.index(QualityMeasure.SECONDS)]
        np.log(seconds + 0.5, out=seconds)
    if "ripple" in signatures and "ripple_db" in measures:
        # Weight the similarity by the fine structure's power. A strong fine structure is due to
        # the room, whereas a weak one may be due to the speaker.
        power = inputs[..., measures.index("ripple_db")].prod(axis=0)
        inputs[..., len(measures) + signatures.index("ripple")] *= power.clip(0, MAX_RIPPLE_POWER)
    return inputs


def _select_fields(records: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    """Return the named fields of a structured array as columns. Missing fields are NaN."""
    columns = np.full((len(records), len(names)), np.nan)
    available_names = records.dtype.names or ()
    for index, name in enumerate(names):
        if name in available_names:
            columns[:, index] = records[name]
    return columns
