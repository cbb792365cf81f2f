"""The public interface of an archive index."""

import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from speakerid.archive.matching import identify_models, search_clusters
from speakerid.archive.store import IndexStore, open_store
from speakerid.archive.update import IndexUpdate, Updater, list_recordings
from speakerid.data.recordings import Data
from speakerid.errors import Remedy, SpeakerIdError
from speakerid.files import PathLike
from speakerid.parallel import Workers
from speakerid.scoring.decisions import DEFAULT_FAR, Criterion
from speakerid.speakers import SpeakerDatabase
from speakerid.system import System, load
from speakerid.timelines.timeline import Timeline

# The number of competing models, whose scores estimate the channel's contribution to a score.
COMPETITOR_COUNT = 20
_LABEL = re.compile(r"speaker-([1-9]\d{0,17})")


@dataclass(frozen=True)
class ArchiveSpeaker:
    """A speaker whose clusters are linked across recordings.

    Attributes
    ----------
    label
        ``speaker-1``, ``speaker-2`` and so on. Updates never change or reuse a label.
    recordings
        The number of recordings with this speaker.
    talk_seconds
        The total duration of the speaker's turns.
    name
        The name of the matching enrolled speaker, if a database was given.
    """

    label: str
    recordings: int
    talk_seconds: float
    name: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible data."""
        return asdict(self)


class ArchiveIndex:
    """An SQLite file with the speakers and turns of many recordings, and a copy of the model.

    Parameters
    ----------
    path
        The file, which the first `update` creates.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)

    def update(
        self,
        data: Data,
        *,
        model: System | PathLike | None = None,
        network: PathLike | None = None,
        channel: int | str | None = None,
        jobs: int | None = None,
    ) -> IndexUpdate:
        """Index the new and changed recordings of `data`, and delete the stale ones.

        A stale recording is one that `data` no longer contains. Each recording is committed
        separately, so an interrupted update can be resumed. An unusable recording is skipped with
        a `SpeakerIdWarning`.

        Parameters
        ----------
        data
            Directories, manifests or audio files.
        model, network
            The system of a new index, as for `load`. An existing index uses its stored system.
        channel
            The channel to index; by default all channels.
        jobs
            The number of cores; by default all.

        Raises
        ------
        SpeakerIdError
            If the model is uncalibrated, scores frames, or differs from the index's model.
        """
        listing, workers = list_recordings(data, channel), Workers(jobs)
        requested_system = load(model) if isinstance(model, str | os.PathLike) else model
        if requested_system is not None and network is None:
            _check_indexable(requested_system)  # Fail before the index file is created.
        with open_store(self.path, write=True, create=True) as store:
            stored_system = None if store.is_empty else store.load_system()
            system = requested_system or stored_system or load()
            if network is not None:
                system = system.with_network(network)
            if stored_system is None:
                _check_indexable(system)
                store.create_tables(system)
            elif system is not stored_system and system.fingerprint != stored_system.fingerprint:
                raise SpeakerIdError(
                    f"{self.path}: was created with another model or network (fingerprint "
                    f"{stored_system.fingerprint.hex()[:8]}; received "
                    f"{system.fingerprint.hex()[:8]}); omit the model, or create a new index",
                    "index-model-mismatch",
                )
        return Updater(self.path, stored_system or system).run(listing, workers)

    def find(
        self,
        name: str,
        db: SpeakerDatabase | None = None,
        *,
        far: float = DEFAULT_FAR,
        threshold: float | None = None,
    ) -> list[Timeline]:
        """Return a timeline for each recording of a speaker, without reading audio.

        Parameters
        ----------
        name
            A speaker enrolled in `db` or, without `db`, a label from `list_speakers`.
        db
            A database with the same model as the index.
        far
            The probability that an absent speaker matches anywhere in the index.
        threshold
            A score threshold that replaces `far`.

        Raises
        ------
        SpeakerIdError
            If `name` is not enrolled or not a label, or `db` has another model.
        """
        criterion = Criterion(far, threshold)
        with open_store(self.path) as store:
            if db is None:
                cluster_ids = self._list_labelled_clusters(store, name)
            else:
                gallery = db.gallery(name, competitor_count=COMPETITOR_COUNT)
                self._check_database(store, db)
                name = gallery.names[0]
                cluster_ids = search_clusters(store, gallery, criterion)
            return store.load_timelines(dict.fromkeys(cluster_ids, name))

    def list_speakers(
        self, db: SpeakerDatabase | None = None, *, far: float = DEFAULT_FAR
    ) -> list[ArchiveSpeaker]:
        """Return the linked speakers, by descending talk time.

        Parameters
        ----------
        db
            A database against which each speaker's longest cluster is identified.
        far
            The probability that any speaker who is not enrolled is falsely identified.
        """
        with open_store(self.path) as store:
            all_totals = store.list_speaker_totals()
            criterion = Criterion(far).split_across_trials(len(all_totals))
            gallery = None
            if db is not None:
                gallery = db.gallery()
                self._check_database(store, db)
            speakers = []
            for totals in all_totals:
                name = None
                if gallery is not None:
                    cluster = store.load_cluster_models(gallery.fusion, totals.longest_cluster_id)
                    name = identify_models(gallery, cluster, criterion)
                speakers.append(
                    ArchiveSpeaker(
                        label=f"speaker-{totals.speaker_id}",
                        recordings=totals.recording_count,
                        talk_seconds=round(totals.talk_seconds, 3),
                        name=name,
                    )
                )
        return speakers

    def _list_labelled_clusters(self, store: IndexStore, label: str) -> list[int]:
        """Return the cluster ids of the speaker with `label`, such as ``speaker-3``."""
        match = _LABEL.fullmatch(label)
        cluster_ids = store.list_cluster_ids(int(match[1])) if match else []
        if not cluster_ids:
            raise SpeakerIdError(
                f"{self.path}: has no speaker with the label {label!r}",
                "not-found",
                remedy=Remedy("db", "to search for an enrolled speaker"),
            )
        return cluster_ids

    def _check_database(self, store: IndexStore, db: SpeakerDatabase) -> None:
        """Raise `SpeakerIdError` unless `db` has the index's model and a calibration."""
        if not store.has_model(db.system):
            raise SpeakerIdError(
                f"{self.path}: was created with another model than the database {db.path}; "
                "create the index with the database's model",
                "index-model-mismatch",
            )
        _check_indexable(db.system)


def _check_indexable(system: System) -> None:
    """Raise `SpeakerIdError` unless `system` is symmetric and calibrated."""
    if not system.fusion.is_symmetric:
        raise SpeakerIdError(
            f"the method {system.method} scores test frames, which an index does not store; "
            "expected a model of the method isv or ivector, or the pretrained model"
        )
    if system.calibration is None:
        raise SpeakerIdError("the model has no calibration, which an index needs to link speakers")
