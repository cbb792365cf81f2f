"""The latency in a running process of verifying one clip, and of identifying among many speakers.

SPEAKERID_TEST_DATA=DIRECTORY python benchmarks/latency.py [clip] [identify]
"""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import soundfile
from common import (
    COMMAND,
    TIMING_COLUMNS,
    WORK_DIRECTORY,
    measure_command,
    measure_interleaved,
    measure_seconds,
    prepare_wav_directory,
    print_row,
    print_timing,
    run_benchmarks,
)
from embeddings import get_campplus_path

import speakerid as sid
from speakerid.data.recordings import Catalog
from speakerid.formats.transactions import open_transaction
from speakerid.parallel import limit_blas_threads
from speakerid.scoring.packing import pack_model
from speakerid.streams.network import Network

REAL_SPEAKER_COUNT = 10
CLIP_SECONDS = 4


def create_database(speaker_count):
    """Create a database of ten real speakers, padded to `speaker_count` with synthetic models.

    Each synthetic model is a circular shift of the first speaker's vectors.
    """
    models = Catalog(sid.read_recordings(prepare_wav_directory("dev/enroll"))).models()
    path = WORK_DIRECTORY / f"{speaker_count}.db"
    path.unlink(missing_ok=True)
    database = sid.SpeakerDatabase(path)
    names = list(models)[::17][:REAL_SPEAKER_COUNT]
    with warnings.catch_warnings(action="ignore"):
        database.enroll_all({name: models[name] for name in names})
    gallery = database.gallery()
    with open_transaction(path, write=True) as transaction:
        tables, model = transaction.open_tables(layout=None), gallery.models[:1]
        recording = tables.list_recordings(gallery.names[0])[0]
        for index in range(REAL_SPEAKER_COUNT, speaker_count):
            vectors = tuple(np.roll(vector, index) for vector in model.vectors)
            tables.put_recording(f"copy {index}", recording, b"")
            tables.put_speaker_model(f"copy {index}", pack_model(replace(model, vectors=vectors)))
    return database


def list_clips():
    """Return every 130th clip of the development test set."""
    return sorted(prepare_wav_directory("dev/test").iterdir())[::130]


def measure_verification():
    """Print the single-core time to verify a clip, against CAM++ and against real time."""
    database, network = create_database(REAL_SPEAKER_COUNT), Network.open(get_campplus_path())
    verify = partial(database.verify, database.speakers()[0].name)

    def embed_file(path):
        return network.embed(*soundfile.read(path, dtype="float32"))

    with limit_blas_threads():
        timings = [
            measure_interleaved(partial(verify, path), partial(embed_file, path))
            for path in list_clips()
        ]
    seconds, network_seconds = np.mean(timings, axis=0)
    workload = "Verifying a 4 s clip, one core: CAM++ in sherpa-onnx"
    print_timing(workload, "4x, goal 10x", seconds, network_seconds)
    print_timing("The same: real time", "300x", seconds, CLIP_SECONDS)


def measure_identification():
    """Print the time and memory to identify a clip among 10,000 speakers, against 10."""
    small_database, large_database = create_database(10), create_database(10_000)
    clip = list_clips()[0]
    large_seconds, small_seconds = (
        measure_seconds(partial(database.identify, clip), 20)
        for database in (large_database, small_database)
    )
    workload, ratio = "`identify` among 10,000: among 10", large_seconds / small_seconds
    print_timing(workload, "at most 20x", large_seconds, small_seconds, ratio)
    _, megabytes = measure_command(
        *COMMAND, "identify", clip, "--db", large_database.path, statuses=(0, 1)
    )
    print_row("Its memory, as a whole process", "under 2,000 MB", f"{megabytes:.0f} MB", "", "")
    large_database.path.unlink()


if __name__ == "__main__":
    benchmarks = {"clip": measure_verification, "identify": measure_identification}
    run_benchmarks(benchmarks, TIMING_COLUMNS)
