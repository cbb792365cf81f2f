"""Training of a universal background model (UBM) on more frames than fit in memory."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from speakerid.errors import SpeakerIdError
from speakerid.gmm.em import EM, Blocks, Step
from speakerid.gmm.initialization import initialize_mixture
from speakerid.gmm.model import Mixture
from speakerid.gmm.sampling import (
    MIN_SAMPLE_SIZE,
    MinibatchSampler,
    get_sample_size,
    sample_frames,
)
from speakerid.parallel import Workers

MIN_FRAMES_PER_COMPONENT = 10
MIN_COUNT = 3
RIDGE = 1e-10  # Keeps the variance of a constant feature positive.
# Minibatch EM draws from a sample of this size, unless initialization needs a larger one.
SAMPLE_SIZE_PER_COMPONENT, MAX_SAMPLE_SIZE = 1_000, 600_000
# Frames per component in each minibatch iteration. Under 100, the final likelihood is lower.
MINIBATCH_SCHEDULE = (120,) * 8 + (250,) * 2
MAX_MINIBATCH_EPOCHS = 6  # On a small sample, more iterations would only overfit.


def train_ubm(
    blocks: Blocks,
    n_components: int,
    *,
    start: str = "split",
    seed: int = 0,
    workers: Workers | None = None,
    max_passes: int = 8,
    tolerance: float = 0.1,
    variance_floor: float = 0.01,
    on_step: Callable[[Step], object] | None = None,
    resume: Step | None = None,
) -> Mixture:
    """Train a diagonal mixture by minibatch EM on a sample, and then EM on all the blocks.

    Parameters
    ----------
    blocks
        Arrays of shape (n, D), or objects with a length that `np.asarray` converts to them. Only a
        few are in memory at a time.
    n_components
        The number of components.
    start
        The initialization: "split" or "kmeans".
    seed
        The random seed for sampling and initialization.
    workers
        The workers for the E step; by default one per core. Their number does not affect the UBM.
    max_passes, tolerance
        EM on all the blocks stops after `max_passes` iterations, or when the log-likelihood
        increases by less than `tolerance` nats per frame.
    variance_floor
        The minimum variance, as a fraction of the data's variance in the same dimension.
    on_step
        Called with a `Step` after each iteration on all the blocks.
    resume
        A `Step` from which to continue. The result equals that of an uninterrupted run.

    Returns
    -------
    Mixture
        The UBM.

    Raises
    ------
    SpeakerIdError
        If there are fewer than 10 frames per component, or the frames are not finite.
    """
    if start not in ("split", "kmeans"):
        raise SpeakerIdError(f"start must be 'split' or 'kmeans', not {start!r}")
    if n_components < 1:
        raise SpeakerIdError(f"n_components must be at least 1, not {n_components}")
    n_frames = sum(map(len, blocks))
    if n_frames < MIN_FRAMES_PER_COMPONENT * n_components:
        raise SpeakerIdError(
            f"{n_frames:,} frames are too few for {n_components:,} components, which need at least "
            f"{MIN_FRAMES_PER_COMPONENT * n_components:,}; use more data or fewer components"
        )
    workers = workers or Workers()
    em = EM(workers, max_passes, tolerance, ridge=RIDGE, floor=variance_floor, min_count=MIN_COUNT)
    if resume is None:
        resume = Step(mixture=_train_on_sample(blocks, n_components, start, seed, em))
    return em.run(blocks, resume, on_step).mixture


def _train_on_sample(
    blocks: Blocks, n_components: int, init_method: str, seed: int, em: EM
) -> Mixture:
    """Initialize a mixture on a random sample of `blocks`, and refine it by minibatch EM.

    The minibatch sizes follow `MINIBATCH_SCHEDULE`, for at most `MAX_MINIBATCH_EPOCHS` epochs.
    """
    rng = np.random.RandomState(np.random.MT19937(seed))
    initialization_size = get_sample_size(n_components)
    sample_size = min(SAMPLE_SIZE_PER_COMPONENT * n_components, MAX_SAMPLE_SIZE)
    frames = sample_frames(blocks, max(sample_size, initialization_size), rng, em.workers)
    # The sample is in this process's memory, so it is processed here even with a cluster.
    local_em = replace(em, workers=Workers(min(em.workers.jobs, Workers().jobs)))
    if init_method == "kmeans":
        initialization_frames = MinibatchSampler(frames, rng).draw(initialization_size)
    else:
        initialization_frames = frames
    mixture = initialize_mixture(
        initialization_frames, n_components, "diag", init_method, local_em, rng
    )

    sampler = MinibatchSampler(frames, rng)
    for frames_per_component in MINIBATCH_SCHEDULE:
        if sampler.drawn_count >= MAX_MINIBATCH_EPOCHS * len(frames):
            break
        minibatch = sampler.draw_blocks(max(frames_per_component * n_components, MIN_SAMPLE_SIZE))
        mixture = local_em.run_iteration(minibatch, Step(mixture=mixture)).mixture
    return mixture
