"""The time of whole commands: the first after installation, which compile, and a later `verify`.

python benchmarks/startup.py [first] [verify]
"""

import compileall
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from common import (
    COMMAND,
    ROOT,
    TARGET_COLUMNS,
    list_background_clips,
    measure_command,
    measure_interleaved,
    print_target,
    run_benchmarks,
)

REFERENCE_IMPORTS = "from librosa.feature import mfcc; import sklearn.mixture"


def time_enroll_and_identify(cache_directory, database_path):
    """Return the seconds of `enroll` plus `identify`, with the numba cache in `cache_directory`."""
    command = "env", f"NUMBA_CACHE_DIR={cache_directory}", *COMMAND
    enrollment_clip, test_clip = list_background_clips()[:2]
    database_option = "--db", database_path
    enroll_seconds, _ = measure_command(
        *command, "enroll", enrollment_clip, "--name", "ann", *database_option
    )
    identify_seconds, _ = measure_command(
        *command, "identify", test_clip, *database_option, statuses=(0, 1)
    )
    return enroll_seconds + identify_seconds


def print_target_rows():
    """Compare a run with an empty kernel cache to the fastest of three later runs."""
    compileall.compile_dir(ROOT / "speakerid", quiet=1)  # As pip does on installation.
    with TemporaryDirectory() as directory:
        first_seconds, *later_seconds = (
            time_enroll_and_identify(directory, Path(directory, f"{run}.db")) for run in range(4)
        )
    workload = "The first `enroll` and `identify` after installing, over the second"
    print_target(workload, first_seconds, min(later_seconds), required=5, goal=2, is_overhead=True)


def compare_verify_process():
    """Time a `verify` process against a process that only runs `REFERENCE_IMPORTS`."""
    compileall.compile_dir(ROOT / "speakerid", quiet=1)
    enrollment_clip, test_clip = list_background_clips()[:2]
    with TemporaryDirectory() as directory:
        database_option = "--db", Path(directory, "speakers.db")
        measure_command(*COMMAND, "enroll", enrollment_clip, "--name", "ann", *database_option)
        times = measure_interleaved(
            partial(
                measure_command,
                *COMMAND,
                "verify",
                "ann",
                test_clip,
                *database_option,
                statuses=(0, 1),
            ),
            partial(measure_command, sys.executable, "-c", REFERENCE_IMPORTS),
        )
    workload = "A `verify` process, over importing librosa's MFCC and `sklearn.mixture`"
    print_target(workload, *times, required=0.25, goal=0.15, is_overhead=True)


if __name__ == "__main__":
    run_benchmarks({"first": print_target_rows, "verify": compare_verify_process}, TARGET_COLUMNS)
