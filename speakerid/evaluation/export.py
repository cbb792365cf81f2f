"""Exporting the table of all systems as CSV, Markdown or LaTeX."""

from collections.abc import Sequence
from pathlib import Path

from speakerid.data.tables import write_table
from speakerid.errors import SpeakerIdError
from speakerid.evaluation import summary
from speakerid.evaluation.labels import list_varied_settings
from speakerid.evaluation.results import Results
from speakerid.files import PathLike, atomic_write


def get_table_format(path: PathLike) -> str:
    """Return "csv", "md" or "tex" from the extension of `path`, or raise `SpeakerIdError`."""
    table_format = Path(path).suffix.lower().removeprefix(".")
    if table_format not in ("csv", "md", "tex"):
        raise SpeakerIdError(f"{path}: unknown table format; expected .csv, .md or .tex")
    return table_format


def write_results_table(path: PathLike, systems: Sequence[Results]) -> None:
    """Write one row for each system, in the format given by the extension of `path`.

    CSV has unrounded fractions, with separate columns for the bounds of each interval. Markdown
    and LaTeX have the rounded values of the report.
    """
    table_format = get_table_format(path)
    if table_format == "csv":
        _write_csv(path, systems)
        return
    table = summary.build_results_table(systems)
    if table_format == "md":
        text = table.to_markdown()
    else:
        comments = [r"Requires \usepackage{booktabs}.", summary.describe_trials(systems[0])]
        comments += summary.list_method_notes(systems)
        text = "".join(f"% {comment}\n" for comment in comments) + table.to_latex()
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def _write_csv(path: PathLike, systems: Sequence[Results]) -> None:
    """Write a CSV row per system with its settings, metrics, intervals and trial counts."""
    setting_names = list_varied_settings(systems)
    metric_names = summary.list_available_metrics(systems)
    header = ["system", *setting_names]
    for metric in metric_names:
        header += [metric, f"{metric}_low", f"{metric}_high"]
    rows = []
    for system in systems:
        row: list[object] = [system.name, *map(system.varied_settings.get, setting_names)]
        for metric in metric_names:
            row += [getattr(system, metric), *(system.interval(metric) or (None, None))]
        rows.append([*row, system.targets, system.nontargets])
    write_table(path, rows, [*header, "targets", "nontargets"])
