"""The SQLite file of an archive index: its schema, transactions and queries."""

import os
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from speakerid.archive.extraction import ClusterModels, ExtractedCluster
from speakerid.archive.sketches import SketchTable, compute_sketch
from speakerid.errors import SpeakerIdError
from speakerid.scoring.fusion import Fusion
from speakerid.scoring.packing import pack_model, unpack_model
from speakerid.scoring.sketches import SKETCH_SIZE
from speakerid.system import System
from speakerid.timelines.timeline import Segment, Timeline

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"spIX")
LOCK_TIMEOUT_SECONDS = 120
# AUTOINCREMENT never reuses an id, so a label is never reassigned. Large blobs are in
# separate tables, so that a search reads only the sketches and the models of its shortlist.
SCHEMA = (
    "CREATE TABLE model (fingerprint BLOB NOT NULL, data BLOB NOT NULL) STRICT",
    "CREATE TABLE speaker (id INTEGER PRIMARY KEY AUTOINCREMENT) STRICT",
    "CREATE TABLE recording (id INTEGER PRIMARY KEY, path BLOB NOT NULL, excerpt TEXT NOT NULL, "
    "origin BLOB NOT NULL, file_status TEXT NOT NULL, sha256 BLOB NOT NULL, name BLOB NOT NULL, "
    "duration REAL NOT NULL, warnings BLOB NOT NULL, UNIQUE (path, excerpt)) STRICT",
    "CREATE TABLE cluster (id INTEGER PRIMARY KEY AUTOINCREMENT, "
    "recording_id INTEGER NOT NULL REFERENCES recording ON DELETE CASCADE, "
    "speaker_id INTEGER NOT NULL REFERENCES speaker, talk_seconds REAL NOT NULL) STRICT",
    "CREATE TABLE cluster_sketch (cluster_id INTEGER PRIMARY KEY REFERENCES cluster "
    "ON DELETE CASCADE, is_narrow INTEGER NOT NULL, sketch BLOB NOT NULL) STRICT",
    "CREATE TABLE cluster_data (cluster_id INTEGER PRIMARY KEY REFERENCES cluster "
    "ON DELETE CASCADE, turns BLOB NOT NULL, checksum INTEGER NOT NULL, models BLOB NOT NULL) "
    "STRICT",
    "CREATE INDEX cluster_by_recording ON cluster (recording_id)",
    "CREATE INDEX cluster_by_speaker ON cluster (speaker_id)",
)
_PRAGMAS = ("trusted_schema = OFF", "foreign_keys = ON", "secure_delete = ON", "page_size = 16384")
_ERROR_CAUSES = {"SQLITE_NOTADB": "is not an archive index", "SQLITE_CORRUPT": "is corrupt"}


class RecordingKey(NamedTuple):
    """An absolute path, and the start, end, channel and byte offset within that file as JSON."""

    path: Path
    excerpt: str


@dataclass(frozen=True)
class RecordingState:
    """The stored metadata with which an update detects a changed recording.

    Attributes
    ----------
    origin
        The directory, manifest or file that listed the recording in the last update.
    file_status
        The file's size, modification time and status change time.
    """

    key: RecordingKey
    origin: Path
    file_status: str
    sha256: bytes
    name: str

    def to_row(self) -> tuple[bytes | str, ...]:
        """Return the column values. Paths are bytes, because a file name need not be UTF-8."""
        path, origin = os.fsencode(self.key.path), os.fsencode(self.origin)
        name = os.fsencode(self.name)
        return path, self.key.excerpt, origin, self.file_status, self.sha256, name


class SpeakerTotals(NamedTuple):
    """The recording count, talk time and longest cluster of one linked speaker."""

    speaker_id: int
    recording_count: int
    talk_seconds: float
    longest_cluster_id: int


@contextmanager
def open_store(path: Path, *, write: bool = False, create: bool = False) -> Iterator[IndexStore]:
    """Run one transaction on the index at `path`. With `create`, a missing file is created empty.

    Raises `SpeakerIdError` if the file is missing, corrupt or not an archive index.
    """
    try:
        if create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
        if not path.is_file():
            raise SpeakerIdError(f"{path}: no such archive index", "not-found")
        connection = sqlite3.connect(
            path.absolute(), timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None
        )
        with closing(connection):
            for pragma in _PRAGMAS:
                connection.execute(f"PRAGMA {pragma}")
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            store = IndexStore(connection, path)
            if store.is_empty and not create:
                raise SpeakerIdError(f"{path}: no recording is indexed yet", "not-found")
            yield store
            connection.execute("COMMIT")
    except sqlite3.Error as error:
        error_name = getattr(error, "sqlite_errorname", "")
        cause = _ERROR_CAUSES.get(error_name, f"cannot access the archive index: {error}")
        raise SpeakerIdError(f"{path}: {cause}", "database") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SpeakerIdError(
            f"{path}: is corrupt: cannot decode a stored value: {error}", "database"
        ) from None
    except OSError as error:
        cause = f"cannot access the archive index: {error.strerror}"
        raise SpeakerIdError(f"{path}: {cause}", "database") from None


class IndexStore:
    """The queries on an archive index within one transaction, which `open_store` begins."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._execute = connection.execute
        self.path = path
        query = "SELECT sql FROM sqlite_master WHERE name NOT GLOB 'sqlite_*'"
        schema = {statement for (statement,) in self._execute(query)}
        (application_id,) = self._execute("PRAGMA application_id").fetchone()
        (version,) = self._execute("PRAGMA user_version").fetchone()
        # SQLite also opens any one-byte file as an empty database.
        self.is_empty = not (schema or application_id or version or path.stat().st_size == 1)
        if not self.is_empty:
            self._check_format(application_id, version, schema)

    def _check_format(self, application_id: int, version: int, schema: set[str]) -> None:
        """Raise `SpeakerIdError` unless the file is an archive index of a supported version."""
        if application_id != APPLICATION_ID:
            raise SpeakerIdError(f"{self.path}: is not an archive index", "database")
        if version > FORMAT_VERSION:
            raise SpeakerIdError(
                f"{self.path}: has format version {version}; expected {FORMAT_VERSION}. "
                "Upgrade speakerid to read it",
                "database",
            )
        if schema != set(SCHEMA):
            raise self._make_corruption_error("its schema was altered")

    def create_tables(self, system: System) -> None:
        """Create the schema, store `system`, and restrict the file to its owner."""
        self.path.chmod(0o600)
        for statement in SCHEMA:
            self._execute(statement)
        self._execute(f"PRAGMA application_id = {APPLICATION_ID}")
        self._execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self._execute("INSERT INTO model VALUES (?, ?)", (system.fingerprint, system.to_bytes()))
        self.is_empty = False

    def load_system(self) -> System:
        """Deserialize the stored copy of the model."""
        (data,) = self._fetch_row("SELECT data FROM model")
        return System.read(data, self.path)

    def has_model(self, system: System) -> bool:
        """Return whether `system` computes the same speaker models as the stored system."""
        (fingerprint,) = self._fetch_row("SELECT fingerprint FROM model")
        if system.fingerprint == fingerprint:
            return True
        # A later release may serialize the same model differently, which changes its fingerprint.
        return system.fingerprint == self.load_system().fingerprint

    def load_recording_states(self) -> dict[RecordingKey, RecordingState]:
        """Return the stored metadata of every recording, by its key."""
        query = "SELECT path, excerpt, origin, file_status, sha256, name FROM recording"
        states = {}
        for path, excerpt, origin, file_status, sha256, name in self._execute(query):
            key = RecordingKey(Path(os.fsdecode(path)), excerpt)
            origin_path = Path(os.fsdecode(origin))
            states[key] = RecordingState(key, origin_path, file_status, sha256, os.fsdecode(name))
        return states

    def update_recording_state(self, old_key: RecordingKey, state: RecordingState) -> None:
        """Replace the metadata of the recording that is stored under `old_key` with `state`."""
        self._execute(
            "UPDATE OR REPLACE recording "
            "SET (path, excerpt, origin, file_status, sha256, name) = (?, ?, ?, ?, ?, ?) "
            "WHERE path = ? AND excerpt = ?",
            (*state.to_row(), os.fsencode(old_key.path), old_key.excerpt),
        )

    def delete_recording(self, key: RecordingKey) -> None:
        """Delete a recording and its clusters, if it is stored."""
        query = "DELETE FROM recording WHERE path = ? AND excerpt = ?"
        self._execute(query, (os.fsencode(key.path), key.excerpt))

    def insert_recording(self, state: RecordingState, timeline: Timeline) -> int:
        """Insert a recording with the duration and warnings of `timeline`, and return its id."""
        warnings = msgspec.msgpack.encode(list(map(os.fsencode, timeline.warnings)))
        query = "INSERT INTO recording VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING id"
        return int(self._fetch_row(query, *state.to_row(), timeline.duration, warnings)[0])

    def insert_speaker(self) -> int:
        """Allocate and return a new speaker id."""
        return int(self._fetch_row("INSERT INTO speaker VALUES (NULL) RETURNING id")[0])

    def insert_cluster(
        self, fusion: Fusion, recording_id: int, speaker_id: int, cluster: ExtractedCluster
    ) -> None:
        """Insert a cluster with its sketch, turns and serialized models."""
        talk_seconds = sum(turn.duration for turn in cluster.turns)
        query = "INSERT INTO cluster VALUES (NULL, ?, ?, ?) RETURNING id"
        (cluster_id,) = self._fetch_row(query, recording_id, speaker_id, talk_seconds)

        whole, parts = cluster.models.whole, cluster.models.parts
        sketch_row = cluster_id, int(whole.is_narrow[0]), compute_sketch(fusion, whole).tobytes()
        self._execute("INSERT INTO cluster_sketch VALUES (?, ?, ?)", sketch_row)

        turns = msgspec.msgpack.encode(cluster.turns)
        models = msgspec.msgpack.encode([pack_model(model) for model in (whole, *parts)])
        data_row = cluster_id, turns, zlib.crc32(models), models
        self._execute("INSERT INTO cluster_data VALUES (?, ?, ?, ?)", data_row)

    def load_sketches(self, after_cluster_id: int = 0) -> SketchTable:
        """Load the sketches of the clusters whose id exceeds `after_cluster_id`."""
        query = "SELECT * FROM cluster_sketch WHERE cluster_id > ? ORDER BY cluster_id"
        cluster_ids, is_narrow, sketch_bytes = [], [], bytearray()
        for cluster_id, narrowband_flag, sketch in self._execute(query, (after_cluster_id,)):
            if len(sketch) != SKETCH_SIZE:
                raise self._make_corruption_error(
                    f"the sketch of cluster {cluster_id} is truncated: it has {len(sketch)} bytes; "
                    f"expected {SKETCH_SIZE}"
                )
            cluster_ids.append(cluster_id)
            is_narrow.append(narrowband_flag)
            sketch_bytes += sketch
        sketches = np.frombuffer(sketch_bytes, np.int8).reshape(-1, SKETCH_SIZE)
        return SketchTable(np.array(cluster_ids, np.int64), np.array(is_narrow, bool), sketches)

    def load_cluster_models(self, fusion: Fusion, cluster_id: int) -> ClusterModels:
        """Deserialize a cluster's models. Raises `SpeakerIdError` on a checksum mismatch."""
        query = "SELECT checksum, models FROM cluster_data WHERE cluster_id = ?"
        checksum, data = self._fetch_row(query, cluster_id)
        if checksum != zlib.crc32(data):
            raise self._make_corruption_error(f"cluster {cluster_id} fails its checksum")
        packed_models = msgspec.msgpack.decode(data, type=list[bytes])
        whole, *parts = (unpack_model(fusion, packed) for packed in packed_models)
        return ClusterModels(whole, parts)

    def get_speaker_id(self, cluster_id: int) -> int | None:
        """Return the cluster's speaker id, or None if the cluster was deleted."""
        row = self._execute("SELECT speaker_id FROM cluster WHERE id = ?", (cluster_id,)).fetchone()
        return row[0] if row else None

    def count_speakers(self) -> int:
        """Return the number of linked speakers that have at least one cluster."""
        return int(self._fetch_row("SELECT count(DISTINCT speaker_id) FROM cluster")[0])

    def list_cluster_ids(self, speaker_id: int) -> list[int]:
        """Return the ids of the clusters that are linked to `speaker_id`."""
        rows = self._execute("SELECT id FROM cluster WHERE speaker_id = ?", (speaker_id,))
        return [cluster_id for (cluster_id,) in rows]

    def list_speaker_totals(self) -> list[SpeakerTotals]:
        """Return each speaker's totals, by descending talk time."""
        # With one max() in a query, SQLite takes the bare column `id` from the maximal row.
        query = """
            SELECT speaker_id, count(DISTINCT recording_id), total(talk_seconds) AS seconds, id,
                max(talk_seconds)
            FROM cluster GROUP BY speaker_id ORDER BY seconds DESC, speaker_id"""
        return [SpeakerTotals(*row[:4]) for row in self._execute(query)]

    def load_timelines(self, names_by_cluster_id: Mapping[int, str]) -> list[Timeline]:
        """Return one timeline per recording, sorted by file, with the turns of the given clusters.

        `names_by_cluster_id` maps each cluster id to the speaker name for its turns.
        """
        query = "SELECT recording_id, turns FROM cluster JOIN cluster_data ON cluster_id = id "
        turns_by_recording: dict[int, list[Segment]] = defaultdict(list)
        for cluster_id, speaker in names_by_cluster_id.items():
            recording_id, data = self._fetch_row(query + "WHERE id = ?", cluster_id)
            for turn in msgspec.msgpack.decode(data, type=list[Segment]):
                named_turn = Segment(turn.start, turn.end, speaker, turn.channel)
                turns_by_recording[recording_id].append(named_turn)

        query = "SELECT name, duration, warnings FROM recording WHERE id = ?"
        timelines = []
        for recording_id, turns in turns_by_recording.items():
            name, duration, data = self._fetch_row(query, recording_id)
            warnings = tuple(map(os.fsdecode, msgspec.msgpack.decode(data, type=list[bytes])))
            turns.sort(key=lambda turn: turn.start)
            timelines.append(Timeline(os.fsdecode(name), tuple(turns), duration, warnings))
        return sorted(timelines, key=lambda timeline: timeline.file)

    def _fetch_row(self, query: str, *parameters: object) -> tuple:
        """Return the only row of a query. Raises `SpeakerIdError` for any other row count."""
        rows = self._execute(query, parameters).fetchall()
        if len(rows) != 1:
            raise self._make_corruption_error(f"{query!r} returned {len(rows)} rows; expected 1")
        return tuple(rows[0])

    def _make_corruption_error(self, cause: str) -> SpeakerIdError:
        """Return the ``database`` error for a corrupt index. `cause` names the invalid data."""
        return SpeakerIdError(f"{self.path}: the archive index is corrupt: {cause}", "database")
