"""``speakerid evaluate``: metrics, paired tests, tables, plots and a report."""

import json
import logging
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from speakerid.cli.options import declare_option
from speakerid.errors import SpeakerIdError
from speakerid.files import check_output, is_stream
lazy from speakerid import evaluation
lazy from speakerid.data.scores import SCORE_FORMATS, read_scores
lazy from speakerid.data.trials import Trials, read_trials
lazy from speakerid.evaluation.export import get_table_format
lazy from speakerid.evaluation.plots import get_image_format

_INPUT_FORMAT_NAMES = "kaldi, wespeaker, speechbrain, voxceleb, nist, compute-eer, bob or bob-bio"

log = logging.getLogger(__name__)


def evaluate_scores(
    scores: Annotated[
        list[Path],
        Argument(metavar="SCORES", help="Score files. Later ones are compared with the first."),
    ],
    trials: Annotated[
        Path | None,
        declare_option("FILE", "The labelled trial list, unless the scores have labels."),
    ] = None,
    label: Annotated[
        list[str] | None,
        declare_option(
            "NAME", "A system's name, once for each score file; by default its settings."
        ),
    ] = None,
    report: Annotated[
        Path | None, declare_option("FILE.html", "Write a self-contained report.")
    ] = None,
    table: Annotated[
        list[Path] | None,
        declare_option("FILE", "Write the table of all systems as .csv, .md or .tex. Repeatable."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object per system.")] = False,
    llr: Annotated[
        bool, Option("--llr", help="The scores are natural-log LLRs: add actual DCF and Cllr.")
    ] = False,
    missing: Annotated[
        str, declare_option("error|reject", "How to treat a trial without a score.")
    ] = "error",
    p_target: Annotated[float, declare_option("P", "The target prior of the DCF.")] = 0.01,
    c_miss: Annotated[float, declare_option("COST", "The cost of a miss in the DCF.")] = 1.0,
    c_fa: Annotated[float, declare_option("COST", "The cost of a false accept in the DCF.")] = 1.0,
    far: Annotated[
        list[float],
        declare_option("RATE", "Report the miss rate at this false-accept rate. Repeatable."),
    ] = [0.01, 0.001],  # noqa: B006 - Typer copies it.
    primary_prior: Annotated[
        list[float], declare_option("P", "A target prior of NIST's primary cost. Repeatable.")
    ] = [0.01, 0.005],  # noqa: B006
    top: Annotated[
        int,
        declare_option("N", "Report top-N accuracy, if every test is scored against every model."),
    ] = 5,
    enroll: Annotated[
        Path | None,
        declare_option("DATA", "The enrollment recordings, for speaker labels and --by columns."),
    ] = None,
    test: Annotated[
        Path | None,
        declare_option("DATA", "The test recordings, for speaker labels and --by columns."),
    ] = None,
    by: Annotated[
        list[str] | None,
        declare_option(
            "COLUMN",
            "Report metrics per value of this column; by default, low-cardinality columns.",
        ),
    ] = None,
    intervals: Annotated[
        bool, Option(help="Compute 95% confidence intervals and paired tests.")
    ] = True,
    seed: Annotated[int, declare_option("S", "The bootstrap seed.")] = 0,
    plot: Annotated[
        Path | None, declare_option("FILE", "Save the DET plot as PNG, SVG or PDF.")
    ] = None,
    plot_scores: Annotated[
        Path | None, declare_option("FILE", "Save a plot of the score distributions.")
    ] = None,
    plot_tippett: Annotated[
        Path | None, declare_option("FILE", "Save the Tippett plot of LLRs.")
    ] = None,
    plot_calibration: Annotated[
        Path | None, declare_option("FILE", "Save the calibration plot.")
    ] = None,
    export: Annotated[
        Path | None, declare_option("FILE", "Write the scores with their labels.")
    ] = None,
    export_format: Annotated[
        str, declare_option("FORMAT", "The format of --export, as for --format.")
    ] = "compute-eer",
    format: Annotated[
        str | None, declare_option("FORMAT", f"The score format: {_INPUT_FORMAT_NAMES}.")
    ] = None,
    trials_format: Annotated[
        str | None, declare_option("FORMAT", "The trial list format: kaldi, voxceleb or nist.")
    ] = None,
) -> None:
    """Compute error rates, compare systems and write a report."""
    # Plots that require LLRs come first, so that non-LLR scores raise before a file is written.
    requested_plots = {
        "calibration": plot_calibration,
        "tippett": plot_tippett,
        "scores": plot_scores,
        "det": plot,
    }
    plot_paths = {kind: path for kind, path in requested_plots.items() if path}
    table_paths = table or []
    output_paths = [path for path in (report, export, *table_paths, *plot_paths.values()) if path]
    _check_output_paths(output_paths, [*scores, trials, enroll, test])
    _check_output_formats(plot_paths.values(), table_paths, report, export_format)
    if export and len(scores) > 1:
        raise SpeakerIdError(f"--export requires exactly one score file; got {len(scores)}")
    if label:
        _check_labels(label, len(scores))

    trial_list = read_trials_option(trials, trials_format) if trials else None
    has_distinct_file_names = len({path.name for path in scores}) == len(scores)
    systems = []
    for index, path in enumerate(scores):
        system = evaluation.evaluate(
            read_scores(path, format),
            trial_list,
            llr=llr,
            missing=missing,
            p_target=p_target,
            c_miss=c_miss,
            c_fa=c_fa,
            far=far,
            primary_priors=primary_prior,
            top=top,
            enroll=enroll,
            test=test,
            by=by,
            intervals=intervals,
            seed=seed,
            name=label[index] if label else None,
        )
        if not (label or has_distinct_file_names):
            system = replace(system, name=str(path))
        systems.append(system)
    baseline, *other_systems = systems
    text = format_json_lines(systems) if as_json else baseline.summary(*other_systems)

    for kind, path in plot_paths.items():
        baseline.save_plot(path, *other_systems, kind=kind)
    for path in table_paths:
        baseline.write_table(path, *other_systems)
    if export:
        baseline.export(export, export_format)
    if report:
        baseline.write_report(report, *other_systems)
    # An export to standard output must contain only scores.
    print(text, file=sys.stderr if export and is_stream(export) else sys.stdout)
    for path in output_paths:
        log.info("Wrote %s", path)


def read_trials_option(path: Path, trials_format: str | None) -> Trials:
    """Read the file of ``--trials``, whose format is given by ``--trials-format``."""
    try:
        return read_trials(path, trials_format)
    except SpeakerIdError as error:
        if error.remedy and error.remedy.parameter == "format":
            error.remedy = replace(error.remedy, parameter="trials_format")
        raise


def format_json_lines(systems: Sequence[evaluation.Evaluation]) -> str:
    """Format one JSON object per system. Later systems include paired tests against the first."""
    baseline, *other_systems = systems
    json_objects = [baseline.to_dict(), *(system.to_dict(baseline) for system in other_systems)]
    return "\n".join(map(json.dumps, json_objects))


def _check_output_paths(output_paths: list[Path], input_paths: list[Path | None]) -> None:
    """Raise `SpeakerIdError` if an output path is repeated or would overwrite an input."""
    resolved_paths = [path.resolve() for path in output_paths]
    for path, resolved_path in zip(output_paths, resolved_paths, strict=True):
        if resolved_paths.count(resolved_path) > 1:
            raise SpeakerIdError(
                f"{path}: the path is used for two outputs; expected distinct paths"
            )
        check_output(path, input_paths)


def _check_output_formats(
    plot_paths: Iterable[Path], table_paths: list[Path], report: Path | None, export_format: str
) -> None:
    """Raise `SpeakerIdError` for an unsupported file extension or `export_format`."""
    for path in plot_paths:
        get_image_format(path)
    for path in table_paths:
        get_table_format(path)
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise SpeakerIdError(f"{report}: unknown report format; expected .html")
    if export_format not in SCORE_FORMATS:
        raise SpeakerIdError(
            f"--export-format is {export_format!r}; expected one of {', '.join(SCORE_FORMATS)}"
        )


def _check_labels(labels: list[str], system_count: int) -> None:
    """Raise `SpeakerIdError` unless each system has one distinct, non-empty label."""
    if len(labels) != system_count:
        raise SpeakerIdError(
            f"got {len(labels)} --label options; expected {system_count}, one for each score file"
        )
    if len({label.strip() for label in labels} - {""}) < len(labels):
        raise SpeakerIdError(f"--label values are {labels}; expected distinct, non-empty names")
