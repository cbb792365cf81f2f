"""Conversion between objects in memory and the records that define their stored form."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar, Self

import msgspec
import numpy as np

from speakerid.errors import SpeakerIdError

AnyPart = dict[str, Any]  # A `Part` of any kind. `restore_part` validates it.


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field=None):
    """A node of a stored file. Its field names are stored, and never change once released."""


class Part(Record, frozen=True, tag_field="kind"):
    """A record of a tagged union. Its `tag` is stored in the field ``kind``."""


def to_builtins(value: object) -> Any:
    """Convert records and dataclasses to a tree of dictionaries, lists, numbers and arrays."""
    return msgspec.to_builtins(value, builtin_types=[np.ndarray], enc_hook=np.generic.item)


def to_record[R](value: Any, record: type[R], **converted: object) -> R:
    """Convert the dataclass `value` to a `record`, with the fields in `converted` replaced.

    A field that the record lacks raises an error, so a setting cannot be omitted by mistake.
    """
    field_values = {field.name: getattr(value, field.name) for field in fields(value)}
    return msgspec.convert(to_builtins(field_values | converted), record)


def from_record[T](record: Record, cls: type[T], **converted: object) -> T:
    """Convert `record` to the dataclass `cls`, with the fields in `converted` replaced."""
    return msgspec.convert(to_builtins(record) | converted, cls)


class Storable:
    """A mixin that stores a dataclass field by field, in the `Part` class `record`."""

    record: ClassVar[Any]

    def store(self) -> Part:
        """Return the record of this dataclass for a model file."""
        return to_record(self, self.record)

    @classmethod
    def restore(cls, record: Any) -> Self:
        """Deserialize the record that `store` returns."""
        return from_record(record, cls)


def get_kind(part: Any) -> str:
    """Return the tag under which a stream, a VAD or a calibration is stored."""
    return part.record.__struct_config__.tag


def restore_part(tree: Mapping[str, Any], registry: Mapping[str, Any]) -> Any:
    """Restore a stored `Part` with the class that `registry` has for its kind."""
    if (cls := registry.get(tree["kind"])) is None:
        raise SpeakerIdError(
            f"the model has a component of an unknown kind, {tree['kind']!r:.40}; "
            f"expected one of {', '.join(registry)}"
        )
    return cls.restore(msgspec.convert(tree, cls.record))
