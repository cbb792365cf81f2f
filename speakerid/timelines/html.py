"""A self-contained web page that shows timelines and plays their audio."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

import jinja2

from speakerid.data.source import Source
from speakerid.timelines.text import format_timestamp, sanitize_line
lazy from speakerid.timelines.playback import encode_mp3


def render_html(timelines: Sequence[Any]) -> str:
    """Render `Timeline` objects as one HTML page, embedding each one's `audio` if it is set."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["timestamp"] = _format_short_timestamp
    environment.filters["sanitize"] = sanitize_line
    environment.filters["base64_mp3"] = _encode_base64_mp3
    return environment.get_template("timeline.html").render(timelines=timelines)


def _format_short_timestamp(seconds: float) -> str:
    return format_timestamp(seconds, decimals=0).removeprefix("00:")


def _encode_base64_mp3(audio: Source) -> str:
    return b64encode(encode_mp3(audio)).decode()
