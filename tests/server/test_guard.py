import json
import re
import signal
import socket
from contextlib import ExitStack, contextmanager, suppress

import audio_kinds
import numpy as np
import pytest
from serving import (
    SAMPLE_RATE,
    TIMEOUT,
    TOKEN,
    ThreadServer,
    create_client,
    encode_audio,
    get_status_and_code,
    list_clips,
    run_server_process,
    wait_until,
)
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import speakerid as sid
from speakerid.server.app import create_app


@pytest.fixture(scope="module")
def database(tmp_path_factory, model_path, speaker_corpus):
    database = sid.SpeakerDatabase(tmp_path_factory.mktemp("guard") / "home.db", model_path)
    database.enroll("ann", list_clips(speaker_corpus, 1))
    return database


@pytest.fixture(scope="module")
def server(database):
    with ThreadServer(database, max_megabytes=0.2, max_hours=10 / 3600, max_listeners=2) as server:
        yield server


@pytest.fixture
def anonymous_client(server):
    with create_client(server.address, token=None) as client:
        yield client


def connect_listener(server, token=None, **options):
    query = f"rate={SAMPLE_RATE}&token={token or server.token}"
    return connect(f"ws://127.0.0.1:{server.port}/listen?{query}", proxy=None, **options)


@contextmanager
def send_upload_headers(server, content_length):
    """Yield a connection that has sent the headers of an upload and none of its body."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=TIMEOUT) as connection:
        headers = f"POST /identify?token={TOKEN} HTTP/1.1\r\nHost: localhost\r\n"
        connection.sendall(f"{headers}Content-Length: {content_length}\r\n\r\n".encode())
        yield connection


def test_api_requires_the_token(server, anonymous_client):
    assert anonymous_client.get("/health").json() == {"status": "ok"}
    paths = server.client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths.keys() - {"/health"} for method in paths[path]]
    assert len(routes) == 12
    for method, path in [*routes, ("get", "/"), ("get", "/openapi.json"), ("get", "/health/x")]:
        for credentials in None, "Bearer", "Bearer wrong", f"Basic {TOKEN}", "Bearer ñ".encode():
            headers = {"Authorization": credentials} if credentials else {}
            url = path.format(name="ann", id=1)
            response = anonymous_client.request(method, url, headers=headers)
            assert get_status_and_code(response) == (401, "unauthorized")
    assert len(anonymous_client.get(f"/speakers?token={TOKEN}").json()) == 1
    with pytest.raises(InvalidStatus, match="401"), connect_listener(server, "wrong"):
        pass


def test_empty_token_is_rejected(database):
    with pytest.raises(sid.SpeakerIdError, match="empty"):
        create_app(database, "")


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Host", "localhost:9", 200),
        ("Host", "[::1]:9", 200),
        ("Host", "VOICES.example", 200),
        ("Host", "other.example", 403),
        ("Host", "localhost.other.example", 403),
        ("Host", "192.0.2.1", 403),
        ("Host", "[", 403),
        ("Origin", "http://127.0.0.1:{port}", 200),
        ("Origin", "http://127.0.0.1:9", 403),
        ("Origin", "https://other.example", 403),
        ("Origin", "null", 403),
    ],
)
def test_foreign_host_or_origin_is_rejected_despite_the_token(server, header, value, status):
    headers = {header: value.format(port=server.port)}
    for path in "/speakers", "/health":
        assert server.client.get(path, headers=headers).status_code == status


def test_websocket_from_foreign_origin_is_rejected(server):
    with (
        pytest.raises(InvalidStatus, match="403"),
        connect_listener(server, origin="https://other.example"),
    ):
        pass


def test_page_contains_no_secret_and_no_other_host(anonymous_client):
    page = anonymous_client.get(f"/?token={TOKEN}")
    locked_page = anonymous_client.get("/", headers={"Accept": "text/html"})
    assert (page.status_code, locked_page.status_code) == (200, 401)
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    for text in page.text, locked_page.text:
        assert TOKEN not in text and not re.search(r"\bann\b", text)
        assert re.findall(r"https?://[^/]+", text) == ["http://www.w3.org"]  # SVG's namespace.


def test_static_route_serves_only_scripts_and_styles(anonymous_client):
    script = anonymous_client.get("/static/main.js")
    assert script.headers["Content-Type"].startswith("text/javascript")
    for name in "index.html", "..%2Fapp.py", "missing.js":
        assert anonymous_client.get(f"/static/{name}").status_code == 404


def test_large_upload_is_rejected_before_its_body_is_sent(server):
    with send_upload_headers(server, 10**12) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("path", ["/identify", "/speakers/ann/merge"])
def test_chunked_upload_is_limited(server, path):
    response = server.client.post(path, content=iter([bytes(70_000)] * 3))
    assert get_status_and_code(response) == (413, "too-large")
    assert "0.2 MB" in response.json()["error"]


@pytest.mark.parametrize("file_name", ["clip.flac", "browser.webm"])
def test_small_file_with_long_audio_is_rejected(server, file_name):
    data = audio_kinds.BUILDERS[file_name](np.zeros(12 * SAMPLE_RATE))
    paths = "/identify", "/diarize", "/playback", "/speakers/ann/verify", "/speakers/bob/recordings"
    for path in paths:
        assert get_status_and_code(server.client.post(path, content=data)) == (413, "too-long")


def test_client_text_is_never_opened_as_a_path(server, speaker_corpus):
    path = str(list_clips(speaker_corpus, 1)[0])
    for request in (
        {"content": path},
        {"json": {"file": path}},
        {"data": {"file": path}},
        {"files": {"file": (None, path)}},
        {"files": {"file": (path, b"")}},
        {"params": {"file": path}},
        {"files": {"file": ("list.ffconcat", f"ffconcat version 1.0\nfile '{path}'\n")}},
        {"files": {"file": ("list.m3u8", f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{path}")}},
        {"files": {"file": ("list.csv", f"path\n{path}\n")}},
    ):
        for route in "/identify", "/speakers/bob/recordings":
            assert server.client.post(route, **request).status_code == 422
    timeline = {"file": path, "duration": 3, "segments": [{"start": 0, "end": 3, "speaker": "a"}]}
    html = server.client.post("/timeline?format=html", json=timeline).raise_for_status().text
    assert "data:audio" not in html


def test_listener_limit_counts_only_open_connections(server):
    def try_to_connect():
        with suppress(InvalidStatus), connect_listener(server):
            return True

    with connect_listener(server), connect_listener(server):
        with pytest.raises(InvalidStatus, match="503"), connect_listener(server):
            pass
        assert server.client.get("/speakers").is_success
    wait_until(try_to_connect)


def test_request_limit_exempts_the_health_check(database):
    with ThreadServer(database, max_requests=2) as server, ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(send_upload_headers(server, 100))
        assert server.client.get("/health").is_success
        response = server.client.get("/speakers")
        assert get_status_and_code(response) == (503, "busy") and response.headers["Retry-After"]


def test_idle_client_times_out(database):
    with ThreadServer(database, idle_timeout=0.2) as server:
        with send_upload_headers(server, 100) as connection:
            assert connection.recv(1000).startswith(b"HTTP/1.1 408")
        with connect_listener(server) as websocket:
            assert json.loads(websocket.recv(TIMEOUT))["code"] == "timeout"
            with pytest.raises(ConnectionClosed):
                websocket.recv(TIMEOUT)


@pytest.mark.parametrize(
    ("options", "prefix"),
    [
        ({"asgi_root_path": "/voices"}, ""),
        ({"root_path": "/voices/"}, ""),
        ({"root_path": "/voices/"}, "/voices"),
    ],
)
def test_root_path_applies_to_routes_page_and_openapi(database, options, prefix):
    with ThreadServer(database, **options) as server, create_client(server.address, None) as client:
        assert client.get(f"{prefix}/health").is_success
        assert client.get(f"{prefix}/speakers").status_code == 401
        assert server.client.get(f"{prefix}/speakers/ann").is_success
        assert "a/b" in server.client.get(f"{prefix}/speakers/a%2Fb").json()["cause"]
        page = client.get(f"{prefix}/", headers={"Accept": "text/html"})
        assert 'src="/voices/static/main.js"' in page.text
        assert server.client.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/voices"}]


@pytest.mark.parametrize(("stop_signal", "token"), [(signal.SIGINT, ""), (signal.SIGTERM, TOKEN)])
def test_server_stops_cleanly_and_logs_nothing(database, speech, stop_signal, token):
    truncated_wav = encode_audio(speech)[:-SAMPLE_RATE]  # It causes a warning.
    with run_server_process(database.path, token=token) as server:
        assert TOKEN not in server.banner and len(server.token) >= len(TOKEN)
        assert server.client.post("/identify", content=truncated_wav).json()["warnings"]
        with connect_listener(server):
            server.process.send_signal(stop_signal)
            assert server.process.communicate(timeout=TIMEOUT) == ("", "")
        assert server.process.returncode == 0
    assert [path.name for path in database.path.parent.iterdir()] == ["home.db"]


def test_invalid_startup_options_are_reported(database, server, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # Keep pytest's own handlers.
    monkeypatch.setenv("PYTHONSAFEPATH", "")  # Restored afterwards.
    for options, message in [
        (["--port", server.port], "in use"),
        (["--port", 70_000], "0 to 65535"),
        (["--port", 0, "--host", ""], "expected an address"),
        (["--port", 0, "--root-path", "voices"], "/voices"),
        (["--port", 0, "--certificate", tmp_path / "missing.pem"], "cannot be used for TLS"),
    ]:
        result = cli("serve", "--db", database.path, *options)
        assert result.status == 2 and message in result.err
