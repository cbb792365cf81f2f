"""``speakerid listen``: speaker identification on a microphone or standard input."""

import logging
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Argument
lazy import sounddevice

from speakerid.cli.options import Database, ExpectedModel, Json, Network, declare_option
from speakerid.cli.recognition import Among, ClosedSet, Threshold, parse_candidate_names
from speakerid.cli.results import print_json
from speakerid.errors import SpeakerIdError, warn
lazy from speakerid.formats.transactions import check_exists
lazy from speakerid.live import Event
lazy from speakerid.speakers import SpeakerDatabase

DEFAULT_MICROPHONE_RATE = 16_000
AUDIO_FILE_SIGNATURES = (b"RIFF", b"fLaC", b"OggS", b"ID3", b"FORM", b"\x1aE\xdf\xa3")

log = logging.getLogger(__name__)


def identify_live_audio(
    db: Database,
    source: Annotated[
        str | None,
        Argument(metavar="[-]", help="Read standard input; by default a microphone."),
    ] = None,
    rate: Annotated[
        int | None,
        declare_option(
            "HZ",
            "The sample rate of the 16-bit mono PCM. Required for standard input; "
            "a microphone defaults to 16000, or to its native sample rate.",
        ),
    ] = None,
    device: Annotated[
        str | None, declare_option("D", "The input device's index, or a substring of its name.")
    ] = None,
    far: Annotated[
        float,
        declare_option("RATE", "The false-accept rate per speech segment of an impostor."),
    ] = 0.01,
    threshold: Threshold = None,
    closed_set: ClosedSet = False,
    among: Among = None,
    as_json: Json = False,
    model: ExpectedModel = None,
    network: Network = None,
) -> None:
    """Identify speakers in live audio, until the input ends or Ctrl-C."""
    if source not in (None, "-"):
        raise SpeakerIdError(
            f"the source is {source!r}; expected '-' for standard input, or no argument for a "
            "microphone. Use `speakerid diarize` for a file"
        )
    if source and rate is None:
        raise SpeakerIdError("--rate is required to read raw 16-bit mono PCM from standard input")
    check_exists(db)
    database = SpeakerDatabase(db, model, network=network)
    names = parse_candidate_names(among, database)

    def print_stream_events(chunks: Iterable[bytes], stream_rate: int) -> None:
        listener = database.listen(
            stream_rate, far=far, threshold=threshold, closed_set=closed_set, among=names
        )
        try:
            with suppress(KeyboardInterrupt):
                for chunk in chunks:
                    _print_events(listener.feed(chunk), as_json)
        finally:  # Emit the open segment's end event even if the device fails.
            _print_events(listener.close(), as_json)

    if source and rate is not None:
        print_stream_events(_read_standard_input(), rate)
    else:
        stream, rate = _open_microphone(DEFAULT_MICROPHONE_RATE if rate is None else rate, device)
        with closing(_read_microphone(stream, rate)) as chunks:
            print_stream_events(chunks, rate)


def _print_events(events: Iterable[Event], as_json: bool) -> None:
    for event in events:
        if as_json:
            print_json(event.to_dict())
        else:
            print(event, flush=True)


def _read_standard_input() -> Iterator[bytes]:
    """Yield chunks of raw PCM as they arrive. Raises `SpeakerIdError` for a file header."""
    chunk = sys.stdin.buffer.read(4)
    if chunk.startswith(AUDIO_FILE_SIGNATURES):
        raise SpeakerIdError(
            "standard input is an audio file; expected raw 16-bit mono PCM. "
            "Convert it with `ffmpeg -i FILE -f s16le -ac 1 -ar RATE -`"
        )
    while chunk:
        yield chunk
        chunk = sys.stdin.buffer.read1(1 << 16)  # type: ignore[union-attr]


def _open_microphone(rate: int, device: str | None) -> tuple[Any, int]:
    """Return a `sounddevice.RawInputStream` of `device`, and its sample rate in Hz.

    The sample rate is `rate` if the device supports it, otherwise the device's default.
    """
    if not find_spec("sounddevice"):
        raise SpeakerIdError(
            "microphone input requires the `sounddevice` package, which is not installed; "
            "run `pip install '.[microphone]'` in the project directory"
        )
    device_id = int(device) if device and device.isdecimal() else device
    stream_options = {"device": device_id, "channels": 1, "dtype": "int16", "latency": 1}
    try:
        try:
            return sounddevice.RawInputStream(rate, **stream_options), rate
        except sounddevice.PortAudioError:
            device_rate = round(sounddevice.query_devices(device_id, "input")["default_samplerate"])
            stream = sounddevice.RawInputStream(device_rate, **stream_options)
            log.info("The microphone does not support %d Hz; using %d Hz.", rate, device_rate)
            return stream, device_rate
    except OSError as error:
        raise SpeakerIdError(f"microphone input needs the PortAudio library: {error}") from None
    except (sounddevice.PortAudioError, ValueError) as error:
        hint = "`python -m sounddevice` lists the devices"
        raise SpeakerIdError(f"cannot open the microphone: {error}; {hint}") from None


def _read_microphone(stream: Any, rate: int) -> Generator[bytes]:
    """Start the `sounddevice.RawInputStream`, and yield 16-bit PCM in chunks of 0.1 seconds."""
    try:
        with stream:
            log.info("Listening. Ctrl-C stops.")
            while True:
                pcm_buffer, has_overflowed = stream.read(rate // 10)
                if has_overflowed:
                    warn("the microphone's buffer overflowed, and some audio was lost")
                yield bytes(pcm_buffer)
    except sounddevice.PortAudioError as error:
        raise SpeakerIdError(f"the microphone was disconnected or failed: {error}") from None
