"""Fitting the weights of the MLP calibration by gradient descent.

The impostor quantile models are fitted by quantile regression (Koenker and Bassett, 1978), and only
their loss trains the hidden layer. The stream weights and the LLR minimize the class-balanced
cross-entropy.

The quality measures of a recording also depend on its speaker. A quantile that is fitted to each
trial's own score would therefore rise for similar speakers, and reject targets. It is instead
fitted to the score of a *surrogate*: an impostor trial with the same channel, durations and text
similarity.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.spatial import KDTree
lazy from scipy.special import expit

from speakerid.calibration.features import CalibrationFeatures
from speakerid.calibration.model import rescale_weights
from speakerid.calibration.simulation import CalibrationSet, Condition

ANCHOR_RATES = (0.1, 0.01)  # The fractions of impostors above standardized scores 0 and 1.
MAX_UNITS, TRIALS_PER_UNIT = 24, 200
ENSEMBLE_SIZE = 3  # A single fit has high variance on unseen channels.
SURROGATE_COUNT = 12
TEXT_SIMILARITY_FLOOR = 0.15  # The typical cepstral trajectory similarity of different texts.
TEXT_SIMILARITY_GAIN = 1.8  # Compensates for the low trajectory similarity of equal texts.
TARGET_FRACTION = 0.3  # The weight of target trials in the quantile loss.
AS_RECORDED_WEIGHT = 5  # Relative to a simulated trial.
# Other measures reach the quantiles only through the hidden units, which saturate.
LINEAR_QUANTILE_INPUTS = "seconds", "contour"
# Only the shared-channel quantiles use this similarity. It shows a shared room, but it is also high
# for the target trials of one session, whose LLRs it must not lower.
ROOM_SIGNATURE = "ripple"
# These similarities depend mostly on the speakers, so only the LLR uses them.
SPEAKER_SIGNATURES = "session", "counts"

BATCH_SIZE, EPOCHS, MIN_STEPS = 1024, 10, 200
LEARNING_RATE = 0.01
WARMUP_STEPS = 30  # The learning rate rises linearly for this many steps, then decays linearly.
REFERENCE_NONTARGETS = 2000  # With fewer nontargets, the weight decays grow in proportion.
REFERENCE_TARGETS = 200  # With more targets, the LLR's weight decay falls in proportion.


class Weights[T](NamedTuple):
    """One value for each layer of the calibration MLP, such as an (n_outputs, n_inputs) array.

    Attributes
    ----------
    hidden
        The tanh layer. The other layers take its activations after the input features.
    quantiles
        Four outputs: the impostor scores' location and log scale for independent channels, then
        for shared channels.
    llr
        Three outputs: the slope on the standardized score, the offset, and the slope on the score.
    streams
        One output per stream: the logarithm of a factor on its fusion weight.
    """

    hidden: T
    quantiles: T
    llr: T
    streams: T


WEIGHT_DECAYS = Weights(hidden=0.003, quantiles=0.003, llr=0.005, streams=0.015)


class FitOptions(NamedTuple):
    """The options of `fit_weights`.

    Attributes
    ----------
    keep_mean_weights
        Vary the stream weights only linearly around the fusion's. Otherwise their means are fitted
        too, which favours the streams that resist simulated channels.
    as_recorded_llr_weight
        The weight of an unaugmented trial in the cross-entropy, relative to a simulated trial.
    """

    seed: int = 0
    keep_mean_weights: bool = False
    as_recorded_llr_weight: float = AS_RECORDED_WEIGHT


class TrainingRows(NamedTuple):
    """The training data of n trials.

    Attributes
    ----------
    features
        (n, n_features): the centered input features.
    stream_scores, surrogate_scores, stream_weights
        (n, n_streams): the trial's scores, its surrogate's scores, and the fusion weights.
    labels
        (n,): 1 for a target trial, otherwise 0.
    llr_loss_weights, quantile_loss_weights
        (n,) and (n, 2): the sample weights in the two losses, with a mean of 1.
    """

    features: np.ndarray
    stream_scores: np.ndarray
    surrogate_scores: np.ndarray
    stream_weights: np.ndarray
    labels: np.ndarray
    llr_loss_weights: np.ndarray
    quantile_loss_weights: np.ndarray


def fit_weights(
    data: CalibrationSet,
    features: CalibrationFeatures,
    target_count: int,
    nontarget_count: int,
    options: FitOptions,
) -> Weights[np.ndarray]:
    """Fit the calibration MLP to the trials in `data`.

    `target_count` and `nontarget_count` count the statistically independent trials. They
    determine the number of hidden units and the weight decay.
    """
    rng = np.random.default_rng(options.seed)
    inputs, input_means = _compute_centered_inputs(data, features)
    scores, score_center, score_scale = _standardize_stream_scores(data)
    surrogates = _find_surrogates(data, rng)
    has_surrogates = surrogates[:, 0] >= 0
    llr_loss_weights = _compute_llr_loss_weights(data, options.as_recorded_llr_weight)
    rows = TrainingRows(
        features=inputs,
        stream_scores=scores,
        surrogate_scores=scores,  # Replaced in each minibatch.
        stream_weights=data.trials.weights.astype(np.float32),
        labels=data.labels.astype(np.float32),
        llr_loss_weights=llr_loss_weights.astype(np.float32),
        quantile_loss_weights=_compute_quantile_loss_weights(data, has_surrogates).astype(
            np.float32
        ),
    )

    unit_count = min(nontarget_count // TRIALS_PER_UNIT, MAX_UNITS)
    masks = _build_masks(features, unit_count, stream_count=scores.shape[1])
    if options.keep_mean_weights:
        masks.streams[:, 0] = masks.streams[:, inputs.shape[1] :] = 0
    decays = _scale_weight_decays(target_count, nontarget_count)
    fit_count = ENSEMBLE_SIZE if unit_count == MAX_UNITS else 1
    fits = [_run_adam(masks, rows, surrogates, decays, rng) for _ in range(fit_count)]
    return _undo_standardization(average_ensemble(fits), input_means, score_center, score_scale)


def compute_gradients(weights: Weights[np.ndarray], rows: TrainingRows) -> Weights[np.ndarray]:
    """Return the gradients of the pinball and cross-entropy losses with respect to `weights`.

    The pinball loss trains `hidden` and `quantiles`, and the cross-entropy loss trains `llr` and
    `streams`. Each loss treats the other's parameters as constants.
    """
    activations = np.tanh(rows.features @ weights.hidden.T)
    features = np.hstack([rows.features, activations])
    stream_weights = rescale_weights(rows.stream_weights, features @ weights.streams.T)
    quantile_outputs = weights.quantiles @ features.T
    locations, scales = quantile_outputs[::2], np.exp(quantile_outputs[1::2].clip(-5, 5))

    quantile_deltas = _compute_pinball_deltas(rows, stream_weights, locations, scales)
    hidden_to_quantiles = weights.quantiles[:, rows.features.shape[1] :]
    hidden_deltas = (hidden_to_quantiles.T @ quantile_deltas) * (1 - activations.T**2)
    llr_deltas, stream_deltas = _compute_cross_entropy_deltas(
        rows, stream_weights, locations[0], scales[0], llr_outputs=weights.llr @ features.T
    )

    row_count = len(features)
    return Weights(
        hidden=hidden_deltas @ rows.features / row_count,
        quantiles=quantile_deltas @ features / row_count,
        llr=llr_deltas @ features / row_count,
        streams=stream_deltas @ features / row_count,
    )


def average_ensemble(fits: list[Weights[np.ndarray]]) -> Weights[np.ndarray]:
    """Merge several MLPs into one whose outputs are the mean of their outputs.

    The hidden units are concatenated, and the weights on the input features are averaged.
    """
    hidden_layers, *output_layers = zip(*fits, strict=True)
    input_count = hidden_layers[0].shape[1]
    merged_layers = []
    for layer_per_fit in output_layers:
        input_weights = np.sum([layer[:, :input_count] for layer in layer_per_fit], axis=0)
        hidden_weights = [layer[:, input_count:] for layer in layer_per_fit]
        merged_layers.append(np.hstack([input_weights, *hidden_weights]) / len(fits))
    return Weights(np.vstack(hidden_layers), *merged_layers)


def _compute_centered_inputs(
    data: CalibrationSet, features: CalibrationFeatures
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n_trials, n_features) centered inputs, and their (n_features,) means.

    Centering speeds up convergence. Column 0 is the constant 1, which is not centered.
    """
    chunks = data.trials.iter_chunks()
    inputs = np.concatenate([features(chunk).astype(np.float32) for chunk in chunks])
    input_means = inputs.mean(axis=0, dtype=float)
    input_means[0] = 0
    inputs -= input_means
    return inputs, input_means


def _standardize_stream_scores(data: CalibrationSet) -> tuple[np.ndarray, float, float]:
    """Return the (n_trials, n_streams) standardized scores, and the center and scale used.

    The impostor quantiles at `ANCHOR_RATES` are mapped to 0 and 1.
    """
    impostor_scores = data.trials.scores[~data.labels]
    center, upper_quantile = np.quantile(impostor_scores, [1 - rate for rate in ANCHOR_RATES])
    scale = max(upper_quantile - center, 1e-6)
    return ((data.trials.stream_scores - center) / scale).astype(np.float32), center, scale


def _undo_standardization(
    weights: Weights[np.ndarray], input_means: np.ndarray, score_center: float, score_scale: float
) -> Weights[np.ndarray]:
    """Return equivalent float64 weights for uncentered inputs and unstandardized scores."""
    weights = Weights(*(layer.astype(float) for layer in weights))
    for layer in weights:
        layer[:, 0] -= layer[:, : len(input_means)] @ input_means
    weights.quantiles[::2] *= score_scale
    weights.quantiles[:, 0] += [score_center, np.log(score_scale)] * 2
    weights.llr[2] /= score_scale
    weights.llr[1] -= score_center * weights.llr[2]
    return weights


def _compute_pinball_deltas(
    rows: TrainingRows, stream_weights: np.ndarray, locations: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Return the (4, n) gradient of the pinball loss with respect to the quantile outputs.

    `stream_weights` is (n, n_streams). `locations` and `scales` are (2, n), for independent and
    shared channels.
    """
    surrogate_scores = (np.vecdot(stream_weights, rows.surrogate_scores) - locations) / scales
    anchor_deltas = []
    for anchor, rate in enumerate(ANCHOR_RATES):
        exceeds_anchor = np.float32(surrogate_scores > anchor)
        anchor_deltas.append(rows.quantile_loss_weights.T * (rate - exceeds_anchor) / rate**0.5)
    lower_deltas, upper_deltas = anchor_deltas
    location_deltas, log_scale_deltas = lower_deltas + upper_deltas, upper_deltas * scales
    return np.stack([location_deltas, log_scale_deltas], axis=1).reshape(4, -1)


def _compute_cross_entropy_deltas(
    rows: TrainingRows,
    stream_weights: np.ndarray,
    locations: np.ndarray,
    scales: np.ndarray,
    llr_outputs: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradients of the cross-entropy with respect to the LLR and stream outputs.

    `stream_weights` is (n, n_streams), `locations` and `scales` are (n,), and `llr_outputs` is
    (3, n). The results are (3, n) and (n_streams, n).
    """
    scores = np.vecdot(stream_weights, rows.stream_scores)
    standardized_scores = (scores - locations) / scales
    standardized_slopes, offsets, score_slopes = llr_outputs
    llrs = standardized_slopes * standardized_scores + offsets + score_slopes * scores
    residuals = rows.llr_loss_weights * (expit(llrs) - rows.labels)
    llr_deltas = np.stack([residuals * standardized_scores, residuals, residuals * scores])
    score_deltas = residuals * (standardized_slopes / scales + score_slopes)
    stream_deltas = stream_weights.T * (rows.stream_scores.T - scores) * score_deltas
    return llr_deltas, stream_deltas


def _scale_weight_decays(target_count: int, nontarget_count: int) -> Weights[float]:
    """Return each layer's weight decay, which is stronger for fewer trials."""
    llr_decay = WEIGHT_DECAYS.llr / max(target_count / REFERENCE_TARGETS, 1)
    factor = max(REFERENCE_NONTARGETS / nontarget_count, 1)
    return Weights(*(decay * factor for decay in WEIGHT_DECAYS._replace(llr=llr_decay)))


def _run_adam(
    masks: Weights[np.ndarray],
    rows: TrainingRows,
    surrogates: np.ndarray,
    decays: Weights[float],
    rng: np.random.Generator,
) -> Weights[np.ndarray]:
    """Train one MLP with Adam (Kingma and Ba, 2015), and return its weights.

    `masks` are from `_build_masks`, and `surrogates` from `_find_surrogates`.
    """
    weights = _initialize_weights(masks, rng)
    step_count = max(EPOCHS * len(rows.labels) // BATCH_SIZE, MIN_STEPS)
    first_moments = [np.zeros_like(layer) for layer in weights]
    second_moments = [np.zeros_like(layer) for layer in weights]
    for step in range(1, step_count + 1):
        gradients = compute_gradients(weights, _sample_minibatch(rows, surrogates, rng))
        schedule_factor = min(step / WARMUP_STEPS, 1 - step / step_count)
        bias_correction = (1 - 0.99**step) ** 0.5
        learning_rate = LEARNING_RATE * schedule_factor * bias_correction
        for layer, gradient, mask, decay, first_moment, second_moment in zip(
            weights, gradients, masks, decays, first_moments, second_moments, strict=True
        ):
            gradient *= mask
            gradient[:, 1:] += decay * layer[:, 1:]  # Column 0, the bias, is not penalized.
            first_moment += (gradient - first_moment) / 10  # beta1 = 0.9
            second_moment += (gradient**2 - second_moment) / 100  # beta2 = 0.99
            layer -= learning_rate * first_moment / (np.sqrt(second_moment) + 1e-8)
    return weights


def _initialize_weights(
    masks: Weights[np.ndarray], rng: np.random.Generator
) -> Weights[np.ndarray]:
    """Return a random hidden layer, and output layers of zeros except for unit LLR slopes."""
    input_count = masks.hidden.shape[1]
    hidden = rng.standard_normal(masks.hidden.shape, np.float32) / input_count**0.5
    weights = Weights(masks.hidden * hidden, *map(np.zeros_like, masks[1:]))
    weights.llr[[0, 2], 0] = 1
    return weights


def _sample_minibatch(
    rows: TrainingRows, surrogates: np.ndarray, rng: np.random.Generator
) -> TrainingRows:
    """Sample `BATCH_SIZE` trials with replacement, each with one random surrogate."""
    indices = rng.integers(len(rows.labels), size=BATCH_SIZE)
    surrogate_indices = surrogates[indices, rng.integers(SURROGATE_COUNT, size=BATCH_SIZE)]
    batch = TrainingRows(*(column[indices] for column in rows))
    return batch._replace(surrogate_scores=rows.stream_scores[surrogate_indices])


def _build_masks(
    features: CalibrationFeatures, unit_count: int, stream_count: int
) -> Weights[np.ndarray]:
    """Return a float32 mask for each layer: 1 for a trainable weight, 0 for one fixed at zero."""
    measures, signatures = list(features.measures), list(features.signatures)
    # The source of each column of `CalibrationFeatures.__call__`. "" denotes a constant.
    input_names = ["", *measures] * 3 + measures * 2 + signatures * 2
    is_room_input = np.isin(input_names, [ROOM_SIGNATURE])
    is_channel_input = ~np.isin(input_names, SPEAKER_SIGNATURES) & ~is_room_input
    is_quantile_input = np.isin(input_names, ["", *LINEAR_QUANTILE_INPUTS])

    def append_hidden_columns(input_mask: np.ndarray) -> np.ndarray:
        return np.pad(input_mask, [(0, 0), (0, unit_count)], constant_values=1)

    llr_mask = np.array([is_channel_input, ~is_room_input, is_channel_input])
    quantile_mask = np.repeat([is_quantile_input, is_quantile_input | is_room_input], 2, axis=0)
    masks = Weights(
        hidden=np.tile(is_channel_input, (unit_count, 1)),
        quantiles=append_hidden_columns(quantile_mask),
        llr=append_hidden_columns(llr_mask),
        streams=append_hidden_columns(np.tile(is_channel_input, (stream_count, 1))),
    )
    return Weights(*(mask.astype(np.float32) for mask in masks))


def _find_surrogates(data: CalibrationSet, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of each trial's nearest impostor trials, shape (n, SURROGATE_COUNT).

    Neighbours share the trial's batch, condition and group, and are close in durations, text
    similarity and band. A row is -1 if its partition has too few impostor trials.
    """
    trials = data.trials
    seconds = np.array([trials.model_quality["seconds"], trials.test_quality["seconds"]])
    log_seconds = np.sort(np.log(seconds + 0.5), axis=0)
    text_similarity = trials.signature_similarity["contour"]

    def compute_coordinates(similarity: np.ndarray, jitter_std: float) -> np.ndarray:
        columns = [*log_seconds, 3 * similarity.clip(TEXT_SIMILARITY_FLOOR), 3 * trials.is_narrow]
        # Jitter breaks ties, and prevents a trial from always being its own nearest neighbour.
        jitter = rng.normal(0, jitter_std, (len(similarity), len(columns)))
        return np.column_stack(columns) + jitter

    queries = compute_coordinates(TEXT_SIMILARITY_GAIN * text_similarity, jitter_std=0.1)
    points = compute_coordinates(text_similarity, jitter_std=0.02)
    surrogates = np.full((len(queries), SURROGATE_COUNT), -1)
    for trial_indices in _partition_trials(data):
        impostor_indices = trial_indices[~data.labels[trial_indices]]
        if len(impostor_indices) >= 2 * SURROGATE_COUNT:
            tree = KDTree(points[impostor_indices])
            _, neighbour_indices = tree.query(queries[trial_indices], SURROGATE_COUNT)
            surrogates[trial_indices] = impostor_indices[neighbour_indices]
    return surrogates


def _partition_trials(data: CalibrationSet) -> list[np.ndarray]:
    """Return the trial indices of each distinct combination of batch, condition and group."""
    keys = [data.batch_indices, data.conditions, data.group_indices]
    _, partition_indices = np.unique(keys, axis=1, return_inverse=True)
    order = np.argsort(partition_indices, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(partition_indices[order])) + 1)


def _compute_quantile_loss_weights(data: CalibrationSet, has_surrogates: np.ndarray) -> np.ndarray:
    """Return (n, 2) sample weights for the independent-channel and shared-channel quantiles.

    Trials that are False in the (n,) mask `has_surrogates` get weight 0.
    """
    labels = data.labels
    target_weight = TARGET_FRACTION / max(labels.sum(), 1)
    weights = np.where(labels, target_weight, (1 - TARGET_FRACTION) / (~labels).sum())
    weights *= has_surrogates * _get_condition_weights(data, AS_RECORDED_WEIGHT)
    weights = np.column_stack([weights * (data.conditions != Condition.SHARED_CHANNEL), weights])
    return weights / (weights.mean(axis=0) + 1e-30)


def _compute_llr_loss_weights(data: CalibrationSet, as_recorded_weight: float) -> np.ndarray:
    """Return (n,) sample weights that balance targets and nontargets per batch and condition."""
    partitions = data.batch_indices * len(Condition) + data.conditions
    target_counts = np.bincount(partitions, data.labels)
    nontarget_counts = np.bincount(partitions, ~data.labels)
    class_counts = np.where(data.labels, target_counts[partitions], nontarget_counts[partitions])
    # A partition with few trials of one label carries little information.
    weights = np.sqrt(np.minimum(target_counts, nontarget_counts))[partitions] / class_counts
    weights *= _get_condition_weights(data, as_recorded_weight)
    return weights / (weights.mean() or 1)


def _get_condition_weights(data: CalibrationSet, as_recorded_weight: float) -> np.ndarray:
    """Return (n,) sample weights: `as_recorded_weight` for unaugmented trials, otherwise 1."""
    return np.where(data.conditions == Condition.AS_RECORDED, as_recorded_weight, 1)
