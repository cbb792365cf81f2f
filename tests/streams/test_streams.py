import numpy as np
import pytest
from scipy.linalg import subspace_angles
from scipy.stats import multivariate_normal

from speakerid.features.precomputed import PrecomputedFeatures
from speakerid.gmm import Mixture, adapt
from speakerid.parallel import Workers
from speakerid.streams import GmmUbm, Isv
from speakerid.streams.gmm_ubm import FrameStats
from speakerid.streams.isv import subtract_speaker_mean
from speakerid.streams.plda import Plda
from speakerid.streams.subspace import TEMPERATURE, Alignment, Subspace, train_subspace

K, D = 8, 6  # Components and features.


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def ubm(rng):
    return Mixture(rng.dirichlet([9] * K), rng.normal(0, 4, (K, D)), rng.uniform(0.5, 2, (K, D)))


def sample_frames(ubm, rng, frame_count, mean_offsets=0):
    components = rng.choice(K, frame_count, p=ubm.weights)
    noise = rng.normal(size=(frame_count, D)) * np.sqrt(ubm.variances[components])
    return ((ubm.means + mean_offsets)[components] + noise).astype(np.float32)


def sample_whitened_statistics(mean_offsets, rng, count=20):
    counts = np.full((*mean_offsets.shape[:-1], 1), count)
    first_order = counts * mean_offsets + rng.normal(size=mean_offsets.shape) * count**0.5
    return np.concatenate([counts, first_order], axis=-1).astype(np.float32)


@pytest.mark.parametrize("parameters", [("means",), ("means", "weights", "variances")])
def test_gmm_ubm_score_is_the_mean_log_likelihood_ratio(ubm, rng, parameters):
    enrollment, test = sample_frames(ubm, rng, 300, 0.5), sample_frames(ubm, rng, 200, 0.5)
    speaker = adapt(ubm, ubm.statistics(enrollment), relevance=8, **dict.fromkeys(parameters, True))
    expected = (speaker.log_likelihoods(test) - ubm.log_likelihoods(test)).mean()

    stream = GmmUbm(PrecomputedFeatures(D), ubm, relevance=8, top=None, adapt=parameters)
    model = stream.model(stream.statistics(enrollment))
    assert stream.score(model[None], np.array([0]), test) == pytest.approx([expected], abs=1e-3)


def test_frame_stats_subsample_uniformly_above_max_frames():
    chunks = np.split(np.arange(640)[:, None], 10)
    first_stats, *other_stats = (FrameStats(0, frames, max_frames=100) for frames in chunks)
    assert np.array_equal(sum(other_stats, first_stats).frames[:, 0], np.arange(0, 640, 8))


def test_alignment_tempers_posteriors_and_centres_statistics(ubm, rng):
    frames = sample_frames(ubm, rng, 5000)
    alignment = Alignment.train(ubm, [frames], Workers())
    tempered = ubm.posteriors(frames.astype(float)) ** (1 / TEMPERATURE)
    tempered /= tempered.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(alignment.soft.posteriors(frames), tempered, atol=1e-4)
    whitened = alignment.whiten_statistics(alignment.accumulate(frames))
    expected = np.column_stack([tempered.sum(axis=0), np.zeros((K, D))])
    np.testing.assert_allclose(whitened, expected, atol=0.1)


def test_factors_equal_the_closed_form_posterior_mean(rng):
    subspace = Subspace.from_loadings(rng.normal(size=(K, D, 3)))
    whitened = rng.uniform(1, 9, (K, 1 + D)).astype(np.float32)
    loadings, counts = subspace.loadings.reshape(-1, 3), np.diag(whitened[:, 0].repeat(D))
    covariance = np.linalg.inv(np.eye(3) + loadings.T @ counts @ loadings)
    expected = covariance @ loadings.T @ whitened[:, 1:].ravel()
    np.testing.assert_allclose(subspace.estimate_factors(whitened), expected, atol=1e-5)


def test_em_recovers_the_subspace_and_its_scale(rng):
    expected = rng.normal(0, 0.5, (K, D, 2))
    mean_offsets = np.einsum("kdr,nr->nkd", expected, rng.normal(size=(2000, 2)))
    blocks = np.split(sample_whitened_statistics(mean_offsets, rng), 4)
    actual = train_subspace(blocks, 2, 8, 0, Workers()).loadings.astype(float)
    assert subspace_angles(expected.reshape(-1, 2), actual.reshape(-1, 2)).max() < 0.03
    assert np.linalg.norm(actual) == pytest.approx(np.linalg.norm(expected), rel=0.05)


def test_subtracting_the_speaker_mean_removes_any_speaker_offset(rng):
    whitened = sample_whitened_statistics(rng.normal(size=(5, K, D)), rng)
    shifted = whitened.copy()
    shifted[..., 1:] += whitened[..., :1] * rng.normal(size=(K, D))
    expected = subtract_speaker_mean(whitened)
    np.testing.assert_allclose(subtract_speaker_mean(shifted), expected, atol=0.01)


def test_isv_separates_speakers_despite_large_session_offsets(ubm, rng):
    alignment = Alignment.train(ubm, [sample_frames(ubm, rng, 9000)], Workers())
    loadings, speakers = rng.normal(0, 0.5, (K, D, 1)), rng.normal(0, 0.2, (2, K, D))
    stream = Isv(PrecomputedFeatures(D), ubm, alignment, Subspace.from_loadings(loadings))
    session = loadings[..., 0] / ubm.whiteners
    mean_offsets = speakers[0] + session, speakers[0] - session, speakers[1] + session
    stats = [stream.statistics(sample_frames(ubm, rng, 3000, offset)) for offset in mean_offsets]
    models = np.stack(list(map(stream.model, stats)))
    same_speaker, same_session = stream.score(models, np.array([1, 2]), models[0])
    assert same_speaker > 0.5 > same_session
    assert same_speaker == pytest.approx(stream.embed(stats[0]) @ stream.embed(stats[1]), abs=0.02)


def test_plda_llr_is_the_ratio_of_two_joint_gaussians(rng):
    between = np.array([4, 1, 0.2])
    model, probe = rng.normal(size=(2, 3))
    total = np.diag(1 + between)
    same, different = (
        multivariate_normal(cov=np.block([[total, cross], [cross, total]])).logpdf([*model, *probe])
        for cross in (np.diag(between), np.zeros((3, 3)))
    )
    plda = Plda(np.zeros(3), np.eye(3), between)
    assert plda.compute_llrs(model, probe) == pytest.approx(same - different)


def test_lda_finds_the_between_speaker_direction(rng):
    labels = np.arange(300).repeat(20)
    within = rng.normal(size=(6000, 3)) * [9, 1, 1]
    vectors = within + np.outer(rng.normal(size=300)[labels], [0, 2, 0])
    plda = Plda.train(zip(np.split(vectors, 3), np.split(labels, 3), strict=True), 1)
    np.testing.assert_allclose(np.abs(plda.lda[:, 0]), [0, 1, 0], atol=0.05)
    assert plda.between == pytest.approx([4], rel=0.2)
