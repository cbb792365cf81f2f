"""Servers on free loopback ports, and audio to send them."""

import io
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import numpy as np
import soundfile
import uvicorn

from speakerid.server.app import create_app
from speakerid.server.guard import Limits

TOKEN = "open-sesame"
SAMPLE_RATE = 16_000
TIMEOUT = 120


def create_client(address, token):
    headers = {"Authorization": f"Bearer {token}".encode()} if token else {}
    return httpx.Client(base_url=address, headers=headers, timeout=TIMEOUT, trust_env=False)


@contextmanager
def run_server_process(database_path, *options, token="", port=0):
    """Run `speakerid serve`. Yields its process, banner, address, port, token and a client."""
    command = [sys.executable, "-m", "speakerid", "serve", "--db", database_path, "--port", port]
    with subprocess.Popen(
        [str(argument) for argument in (*command, *options)],
        env=os.environ | {"SPEAKERID_TOKEN": token},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            banner = process.stdout.readline()
            match = re.search(r"(https?://127.0.0.1:(\d+))/(?:\?token=(\S+))?", banner)
            assert match, process.stderr.read()
            server = SimpleNamespace(process=process, banner=banner, address=match[1])
            server.port, server.token = int(match[2]), token or match[3]
            with create_client(server.address, server.token) as server.client:
                yield server
        finally:
            process.kill()


class ThreadServer:
    """The application on a thread of this process. It can be restarted on the same port."""

    def __init__(self, database, *, root_path="", asgi_root_path="", **limits):
        self.database = database
        self.port = 0
        self._app_options = {"root_path": root_path, "limits": Limits(**limits)}
        self._asgi_root_path = asgi_root_path

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self, token=TOKEN):
        app = create_app(self.database, token, hosts=["Voices.example"], **self._app_options)
        config = uvicorn.Config(
            app, log_config=None, root_path=self._asgi_root_path, timeout_graceful_shutdown=1
        )
        self._server = uvicorn.Server(config)
        self._socket = socket.create_server(("127.0.0.1", self.port))
        self.port = self._socket.getsockname()[1]
        self.address = f"http://127.0.0.1:{self.port}"
        self.token = token
        self.client = create_client(self.address, token)
        self._thread = threading.Thread(target=self._server.run, args=([self._socket],))
        self._thread.start()
        wait_until(lambda: self._server.started)

    def stop(self):
        self.client.close()
        self._server.should_exit = True
        self._thread.join()
        self._socket.close()


def wait_until(predicate, interval=0.02):
    """Return the first true result of `predicate`."""
    deadline = time.monotonic() + TIMEOUT
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT} s"
        time.sleep(interval)
    return result


def list_clips(corpus, speaker_number):
    """List a synthetic speaker's eight clips of 3 s."""
    return sorted((corpus / f"voice2-{speaker_number:02}").rglob("*.wav"))


def read_samples(paths):
    return np.concatenate([soundfile.read(path, dtype="int16")[0] for path in paths])


def encode_audio(samples, file_format="WAV"):
    soundfile.write(buffer := io.BytesIO(), samples, SAMPLE_RATE, "PCM_16", format=file_format)
    return buffer.getvalue()


def get_speaker_path(name):
    return f"/speakers/{quote(name, safe='')}"


def list_names(client):
    return [speaker["name"] for speaker in client.get("/speakers").json()]


def get_status_and_code(response):
    return response.status_code, response.json()["code"]
