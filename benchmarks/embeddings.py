"""A disk cache of CAM++ embeddings, keyed by the samples, so that each is computed once."""

import hashlib
import sqlite3
from contextlib import closing, contextmanager
from unittest.mock import patch

import numpy as np
from common import WORK_DIRECTORY, get_speech_directory

from speakerid.streams.network import Network


def get_campplus_path():
    """Return the path of the CAM++ file in the test data."""
    return get_speech_directory().parent / "networks" / "campplus.onnx"


def _open_cache_database():
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    connection = sqlite3.connect(WORK_DIRECTORY / "embeddings.db", timeout=60, autocommit=True)
    connection.execute("PRAGMA synchronous = OFF")
    return closing(connection)


@contextmanager
def cache_embeddings():
    """Cache `Network.embed`. The key omits the network, so use only CAM++ in this context."""
    original_embed = Network.embed

    def embed_with_cache(network, samples, rate):
        key = hashlib.sha256(samples.tobytes() + str(rate).encode()).digest()
        with _open_cache_database() as connection:
            cursor = connection.execute("SELECT vector FROM embedding WHERE key = ?", [key])
            if row := cursor.fetchone():
                return np.frombuffer(row[0], np.float32)
            vector = original_embed(network, samples, rate)
            connection.execute("REPLACE INTO embedding VALUES (?, ?)", [key, vector.tobytes()])
        return vector

    with _open_cache_database() as connection:
        connection.execute(
            "CREATE TABLE IF NOT EXISTS embedding (key BLOB PRIMARY KEY, vector BLOB)"
        )
    with patch.object(Network, "embed", embed_with_cache):
        yield
