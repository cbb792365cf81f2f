"""``speakerid experiment``: train, score and evaluate a grid of systems."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from speakerid.cli.evaluate import format_json_lines, read_trials_option
from speakerid.cli.options import (
    AllowCommands,
    Channel,
    Jobs,
    Json,
    Scheduler,
    Seed,
    declare_option,
)
from speakerid.errors import SpeakerIdError
lazy from speakerid.data.recordings import Recording, read_recordings
lazy from speakerid.experiments import run_experiment

log = logging.getLogger(__name__)


def compare_systems(
    corpus: Annotated[Path, Argument(metavar="CORPUS", help="The training recordings.")],
    out: Annotated[
        Path, declare_option("DIRECTORY", "The output directory. Use it again to resume.")
    ],
    speakers: Annotated[
        Path | None,
        Argument(metavar="[SPEAKERS]", help="Labelled recordings of other speakers, for trials."),
    ] = None,
    vary: Annotated[
        list[str] | None,
        declare_option("KEY=V1,V2", "A setting and the values to compare. Repeatable."),
    ] = None,
    fixed: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting for all systems. Repeatable."),
    ] = None,
    trials: Annotated[
        Path | None, declare_option("FILE", "A labelled trial list to use instead of SPEAKERS.")
    ] = None,
    enroll: Annotated[
        Path | None, declare_option("DATA", "The enrollment recordings of --trials.")
    ] = None,
    test: Annotated[Path | None, declare_option("DATA", "The test recordings of --trials.")] = None,
    trials_format: Annotated[
        str | None, declare_option("FORMAT", "The trial list format: kaldi, voxceleb or nist.")
    ] = None,
    as_json: Json = False,
    seed: Seed = 0,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    channel: Channel = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Compare systems over a grid of settings, and write one report.

    KEY is method (gmm-ubm by default), components, relevance, adapt (such as means+weights), top,
    norm, rank, start, vad, augment, rate, seed, or a frontend setting such as n_cepstra.
    """
    grid = _parse_grid(vary or [], fixed or [])

    def read_data(data: Path | None) -> list[Recording] | None:
        if data is None:
            return None
        return read_recordings(data, channel=channel, allow_commands=allow_commands)

    result = run_experiment(
        read_recordings(corpus, channel=channel, allow_commands=allow_commands),
        read_data(speakers),
        out=out,
        vary=grid,
        trials=read_trials_option(trials, trials_format) if trials else None,
        enroll=read_data(enroll),
        test=read_data(test),
        seed=seed,
        jobs=jobs,
        scheduler=scheduler,
    )
    print(format_json_lines(result.evaluations) if as_json else result.summary())
    log.info(
        "Wrote %s. Its directory also contains the tables, plots, models and scores.",
        result.report_path,
    )


def _parse_grid(varied: list[str], fixed: list[str]) -> dict[str, list[str]]:
    """Merge the arguments of --vary and --set into the list of values of each setting."""
    varied_grid = _parse_assignments("--vary", varied)
    fixed_grid = _parse_assignments("--set", fixed)
    for key, values in fixed_grid.items():
        if key in varied_grid:
            raise SpeakerIdError(
                f"setting {key!r} appears in both --set and --vary; expected it in only one option"
            )
        if len(values) > 1:
            raise SpeakerIdError(
                f"--set {key} has {len(values)} values ({', '.join(values)}); "
                "expected exactly one. Use --vary to compare several values"
            )
    return varied_grid | fixed_grid


def _parse_assignments(option_name: str, assignments: list[str]) -> dict[str, list[str]]:
    """Parse ``KEY=V1,V2`` arguments. The values of a repeated key are concatenated."""
    values_by_key: dict[str, list[str]] = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator or "=" in text:
            raise SpeakerIdError(
                f"{option_name} is {assignment!r}; expected one KEY=VALUES, such as relevance=8"
            )
        values = [value for value in text.split(",") if value.strip()]
        values_by_key.setdefault(key.strip(), []).extend(values)
    return values_by_key
