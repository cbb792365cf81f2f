"""An unresponsive server, a disconnected microphone and an expired token."""

import threading

import pytest
from playwright.sync_api import expect
from serving import TIMEOUT

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")


def test_live_card_reports_a_hang_and_an_unplugged_microphone(app, database):
    is_running, listen = threading.Event(), database.listen

    class PausableListener:
        def __init__(self, rate):
            self._listener = listen(rate)

        def feed(self, chunk):
            assert is_running.wait(TIMEOUT)
            return self._listener.feed(chunk)

    database.listen = PausableListener
    is_running.set()
    app.click("Listen")
    expect(app.live_speaker).to_have_text("Bob")
    is_running.clear()
    try:
        expect(app.live_speaker).to_have_text("Waiting for the server")
    finally:
        is_running.set()
    expect(app.live_speaker).to_have_text("Bob")
    app.unplug_microphone()
    expect(app.errors).to_contain_text("the microphone was disconnected")
    expect(app.live_speaker).to_have_text("Not listening")


def test_token_form_stops_audio_and_accepts_quoted_token_or_url(app, database, meeting):
    page = app.page
    app.drop("#timeline", {"meeting.wav": meeting()})
    page.locator("audio").evaluate("player => { player.loop = true; }")
    app.click("Play the next turn of Ann")
    app.start_recording("Bob")
    app.server.stop()
    app.server.start(token="neues-geheimnis-ü")
    app.simulate_tab_focus()
    expect(page.locator("#token-error")).to_contain_text("expired")
    assert app.get_microphone_state() == "ended"
    expect(page.locator("audio")).to_have_js_property("paused", True)

    def submit_token(text):
        page.get_by_label("Token").fill(text)
        expect(page.locator("#token-error")).to_be_hidden()
        app.click("Open")

    submit_token("wrong \u201ctoken\u201d")
    expect(page.locator("#token-error")).to_contain_text("incorrect")
    submit_token("\u201cneues-geheimnis-ü\u201d")
    app.click("Retry")
    expect(app.tray).to_contain_text("of speech to Bob")

    app.server.stop()
    app.server.start(token="third")
    page.reload()
    expect(page.locator("#token-error")).to_contain_text("expired")
    submit_token(f"Serving home.db at {app.server.address}/?token=third")
    expect(app.speaker_names).to_have_text(["Ann", "Bob"])
