"""The server's throughput against the library's, and its latency while long uploads run.

SPEAKERID_TEST_DATA=DIRECTORY python benchmarks/server.py

The database has 100 speakers, and the clips are 4 s long. The clients share the cores with the
server.
"""

import io
import json
import os
import re
import statistics
import subprocess
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import batched, chain

import numpy as np
import soundfile
from common import (
    COMMAND,
    CORE_COUNT,
    WORK_DIRECTORY,
    measure_interleaved,
    prepare_background,
    prepare_wav_directory,
    print_header,
    print_row,
    run_benchmarks,
)

import speakerid as sid
from speakerid.parallel import limit_blas_threads

SPEAKER_COUNT = 100
CLIP_COUNT = 160
CLIENT_COUNT = 8
LATENCY_CLIP_COUNT = 40
LONG_UPLOAD_SECONDS = 600
TOKEN = "benchmark"
HEADERS = {"Authorization": f"Bearer {TOKEN}"}


def create_database():
    """Enroll `SPEAKER_COUNT` background speakers with one clip each."""
    path = WORK_DIRECTORY / "server.db"
    path.unlink(missing_ok=True)
    database = sid.SpeakerDatabase(path)
    directories = sorted(prepare_background().iterdir())[:SPEAKER_COUNT]
    first_clips = {directory.name: min(directory.rglob("*.wav")) for directory in directories}
    with warnings.catch_warnings(action="ignore"):  # One clip is less than the recommended speech.
        database.enroll_all(first_clips)
    return database


def create_long_upload():
    """Return the bytes of a multi-speaker WAV file of `LONG_UPLOAD_SECONDS`."""
    chunks, rate = [], 16_000
    for path in sorted(prepare_background().rglob("*.wav")):
        chunks.append(soundfile.read(path, dtype="int16")[0])
        if sum(map(len, chunks)) >= LONG_UPLOAD_SECONDS * rate:
            break
    buffer = io.BytesIO()
    soundfile.write(buffer, np.concatenate(chunks), rate, format="WAV")
    return buffer.getvalue()


@contextmanager
def run_server(database_path):
    """Run `speakerid serve`, and yield its host and port."""
    command = [*COMMAND, "serve", "--db", database_path, "--port", "0"]
    environment = os.environ | {"SPEAKERID_TOKEN": TOKEN}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://([^/]+)", process.stdout.readline())[1]
        finally:
            process.terminate()


def post_audio(connection, path, audio):
    """POST the `audio` bytes to `path`, and return the decoded JSON response."""
    connection.request("POST", path, audio, HEADERS)
    response = connection.getresponse()
    body = json.load(response)
    assert response.status == 200, body
    return body


def identify_in_process(database, clips):
    """Return the identified speaker of each clip, calling the library on all cores."""
    with limit_blas_threads(), ThreadPoolExecutor(CORE_COUNT) as pool:
        return [result.speaker for result in pool.map(database.identify, clips)]


def identify_over_http(address, clips):
    """Return the identified speaker of each clip, using `CLIENT_COUNT` concurrent clients."""

    def run_client(batch):
        with closing(HTTPConnection(address)) as connection:
            return [post_audio(connection, "/identify", clip)["speaker"] for clip in batch]

    batches = batched(clips, len(clips) // CLIENT_COUNT, strict=False)
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        return list(chain.from_iterable(pool.map(run_client, batches)))


def measure_latencies(address, clips, pause_seconds=0.1):
    """Return the latency of each ``/identify`` request, in seconds.

    Waiting `pause_seconds` between requests samples all stages of a concurrent long job.
    """
    latencies = []
    with closing(HTTPConnection(address)) as connection:
        for clip in clips[:LATENCY_CLIP_COUNT]:
            time.sleep(pause_seconds)
            start_time = time.perf_counter()
            post_audio(connection, "/identify", clip)
            latencies.append(time.perf_counter() - start_time)
    return latencies


@contextmanager
def run_long_uploads(address, path, audio):
    """Repeat the upload in two background clients. Yield after each has completed it once."""
    stop_event, warmup_barrier = threading.Event(), threading.Barrier(3, timeout=600)

    def run_client():
        with closing(HTTPConnection(address)) as connection:
            post_audio(connection, path, audio)
            warmup_barrier.wait()
            while not stop_event.is_set():
                post_audio(connection, path, audio)

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(run_client) for _ in range(2)]
        try:
            warmup_barrier.wait()
            yield
        finally:
            stop_event.set()
    for future in futures:
        future.result()


def abandon_uploads(address, path, audio):
    """Send three uploads, and disconnect a second later."""
    connections = [HTTPConnection(address) for _ in range(3)]
    for connection in connections:
        connection.request("POST", path, audio, HEADERS)
    time.sleep(1)
    for connection in connections:
        connection.close()


def print_latency(condition, latencies, idle_latencies):
    """Print the median and maximum of `latencies`, and the ratio to the idle median."""
    median, idle_median = statistics.median(latencies), statistics.median(idle_latencies)
    measured = f"{1000 * median:.0f} ms, at most {1000 * max(latencies):.0f} ms"
    cells = measured, f"{1000 * idle_median:.0f} ms", f"{median / idle_median:.2f}x"
    print_row(f"Median latency {condition}: when idle", "at most 5x", *cells)


def benchmark_server():
    """Compare the server's throughput with the library's, and measure latency under load."""
    paths = sorted(prepare_wav_directory("dev/test").iterdir())[:CLIP_COUNT]
    clips = [path.read_bytes() for path in paths]
    database, long_audio = create_database(), create_long_upload()
    print_header(
        f"`identify` on {CORE_COUNT} cores: reference", "target", "server", "reference", "ratio"
    )
    with run_server(database.path) as address:
        run_over_http = partial(identify_over_http, address, clips)
        run_in_process = partial(identify_in_process, database, clips)
        assert run_over_http() == run_in_process()
        server_rate, library_rate = CLIP_COUNT / measure_interleaved(
            run_over_http, run_in_process, rounds=2
        )
        cells = f"{server_rate:.0f}", f"{library_rate:.0f}", f"{server_rate / library_rate:.2f}x"
        print_row("Clips per second: the library", "0.8x", *cells)

        idle_latencies = measure_latencies(address, clips)
        with run_long_uploads(address, "/diarize", long_audio):
            latencies = measure_latencies(address, clips)
        print_latency("during two ten-minute `diarize` uploads", latencies, idle_latencies)
        abandon_uploads(address, "/identify", long_audio)
        latencies = measure_latencies(address, clips[:5], pause_seconds=0)
        print_latency("after three abandoned uploads", latencies, idle_latencies)
    database.path.unlink()


if __name__ == "__main__":
    run_benchmarks({"server": benchmark_server})
