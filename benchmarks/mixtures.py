"""`GaussianMixture` against scikit-learn's: iterations, small fits and memory.

python benchmarks/mixtures.py [iterations] [small] [memory]
"""

import tracemalloc
import warnings
from functools import partial

import numpy as np
import sklearn.mixture
from common import (
    TIMING_COLUMNS,
    measure_interleaved,
    measure_seconds,
    print_row,
    print_timing,
    run_benchmarks,
)

import speakerid
from speakerid.gmm.model import COVARIANCE_TYPES

ESTIMATOR_CLASSES = speakerid.GaussianMixture, sklearn.mixture.GaussianMixture


def generate_clusters(n_rows, n_features, n_components, centre_std=1):
    """Return (n_rows, n_features) samples of overlapping Gaussians, which limits pruning."""
    rng = np.random.default_rng(0)
    centres = rng.normal(0, centre_std, (n_components, n_features))
    return centres[rng.integers(n_components, size=n_rows)] + rng.normal(size=(n_rows, n_features))


def time_iteration(estimator_class, samples, covariance_type):
    """Return the seconds per EM iteration of a 32-component mixture on `samples`."""
    estimator = estimator_class(
        32, covariance_type=covariance_type, tol=0, warm_start=True, random_state=0
    )
    estimator.set_params(max_iter=2).fit(samples[:5_000])
    # The difference between two fits excludes validation and scikit-learn's final E step.
    one_iteration_seconds, four_iteration_seconds = (
        measure_seconds(partial(estimator.set_params(max_iter=max_iter).fit, samples), 2)
        for max_iter in (1, 4)
    )
    return (four_iteration_seconds - one_iteration_seconds) / 3


def measure_peak_megabytes(samples):
    """Return the peak memory in MB allocated while fitting a mixture to `samples`."""
    tracemalloc.start()
    speakerid.GaussianMixture(32, max_iter=2, random_state=0).fit(samples)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / 1e6


def compare_iterations():
    """Time one EM iteration against scikit-learn for each covariance type and dtype."""
    float64_samples = generate_clusters(100_000, 20, 32)
    for covariance_type in COVARIANCE_TYPES:
        for samples in float64_samples, float64_samples.astype(np.float32):
            times = (
                time_iteration(estimator_class, samples, covariance_type)
                for estimator_class in ESTIMATOR_CLASSES
            )
            workload = f"An iteration, 100,000 x 20 {samples.dtype}, 32 {covariance_type}"
            print_timing(f"{workload}: scikit-learn", "5x", *times)


def compare_small_fits():
    """Time a complete fit to 1,000 samples against scikit-learn for each covariance type."""
    samples = generate_clusters(1_000, 2, 3, centre_std=4)
    for covariance_type in COVARIANCE_TYPES:
        estimators = (
            estimator_class(3, covariance_type=covariance_type, random_state=0)
            for estimator_class in ESTIMATOR_CLASSES
        )
        times = measure_interleaved(
            *(partial(estimator.fit, samples) for estimator in estimators), rounds=30
        )
        print_timing(
            f"A whole fit, 1,000 x 2, 3 {covariance_type}: scikit-learn", "3x, goal 10x", *times
        )


def compare_memory():
    """Print the peak memory of fitting 200,000 and 2,000,000 samples."""
    small_peak, large_peak = (
        measure_peak_megabytes(generate_clusters(n_rows, 20, 32)) for n_rows in (200_000, 2_000_000)
    )
    workload = "Memory beyond the data, 2,000,000 rows: 200,000"
    print_row(
        workload,
        "no growth",
        f"{large_peak:.0f} MB",
        f"{small_peak:.0f} MB",
        f"{large_peak / small_peak:.1f}x",
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", sklearn.exceptions.ConvergenceWarning)
    run_benchmarks(
        {"iterations": compare_iterations, "small": compare_small_fits, "memory": compare_memory},
        TIMING_COLUMNS,
    )
