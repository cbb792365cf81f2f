"""Transactions on a speaker database of any released format."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from speakerid.formats import database, database_v1
from speakerid.formats.database import (
    APPLICATION_ID,
    COMMON_SCHEMA,
    BaseTables,
    DatabaseError,
    Tables,
)
from speakerid.formats.database_v1 import ArrayLayout, TablesV1

LOCK_TIMEOUT_SECONDS = 120
SCHEMAS = {1: database_v1.SCHEMA, 2: database.SCHEMA}
_NOT_A_DATABASE = "the file is not a speaker database"
_CORRUPT = "the database is truncated or corrupt"
_SQLITE_CAUSES = {"SQLITE_NOTADB": _NOT_A_DATABASE, "SQLITE_CORRUPT": _CORRUPT}


class Transaction(BaseTables):
    """An open transaction on a file that is either a valid speaker database or empty."""

    def __init__(self, connection: sqlite3.Connection, path: Path, write: bool) -> None:
        super().__init__(connection, path)
        self._is_writable = write
        # SQLite's ANALYZE adds the tables sqlite_stat1 to sqlite_stat4, which are ignored here.
        query = "SELECT sql FROM sqlite_master WHERE sql NOT NULL AND name NOT GLOB 'sqlite_stat?'"
        schema = set(self._fetch_column(str, query))
        application_id = self._fetch_value(int, "PRAGMA application_id")
        self._version = self._fetch_value(int, "PRAGMA user_version")
        # SQLite treats any one-byte file as an empty database.
        self.is_empty = not (schema or application_id or self._version or path.stat().st_size == 1)
        if not self.is_empty:
            self._check_format(application_id, schema)

    def _check_format(self, application_id: int, schema: set[str]) -> None:
        """Raise `DatabaseError` unless the file is a speaker database of a supported version."""
        if application_id != APPLICATION_ID:
            raise DatabaseError(_NOT_A_DATABASE, "invalid", path=self.path)
        if self._version > database.VERSION:
            raise DatabaseError(
                f"the database has format {self._version}; expected at most {database.VERSION}. "
                "Reading it requires a newer speakerid",
                "invalid",
                path=self.path,
            )
        # Require the exact schema, so that no view or trigger from an untrusted file is executed.
        if self._version not in SCHEMAS or schema != {*COMMON_SCHEMA, *SCHEMAS[self._version]}:
            raise self.make_corruption_error()

    def initialize(self, model: bytes) -> None:
        """Create the schema in an empty file, and store the model file `model`."""
        self.path.chmod(0o600)
        for statement in (*COMMON_SCHEMA, "INSERT INTO state VALUES (0)"):
            self.connection.execute(statement)
        tables = Tables(self.connection, self.path)
        tables.create_tables()
        tables.put_model(model)
        self.is_empty, self._version = False, database.VERSION

    def open_tables(self, layout: ArrayLayout) -> Tables:
        """Return the speaker tables. A write transaction first upgrades an older format."""
        if self._version == database.VERSION:
            return Tables(self.connection, self.path)
        tables = TablesV1(self.connection, self.path, layout)
        return tables.upgrade() if self._is_writable else tables


def check_exists(path: Path) -> None:
    """Raise `DatabaseError` with the code ``nobody-enrolled`` unless `path` is a file."""
    if not path.is_file():
        raise DatabaseError("no such database", "nobody-enrolled", path=path)


@contextmanager
def open_transaction(
    path: Path, *, write: bool = False, create: bool = False
) -> Iterator[Transaction]:
    """Open a transaction, which is committed only if the block succeeds.

    `write` takes the write lock, and `create` creates a missing file. SQLite and I/O errors are
    raised as `DatabaseError`.
    """
    try:
        if create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
        check_exists(path)
        connection = sqlite3.connect(
            path.absolute(), timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None
        )
        with closing(connection):
            for pragma in ("trusted_schema = OFF", "secure_delete = ON", "page_size = 16384"):
                connection.execute(f"PRAGMA {pragma}")
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield Transaction(connection, path, write)
            connection.execute("COMMIT")
    except sqlite3.Error as error:
        cause = _SQLITE_CAUSES.get(getattr(error, "sqlite_errorname", ""))
        raise DatabaseError(cause or f"cannot access the database: {error}", path=path) from None
    except UnicodeDecodeError:  # SQLite's error message quoted corrupt text.
        raise DatabaseError(_CORRUPT, path=path) from None
    except OSError as error:
        raise DatabaseError(f"cannot access the database: {error.strerror}", path=path) from None
