"""The commands `diarize`, `find` and `group`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from speakerid.cli.options import (
    DATA_HELP,
    Channel,
    ExpectedModel,
    Jobs,
    Json,
    Model,
    Network,
    RawRate,
    declare_option,
    read_data_argument,
)
from speakerid.cli.recognition import Threshold
from speakerid.cli.results import create_source, list_audio_paths, print_json, print_results
from speakerid.diarization.settings import CountRange
from speakerid.errors import SpeakerIdError, require
from speakerid.files import check_output
lazy from speakerid.archive import ArchiveIndex
lazy from speakerid.data.audio import Source
lazy from speakerid.data.manifests import check_manifest_compatible, write_manifest
lazy from speakerid.speakers import SpeakerDatabase
lazy from speakerid.system import load
lazy from speakerid.timelines.reading import read_timeline, read_timelines
lazy from speakerid.timelines.text import format_timestamp, sanitize_line
lazy from speakerid.timelines.timeline import Timeline, get_timeline_format, write_timelines
lazy from speakerid.timelines.transcripts import read_transcript

OptionalAudioPaths = Annotated[
    list[Path] | None,
    Argument(metavar="AUDIO", help="Audio files, directories, or - for standard input."),
]
SpeakerCount = Annotated[int | None, declare_option("N", "The number of speakers, if it is known.")]
MinSpeakerCount = Annotated[int | None, declare_option("N", "The minimum number of speakers.")]
MaxSpeakerCount = Annotated[int | None, declare_option("N", "The maximum number of speakers.")]


def diarize_recordings(
    audio: OptionalAudioPaths = None,
    db: Annotated[
        Path | None, Option("--db", metavar="DB", help="Identify speakers against this database.")
    ] = None,
    speakers: SpeakerCount = None,
    min_speakers: MinSpeakerCount = None,
    max_speakers: MaxSpeakerCount = None,
    transcript: Annotated[
        Path | None,
        declare_option("FILE", "Assign speakers to this transcript: JSON, SRT or WebVTT."),
    ] = None,
    out: Annotated[
        list[Path] | None,
        declare_option(
            "FILE", "Write a .rttm, .vtt, .srt, .json, .html, .txt or .csv file. Repeatable."
        ),
    ] = None,
    saved_timeline: Annotated[
        Path | None,
        Option("--timeline", metavar="FILE", help="Read a JSON or RTTM timeline; do not diarize."),
    ] = None,
    rename: Annotated[
        list[str] | None, declare_option("OLD=NEW", "Rename a speaker of --timeline. Repeatable.")
    ] = None,
    far: Annotated[
        float,
        declare_option("RATE", "The false-accept rate per speaker, over all enrolled speakers."),
    ] = 0.01,
    threshold: Threshold = None,
    as_json: Json = False,
    rate: RawRate = None,
    channel: Channel = None,
    model: Model = None,
    network: Network = None,
) -> None:
    """Determine who spoke when.

    Prints the turns and talk time of each recording. Exit status: 0 done, 2 error.
    """
    audio, output_paths = audio or [], out or []
    require(audio or saved_timeline, "no input; give AUDIO or --timeline")
    require(saved_timeline or not rename, "--rename applies to a saved timeline; give --timeline")
    audio_paths = list_audio_paths(audio)
    CountRange.from_options(speakers, min_speakers, max_speakers)  # Raises for invalid counts.
    speaker_counts = {
        "speakers": speakers,
        "min_speakers": min_speakers,
        "max_speakers": max_speakers,
    }
    saved_timelines = []
    if saved_timeline:
        diarization_options = db, *speaker_counts.values(), threshold, channel, model, network
        require(
            all(value is None for value in diarization_options),
            "--timeline does not diarize, so it takes no --db, --speakers, --min-speakers, "
            "--max-speakers, --threshold, --channel, --model or --network",
        )
        saved_timelines = _load_timelines(saved_timeline, audio_paths, rate)
    recording_count = len(saved_timelines or audio_paths)
    require(
        recording_count == 1 or not (transcript or rename),
        f"--transcript and --rename apply to one recording, got {recording_count}; "
        "give that recording as AUDIO",
    )
    input_paths = [*audio, *audio_paths, transcript, saved_timeline, db, model, network]
    for path in output_paths:
        get_timeline_format(path, recording_count)
        check_output(path, input_paths)
    new_names = _parse_renames(rename or [])
    cues = read_transcript(transcript) if transcript else None
    format_text = Timeline.summary if output_paths else str

    def apply_annotations(timeline: Timeline) -> Timeline:
        timeline = timeline.rename_speakers(new_names) if new_names else timeline
        return timeline if cues is None else timeline.with_transcript(cues)

    if saved_timeline:
        results = list(map(apply_annotations, saved_timelines))
        for timeline in results:
            _print_timeline(timeline, as_json, format_text(timeline))
    else:
        diarize_audio = _load_diarization_function(db, model, network, far, threshold)

        def diarize_source(source: Source) -> Timeline:
            return apply_annotations(diarize_audio(source, channel=channel, **speaker_counts))

        results = list(print_results(diarize_source, audio, as_json, rate, format_text))

    timelines = [timeline for timeline in results if timeline is not None]
    if timelines:
        for path in output_paths:
            write_timelines(path, timelines)
    raise Exit(0 if len(timelines) == len(results) else 2)


def find_speaker(
    name: Annotated[
        str, Argument(metavar="NAME", help="An enrolled speaker, or a label of --index.")
    ],
    audio: OptionalAudioPaths = None,
    index: Annotated[
        Path | None, Option("--index", metavar="INDEX", help="Search this index instead of AUDIO.")
    ] = None,
    db: Annotated[
        Path | None, Option("--db", metavar="DB", help="The speaker database file.")
    ] = None,
    min_speakers: MinSpeakerCount = None,
    max_speakers: MaxSpeakerCount = None,
    far: Annotated[
        float,
        declare_option("RATE", "The false-accept rate per recording, or over all of --index."),
    ] = 0.01,
    threshold: Threshold = None,
    as_json: Json = False,
    rate: RawRate = None,
    channel: Channel = None,
    model: ExpectedModel = None,
    network: Network = None,
) -> None:
    """Find a speaker's turns in recordings.

    Exit status: 0 found in every recording (with --index, in any), 1 not found, 2 error.
    """
    database = SpeakerDatabase(db, model, network=network) if db else None
    if index:
        require(
            not audio
            and all(value is None for value in (channel, rate, min_speakers, max_speakers)),
            "--index reads no audio, so it takes no AUDIO, --channel, --rate, --min-speakers "
            "or --max-speakers",
        )
        matches = ArchiveIndex(index).find(name, database, far=far, threshold=threshold)
        for timeline in matches:
            _print_timeline(timeline, as_json, _format_matches(timeline))
        if not matches and not as_json:
            print(f"{index}: not found")
        raise Exit(0 if matches else 1)
    if not audio or database is None:
        raise SpeakerIdError("nothing to search; give AUDIO and --db, or --index")
    CountRange.from_options(None, min_speakers, max_speakers)  # Raises for invalid counts.

    def search_source(source: Source) -> Timeline:
        return database.find(
            name,
            source,
            min_speakers=min_speakers,
            max_speakers=max_speakers,
            far=far,
            threshold=threshold,
            channel=channel,
        )[0]

    results = list(print_results(search_source, audio, as_json, rate, _format_matches))
    if None in results:
        raise Exit(2)
    raise Exit(0 if all(results) else 1)


def group_recordings(
    data: Annotated[list[Path], Argument(metavar="DATA", help=DATA_HELP)],
    out: Annotated[Path, declare_option("FILE", "The manifest to write: a .csv or .tsv file.")],
    speakers: SpeakerCount = None,
    jobs: Jobs = None,
    channel: Channel = None,
    model: Model = None,
    network: Network = None,
) -> None:
    """Cluster single-speaker recordings by speaker.

    Writes a manifest of paths and speakers, which enroll and train read.
    """
    require(
        out.suffix.lower() in (".csv", ".tsv"),
        f"{out}: unknown manifest format; expected .csv or .tsv",
    )
    recordings = read_data_argument(data, channel, False, out)
    check_manifest_compatible(recordings)
    labelled_recordings = load(model, network=network).group(
        recordings, speakers=speakers, jobs=jobs
    )
    write_manifest(out, labelled_recordings, ("path", "speaker", "start", "end", "channel"))
    cluster_sizes = Counter(recording.speaker for recording in labelled_recordings)
    singleton_count = sum(size == 1 for size in cluster_sizes.values())
    print(
        f"{out}: {len(labelled_recordings):,} recordings of {len(cluster_sizes):,} speakers, "
        f"{singleton_count:,} with only one recording"
    )
    raise Exit(0 if len(labelled_recordings) == len(recordings) else 2)


def _load_diarization_function(
    db: Path | None, model: Path | None, network: str | None, far: float, threshold: float | None
) -> Callable[..., Timeline]:
    """Return the `diarize` method of the database `db` if it is given, else of the model."""
    if not db:
        return load(model, network=network).diarize
    database = SpeakerDatabase(db, model, network=network)
    database.gallery()  # Raises for a mistyped path, which would act as an empty database.
    return partial(database.diarize, far=far, threshold=threshold)


def _load_timelines(path: Path, audio_paths: list[Path], rate: int | None) -> list[Timeline]:
    """Read the timelines of `audio_paths` from the file `path`, and attach their audio.

    If `audio_paths` is empty, all timelines in the file are returned.
    """
    if not audio_paths:
        return read_timelines(path)
    timelines = []
    for audio_path in audio_paths:
        timeline = read_timeline(path, None if str(audio_path) == "-" else audio_path)
        timelines.append(replace(timeline, audio=create_source(audio_path, rate)))
    return timelines


def _parse_renames(arguments: list[str]) -> dict[str, str]:
    """Parse ``OLD=NEW`` arguments into a mapping from old to new speaker names."""
    new_names: dict[str, str] = {}
    for argument in arguments:
        old_name, _, new_name = (part.strip() for part in argument.partition("="))
        require(old_name and new_name, f"invalid --rename {argument!r}; expected OLD=NEW")
        require(old_name not in new_names, f"--rename has {old_name!r} twice; expected it once")
        new_names[old_name] = new_name
    return new_names


def _print_timeline(timeline: Timeline, as_json: bool, text: str) -> None:
    """Print `timeline` as one JSON line if `as_json` is true, otherwise print `text`."""
    if as_json:
        print_json(timeline.to_dict())
    else:
        print(text)


def _format_matches(timeline: Timeline) -> str:
    """Format a timeline that has the turns of at most one speaker."""
    file_name = sanitize_line(timeline.file)
    if not timeline:
        return f"{file_name}: not found"
    ((speaker, seconds),) = timeline.talk_time.items()
    lines = [f"{file_name}: {speaker} speaks for {seconds:.1f} s"]
    for turn in timeline.segments:
        lines.append(f"  {format_timestamp(turn.start, 2)}  {format_timestamp(turn.end, 2)}")
    return "\n".join(lines)
