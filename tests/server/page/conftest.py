"""The browser, a database with two speakers, and the page that serves it."""

import re
import shutil
from contextlib import contextmanager
from functools import partial

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import TIMEOUT, ThreadServer, encode_audio, list_clips, read_samples

import speakerid as sid
from page.app import ANN, BOB, CY, App
from speakerid.data.audio import as_source
from speakerid.timelines.timeline import Segment, Timeline

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

# Lets a test inspect and unplug the microphone.
TRACK_MICROPHONE = """
    const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    navigator.mediaDevices.getUserMedia = async (constraints) => {
        const stream = await getUserMedia(constraints);
        [window.microphoneTrack] = stream.getAudioTracks();
        return stream;
    };
"""

expect.set_options(timeout=1000 * TIMEOUT)  # The first request may compile the kernels.


@pytest.fixture(scope="package")
def microphone_path(tmp_path_factory):
    return tmp_path_factory.mktemp("microphone") / "speech.wav"


@pytest.fixture(scope="package")
def browser(microphone_path):
    if not CHROMIUM:
        pytest.skip("chromium is not installed")
    flags = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={microphone_path}",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def open_app(browser, microphone_path):
    """Return a context manager that serves a database and yields its `App`.

    A script error, an alert, a CSP violation or a request to another host fails the test.
    """

    @contextmanager
    def open_app(database, **options):
        problems, urls = [], []

        def record_policy_violation(message):
            if "Security Policy" in message.text:
                problems.append(message.text)

        with ThreadServer(database) as server, browser.new_context(**options) as context:
            page = context.new_page()
            page.set_default_timeout(60_000)
            page.add_init_script(TRACK_MICROPHONE)
            page.on("pageerror", lambda error: problems.append(error))
            page.on("dialog", lambda alert: (problems.append(alert.message), alert.dismiss()))
            page.on("console", record_policy_violation)
            page.on("request", lambda request: urls.append(request.url))
            app = App(page, server, microphone_path)
            app.open()
            yield app
        assert not problems
        assert all(re.match(r"data:|(blob:)?http://127\.0\.0\.1:", url) for url in urls)

    return open_app


@pytest.fixture(scope="package")
def get_wav(speaker_corpus):
    """Return a function that joins clips, each given as (speaker number, clip index)."""

    def get_wav(*clips):
        paths = [list_clips(speaker_corpus, number)[index] for number, index in clips]
        return encode_audio(read_samples(paths))

    return get_wav


@pytest.fixture(scope="package")
def template_path(tmp_path_factory, calibrated_system, speaker_corpus):
    database = sid.SpeakerDatabase(tmp_path_factory.mktemp("page") / "a.db", calibrated_system)
    for name, number in ("Ann", ANN), ("Bob", BOB):
        database.enroll(name, list_clips(speaker_corpus, number)[:6])
    return database.path


@pytest.fixture
def database(template_path, tmp_path):
    """A database with Ann and Bob."""
    return sid.SpeakerDatabase(shutil.copy(template_path, tmp_path))


@pytest.fixture
def app(open_app, database, get_wav):
    with open_app(database) as app:
        app.set_microphone(get_wav((BOB, 6), (BOB, 7)))
        yield app


@pytest.fixture
def meeting(database, get_wav):
    """A WAV of Ann, an unknown speaker and Bob, for which the database returns the true turns.

    These tests concern the page's state, and must not depend on a small model's accuracy.
    """

    def diarize(audio):
        source = as_source(audio)
        turns = Segment(0, 3, "Ann"), Segment(3, 9, "unknown-1"), Segment(9, 12, "Bob")
        return Timeline(source.name, (*turns, Segment(12, 15, "Ann")), 15, audio=source)

    database.diarize = diarize
    return partial(get_wav, (ANN, 6), (CY, 0), (CY, 2), (BOB, 6), (ANN, 7))
