import io
import json
import os
import re
import shutil
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import audio_kinds
import httpx
import pytest
import soundfile
from pydantic import TypeAdapter
from serving import (
    SAMPLE_RATE,
    TIMEOUT,
    ThreadServer,
    encode_audio,
    get_speaker_path,
    get_status_and_code,
    list_clips,
    list_names,
    read_samples,
    run_server_process,
)
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

import speakerid as sid
from speakerid.server import schemas
from speakerid.server.options import TIMELINE_FORMATS
from speakerid.server.routes import router
from speakerid.timelines.timeline import SUFFIXES, Segment

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")

SRT = "1\n00:00:00,500 --> 00:00:02,500\nLights on.\n"


def enroll_file(client, name, path, **parameters):
    files = {"file": (path.name, path.read_bytes())}
    return client.post(f"{get_speaker_path(name)}/recordings", files=files, params=parameters)


def validate_response(response):
    """Check a response against the schema that its route declares for its status."""
    path = response.request.url.raw_path.decode().partition("?")[0]
    for route in router.routes:
        is_match = response.request.method in route.methods and route.path_regex.match(path)
        if is_match and response.headers["Content-Type"] == "application/json":
            schema = route.responses[response.status_code]["model"]
            TypeAdapter(schema).validate_json(response.read(), strict=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_path, speaker_corpus):
    """A server that starts with no database file, and then has ann and bob.

    Every response in this module is validated against the OpenAPI description.
    """
    database = sid.SpeakerDatabase(tmp_path_factory.mktemp("routes") / "new/home.db", model_path)
    with ThreadServer(database) as server:
        server.client.event_hooks = {"response": [validate_response]}
        assert list_names(server.client) == []
        audio = list_clips(speaker_corpus, 1)[0].read_bytes()
        response = server.client.post("/identify", content=audio)
        assert get_status_and_code(response) == (409, "nobody-enrolled")
        assert "home.db" not in response.text
        for name, speaker_number in ("ann", 1), ("bob", 2):
            for path in list_clips(speaker_corpus, speaker_number)[:6]:
                assert enroll_file(server.client, name, path).json()["added"] == 1
        yield server


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def ann_clip(speaker_corpus):
    """A clip of ann that is not enrolled."""
    return list_clips(speaker_corpus, 1)[-1]


def parse_approximate_json(text):
    """Parse JSON for comparison. The last digits depend on the number of BLAS threads."""
    return json.loads(text, parse_float=lambda number: pytest.approx(float(number), abs=1e-4))


def get_cli_json(cli, server, *arguments):
    output = cli(*arguments, "--db", server.database.path, "--json").out
    return [parse_approximate_json(line) for line in output.splitlines()]


@pytest.mark.parametrize(
    ("route", "command"),
    [
        ("/identify?top=2&far=0.05", ["identify", "--top", 2, "--far", 0.05]),
        ("/identify?top=2&closed_set=true", ["identify", "--top", 2, "--closed-set"]),
        ("/identify?among=bob", ["identify", "--among", "bob"]),
        ("/identify?among=bob&among=ann", ["identify", "--among", "bob,ann"]),
        ("/speakers/ann/verify", ["verify", "ann"]),
        ("/speakers/bob/verify?threshold=-99", ["verify", "bob", "--threshold", -99]),
        ("/diarize?speakers=1", ["diarize", "--speakers", 1]),
        ("/diarize?min_speakers=2", ["diarize", "--min-speakers", 2]),
        ("/diarize?max_speakers=1", ["diarize", "--max-speakers", 1]),
    ],
)
def test_upload_result_equals_the_cli_result(server, ann_clip, cli, route, command):
    [expected] = get_cli_json(cli, server, *command, ann_clip)
    pcm = read_samples([ann_clip]).tobytes()
    for file_name, request in [
        ("the upload", {"content": ann_clip.read_bytes()}),
        ("é.wav", {"files": {"file": ("é.wav", ann_clip.read_bytes())}}),
        ("a.pcm", {"files": {"file": ("a.pcm", pcm)}, "data": {"rate": SAMPLE_RATE}}),
    ]:
        assert server.client.post(route, **request).json() == expected | {"file": file_name}


def test_lists_equal_the_cli_lists(server, client, cli):
    assert client.get("/speakers").json() == get_cli_json(cli, server, "speakers", "list")
    assert client.get("/speakers/ann").json() == get_cli_json(
        cli, server, "speakers", "show", "ann"
    )


def test_source_with_non_utf8_file_name_is_listed(server, speaker_corpus, tmp_path):
    path = shutil.copy(list_clips(speaker_corpus, 6)[0], tmp_path / os.fsdecode(b"caf\xe9.wav"))
    server.database.enroll("fay", path)
    response = httpx.get(f"{server.address}/speakers/fay?token={server.token}", trust_env=False)
    server.client.delete("/speakers/fay").raise_for_status()
    assert [recording["source"] for recording in response.json()] == [str(path)]


@pytest.mark.parametrize("name", ["AC/DC", "ann/recordings/1", "50%2F50 ?#", "<b>Zoë 李</b>"])
def test_management_accepts_any_name(client, speaker_corpus, name):
    route, clips = get_speaker_path(name), list_clips(speaker_corpus, 3)
    for path in clips[:2]:
        assert enroll_file(client, name, path).json()["speaker"] == name
    first, second = client.get(route).json()
    client.delete(f"{route}/recordings/{first['recording']}?keep_speaker=true").raise_for_status()
    response = client.delete(f"{route}/recordings/{second['recording']}?keep_speaker=true")
    assert get_status_and_code(response) == (409, "last-recording")
    assert [recording["recording"] for recording in client.get(route).json()] == [
        second["recording"]
    ]
    assert client.patch(route, json={"name": "bob"}).status_code == 409
    client.patch(route, json={"name": "cy"}).raise_for_status()
    assert list_names(client) == ["ann", "bob", "cy"]
    enroll_file(client, name, clips[2], force=True).raise_for_status()
    client.post("/speakers/cy/merge", json={"into": name}).raise_for_status()
    assert len(client.get(route).json()) == 2
    client.delete(route).raise_for_status()
    assert list_names(client) == ["ann", "bob"]


def test_other_speaker_requires_force_to_enroll_or_merge(client, speaker_corpus, ann_clip):
    for name, speaker_number in ("dee", 4), ("eve", 5):
        for path in list_clips(speaker_corpus, speaker_number)[:4]:
            enroll_file(client, name, path).raise_for_status()
    for response in (
        enroll_file(client, "dee", ann_clip),
        client.post("/speakers/eve/merge", json={"into": "dee"}),
    ):
        error = response.json()
        assert error["code"] == "other-speaker" and "force" not in error["cause"]
        assert (error["remedy"]["parameter"], error["remedy"]["value"]) == ("force", True)
        assert error["error"].startswith(f"{error['cause']}; set `force=true` to ")
    assert enroll_file(client, "dee", ann_clip, force=True).json()["added"] == 1
    client.post("/speakers/eve/merge", json={"into": "dee", "force": True}).raise_for_status()
    client.delete("/speakers/dee").raise_for_status()


def test_remedy_names_the_api_parameter(client, speech):
    call = audio_kinds.BUILDERS["call.flac"](speech)
    for audio, parameter in (bytes(range(256)) * 99, "rate"), (call, "channel"):
        error = client.post("/identify", content=audio).json()
        assert error["remedy"]["parameter"] == parameter and f"set `{parameter}" in error["error"]
        assert error["file"] == "the upload" and "--" not in error["error"]


@pytest.mark.parametrize("segments", ['[{"start": 6, "end": 12, "speaker": "x"}]', "[[6, 12]]"])
def test_enroll_segments(client, speaker_corpus, calibrated_system, tmp_path, segments):
    clips = list_clips(speaker_corpus, 1)[:2] + list_clips(speaker_corpus, 5)[:2]
    audio = encode_audio(read_samples(clips))
    form = {"files": {"file": audio}, "data": {"segments": segments}}
    report = client.post("/speakers/eve/recordings", **form).json()
    client.delete("/speakers/eve").raise_for_status()
    database = sid.SpeakerDatabase(tmp_path / "a.db", calibrated_system)
    expected = database.enroll("eve", audio, segments=[Segment(6, 12)]).to_dict()
    for key in "recordings", "speech_seconds":
        assert report[key] == expected[key]
    assert expected["warnings"][-1] in report["warnings"]


def test_page_offers_every_timeline_format():
    assert {f".{name}" for name in TIMELINE_FORMATS} == set(SUFFIXES)


@pytest.mark.parametrize("timeline_format", TIMELINE_FORMATS)
def test_timeline_formats_equal_the_library_files(server, ann_clip, tmp_path, timeline_format):
    (transcript_path := tmp_path / "a.srt").write_text(SRT)
    audio_file = io.BytesIO(ann_clip.read_bytes())
    audio_file.name = "a.wav"
    timeline = server.database.diarize(audio_file)
    output_path = tmp_path / f"out.{timeline_format}"
    timeline.with_transcript(transcript_path).write(output_path)
    files = {"file": ("a.wav", ann_clip.read_bytes()), "transcript": ("a.srt", SRT)}
    saved_timeline = {"timeline": ("a.json", json.dumps(timeline.to_dict()))}
    for route, form in ("/diarize", files), ("/timeline", files | saved_timeline):
        response = server.client.post(route, params={"format": timeline_format}, files=form)
        assert response.text == output_path.read_text()
        assert schemas.MEDIA_TYPE_BY_FORMAT[timeline_format] in response.headers["Content-Type"]


def test_playback_transcodes_to_mp3(client, speech):
    response = client.post("/playback", content=encode_audio(speech, "AIFF"))
    info = soundfile.info(io.BytesIO(response.content))
    assert info.format == "MP3" and info.duration == pytest.approx(4, abs=0.2)


ENROLL = "/speakers/cy/recordings"


@pytest.mark.parametrize(
    ("method", "route", "body", "status", "code", "expected_text"),
    [
        ("POST", "/identify", b"", 422, "empty", "the upload"),
        ("POST", "/identify", bytes(range(256)) * 99, 422, "unreadable", "rate"),
        ("POST", "/identify?rate=16000", bytes(64_000), 422, "no-speech", "silent"),
        ("POST", f"{ENROLL}?rate=16000", bytes(64_000), 422, "no-speech", "silent"),
        ("POST", "/identify?far=2", None, 422, "invalid", "2"),
        ("POST", "/identify?far=low", None, 422, "invalid", "far is 'low'; expected a number"),
        ("POST", "/identify?far=nan", None, 422, "invalid", "far is 'nan'"),
        ("POST", "/identify?fra=0.1", None, 422, "invalid", "'fra' is not a parameter"),
        ("POST", "/identify?threshold=1e308", None, 422, "invalid", "to 10,000,000"),
        ("POST", f"/identify?top={10**30}", None, 422, "invalid", "an integer from 1"),
        ("POST", f"/identify?rate={10**400}", None, 422, "invalid", "rate is"),
        ("POST", "/identify?among=cy", None, 404, "not-found", "cy"),
        ("POST", "/diarize?format=doc", None, 422, "invalid", "one of txt, csv"),
        ("POST", f"{ENROLL}?segments=[[2,1]]", None, 422, "invalid", "segments: "),
        ("POST", f"{ENROLL}?segments=[[0,1e300]]", None, 422, "invalid", "segments: "),
        ("POST", f"{ENROLL}?segments=[]", None, 422, "invalid", "segments is '[]'"),
        ("POST", f"{ENROLL}?segments=1-2", None, 422, "invalid", '[{"start": 1.5'),
        ("POST", f"{ENROLL}?force=maybe", None, 422, "invalid", "true or false"),
        ("POST", "/speakers/%00/recordings", None, 422, "bad-name", "control"),
        ("POST", "/speakers/Jos%E9/recordings", None, 422, "bad-name", "UTF-8"),
        ("POST", "/speakers/%2E%2E/recordings", None, 422, "bad-name", ".."),
        ("PATCH", "/speakers/ann", b'{"name": ".."}', 422, "bad-name", ".."),
        ("PATCH", "/speakers/ann", b'{"name": "\\ud800"}', 422, None, "name"),
        ("PATCH", "/speakers/ann", b'{"name": "bob"}', 409, "name-taken", "bob"),
        ("PATCH", "/speakers/ann", b'{"name": 7}', 422, "invalid", "name is 7; expected a string"),
        ("PATCH", "/speakers/ann", b"", 422, "invalid", "name is missing"),
        ("PATCH", "/speakers/ann", b"name=x", 422, "invalid", "not a JSON object"),
        ("POST", "/timeline", b"{", 422, "invalid", "JSON timeline"),
        ("POST", "/speakers/cy/verify", None, 404, "not-found", "cy"),
        ("GET", "/speakers/cy", b"", 404, "not-found", "cy"),
        ("DELETE", "/speakers/ann/recordings/none", b"", 404, "not-found", "none"),
        ("GET", "/identify", b"", 405, "invalid", "Method"),
        ("GET", "/docs", b"", 404, "not-found", "Not Found"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value)[:50],
)
def test_error_has_a_code_and_uses_api_terms(
    client, ann_clip, method, route, body, status, code, expected_text
):
    response = client.request(
        method, route, content=ann_clip.read_bytes() if body is None else body
    )
    error = response.json()
    assert (response.status_code, error["code"]) == (status, code or error["code"])
    assert expected_text in error["error"]
    assert not re.search(r"--\w|home\.db|Input should|Value error|Field required", response.text)
    assert list_names(client) == ["ann", "bob"]


@pytest.mark.parametrize(
    "route",
    [
        "/identify?threshold=1e7",
        "/identify?threshold=-1e7&top=10000000",
        "/identify?far=5e-324",
        "/identify?far=0.9999999999999999",
        "/identify?rate=10000000",
        f"/identify?channel={10**30}",
        "/diarize?speakers=10000000",
        f"{ENROLL}?segments=[[1e11,1e12]]",
        f'{ENROLL}?segments=[{{"start":0,"end":1,"channel":{10**30}}}]',
    ],
)
def test_extreme_number_gives_finite_json_and_no_server_error(client, ann_clip, route):
    response = client.post(route, content=ann_clip.read_bytes())
    client.delete("/speakers/cy")
    assert response.status_code in (200, 422)
    json.loads(response.text, parse_constant=pytest.fail)


def test_database_error_hides_the_path(tmp_path, calibrated_system, ann_clip, caplog):
    database = sid.SpeakerDatabase(tmp_path / "secret.db", calibrated_system)
    database.enroll("ann", ann_clip)
    database.path.write_bytes(b"This is not SQLite. " * 500)
    with ThreadServer(database) as server:
        response = server.client.get("/speakers")
    assert get_status_and_code(response) == (500, "database")
    assert "secret.db" not in response.text and "secret.db" in caplog.text


def test_openapi_describes_every_request_and_response(client):
    openapi = client.get("/openapi.json").json()
    verify = openapi["paths"]["/speakers/{name}/verify"]["post"]
    assert {"name", "far", "rate"} <= {parameter["name"] for parameter in verify["parameters"]}
    assert "multipart/form-data" in verify["requestBody"]["content"]
    assert openapi["components"]["securitySchemes"]["token"]["scheme"] == "bearer"
    assert "HTTPValidationError" not in json.dumps(openapi)
    for operations in openapi["paths"].values():
        for operation in operations.values():
            for response in operation["responses"].values():
                assert response["content"]
                assert all(media["schema"] for media in response["content"].values())
    for reference in re.findall(r'"\$ref": "([^"]+)"', json.dumps(openapi)):
        assert reference.removeprefix("#/components/schemas/") in openapi["components"]["schemas"]


def exchange_messages(server, query, *messages):
    """Send messages to /listen, and return the responses received until the socket closes."""
    address = f"ws://127.0.0.1:{server.port}/listen?{query}"
    headers = {"Authorization": f"Bearer {server.token}"}
    received = []
    with connect(address, additional_headers=headers, proxy=None) as websocket:
        for message in messages:
            websocket.send(message)
        with suppress(ConnectionClosedError):
            for message in websocket:
                received.append(json.loads(message))
    return received


@pytest.mark.parametrize(
    ("chunk_size", "query", "options"),
    [
        (3201, "", {}),
        (100_000, "&among=bob&closed_set=true", {"among": ["bob"], "closed_set": True}),
    ],
)
def test_listen_events_equal_the_library_events(server, speaker_corpus, chunk_size, query, options):
    samples = read_samples(list_clips(speaker_corpus, 1)[:2] + list_clips(speaker_corpus, 2)[:2])
    listener = server.database.listen(SAMPLE_RATE, **options)
    events = [*listener.feed(samples), *listener.close()]
    expected = parse_approximate_json(json.dumps([event.to_dict() for event in events]))
    pcm = samples.tobytes()
    chunks = [pcm[start : start + chunk_size] for start in range(0, len(pcm), chunk_size)]
    assert exchange_messages(server, f"rate={SAMPLE_RATE}{query}", *chunks, "end") == expected
    assert {event["event"] for event in expected} == {"start", "speaker", "end"}


def test_listen_acknowledges_messages_with_progress(server):
    events = exchange_messages(server, "rate=16000&progress=true", bytes(3200), bytes(6400), "end")
    assert events == [{"event": "progress", "time": 0.1}, {"event": "progress", "time": 0.3}]


@pytest.mark.parametrize("query", ["rate=16", "rate=fast", ""])
def test_listen_reports_an_invalid_rate(server, query):
    [message] = exchange_messages(server, query)
    assert "rate" in message["error"] and message["code"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_tls(tmp_path, model_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -noenc -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
    options = "--model", model_path, "--certificate", certificate, "--key", key
    with run_server_process(tmp_path / "a.db", *options) as server:
        context = ssl.create_default_context(cafile=certificate)
        assert server.address.startswith("https://")
        assert httpx.get(f"{server.address}/health", verify=context, trust_env=False).is_success


def test_confirmed_changes_survive_a_kill(tmp_path, model_path, speaker_corpus):
    """32 clients enroll, verify and remove, and the server is killed after 100 changes."""
    is_enrolled, confirmed_changes = {}, threading.Semaphore(0)

    def run_client(client_index):
        with suppress(httpx.TransportError):
            for clip_index, path in enumerate(list_clips(speaker_corpus, 1 + client_index % 12)):
                name = f"{client_index}-{clip_index}"
                enroll_file(server.client, name, path, force=True).raise_for_status()
                is_enrolled[name] = True
                confirmed_changes.release()
                response = server.client.post(f"/speakers/{name}/verify", content=path.read_bytes())
                assert response.json()["accepted"]
                if (client_index + clip_index) % 2:
                    del is_enrolled[name]  # Until the response arrives, either state is correct.
                    server.client.delete(f"/speakers/{name}").raise_for_status()
                    is_enrolled[name] = False
                    confirmed_changes.release()

    database_path = tmp_path / "a.db"
    with (
        run_server_process(database_path, "--model", model_path) as server,
        ThreadPoolExecutor(32) as pool,
    ):
        futures = [pool.submit(run_client, client_index) for client_index in range(32)]
        reached_change_count = all(confirmed_changes.acquire(timeout=TIMEOUT) for _ in range(100))
        server.process.kill()
        for future in futures:
            future.result()
    assert reached_change_count and set(is_enrolled.values()) == {True, False}
    database = sid.SpeakerDatabase(database_path)
    stored_names = {speaker.name for speaker in database.speakers()}
    assert {name: name in stored_names for name in is_enrolled} == is_enrolled
    for name in stored_names:
        client_index, clip_index = map(int, name.split("-"))
        path = list_clips(speaker_corpus, 1 + client_index % 12)[clip_index]
        assert database.verify(name, path).accepted
