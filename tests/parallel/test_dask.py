"""Training and scoring on a Dask scheduler and two worker processes, on the loopback interface."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from conftest import compute_checksum

import speakerid as sid
from speakerid.parallel import dask as cluster

distributed = pytest.importorskip("distributed")
OPTIONS = {"frontends": [{}, {"high": 3900}], "n_components": 8}
# Dask's sampling profiler and event loop monitor would use CPU time even in idle processes.
DASK_VARIABLES = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
}


def find_unused_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"tcp://127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture(scope="module")
def dask():
    """Yield the scheduler's address, a client, and a function that starts one more worker."""
    address = find_unused_address()
    with ExitStack() as stack:

        def start_dask_process(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, "--no-dashboard"]
            process = stack.enter_context(
                subprocess.Popen(
                    command, stderr=subprocess.DEVNULL, env=os.environ | DASK_VARIABLES
                )
            )
            stack.callback(process.kill)
            return process

        def add_worker():
            worker_count = len(client.nthreads())
            process = start_dask_process(
                "worker", address, "--nthreads", "1", "--no-nanny", *loopback_options
            )
            client.wait_for_workers(worker_count + 1, 60)
            return process

        loopback_options = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"
        start_dask_process("scheduler", "--port", address.split(":")[-1], *loopback_options)
        client = stack.enter_context(distributed.Client(address, timeout=60, set_as_default=False))
        add_worker()
        yield address, client, add_worker


def test_cluster_model_equals_local_model_even_if_a_worker_dies(
    dask, small_corpus, small_shards, monkeypatch
):
    address, client, add_worker = dask
    local_system = sid.train(small_corpus, **OPTIONS)
    assert local_system.score_kind == "normalized"  # The cohort stage also runs.
    expected = compute_checksum(local_system)
    killed_worker = add_worker()
    assert compute_checksum(sid.train(small_corpus, scheduler=client, **OPTIONS)) == expected

    futures, original_submit = [], distributed.Client.submit

    def submit_and_kill(*arguments, **options):
        futures.append(original_submit(*arguments, **options))
        if len(futures) == 30:
            killed_worker.kill()
        return futures[-1]

    monkeypatch.setattr(distributed.Client, "submit", submit_and_kill)
    assert compute_checksum(sid.train(small_corpus, scheduler=address, **OPTIONS)) == expected
    assert killed_worker.poll() is not None and len(client.nthreads()) == 1


def test_cluster_scores_equal_local_scores(
    dask, cli, trial_arguments, model_path, calibrated_system, split, tmp_path
):
    result = cli(
        "score",
        *trial_arguments,
        "--model",
        model_path,
        "--out",
        tmp_path / "s",
        "--scheduler",
        dask[0],
    )
    expected = calibrated_system.score(split.trials, enroll=split.enroll, test=split.test)
    assert result.status == 0
    assert np.array_equal(sid.read_scores(tmp_path / "s").values, expected.values)


def test_inaccessible_audio_error_names_the_worker(dask, background_corpus, tmp_path, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("needs /proc, where one path differs between processes")
    monkeypatch.chdir(background_corpus)
    with pytest.raises(sid.SpeakerIdError, match=r"worker at .* cannot access .*shared storage"):
        sid.train("/proc/self/cwd", scheduler=dask[1])


def test_unreachable_scheduler_reports_its_cause(cli, background_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.5)
    result = cli(
        "train", background_corpus, "--out", tmp_path / "m", "--scheduler", find_unused_address()
    )
    assert result.status == 2 and "cannot connect to a Dask scheduler" in result.err
