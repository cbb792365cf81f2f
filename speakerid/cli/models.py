"""Commands that train, describe and export models."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from speakerid.cli.messages import format_message
from speakerid.cli.options import (
    AllowCommands,
    Channel,
    Data,
    Jobs,
    Json,
    Network,
    Scheduler,
    Seed,
    VadKind,
    declare_option,
    read_data_argument,
)
from speakerid.errors import SpeakerIdError
from speakerid.files import check_output, is_database
lazy from speakerid import training
lazy from speakerid.demo import run_demo
lazy from speakerid.speakers import SpeakerDatabase
lazy from speakerid.system import load

DEFAULT_DEMO_DIRECTORY = Path("speakerid-demo")


def run_synthetic_demo(
    out: Annotated[
        Path, declare_option("DIR", "A new directory for the results.")
    ] = DEFAULT_DEMO_DIRECTORY,
) -> None:
    """Train, enroll, score and evaluate on synthetic speech, and write a report."""
    print(run_demo(out).summary())
    print("\nThe speakers are synthetic, so these figures do not apply to real speech.")
    print(f"Report: {out / 'report.html'}")


def train_system(
    data: Data,
    out: Annotated[Path, declare_option("MODEL", "The model file to write.")],
    method: Annotated[
        str,
        declare_option(
            "M", "The method: isv (the most accurate), gmm-ubm (Reynolds' system) or ivector."
        ),
    ] = "isv",
    components: Annotated[
        int | None,
        declare_option("N", "Components in each UBM. The default depends on the method and data."),
    ] = None,
    rank: Annotated[
        int | None,
        declare_option("R", "The dimension of the session subspace or of the i-vectors."),
    ] = None,
    norm: Annotated[
        str | None, declare_option("KIND", "Score normalization: z, t, s, adaptive-s or none.")
    ] = None,
    augment: Annotated[
        bool | None,
        Option(help="Augment the data with simulated channels; on by default, except for gmm-ubm."),
    ] = None,
    noise: Annotated[
        Path | None, declare_option("DATA", "Noise recordings for augmentation.")
    ] = None,
    impulse_responses: Annotated[
        Path | None, declare_option("DATA", "Room impulse responses for augmentation.")
    ] = None,
    rate: Annotated[
        int | None,
        declare_option("HZ", "The model's sample rate: 16000, or 8000 if most audio has it."),
    ] = None,
    frontend: Annotated[
        list[str] | None,
        declare_option(
            "KEY=VALUE,...",
            "Frontend settings, such as scale=linear,deltas=1. Repeat to fuse subsystems.",
        ),
    ] = None,
    vad: VadKind = "learned",
    start: Annotated[
        str, declare_option("HOW", "The UBM's initialization: split or kmeans.")
    ] = "split",
    relevance: Annotated[float, declare_option("R", "For gmm-ubm: MAP's relevance factor.")] = 10,
    top: Annotated[
        int, declare_option("C", "For gmm-ubm: components scored per frame; 0 for all.")
    ] = 5,
    adapt: Annotated[
        str,
        declare_option("LIST", "For gmm-ubm: the parameters to adapt: means,weights,variances."),
    ] = "means",
    network: Network = None,
    calibrate: Annotated[
        bool, Option(help="With at least 20 speakers, calibrate on held-out speakers.")
    ] = True,
    store: Annotated[
        Path | None,
        declare_option("DIR", "A directory that caches features and UBMs between runs."),
    ] = None,
    seed: Seed = 0,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    channel: Channel = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Train a system on recordings of many speakers."""
    noise_recordings, response_recordings = (
        path and read_data_argument(path, None, allow_commands, out)
        for path in (noise, impulse_responses)
    )
    system = training.train(
        read_data_argument(data, channel, allow_commands, out),
        out=out,
        method=method,
        vad=vad,
        n_components=components,
        rank=rank,
        norm=norm,
        augment=augment,
        noise=noise_recordings,
        impulse_responses=response_recordings,
        rate=rate,
        frontends=[parse_frontend_settings(text) for text in frontend or ()],
        start=start,
        relevance=relevance,
        top=top or None,
        adapt=adapt,
        network=network,
        calibrate=calibrate,
        store=store,
        seed=seed,
        jobs=jobs,
        scheduler=scheduler,
    )
    print(format_message(system.summary()), f"Saved as {out}", sep="\n")


def parse_frontend_settings(text: str) -> dict[str, Any]:
    """Parse settings such as ``scale=linear,deltas=1``. Values are JSON or plain strings."""
    settings = {}
    for pair in filter(None, text.split(",")):
        key, separator, value = (part.strip() for part in pair.partition("="))
        if not separator:
            raise SpeakerIdError(f"--frontend contains {pair!r}; expected KEY=VALUE")
        try:
            settings[key] = json.loads(value.lower())
        except ValueError:
            settings[key] = value
    return settings


def describe_model(
    file: Annotated[
        Path | None,
        Argument(metavar="FILE", help="A model or database; by default the pretrained model."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Describe a model or a speaker database."""
    database = SpeakerDatabase(file) if file and is_database(file) else None
    system = database.system if database else load(file)
    database_fields = {"speakers": len(database.speakers())} if database else {}
    if as_json:
        print(json.dumps(database_fields | system.describe()))
        return
    if database:
        print(f"A database of {database_fields['speakers']:,} speakers, with this model:")
    print(format_message(system.summary()))


def export_ubm(
    model: Annotated[Path, Argument(metavar="MODEL", help="The model whose first UBM to write.")],
    out: Annotated[Path, declare_option("FILE", "The DiagGmm file to write.")],
    text: Annotated[bool, Option("--text", help="Write Kaldi's text format.")] = False,
) -> None:
    """Write a model's UBM for Kaldi.

    No import command is needed, because --model accepts Kaldi's DiagGmm files.
    """
    check_output(out, [model])
    load(model).export_kaldi(out, binary=not text)
