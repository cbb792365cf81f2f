"""``speakerid fit`` and its plots."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from speakerid.data.synthetic import write_corpus
from speakerid.evaluation.mixture_plots import draw_density, draw_histogram
from speakerid.gmm import Mixture
from speakerid.gmm.model import COVARIANCE_TYPES
from speakerid.gmm.model_selection import fit_best_mixture


def generate_two_clusters(d):
    rng = np.random.default_rng(0)
    return np.vstack([rng.normal(20, 2, (300, d)), rng.normal(0, 1, (100, d))])


@pytest.fixture
def write_table(tmp_path):
    def write(rows, header=""):
        np.savetxt(tmp_path / "table.csv", rows, delimiter=",", header=header, comments="")
        return tmp_path / "table.csv"

    return write


@pytest.mark.parametrize("seed", range(4))
def test_sample_table_fit_is_independent_of_seed(cli, test_data, seed):
    table_path = test_data / "inputs" / "mixture-1d.txt"
    result = json.loads(cli("fit", table_path, "--components", 4, "--seed", seed, "--json").out)
    assert result["converged"]
    assert_allclose(result["log_likelihood"], -7.04365, atol=1e-5)
    assert_allclose(result["weights"], [0.1960, 0.4002, 0.1017, 0.3022], atol=1e-4)
    assert_allclose(np.ravel(result["means"]), [299.11, 616.21, 897.68, 1400.38], atol=0.01)
    assert_allclose(np.sqrt(result["covariances"]).ravel(), [40.15, 86.13, 30.11, 152.62], 0, 0.01)


def test_bic_selects_component_count_and_output_names_columns(cli, write_table):
    rows = generate_two_clusters(2)
    result = cli("fit", write_table(rows, "length,mass"), "--starts", 4, "--history")
    first_row_fields = result.out.splitlines()[1].split()
    assert first_row_fields[:3] == ["1", "0.2500", "length"]
    assert_allclose(
        list(map(float, first_row_fields[3:])), [rows[300:, 0].mean(), rows[300:, 0].std()], 1e-4
    )
    assert "K = 2 by BIC" in result.out
    assert "iteration 1: log-likelihood" in result.err


def test_constant_column_warns(cli, write_table):
    result = cli(
        "fit",
        write_table(np.column_stack([generate_two_clusters(1), np.full(400, 7)])),
        "--components",
        2,
    )
    assert "component 1, 2: a column is constant" in result.err


def test_more_columns_than_rows_still_converge():
    assert fit_best_mixture(np.random.default_rng(0).normal(size=(8, 20)), 1).converged


def test_components_do_not_collapse_on_rounded_values():
    mixture = fit_best_mixture(generate_two_clusters(1).round(), n_starts=8).mixture
    assert_allclose(np.sqrt(mixture.variances[:, 0]), [1, 2], rtol=0.15)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_fit_is_scale_equivariant(covariance_type, scale):
    unscaled, scaled = (
        fit_best_mixture(
            generate_two_clusters(2) * factor, 2, covariance_type=covariance_type, n_starts=2
        ).mixture
        for factor in (1, scale)
    )
    assert_allclose(scaled.variances, unscaled.variances * scale**2)


@pytest.mark.parametrize(("d", "covariance_type"), [(1, "full"), (2, "spherical"), (5, "tied")])
def test_plots_are_written(cli, tmp_path, d, covariance_type):
    np.save(tmp_path / "rows.npy", generate_two_clusters(d))
    plot_path = tmp_path / "fit.svg"
    options = "--components", 2, "--covariance", covariance_type, "--plot", plot_path
    result = cli("fit", tmp_path / "rows.npy", *options)
    assert result.status == 0
    assert "2: weight 0.75" in plot_path.read_text()
    assert ("first 4 of 5 columns" in result.err) == (d == 5)


def test_histogram_and_curves_integrate_to_their_weights():
    axes = Figure().subplots()
    limits = draw_histogram(axes, generate_two_clusters(1)[:, 0].round())
    draw_density(axes, Mixture([0.25, 0.75], [[0], [20]], [[1], [4]]), limits)
    heights, edges, _ = axes.patches[0].get_data()
    areas = [
        np.trapezoid(np.ma.filled(line.get_ydata(), 0), line.get_xdata()) for line in axes.lines
    ]
    assert_allclose([heights @ np.diff(edges), *areas], [1, 1, 0.25, 0.75], atol=0.002)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([1, 2, 2], ["--components", 3], "table.csv: 2 distinct rows are too few for 3 components"),
        ([1, np.nan, 2], [], "table.csv"),
        ([1, 2, 1e200], [], "too large"),
        ([1, 2, 3], ["--components", 0], "--components"),
        ([1, 2, 3], ["--covariance", "round"], "not one of full, tied"),
        ([1, 2, 3], ["--plot", "fit.doc"], ".png"),
    ],
)
def test_invalid_input_prints_one_error_line(cli, write_table, rows, options, message):
    result = cli("fit", write_table(rows), *options)
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert result.err.count("\n") == 1


def test_too_many_columns_for_full_covariances_raise(cli, tmp_path):
    np.save(path := tmp_path / "wide.npy", np.random.default_rng(0).normal(size=(12, 20_000)))
    result = cli("fit", path)
    assert result.status == 2 and "20,000 columns are too many: the limit is 1,000" in result.err
    result = cli("fit", path, "--covariance", "diag", "--components", 1, "--json")
    assert_allclose(json.loads(result.out)["means"][0], np.load(path).mean(axis=0), atol=1e-12)


@pytest.mark.parametrize("separator", [",", " ", ";", "\t"])
def test_text_table_with_too_many_columns_raises(cli, tmp_path, separator):
    np.savetxt(path := tmp_path / "wide.txt", np.ones((3, 20_000)), delimiter=separator)
    result = cli("fit", path)
    assert result.status == 2 and "too many columns" in result.err and "4,000" in result.err


def test_density_recipe_draws_four_panels(tmp_path):
    speaker_directory = write_corpus(
        tmp_path / "voice", speakers=1, sessions=1, clips=1, seconds=3, seed=0
    )
    recipe = runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "compare_densities.py"))
    recipe["plot_densities"](
        [speaker_directory], coefficient=1, components=3, out=tmp_path / "densities.svg"
    )
    svg = (tmp_path / "densities.svg").read_text()
    for title in "Histogram", "One Gaussian", "codebook of 3 words", "mixture of 3 Gaussians":
        assert title in svg
