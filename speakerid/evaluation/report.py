"""The HTML report: one file, with no scripts and no external resources."""

import io
from base64 import b64encode
from collections.abc import Callable, Sequence

import jinja2

from speakerid.evaluation import plots, summary
from speakerid.evaluation.labels import list_varied_settings
from speakerid.evaluation.results import Results
from speakerid.files import PathLike, atomic_write


def write_report(path: PathLike, systems: Sequence[Results], title: str | None = None) -> None:
    """Write the report of one or more systems. The first is the baseline of the paired tests."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("speakerid.evaluation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    plot_kinds = ["det", "scores"]
    if any(system.is_llr for system in systems):
        plot_kinds += ["tippett", "calibration"]
    setting_names = list_varied_settings(systems)
    if len(setting_names) >= len(systems):  # Too few systems to separate the settings' effects.
        setting_names = []
    html = environment.get_template("report.html").render(
        title=title or "Speaker verification results",
        systems=systems,
        summary=summary,
        plot_urls={kind: _render_data_url(plots.save_plot, kind, systems) for kind in plot_kinds},
        setting_plot_urls={
            name: _render_data_url(plots.save_setting_plot, name, systems) for name in setting_names
        },
    )
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="replace")


def _render_data_url(
    save_plot: Callable[[io.BytesIO, str, Sequence[Results]], None],
    plot_name: str,
    systems: Sequence[Results],
) -> str:
    """Return the plot that `save_plot` writes as an SVG data URL."""
    svg = io.BytesIO()
    save_plot(svg, plot_name, systems)
    return "data:image/svg+xml;base64," + b64encode(svg.getvalue()).decode()
