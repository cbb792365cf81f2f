"""Assembling the MLP calibration from its fitted weights and empirical quantiles."""

from dataclasses import replace

import numpy as np
lazy from sklearn.linear_model import LogisticRegression

from speakerid.calibration.features import CalibrationFeatures, gather_inputs
from speakerid.calibration.model import ImpostorQuantileModel, MlpCalibration
from speakerid.calibration.regression import FitOptions, fit_weights
from speakerid.calibration.simulation import CalibrationSet, Condition
from speakerid.scoring.stats import ScoredTrials

UNFITTED_MEASURES = "narrowband", "distortion"  # Each has its own terms.
MIN_TRIALS_FOR_GATE = 5000  # Required for each of the two simulated channel conditions.
# Real channels can raise impostor scores more than simulated ones of equal quality, so the
# shared-channel increase of a threshold is enlarged by this fraction.
SHARED_CHANNEL_MARGIN = 0.4
OUTLIER_GROUP_FRACTION = 0.01
# Between these log odds of a shared channel, the shared-channel quantile takes effect.
GATE_LOG_ODDS = -1.5, 0.5


def fit_mlp_calibration(
    calibration_set: CalibrationSet,
    target_count: int,
    nontarget_count: int,
    rates: np.ndarray,
    options: FitOptions,
) -> MlpCalibration:
    """Fit a calibration to trials that were scored with `AcousticFeatures`.

    The counts are those of independent trials, and `rates` are the decreasing false-accept rates
    at which the impostor quantiles are measured.
    """
    calibration_set = _drop_outlier_groups(calibration_set)
    features = _fit_feature_ranges(calibration_set.trials)
    weights = fit_weights(calibration_set, features, target_count, nontarget_count, options)
    features = replace(features, hidden=weights.hidden)
    independent_model, shared_model = (
        ImpostorQuantileModel(rows, rates, rates) for rows in np.split(weights.quantiles, 2)
    )
    llr_weights, stream_weights = (weights.llr, weights.streams) if target_count else (None, None)
    calibration = MlpCalibration(
        features,
        independent_model,
        None,
        llr_weights,
        stream_weights,
        target_count,
        nontarget_count,
    )

    def measure_quantiles(model: ImpostorQuantileModel, mask: np.ndarray) -> ImpostorQuantileModel:
        standardize = replace(calibration, usual=model).standardize_scores
        scores = np.concatenate(
            [*map(standardize, calibration_set.trials.select(mask).iter_chunks())]
        )
        return replace(model, levels=np.quantile(scores, 1 - rates))

    is_shared = calibration_set.conditions == Condition.SHARED_CHANNEL
    independent_model = measure_quantiles(independent_model, ~calibration_set.labels & ~is_shared)
    shared_model = measure_quantiles(shared_model, ~calibration_set.labels)
    shared_weights = shared_model.weights.copy()
    shared_weights[0] += SHARED_CHANNEL_MARGIN * (shared_weights[0] - independent_model.weights[0])
    return replace(
        calibration,
        usual=independent_model,
        conservative=replace(shared_model, weights=shared_weights),
        sharing_weights=_fit_shared_channel_gate(calibration_set, features),
    )


def _fit_feature_ranges(trials: ScoredTrials) -> CalibrationFeatures:
    """Select the finite quality measures of `trials`, and fit the inputs' clipping limits."""
    quality = trials.model_quality
    names = [name for name in quality.dtype.names or () if name not in UNFITTED_MEASURES]
    measures = tuple(name for name in names if np.isfinite(quality[name]).all())
    similarity_names = *(trials.signature_similarity.dtype.names or ()), "disagreement"
    values = gather_inputs(trials, measures, similarity_names)
    limits = np.nanquantile(values, [0.002, 0.998], axis=(0, 1))
    return CalibrationFeatures(measures, similarity_names, *limits)


def _drop_outlier_groups(calibration_set: CalibrationSet) -> CalibrationSet:
    """Drop the groups with the highest impostor scores, such as those with a looping phrase.

    Their scores are not separable, and would raise the thresholds for similar quality measures.
    """
    groups = np.unique(
        [calibration_set.batch_indices, calibration_set.group_indices], axis=1, return_inverse=True
    )[1]
    impostor_mask = (
        calibration_set.conditions == Condition.SHARED_CHANNEL
    ) & ~calibration_set.labels
    scores, impostor_groups = calibration_set.trials.scores[impostor_mask], groups[impostor_mask]
    medians = {
        group: np.median(scores[impostor_groups == group]) for group in np.unique(impostor_groups)
    }
    ranking = sorted(medians, key=medians.__getitem__, reverse=True)
    kept_mask = ~np.isin(groups, ranking[: int(OUTLIER_GROUP_FRACTION * len(medians))])
    return CalibrationSet(
        calibration_set.trials.select(kept_mask),
        *(column[kept_mask] for column in calibration_set[1:]),
    )


def _fit_shared_channel_gate(
    calibration_set: CalibrationSet, features: CalibrationFeatures
) -> np.ndarray | None:
    """Return the weights of a logistic regression that detects a shared channel.

    They are scaled to map `GATE_LOG_ODDS` to 0 and 1. With too few trials, return None.
    """
    counts = np.bincount(calibration_set.conditions, minlength=len(Condition))
    if counts[[Condition.SHARED_CHANNEL, Condition.DIFFERENT_CHANNELS]].min() < MIN_TRIALS_FOR_GATE:
        return None
    is_simulated = calibration_set.conditions != Condition.AS_RECORDED
    chunks = calibration_set.trials.select(is_simulated).iter_chunks()
    contrasts = np.concatenate([features.compute_contrasts(chunk) for chunk in chunks])
    regression = LogisticRegression(fit_intercept=False, class_weight="balanced", max_iter=300)
    regression.fit(contrasts, calibration_set.conditions[is_simulated] == Condition.SHARED_CHANNEL)
    weights = regression.coef_[0]
    weights[0] -= GATE_LOG_ODDS[0]
    return weights / (GATE_LOG_ODDS[1] - GATE_LOG_ODDS[0])
