"""The page object, and the speakers that the tests enroll."""

import base64
import re

from playwright.sync_api import expect

ANN, BOB, CY = 1, 2, 4  # Speaker numbers in the synthetic corpus.

DROP_FILES = """(card, files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, base64] of files) {
        dataTransfer.items.add(new File([Uint8Array.fromBase64(base64)], name));
    }
    card.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


class App:
    """A page object with the web page's locators and user actions."""

    def __init__(self, page, server, microphone_path):
        self.page, self.server, self._microphone_path = page, server, microphone_path
        self.dialog = page.locator("dialog")
        self.tray = page.locator("#notifications")
        self.errors = self.tray.locator(".error")
        self.name_input = page.locator("#name")
        self.speaker_names = page.locator("#speakers .name")
        self.lane_names = page.locator("#lanes .name")
        self.live_speaker = page.locator("#live-speaker")

    def open(self):
        self.page.goto(f"{self.server.address}/?token={self.server.token}")
        expect(self.page.locator("main")).to_be_visible()

    def click(self, label, within=None):
        (within or self.page).get_by_role("button", name=label, exact=True).click()

    def click_speaker_action(self, name, label):
        row = self.page.locator("#speakers > ul > li", has=self.page.get_by_text(name, exact=True))
        if not row.locator("details[open]").count():
            row.locator("summary").click()
        self.click(label, row)

    def submit_name(self, name):
        self.dialog.get_by_label("Name").fill(name)
        self.dialog.locator("#dialog-confirm").click()

    def drop(self, card, files):
        encoded = [(name, base64.b64encode(data).decode()) for name, data in files.items()]
        self.page.locator(card).evaluate(DROP_FILES, encoded)

    def set_microphone(self, wav_data):
        self._microphone_path.write_bytes(wav_data)  # Chromium reads it at each use.

    def start_recording(self, name, seconds=2):
        """Start recording, and return once the meter has counted `seconds` of speech."""
        self.name_input.fill(name)
        self.click("Record")
        hint = self.page.locator("#enrollment-hint")
        expect(hint).to_contain_text("Speak normally")
        initial_seconds = int(re.search(r"about (\d+)", hint.inner_text())[1])
        remaining = "|".join(map(str, range(initial_seconds - seconds + 1)))
        expect(hint).to_contain_text(re.compile(rf"about ({remaining}) s more"))

    def simulate_tab_focus(self):
        self.page.evaluate("window.dispatchEvent(new Event('focus'))")

    def get_microphone_state(self):
        return self.page.evaluate("microphoneTrack.readyState")

    def unplug_microphone(self):
        self.page.evaluate("microphoneTrack.dispatchEvent(new Event('ended'))")


def count_recordings(database):
    return {speaker.name: speaker.recordings for speaker in database.speakers()}
