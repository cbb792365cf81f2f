"""Enrolling from the microphone and from dropped files."""

import re
import shutil

import pytest
import soundfile
from playwright.sync_api import expect
from serving import encode_audio, list_clips, read_samples

from page.app import CY, count_recordings

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")


def test_recording_is_kept_after_name_conflict_and_server_outage(app, database):
    app.server.stop()
    app.start_recording("bob")
    expect(app.page.locator("#enrollment-hint")).to_contain_text("Recording bob")
    app.click("Stop and add")
    expect(app.errors.filter(has_text="Could not add")).to_contain_text("did not respond")
    app.server.start()
    app.click("Retry")
    expect(app.errors).to_have_count(1)  # The connection error is gone.
    app.click("Add to Bob")
    expect(app.tray).to_contain_text(re.compile(r"Added [\d.]+ s of speech to Bob"))
    assert count_recordings(database) == {"Ann": 6, "Bob": 7}
    expect(app.errors).to_have_count(0)
    app.click("Undo")
    expect(app.page.locator("#speakers small").last).to_contain_text("6 recordings")

    app.click("Listen")
    expect(app.live_speaker).to_have_text("Bob")


def test_recording_locks_the_name_and_can_be_discarded_or_downloaded(app, database, get_wav):
    app.set_microphone(get_wav((CY, 0), (CY, 1)))
    app.start_recording("Cy", seconds=0)
    app.speaker_names.first.click()
    expect(app.page.get_by_role("button", name="Add more")).to_be_disabled()
    expect(app.name_input).not_to_be_editable()
    app.click("Discard")
    assert app.get_microphone_state() == "ended"
    expect(app.tray).to_be_empty()

    app.start_recording("..")
    app.unplug_microphone()
    expect(app.tray).to_contain_text("microphone was disconnected")
    expect(app.errors).to_contain_text('cannot be named ".."')
    with app.page.expect_download() as download:
        app.click("Download")
    assert soundfile.info(download.value.path()).duration > 0.5
    assert count_recordings(database) == {"Ann": 6, "Bob": 6}
    app.click("Change name")
    app.submit_name("Cy")
    expect(app.speaker_names).to_have_text(["Ann", "Bob", "Cy"])


def test_dropped_directory_is_enrolled_and_errors_persist(app, database, speaker_corpus, tmp_path):
    directory = shutil.copytree(
        speaker_corpus / f"voice2-{CY:02}/day1", tmp_path / "cy/day1"
    ).parent
    (directory / "notes.txt").write_text("milk")
    (directory / ".DS_Store").write_text("hidden")
    box = app.page.locator("#enrollment").bounding_box()
    drag = {"x": box["x"] + 50, "y": box["y"] + 20}
    drag["data"] = {"items": [], "files": [str(directory)], "dragOperationsMask": 1}
    devtools = app.page.context.new_cdp_session(app.page)
    for event_type in "dragEnter", "dragOver", "drop":
        devtools.send("Input.dispatchDragEvent", {"type": event_type, **drag})
    expect(app.dialog).to_contain_text("3 files")
    app.submit_name("Cy")
    expect(app.errors).to_contain_text("notes.txt")
    assert count_recordings(database)["Cy"] == 2
    expect(app.tray.locator(".warning")).to_have_text([re.compile("Cy.* s of speech")])

    app.drop(
        "#enrollment", {"rest.wav": encode_audio(read_samples(list_clips(speaker_corpus, CY)))}
    )
    expect(app.page.locator("#speakers")).to_contain_text("3 recordings")
    expect(app.tray.locator(".warning")).to_have_count(0)
    expect(app.errors).to_contain_text("notes.txt")
