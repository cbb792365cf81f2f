"""Scheduling: long uploads run in worker processes, and a disconnect cancels the work."""

import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
from serving import (
    TIMEOUT,
    ThreadServer,
    encode_audio,
    get_status_and_code,
    list_clips,
    read_samples,
    run_server_process,
    wait_until,
)

import speakerid as sid
from speakerid.server.jobs import MAX_SHORT_SECONDS

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")


@contextmanager
def send_upload(server, path, audio):
    """Send a complete upload, and disconnect on exit without reading the response."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=TIMEOUT) as connection:
        headers = f"POST {path}?token={server.token} HTTP/1.1\r\nHost: localhost\r\n"
        connection.sendall(f"{headers}Content-Length: {len(audio)}\r\n\r\n".encode() + audio)
        yield


def list_child_pids(pid):
    paths = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child_pid) for path in paths for child_pid in path.read_text().split()]


def get_cpu_seconds(pid):
    user_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11]
    return int(user_ticks) / os.sysconf("SC_CLK_TCK")


@pytest.mark.skipif(sys.platform != "linux", reason="it inspects /proc")
def test_long_upload_runs_in_a_worker_that_a_disconnect_kills(
    tmp_path, model_path, calibrated_system, speaker_corpus
):
    clips = list_clips(speaker_corpus, 1)
    samples = read_samples(clips)
    long_audio = encode_audio(np.tile(samples, 3))
    assert MAX_SHORT_SECONDS < 3 * 24
    reference = sid.SpeakerDatabase(tmp_path / "reference.db", calibrated_system)
    expected = reference.enroll("ann", long_audio, force=True).to_dict()

    with run_server_process(tmp_path / "home.db", "--model", model_path) as server:
        client = server.client
        # The worker creates the database file, with the server's model.
        report = client.post("/speakers/ann/recordings?force=true", content=long_audio).json()
        assert report == expected
        [worker_pid] = list_child_pids(server.process.pid)
        worker_niceness = os.getpriority(os.PRIO_PROCESS, worker_pid)
        assert worker_niceness > os.getpriority(os.PRIO_PROCESS, server.process.pid)

        idle_cpu_seconds = get_cpu_seconds(worker_pid)
        with send_upload(server, "/speakers/bob/recordings", encode_audio(np.tile(samples, 75))):
            wait_until(lambda: get_cpu_seconds(worker_pid) > idle_cpu_seconds + 0.2)
            assert (
                client.post("/identify", content=clips[0].read_bytes()).json()["speaker"] == "ann"
            )
        wait_until(lambda: worker_pid not in list_child_pids(server.process.pid))
        assert client.get("/speakers/bob").status_code == 404

        # A new worker process is spawned, propagates an error, and exits with the server.
        response = client.post("/speakers/nobody/verify", content=long_audio)
        assert get_status_and_code(response) == (404, "not-found")
        [worker_pid] = list_child_pids(server.process.pid)
        server.process.terminate()
        assert server.process.communicate(timeout=TIMEOUT) == ("", "")
        assert not Path(f"/proc/{worker_pid}").exists()


def test_disconnect_removes_a_queued_job(tmp_path, calibrated_system, speaker_corpus, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    clip = list_clips(speaker_corpus, 1)[0]
    database = sid.SpeakerDatabase(tmp_path / "home.db", calibrated_system)
    database.enroll("ann", clip)
    calls, may_finish, identify = [], threading.Event(), database.identify

    def identify_slowly(audio):
        calls.append(audio)
        assert may_finish.wait(TIMEOUT)
        return identify(audio)

    def is_full():
        return server.client.get("/speakers").status_code == 503

    database.identify = identify_slowly
    # The idle timeout must not apply to a client that waits for its response.
    with (
        ThreadServer(database, max_requests=3, idle_timeout=1) as server,
        ThreadPoolExecutor() as pool,
    ):
        running = pool.submit(server.client.post, "/identify", content=clip.read_bytes())
        wait_until(lambda: calls)
        assert server.client.post("/speakers/ann/verify", content=clip.read_bytes()).is_success
        with ExitStack() as stack:
            for _ in range(2):
                stack.enter_context(send_upload(server, "/identify", clip.read_bytes()))
            assert server.client.get("/health").is_success
            wait_until(is_full)
            assert not may_finish.wait(1.2) and is_full()
        wait_until(lambda: not is_full())
        may_finish.set()
        assert running.result().json()["speaker"] == "ann"
    assert len(calls) == 1
