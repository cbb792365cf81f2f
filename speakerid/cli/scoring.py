"""``speakerid score`` and ``speakerid calibrate``, which run a model on a trial list."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option
lazy import numpy as np

from speakerid.cli.options import (
    AllowCommands,
    Channel,
    Jobs,
    Model,
    Network,
    Scheduler,
    Seed,
    declare_option,
    read_data_argument,
)
from speakerid.errors import SpeakerIdError
from speakerid.files import check_output, is_stream
lazy from speakerid.data.scores import SCORE_FORMATS
lazy from speakerid.data.trials import read_trials
lazy from speakerid.speakers import SpeakerDatabase
lazy from speakerid.system import PRETRAINED_MODEL_PATH, load

TrialList = Annotated[
    Path, Argument(metavar="TRIALS", help="The trial list, with lines of: model test [label].")
]
EnrollData = Annotated[Path, declare_option("DATA", "The enrollment recordings.")]
TestData = Annotated[Path, declare_option("DATA", "The test recordings.")]
TrialFormat = Annotated[
    str | None, declare_option("FORMAT", "The trial list format: kaldi, voxceleb or nist.")
]

log = logging.getLogger(__name__)


def score_trials(
    trials: TrialList,
    enroll: EnrollData,
    test: TestData,
    out: Annotated[Path, declare_option("SCORES", "The score file to write.")],
    model: Model = None,
    network: Network = None,
    relevance: Annotated[
        float | None,
        declare_option("R", "For gmm-ubm: the MAP relevance factor; by default the model's."),
    ] = None,
    adapt: Annotated[
        str | None,
        declare_option("LIST", "For gmm-ubm: the parameters to adapt: means,weights,variances."),
    ] = None,
    top: Annotated[
        int | None, declare_option("C", "For gmm-ubm: the components scored per frame; 0 for all.")
    ] = None,
    format: TrialFormat = None,
    out_format: Annotated[
        str,
        declare_option(
            "FORMAT",
            "The score format: kaldi, wespeaker, speechbrain, voxceleb, nist, compute-eer or bob.",
        ),
    ] = "kaldi",
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    channel: Channel = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Score a trial list."""
    if out_format not in SCORE_FORMATS:
        raise SpeakerIdError(
            f"--out-format is {out_format!r}; expected one of {', '.join(SCORE_FORMATS)}"
        )
    check_output(out, [trials, model, network, PRETRAINED_MODEL_PATH])
    enroll_recordings = read_data_argument(enroll, channel, allow_commands, out)
    test_recordings = read_data_argument(test, channel, allow_commands, out)
    trial_list = read_trials(trials, format)

    map_settings = _parse_map_settings(relevance, adapt, top)
    system = load(model, network=network)
    if map_settings:
        system = system.with_map_settings(**map_settings)

    scores = system.score(
        trial_list, enroll=enroll_recordings, test=test_recordings, jobs=jobs, scheduler=scheduler
    )
    if scored_count := int(np.isfinite(scores.values).sum()):
        scores.write(out, out_format)
        log.info(
            f"Wrote {scores.kind} scores of {scored_count:,} of {len(scores):,} trials to {out}"
        )
    if scores.failed:
        raise Exit(2)


def calibrate_system(
    trials: TrialList,
    enroll: EnrollData,
    test: TestData,
    out: Annotated[
        Path | None, declare_option("MODEL", "The calibrated model file to write.")
    ] = None,
    db: Annotated[
        Path | None, Option("--db", metavar="DB", help="A database to recalibrate in place.")
    ] = None,
    force: Annotated[
        bool,
        Option(
            "--force",
            help="Recalibrate --db even if it loses its LLRs or its measured default threshold.",
        ),
    ] = False,
    model: Model = None,
    network: Network = None,
    format: TrialFormat = None,
    seed: Seed = 0,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    channel: Channel = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Fit LLRs and thresholds to your own labelled trials.

    Use speakers that the model was not trained on, and target trials that cross recording
    sessions. Nontarget trials alone give thresholds, but no LLRs.
    """
    if not (out or db):
        raise SpeakerIdError(
            "--out (a new model file) or --db (a database to recalibrate) is required"
        )
    output_paths = [out] if out else []
    for path in output_paths:
        check_output(path, [trials, model, network, PRETRAINED_MODEL_PATH])
    database = SpeakerDatabase(db, model, network=network) if db else None
    if database and not database.speakers():
        raise SpeakerIdError(f"{db}: the database has no enrolled speakers", "nobody-enrolled")
    enroll_recordings = read_data_argument(enroll, channel, allow_commands, *output_paths)
    test_recordings = read_data_argument(test, channel, allow_commands, *output_paths)

    system = (database.system if database else load(model)).calibrate(
        read_trials(trials, format),
        enroll=enroll_recordings,
        test=test_recordings,
        network=None if database else network,  # A database's streams cannot change.
        seed=seed,
        jobs=jobs,
        scheduler=scheduler,
    )
    status_file = sys.stderr if out and is_stream(out) else sys.stdout
    if out:  # Save first, so that the model is kept even if `recalibrate` raises.
        system.save(out)
        print(system.summary(), f"Saved as {out}", sep="\n", file=status_file)
    if database:
        database.recalibrate(system, force=force)
        if not out:
            print(system.summary())
        print(f"Recalibrated {db}", file=status_file)


def _parse_map_settings(
    relevance: float | None, adapt: str | None, top: int | None
) -> dict[str, Any]:
    """Convert the given MAP options to keyword arguments of `System.with_map_settings`."""
    map_settings: dict[str, Any] = {}
    if relevance is not None:
        map_settings["relevance"] = relevance
    if adapt is not None:
        map_settings["adapt"] = tuple(adapt.replace("+", ",").replace(" ", "").split(","))
    if top is not None:
        map_settings["top"] = top or None  # --top 0 selects all components.
    return map_settings
