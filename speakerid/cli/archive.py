"""The command `index`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from speakerid.cli.options import DATA_HELP, Channel, Jobs, Json, Model, Network, declare_option
from speakerid.cli.results import print_json
from speakerid.errors import SpeakerIdError, require
lazy from speakerid.archive import ArchiveIndex, ArchiveSpeaker
lazy from speakerid.speakers import SpeakerDatabase
lazy from speakerid.timelines.text import format_timestamp


def index_archive(
    data: Annotated[list[Path] | None, Argument(metavar="DATA", help=DATA_HELP)] = None,
    out: Annotated[Path | None, declare_option("INDEX", "The index to create or update.")] = None,
    listed_index: Annotated[
        Path | None,
        Option("--list", metavar="INDEX", help="List the speakers of this index by talk time."),
    ] = None,
    db: Annotated[
        Path | None,
        Option("--db", metavar="DB", help="Use this database's model; with --list, its names."),
    ] = None,
    as_json: Json = False,
    jobs: Jobs = None,
    channel: Channel = None,
    model: Model = None,
    network: Network = None,
) -> None:
    """Index the speakers of an archive, for find --index.

    Diarizes only new and changed recordings. Exit status: 0 done, 2 error.
    """
    database = SpeakerDatabase(db, model, network=network) if db else None
    if listed_index:
        require(not (data or out), "--list cannot be combined with DATA or --out")
        _print_speakers(ArchiveIndex(listed_index).list_speakers(database), as_json)
        return
    if not data or out is None:
        raise SpeakerIdError("DATA and --out are required, unless --list is given")
    if database:
        # Raise if --db does not exist, instead of silently using the pretrained model.
        database.gallery()
    report = ArchiveIndex(out).update(
        data,
        model=database.system if database else model,
        network=network,
        channel=channel,
        jobs=jobs,
    )
    if as_json:
        print_json(report.to_dict())
    else:
        print(
            f"{out}: {report.added:,} added, {report.changed:,} changed, "
            f"{report.unchanged:,} unchanged, {report.removed:,} removed, "
            f"{len(report.left_out):,} skipped"
        )
    raise Exit(2 if report.left_out else 0)


def _print_speakers(speakers: list[ArchiveSpeaker], as_json: bool) -> None:
    """Print the linked speakers as JSON lines, or as a table with their talk times."""
    if as_json:
        for speaker in speakers:
            print_json(speaker.to_dict())
        return
    label_width = max((len(speaker.label) for speaker in speakers), default=0)
    name_header = "  name" if any(speaker.name for speaker in speakers) else ""
    print(f"{'label':{label_width}}  recordings   talk time{name_header}")
    for speaker in speakers:
        talk_time = format_timestamp(speaker.talk_seconds, decimals=0)
        row = f"{speaker.label:{label_width}}  {speaker.recordings:10,}  {talk_time:>10}"
        print(f"{row}  {speaker.name}" if speaker.name else row)
