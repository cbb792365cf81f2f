"""Diarization error, speaker counts, identification and speed.

    python benchmarks/diarization.py [corpora] [scenarios] [names] [group] [speed]

COUNT sets the number of conversations per scenario. MODEL and NETWORK select another system.
"""

import os
import sys
from functools import cache
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from common import (
    COMMAND,
    CORE_COUNT,
    ROOT,
    WORK_DIRECTORY,
    get_speech_directory,
    measure_command,
    prepare_wav_directory,
    print_header,
    print_row,
    run_benchmarks,
)
from pyannote.core import Annotation, Segment, Timeline
from pyannote.metrics.diarization import DiarizationErrorRate
from sklearn.metrics import adjusted_rand_score

import speakerid as sid

sys.path.append(str(ROOT / "recipes"))
from conversations import RATE, SCENARIOS, Simulator

COUNT = int(os.environ.get("COUNT", 10))
COLLAR = 0.5  # pyannote.metrics counts both sides together.
ERROR_COLUMNS = "conversations", "DER", "confusion", "count right", "count within one"


@cache
def load_system():
    return sid.load(os.environ.get("MODEL"), network=os.environ.get("NETWORK"))


@cache
def create_simulator():
    """Return a simulator of the speakers and sounds that the recipe does not use."""
    speech = get_speech_directory()
    return Simulator.from_directories(speech, speech.parent / "sounds", half=1)


def list_conversations(name):
    """Return the audio path and the reference turns of each conversation of a corpus."""
    speech = get_speech_directory()
    if name == "meetings":
        audio_directory, rttm_directory = prepare_wav_directory(name), speech / name
    else:
        audio_directory = rttm_directory = WORK_DIRECTORY / "conversations" / name
        if not (rttm_directory / f"{name}19.rttm").exists():
            measure_command(sys.executable, speech / "converse.py", name, rttm_directory)
    paths = sorted(audio_directory.glob("*.wav"))
    return [
        (path, sid.read_timeline(rttm_directory / f"{path.stem}.rttm").segments) for path in paths
    ]


def to_annotation(turns):
    annotation = Annotation()
    for track, turn in enumerate(turns):
        annotation[Segment(turn.start, turn.end), track] = turn.speaker
    return annotation


def print_error_rates(name, conversations, skip_overlap=False):
    """Diarize ``(audio, reference turns)`` pairs, and print a row of `ERROR_COLUMNS`."""
    metric, count_errors = DiarizationErrorRate(collar=COLLAR, skip_overlap=skip_overlap), []
    for audio, turns in conversations:
        reference, timeline = to_annotation(turns), load_system().diarize(audio)
        extent = Timeline([Segment(0, timeline.duration)])
        metric(reference, to_annotation(timeline.segments), uem=extent)
        count_errors.append(abs(len(timeline.speakers) - len(reference.labels())))
    count_errors = np.array(count_errors)
    print_row(
        f"{name} ({len(count_errors)})",
        f"{abs(metric):.1%}",
        f"{metric['confusion'] / metric['total']:.1%}",
        f"{np.mean(count_errors == 0):.0%}",
        f"{np.mean(count_errors <= 1):.0%}",
    )


def benchmark_corpora():
    """Print the diarization errors on each conversation corpus."""
    print_header(*ERROR_COLUMNS)
    for name in "readers", "actors", "meetings":
        print_error_rates(f"`{name}`", list_conversations(name), skip_overlap=name == "meetings")


def benchmark_scenarios():
    """Print the diarization errors on `COUNT` simulated conversations per scenario."""
    print_header(*ERROR_COLUMNS)
    for name in SCENARIOS:
        conversations = (create_simulator().simulate(name, index) for index in range(COUNT))
        print_error_rates(name, (((samples, RATE), turns) for samples, turns in conversations))


def benchmark_names():
    """Measure identification in conversations of 12 to 20 speakers, half of them enrolled."""
    simulator = create_simulator()
    readers = [
        (name, sessions) for name, sessions in simulator.corpora["dev"].items() if len(sessions) > 1
    ]
    enrolled = {name: sessions[1][:6] for name, sessions in readers[::2]}
    durations = np.zeros((2, 2))  # Rows: enrolled, impostor. Columns: named and total seconds.
    with TemporaryDirectory() as directory:
        database = sid.SpeakerDatabase(f"{directory}/speakers.db", load_system())
        database.enroll_all(enrolled)
        for index in range(COUNT):
            samples, turns = simulator.simulate("12 to 20 speakers", index)
            reference = to_annotation(turns)
            hypothesis = to_annotation(database.diarize((samples, RATE)).segments)
            labels = hypothesis.labels()
            for name, overlaps in zip(reference.labels(), reference * hypothesis, strict=True):
                counted_labels = [name] if name in enrolled else list(enrolled)
                named_seconds = overlaps[np.isin(labels, counted_labels)].sum()
                row = int(name not in enrolled)
                durations[row] += named_seconds, reference.label_duration(name)
    correct_fraction, false_fraction = durations[:, 0] / durations[:, 1]
    print_header(f"`diarize --db` on 12 to 20 speakers ({COUNT})", "target", "measured")
    print_row("Enrolled speakers' time with the right name", "90%", f"{correct_fraction:.1%}")
    print_row("Other speakers' time with any name", "1%", f"{false_fraction:.1%}")


def benchmark_group():
    """Print the adjusted Rand index of `System.group` on the dev test clips."""
    manifest = sid.read_recordings(get_speech_directory() / "dev-test.csv")
    speakers = {recording.path.stem: recording.speaker for recording in manifest}
    grouped = load_system().group(prepare_wav_directory("dev/test"))
    labels = [recording.speaker for recording in grouped]
    reference_labels = [speakers[recording.path.stem] for recording in grouped]
    rand_index = adjusted_rand_score(reference_labels, labels)
    print_header("`group`", "adjusted Rand index", f"groups ({len(set(speakers.values()))})")
    print_row("`dev/test`", f"{rand_index:.2f}", len(set(labels)))


def benchmark_speed():
    """Diarize an hour that repeats a conversation of six speakers at varying offsets."""
    conversation_path, _ = list_conversations("readers")[4]
    measure_command(*COMMAND, "diarize", conversation_path)  # Compiles the kernels.
    samples = soundfile.read(conversation_path, dtype="int16")[0]
    audio_path, rttm_path = WORK_DIRECTORY / "hour.wav", WORK_DIRECTORY / "hour.rttm"
    with soundfile.SoundFile(audio_path, "w", RATE, 1) as file:
        for remaining in range(3600 * RATE, 0, -len(samples)):
            file.write(np.roll(samples, remaining % 99_991)[:remaining])
    seconds, megabytes = measure_command(*COMMAND, "diarize", audio_path, "--out", rttm_path)
    audio_path.unlink()
    print_header(f"`diarize` on {CORE_COUNT} cores", "seconds", "MB (target 700)", "speakers (6)")
    speaker_count = len(sid.read_timeline(rttm_path).speakers)
    print_row("One hour", f"{seconds:.1f}", f"{megabytes:.0f}", speaker_count)


if __name__ == "__main__":
    run_benchmarks(
        {
            "corpora": benchmark_corpora,
            "scenarios": benchmark_scenarios,
            "names": benchmark_names,
            "group": benchmark_group,
            "speed": benchmark_speed,
        }
    )
