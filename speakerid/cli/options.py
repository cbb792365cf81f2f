"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from speakerid.files import check_output
lazy from speakerid.data.recordings import Recording, read_recordings


def declare_option(metavar: str, help: str) -> Any:
    """Return a `typer.Option` whose flag is derived from the name of its parameter."""
    return Option(metavar=metavar, help=help)


KALDI_FILE_NAMES = ("wav.scp", "feats.scp", "utt2spk", "spk2utt", "segments")
DATA_HELP = "A directory, a CSV or TSV manifest, a Kaldi data directory or an audio file."

Data = Annotated[Path, Argument(metavar="DATA", help=DATA_HELP)]
Model = Annotated[
    Path | None,
    Option("--model", metavar="MODEL", help="A model file; by default the pretrained model."),
]
Network = Annotated[
    str | None,
    Option(
        "--network",
        metavar="FILE",
        help="An ONNX embedding model to add as a stream: a file, or hf://OWNER/REPO/FILE.",
    ),
]
Database = Annotated[Path, Option("--db", metavar="DB", help="The speaker database file.")]
Channel = Annotated[
    str | None, declare_option("N", "The channel to use: 1, 2, ..., or left or right.")
]
AllowCommands = Annotated[
    bool, Option("--allow-commands", help="Run the shell commands in a wav.scp.")
]
RawRate = Annotated[
    int | None,
    Option(
        "--rate", metavar="HZ", help="Read headerless audio as 16-bit mono PCM at this sample rate."
    ),
]
ExpectedModel = Annotated[
    Path | None,
    Option("--model", metavar="MODEL", help="Fail unless the database uses this model."),
]
VadKind = Annotated[
    str, declare_option("KIND", "The VAD: learned, or energy or none for non-speech audio.")
]
Jobs = Annotated[int | None, declare_option("J", "The number of cores to use; by default all.")]
Scheduler = Annotated[
    str | None, declare_option("ADDRESS", "The address of a Dask scheduler to run on.")
]
Seed = Annotated[int, Option(min=0, metavar="S", help="The random seed.")]
Json = Annotated[bool, Option("--json", help="Print JSON, one object per line.")]


def read_data_argument(
    data: Path | list[Path], channel: str | None, allow_commands: bool, *outputs: Path
) -> list[Recording]:
    """Read the recordings of DATA, and check that no path in `outputs` overwrites an input."""
    recordings = read_recordings(data, channel=channel, allow_commands=allow_commands)
    data_paths = data if isinstance(data, list) else [data]
    input_paths = [*data_paths, *(recording.path for recording in recordings)]
    for path in data_paths:
        directory = path if path.is_dir() else path.parent
        input_paths += [directory / name for name in KALDI_FILE_NAMES]
    for output in outputs:
        check_output(output, input_paths)
    return recordings
