"""The examples in docs/server.md run with only their ports and TLS files changed."""

import asyncio
import json
import re
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from serving import (
    TOKEN,
    ThreadServer,
    create_client,
    encode_audio,
    list_clips,
    read_samples,
    wait_until,
)
from websockets.sync.client import connect

import speakerid as sid

MANUAL = (Path(__file__).parents[2] / "docs/server.md").read_text()
NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")


class TranscriptionHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"text": "Lights on."}')


def extract_code_block(manual, language):
    return re.search(rf"^```{language}\n(.*?)^```", manual, re.M | re.S)[1]


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl_and_speech_to_text_examples(tmp_path, calibrated_system, speaker_corpus, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SPEAKERID_TOKEN", TOKEN)
    clip = list_clips(speaker_corpus, 1)[0]
    for file_name in "call.wav", "doorbell.m4a":
        shutil.copy(clip, tmp_path / file_name)
    with (
        ThreadServer(sid.SpeakerDatabase(tmp_path / "a.db", calibrated_system)) as server,
        HTTPServer(("127.0.0.1", 0), TranscriptionHandler) as transcriber,
    ):
        manual = MANUAL.replace(":8000", f":{server.port}")
        manual = manual.replace(":9000", f":{transcriber.server_port}")
        script = "\n".join(re.findall(r"^api.*", manual, re.M))
        output = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path)
        enrolled, verified, identified, _, [recording] = map(json.loads, output.splitlines())
        assert verified["accepted"] and identified["speaker"] == "ann"
        assert enrolled["recordings"] == [recording["recording"]]

        threading.Thread(target=transcriber.handle_request, daemon=True).start()
        exec(extract_code_block(manual, "py"), namespace := {})
        assert asyncio.run(namespace["who_said_what"](clip.read_bytes())) == "Ann Lee: Lights on."


@contextmanager
def run_nginx(directory, server_block):
    """Run nginx on a free loopback port with this configuration in its `http` block."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server_block = server_block.replace("listen 8443 ssl;", f"listen 127.0.0.1:{port};")
    server_block = re.sub(r"ssl_certificate.*", "", server_block)
    temporary_paths = "".join(
        f"{module}_temp_path {directory / module};"
        for module in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (directory / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}"
        f"http {{ {temporary_paths}\n{server_block} }}"
    )

    def is_listening():
        assert process.poll() is None
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([NGINX, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until(is_listening)
            yield port
        finally:
            process.terminate()


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
@pytest.mark.parametrize("root_path", ["", "/voices"])
def test_nginx_configuration(tmp_path, calibrated_system, speaker_corpus, root_path):
    database = sid.SpeakerDatabase(tmp_path / "a.db", calibrated_system)
    samples = read_samples(list_clips(speaker_corpus, 1) * 2)
    with ThreadServer(database, root_path=root_path) as server:
        configuration = extract_code_block(MANUAL, "nginx").replace(":8000", f":{server.port}")
        configuration = configuration.replace("location / ", f"location {root_path}/ ")
        with run_nginx(tmp_path, configuration) as port:
            origin = f"http://127.0.0.1:{port}"
            with create_client(origin + root_path, TOKEN) as client:
                client.headers["Origin"] = origin
                audio = encode_audio(samples)
                assert len(audio) > 1 << 20
                response = client.post("/speakers/AC%2FDC/recordings?force=true", content=audio)
                assert response.json()["speaker"] == "AC/DC"
                script_path = re.search(r'src="(\S+)"', client.get("/").text)[1]
                assert client.get(origin + script_path).is_success
            address = f"ws://127.0.0.1:{port}{root_path}/listen?rate=16000&token={TOKEN}"
            with connect(address, origin=origin, proxy=None) as websocket:
                websocket.send(samples[:48_000].tobytes())
                websocket.send("end")
                assert "AC/DC" in [json.loads(message)["speaker"] for message in websocket]
