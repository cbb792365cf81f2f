"""Test data, timers and Markdown table output for the benchmarks.

SPEAKERID_TEST_DATA names the speech corpus. Its WAV conversions are cached in build/benchmarks.
"""

import io
import os
import shutil
import subprocess
import sys
import threading
import time
import timeit
import zlib
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import soundfile
import soxr

import speakerid as sid
from speakerid.data.synthetic import write_corpus
from speakerid.parallel import Workers

ROOT = Path(__file__).resolve().parents[1]
WORK_DIRECTORY = ROOT / "build" / "benchmarks"
CORE_COUNT = Workers().jobs
TIMING_COLUMNS = "workload: reference", "target", "speakerid", "reference", "ratio"
TARGET_COLUMNS = "workload", "speakerid", "reference", "ratio", "required", "goal", "met"
HAS_KALDI = bool(shutil.which("gmm-global-acc-stats"))
HAS_SPEECH = bool(os.environ.get("SPEAKERID_TEST_DATA"))
COMMAND = [sys.executable, "-m", "speakerid"]
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)


class MissingTestData(Exception):
    """SPEAKERID_TEST_DATA is not set."""


def get_speech_directory():
    """Return the directory of the speech corpus, or raise `MissingTestData`."""
    if not HAS_SPEECH:
        raise MissingTestData
    return Path(os.environ["SPEAKERID_TEST_DATA"], "speech").resolve()


def encode_and_decode(samples, rate, **encoder_options):
    """Pass samples through a libsndfile codec and return ``(samples, rate)``."""
    encoded = io.BytesIO()
    soundfile.write(encoded, samples, rate, **encoder_options)
    return soundfile.read(io.BytesIO(encoded.getvalue()))


def apply_gsm(samples, rate, _rng):
    """Apply the GSM 06.10 codec at 8 kHz."""
    narrowband = soxr.resample(samples, rate, 8000).clip(-1, 1)
    return encode_and_decode(narrowband, 8000, format="WAV", subtype="GSM610")


def apply_mp3(samples, rate, _rng):
    """Apply MP3 compression at 16 kbit/s."""
    return encode_and_decode(
        samples, rate, format="MP3", bitrate_mode="CONSTANT", compression_level=0.94
    )


def apply_echoes(samples, rate, rng):
    """Add three echoes, 80 to 250 ms apart."""
    delay, gain = int(rng.uniform(0.08, 0.25) * rate), rng.uniform(0.3, 0.5)
    taps = [np.pad(samples, (tap * delay, 0))[: len(samples)] * gain**tap for tap in range(4)]
    return sum(taps) / 2, rate


def crop_randomly(samples, rate, rng):
    """Return a random 1.5 s excerpt."""
    length = int(1.5 * rate)
    start = rng.integers(len(samples) - length)
    return samples[start : start + length], rate


CHANNELS = {
    "clean": lambda samples, rate, _rng: (samples, rate),
    "gsm": apply_gsm,
    "mp3": apply_mp3,
    "echoes": apply_echoes,
    "short": crop_randomly,
}


def prepare_wav_directory(name, condition="clean"):
    """Return a directory of the corpus, such as dev/test, as WAV files in a channel condition.

    `condition` is a key of `CHANNELS` or a condition of the corpus's degrade.py.
    """
    source, directory = get_speech_directory() / name, WORK_DIRECTORY / condition / name
    if directory.exists():
        return directory
    partial_directory = WORK_DIRECTORY / "partial"
    shutil.rmtree(partial_directory, ignore_errors=True)
    if condition in CHANNELS:
        for path in sorted([*source.rglob("*.opus"), *source.rglob("*.wav")]):
            rng = np.random.default_rng(zlib.crc32(path.name.encode()))
            samples, rate = CHANNELS[condition](*soundfile.read(path), rng)
            destination = partial_directory / path.relative_to(source).with_suffix(".wav")
            destination.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(destination, samples.clip(-1, 1), rate)
    else:
        script = get_speech_directory() / "degrade.py"
        measure_command(sys.executable, script, condition, source, partial_directory)
    directory.parent.mkdir(parents=True, exist_ok=True)
    partial_directory.rename(directory)
    return directory


def prepare_background():
    """Return the background set as WAV files, or a synthetic set of equal size if it is absent."""
    if HAS_SPEECH:
        return prepare_wav_directory("background")
    directory = WORK_DIRECTORY / "synthetic"
    if not directory.exists():
        size = {"speakers": 250, "sessions": 1, "clips": 3, "seconds": 10.3}
        write_corpus(WORK_DIRECTORY / "partial-synthetic", seed=0, **size).rename(directory)
    return directory


def list_background_clips():
    return sorted(prepare_background().rglob("*.wav"))


@cache
def load_background_frames():
    """Return the features of the background set, shaped (n_frames, 60)."""
    read_frames = sid.Frontend(speech_range=45).read
    return np.concatenate(list(Workers().map(read_frames, list_background_clips())))


def score_dev_trials(system, test="clean", enroll="clean", **options):
    """Score the dev trials, with the `test` and `enroll` recordings in those conditions."""
    return system.score(
        sid.read_trials(get_speech_directory() / "dev-trials.txt"),
        enroll=prepare_wav_directory("dev/enroll", enroll),
        test=prepare_wav_directory("dev/test", test),
        **options,
    )


def measure_seconds(function, repeat=3):
    """Return the minimum wall-clock time of `repeat` calls."""
    return min(timeit.repeat(function, number=1, repeat=repeat))


def measure_interleaved(*functions, rounds=5):
    """Return each function's minimum time. Calls alternate, so that load affects all equally."""
    times = [[measure_seconds(function, 1) for function in functions] for _ in range(rounds)]
    return np.min(times, axis=0)


def run_kaldi(*command):
    """Run a Kaldi program on one BLAS thread: parallel jobs with more are six times slower."""
    environment = os.environ | SINGLE_THREAD_ENVIRONMENT
    subprocess.run(command, env=environment, check=True, capture_output=True)


def get_memory_megabytes(pid):
    """Return the larger of a process's peak RSS and the current PSS of it and its children."""

    def read_field(process_id, file_name, field):
        text = Path(f"/proc/{process_id}/{file_name}").read_text()
        return int(text.split(field)[1].split()[0]) / 1024

    peak = read_field(pid, "status", "VmHWM:")
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    if not children:
        return peak
    total = sum(read_field(process_id, "smaps_rollup", "Pss:") for process_id in [pid, *children])
    return max(peak, total)


def measure_command(*command, statuses=(0,)):
    """Run a command and return its wall-clock seconds and peak memory in MB.

    Exits with the command's standard error if its exit status is not in `statuses`.
    """
    start = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    error_output, peak_megabytes = [], 0
    reader = threading.Thread(target=lambda: error_output.append(process.stderr.read()))
    reader.start()
    while reader.is_alive():
        with suppress(OSError, IndexError):  # The process may exit between two reads.
            peak_megabytes = max(peak_megabytes, get_memory_megabytes(process.pid))
        reader.join(0.1)
    if process.wait() not in statuses:
        sys.exit(error_output[0].decode())
    return time.perf_counter() - start, peak_megabytes


def print_header(*column_names):
    print(f"\n| {' | '.join(column_names)} |\n{'|---' * len(column_names)}|")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_timing(workload, target, seconds, reference_seconds, ratio=None):
    """Print a row of `TIMING_COLUMNS`. `ratio` defaults to the speedup over the reference."""
    ratio = ratio or reference_seconds / seconds
    print_row(workload, target, f"{seconds:.3g} s", f"{reference_seconds:.3g} s", f"{ratio:.2f}x")


def print_target(workload, seconds, reference_seconds, *, required, goal, is_overhead=False):
    """Print a row of `TARGET_COLUMNS`.

    The ratio is the speedup over the reference, and `required` is its minimum. With `is_overhead`,
    it is ``seconds / reference_seconds``, and `required` is its maximum.
    """
    ratio = seconds / reference_seconds if is_overhead else reference_seconds / seconds
    is_met = ratio <= required if is_overhead else ratio >= required
    print_row(
        workload,
        f"{seconds:.3g} s",
        f"{reference_seconds:.3g} s",
        f"{ratio:.2f}x",
        f"at most {required:g}x" if is_overhead else f"{required:g}x",
        f"{goal:g}x",
        "yes" if is_met else "NO",
    )


def print_parallel_speedup(function, rounds=5):
    """Time ``function(jobs=2)`` against ``function(jobs=1)``."""
    if CORE_COUNT > 1:
        calls = partial(function, jobs=2), partial(function, jobs=1)
        times = measure_interleaved(*calls, rounds=rounds)
        print_timing("The same on two cores: one core", "1.7x, goal 1.9x", *times)


def run_benchmarks(benchmarks, column_names=()):
    """Print a table header, then run the `benchmarks` named on the command line, or all of them."""
    if unknown_names := [name for name in sys.argv[1:] if name not in benchmarks]:
        sys.exit(f"unknown benchmark {unknown_names[0]!r}; expected one of {', '.join(benchmarks)}")
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    if column_names:
        print_header(*column_names)
    for name in sys.argv[1:] or benchmarks:
        try:
            benchmarks[name]()
        except MissingTestData:
            print_row(f"`{name}` is skipped: SPEAKERID_TEST_DATA is not set")
