"""Frontend speed against Kaldi and librosa on one core, from WAV files to MFCCs with deltas.

    SPEAKERID_TEST_DATA=DIRECTORY python benchmarks/frontend.py [kaldi] [librosa]

Kaldi's programs are looked up on the PATH. Without the test data, synthetic speech is used.
"""

from contextlib import suppress
from functools import cache, partial

import numpy as np
import soundfile
from common import (
    HAS_KALDI,
    TARGET_COLUMNS,
    WORK_DIRECTORY,
    list_background_clips,
    measure_interleaved,
    prepare_background,
    print_row,
    print_target,
    run_benchmarks,
    run_kaldi,
)
from threadpoolctl import threadpool_limits
lazy import librosa

import speakerid as sid

RATE = 16_000
N_LONG_FILES, N_SHORT_FILES = 100, 1000
FRONTENDS = {
    "MFCCs alone": sid.Frontend(normalization="none").read_unprocessed,
    "Default frontend, with VAD": sid.Frontend().read,
}
# The required and the goal speedup over Kaldi.
TARGETS = {
    ("MFCCs alone", "10 s"): {"required": 3, "goal": 5},
    ("MFCCs alone", "0.5 s"): {"required": 2, "goal": 3},
    ("Default frontend, with VAD", "10 s"): {"required": 2, "goal": 3},
    ("Default frontend, with VAD", "0.5 s"): {"required": 1, "goal": 2},
}


@cache
def prepare_wav_files():
    """Write the 0.5 s WAV excerpts, and return the paths of the files by duration label."""
    clips = list_background_clips()
    long_paths = clips[:: max(len(clips) // N_LONG_FILES, 1)][:N_LONG_FILES]
    directory = WORK_DIRECTORY / f"short-{prepare_background().name}"
    directory.mkdir(exist_ok=True)
    short_paths = []
    for clip in long_paths:
        samples, _ = soundfile.read(clip, dtype="int16")
        for index in range(N_SHORT_FILES // N_LONG_FILES):
            short_paths.append(directory / f"{len(short_paths)}.wav")
            excerpt = np.resize(samples, 10 * RATE)[index * RATE // 2 :][: RATE // 2]
            soundfile.write(short_paths[-1], excerpt, RATE)
    return {"10 s": long_paths, "0.5 s": short_paths}


def extract_with_speakerid(read_frames, paths):
    """Call `read_frames` on each of `paths`, skipping files without speech."""
    for path in paths:
        with suppress(sid.AudioError):  # A 0.5 s excerpt may contain no speech.
            read_frames(path)


def extract_with_kaldi(scp_path):
    """Compute MFCCs and deltas with Kaldi for the files listed in `scp_path`."""
    archive = f"ark:{WORK_DIRECTORY / 'cepstra.ark'}"
    options = "--num-ceps=20", "--num-mel-bins=40", "--dither=0"
    run_kaldi("compute-mfcc-feats", *options, f"scp:{scp_path}", archive)
    run_kaldi("add-deltas", archive, "ark:/dev/null")


def extract_with_librosa(paths):
    """Compute MFCCs and deltas with librosa for each of `paths`."""
    framing = {"n_fft": 512, "win_length": 400, "hop_length": 160, "window": "hamming"}
    for path in paths:
        samples, rate = soundfile.read(path, dtype="float32")
        cepstra = librosa.feature.mfcc(y=samples, sr=rate, n_mfcc=20, n_mels=40, **framing)
        deltas = [librosa.feature.delta(cepstra, width=5, order=order) for order in (1, 2)]
        np.vstack([cepstra, *deltas])


def time_frontends(paths, extract_reference):
    """Time `FRONTENDS` and `extract_reference`; return ``(seconds by name, reference seconds)``."""
    calls = [partial(extract_with_speakerid, read, paths) for read in FRONTENDS.values()]
    with threadpool_limits(1):
        *seconds, reference_seconds = measure_interleaved(*calls, extract_reference, rounds=3)
    return dict(zip(FRONTENDS, seconds, strict=True)), reference_seconds


def print_target_rows():
    """Print the frontend's rows of the speed table."""
    if not HAS_KALDI:
        return print_row("The frontend is skipped: Kaldi is not on the PATH")
    for duration, paths in prepare_wav_files().items():
        scp_path = WORK_DIRECTORY / "wav.scp"
        scp_path.write_text("".join(f"{index} {path}\n" for index, path in enumerate(paths)))
        seconds, kaldi_seconds = time_frontends(paths, partial(extract_with_kaldi, scp_path))
        for name in FRONTENDS:
            workload = f"{name}, {len(paths):,} files of {duration}, one core: Kaldi"
            print_target(workload, seconds[name], kaldi_seconds, **TARGETS[name, duration])


def print_librosa_rows():
    """Print the time of each of `FRONTENDS` and its speedup over librosa."""
    for duration, paths in prepare_wav_files().items():
        seconds, librosa_seconds = time_frontends(paths, partial(extract_with_librosa, paths))
        for name in FRONTENDS:
            print_row(
                f"{name}, {len(paths):,} files of {duration}, one core: librosa",
                f"{seconds[name]:.3g} s",
                f"{librosa_seconds:.3g} s",
                f"{librosa_seconds / seconds[name]:.2f}x",
            )


if __name__ == "__main__":
    run_benchmarks({"kaldi": print_target_rows, "librosa": print_librosa_rows}, TARGET_COLUMNS)
