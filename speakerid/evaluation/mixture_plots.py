"""Plots of a fitted mixture over its data."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from speakerid.errors import warn
from speakerid.evaluation.plots import SERIES_COLORS, create_figure
from speakerid.files import PathLike
from speakerid.gmm import Mixture

MAX_COLUMNS = 4
MAX_POINTS = 5_000
MAX_LEGEND_ENTRIES = 6  # The number of series colors; black is reserved for the mixture density.
MIN_BIN_COUNT, MAX_BIN_COUNT = 12, 90


def plot_fit(
    path: PathLike, rows: np.ndarray, mixture: Mixture, column_names: Sequence[str]
) -> None:
    """Write a plot of `mixture` over `rows` (n, D) to the PNG, SVG or PDF file `path`.

    For D = 1 the plot is a histogram. Otherwise it is a scatter matrix of the first `MAX_COLUMNS`
    columns.
    """
    column_count = min(len(column_names), MAX_COLUMNS)
    if column_count < len(column_names):
        warn(f"the plot shows the first {column_count} of {len(column_names)} columns")
    width = 7 if column_count == 1 else 2.2 + 1.9 * column_count
    height = 4.2 if column_count == 1 else 0.85 * width
    with create_figure(path, width, height, grid=False) as figure:
        if column_count == 1:
            axes = figure.subplots()
            draw_density(axes, mixture, draw_histogram(axes, rows[:, 0]))
            axes.set(xlabel=column_names[0], ylabel="Density")
            axes.legend()
        else:
            _draw_scatter_matrix(figure, rows, mixture, column_names[:column_count])


def draw_histogram(axes: Axes, values: np.ndarray) -> tuple[float, float]:
    """Draw a density histogram of `values` (n,), and return the limits of the x axis."""
    low, high = _compute_axis_limits(values)
    visible_values = values[(values >= low) & (values <= high)]
    edges, bin_width = _compute_bin_edges(visible_values, high - low)
    counts, _ = np.histogram(visible_values, edges)
    density = counts / len(values) / bin_width
    label = "Data" + _format_outlier_note(len(values) - len(visible_values))
    axes.stairs(density, edges, fill=True, color="#d9dde3", label=label)
    axes.set(xlim=(low, high), ylim=(0, 1.2 * density.max()))
    return low, high


def _compute_bin_edges(values: np.ndarray, axis_range: float) -> tuple[np.ndarray, float]:
    """Return histogram edges for `values` (n,) on an axis of `axis_range`, and the bin width."""
    bin_count = np.clip(1.5 * np.sqrt(len(values)), MIN_BIN_COUNT, MAX_BIN_COUNT)
    bin_width = axis_range / bin_count
    distinct_values = np.unique(values)
    # Quantized values alias unless each bin spans the same number of quantization steps.
    resolution = np.diff(distinct_values).min() if len(distinct_values) > MIN_BIN_COUNT else 0
    if resolution > bin_width / 20:
        bin_width = resolution * np.ceil(bin_width / resolution)
    first_edge = distinct_values[0] - (resolution or bin_width) / 2
    edge_count = 2 + (distinct_values[-1] - first_edge) // bin_width
    return first_edge + bin_width * np.arange(edge_count), bin_width


def draw_density(axes: Axes, mixture: Mixture, limits: tuple[float, float]) -> None:
    """Draw a one-dimensional mixture and its weighted components between the x `limits`."""
    means, stds = mixture.means[:, 0], np.sqrt(mixture.variances[:, 0])
    points_near_peaks = np.linspace(means - 4 * stds, means + 4 * stds, 41).clip(*limits)
    x = np.union1d(np.linspace(*limits, 600), points_near_peaks)
    density = np.exp(mixture.log_likelihoods(x[:, None]))
    _, y_max = axes.get_ylim()
    axes.plot(x, density, color="black", label="Mixture", linewidth=1.2)
    # Cap the y axis at twice its current limit, because a narrow component has a very high peak.
    axes.set_ylim(0, np.clip(1.05 * density.max(), y_max, 2 * y_max))
    if mixture.n_components == 1:
        return
    for component_index, component_density in enumerate(density * mixture.posteriors(x[:, None]).T):
        curve = np.ma.masked_less(component_density, component_density.max() / 1_000)
        if label := _format_label(mixture, component_index):
            axes.plot(
                x,
                curve,
                color=_get_color(component_index),
                lw=2,
                linestyle=(0, (3, 1.5)),
                label=label,
            )
        else:
            axes.plot(x, curve, color=SERIES_COLORS[0], lw=1)


def _draw_scatter_matrix(
    figure: Figure, rows: np.ndarray, mixture: Mixture, column_names: Sequence[str]
) -> None:
    """Draw a sample of `rows` and the components' ellipses for each pair of the named columns."""
    column_count = len(column_names)
    rng = np.random.default_rng(0)
    sample = rows[rng.choice(len(rows), min(len(rows), MAX_POINTS), replace=False)]
    point_colors = [
        _get_color(component_index) for component_index in mixture.posteriors(sample).argmax(axis=1)
    ]
    points = sample[:, :column_count]
    limits = np.array([_compute_axis_limits(column) for column in points.T])
    outlier_count = int((points != points.clip(*limits.T)).any(axis=1).sum())
    axes_grid = figure.subplots(column_count - 1, column_count - 1, squeeze=False)
    for axes in axes_grid[np.triu_indices(len(axes_grid), 1)]:
        axes.remove()
    marker_size = np.clip(6_000 / len(points), 3, 14)
    for x_column, y_column in combinations(range(column_count), 2):
        axes = axes_grid[y_column - 1, x_column]
        axes.scatter(
            points[:, x_column],
            points[:, y_column],
            marker_size,
            point_colors,
            alpha=0.5,
            linewidths=0,
        )
        for component_index in range(mixture.n_components):
            _draw_ellipses(axes, mixture, component_index, [x_column, y_column])
        axes.set(
            xlabel=column_names[x_column],
            ylabel=column_names[y_column],
            xlim=limits[x_column],
            ylim=limits[y_column],
        )
        axes.label_outer()
    for component_index in range(mixture.n_components):
        axes_grid[0, 0].plot(
            [], [], color=_get_color(component_index), label=_format_label(mixture, component_index)
        )
    figure.legend(
        title="Ellipses at 1 and 2 standard deviations" + _format_outlier_note(outlier_count),
        loc="outside upper center" if len(axes_grid) == 1 else "upper right",
        ncols=3 if len(axes_grid) == 1 else 1,
    )


def _draw_ellipses(
    axes: Axes, mixture: Mixture, component_index: int, column_indices: list[int]
) -> None:
    """Draw a component's mean and its 1- and 2-sigma contours in two `column_indices`."""
    covariance = mixture.component_covariances[component_index]
    if mixture.is_diagonal:
        covariance = np.diag(covariance)
    angles = np.linspace(0, 2 * np.pi, 200)
    cholesky_factor = np.linalg.cholesky(covariance[np.ix_(column_indices, column_indices)])
    contour = cholesky_factor @ [np.cos(angles), np.sin(angles)]
    mean = mixture.means[component_index, column_indices][:, None]
    for radius, line_width in (1, 1.7), (2, 1.0):
        axes.plot(
            *(mean + radius * contour), color=_get_color(component_index), linewidth=line_width
        )
    axes.plot(*mean, "+", color="black", markersize=8, markeredgewidth=1.3)


def _get_color(component_index: int) -> str:
    return SERIES_COLORS[component_index % MAX_LEGEND_ENTRIES]


def _format_label(mixture: Mixture, component_index: int) -> str | None:
    """Return a component's legend label, or None if there are over `MAX_LEGEND_ENTRIES`."""
    if mixture.n_components > MAX_LEGEND_ENTRIES:
        return None
    return f"{component_index + 1}: weight {mixture.weights[component_index]:#.2g}"


def _compute_axis_limits(values: np.ndarray) -> tuple[float, float]:
    """Return limits that contain all `values` except extreme outliers, with a margin."""
    low, high = np.quantile(values, [0.01, 0.99], method="nearest")
    max_distance = 2 * (high - low) or np.inf
    inliers = values[(values >= low - max_distance) & (values <= high + max_distance)]
    margin = 0.1 * np.ptp(inliers) or max(abs(high) / 100, 1)
    return inliers.min() - margin, inliers.max() + margin


def _format_outlier_note(outlier_count: int) -> str:
    return f" ({outlier_count:,} outliers not shown)" if outlier_count else ""
