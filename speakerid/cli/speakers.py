"""``speakerid speakers``: database management."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from speakerid.cli.options import Database, Jobs, Json, Model, Network, declare_option
from speakerid.cli.recognition import print_enrollment
from speakerid.cli.results import print_json
from speakerid.errors import SpeakerIdError
lazy from speakerid.formats.transactions import check_exists
lazy from speakerid.speakers import SpeakerDatabase

Name = Annotated[str, Argument(metavar="NAME", help="An enrolled speaker.")]

app = Typer(no_args_is_help=True, help="List, show, rename, merge, remove or move speakers.")


@app.command("list")
def list_speakers(db: Database, as_json: Json = False) -> None:
    """List the enrolled speakers with their speech duration."""
    check_exists(db)
    for speaker in SpeakerDatabase(db).speakers():
        if as_json:
            print_json(asdict(speaker))
        else:
            duration = f"{speaker.speech_seconds:.1f} s of speech"
            print(f"{speaker.name}\t{speaker.recordings} recordings\t{duration}")


@app.command("show")
def show_speaker(name: Name, db: Database, as_json: Json = False) -> None:
    """List a speaker's recordings, and whether the speech duration is sufficient."""
    database = SpeakerDatabase(db)
    sufficiency = database.assess_speaker(name)
    for recording in database.recordings(name):
        if as_json:
            assessment = {"enough_speech": sufficiency.enough_speech, "advice": sufficiency.advice}
            print_json(recording.to_dict() | assessment)
        else:
            duration = f"{recording.speech_seconds:.1f} s of speech"
            print(f"{recording.recording}\t{duration}\t{recording.source}")
    if not as_json:
        print(f"{name}: {sufficiency}")


@app.command("rename")
def rename_speaker(
    name: Name,
    new_name: Annotated[str, Argument(metavar="NEW_NAME", help="A name that is not in use.")],
    db: Database,
) -> None:
    """Rename a speaker."""
    SpeakerDatabase(db).rename(name, new_name)
    print(f"Renamed {name} to {new_name}")


@app.command("merge")
def merge_speakers(
    name: Annotated[str, Argument(metavar="FROM", help="The source speaker, which is removed.")],
    into: Annotated[
        str,
        Argument(metavar="INTO", help="The destination speaker, which receives the recordings."),
    ],
    db: Database,
    force: Annotated[
        bool, Option("--force", help="Skip the check that FROM and INTO are the same speaker.")
    ] = False,
) -> None:
    """Merge two names of the same speaker. This cannot be undone."""
    SpeakerDatabase(db).merge(name, into, force=force)
    print(f"Merged {name} into {into}")


@app.command("remove")
def remove_speakers(
    names: Annotated[list[str], Argument(metavar="NAME", help="Enrolled speakers.")],
    db: Database,
    recording: Annotated[
        str | None,
        declare_option("ID", "Remove only this recording; `speakers show` lists the ids."),
    ] = None,
) -> None:
    """Remove speakers or one recording, and erase their data from the file."""
    if recording is None:
        SpeakerDatabase(db).remove(*names)
        print(f"Removed {', '.join(names)}")
    elif len(names) == 1:
        SpeakerDatabase(db).remove_recording(names[0], recording)
        print(f"Removed recording {recording} of {names[0]}")
    else:
        raise SpeakerIdError(f"--recording requires exactly one speaker name; got {len(names)}")


@app.command("move")
def move_database(
    db: Database,
    out: Annotated[Path, declare_option("DB", "The new database to create.")],
    model: Model = None,
    network: Network = None,
    as_json: Json = False,
    jobs: Jobs = None,
) -> None:
    """Enroll all speakers again from their audio files, with another model or network.

    The old database is unchanged. Exit status: 2 if any recording was skipped.
    """
    on_done = partial(print_enrollment, as_json=as_json)
    reports = SpeakerDatabase(db).move(out, model, network=network, jobs=jobs, on_done=on_done)
    raise Exit(2 if any(report.left_out for report in reports) else 0)
