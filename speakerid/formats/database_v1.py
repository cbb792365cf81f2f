"""Database format 1: read access through the current interface, and the upgrade.

Format 1 stored one sum of statistics per speaker, which appears here as one group of recordings.
Its arrays are concatenated without names or shapes, so reading them requires an `ArrayLayout`.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from speakerid.data.audio import Source, read_pieces
from speakerid.data.decoders import open_decoder
from speakerid.formats.database import (
    Speaker,
    StoredRecording,
    Tables,
    compute_recording_id,
    fold_name,
)
from speakerid.formats.model_v1 import QUALITY_MEASURES
from speakerid.formats.speaker_models import ArrayRecord, SpeakerModelRecord, StatsRecord

SCHEMA = (
    "CREATE TABLE speakers (name TEXT PRIMARY KEY, recordings INTEGER, seconds REAL)",
    "CREATE TABLE profiles (name TEXT PRIMARY KEY, checksum INTEGER, data BLOB)",
    "CREATE TABLE voiceprints (name TEXT PRIMARY KEY, checksum INTEGER, data BLOB)",
    "CREATE TABLE recordings (name TEXT, digest BLOB, PRIMARY KEY (name, digest)) WITHOUT ROWID",
    "CREATE INDEX owners ON recordings (digest)",
)
# The arrays of a stream's statistics, in their stored order.
STATISTICS_FIELDS = ("n_frames", "log_likelihood", "counts", "first", "second")
DIGEST_STRIDE = 251


class ArrayLayout(NamedTuple):
    """Template arrays with the shapes and dtypes that each stream of the model stores."""

    stats: list[dict[str, np.ndarray]]
    vectors: list[np.ndarray]


class TablesV1(Tables):
    """The read-only queries of `Tables` on a format 1 database."""

    def __init__(self, connection: sqlite3.Connection, path: Path, layout: ArrayLayout) -> None:
        super().__init__(connection, path)
        self._layout = layout

    def list_speakers(self) -> list[Speaker]:
        """List the speakers by name, with their recording counts and speech durations."""
        rows = self._fetch_rows(tuple[str, int, float], "SELECT * FROM speakers ORDER BY name")
        return [Speaker(*row) for row in rows]

    def list_names(self) -> list[str]:
        """List the speaker names, sorted by lowest recording digest."""
        return self._fetch_column(
            str, "SELECT name FROM recordings GROUP BY name ORDER BY min(digest), name"
        )

    def has_speaker(self, name: str) -> bool:
        """Return whether a speaker named exactly `name` is enrolled."""
        return bool(self._fetch_column(str, "SELECT name FROM speakers WHERE name = ?", name))

    def find_similar_names(self, name: str) -> list[str]:
        """Return the enrolled names that equal `name` after `fold_name`."""
        return [other for other in self.list_names() if fold_name(other) == fold_name(name)]

    def list_recordings(self, name: str) -> list[StoredRecording]:
        """Return all of a speaker's recordings as one group, or an empty list if not enrolled."""
        digests = self._fetch_column(bytes, "SELECT digest FROM recordings WHERE name = ?", name)
        if not digests:
            return []
        seconds = self._fetch_value(float, "SELECT seconds FROM speakers WHERE name = ?", name)
        return [StoredRecording(compute_recording_id(digests), seconds, None, frozenset(digests))]

    def read_stats(self, name: str, recording_id: str) -> bytes:
        """Convert the summed statistics of the speaker `name` to a serialized `StatsRecord`."""
        templates = [
            {
                field_name: stream_templates[field_name]
                for field_name in STATISTICS_FIELDS
                if field_name in stream_templates
            }
            for stream_templates in self._layout.stats
        ]
        flat_templates = [
            array for stream_templates in templates for array in stream_templates.values()
        ]
        arrays = self._read_arrays("profiles", name, [np.zeros(3), *flat_templates])
        seconds, wideband_seconds, dynamic_range_sum = next(arrays).tolist()
        streams = [
            {field_name: ArrayRecord.from_array(next(arrays)) for field_name in stream_templates}
            for stream_templates in templates
        ]
        measures = {"dynamic_range_db": (dynamic_range_sum, seconds)}
        return msgspec.msgpack.encode(StatsRecord(streams, seconds, wideband_seconds, measures))

    def iter_speaker_models(self, names: Iterable[str]) -> Iterator[bytes]:
        """Yield each speaker's model, converted to a serialized `SpeakerModelRecord`."""
        vectors = self._layout.vectors
        templates = [*vectors, np.zeros((len(vectors), 2)), np.zeros((2, len(QUALITY_MEASURES)))]
        for name in names:
            *stored_vectors, moments, quality = self._read_arrays("voiceprints", name, templates)
            wideband, narrowband = (
                dict(zip(QUALITY_MEASURES, band, strict=True)) for band in quality.tolist()
            )
            record = SpeakerModelRecord(
                [*map(ArrayRecord.from_array, stored_vectors)],
                ArrayRecord.from_array(moments),
                (wideband, narrowband),
            )
            yield msgspec.msgpack.encode(record)

    def upgrade(self) -> Tables:
        """Migrate all speakers to the current schema, within the open transaction."""
        new_tables = Tables(self.connection, self.path)
        new_tables.create_tables()
        for name in self.list_names():
            for group in self.list_recordings(name):
                new_tables.put_recording(name, group, self.read_stats(name, group.id))
            new_tables.put_speaker_model(name, *self.iter_speaker_models([name]))
            for table in "profiles", "voiceprints":  # Frees their pages for the next speaker.
                self.connection.execute(f"DELETE FROM {table} WHERE name = ?", (name,))
        for table in "speakers", "profiles", "voiceprints", "recordings":
            self.connection.execute(f"DROP TABLE {table}")
        return new_tables

    def _read_arrays(
        self, table: str, name: str, templates: list[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Split the blob of `name` in `table` into arrays shaped and typed like `templates`."""
        data = self._fetch_verified_blob(
            name, f"SELECT checksum, data FROM {table} WHERE name = ?", name
        )
        if len(data) != sum(template.nbytes for template in templates):
            raise self.make_corruption_error()
        offset = 0
        for template in templates:
            yield np.frombuffer(data, template.dtype, template.size, offset).reshape(template.shape)
            offset += template.nbytes


def compute_digest(source: Source, channel: int | str | None) -> bytes:
    """Compute format 1's digest of a recording: the hash of every 251st decoded sample."""
    with ExitStack() as stack:
        rate = open_decoder(source, stack).rate
    digest = hashlib.sha256()
    for chunk in read_pieces(source, rate, channel=channel):
        digest.update(chunk[::DIGEST_STRIDE].tobytes())
    return digest.digest()
