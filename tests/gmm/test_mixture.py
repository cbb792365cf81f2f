"""The mixture, its statistics, EM and MAP, against direct reference implementations."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal, norm

from speakerid.errors import SpeakerIdError
from speakerid.gmm import Mixture, Step, adapt, compute_frame_llrs, llr_scores, ratio_table
from speakerid.gmm.em import EM
from speakerid.gmm.model import COVARIANCE_TYPES
from speakerid.gmm.update import maximize
from speakerid.kernels import simd
from speakerid.parallel import Workers

covariance_types = st.sampled_from(COVARIANCE_TYPES)
seeds = st.integers(0, 2**32 - 1)
ALL_PARAMETERS = {"weights": True, "variances": True}


def create_mixture_and_frames(seed, covariance_type="diag", k=3, d=4, n=200):
    """Return a random mixture, and frames from a shifted and wider distribution."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(k, d, d)) / d
    full_covariances = factors @ factors.mT + np.eye(d)
    variances = rng.uniform(0.5, 2, (k, d))
    covariances = {
        "full": full_covariances,
        "tied": full_covariances[0],
        "diag": variances,
        "spherical": variances[:, 0],
    }
    means = 5 + rng.normal(size=(k, d)) * 2 / d**0.5
    mixture = Mixture(rng.dirichlet([5] * k), means, covariances[covariance_type], covariance_type)
    return mixture, means[rng.integers(k, size=n)] + rng.normal(0.2, 1.2, (n, d))


def compute_reference_scores(mixture, frames):
    if mixture.is_diagonal:
        log_densities = norm.logpdf(frames[:, None], mixture.means, np.sqrt(mixture.variances))
        return np.log(mixture.weights) + log_densities.sum(axis=2)
    components = zip(mixture.weights, mixture.means, mixture.component_covariances, strict=True)
    return np.column_stack(
        [
            np.log(weight) + multivariate_normal(mean, covariance).logpdf(frames.astype(float))
            for weight, mean, covariance in components
        ]
    )


def assert_mixtures_close(mixture, other, tolerance):
    for name in "weights", "means", "covariances":
        assert_allclose(getattr(mixture, name), getattr(other, name), tolerance, tolerance)


@pytest.mark.parametrize("separation", [0.1, 1.5, 3])
@pytest.mark.parametrize(("k", "d"), [(256, 32), (301, 71)])
def test_gaussian_selection_preserves_statistics(k, d, separation):
    """Covers overlapping, separated and narrow components, mixed feature scales, and outliers."""
    rng = np.random.default_rng(k)
    scales, stds = 10 ** rng.uniform(-3, 3, d), rng.uniform(0.7, 1.4, (k, d))
    stds[0] /= 1.5
    stds[1:20, 2] /= 30
    means, labels = rng.normal(7, separation, (k, d)), rng.integers(k, size=700)
    mixture = Mixture(rng.dirichlet([5] * k), means * scales, (stds * scales) ** 2)
    frames = rng.normal(means[labels], stds[labels])
    frames[[70, 699], 3] += 15 * (1 + separation)
    frames[200] += 5 * (1 + separation)
    frames = (frames * scales).astype(np.float32)
    assert (mixture._screen is not None) == simd.HAS_INT8_MULTIPLY_ADD
    approximate, exact = mixture.statistics(frames), mixture.statistics(frames.astype(float))
    assert approximate.log_likelihood / 700 == pytest.approx(exact.log_likelihood / 700, abs=1e-4)
    assert_allclose(approximate.counts, exact.counts, atol=0.02)
    assert_allclose(approximate.first / scales, exact.first / scales, atol=0.03)
    assert_allclose(approximate.second / scales**2, exact.second / scales**2, 1e-3, 0.1)
    first_order_only = mixture.statistics(frames, second_order=False)
    assert_allclose(first_order_only.first / scales, approximate.first / scales, atol=1e-3)
    for invalid_value in np.nan, np.inf, -1e30:
        frames[400, 5] = invalid_value
        with pytest.raises(SpeakerIdError, match="NaN"):
            mixture.statistics(frames)


@pytest.mark.skipif(
    simd.VECTOR_BYTES != 256, reason="the other tests already use AVX2 where available"
)
def test_gaussian_selection_on_avx2():
    cpu = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    command = (
        sys.executable,
        "-m",
        "pytest",
        __file__,
        "-k",
        "gaussian_selection and not avx and not 64",
    )
    result = subprocess.run(command, env=os.environ | cpu)
    assert result.returncode == 0


@given(seeds, st.sampled_from([0.5, 3, 100]))
def test_gaussian_selection_preserves_counts_on_heavy_tails(seed, degrees_of_freedom):
    """Variances differ widely, two features are equal, and one is constant."""
    rng, k, d = np.random.default_rng(seed), 256, 33
    means, stds = rng.normal(size=(k, d)), rng.lognormal(-0.5, 0.5, (k, d))
    means[:, 1], stds[:, 1], means[:, 2], stds[:, 2] = means[:, 0], stds[:, 0], 3, 1e-5
    labels = rng.integers(k, size=100)
    noise = rng.standard_t(degrees_of_freedom, (100, d)).clip(-8, 8)
    noise[:, 1], noise[:, 2] = noise[:, 0], 0
    frames = (means[labels] + stds[labels] * noise).astype(np.float32)
    mixture = Mixture(rng.dirichlet([1] * k), means, stds**2)
    expected = softmax(compute_reference_scores(mixture, frames), axis=1).sum(axis=0)
    assert_allclose(mixture.statistics(frames).counts, expected, atol=5e-3)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize(("k", "d", "n"), [(1, 1, 1), (3, 2, 64), (7, 33, 65), (20, 70, 130)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 2e-3)])
def test_statistics_match_the_definitions(covariance_type, k, d, n, dtype, tolerance):
    mixture, frames = create_mixture_and_frames(0, covariance_type, k, d, n)
    frames = frames.astype(dtype)
    joint_log_densities = compute_reference_scores(mixture, frames)
    posteriors, deviations = softmax(joint_log_densities, axis=1), frames[:, None] - mixture.means
    subscripts = {"full": "tke->kde", "tied": "tke->de"}.get(covariance_type, "tkd->kd")
    expected_second = np.einsum(f"tk,tkd,{subscripts}", posteriors, deviations, deviations)
    expected_first = np.einsum("tk,tkd->kd", posteriors, deviations)

    statistics = mixture.statistics(frames)
    assert statistics.n_frames == n
    assert_allclose(
        statistics.log_likelihood, logsumexp(joint_log_densities, axis=1).sum(), tolerance / 1000
    )
    assert_allclose(statistics.counts, posteriors.sum(axis=0), tolerance, tolerance)
    assert_allclose(statistics.first, expected_first, atol=3 * tolerance)
    assert_allclose(statistics.second, expected_second, tolerance, 10 * tolerance)
    assert_allclose(
        mixture.log_likelihoods(frames), logsumexp(joint_log_densities, axis=1), tolerance / 1000
    )
    assert_allclose(mixture.posteriors(frames), posteriors, atol=tolerance / 10)
    first_order_only = mixture.statistics(frames, second_order=False)
    assert first_order_only.second is None
    assert_allclose(first_order_only.first, expected_first, atol=3 * tolerance)


@given(seeds, covariance_types, st.integers(0, 200))
def test_statistics_add_across_blocks(seed, covariance_type, split_index):
    mixture, frames = create_mixture_and_frames(seed, covariance_type)
    unsplit = mixture.statistics(frames)
    added = mixture.statistics(frames[:split_index]) + mixture.statistics(frames[split_index:])
    for name, value in vars(unsplit).items():
        assert_allclose(getattr(added, name), value, atol=1e-10)


def test_frame_weights_apply_in_every_chunk():
    mixture, frames = create_mixture_and_frames(0, n=40_000)
    weights = np.arange(len(frames)) % 3
    expected = mixture.statistics(frames.repeat(weights, axis=0))
    weighted = mixture.statistics(frames, weights=weights)
    for name in "log_likelihood", "counts", "first", "second":
        assert_allclose(getattr(weighted, name), getattr(expected, name))
    for invalid_weights in weights[1:], -weights:
        with pytest.raises(SpeakerIdError, match="weights has"):
            mixture.statistics(frames, weights=invalid_weights)


def test_results_do_not_depend_on_layout_or_pickling():
    mixture, frames = create_mixture_and_frames(0, k=16, d=20, n=40_000)
    frames = frames.astype(np.float32)
    unpickled = pickle.loads(pickle.dumps(mixture))
    assert_array_equal(
        unpickled.statistics(np.asfortranarray(frames)).second, mixture.statistics(frames).second
    )


@given(seeds, covariance_types, st.integers(1, 4))
def test_em_likelihood_is_non_decreasing(seed, covariance_type, d):
    mixture, frames = create_mixture_and_frames(seed, covariance_type, d=d)
    steps = []
    EM(Workers(1), max_iterations=10).run([frames], Step(mixture=mixture), steps.append)
    assert len(steps) == 10
    assert min(step.gain for step in steps) > -1e-12


def test_map_matches_analytic_example():
    # Both frames, 2 and 4, belong to the first component, so with relevance 2 its alpha is 0.5.
    # The second component has no frames.
    # Mean: (3 + 1) / 2 = 2. Variance: 10 / 2 + (4 + 1**2) / 2 - 2**2 = 3.5.
    # Weights: 1 / 2 + 0.5 / 2 = 0.75 and 0.5, which are then scaled to add up to 1.
    prior = Mixture([0.5, 0.5], [[1], [100]], [[4], [1]])
    statistics = prior.statistics([[2.0], [4.0]])
    adapted = adapt(prior, statistics, relevance=2, **ALL_PARAMETERS)
    assert_mixtures_close(adapted, Mixture([0.6, 0.4], [[2], [100]], [[3.5], [1]]), 1e-12)
    assert_mixtures_close(
        adapt(prior, statistics, relevance=2), replace(prior, means=[[2], [100]]), 1e-12
    )
    # The squared deviations from the unadapted mean are 1 and 9: 5 / 2 + 4 / 2 = 4.5.
    variance_only = adapt(prior, statistics, relevance=2, means=False, variances=True)
    assert_mixtures_close(variance_only, replace(prior, covariances=[[4.5], [1]]), 1e-12)


def test_map_of_full_covariances_follows_reynolds_equations():
    prior, frames = create_mixture_and_frames(1, "full")
    posteriors = softmax(compute_reference_scores(prior, frames), axis=1)
    adapted = adapt(prior, prior.statistics(frames), variances=True)
    for index, component_posteriors in enumerate(posteriors.T):
        alpha = component_posteriors.sum() / (component_posteriors.sum() + 16)
        mean = (
            alpha * component_posteriors @ frames / component_posteriors.sum()
            + (1 - alpha) * prior.means[index]
        )
        prior_moment = prior.covariances[index] + np.outer(prior.means[index], prior.means[index])
        scatter = (component_posteriors * frames.T) @ frames
        second_moment = alpha * scatter / component_posteriors.sum() + (1 - alpha) * prior_moment
        assert_allclose(adapted.means[index], mean)
        assert_allclose(
            adapted.covariances[index], second_moment - np.outer(mean, mean), atol=1e-10
        )


@given(seeds, covariance_types)
def test_map_interpolates_between_maximum_likelihood_and_prior(seed, covariance_type):
    prior, frames = create_mixture_and_frames(seed, covariance_type)
    statistics = prior.statistics(frames)
    maximum_likelihood, _ = maximize(prior, statistics)
    assert_mixtures_close(
        adapt(prior, statistics, relevance=1e-9, **ALL_PARAMETERS), maximum_likelihood, 1e-7
    )
    assert_mixtures_close(adapt(prior, statistics, relevance=1e12, **ALL_PARAMETERS), prior, 1e-7)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_map_with_zero_relevance_moves_all_means_to_a_single_frame(covariance_type):
    prior, frames = create_mixture_and_frames(0, covariance_type)
    adapted = adapt(prior, prior.statistics(frames[:1]), relevance=0, **ALL_PARAMETERS)
    assert_allclose(adapted.means, frames[[0, 0, 0]])


@pytest.mark.parametrize("flags", [{}, ALL_PARAMETERS])
@pytest.mark.parametrize("top", [1, 5, 23, 100, None])
@pytest.mark.parametrize(("d", "n"), [(3, 2_000), (64, 70)])
def test_llrs_match_the_definition(flags, top, d, n):
    ubm, frames = create_mixture_and_frames(0, k=24, d=d, n=n)
    speakers = [adapt(ubm, ubm.statistics(frames[i::3] + i / 5), **flags) for i in range(3)]
    top_indices = np.argsort(-compute_reference_scores(ubm, frames), axis=1)[:, :top]

    def compute_log_likelihood(mixture):
        return logsumexp(
            np.take_along_axis(compute_reference_scores(mixture, frames), top_indices, 1), axis=1
        ).mean()

    models = np.stack([ratio_table(ubm, speaker) for speaker in speakers])
    scores = llr_scores(ubm, frames.astype(np.float32), models, [2, 0, 2], top=top)
    assert_allclose(
        scores,
        [compute_log_likelihood(speakers[i]) - compute_log_likelihood(ubm) for i in (2, 0, 2)],
        0,
        2e-5,
    )


@pytest.mark.parametrize("top", [1, 5, 40])
@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_gaussian_selection_finds_the_top_components(top, precision):
    ubm, frames = create_mixture_and_frames(0, k=300, d=41, n=150)
    frames[[3, 149]] += [[8], [-30]]
    speaker = replace(ubm, means=ubm.means + np.random.default_rng(1).normal(0, 0.1, (300, 41)))
    top_indices = np.argsort(-compute_reference_scores(ubm, frames), axis=1)[:, :top]
    adapted, background = (
        logsumexp(
            np.take_along_axis(compute_reference_scores(mixture, frames), top_indices, 1), axis=1
        ).mean()
        for mixture in (speaker, ubm)
    )
    models, frames = ratio_table(ubm, speaker)[None], frames.astype(precision)
    assert_allclose(llr_scores(ubm, frames, models, [0], top=top), adapted - background, 0, 2e-5)
    for invalid_value in np.nan, np.inf, -1e200:
        with np.errstate(over="ignore"), pytest.raises(SpeakerIdError, match="NaN"):
            frames[77, 5] = invalid_value
            llr_scores(ubm, frames, models, [0], top=top)


@pytest.mark.parametrize("flags", [{}, ALL_PARAMETERS])
@pytest.mark.parametrize("top", [3, None])
@pytest.mark.parametrize("n_frames", [1, 3_000])
def test_frame_llrs_match_the_definition(flags, top, n_frames):
    ubm, frames = create_mixture_and_frames(0, k=24, d=5, n=3_000)
    speakers = [adapt(ubm, ubm.statistics(frames[:300] + shift), **flags) for shift in (0, 0.3)]
    frames = frames[:n_frames].astype(np.float32)
    top_indices = np.argsort(-compute_reference_scores(ubm, frames), axis=1)[:, :top]
    background, *adapted = (
        logsumexp(
            np.take_along_axis(compute_reference_scores(mixture, frames), top_indices, 1), axis=1
        )
        for mixture in (ubm, speakers[1], speakers[0])
    )
    models = np.stack([ratio_table(ubm, speaker) for speaker in speakers])
    llrs = compute_frame_llrs(ubm, frames, models, [1, 0], top=top)
    assert_allclose(llrs, adapted - background, atol=1e-4)
    assert_allclose(llrs.mean(axis=1), llr_scores(ubm, frames, models, [1, 0], top=top), atol=1e-9)


@pytest.mark.parametrize("d", [32, 61, 200])
def test_gaussian_selection_accumulators_do_not_overflow(d):
    """The worst case: a frame's terms are parallel to a component's coefficients."""
    signs = np.random.default_rng(d).choice([-1.0, 1.0], (256, d))
    mixture = Mixture(np.full(256, 1 / 256), signs, np.full((256, d), 0.01))
    frames = signs.astype(np.float32)
    shifted = replace(mixture, means=1.01 * signs)
    llrs = compute_frame_llrs(mixture, frames, ratio_table(mixture, shifted)[None], [0], top=1)
    assert_allclose(llrs, -d * 0.01**2 / 0.01 / 2, atol=1e-3)


def test_llr_is_exact_when_top_components_are_tied():
    ubm = Mixture([0.25] * 4, [[0.0]] * 4, [[1.0]] * 4)
    models = ratio_table(ubm, replace(ubm, means=[[1.0]] * 4))[None]
    # At 2, log N(1, 1) - log N(0, 1) = -1/2 + 4/2.
    assert_allclose(llr_scores(ubm, np.float32([[2]]), models, [0], top=2), [1.5], 1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e30])
def test_invalid_frames_raise(bad):
    ubm, frames = create_mixture_and_frames(0)
    frames = frames.astype(np.float32)
    frames[77, 1] = bad
    models = ratio_table(ubm, ubm)[None]
    for function in (
        ubm.statistics,
        ubm.log_likelihoods,
        lambda x: llr_scores(ubm, x, models, [0], top=2),
    ):
        with pytest.raises(SpeakerIdError, match="NaN"):
            function(frames)
        with pytest.raises(SpeakerIdError, match=r"shape \(n, 4\)"):
            function(frames[:, :3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": [0.5, 0.5]}, "shape"),
        ({"weights": [1, 1, 1]}, "add up to 1"),
        ({"means": np.full((3, 4), np.nan)}, "finite"),
        ({"covariances": np.zeros((3, 4))}, "positive"),
        ({"covariances": 2 - np.eye(4), "covariance_type": "tied"}, "positive definite"),
        ({"covariances": np.tri(4), "covariance_type": "tied"}, "symmetric"),
        ({"covariance_type": "round"}, "not one of"),
    ],
)
def test_invalid_parameters_raise(change, message):
    with pytest.raises(SpeakerIdError, match=message):
        replace(create_mixture_and_frames(0)[0], **change)


def test_import_loads_no_heavy_library():
    script = "import sys, speakerid.gmm; assert not {'numba', 'scipy', 'sklearn'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
