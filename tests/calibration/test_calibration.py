"""The calibration, on simulated trials whose true rates are known."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import create_calibration_set
from numpy.lib.recfunctions import append_fields
from scipy.stats import norm

from speakerid.calibration import fitting, regression
from speakerid.calibration.model import GalleryRule, MlpCalibration
from speakerid.calibration.simulation import Condition
from speakerid.parallel import limit_blas_threads
from speakerid.scoring.calibration import GalleryOffset
from speakerid.scoring.decisions import Criterion
from speakerid.scoring.quality import build_quality_dtype
from speakerid.scoring.stats import ScoredTrials


@pytest.fixture(scope="module", autouse=True)
def one_blas_thread():
    with limit_blas_threads():  # As in `train_calibration`.
        yield


def sample_trials(count, rng, stream_count=1):
    """Return trials with random quality measures and no scores yet, a tenth of them targets."""
    dtype = build_quality_dtype([])
    models, tests = rng.normal(size=(2, count * len(dtype))).view(dtype)
    models["seconds"], models["narrowband"], tests["narrowband"] = 20, 0, 0
    tests["seconds"] = np.exp(rng.uniform(0, 2, count))
    weights = np.full((count, stream_count), 1 / stream_count)
    similarity = np.zeros(count, [(name, float) for name in ("contour", "ripple", "session")])
    trials = ScoredTrials(np.zeros(count), 0 * weights, weights, models, tests, similarity)
    return create_calibration_set(trials, rng.random(count) < 0.1)


def set_scores(data, stream_scores):
    data.trials.stream_scores[:] = stream_scores.reshape(len(data.labels), -1)
    data.trials.scores[:] = data.trials.stream_scores.mean(axis=1)
    return data


def fit_calibration(data, **options):
    labels = data.labels[data.conditions == Condition.AS_RECORDED]
    rates = np.geomspace(0.5, 10 / (~labels).sum(), 24)
    counts = int(labels.sum()), int((~labels).sum())
    return fitting.fit_mlp_calibration(data, *counts, rates, regression.FitOptions(**options))


def mask_accepted(calibration, data, far=0.01):
    return data.trials.scores >= calibration.apply(data.trials).compute_thresholds(far, far)


def simulate_bands(count, seed):
    """Return trials whose scores depend on test duration and band, and their true LLRs."""
    rng = np.random.default_rng(seed)
    data = sample_trials(count, rng)
    tests = data.trials.test_quality
    tests["narrowband"], separation = rng.random(count) < 0.5, 2 + np.log(tests["seconds"])
    z_scores = rng.normal(size=count) + data.labels * separation
    set_scores(data, z_scores * (1 + tests["narrowband"] / 2) + tests["narrowband"])
    return data, separation * z_scores - separation**2 / 2


@pytest.fixture(scope="module")
def calibration():
    return fit_calibration(simulate_bands(60_000, 0)[0])


def test_llrs_and_false_accept_rates_hold_in_each_band(calibration):
    data, true_llrs = simulate_bands(20_000, 1)
    assert np.abs(calibration.to_llr(data.trials) - true_llrs)[np.abs(true_llrs) < 4].mean() < 0.3
    data, _ = simulate_bands(200_000, 2)
    calibrated_trials = calibration.apply(data.trials)
    for far in 0.1, 0.01, 0.002:
        accepted = data.trials.scores >= calibrated_trials.compute_thresholds(far, far)
        for band_mask in data.trials.is_narrow, ~data.trials.is_narrow:
            assert accepted[band_mask & ~data.labels].mean() == pytest.approx(far, rel=0.4)


def test_extrapolated_threshold_is_conservative(calibration):
    data, _ = simulate_bands(1000, 3)
    narrowband = data.trials.test_quality["narrowband"]
    true_thresholds = norm.isf(1e-6) * (1 + narrowband / 2) + narrowband
    assert calibration.lowest_far > 1e-6
    assert mask_accepted(calibration, set_scores(data, true_thresholds), 1e-6).mean() < 0.3


def test_exchanging_model_and_test_gives_same_llr(calibration):
    trials = simulate_bands(100, 4)[0].trials
    exchanged = trials._replace(
        model_quality=trials.test_quality, test_quality=trials.model_quality
    )
    assert np.array_equal(calibration.to_llr(exchanged), calibration.to_llr(trials))


def test_stored_calibration_gives_same_llrs(calibration):
    trials = simulate_bands(100, 4)[0].trials
    restored = MlpCalibration.restore(calibration.store())
    assert np.array_equal(restored.to_llr(trials), calibration.to_llr(trials))


def test_sidak_correction():
    assert Criterion(0.19).split_across_trials(2).far == pytest.approx(0.1)  # 1 - 0.9 * 0.9
    assert Criterion(1e-9).split_across_trials(50).far == 1e-9


def scale_shared_channel_rates(calibration, factor):
    """Return `calibration` with shared-channel false-accept rates `factor` times the others."""
    model = calibration.usual
    quantiles = np.array([model.compute_quantile(rate / factor) for rate in model.rates])
    return replace(calibration, conservative=replace(model, levels=quantiles))


@pytest.mark.parametrize("factor", [0.2, 5])
def test_shared_channel_quantile_never_lowers_the_threshold(calibration, factor):
    trials = simulate_bands(100, 4)[0].trials
    independent = replace(calibration, conservative=None).apply(trials)
    combined = scale_shared_channel_rates(calibration, factor).apply(trials)
    thresholds = combined.compute_thresholds(0.01, 0.01)
    expected = independent.compute_thresholds(0.01 / max(factor, 1), None)
    np.testing.assert_allclose(thresholds, expected, atol=0.1)
    assert (thresholds >= independent.compute_thresholds(0.01, None)).all()


def test_shared_channel_quantile_applies_only_below_min_trusted(calibration):
    rule = GalleryRule(min_trusted=5, max_drop=0)
    calibration = replace(scale_shared_channel_rates(calibration, 5), gallery=rule)
    trial = calibration.apply(simulate_bands(1, 4)[0].trials)
    independent, shared = (trial.compute_thresholds(0.01, far).item() for far in (None, 0.01))
    assert shared > independent
    assert trial.compute_threshold(0, 0.01, GalleryOffset(10, -2)) == independent
    for offset in GalleryOffset(3, -2), GalleryOffset(10, None):
        assert trial.compute_threshold(0, 0.01, offset) == shared


def test_gallery_raises_the_threshold_only_if_its_speakers_are_similar():
    scores = np.random.default_rng(0).normal(-1.8, 1, 45)
    rule = GalleryRule(max_drop=0)
    dissimilar = GalleryOffset(10, rule.estimate_similarity(scores))
    similar = GalleryOffset(10, rule.estimate_similarity(scores + 2))
    assert rule.compute_shift(dissimilar, scores) == 0
    assert rule.compute_shift(similar, scores + 2) > max(rule.compute_shift(similar, scores), 1.5)
    assert rule.compute_shift(GalleryOffset(), scores + 2) == 0
    duplicate_score = 7  # One speaker who is enrolled under two names.
    assert rule.estimate_similarity(np.append(scores, duplicate_score)) == dissimilar.value


def test_threshold_decrease_is_limited_by_the_competing_model_count():
    rule, offset = GalleryRule(max_drop=1), GalleryOffset(24, -5)
    shifts = [rule.compute_shift(offset, np.full(count, -5.0)) for count in (0, 5, 20, 900)]
    assert shifts == [0, -0.25, -1, -1]


def test_frequent_high_gallery_scores_are_not_duplicate_enrollments():
    rule = GalleryRule()
    assert rule.estimate_similarity(np.array([6.0])) is None
    offset = GalleryOffset(4, rule.estimate_similarity(np.full(6, 6.0)))
    assert rule.compute_shift(offset, np.full(3, 6.0)) == 4


def test_small_trial_list_is_not_overfitted():
    calibrations = [fit_calibration(simulate_bands(450, seed)[0]) for seed in range(4)]
    data, _ = simulate_bands(20_000, 9)
    rates = [mask_accepted(fitted, data, 0.05)[~data.labels].mean() for fitted in calibrations]
    assert 0.03 < np.mean(rates) < 0.085


def test_signature_similarity_due_to_the_speaker_does_not_raise_the_threshold():
    def simulate(count, seed):
        rng = np.random.default_rng(seed)
        data = sample_trials(count, rng)
        set_scores(data, rng.normal(size=count) + 4 * data.labels)
        similarity = (data.trials.scores + rng.normal(0, 0.5, count)) / 10
        for signature in "ripple", "session":
            data.trials.signature_similarity[signature] = similarity
        return data

    data = simulate(20_000, 1)
    accepted = mask_accepted(fit_calibration(simulate(20_000, 0)), data)
    assert accepted[data.labels].mean() > 0.92
    assert accepted[~data.labels].mean() < 0.015


@pytest.mark.parametrize("signature", ["ripple", "contour"])
def test_false_accept_rate_holds_with_shared_room_or_text(signature, monkeypatch):
    def simulate(count, seed):
        rng = np.random.default_rng(seed)
        data, is_shared = sample_trials(count, rng), rng.random(count) < 0.2
        set_scores(data, rng.normal(size=count) + 4 * data.labels + 4 * is_shared)
        data.trials.signature_similarity[signature] = rng.normal(0.6 * is_shared, 0.07)
        if signature == "ripple":
            data.conditions[is_shared], data.group_indices[is_shared] = Condition.SHARED_CHANNEL, 0
        return data, is_shared

    # The margin is for channels that calibration has not seen, and there are none here.
    monkeypatch.setattr(fitting, "SHARED_CHANNEL_MARGIN", 0)
    data, is_shared = simulate(60_000, 1)
    accepted = mask_accepted(fit_calibration(simulate(40_000, 0)[0]), data)
    for condition_mask in is_shared, ~is_shared:
        assert accepted[condition_mask & ~data.labels].mean() < 0.02
        assert accepted[condition_mask & data.labels].mean() > 0.75


def test_different_channels_use_only_independent_quantile():
    def simulate(count, seed):
        rng = np.random.default_rng(seed)
        data, is_shared = sample_trials(count, rng), rng.random(count) < 0.5
        similar = data.trials.model_quality["dynamic_range_db"] + rng.normal(0, 0.1, count)
        data.trials.test_quality["dynamic_range_db"][is_shared] = similar[is_shared]
        data.conditions[:] = rng.choice(
            [Condition.AS_RECORDED, Condition.DIFFERENT_CHANNELS], count
        )
        data.conditions[is_shared], data.group_indices[is_shared] = Condition.SHARED_CHANNEL, 0
        return set_scores(data, rng.normal(size=count) + 3 * data.labels + 2 * is_shared)

    calibration, data = fit_calibration(simulate(30_000, 0)), simulate(20_000, 1)
    models, tests = data.trials.model_quality, data.trials.test_quality
    is_different = np.abs(models["dynamic_range_db"] - tests["dynamic_range_db"]) > 0.6
    accepted = mask_accepted(calibration, data)
    accepted_if_independent = mask_accepted(replace(calibration, conservative=None), data)
    assert (accepted == accepted_if_independent)[is_different].all()
    impostor_mask = (data.conditions == Condition.SHARED_CHANNEL) & ~data.labels
    assert (
        accepted[impostor_mask].mean() < 0.03 < 0.2 < accepted_if_independent[impostor_mask].mean()
    )


def test_distortion_raises_the_threshold_and_shrinks_the_llr(calibration):
    trials = simulate_bands(4, 1)[0].trials
    trials.test_quality["seconds"] = 4, 4, 4, 1
    natural = calibration.apply(trials)
    qualities = [
        append_fields(quality, "distortion", np.array([-3, 1.75, 3.25, 3.25]), usemask=False)
        for quality in (trials.model_quality, trials.test_quality)
    ]
    distorted = calibration.apply(
        trials._replace(model_quality=qualities[0], test_quality=qualities[1])
    )
    # 1.2 * max(log odds - 0.75, 0), and halved for 1 s of speech.
    penalties = np.array([0, 1.2, 3, 1.5])
    increases = distorted.compute_thresholds(0.01, 0.01) - natural.compute_thresholds(0.01, 0.01)
    np.testing.assert_allclose(increases / natural.scales, penalties, atol=1e-9)
    np.testing.assert_allclose(
        distorted.to_llr(trials.scores), natural.to_llr(trials.scores) / (1 + penalties)
    )


def test_stream_has_weight_only_where_it_is_informative():
    def simulate(count, seed):
        rng = np.random.default_rng(seed)
        data, is_clean = sample_trials(count, rng, 2), rng.random(count) < 0.5
        data.trials.test_quality["dynamic_range_db"] = np.where(is_clean, 40, 10)
        separations = 2.5 * np.column_stack([np.ones(count), is_clean])
        scores = rng.normal(size=(count, 2)) + data.labels[:, None] * separations
        return set_scores(data, scores), is_clean

    data, is_clean = simulate(60_000, 1)
    accepted = mask_accepted(fit_calibration(simulate(40_000, 0)[0]), data)
    for condition_mask, informative_count in (is_clean, 2), (~is_clean, 1):
        optimum = norm.sf(norm.isf(0.01) - 2.5 * informative_count**0.5)
        assert accepted[condition_mask & data.labels].mean() == pytest.approx(optimum, abs=0.06)
    assert accepted[~data.labels].mean() == pytest.approx(0.01, rel=0.3)


@pytest.mark.parametrize("keep_mean_weights", [False, True])
def test_mean_stream_weights_are_fitted_unless_they_are_kept(keep_mean_weights):
    rng = np.random.default_rng(0)
    data = sample_trials(4000, rng, 2)
    set_scores(data, rng.normal(size=(4000, 2)) + np.outer(data.labels, [3, 0]))
    calibration = fit_calibration(data, keep_mean_weights=keep_mean_weights)
    informative, noise = calibration.stream_weights @ calibration.terms(data.trials).mean(axis=0)
    if keep_mean_weights:
        assert informative == pytest.approx(noise, abs=1e-3)
    else:
        assert np.exp(informative - noise) > 2  # The ratio of the weights.


def sample_weights(rng):
    shapes = (2, 4), (4, 6), (3, 6), (3, 6)
    return regression.Weights(*(rng.normal(0, 0.3, shape) for shape in shapes))


def append_hidden_units(features, hidden_weights):
    return np.hstack([features, np.tanh(features @ hidden_weights.T)])


def test_ensemble_gives_mean_of_outputs():
    rng = np.random.default_rng(0)
    features, fits = rng.normal(size=(9, 4)), [sample_weights(rng) for _ in range(3)]

    def compute_outputs(weights):
        return np.vstack(weights[1:]) @ append_hidden_units(features, weights.hidden).T

    expected = np.mean([compute_outputs(weights) for weights in fits], axis=0)
    np.testing.assert_allclose(compute_outputs(regression.average_ensemble(fits)), expected)


def test_gradients_match_finite_differences():
    rng, count = np.random.default_rng(0), 50
    labels, features = rng.random(count) < 0.5, rng.normal(size=(count, 4))
    scores, surrogates = rng.normal(size=(2, count, 3))
    loss_weights, weights = rng.random((count, 2)), sample_weights(rng)
    rows = regression.TrainingRows(
        features,
        scores,
        surrogates,
        np.full((count, 3), 1 / 3),
        labels,
        np.ones(count),
        loss_weights,
    )
    fixed_inputs = append_hidden_units(features, weights.hidden)
    fixed_quantiles = weights.quantiles @ fixed_inputs.T
    surrogate_scores = np.average(surrogates, 1, np.exp(fixed_inputs @ weights.streams.T))

    def compute_loss(varied):
        fused = np.average(scores, 1, np.exp(fixed_inputs @ varied.streams.T))
        standardized = (fused - fixed_quantiles[0]) / np.exp(fixed_quantiles[1])
        llrs = np.sum(varied.llr @ fixed_inputs.T * [standardized, np.ones(count), fused], axis=0)
        losses = np.logaddexp(0, np.where(labels, -llrs, llrs))
        quantiles = varied.quantiles @ append_hidden_units(features, varied.hidden).T
        for anchor, rate in enumerate(regression.ANCHOR_RATES):
            residuals = surrogate_scores - quantiles[::2] - anchor * np.exp(quantiles[1::2])
            pinball = np.maximum((1 - rate) * residuals, -rate * residuals)
            losses += np.sum(loss_weights.T * pinball, axis=0) / rate**0.5
        return losses.mean()

    for name, gradient in regression.compute_gradients(weights, rows)._asdict().items():
        step = 1e-7 * rng.normal(size=gradient.shape)
        change = compute_loss(weights._replace(**{name: getattr(weights, name) + step}))
        assert change - compute_loss(weights) == pytest.approx(np.sum(gradient * step), rel=1e-3)
