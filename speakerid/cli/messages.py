"""Rendering of the library's errors and warnings in command-line terms."""

import logging
import re

from speakerid.errors import SpeakerIdError

# Python parameters whose CLI option is not the parameter name in kebab case.
OPTION_NAMES = {"raw_rate": "rate", "n_components": "components", "n_jobs": "jobs"}
# The hint for each error code that is resolved by another command instead of an option.
COMMAND_HINTS = {
    "nobody-enrolled": "add a speaker with `speakerid enroll`",
    "model-mismatch": "`speakerid speakers move` converts a database to another model",
}
# Matches a `Remedy` formatted by `SpeakerIdError.__str__`, which warnings and reports embed.
_PYTHON_REMEDY = re.compile(r"; pass (?P<parameter>\w+)=(?P<value>'[^']*'|\S+)(?= )")


def format_message(message: str) -> str:
    """Rewrite each remedy in `message` as an option: ``pass force=True`` as ``give --force``."""
    return _PYTHON_REMEDY.sub(_format_remedy, message)


def format_error(error: Exception) -> str:
    """Format an error with its remedy as an option, and with the hint for its code."""
    message = format_message(str(error))
    if isinstance(error, SpeakerIdError) and error.code in COMMAND_HINTS:
        return f"{message}; {COMMAND_HINTS[error.code]}"
    return message


class MessageFormatter(logging.Formatter):
    """A formatter that applies `format_message` to each log record."""

    def format(self, record: logging.LogRecord) -> str:
        return format_message(super().format(record))


def _format_remedy(match: re.Match[str]) -> str:
    """Convert a match of `_PYTHON_REMEDY` to the equivalent command-line option."""
    parameter, value = match["parameter"], match["value"]
    option_name = OPTION_NAMES.get(parameter, parameter).replace("_", "-")
    if value == "False":
        return f"; give --no-{option_name}"
    if value in ("True", "..."):
        return f"; give --{option_name}"
    return f"; give --{option_name} {value.strip("'")}"
