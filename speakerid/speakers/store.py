"""A database file together with its model, which decodes the stored statistics and models."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from speakerid.errors import warn
from speakerid.files import PathLike
from speakerid.formats.database import DatabaseError, Tables
from speakerid.formats.database_v1 import ArrayLayout
from speakerid.formats.transactions import Transaction, open_transaction
from speakerid.scoring.calibration import GalleryOffset
from speakerid.scoring.decisions import Gallery
from speakerid.scoring.fusion import Fusion
from speakerid.scoring.gallery import estimate_gallery_offset, select_gallery_sample
from speakerid.scoring.packing import pack_model, unpack_model, unpack_stats
from speakerid.scoring.stats import SpeakerModels, SpeakerStats
from speakerid.system import System, load


class SpeakerStore:
    """Reads and writes the speakers of one database file, and caches its galleries.

    `requested_system` and `network` define the model of a new database. An existing database
    must have the same model.
    """

    def __init__(
        self, path: Path, requested_system: System | None, network: PathLike | None
    ) -> None:
        self.path = path
        self._cache: dict[str, tuple[Hashable, Any]] = {}
        self._model_checksum: int | None = None
        stored_system = None
        if path.exists():
            with open_transaction(path) as transaction:
                if not transaction.is_empty:
                    stored_system = _read_system(transaction)
                    self._model_checksum = transaction.get_model_checksum()
        if network is not None:
            requested_system = (requested_system or stored_system or load()).with_network(network)
        self.system = stored_system or requested_system or load()
        if requested_system and requested_system is not self.system:
            self.check_same_model(requested_system)
            if requested_system.to_bytes() != self.system.to_bytes():
                warn(
                    f"{path}: the given model has a different calibration, which is ignored; "
                    "the database keeps its own calibration until it is recalibrated"
                )

    @property
    def is_initialized(self) -> bool:
        """Whether the database file exists and contains a model."""
        if self._model_checksum is not None or not self.path.exists():
            return self.path.exists()
        with open_transaction(self.path) as transaction:
            return not transaction.is_empty

    @contextmanager
    def open_tables(self, *, write: bool = False, create: bool = False) -> Iterator[Tables]:
        """Yield the tables for one transaction. `create` initializes a missing or empty file."""
        with open_transaction(self.path, write=write, create=create) as transaction:
            if transaction.is_empty and not create:
                raise self._make_empty_error()
            if transaction.is_empty:
                transaction.initialize(self.system.to_bytes())
            elif transaction.get_model_checksum() != self._model_checksum:
                # Another process created or recalibrated the database.
                stored_system = _read_system(transaction)
                self.check_same_model(stored_system)
                self.system = stored_system
            model_checksum = transaction.get_model_checksum()
            yield transaction.open_tables(self._array_layout)
        self._model_checksum = model_checksum

    def check_same_model(self, system: System) -> None:
        """Raise `DatabaseError` if the fingerprints of `system` and the stored model differ."""
        if system.fingerprint != self.system.fingerprint:
            raise DatabaseError(
                "the database was created with another model or network (fingerprint "
                f"{self.system.fingerprint.hex()[:8]}; received {system.fingerprint.hex()[:8]})",
                "model-mismatch",
                path=self.path,
            )

    def load_gallery(self, tables: Tables, names: Sequence[str] | None = None) -> Gallery:
        """Load the gallery of `names`, by default of all speakers."""
        revision = tables.get_revision()
        if names is None:
            cache_name = "all"
            names = self._get_or_compute("names", revision, tables.list_names)
        else:
            cache_name = "selection"
        if not names:
            raise self._make_empty_error()
        models = self._get_or_compute(
            cache_name, (revision, tuple(names)), lambda: self.read_models(tables, names)
        )
        offset = self._get_or_compute("offset", revision, lambda: self._estimate_offset(tables))
        return Gallery(self.system.fusion, self.system.calibration, names, models, offset)

    def load_gallery_or_none(self, names: Sequence[str] | None = None) -> Gallery | None:
        """Load the gallery of the enrolled subset of `names`. Return None if it is empty."""
        if not self.is_initialized:
            return None
        with self.open_tables() as tables:
            if names is not None:
                names = [name for name in names if tables.has_speaker(name)]
            try:
                return self.load_gallery(tables, names)
            except DatabaseError as error:
                if error.code != "nobody-enrolled":
                    raise
                return None

    def read_models(self, tables: Tables, names: Sequence[str]) -> SpeakerModels:
        """Read the stored models of `names`, one row per speaker."""
        fusion = self.system.fusion
        models = (unpack_model(fusion, data) for data in tables.iter_speaker_models(names))
        return fusion.empty_model.stack(models, len(names))

    def sum_stats(self, tables: Tables, name: str, fusion: Fusion | None = None) -> SpeakerStats:
        """Sum a speaker's statistics in recording id order, which makes rounding deterministic."""
        fusion = fusion or self.system.fusion
        recording_ids = sorted(recording.id for recording in tables.list_recordings(name))
        stats = (
            unpack_stats(fusion, tables.read_stats(name, recording_id))
            for recording_id in recording_ids
        )
        return sum(stats, fusion.empty)

    def rebuild_model(
        self, tables: Tables, name: str, fusion: Fusion | None = None
    ) -> SpeakerModels:
        """Compute a speaker's model from the current recordings, and store it.

        `fusion` defaults to that of the database's model.
        """
        fusion = fusion or self.system.fusion
        model = fusion.model(self.sum_stats(tables, name, fusion))
        tables.put_speaker_model(name, pack_model(model))
        return model

    @cached_property
    def _array_layout(self) -> ArrayLayout:
        """Templates of the stored statistics and model arrays, for reading database format 1."""
        fusion = self.system.fusion
        stats = [fused.stream.pack(fused.stream.empty) for fused in fusion.streams]
        return ArrayLayout(stats, [vectors[0] for vectors in fusion.empty_model.vectors])

    def _make_empty_error(self) -> DatabaseError:
        return DatabaseError("no speaker is enrolled", "nobody-enrolled", path=self.path)

    def _get_or_compute[T](self, name: str, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the cache entry `name`, recomputed if it was stored under another `key`."""
        entry = self._cache.get(name)
        if entry is None or entry[0] != key:
            # Release the old value first, so that two galleries are never in memory.
            entry = None
            self._cache.pop(name, None)
            entry = self._cache[name] = key, compute()
        return entry[1]

    def _estimate_offset(self, tables: Tables) -> GalleryOffset:
        """Estimate the `GalleryOffset` from an evenly spaced sample of the enrolled speakers."""
        names, calibration = tables.list_names(), self.system.calibration
        sample = self.read_models(tables, names[select_gallery_sample(len(names), calibration)])
        return estimate_gallery_offset(self.system.fusion, calibration, sample)


def _read_system(transaction: Transaction) -> System:
    """Deserialize the model that the database stores."""
    with transaction.open_model() as file:
        return System.read(file, transaction.path)
