"""Training a background model from blocks."""

import pickle
import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from speakerid.errors import SpeakerIdError
from speakerid.gmm import Step, train_ubm
from speakerid.gmm.em import EM
from speakerid.gmm.initialization import initialize_mixture
from speakerid.parallel import Workers

CENTRES = np.random.default_rng(0).normal(0, 4, (6, 10))


@dataclass
class LazyBlock:
    seed: int
    size: int = 5_000

    def __len__(self):
        return self.size

    def __array__(self, dtype=None, copy=None):
        rng = np.random.default_rng(self.seed)
        frames = CENTRES[rng.integers(6, size=self.size)]
        return (frames + rng.normal(size=frames.shape)).astype(np.float32)


class PicklingWorkers(Workers):
    """Pickles the function and the items, as a cluster does."""

    def map(self, function, items, progress=""):
        return super().map(*pickle.loads(pickle.dumps((function, items))))


BLOCKS = [LazyBlock(seed) for seed in range(5)]


def assert_identical(mixture, other):
    for name in "weights", "means", "covariances":
        assert_array_equal(getattr(mixture, name), getattr(other, name))


@pytest.mark.parametrize(("start", "n_components"), [("split", 13), ("kmeans", 6)])
def test_training_reaches_the_true_likelihood(start, n_components):
    ubm = train_ubm(BLOCKS, n_components, start=start)
    expected = -np.log(6) - 5 * np.log(2 * np.pi * np.e)
    assert ubm.n_components == n_components
    assert_allclose(ubm.log_likelihoods(LazyBlock(99)).mean(), expected, atol=0.1)


def test_minibatch_em_and_two_full_iterations_match_eight_full_iterations():
    rng = np.random.default_rng(0)
    frames = (rng.laplace(size=(90_000, 12)) @ rng.normal(size=(12, 12))).astype(np.float32)
    training_frames, held_out_frames = np.split(frames, [60_000])
    steps = []
    ubm = train_ubm([training_frames], 64, on_step=steps.append)
    em = EM(Workers(1), max_iterations=8)
    initial = initialize_mixture(training_frames, 64, "diag", "split", em, np.random.RandomState(0))
    reference = em.run([training_frames], Step(mixture=initial)).mixture
    assert len(steps) == 2
    gain = ubm.log_likelihoods(held_out_frames) - reference.log_likelihoods(held_out_frames)
    assert gain.mean() > -0.02


def test_model_depends_on_seed_but_not_on_workers():
    ubm = train_ubm(BLOCKS, 8, workers=Workers(1))
    assert_identical(train_ubm(BLOCKS, 8, workers=PicklingWorkers(3)), ubm)
    assert not np.array_equal(train_ubm(BLOCKS, 8, seed=1).means, ubm.means)


@pytest.mark.parametrize("tolerance", [0, 1])
def test_resuming_from_any_step_gives_the_same_model(tolerance):
    steps, options = [], {"max_passes": 3, "tolerance": tolerance}
    ubm = train_ubm(BLOCKS, 8, on_step=steps.append, **options)
    assert [step.number for step in steps] == [1, 2, 3][: 3 - tolerance]
    for step in steps:
        assert_identical(train_ubm(BLOCKS, 8, resume=step, **options), ubm)


def test_empty_component_is_reseeded():
    ubm = train_ubm(BLOCKS, 6, start="kmeans")
    displaced = replace(ubm, means=np.vstack([ubm.means[:5], np.full(10, 500)]))
    steps = []
    retrained = train_ubm(BLOCKS, 6, resume=Step(mixture=displaced), on_step=steps.append)
    assert "1 re-seeded" in str(steps[0])
    assert retrained.weights.min() > 0.05


def test_variances_are_floored_relative_to_the_data():
    frames = np.asarray(LazyBlock(0)) * np.float32(1e-3)
    frames[:2_000] = 0
    frames[:, 0] = 7
    steps = []
    ubm = train_ubm([frames], 8, on_step=steps.append)
    assert steps[-1].floored
    assert_allclose(ubm.variances.min(axis=0)[1:], 0.01 * frames.var(axis=0)[1:], rtol=0.01)


def test_memory_does_not_grow_with_the_blocks():
    def measure_peak_bytes(n_blocks):
        tracemalloc.start()
        train_ubm(
            [LazyBlock(seed) for seed in range(n_blocks)], 4, max_passes=1, workers=Workers(1)
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(10) * 1.2 > measure_peak_bytes(100)


def test_too_few_frames_raise():
    with pytest.raises(SpeakerIdError, match="100 frames are too few for 64 components"):
        train_ubm([LazyBlock(0, 100)], 64)
