"""The page's main workflow in headless Firefox, driven through WebDriver BiDi."""

import json
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from serving import TIMEOUT, ThreadServer, encode_audio, list_clips, read_samples, wait_until
from websockets.sync.client import connect

import speakerid as sid

FIREFOX = shutil.which("firefox-esr")
PREFERENCES = {
    "media.navigator.permission.disabled": True,
    "network.dns.disabled": True,  # With no proxy either, Firefox contacts no other host.
    "network.proxy.type": 0,
}
CLICK_BUTTON = """(label) => {
    const button = [...document.querySelectorAll("button")].find(
        (button) => (button.ariaLabel ?? button.innerText) === label && button.checkVisibility()
    );
    button?.click();
    return button?.disabled === false;
}"""
FILL_INPUT = """(selector, value) => {
    const input = Object.assign(document.querySelector(selector), { value });
    input.dispatchEvent(new Event("input", { bubbles: true }));
}"""

pytestmark = [
    pytest.mark.skipif(not FIREFOX, reason="firefox-esr is not installed"),
    pytest.mark.skipif(not shutil.which("pulseaudio"), reason="pulseaudio is not installed"),
    pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning"),
]


class FirefoxTab:
    """A minimal WebDriver BiDi client that collects the page's errors."""

    def __init__(self, websocket):
        self._websocket = websocket
        self.errors = []
        self.send_command("session.new", capabilities={})
        self.send_command("session.subscribe", events=["log.entryAdded"])
        self._context = self.send_command("browsingContext.getTree")["contexts"][0]["context"]

    def send_command(self, method, **parameters):
        self._websocket.send(json.dumps({"id": 1, "method": method, "params": parameters}))
        while (message := json.loads(self._websocket.recv(TIMEOUT)))["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def navigate(self, url):
        self.send_command(
            "browsingContext.navigate", context=self._context, url=url, wait="complete"
        )

    def call_function(self, function, *arguments):
        """Call a JavaScript function with string arguments, and return BiDi's remote value."""
        result = self.send_command(
            "script.callFunction",
            functionDeclaration=function,
            arguments=[{"type": "string", "value": argument} for argument in arguments],
            target={"context": self._context},
            awaitPromise=True,
            userActivation=True,
        )
        assert result["type"] == "success", result
        return result["result"]

    def click(self, label):
        wait_until(lambda: self.call_function(CLICK_BUTTON, label)["value"], interval=0.2)

    def fill(self, selector, text):
        self.call_function(FILL_INPUT, selector, text)

    def select_file(self, card, path):
        element = self.call_function(f"() => document.querySelector('{card} [type=file]')")
        self.send_command(
            "input.setFiles", context=self._context, element=element, files=[str(path)]
        )

    def wait_for_text(self, selector, pattern):
        get_text = f"() => document.querySelector('{selector}').innerText"
        wait_until(lambda: re.search(pattern, self.call_function(get_text)["value"]), interval=0.2)


@contextmanager
def run_in_background(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.fixture
def sound_server(monkeypatch):
    """A private PulseAudio server whose microphone receives what is played.

    Firefox's own fake microphone plays only a tone, and its Web Audio requires an output device.
    """
    with tempfile.TemporaryDirectory() as directory:  # A socket's path must be short.
        socket_path = Path(directory, "socket")
        for variable in "HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR":
            monkeypatch.setenv(variable, directory)
        monkeypatch.setenv("PULSE_SERVER", f"unix:{socket_path}")
        modules = [
            "module-null-sink sink_name=room",
            "module-remap-source master=room.monitor",
            f"module-native-protocol-unix auth-anonymous=1 socket={socket_path}",
        ]
        options = [f"--load={module}" for module in modules]
        with run_in_background("pulseaudio", "-n", "--exit-idle-time=-1", *options):
            wait_until(socket_path.exists)
            yield


@pytest.fixture
def tab(tmp_path, sound_server):
    (profile := tmp_path / "profile").mkdir()
    lines = [f'user_pref("{name}", {json.dumps(value)});\n' for name, value in PREFERENCES.items()]
    (profile / "user.js").write_text("".join(lines))
    command = [FIREFOX, "--headless", "--profile", profile, "--remote-debugging-port", "0"]
    log_path = tmp_path / "firefox.log"
    with log_path.open("w") as log, run_in_background(*command, stdout=log, stderr=log):
        address = wait_until(lambda: re.search(r"(ws://\S+)\n", log_path.read_text()))[1]
        with connect(f"{address}/session", proxy=None, open_timeout=TIMEOUT) as websocket:
            yield FirefoxTab(websocket)


def test_enroll_listen_diarize_and_rename(tab, tmp_path, calibrated_system, speaker_corpus):
    ann_clips, bob_clips = list_clips(speaker_corpus, 1), list_clips(speaker_corpus, 2)
    database = sid.SpeakerDatabase(tmp_path / "home.db", calibrated_system)
    database.enroll("Ann", ann_clips[:6])
    database.enroll("Bob", bob_clips[:6])
    with ThreadServer(database) as server:
        tab.navigate(server.address)
        tab.fill("#token", f"{server.address}/?token={server.token}")
        tab.click("Open")
        tab.wait_for_text("#speakers", "Bob")

        speech_path = tmp_path / "bob.wav"
        speech_path.write_bytes(encode_audio(read_samples(bob_clips[6:] * 20)))
        with run_in_background("paplay", speech_path):
            tab.fill("#name", "bob")
            tab.click("Record")
            tab.wait_for_text("#enrollment-hint", r"about (1\d|2[0-7]) s more")
            tab.click("Stop and add")
            tab.click("Add to Bob")
            tab.wait_for_text("#speakers", "7 recordings")
            tab.click("Listen")
            tab.wait_for_text("#live-speaker", "Bob")
            tab.click("Stop")

        aiff_path = tmp_path / "ann.aiff"  # The browser cannot decode AIFF.
        aiff_path.write_bytes(encode_audio(read_samples(ann_clips[6:]), "AIFF"))
        tab.select_file("#live", aiff_path)
        tab.wait_for_text("#live-speaker", "Ann")
        tab.select_file("#timeline", aiff_path)
        tab.wait_for_text("#lanes", "Ann")
        tab.click("Play the next turn of Ann")
        assert not tab.call_function("() => document.querySelector('audio').paused")["value"]

        tab.call_function("() => document.querySelector('summary').click()")
        tab.click("Rename")
        tab.fill("#dialog-name", "Annie")
        tab.call_function("() => document.querySelector('#dialog-confirm').click()")
        tab.wait_for_text("#lanes", "Annie")
    assert [speaker.name for speaker in database.speakers()] == ["Annie", "Bob"]
    assert not tab.errors
