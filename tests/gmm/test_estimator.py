"""`GaussianMixture` against scikit-learn's, and on ill-conditioned data."""

import os
import subprocess
import sys
import tracemalloc
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import sklearn.mixture
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import check_estimator

from speakerid import GaussianMixture, SpeakerIdError
from speakerid.gmm.initialization import INIT_METHODS
from speakerid.gmm.model import COVARIANCE_TYPES

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
for_each_covariance_type = pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
for_each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
CENTRES = np.array([[0, 0, 0], [10, 0, 10], [20, 10, 0]])


def generate_blobs(n=900, std=1.0):
    labels = np.arange(n) % 3
    return CENTRES[labels] + np.random.default_rng(0).normal(0, std, (n, 3)), labels


def fit_sorted_mixture(rows, covariance_type, k=3, **options):
    """Fit, and return the mixture with its components sorted by their first mean."""
    gmm = GaussianMixture(k, covariance_type=covariance_type, random_state=0, **options).fit(rows)
    return gmm.mixture_.select(gmm.means_[:, 0].argsort())


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_passes_sklearn_estimator_checks():
    check_estimator(GaussianMixture())


def test_passes_sklearn_mixture_test_suite(tmp_path):
    test_module_path = Path(sklearn.mixture.__file__).parent / "tests" / "test_gaussian_mixture.py"
    import_line = "from sklearn.mixture import GaussianMixture\n"
    source = test_module_path.read_text()
    assert import_line in source
    (tmp_path / test_module_path.name).write_text(
        source.replace(import_line, "from speakerid import GaussianMixture\n")
    )
    # The excluded tests cover array API inputs, and calls to a private scikit-learn function.
    test_filter = "not array_api and not does_not_estimate_gaussian_parameters"
    command = sys.executable, "-m", "pytest", "-p", "sklearn.conftest", "-k", test_filter, tmp_path
    environment = os.environ | {"SKLEARN_RUN_FLOAT32_TESTS": "1"}
    assert subprocess.run(command, env=environment).returncode == 0


def test_defaults_match_sklearn():
    reference = sklearn.mixture.GaussianMixture().get_params()
    assert reference.items() <= GaussianMixture().get_params().items()


@pytest.mark.parametrize(
    ("covariance_type", "start"),
    [
        *product(COVARIANCE_TYPES, ["given", "means", "kmeans"]),
        *product(["full", "diag"], ["k-means++", "random_from_data"]),
    ],
)
def test_ten_iterations_match_sklearn(covariance_type, start):
    rows, _ = generate_blobs(std=5)
    options = {"covariance_type": covariance_type, "tol": 0, "max_iter": 10, "random_state": 1}
    if start == "given":
        initial = sklearn.mixture.GaussianMixture(4, **options).fit(rows[:50])
        options |= {
            f"{parameter}_init": getattr(initial, f"{parameter}_")
            for parameter in ("weights", "means", "precisions")
        }
    else:
        options |= {"means_init": rows[:4]} if start == "means" else {"init_params": start}
    estimator = GaussianMixture(4, **options).fit(rows)
    reference = sklearn.mixture.GaussianMixture(4, **options).fit(rows)
    attributes = "weights means covariances precisions precisions_cholesky lower_bound n_iter"
    for name in attributes.split():
        assert_allclose(getattr(estimator, f"{name}_"), getattr(reference, f"{name}_"), 1e-8, 1e-8)
    for name in "score", "score_samples", "predict", "predict_proba", "bic", "aic":
        assert_allclose(getattr(estimator, name)(rows), getattr(reference, name)(rows), 1e-8, 1e-8)
    assert_allclose(estimator.sample(20)[0], reference.sample(20)[0], 1e-6)


@pytest.mark.parametrize("covariance_type", ["full", "diag", "spherical"])
@pytest.mark.parametrize("start", INIT_METHODS)
def test_every_initialization_finds_the_clusters(covariance_type, start):
    options = {"init_params": start, "n_init": 4, "tol": 1e-9, "max_iter": 200}
    assert_allclose(
        fit_sorted_mixture(generate_blobs()[0], covariance_type, **options).means, CENTRES, atol=0.2
    )


@for_each_covariance_type
@for_each_dtype
def test_integer_weights_equal_repeated_rows(covariance_type, dtype):
    rows = generate_blobs(9_000, std=4)[0].astype(dtype)
    weights = np.random.default_rng(0).integers(4, size=len(rows))
    rows[weights == 0] += 500
    repeated_rows = rows.repeat(weights, axis=0)
    options = {"covariance_type": covariance_type, "tol": 0, "max_iter": 5, "random_state": 0}
    expected = GaussianMixture(3, **options).fit(repeated_rows)
    weighted = GaussianMixture(3, **options).fit(rows, sample_weight=weights)
    for name in "weights_", "means_", "covariances_", "lower_bound_":
        assert_allclose(getattr(weighted, name), getattr(expected, name), 1e-4, 1e-4)
    assert_allclose(
        weighted.score(rows, sample_weight=weights), expected.score(repeated_rows), 1e-6
    )


@pytest.mark.parametrize("scale", [1e-30, 0.3, 1e30])
def test_histogram_fit_is_invariant_to_weight_scale(scale):
    bin_centres = np.linspace(-10, 20, 301)
    heights = 0.25 * norm.pdf(bin_centres, 0, 1) + 0.75 * norm.pdf(bin_centres, 10, 2)
    gmm = GaussianMixture(2, tol=1e-9, random_state=0).fit(
        bin_centres[:, None], sample_weight=heights * scale
    )
    mixture = gmm.mixture_.select(gmm.means_[:, 0].argsort())
    parameters = mixture.weights, mixture.means[:, 0], mixture.variances[:, 0]
    assert_allclose(parameters, [[0.25, 0.75], [0, 10], [1, 4]], atol=1e-3)


@pytest.mark.parametrize("weights", [[1, 1], [1, -1, 1], [0, 0, 0], [1, np.nan, 1], [0, 0, 1]])
def test_invalid_weights_raise(weights):
    with pytest.raises(ValueError, match=r"sample_weight|too few"):
        GaussianMixture(2).fit(CENTRES, sample_weight=weights)


@for_each_covariance_type
def test_assigned_attributes_change_the_model(covariance_type):
    rows, _ = generate_blobs(std=3)
    reference = sklearn.mixture.GaussianMixture(3, covariance_type=covariance_type, random_state=0)
    reference.fit(rows)
    unfitted, refitted = (GaussianMixture(3, covariance_type=covariance_type) for _ in range(2))
    for estimator in unfitted, refitted.fit(rows / 2):
        for name in "weights_", "means_", "precisions_cholesky_":
            setattr(estimator, name, getattr(reference, name))
        assert_allclose(estimator.score_samples(rows), reference.score_samples(rows))


def test_warm_start_continues_training():
    rows, _ = generate_blobs(std=5)
    stepwise = GaussianMixture(3, tol=0, max_iter=2, warm_start=True, random_state=0)
    with pytest.warns(ConvergenceWarning):
        stepwise.fit(rows).fit(rows)
    uninterrupted = GaussianMixture(3, tol=0, max_iter=4, random_state=0).fit(rows)
    assert_allclose(stepwise.means_, uninterrupted.means_)


def test_param_tol_stops_em_and_history_is_printed(capsys):
    gmm = GaussianMixture(3, tol=0, param_tol=1e-3, verbose=1, verbose_interval=1, random_state=0)
    *_, previous_step, last_step = gmm.fit(generate_blobs(std=3)[0]).history_
    assert gmm.converged_
    assert last_step.change < 1e-3 <= previous_step.change
    assert capsys.readouterr().out.splitlines() == list(map(str, gmm.history_))
    assert gmm.lower_bounds_[-1] == gmm.lower_bound_ == last_step.log_likelihood


@for_each_covariance_type
def test_adapt_returns_a_new_estimator(covariance_type):
    rows, _ = generate_blobs()
    gmm = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(rows)
    means = gmm.means_.copy()
    adapted = gmm.adapt(rows + 1, relevance=300, variances=True)
    assert_array_equal(gmm.means_, means)
    assert_allclose(adapted.means_, means + 0.5, atol=1e-6)
    assert adapted.score(rows + 1) > gmm.score(rows + 1)


@for_each_covariance_type
@for_each_dtype
@pytest.mark.parametrize("start", ["kmeans", "k-means++"])
def test_large_offset_loses_no_precision(covariance_type, dtype, start):
    rows = (10_000 + generate_blobs()[0] / 10).astype(dtype)
    mixture = fit_sorted_mixture(rows, covariance_type, init_params=start)
    assert_allclose(mixture.means, 10_000 + CENTRES / 10, rtol=0, atol=0.02)
    assert_allclose(mixture.variances, 0.01, rtol=0.25)


@for_each_covariance_type
@for_each_dtype
def test_repeated_rows_give_regularized_variances(covariance_type, dtype):
    rows = (1e5 * generate_blobs(std=0)[0]).astype(dtype)
    mixture = fit_sorted_mixture(rows, covariance_type)
    assert_allclose(mixture.means, 1e5 * CENTRES)
    assert_allclose(mixture.variances, 1e-6)
    assert_allclose(
        np.sort(fit_sorted_mixture(rows, covariance_type, 5).weights),
        [0, 0, 1 / 3, 1 / 3, 1 / 3],
        0,
        1e-9,
    )


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
@for_each_dtype
def test_fit_handles_constant_collinear_and_unevenly_scaled_columns(covariance_type, dtype):
    rows, labels = generate_blobs()
    noise = np.random.default_rng(1).normal(0, 1e6, len(rows))
    rows = np.column_stack([rows * [1e-6, 1, 1e-3], noise, 2 * noise, np.full(len(rows), 1e9 / 7)])
    mixture = fit_sorted_mixture(rows.astype(dtype), covariance_type, n_init=3)
    assert_array_equal(mixture.posteriors(rows.astype(dtype)).argmax(axis=1), labels)
    assert_allclose(mixture.variances, [[1e-12, 1, 1e-6, 1e12, 4e12, 1e-6]] * 3, rtol=0.3)


@for_each_covariance_type
@for_each_dtype
def test_extreme_outlier_does_not_distort_other_components(covariance_type, dtype):
    rows = np.vstack([generate_blobs()[0], [1e9, -1e9, 1e8]]).astype(dtype)
    mixture = fit_sorted_mixture(rows, covariance_type, 4)
    assert_allclose(mixture.means[:3], CENTRES, atol=0.2)
    assert_allclose(mixture.variances[:3], 1, rtol=0.25)


def test_invalid_input_raises_with_its_cause():
    rows, _ = generate_blobs()
    with pytest.raises(SpeakerIdError, match="3 rows are too few for n_components=5"):
        GaussianMixture(5).fit(rows[:3])
    with pytest.raises(SpeakerIdError, match="'means' should have the shape"):
        GaussianMixture(2, means_init=rows[:3]).fit(rows)
    with pytest.raises(ValueError, match="init_params"):
        GaussianMixture(init_params="guess").fit(rows)
    rows[5, 1] = np.nan
    with pytest.raises(SpeakerIdError, match="NaN"):
        GaussianMixture(2).fit(rows)


def test_memory_mapped_fit_is_bounded_in_memory_and_independent_of_n_jobs(tmp_path):
    np.save(tmp_path / "rows.npy", np.tile(generate_blobs()[0], (2_000, 1)))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    serial = fit_sorted_mixture(rows, "full", n_jobs=1)
    tracemalloc.start()
    parallel = fit_sorted_mixture(rows, "full", n_jobs=3)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < rows.nbytes / 8
    assert_array_equal(serial.covariances, parallel.covariances)
