"""The archive index: accuracy of linking and search, and the time to search 1,000 hours.

Each chapter of dev/enroll (20 s) is one cluster, so diarization errors are excluded. Every
reader's first chapter is enrolled. The index has the other chapters of every second reader.
It is then filled to 1,000 hours with copies of the speakers of voices/enroll.
"""

import tempfile
import time
from collections import defaultdict
from itertools import combinations, cycle
from pathlib import Path

import numpy as np
from common import (
    COMMAND,
    WORK_DIRECTORY,
    get_speech_directory,
    measure_command,
    print_header,
    print_row,
    run_benchmarks,
)

import speakerid as sid
from speakerid.archive import ArchiveIndex
from speakerid.archive.extraction import ClusterModels, ExtractedCluster
from speakerid.archive.store import RecordingKey, RecordingState, open_store
from speakerid.archive.update import Updater
from speakerid.parallel import Workers

RECORDING_COUNT = 2000
RECORDING_SECONDS = 1800
CLUSTERS_PER_RECORDING = 3
DISTRACTOR_SPEAKER_COUNT = 40
TURNS = [sid.Segment(start, start + 10.0) for start in range(0, RECORDING_SECONDS, 30)]


def build_cluster(directory):
    """Return a cluster with the pooled speaker model of the audio files in `directory`."""
    fusion = sid.load().fusion
    stats = fusion.pool(map(fusion.accumulate, sorted(directory.iterdir())))
    return ExtractedCluster(ClusterModels(fusion.model(stats)), TURNS)


def make_recording_metadata(name):
    """Return the state and the timeline of a recording that has no file."""
    state = RecordingState(RecordingKey(Path(name), ""), Path(), "", b"", name)
    return state, sid.Timeline(name, (), RECORDING_SECONDS)


def get_chapter_speaker(chapter_name):
    """Return the speaker id of a LibriSpeech chapter name, such as 84 for ``84-121123``."""
    return chapter_name.split("-")[0]


def fill_index(index, clusters, name_prefix, recording_count, clusters_per_recording):
    """Insert recordings in one transaction, without linking their clusters."""
    clusters = cycle(clusters)
    with open_store(index.path, write=True) as store:
        for recording_index in range(recording_count):
            recording_id = store.insert_recording(
                *make_recording_metadata(f"{name_prefix}-{recording_index}")
            )
            for _ in range(clusters_per_recording):
                speaker_id = store.insert_speaker()
                store.insert_cluster(sid.load().fusion, recording_id, speaker_id, next(clusters))


def print_linking_accuracy(index, chapter_names):
    """Print how many same-speaker and different-speaker chapter pairs share a label."""
    labels = {
        timeline.file: speaker.label
        for speaker in index.list_speakers()
        for timeline in index.find(speaker.label)
    }
    pairs = list(combinations(chapter_names, 2))
    is_target = np.array(
        [get_chapter_speaker(first) == get_chapter_speaker(second) for first, second in pairs]
    )
    is_linked = np.array([labels[first] == labels[second] for first, second in pairs])
    for description, mask in ("one reader", is_target), ("two readers", ~is_target):
        result = f"{is_linked[mask].sum()} of {mask.sum():,}"
        print_row(f"Pairs of chapters of {description} that share a label", result)


def print_search_accuracy(index, database, chapter_names, description, far=0.01):
    """Search for each enrolled speaker, and print the hits, false matches and median time."""
    hit_count = false_search_count = 0
    seconds, cpu_seconds = [], []
    readers = [speaker.name for speaker in database.speakers()]
    for reader in readers:
        start, cpu_start = time.perf_counter(), time.process_time()
        matches = index.find(reader, database, far=far)
        is_correct = [get_chapter_speaker(match.file) == reader for match in matches]
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(time.process_time() - cpu_start)
        hit_count += sum(is_correct)
        false_search_count += not all(is_correct)
    print_row(f"{description}: chapters found", f"{hit_count} of {len(chapter_names)}")
    print_row(
        f"{description}: searches with a false match", f"{false_search_count} of {len(readers)}"
    )
    timing = f"{np.median(seconds):.2f} s ({np.median(cpu_seconds):.2f} s of CPU)"
    print_row(f"{description}: median search", timing)


def print_command_time(index, database, speaker):
    """Print the time and peak memory of ``speakerid find --index`` in a new process."""
    options = "--index", index.path, "--db", database.path
    seconds, megabytes = measure_command(*COMMAND, "find", speaker, *options, statuses=(0, 1))
    print_row("1,000 hours: the command, with startup", f"{seconds:.2f} s, {megabytes:.0f} MB")


def print_frequent_speaker_time(index, database, speaker, cluster):
    """Add 500 recordings with the `cluster` of `speaker`, and print the CPU time of a search."""
    fill_index(index, [cluster], f"{speaker}-copy", recording_count=500, clusters_per_recording=1)
    cpu_start = time.process_time()
    match_count = len(index.find(speaker, database))
    cpu_seconds = time.process_time() - cpu_start
    print_row(f"1,000 hours: a search with {match_count} matches", f"{cpu_seconds:.2f} s of CPU")


def benchmark_archive():
    """Measure linking and search on a small index, then search on 1,000 hours."""
    chapters_by_reader = defaultdict(list)
    for directory in sorted((get_speech_directory() / "dev/enroll").iterdir()):
        chapters_by_reader[get_chapter_speaker(directory.name)].append(directory)
    indexed_readers = list(chapters_by_reader)[::2]
    chapters = [path for reader in indexed_readers for path in chapters_by_reader[reader][1:]]
    chapter_names = [chapter.name for chapter in chapters]
    distractor_directories = sorted((get_speech_directory() / "voices/enroll").iterdir())[
        :DISTRACTOR_SPEAKER_COUNT
    ]

    with tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as directory:
        database = sid.SpeakerDatabase(Path(directory, "readers.db"))
        enrollments = {reader: paths[0] for reader, paths in chapters_by_reader.items()}
        database.enroll_all(enrollments, force=True)
        index = ArchiveIndex(Path(directory, "archive.db"))
        with open_store(index.path, write=True, create=True) as store:
            store.create_tables(database.system)
        updater = Updater(index.path, database.system)
        clusters = list(Workers().map(build_cluster, chapters))
        for name, cluster in zip(chapter_names, clusters, strict=True):
            updater.store_recording(*make_recording_metadata(name), [cluster])

        print_header("measurement", "result")
        print_linking_accuracy(index, chapter_names)
        print_search_accuracy(index, database, chapter_names, f"{len(chapters)} clusters")

        distractor_clusters = list(Workers().map(build_cluster, distractor_directories))
        fill_index(index, distractor_clusters, "filler", RECORDING_COUNT, CLUSTERS_PER_RECORDING)
        print_search_accuracy(index, database, chapter_names, "1,000 hours")
        print_search_accuracy(index, database, chapter_names, "1,000 hours at far=0.5", far=0.5)
        print_row("1,000 hours: size, without parts", f"{index.path.stat().st_size / 1e6:,.0f} MB")
        print_command_time(index, database, indexed_readers[0])
        print_frequent_speaker_time(index, database, indexed_readers[0], clusters[0])


if __name__ == "__main__":
    run_benchmarks({"archive": benchmark_archive})
