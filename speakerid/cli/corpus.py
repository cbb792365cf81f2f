"""The ``check`` and ``features`` commands, which process a whole corpus."""

import json
from pathlib import Path
from typing import Annotated

import typer

from speakerid.cli.messages import format_message
from speakerid.cli.models import parse_frontend_settings
from speakerid.cli.options import (
    AllowCommands,
    Channel,
    Data,
    Jobs,
    Json,
    VadKind,
    declare_option,
    read_data_argument,
)
from speakerid.errors import SpeakerIdError
from speakerid.files import check_output, is_stream
lazy from speakerid import checking
lazy from speakerid.data.kaldi import get_feature_paths
lazy from speakerid.features.export import export_features
lazy from speakerid.features.frontend import Frontend
lazy from speakerid.features.utterance import Preprocessor
lazy from speakerid.features.vad import resolve_vad
lazy from speakerid.system import load


def check_corpus(
    data: Data,
    as_json: Json = False,
    vad: VadKind = "learned",
    jobs: Jobs = None,
    channel: Channel = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Summarize a corpus, and list its unusable and duplicate recordings."""
    result = checking.check(read_data_argument(data, channel, allow_commands), vad=vad, jobs=jobs)
    for messages in result.problems.values():
        messages[:] = [format_message(message) for message in messages]
    print(json.dumps(vars(result)) if as_json else result)
    if result.problems["unreadable"] or result.problems["silent"]:
        raise typer.Exit(2)


def extract_features(
    data: Data,
    out: Annotated[
        Path, declare_option("PATH", "An .ark or .scp file for Kaldi, or an .npz for NumPy.")
    ],
    model: Annotated[
        Path | None,
        typer.Option("--model", metavar="MODEL", help="Use this model's VAD and first frontend."),
    ] = None,
    frontend: Annotated[
        str, declare_option("KEY=VALUE,...", "Override MFCC settings, as in deltas=0.")
    ] = "",
    vad: VadKind = "",
    jobs: Jobs = None,
    channel: Channel = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Export features for Kaldi or NumPy."""
    output_paths = get_feature_paths(out)
    recordings = read_data_argument(data, channel, allow_commands, *output_paths)
    for path in output_paths:
        check_output(path, [model])
    if model:
        if frontend or vad:
            conflicting_option = "--vad" if vad else "--frontend"
            raise SpeakerIdError(f"--model and {conflicting_option} are mutually exclusive")
        system = load(model)
        preprocessor = system.fusion.preprocessor
        if not isinstance(preprocessor, Preprocessor):
            raise SpeakerIdError(
                f"{model}: the model was trained on precomputed features, so it has no frontend"
            )
        skipped = export_features(recordings, system.frontend, out, vad=preprocessor, jobs=jobs)
    else:
        custom_frontend = Frontend.from_settings(parse_frontend_settings(frontend))
        custom_vad = resolve_vad(vad) if vad else None
        skipped = export_features(recordings, custom_frontend, out, vad=custom_vad, jobs=jobs)
    if not is_stream(out):  # Do not mix the paths into an archive on standard output.
        print(*output_paths, sep="\n")
    if skipped:
        raise typer.Exit(2)
