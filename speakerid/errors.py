"""The errors and warnings that speakerid raises about its input."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Remedy:
    """A parameter that resolves an error. Each interface formats it in its own syntax.

    Attributes
    ----------
    parameter
        The name in the Python API, such as ``force`` or ``allow_commands``.
    purpose
        An infinitive clause that completes the sentence, such as ``to enroll it anyway``.
    value
        The value to pass, or None if the user has to choose one.
    """

    parameter: str
    purpose: str
    value: bool | int | str | None = None


class SpeakerIdError(ValueError):
    """Invalid input. The message names the input and the cause.

    Attributes
    ----------
    cause
        The message without the remedy. It names no command-line option.
    code
        A stable identifier for programs, which does not change when the message is reworded.
    remedy
        The parameter that resolves the error, if there is one.
    """

    code = "invalid"

    def __init__(
        self, message: str, code: str | None = None, *, remedy: Remedy | None = None
    ) -> None:
        super().__init__(message)
        self.cause = message
        self.code = code or self.code
        self.remedy = remedy

    def __str__(self) -> str:
        """Return the cause, followed by the remedy as a Python keyword argument."""
        if self.remedy is None:
            return self.cause
        value = "..." if self.remedy.value is None else repr(self.remedy.value)
        return f"{self.cause}; pass {self.remedy.parameter}={value} {self.remedy.purpose}"


class AudioError(SpeakerIdError):
    """One recording is unusable. Batch operations skip it and continue."""

    code = "unreadable"
    file: str | None = None
    """The name of the recording, if it is known."""


class SpeakerIdWarning(UserWarning):
    """A problem with the input that did not prevent a result."""


def warn(message: str) -> None:
    """Issue a `SpeakerIdWarning` that is attributed to the caller's caller."""
    warnings.warn(message, SpeakerIdWarning, stacklevel=3)


def format_truncated_list(
    names: Sequence[object], total_count: int | None = None, max_count: int = 5
) -> str:
    """Format the first `max_count` of `total_count` names, as in ``a, b, c and 12 more``."""
    shown_names = [str(name) for name in names[:max_count]]
    if total_count is None:
        total_count = len(names)
    omitted_count = total_count - len(shown_names)
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(shown_names) + suffix


def require(condition: object, message: str) -> None:
    """Raise `SpeakerIdError` with `message` unless `condition` is true."""
    if not condition:
        raise SpeakerIdError(message)
