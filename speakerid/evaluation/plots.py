"""Plots of evaluation results. They need no display and change no global Matplotlib setting."""

import io
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import matplotlib
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from scipy.special import expit, ndtri

from speakerid.errors import Remedy, SpeakerIdError
from speakerid.evaluation.labels import format_settings
from speakerid.evaluation.metrics import Costs
from speakerid.evaluation.results import Results
from speakerid.files import PathLike, atomic_write

type Systems = Sequence[Results]
type ImageFile = PathLike | io.BytesIO

# The Okabe-Ito palette, which is safe for color-blind readers.
SERIES_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
FIGURE_SIZE = 4.8, 4.4  # Inches, without the legend.
_LINE_STYLES = "-", "--", ":", "-."
_GRAY = "#6b7280"
_CLASS_NAMES = "Target", "Nontarget"
_DET_TICK_PERCENTS = 0.001, 0.01, 0.1, 0.5, 2, 5, 10, 20, 40, 60, 80, 95
_MAX_LABEL_COLUMNS, _MAX_LABEL_LINES = 50, 4
_STYLE: dict[Any, Any] = {
    "axes.edgecolor": _GRAY,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10,
    "grid.color": "#e8eaee",
    "legend.edgecolor": "none",
    "legend.fontsize": 9,
    "lines.linewidth": 1.7,
    "pdf.fonttype": 42,  # TrueType: publishers reject Type 3 fonts.
    "svg.hashsalt": "speakerid",  # Makes SVG output reproducible.
    "text.parse_math": False,  # Do not parse dollar signs in labels as mathtext.
}


def get_image_format(path: PathLike) -> str:
    """Return "png", "svg" or "pdf" from the extension of `path`, or raise `SpeakerIdError`."""
    image_format = Path(path).suffix.lower().removeprefix(".")
    if image_format not in ("png", "svg", "pdf"):
        raise SpeakerIdError(f"{path}: unknown image format; expected .png, .svg or .pdf")
    return image_format


@contextmanager
def create_figure(
    file: ImageFile, width: float, height: float, grid: bool = True
) -> Iterator[Figure]:
    """Yield an empty figure of `width` by `height` inches, and save it to `file` on exit.

    The format is SVG if `file` is a buffer, and otherwise follows its extension.
    """
    image_format = "svg" if isinstance(file, io.BytesIO) else get_image_format(file)
    metadata = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(image_format)
    with matplotlib.rc_context(_STYLE | {"axes.grid": grid}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), layout="constrained")
        yield figure
        with nullcontext(file) if isinstance(file, io.BytesIO) else atomic_write(file) as output:
            figure.savefig(output, format=image_format, dpi=200, metadata=metadata)


def save_plot(file: ImageFile, kind: str, systems: Systems) -> None:
    """Save a "det", "scores", "tippett" or "calibration" plot. The last two need LLRs."""
    draw_functions = {
        "det": draw_det_curves,
        "scores": _draw_score_distributions,
        "tippett": _draw_tippett_curves,
        "calibration": _draw_calibration_curves,
    }
    if kind not in draw_functions:
        raise SpeakerIdError(f"kind is {kind!r}; expected one of {', '.join(draw_functions)}")
    if kind in ("tippett", "calibration") and not any(system.is_llr for system in systems):
        remedy = Remedy("llr", "if these scores are natural-log LLRs", True)
        raise SpeakerIdError(
            f"a {kind} plot needs LLRs, but no system has LLR scores", remedy=remedy
        )
    with create_figure(file, *FIGURE_SIZE) as figure:
        draw_functions[kind](figure, systems)


def save_setting_plot(file: ImageFile, setting: str, systems: Systems) -> None:
    """Save a plot of the EER against `setting`, one of the systems' `varied_settings`."""
    with create_figure(file, FIGURE_SIZE[0], 3.2) as figure:
        draw_eer_by_setting(figure, setting, systems)


def draw_det_curves(figure: Figure, systems: Systems) -> None:
    """Draw miss rate against false-accept rate on probit axes, with EER and minDCF markers."""
    axes = figure.subplots()
    min_dcf_points = np.array([_get_min_dcf_rates(system) for system in systems])
    eer_points = np.array([(system.eer, system.eer) for system in systems])
    # Probit axes cannot show a rate of 0 or 1. The limits include all other markers.
    is_eer_visible, is_min_dcf_visible = (
        ((points > 0) & (points < 1)).all(axis=1) for points in (eer_points, min_dcf_points)
    )
    for index, system in enumerate(systems):
        color, line_style = _get_series_style(index)
        label = _format_label(f"{system.name}: EER {system.eer:.2%}")
        if is_eer_visible[index]:
            x = _compute_probit(system.roc.false_accept_rates)
            y = _compute_probit(system.roc.miss_rates)
            axes.plot(x, y, color=color, linestyle=line_style, label=label)
        else:
            axes.plot([], [], linestyle="none", label=f"{label} (no curve)")
    for points, is_visible, marker, label in (
        (eer_points, is_eer_visible, "o", "Equal error rate"),
        (min_dcf_points, is_min_dcf_visible, "s", "Minimum DCF"),
    ):
        for index in np.flatnonzero(is_visible).tolist():
            color, _ = _get_series_style(index)
            axes.plot(*_compute_probit(points[index]), marker, color=color, mec="white", ms=7)
        if is_visible.any():
            axes.plot([], [], marker, color=_GRAY, label=label)
    axes.axline((0, 0), slope=1, color=_GRAY, linewidth=0.7, linestyle=":")

    markers = np.concatenate([eer_points[is_eer_visible], min_dcf_points[is_min_dcf_visible]])
    _configure_det_axes(axes, markers, systems[0])
    _add_legend(figure, axes)


def _configure_det_axes(axes: Axes, markers: np.ndarray, system: Results) -> None:
    """Set probit ticks, and limits that include the (n_markers, 2) false-accept and miss rates."""
    upper_limit = max(_compute_probit(markers).max(initial=-np.inf) + 0.3, 0)
    for axis, set_limits, trial_count, marker_rates in (
        (axes.xaxis, axes.set_xlim, system.nontargets, markers[:, 0]),
        (axes.yaxis, axes.set_ylim, system.targets, markers[:, 1]),
    ):
        ticks = _compute_probit(np.array(_DET_TICK_PERCENTS) / 100)
        axis.set_ticks(ticks, [f"{percent:g}" for percent in _DET_TICK_PERCENTS])
        lowest_reliable_rate = np.clip(3 / trial_count, 1e-5, 0.01)  # About three errors.
        lower_limit = _compute_probit(np.min(marker_rates / 2, initial=lowest_reliable_rate))
        set_limits(float(lower_limit), upper_limit)
    axes.set(xlabel="False-accept rate (%)", ylabel="Miss rate (%)")


def draw_eer_by_setting(figure: Figure, setting: str, systems: Systems) -> None:
    """Draw EER and its interval against `setting`, with a line for each set of other settings."""
    series = _group_into_series(setting, systems)
    values = list(dict.fromkeys(value for points in series.values() for value in points))
    with suppress(ValueError):  # Non-numeric values keep the order of `systems`.
        values = sorted(values, key=float)

    axes = figure.subplots()
    for index, (label, points) in enumerate(series.items()):
        color, line_style = _get_series_style(index)
        offset = 0.2 * (index - (len(series) - 1) / 2) / len(series)  # Separates the error bars.
        positions = [position + offset for position, value in enumerate(values) if value in points]
        ordered_systems = [points[value] for value in values if value in points]
        eer_percents = [100 * system.eer for system in ordered_systems]
        style: dict[str, Any] = {"color": color, "linestyle": line_style, "marker": "o", "ms": 5}
        axes.plot(positions, eer_percents, label=_format_label(label) or None, **style)
        for position, system in zip(positions, ordered_systems, strict=True):
            if system.eer_interval:
                low, high = np.multiply(100, system.eer_interval)
                axes.vlines(position, low, high, color, lw=1, alpha=0.5)
    should_rotate_ticks = max(map(len, values)) * len(values) > 48
    alignment: dict[str, Any] = {"rotation": 25, "ha": "right"} if should_rotate_ticks else {}
    axes.set_xticks(range(len(values)), values, **alignment)
    axes.set(xlabel=setting, ylabel="EER (%)", xlim=(-0.4, len(values) - 0.6))
    _add_legend(figure, axes)


def _group_into_series(setting: str, systems: Systems) -> dict[str, dict[str, Results]]:
    """Group `systems` by their other varied settings, and key each group by `setting`'s value."""
    series: dict[str, dict[str, Results]] = defaultdict(dict)
    for system in systems:
        other_settings = dict(system.varied_settings)
        if (value := other_settings.pop(setting, None)) is not None:
            series[format_settings(other_settings)][value] = system
    # Drop single-point series, unless every series has a single point.
    return {label: points for label, points in series.items() if len(points) > 1} or series


def _draw_score_distributions(figure: Figure, systems: Systems) -> None:
    """Draw a panel with the target and nontarget histograms of each system."""
    column_count = 1 if len(systems) <= 3 else 3
    row_count = math.ceil(len(systems) / column_count)
    width = max(FIGURE_SIZE[0], 3.2 * column_count)
    figure.set_size_inches(width, max(FIGURE_SIZE[1], 1.9 * row_count))
    for index, system in enumerate(systems):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        class_scores = [scores[np.isfinite(scores)] for scores in system.scores_by_class]
        bin_count = int(np.clip(2 * np.sqrt(min(map(len, class_scores))), 15, 70))
        edges = np.linspace(*_get_score_range(class_scores), bin_count + 1)
        colors = SERIES_COLORS[2], _GRAY
        for scores, label, color in zip(class_scores, _CLASS_NAMES, colors, strict=True):
            density = np.histogram(scores, edges)[0] / max(len(scores), 1) / np.diff(edges)
            axes.stairs(density, edges, fill=True, color=color, alpha=0.5, label=label)
        axes.axvline(system.eer_threshold, color="black", lw=0.9, ls="--", label="EER threshold")
        axes.set(xlim=edges[[0, -1]], yticks=[], ylabel="Density")
        axes.set_xlabel("Log-likelihood ratio" if system.is_llr else "Score")
        if len(systems) > 1:
            axes.set_title(_format_label(system.name, 36), loc="left", fontsize=9)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)


def _draw_tippett_curves(figure: Figure, systems: Systems) -> None:
    """Draw the percentage of target and of nontarget trials at or above each LLR."""
    axes = figure.subplots()
    ranges = [_get_score_range(system.scores_by_class) for system in systems if system.is_llr]
    llrs = np.linspace(np.min(ranges), np.max(ranges), 400)
    for index, system in enumerate(systems):
        if system.is_llr:
            fractions_below = [_compute_cdf(scores, llrs) for scores in system.scores_by_class]
            _draw_curve_pair(axes, llrs, 100 - 100 * np.array(fractions_below), systems, index)
    axes.axvline(0, color=_GRAY, linewidth=0.7)
    axes.set(xlabel="Log-likelihood ratio", ylabel="Trials at or above (%)", ylim=(-1, 101))
    _add_line_style_entries(axes, systems, _CLASS_NAMES)
    _add_legend(figure, axes)


def _draw_calibration_curves(figure: Figure, systems: Systems) -> None:
    """Draw the actual and minimum DCF against the target prior."""
    axes = figure.subplots()
    priors = expit(np.linspace(-7, 3, 150))
    all_costs = [Costs(prior) for prior in priors]
    thresholds = [costs.threshold for costs in all_costs]
    for index, system in enumerate(systems):
        if system.is_llr:
            targets, nontargets = system.scores_by_class
            rates = _compute_cdf(targets, thresholds), 1 - _compute_cdf(nontargets, thresholds)
            actual_dcfs = list(map(Costs.compute_dcf, all_costs, *rates, strict=True))
            min_dcfs = list(map(system.roc.convex_hull.compute_min_dcf, all_costs))
            _draw_curve_pair(axes, priors, np.array([actual_dcfs, min_dcfs]), systems, index)
    axes.axhline(1, color=_GRAY, linewidth=0.7)
    axes.set(xscale="logit", xlabel="Target prior", ylabel="Normalized DCF", ylim=(0, 1.2))
    ticks = [0.001, 0.01, 0.1, 0.5, 0.9]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    _add_line_style_entries(axes, systems, ("Actual", "Minimum"))
    _add_legend(figure, axes)


def _draw_curve_pair(
    axes: Axes, x: np.ndarray, curves: np.ndarray, systems: Systems, index: int
) -> None:
    """Draw the two rows of `curves` as a solid and a dashed line of ``systems[index]``."""
    color, _ = _get_series_style(index)
    label = _format_label(systems[index].name) if len(systems) > 1 else None
    axes.plot(x, curves[0], "-", color=color, label=label)
    axes.plot(x, curves[1], "--", color=color)


def _add_line_style_entries(axes: Axes, systems: Systems, labels: tuple[str, str]) -> None:
    """Add legend entries for the solid and the dashed lines."""
    color = _GRAY if len(systems) > 1 else SERIES_COLORS[0]
    for label, line_style in zip(labels, ("-", "--"), strict=True):
        axes.plot([], [], line_style, color=color, label=label)


def _add_legend(figure: Figure, axes: Axes) -> None:
    """Add a legend below `axes`, and enlarge `figure` by the size of the legend."""
    handles, labels = axes.get_legend_handles_labels()
    if not labels:
        return
    column_count = 2 if max(map(len, labels)) <= 24 else 1
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=column_count)
    legend_width, legend_height = np.divide(legend.get_window_extent().size, figure.dpi)
    width, height = figure.get_size_inches()
    figure.set_size_inches(max(width, legend_width + 0.2), height + legend_height)


def _get_series_style(index: int) -> tuple[str, str]:
    """Return the color and line style of a series. The style changes when the colors repeat."""
    cycle_index, color_index = divmod(index, len(SERIES_COLORS))
    return SERIES_COLORS[color_index], _LINE_STYLES[cycle_index % len(_LINE_STYLES)]


def _get_min_dcf_rates(system: Results) -> tuple[float, float]:
    """Return the false-accept rate and miss rate at the minimum DCF."""
    point = system.roc.find_min_dcf_point(system.costs)
    return system.roc.false_accept_rates[point], system.roc.miss_rates[point]


def _compute_probit(rates: ArrayLike) -> np.ndarray:
    """Return the standard normal quantiles of `rates`, which are clipped to keep them finite."""
    return ndtri(np.clip(rates, 1e-9, 1 - 1e-9))


def _compute_cdf(scores: np.ndarray, thresholds: ArrayLike) -> np.ndarray:
    """Return the fraction of `scores` below each threshold."""
    return np.searchsorted(np.sort(scores), np.asarray(thresholds)) / len(scores)


def _get_score_range(class_scores: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return axis limits that contain the central 99.8% of each class's finite scores."""
    finite_scores = [scores[np.isfinite(scores)] for scores in class_scores]
    quantiles = [
        np.quantile(scores, [0.001, 0.999], method="nearest")
        for scores in finite_scores
        if len(scores)
    ]
    low, high = np.min(quantiles), np.max(quantiles)
    margin = 0.08 * (high - low) or max(abs(high), 1)
    return low - margin, high + margin


def _format_label(text: str, width: int = _MAX_LABEL_COLUMNS) -> str:
    """Wrap `text` to `width`. Pad a leading underscore, because Matplotlib omits such labels."""
    text = text.encode(errors="replace").decode()  # A file name may contain lone surrogates.
    label = textwrap.fill(text, width, max_lines=_MAX_LABEL_LINES, placeholder="…")
    return " " + label if label.startswith("_") else label
