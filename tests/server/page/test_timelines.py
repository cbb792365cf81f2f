"""Naming, exporting and playing the lanes of a timeline."""

import io
import json

import audio_kinds
import pytest
import soundfile
from playwright.sync_api import expect

from page.app import count_recordings

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")


def test_lane_can_be_named_corrected_and_undone(app, database, meeting):
    app.drop("#timeline", {"meeting.wav": meeting()})
    expect(app.lane_names).to_have_count(3)
    app.drop("#timeline", {"broken.wav": b"not audio"})
    expect(app.errors).to_contain_text("broken.wav")

    app.click("Name Unknown speaker 1")
    app.submit_name("bob")
    expect(app.dialog.locator(".error")).to_contain_text("Bob")
    expect(app.dialog.get_by_label("Name")).to_have_value("bob")
    app.submit_name("Ann")
    app.click("Enroll anyway")
    expect(app.lane_names).to_have_text(["Ann", "Ann", "Bob"])
    assert count_recordings(database) == {"Ann": 7, "Bob": 6}

    app.click("Change Ann", app.page.locator("#lanes li").nth(1))
    app.submit_name("Cy")
    expect(app.lane_names).to_have_text(["Ann", "Cy", "Bob"])
    assert count_recordings(database) == {"Ann": 6, "Bob": 6, "Cy": 1}
    app.click("Undo Cy")
    expect(app.lane_names).to_have_text(["Ann", "Unknown speaker 1", "Bob"])

    app.click("Change Bob")
    app.dialog.get_by_role("checkbox").uncheck()
    app.submit_name("Guest")
    expect(app.lane_names).to_have_text(["Ann", "Unknown speaker 1", "Guest"])
    assert count_recordings(database) == {"Ann": 6, "Bob": 6}


def test_timeline_with_transcript_is_saved_and_copied_with_current_names(app, meeting):
    page = app.page
    transcript = {"segments": [{"start": 4, "end": 8, "text": "<b>Hello</b>"}]}
    files = {"a.wav": meeting(), "b.wav": meeting(), "a.json": json.dumps(transcript).encode()}
    app.drop("#timeline", files | {"c.srt": b"1\n00:00:01,000 --> 00:00:02,000\nLost\n"})
    expect(app.errors).to_contain_text("c.srt: no recording with the same name")
    expect(page.locator("#timeline-tabs button")).to_have_text(["a.wav", "b.wav"])
    app.click("Name Unknown speaker 1")
    app.submit_name("Cy")
    expect(page.locator("#transcript li")).to_have_text("0:04Cy<b>Hello</b>")

    for timeline_format, expected_text in [
        ("srt", "Cy: "),
        ("rttm", "3.000 6.000 <NA> <NA> Cy"),
        ("html", "data:audio"),
    ]:
        page.get_by_label("Export format").select_option(timeline_format)
        with page.expect_download() as download:
            app.click("Save")
        assert download.value.suggested_filename == f"a.{timeline_format}"
        assert expected_text in download.value.path().read_text()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_label("Export format").select_option("txt")
    app.click("Copy")
    expect(app.tray).to_contain_text("Copied")
    assert "Cy: <b>Hello</b>" in page.evaluate("navigator.clipboard.readText()")
    app.click("Close")
    expect(page.locator("#timeline-summary")).to_contain_text("b.wav")


@pytest.mark.parametrize("file_name", ["clip.aiff", "lossless.m4a"])
def test_unplayable_audio_is_transcoded_and_plays_from_the_first_turn(app, meeting, file_name):
    samples, _ = soundfile.read(io.BytesIO(meeting()))
    app.drop("#timeline", {file_name: audio_kinds.BUILDERS[file_name](samples)})
    player = app.page.locator("audio")
    app.click("Play the next turn of Ann")
    app.page.wait_for_function("() => document.querySelector('audio').played.length > 0")
    assert player.evaluate("player => player.played.start(0)") < 1
    assert player.evaluate("player => player.duration") == pytest.approx(15, abs=0.3)
    expect(app.errors).to_have_count(0)
