"""One EM iteration and a whole UBM on cepstra, against Kaldi and scikit-learn.

    python benchmarks/em.py [iteration] [shapes] [ubm]

scikit-learn would need 16 GB for one iteration, so it is timed on a subset and extrapolated.
"""

import os
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import kaldiio
import numpy as np
import sklearn.mixture
from common import (
    CORE_COUNT,
    HAS_KALDI,
    TARGET_COLUMNS,
    WORK_DIRECTORY,
    load_background_frames,
    measure_seconds,
    print_target,
    run_benchmarks,
    run_kaldi,
)

from speakerid.data.kaldi import read_diag_gmm, write_diag_gmm
from speakerid.gmm import Mixture, Step, train_ubm
from speakerid.gmm.em import split_into_blocks
from speakerid.gmm.model import split_into_chunks
from speakerid.kernels import simd
from speakerid.parallel import Workers

FRAME_COUNT = 200_000
SKLEARN_MAX_POSTERIORS = 25_000_000
HAS_AVX512 = simd.VECTOR_BYTES == 256
# Limits numba, NumPy and the OpenBLAS of both peers to AVX2.
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
}

warnings.simplefilter("ignore", sklearn.exceptions.ConvergenceWarning)


class TimedGaussianMixture(sklearn.mixture.GaussianMixture):
    """Records when each iteration ends, to exclude validation and the final E step."""

    def _m_step(self, *args, **kwargs):
        """Run the M step, and append the current time to `end_times`."""
        super()._m_step(*args, **kwargs)
        self.end_times = [*getattr(self, "end_times", []), time.perf_counter()]


def create_estimator(estimator_class, ubm, iteration_count):
    """Return a float32 estimator that runs `iteration_count` iterations from `ubm`."""
    return estimator_class(
        ubm.n_components,
        covariance_type="diag",
        tol=0,
        max_iter=iteration_count,
        weights_init=ubm.weights.astype(np.float32),
        means_init=ubm.means.astype(np.float32),
        precisions_init=(1 / ubm.covariances).astype(np.float32),
    )


def run_iteration(frames, ubm):
    """Run one EM iteration from `ubm` on (n_frames, n_features) `frames`."""
    train_ubm(split_into_blocks(frames), ubm.n_components, resume=Step(mixture=ubm), max_passes=1)


def time_sklearn_iteration(frames, ubm):
    """Time one EM iteration of scikit-learn on a subset of (n_frames, n_features) `frames`.

    Return the seconds of the fastest iteration, extrapolated to all frames, and the absolute
    difference from speakerid's mean log-likelihood.
    """
    subset = frames[: SKLEARN_MAX_POSTERIORS // ubm.n_components]
    estimator = create_estimator(TimedGaussianMixture, ubm, 4).fit(subset)
    log_likelihood = ubm.statistics(subset).log_likelihood / len(subset)
    seconds = np.diff(estimator.end_times).min() * len(frames) / len(subset)
    return seconds, abs(float(estimator.lower_bounds_[0]) - log_likelihood)


def write_kaldi_archive(path, frames):
    """Write `frames` as utterances of 10 s, and return the archive's rspecifier."""
    utterances = enumerate(split_into_chunks(frames, 1_000))
    kaldiio.save_ark(str(path), {f"clip{index}": clip for index, clip in utterances})
    return f"ark:{path}"


def time_kaldi_iteration(frames, ubm):
    """Return the seconds that Kaldi takes to accumulate statistics, with one job per core."""
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    model_path = WORK_DIRECTORY / "ubm"
    write_diag_gmm(model_path, ubm.weights, ubm.means, ubm.covariances)
    archives = [
        write_kaldi_archive(WORK_DIRECTORY / f"{job}.ark", job_frames)
        for job, job_frames in enumerate(np.array_split(frames, CORE_COUNT))
    ]

    def accumulate_archive(archive):
        run_kaldi("gmm-global-acc-stats", model_path, archive, os.devnull)

    return measure_seconds(lambda: list(Workers().map(accumulate_archive, archives)), 1)


def compare_iteration(frames, n_components, required, goal):
    """Print the speedup of one EM iteration over the faster of scikit-learn and Kaldi."""
    ubm = train_ubm(split_into_blocks(frames), n_components, max_passes=1)
    seconds = measure_seconds(partial(run_iteration, frames, ubm), 9)
    sklearn_seconds, likelihood_difference = time_sklearn_iteration(frames, ubm)
    assert likelihood_difference < 1e-3
    peer_seconds = {"scikit-learn": sklearn_seconds}
    if HAS_KALDI:
        peer_seconds["Kaldi"] = time_kaldi_iteration(frames, ubm)
    peer = min(peer_seconds, key=peer_seconds.get)
    instruction_set = "AVX-512" if HAS_AVX512 else "AVX2" if simd.HAS_INT8_MULTIPLY_ADD else "SIMD"
    workload = (
        f"An EM iteration, {n_components} x {frames.shape[1]}, {len(frames):,} frames, "
        f"{instruction_set}, against {peer}"
    )
    print_target(workload, seconds, peer_seconds[peer], required=required, goal=goal)


def print_target_rows():
    """Benchmark EM with 512 components and 60 features, also with AVX2 on an AVX-512 CPU."""
    frames = load_background_frames()[:FRAME_COUNT]
    compare_iteration(frames, 512, required=25, goal=40)
    if HAS_AVX512:
        WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.save(frames_path := WORK_DIRECTORY / "em-frames.npy", frames)
        script = "import sys, em, numpy; em.compare_iteration(numpy.load(sys.argv[1]), 512, 25, 40)"
        subprocess.run(
            [sys.executable, "-c", script, frames_path],
            cwd=Path(__file__).parent,
            env=os.environ | AVX2_ENVIRONMENT,
            check=True,
        )


def compare_other_shapes():
    """Benchmark an EM iteration with 64 components, and with 20 and 120 features."""
    frames = load_background_frames()[:FRAME_COUNT]
    compare_iteration(frames, 64, required=12, goal=25)
    compare_iteration(frames[:, :20].copy(), 512, required=16, goal=25)
    compare_iteration(np.hstack([frames, np.roll(frames, 5, axis=0)]), 512, required=16, goal=25)


def compare_ubm_training():
    """Compare the time and likelihood of `train_ubm` and `gmm-global-init-from-feats`."""
    if not HAS_KALDI:
        return
    training_frames, held_out_frames = np.split(load_background_frames(), [500_000])
    model_path = WORK_DIRECTORY / "ubm"
    kaldi_command = [
        "gmm-global-init-from-feats",
        *("--num-gauss=512", "--num-gauss-init=256", "--num-iters=20", "--num-frames=500000"),
        f"--num-threads={CORE_COUNT}",
        write_kaldi_archive(WORK_DIRECTORY / "training.ark", training_frames),
        model_path,
    ]
    kaldi_seconds = measure_seconds(partial(run_kaldi, *kaldi_command), 1)
    train = partial(train_ubm, split_into_blocks(training_frames), 512)
    likelihood = train().log_likelihoods(held_out_frames).mean()
    kaldi_likelihood = Mixture(*read_diag_gmm(model_path)).log_likelihoods(held_out_frames).mean()
    workload = (
        f"A whole UBM against Kaldi (held-out log-likelihood {likelihood:.3f} "
        f"against {kaldi_likelihood:.3f})"
    )
    print_target(workload, measure_seconds(train, 2), kaldi_seconds, required=20, goal=40)


if __name__ == "__main__":
    run_benchmarks(
        {
            "iteration": print_target_rows,
            "shapes": compare_other_shapes,
            "ubm": compare_ubm_training,
        },
        TARGET_COLUMNS,
    )
