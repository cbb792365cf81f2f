"""The commands ``enroll``, ``verify``, ``identify`` and ``compare``."""

import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from speakerid.cli.options import (
    DATA_HELP,
    AllowCommands,
    Channel,
    Database,
    ExpectedModel,
    Jobs,
    Json,
    Model,
    Network,
    RawRate,
    declare_option,
    read_data_argument,
)
from speakerid.cli.results import AudioPaths, create_source, print_json, print_results
from speakerid.errors import SpeakerIdError, format_truncated_list, warn
lazy from speakerid.data.audio import as_source
lazy from speakerid.data.recordings import Catalog, Recording
lazy from speakerid.scoring.answers import Decision, Identification
lazy from speakerid.scoring.decisions import UNCALIBRATED_ADVICE
lazy from speakerid.speakers import SpeakerDatabase
lazy from speakerid.speakers.enrollment import Enrollment
lazy from speakerid.speakers.names import are_session_names
lazy from speakerid.system import load
lazy from speakerid.timelines.reading import read_timeline
lazy from speakerid.timelines.timeline import Segment

Far = Annotated[
    float,
    declare_option("RATE", "The false-accept rate: the fraction of impostor trials accepted."),
]
Threshold = Annotated[
    float | None, declare_option("SCORE", "The minimum score to accept. It overrides --far.")
]
ClosedSet = Annotated[
    bool, Option("--closed-set", help="Always accept the best candidate. Needs no calibration.")
]
Among = Annotated[
    list[str] | None,
    declare_option("NAME,...", "Restrict the candidates to these enrolled speakers. Repeatable."),
]
STANDARD_INPUT = Path("-")

log = logging.getLogger(__name__)


def enroll_speakers(
    data: Annotated[list[Path], Argument(metavar="DATA", help=f"{DATA_HELP} Or - with --name.")],
    db: Database,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Enroll all the audio as this speaker.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Also enroll the recordings that fail a speaker check.")
    ] = False,
    rttm: Annotated[
        Path | None,
        Option(
            "--rttm",
            "--timeline",
            metavar="FILE",
            help="Enroll one speaker of this RTTM or JSON timeline; see --label.",
        ),
    ] = None,
    label: Annotated[
        str | None,
        declare_option("L", "The label in --rttm of the speaker to enroll, such as unknown-1."),
    ] = None,
    model: Model = None,
    network: Network = None,
    as_json: Json = False,
    rate: RawRate = None,
    jobs: Jobs = None,
    channel: Channel = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Add speakers to a database, one per subdirectory.

    Exit status: 2 if any recording was skipped.
    """
    if rttm or label:
        if not (rttm and label and name is not None and len(data) == 1):
            raise SpeakerIdError(
                "enrolling from a timeline requires --rttm, --label, --name and one recording"
            )
        segments = _read_speaker_segments(rttm, label, data[0])
        database, source = SpeakerDatabase(db, model, network=network), create_source(data[0], rate)
        report = database.enroll(name, source, segments=segments, force=force, channel=channel)
        print_enrollment(report, as_json)
        raise Exit(2 if report.left_out else 0)

    paths = [path for path in data if path != STANDARD_INPUT]
    recordings = read_data_argument(paths, channel, allow_commands) if paths else []
    unlabelled_paths = []
    if name is None:
        speakers = _group_by_speaker(recordings, data, force)
        unlabelled_paths = _report_unlabelled_paths(recordings)
    else:
        speakers = {name: recordings}
    sources = {
        speaker: [as_source(recording, raw_rate=rate) for recording in speaker_recordings]
        for speaker, speaker_recordings in speakers.items()
    }
    if name is not None and STANDARD_INPUT in data:
        sources[name].append(create_source(STANDARD_INPUT, rate))
    reports = SpeakerDatabase(db, model, network=network).enroll_all(
        sources,
        force=force,
        channel=channel,
        jobs=jobs,
        on_done=partial(print_enrollment, as_json=as_json),
    )
    if any("several-voices" in report.codes for report in reports):
        log.info(
            "To enroll one of several speakers, run `speakerid diarize --out FILE.rttm`, "
            "then enroll with --rttm and --label."
        )
    raise Exit(2 if unlabelled_paths or any(report.left_out for report in reports) else 0)


def print_enrollment(report: Enrollment, as_json: bool) -> None:
    """Print an enrollment report. A failed enrollment is logged to standard error."""
    if report.has_failed:
        log.error("error: %s", report)
    if as_json:
        print_json(report.to_dict())
    elif not report.has_failed:
        print(report, flush=True)


def verify_speaker(
    name: Annotated[str, Argument(metavar="NAME", help="The claimed speaker.")],
    audio: AudioPaths,
    db: Database,
    far: Far = 0.01,
    threshold: Threshold = None,
    as_json: Json = False,
    rate: RawRate = None,
    channel: Channel = None,
    model: ExpectedModel = None,
    network: Network = None,
) -> None:
    """Verify that recordings are of an enrolled speaker.

    Prints a decision for each file. Exit status: 0 accepted, 1 rejected, 2 error.
    """
    database = SpeakerDatabase(db, model, network=network)
    verify_source = partial(database.verify, name, far=far, threshold=threshold, channel=channel)
    _exit_with_max_status(print_results(verify_source, audio, as_json, rate))


def identify_speakers(
    audio: AudioPaths,
    db: Database,
    far: Annotated[
        float,
        declare_option("RATE", "The false-accept rate per recording, over all candidates."),
    ] = 0.01,
    threshold: Threshold = None,
    closed_set: ClosedSet = False,
    among: Among = None,
    top: Annotated[int | None, declare_option("N", "Show the N best candidates.")] = None,
    as_json: Json = False,
    rate: RawRate = None,
    channel: Channel = None,
    model: ExpectedModel = None,
    network: Network = None,
) -> None:
    """Identify the speaker of each recording.

    Prints a name or "unknown" for each file. Exit status: 0 identified, 1 unknown, 2 error.
    """
    database = SpeakerDatabase(db, model, network=network)
    if top is None:
        top = 3 if as_json else 1
    identify_source = partial(
        database.identify,
        far=far,
        threshold=threshold,
        closed_set=closed_set,
        among=parse_candidate_names(among, database),
        top=top,
        channel=channel,
    )
    _exit_with_max_status(print_results(identify_source, audio, as_json, rate))


def compare_recordings(
    first: Annotated[Path, Argument(metavar="A", help="An audio file, or - for standard input.")],
    second: Annotated[Path, Argument(metavar="B", help="The audio to compare with A.")],
    model: Model = None,
    network: Network = None,
    far: Far = 0.01,
    threshold: Threshold = None,
    as_json: Json = False,
    rate: RawRate = None,
    channel: Channel = None,
) -> None:
    """Decide whether two recordings have the same speaker.

    It needs no database. Exit status: 0 same, 1 different, 2 error.
    """
    system, first_source = load(model, network=network), create_source(first, rate)
    compare_with_first = partial(
        system.compare, first_source, far=far, threshold=threshold, channel=channel
    )
    _exit_with_max_status(print_results(compare_with_first, [second], as_json, rate))


def parse_candidate_names(values: list[str] | None, database: SpeakerDatabase) -> list[str] | None:
    """Split the values of --among at commas, except a value that is an enrolled name."""
    if not values:
        return None
    enrolled_names = {speaker.name for speaker in database.speakers()}
    names = []
    for value in values:
        names += [value] if value in enrolled_names else value.split(",")
    return [name for name in names if name.strip()]


def _read_speaker_segments(timeline_path: Path, label: str, audio_path: Path) -> list[Segment]:
    """Return the segments of speaker `label` in a timeline file, without overlapped speech."""
    timeline = read_timeline(timeline_path, None if audio_path == STANDARD_INPUT else audio_path)
    segments = timeline.alone(label)
    if not segments:
        raise SpeakerIdError(
            f"{timeline_path}: all speech of {label} overlaps with another speaker", "no-speech"
        )
    return segments


def _group_by_speaker(
    recordings: list[Recording], data: list[Path], force: bool
) -> dict[str, list[Recording]]:
    """Return the recordings by speaker label.

    Raises `SpeakerIdError` if there are no labels or, unless `force`, all are session names.
    """
    speakers = {} if STANDARD_INPUT in data else Catalog(recordings).models()
    if not speakers:
        raise SpeakerIdError(
            "DATA has no speaker labels; give --name, or use one subdirectory per speaker"
        )
    if are_session_names(speakers) and all(path.is_dir() for path in data) and not force:
        raise SpeakerIdError(
            f"the subdirectories {format_truncated_list(list(speakers))} look like sessions of one "
            "speaker; give --name, or --force to enroll each as a speaker"
        )
    return speakers


def _report_unlabelled_paths(recordings: list[Recording]) -> list[Path]:
    """Warn about the recordings that have no speaker or model label, and return their paths."""
    paths = [
        recording.path for recording in recordings if not (recording.model or recording.speaker)
    ]
    if paths:
        warn(f"skipped files with no speaker label: {format_truncated_list(paths)}")
    return paths


def _exit_with_max_status(results: Iterable[Decision | Identification | None]) -> None:
    """Exit with the highest status of `results`: 0 accepted, 1 rejected, 2 error or undecided.

    None in `results` denotes an unusable recording. Calibration warnings are issued once.
    """
    exit_status, warning_messages = 0, set()
    for result in results:
        if result is None:
            exit_status = 2
            continue
        exit_status = max(exit_status, 0 if result else 1)
        if not result.is_decided:  # Statuses 0 and 1 are reserved for accept and reject.
            exit_status = 2
            warning_messages.add(f"the model is not calibrated: {UNCALIBRATED_ADVICE}")
        if result.extrapolated:
            warning_messages.add(
                "the threshold is extrapolated below the false-accept rates that the calibration "
                "measured; raise --far, or run `speakerid calibrate` with more nontarget trials"
            )
    for message in sorted(warning_messages):
        warn(message)
    raise Exit(exit_status)
