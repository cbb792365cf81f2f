"""Database format 2: SQLite, with a checksum on every speaker model and statistics blob."""

import io
import json
import secrets
import sqlite3
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from speakerid.errors import Remedy, SpeakerIdError
from speakerid.formats.records import Record, to_builtins

VERSION = 2
APPLICATION_ID = int.from_bytes(b"spID")
# `revision` changes with every write. `model` holds the bytes of a model file.
COMMON_SCHEMA = (
    "CREATE TABLE state (revision INTEGER NOT NULL)",
    "CREATE TABLE model (checksum INTEGER NOT NULL, data BLOB NOT NULL)",
)
# `voice` holds a SpeakerModelRecord, `stats` a StatsRecord and `origin` an Origin as JSON. Blobs
# have separate tables, so that listing speakers does not read them. A recording has one digest, or
# several if it is a group from format 1. These statements are compared with each file's schema.
SCHEMA = (
    "CREATE TABLE person (key INTEGER PRIMARY KEY, name TEXT UNIQUE, folded_name TEXT)",
    "CREATE TABLE voice (person INTEGER PRIMARY KEY, checksum INTEGER, data BLOB)",
    "CREATE TABLE recording "
    "(key INTEGER PRIMARY KEY, person INTEGER, id TEXT, speech_seconds REAL, origin TEXT)",
    "CREATE TABLE stats (recording INTEGER PRIMARY KEY, checksum INTEGER, data BLOB)",
    "CREATE TABLE digest (recording INTEGER, sha256 BLOB, PRIMARY KEY (recording, sha256)) "
    "WITHOUT ROWID",
    "CREATE INDEX person_by_folded_name ON person (folded_name)",
    "CREATE INDEX recording_by_person ON recording (person, id)",
    "CREATE INDEX digest_by_sha256 ON digest (sha256)",
)
_SPEAKER_KEY = "(SELECT key FROM person WHERE name = ?)"
_RECORDING_KEY = f"(SELECT key FROM recording WHERE person = {_SPEAKER_KEY} AND id = ?)"
# Invisible letters and marks outside Unicode's category Cf.
_INVISIBLE_CHARACTERS = "\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0"


class DatabaseError(SpeakerIdError):
    """An error about a database. `path` is part of ``str(error)``, but not of `cause`."""

    code = "database"

    def __init__(
        self,
        message: str,
        code: str | None = None,
        *,
        path: Path | None = None,
        remedy: Remedy | None = None,
    ) -> None:
        super().__init__(message, code, remedy=remedy)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path}: {super().__str__()}"


class Origin(Record, frozen=True, omit_defaults=True):
    """The source of an enrolled recording. Reloading the audio requires `path`."""

    name: str
    path: str | None = None
    start: float | None = None
    end: float | None = None
    channel: int | None = None
    offset: int | None = None
    features: str | None = None
    vad: tuple[str, str] | None = None
    raw_rate: int | None = None
    segments: tuple[tuple[float, float], ...] | None = None


@dataclass(frozen=True)
class Speaker:
    """An enrolled speaker, with the number of recordings and their total speech duration."""

    name: str
    recordings: int
    speech_seconds: float


@dataclass(frozen=True)
class StoredRecording:
    """The metadata of an enrolled recording. `digests` are SHA-256 hashes of its samples."""

    id: str
    speech_seconds: float
    origin: Origin | None
    """None for a group of recordings whose statistics format 1 stored as one sum."""
    digests: frozenset[bytes]


def compute_recording_id(digests: Iterable[bytes]) -> str:
    """Derive a recording id from `digests`, so that the id is the same in every database."""
    return min(digests).hex()[:12]


def fold_name(name: str) -> str:
    """Normalize the case and spacing of a name, and remove its invisible characters."""
    visible_characters = (
        character
        for character in unicodedata.normalize("NFKC", name)
        if unicodedata.category(character) != "Cf"
        and character not in _INVISIBLE_CHARACTERS
        and "VARIATION SELECTOR" not in unicodedata.name(character, "")
    )
    return unicodedata.normalize("NFKC", " ".join("".join(visible_characters).casefold().split()))


def compute_checksum(data: bytes, salt: str = "") -> int:
    """Return the CRC-32 of `salt` and `data`. The salt detects a blob in the wrong row."""
    return zlib.crc32(data, zlib.crc32(salt.encode()))


class _BlobFile(io.RawIOBase):
    """A read-only file object over an SQLite blob, which avoids copying the model at startup."""

    def __init__(self, blob: sqlite3.Blob) -> None:
        self._blob = blob

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._blob.seek(offset, whence)
        return self._blob.tell()

    def read(self, size: int = -1) -> bytes:
        return self._blob.read(size)

    def close(self) -> None:
        self._blob.close()
        super().close()


class BaseTables:
    """The tables that all format versions share, and type-checked queries."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self.connection, self.path = connection, path

    def open_model(self) -> Any:
        """Return a read-only file object over the stored model file."""
        row_id = self._fetch_value(int, "SELECT rowid FROM model")
        return _BlobFile(self.connection.blobopen("model", "data", row_id, readonly=True))

    def get_model_checksum(self) -> int:
        """Return the stored checksum of the embedded model file."""
        return self._fetch_value(int, "SELECT checksum FROM model")

    def get_revision(self) -> int:
        """Return the random number that every write replaces, for cache invalidation."""
        return self._fetch_value(int, "SELECT revision FROM state")

    def make_corruption_error(self) -> DatabaseError:
        """Create the `DatabaseError` for stored data that fails validation."""
        return DatabaseError("the database is corrupt or was altered", path=self.path)

    def _fetch_rows(self, row_type: Any, query: str, *values: object) -> list[Any]:
        """Run a query, and validate its rows against `row_type`."""
        rows = self.connection.execute(query, values).fetchall()
        try:
            return msgspec.convert(rows, list[row_type], builtin_types=[bytes])
        except msgspec.ValidationError:
            raise self.make_corruption_error() from None

    def _fetch_column[T](self, value_type: type[T], query: str, *values: object) -> list[T]:
        """Run a single-column `query` with the parameters `values`, and validate the results."""
        return [value for (value,) in self._fetch_rows(tuple[value_type], query, *values)]  # type: ignore[valid-type]

    def _fetch_value[T](self, value_type: type[T], query: str, *values: object) -> T:
        """Return the only value of a query. Raises `DatabaseError` for any other row count."""
        column = self._fetch_column(value_type, query, *values)
        if len(column) != 1:
            raise self.make_corruption_error()
        return column[0]

    def _fetch_verified_blob(self, salt: str, query: str, *values: object) -> bytes:
        """Run a query for one (checksum, data) row, and return the data if the checksum matches."""
        match self.connection.execute(query, values).fetchall():
            case [(int(checksum), bytes(data))] if checksum == compute_checksum(data, salt):
                return data
        raise self.make_corruption_error()


class Tables(BaseTables):
    """The speaker tables of a format 2 database, within one transaction."""

    def create_tables(self) -> None:
        """Create the tables of `SCHEMA`, and set the format version."""
        for statement in SCHEMA:
            self.connection.execute(statement)
        self.connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        self.connection.execute(f"PRAGMA user_version = {VERSION}")

    def list_speakers(self) -> list[Speaker]:
        """List the speakers by name, with their recording counts and speech durations."""
        query = """
            SELECT name, sum((SELECT count(*) FROM digest WHERE recording = recording.key)),
                round(total(speech_seconds), 2)
            FROM person JOIN recording ON person = person.key GROUP BY name ORDER BY name"""
        return [Speaker(*row) for row in self._fetch_rows(tuple[str, int, float], query)]

    def list_names(self) -> list[str]:
        """List the speaker names, sorted by lowest recording id, which renaming preserves."""
        min_id_query = "SELECT min(id) FROM recording WHERE person = person.key"
        return self._fetch_column(str, f"SELECT name FROM person ORDER BY ({min_id_query}), name")

    def has_speaker(self, name: str) -> bool:
        """Return whether a speaker named exactly `name` is enrolled."""
        return bool(self._fetch_column(int, "SELECT key FROM person WHERE name = ?", name))

    def find_similar_names(self, name: str) -> list[str]:
        """Return the enrolled names that equal `name` after `fold_name`."""
        return self._fetch_column(
            str, "SELECT name FROM person WHERE folded_name = ?", fold_name(name)
        )

    def list_recordings(self, name: str) -> list[StoredRecording]:
        """List a speaker's recordings in enrollment order."""
        query = f"SELECT * FROM recording WHERE person = {_SPEAKER_KEY} ORDER BY key"
        recordings = []
        rows = self._fetch_rows(tuple[int, int, str, float, str], query, name)
        for recording_key, _, recording_id, seconds, origin_json in rows:
            digests = self._fetch_column(
                bytes, "SELECT sha256 FROM digest WHERE recording = ?", recording_key
            )
            try:
                origin = msgspec.convert(json.loads(origin_json), Origin | None)
            except ValueError:
                raise self.make_corruption_error() from None
            recordings.append(StoredRecording(recording_id, seconds, origin, frozenset(digests)))
        return recordings

    def find_speakers_by_digest(self, digest: bytes) -> list[str]:
        """Return the speakers that have a recording whose samples have the hash `digest`."""
        query = """
            SELECT name FROM digest JOIN recording ON recording = recording.key
            JOIN person ON person = person.key WHERE sha256 = ?"""
        return self._fetch_column(str, query, digest)

    def read_stats(self, name: str, recording_id: str) -> bytes:
        """Return a recording's serialized `StatsRecord`, after verifying its checksum."""
        query = f"SELECT checksum, data FROM stats WHERE recording = {_RECORDING_KEY}"
        return self._fetch_verified_blob(recording_id, query, name, recording_id)

    def iter_speaker_models(self, names: Iterable[str]) -> Iterator[bytes]:
        """Yield each speaker's serialized `SpeakerModelRecord`, after verifying its checksum."""
        query = f"SELECT checksum, data FROM voice WHERE person = {_SPEAKER_KEY}"
        return (self._fetch_verified_blob(name, query, name) for name in names)

    def put_model(self, data: bytes) -> None:
        """Replace the stored model file with `data`."""
        self._execute_write("DELETE FROM model")
        self._execute_write("INSERT INTO model VALUES (?, ?)", compute_checksum(data), data)

    def put_recording(self, name: str, recording: StoredRecording, stats: bytes) -> None:
        """Insert `recording` and its `stats`, creating the speaker `name` if necessary.

        The caller must then call `put_speaker_model` in the same transaction.
        """
        self._execute_write(
            "INSERT OR IGNORE INTO person VALUES (NULL, ?, ?)", name, fold_name(name)
        )
        origin_json = json.dumps(to_builtins(recording.origin))
        row = name, recording.id, recording.speech_seconds, origin_json
        recording_key = self._execute_write(
            f"INSERT INTO recording VALUES (NULL, {_SPEAKER_KEY}, ?, ?, ?)", *row
        )
        self._execute_write(
            "INSERT INTO stats VALUES (?, ?, ?)",
            recording_key,
            compute_checksum(stats, recording.id),
            stats,
        )
        for digest in sorted(recording.digests):
            self._execute_write("INSERT INTO digest VALUES (?, ?)", recording_key, digest)

    def put_speaker_model(self, name: str, data: bytes) -> None:
        """Insert or replace the serialized model of the speaker `name`."""
        self._execute_write(
            f"REPLACE INTO voice VALUES ({_SPEAKER_KEY}, ?, ?)",
            name,
            compute_checksum(data, name),
            data,
        )

    def rename_speaker(self, name: str, new_name: str) -> None:
        """Rename a speaker, and recompute the model's checksum, which is salted with the name."""
        (speaker_model,) = self.iter_speaker_models([name])
        query = "UPDATE person SET name = ?, folded_name = ? WHERE name = ?"
        self._execute_write(query, new_name, fold_name(new_name), name)
        self.put_speaker_model(new_name, speaker_model)

    def remove_recording(self, name: str, recording_id: str) -> None:
        """Delete a recording with its statistics and digests."""
        for table, column in ("stats", "recording"), ("digest", "recording"), ("recording", "key"):
            self._execute_write(
                f"DELETE FROM {table} WHERE {column} = {_RECORDING_KEY}", name, recording_id
            )

    def remove_speaker(self, name: str) -> None:
        """Delete a speaker with the speaker model and all recordings."""
        for recording in self.list_recordings(name):
            self.remove_recording(name, recording.id)
        self._execute_write(f"DELETE FROM voice WHERE person = {_SPEAKER_KEY}", name)
        self._execute_write("DELETE FROM person WHERE name = ?", name)

    def _execute_write(self, statement: str, *values: object) -> int | None:
        """Run a statement, change the revision, and return the key of the inserted row."""
        self.connection.execute("UPDATE state SET revision = ?", (secrets.randbits(62),))
        return self.connection.execute(statement, values).lastrowid
