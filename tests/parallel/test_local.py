import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from speakerid.parallel import Workers

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.fixture
def may_fork(monkeypatch):
    monkeypatch.setattr(Workers, "may_fork", True)


@pytest.mark.parametrize("fork", [False, True])
@pytest.mark.parametrize("count", [0, 1, 17, 200])
def test_results_keep_their_order(may_fork, count, fork):
    squares = Workers(3).map(lambda n: n * n, range(count), batch=7, fork=fork)
    assert list(squares) == [n * n for n in range(count)]


@pytest.mark.parametrize("fork", [False, True])
def test_exception_propagates_to_the_caller(may_fork, fork):
    with pytest.raises(ZeroDivisionError):
        list(Workers(2).map(lambda n: 1 / (n - 30), range(40), fork=fork))


def test_no_fork_while_another_thread_runs(may_fork):
    done = threading.Event()
    other_thread = threading.Thread(target=done.wait)
    other_thread.start()
    pids = set(Workers(2).map(lambda _: os.getpid(), range(40), fork=True))
    done.set()
    other_thread.join()
    assert pids == {os.getpid()}


def test_script_with_polars_and_no_main_guard_runs_in_spawned_processes(tmp_path):
    """In a forked child, Polars would deadlock waiting for its parent's threads."""
    (script := tmp_path / "script.py").write_text("""
import os, polars as pl
from speakerid.parallel import local as parallel
parallel.MIN_SECONDS_TO_SPAWN = 0
table = pl.DataFrame({"n": range(100_000)})
def count_groups(size):
    return table.group_by(pl.col("n") % size).len().height, os.getpid()
count_groups(3)
counts, pids = zip(*parallel.Workers(2).map(count_groups, range(1, 41), fork=True))
print(sum(counts), len(set(pids)) > 1)
""")
    assert subprocess.check_output([sys.executable, script], timeout=120).strip() == b"820 True"


def test_unpicklable_function_runs_in_threads(monkeypatch):
    monkeypatch.setattr("speakerid.parallel.local.MIN_SECONDS_TO_SPAWN", -1)
    lock = threading.Lock()
    pids = set(Workers(2).map(lambda _: lock and os.getpid(), range(40), fork=True))
    assert pids == {os.getpid()}


def test_exception_propagates_from_a_spawned_process(monkeypatch):
    monkeypatch.setattr("speakerid.parallel.local.MIN_SECONDS_TO_SPAWN", -1)
    with pytest.raises(ZeroDivisionError):
        list(Workers(2).map(lambda n: 1 / (n - 30), range(40), fork=True))


def is_running(pid):
    status_path = Path(f"/proc/{pid}/status")
    return status_path.exists() and "zombie" not in status_path.read_text()


@linux_only
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("forks", [False, True])
def test_workers_exit_with_their_parent(signal_number, forks):
    script = f"""
import os, signal, time
from speakerid.parallel import local as parallel
Workers, parallel.MIN_SECONDS_TO_SPAWN = parallel.Workers, 0
Workers.may_fork = {forks}
signal.signal(signal.SIGINT, signal.default_int_handler)
for pid in Workers(2).map(lambda _: time.sleep(0.05) or os.getpid(), range(10_000), fork=True):
    print(pid, flush=True)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        child_pids = {int(parent.stdout.readline()) for _ in range(20)} - {parent.pid}
        parent.send_signal(signal_number)
    deadline = time.monotonic() + 20
    while any(map(is_running, child_pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert child_pids and not any(map(is_running, child_pids))
