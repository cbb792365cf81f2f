"""Live identification: latency, false accepts, label stability, CPU time and memory.

    SPEAKERID_TEST_DATA=DIRECTORY python benchmarks/live.py [pretrained] [network]
    SPEAKERID_TEST_DATA=DIRECTORY python benchmarks/live.py memory

Twenty simulated conversations are streamed, with every second speaker enrolled from another
session. An event counts from the stream time at which the listener returned it.
"""

import csv
import os
import sys
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from common import (
    WORK_DIRECTORY,
    get_memory_megabytes,
    get_speech_directory,
    measure_command,
    print_row,
    run_benchmarks,
)

import speakerid as sid
from speakerid.parallel import Workers
from speakerid.timelines.reading import read_timeline

RATE, CHUNK_SAMPLES = 16_000, 800
MIN_TURN_SECONDS, DEADLINE_SECONDS = 3, 2.5
MAX_ENROLLMENT_CLIPS = 5
COLUMNS = (
    "model",
    "enrolled speakers' turns identified within 2.5 s",
    "impostors' turns given a name",
    "impostors' turns with their main label",
    "load of one core",
)


@dataclass
class StreamResult:
    """The reference turns of a conversation, and the listener's (emission time, event) pairs."""

    turns: list
    enrolled_names: set
    timed_events: list
    cpu_load: float


def prepare_conversations():
    """Generate the simulated conversations if they are missing, and return their paths."""
    directory = WORK_DIRECTORY / "live-readers"
    if not directory.exists():
        measure_command(
            sys.executable, get_speech_directory() / "converse.py", "readers", directory
        )
    return sorted(directory.glob("*.wav"))


def list_enrollment_clips(conversation_path):
    """Return the enrollment clips of every second speaker of a conversation."""
    clips = {}
    for row in csv.DictReader(conversation_path.with_name("enroll.csv").read_text().splitlines()):
        if row["conversation"] == conversation_path.stem:
            clips.setdefault(row["speaker"], []).append(row["path"])
    return {name: clips[name][:MAX_ENROLLMENT_CLIPS] for name in list(clips)[::2]}


def stream_conversation(system, path):
    """Enroll every second speaker, and stream the recording at `path` through a listener."""
    samples, clips = soundfile.read(path, dtype="int16")[0], list_enrollment_clips(path)
    with tempfile.TemporaryDirectory() as directory:
        database = sid.SpeakerDatabase(Path(directory, "live.db"), system)
        database.enroll_all(clips, force=True, jobs=1)
        listener, start_time = database.listen(RATE), time.thread_time()
        timed_events = []
        for start in range(0, len(samples), CHUNK_SAMPLES):
            end = start + CHUNK_SAMPLES
            timed_events += [(end / RATE, event) for event in listener.feed(samples[start:end])]
        cpu_load = (time.thread_time() - start_time) * RATE / len(samples)
    turns = read_timeline(path.with_suffix(".rttm")).segments
    return StreamResult(turns, set(clips), timed_events, cpu_load)


def score_enrolled_turns(result):
    """Return whether the last event at the deadline names the speaker, for each long turn."""
    outcomes = []
    for turn in result.turns:
        if turn.speaker in result.enrolled_names and turn.duration >= MIN_TURN_SECONDS:
            deadline = turn.start + DEADLINE_SECONDS
            events = [
                event for emission_time, event in result.timed_events if emission_time <= deadline
            ]
            outcomes.append(bool(events) and events[-1].speaker == turn.speaker)
    return outcomes


def score_impostor_turns(result):
    """Return whether a name was emitted during the turn, for each impostor turn."""
    events = (event for _, event in result.timed_events)
    name_times = [event.time for event in events if event.event == "speaker" and event.speaker]
    return [
        any(turn.start < name_time <= turn.end for name_time in name_times)
        for turn in result.turns
        if turn.speaker not in result.enrolled_names
    ]


def score_labels(result):
    """Return whether each long impostor turn ends with the label that is mapped to its speaker."""
    pairs = []
    for turn in result.turns:
        if turn.speaker not in result.enrolled_names and turn.duration >= MIN_TURN_SECONDS:
            events = (event for _, event in result.timed_events)
            labels = [event.label for event in events if turn.start < event.time <= turn.end]
            pairs.append((turn.speaker, labels[-1] if labels else None))
    mapping = {}  # Greedy, and one to one.
    for (speaker, label), _ in Counter(pairs).most_common():
        if label and speaker not in mapping and label not in mapping.values():
            mapping[speaker] = label
    return [label is not None and mapping.get(speaker) == label for speaker, label in pairs]


def format_rates(results):
    """Return the table cells for `results`: three turn-level rates and the median CPU load."""
    cells = []
    for score_turns in score_enrolled_turns, score_impostor_turns, score_labels:
        outcomes = [outcome for result in results for outcome in score_turns(result)]
        cells.append(f"{np.mean(outcomes):.1%} of {len(outcomes)}")
    return [*cells, f"{np.median([result.cpu_load for result in results]):.1%}"]


def measure_system(description, system):
    results = list(Workers().map(partial(stream_conversation, system), prepare_conversations()))
    print_row(description, *format_rates(results))


def measure_pretrained():
    measure_system("Pretrained", sid.load())


def measure_network():
    network_path = get_speech_directory().parent / "networks" / "campplus.onnx"
    measure_system("With CAM++", sid.load(network=network_path))


def measure_memory(hours=8):
    """Stream one conversation repeatedly, and print the resident memory."""
    path = prepare_conversations()[4]
    samples, megabytes = soundfile.read(path, dtype="int16")[0], []
    with tempfile.TemporaryDirectory() as directory:
        database = sid.SpeakerDatabase(Path(directory, "live.db"))
        database.enroll_all(list_enrollment_clips(path))
        listener = database.listen(RATE)
        for _ in range(round(hours * 3600 * RATE / len(samples))):
            listener.feed(samples)
            megabytes.append(get_memory_megabytes(os.getpid()))
    print(f"Memory: {megabytes[2]:.0f} MB at first, {megabytes[-1]:.0f} MB after {hours} hours.")


if __name__ == "__main__":
    warnings.simplefilter("ignore", sid.SpeakerIdWarning)
    if sys.argv[1:] == ["memory"]:
        run_benchmarks({"memory": measure_memory})
    else:
        run_benchmarks({"pretrained": measure_pretrained, "network": measure_network}, COLUMNS)
