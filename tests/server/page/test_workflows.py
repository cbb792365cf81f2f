"""Complete workflows: with real speech, and with only a keyboard."""

import re

import audio_kinds
import pytest
from playwright.sync_api import expect
from serving import encode_audio, list_names, read_samples

import speakerid as sid

MARKUP_NAME = "<img src=x onerror=alert(1)> & Bob"
MAX_TAB_PRESSES = 60

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")


def concatenate_recordings(*directories):
    paths = [path for directory in directories for path in sorted(directory.iterdir())]
    return encode_audio(read_samples(paths))


def test_real_speech_from_enrollment_to_timeline(open_app, tmp_path, test_data):
    readers = test_data / "speech/dev/enroll"  # Each of these readers has four sessions.
    ann, bob, cy = (sorted(readers.glob(f"{reader}-*")) for reader in (1630, 116, 1255))
    with open_app(sid.SpeakerDatabase(tmp_path / "home.db")) as app:
        page = app.page
        assert app.server.token not in page.url
        app.set_microphone(concatenate_recordings(ann[0]))
        app.start_recording("Ann", seconds=5)
        app.click("Stop and add")
        expect(page.locator("#enrollment-hint")).to_contain_text(re.compile(r"Ann has \d+ s"))
        app.drop("#enrollment", {"ann.wav": concatenate_recordings(ann[2])})
        expect(page.locator("#speakers")).to_contain_text("2 recordings")
        app.name_input.fill(MARKUP_NAME)
        app.drop(
            "#enrollment",
            {f"<i>{index}.wav": concatenate_recordings(bob[index]) for index in range(3)},
        )
        expect(page.locator("#speakers")).to_contain_text("3 recordings")

        for sessions, expected_name in (ann, "Ann"), (bob, MARKUP_NAME), (cy, "Unknown speaker"):
            app.set_microphone(concatenate_recordings(sessions[3]))
            app.click("Listen")
            expect(app.live_speaker).to_have_text(expected_name)
            page.wait_for_timeout(4000 if sessions is cy else 0)  # Allow a false accept to occur.
            app.click("Stop")
        results = page.locator("#live-results .name")
        expect(results.filter(has_not_text="Unknown speaker")).to_have_text([MARKUP_NAME, "Ann"])
        expect(results.first).to_have_text("Unknown speaker")

        app.drop("#timeline", {"dinner.wav": concatenate_recordings(ann[3], cy[0], bob[3])})
        expect(app.lane_names).to_have_text(["Ann", "Unknown speaker 1", MARKUP_NAME])
        app.click("Name Unknown speaker 1")
        app.submit_name("Cy")
        expect(app.lane_names).to_have_text(["Ann", "Cy", MARKUP_NAME])
        page.reload()
        expect(app.speaker_names).to_have_text([MARKUP_NAME, "Ann", "Cy"])
        app.drop("#timeline", {"later.wav": concatenate_recordings(cy[2])})
        expect(app.lane_names).to_have_text(["Cy"])


def test_keyboard_navigation_on_narrow_viewport_without_microphone(
    open_app, tmp_path, calibrated_system, speech
):
    long_name = "W" * 80 + " 2"
    database = sid.SpeakerDatabase(tmp_path / "home.db", calibrated_system)
    with open_app(database, viewport={"width": 360, "height": 640}) as app:
        page, keyboard = app.page, app.page.keyboard

        def focus_and_activate(label):
            """Press Tab until the focused element's text ends with `label`, then press Enter."""
            for _ in range(MAX_TAB_PRESSES):
                keyboard.press("Tab")
                if page.evaluate("document.activeElement.innerText").strip().endswith(label):
                    return keyboard.press("Enter")
            pytest.fail(
                f"element {label!r} did not receive focus within {MAX_TAB_PRESSES} Tab presses"
            )

        page.evaluate("""() => {
            navigator.mediaDevices.getUserMedia = () =>
                Promise.reject(new DOMException("", "NotFoundError"));
        }""")
        focus_and_activate("Listen")
        expect(app.errors).to_contain_text("Nobody is enrolled yet")
        keyboard.type(long_name)
        focus_and_activate("Record")
        expect(app.errors.first).to_contain_text("No microphone was found")
        with page.expect_file_chooser() as chooser:
            focus_and_activate("Choose files")
        call = audio_kinds.BUILDERS["call.flac"](speech)
        chooser.value.set_files({"name": "call.flac", "mimeType": "audio/flac", "buffer": call})
        expect(page.get_by_role("button", name="Use channel 1")).to_be_in_viewport()
        expect(app.tray).not_to_contain_text(re.compile("--|channel="))
        focus_and_activate("Use channel 1")
        expect(app.speaker_names).to_have_text([long_name])
        expect(page.get_by_role("log")).to_contain_text("Added")
        expect(app.tray).not_to_contain_text("Nobody is enrolled")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert app.speaker_names.evaluate("name => name.scrollWidth <= name.clientWidth")

        for name in "Zoe", "Émile", "ann":
            database.enroll(name, (speech, 16_000), force=True)
        app.simulate_tab_focus()
        expect(app.speaker_names).to_have_text(["ann", "Émile", long_name, "Zoe"])
        page.locator("#speakers-title").focus()
        focus_and_activate("1 recording")
        focus_and_activate("Rename")
        keyboard.type("Zoe\n")
        expect(app.dialog.locator(".error")).to_contain_text("Zoe")
        keyboard.press("Escape")
        focus_and_activate("Remove")
        keyboard.press("Shift+Tab")  # The focus starts on Cancel.
        keyboard.press("Enter")
        expect(app.speaker_names).to_have_count(3)
        assert "ann" not in list_names(app.server.client)
