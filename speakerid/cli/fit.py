"""``speakerid fit``: fit a Gaussian mixture to a table of numbers."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from speakerid.errors import SpeakerIdError, warn
from speakerid.files import check_output
lazy from speakerid.data.numeric_tables import read_numbers
lazy from speakerid.evaluation.mixture_plots import plot_fit
lazy from speakerid.evaluation.plots import get_image_format
lazy from speakerid.gmm.model_selection import compute_bic, fit_best_mixture

log = logging.getLogger(__name__)


def fit_mixture(
    table: Annotated[
        Path, Argument(metavar="TABLE", help="A text or .npy table with one sample per row.")
    ],
    components: Annotated[
        str, Option(metavar="K|auto", help="The number of Gaussians; auto chooses it by BIC.")
    ] = "auto",
    covariance: Annotated[
        str, Option(metavar="TYPE", help="The covariance type: full, tied, diag or spherical.")
    ] = "full",
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Plot the data and the fit, as PNG, SVG or PDF.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    history: Annotated[
        bool, Option("--history", help="Log each EM iteration of the final run.")
    ] = False,
    starts: Annotated[
        int, Option(metavar="N", min=1, help="The number of random EM initializations.")
    ] = 20,
    seed: Annotated[int, Option(metavar="S", min=0, help="The random seed.")] = 0,
) -> None:
    """Fit a Gaussian mixture to a table of numbers."""
    if components != "auto" and not (components.isdecimal() and int(components)):
        raise SpeakerIdError(f"--components must be a positive integer or auto, not {components!r}")
    if plot:
        get_image_format(plot)
        check_output(plot, [table])
    samples, header = read_numbers(table)
    column_names = header or [f"column {index + 1}" for index in range(samples.shape[1])]
    try:
        step = fit_best_mixture(
            samples,
            None if components == "auto" else int(components),
            covariance_type=covariance.lower(),
            n_starts=starts,
            seed=seed,
            on_step=(lambda step: log.info("%s", step)) if history else None,
        )
    except SpeakerIdError as error:
        raise SpeakerIdError(f"{table}: {error.cause}", error.code) from None
    if not step.converged:
        warn(f"EM did not converge in {step.number:,} iterations; try fewer components")
    mixture = step.mixture
    result = {
        "columns": column_names,
        "rows": len(samples),
        "components": mixture.n_components,
        "covariance_type": mixture.covariance_type,
        "weights": mixture.weights.tolist(),
        "means": mixture.means.tolist(),
        "covariances": mixture.covariances.tolist(),
        "spreads": (mixture.variances**0.5).tolist(),
        "log_likelihood": step.log_likelihood,
        "bic": compute_bic(mixture, samples),
        "iterations": step.number,
        "converged": step.converged,
    }
    if plot:
        plot_fit(plot, samples, mixture, column_names)
        log.info("wrote %s", plot)
    print(json.dumps(result) if as_json else _format_summary(result, components == "auto"))


def _format_summary(result: dict[str, Any], is_selected_by_bic: bool) -> str:
    """Format `result` as a table of components, followed by the fit statistics."""
    table = _build_component_table(result)
    column_widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.rjust, row, column_widths, strict=True)) for row in table]
    selection_note = " by BIC" if is_selected_by_bic else ""
    lines += [
        "",
        f"{result['rows']:,} rows, K = {result['components']}{selection_note}, "
        f"{result['covariance_type']} covariances",
        f"mean log-likelihood {result['log_likelihood']:.5f}, BIC {result['bic']:.1f}",
    ]
    return "\n".join(lines)


def _build_component_table(result: dict[str, Any]) -> list[list[str]]:
    """Return a header row, and one row of cells for each component and data column."""
    table = [["component", "weight", "column", "mean", "std. dev."]]
    for component_index, weight in enumerate(result["weights"]):
        weight_text = f"{weight:.4f}" if weight >= 0.001 else f"{weight:.1e}"
        component_cells = [str(component_index + 1), weight_text]
        means, stds = result["means"][component_index], result["spreads"][component_index]
        for column_name, mean, std in zip(result["columns"], means, stds, strict=True):
            table.append([*component_cells, column_name, *_format_mean_and_std(mean, std)])
            component_cells = ["", ""]
    if len(result["columns"]) == 1:  # Omit the column name for univariate data.
        table = [row[:2] + row[3:] for row in table]
    return table


def _format_mean_and_std(mean: float, std: float) -> tuple[str, str]:
    """Format `std` to five significant digits, and `mean` to at least the same resolution."""
    extra_digits = max(_get_decimal_exponent(mean) - _get_decimal_exponent(std), 0)
    mean_digits = min(5 + extra_digits, 15)
    return f"{mean:#.{mean_digits}g}".rstrip("."), f"{std:#.5g}".rstrip(".")


def _get_decimal_exponent(number: float) -> int:
    return int(f"{number:e}".partition("e")[2])
