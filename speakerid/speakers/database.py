"""`SpeakerDatabase`, the public interface to enrolled speakers."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from speakerid.data.audio import Audio
from speakerid.diarization.identification import (
    build_identified_timeline,
    build_timeline,
    find_speaker_turns,
)
from speakerid.diarization.settings import CountRange
from speakerid.errors import AudioError, SpeakerIdError, format_truncated_list, require, warn
from speakerid.files import PathLike
from speakerid.formats.database import DatabaseError, Speaker, Tables
from speakerid.gmm import Mixture
from speakerid.parallel import Workers
from speakerid.scoring.answers import Decision, Identification
from speakerid.scoring.decisions import DEFAULT_FAR, Criterion, Gallery
from speakerid.scoring.gallery import MAX_COMPETING_MODELS
from speakerid.speakers.names import check_new_name, validate_name
from speakerid.speakers.store import SpeakerStore
from speakerid.speakers.sufficiency import Sufficiency, assess_sufficiency
from speakerid.system import AudioOrVoiceprint, Channel, System, load
from speakerid.timelines.timeline import Segment, Timeline
lazy from speakerid.live import Listener
lazy from speakerid.speakers import management
lazy from speakerid.speakers.enrollment import Enroller, Enrollment
lazy from speakerid.speakers.excerpts import EnrolledRecording, Excerpt, list_excerpts, list_sources


class SpeakerDatabase:
    """Enrolled speakers in one SQLite file, which the first enrollment creates.

    The file holds its own copy of the model. Any number of threads and processes may share it.
    Methods raise `SpeakerIdError` with the code ``not-found`` for a name that is not enrolled, and
    `AudioError` for unusable audio. `channel` selects a channel of a multichannel recording, and
    `jobs` is the number of cores, by default all.

    Parameters
    ----------
    path
        The database file.
    model
        A system or a model file; by default the pretrained model. An existing database
        requires the model that it stores.
    network
        An ONNX embedding model to add to `model`.
    """

    def __init__(
        self,
        path: PathLike,
        model: System | PathLike | None = None,
        *,
        network: PathLike | None = None,
    ) -> None:
        self.path = Path(path)
        self._store = SpeakerStore(self.path, _resolve_model(model), network)

    @property
    def system(self) -> System:
        """The database's model."""
        return self._store.system

    def enroll(
        self,
        name: str,
        audio: Audio | Iterable[Audio],
        *,
        segments: Sequence[Segment] | None = None,
        force: bool = False,
        channel: Channel = None,
        jobs: int | None = None,
    ) -> Enrollment:
        """Add recordings to a new or an enrolled speaker.

        A recording that is unusable or fails a check is skipped with a `SpeakerIdWarning`.

        Parameters
        ----------
        audio
            Files, directories, encoded bytes or ``(samples, rate)`` pairs.
        segments
            Enroll only these segments of a single recording.
        force
            Also enroll recordings with another speaker, multiple speakers or too little speech.

        Raises
        ------
        AudioError
            If every recording is skipped.
        """
        speakers = {validate_name(name): list_excerpts(audio, channel, segments)}
        (report,) = Enroller(self._store, force).enroll(speakers, jobs)
        if report.has_failed:
            raise report.make_error()
        return report

    def enroll_all(
        self,
        people: Mapping[str, Audio | Iterable[Audio]],
        *,
        force: bool = False,
        channel: Channel = None,
        jobs: int | None = None,
        on_done: Callable[[Enrollment], object] | None = None,
    ) -> list[Enrollment]:
        """Call `enroll` for several speakers. A failed speaker does not stop the others.

        Parameters
        ----------
        people
            The audio of each speaker, by name.
        on_done
            Called with each speaker's report once that speaker is stored.
        """
        speakers: dict[str, list[Excerpt]] = {}
        for name, audio in people.items():
            speakers.setdefault(validate_name(name), []).extend(list_excerpts(audio, channel))
        return Enroller(self._store, force).enroll(speakers, jobs, on_done)

    def verify(
        self,
        name: str,
        audio: AudioOrVoiceprint,
        *,
        far: float = DEFAULT_FAR,
        threshold: float | None = None,
        channel: Channel = None,
    ) -> Decision:
        """Decide whether a recording or a voiceprint is of the speaker `name`.

        Parameters
        ----------
        far
            The false-accept rate: the fraction of impostor trials that may be accepted.
        threshold
            The minimum score to accept. It overrides `far` and needs no calibration.
        """
        criterion = Criterion(far, threshold)
        gallery = self.gallery(name)  # Reloads `system` if another process has recalibrated it.
        return self.system.identify(gallery, audio, criterion, channel).as_decision()

    def identify(
        self,
        audio: AudioOrVoiceprint,
        *,
        far: float = DEFAULT_FAR,
        threshold: float | None = None,
        closed_set: bool = False,
        among: Iterable[str] | None = None,
        top: int = 3,
        channel: Channel = None,
    ) -> Identification:
        """Identify the speaker of a recording or a voiceprint.

        Parameters
        ----------
        far
            The probability that an impostor is identified as any of the candidates.
        threshold
            The minimum score to accept. It overrides `far`.
        closed_set
            Always accept the best candidate.
        among
            The names of the candidates; by default all enrolled speakers.
        top
            The number of candidates to report.
        """
        criterion = Criterion(far, threshold, closed_set, top)
        with self._store.open_tables() as tables:
            names = None if among is None else self._resolve_candidates(tables, among)
            gallery = self._store.load_gallery(tables, names)
        return self.system.identify(gallery, audio, criterion, channel)

    def diarize(
        self,
        audio: Audio,
        *,
        speakers: int | None = None,
        min_speakers: int | None = None,
        max_speakers: int | None = None,
        far: float = DEFAULT_FAR,
        threshold: float | None = None,
        channel: Channel = None,
    ) -> Timeline:
        """Diarize a recording. Speakers who are not enrolled are ``unknown-1``, ``unknown-2``...

        Parameters
        ----------
        speakers, min_speakers, max_speakers
            As in `System.diarize`.
        far, threshold
            As in `identify`, for each speaker in the recording.
        """
        criterion = Criterion(far, threshold)
        count_range = CountRange.from_options(speakers, min_speakers, max_speakers)
        gallery = self._store.load_gallery_or_none()
        diarizer = self.system.diarizer.with_gallery(gallery)
        diarization = diarizer.diarize(audio, count_range, channel)
        if gallery is None:
            return build_timeline(diarization)
        return build_identified_timeline(diarization, gallery, criterion)

    def find(
        self,
        name: str,
        audio: Audio | Iterable[Audio],
        *,
        min_speakers: int | None = None,
        max_speakers: int | None = None,
        far: float = DEFAULT_FAR,
        threshold: float | None = None,
        channel: Channel = None,
        jobs: int | None = None,
    ) -> list[Timeline]:
        """Return a timeline of the turns of the speaker `name` for each recording.

        An unusable recording is skipped with a `SpeakerIdWarning`. If every recording is
        unusable, the first `AudioError` is raised.

        Parameters
        ----------
        min_speakers, max_speakers
            Inclusive bounds on the number of speakers in each recording.
        far
            The probability of a detection in a recording without the speaker, of any length.
        threshold
            The minimum score to accept. It overrides `far`.
        """
        criterion = Criterion(far, threshold)
        # The scores of competing speaker models estimate the channel's contribution to a score.
        competitor_count = MAX_COMPETING_MODELS if threshold is None else 0
        gallery = self.gallery(name, competitor_count=competitor_count)
        count_range = CountRange.from_options(None, min_speakers, max_speakers)
        diarizer = self.system.diarizer.with_gallery(gallery)

        def search_recording(source: Audio) -> Timeline | AudioError:
            try:
                diarization = diarizer.diarize(source, count_range, channel)
            except AudioError as error:
                return error
            return find_speaker_turns(diarization, gallery, gallery.names[0], criterion)

        results = list(Workers(jobs).map(search_recording, list_sources(audio)))
        errors = [result for result in results if isinstance(result, AudioError)]
        if len(errors) == len(results):
            raise errors[0]
        for error in errors:
            warn(f"skipped {error}")
        return [result for result in results if isinstance(result, Timeline)]

    def listen(
        self,
        rate: int,
        *,
        far: float = DEFAULT_FAR,
        threshold: float | None = None,
        closed_set: bool = False,
        among: Iterable[str] | None = None,
    ) -> Listener:
        """Create a `Listener` for live audio. It reloads the gallery after each write.

        Parameters
        ----------
        rate
            The sample rate of the audio, in Hz.
        far
            The probability that an impostor's speech segment is identified as any candidate.
        threshold, closed_set, among
            As in `identify`.
        """
        criterion = Criterion(far, threshold, closed_set)
        names = None
        if among is not None:
            with self._store.open_tables() as tables:
                names = self._resolve_candidates(tables, among)
        get_gallery = partial(self._store.load_gallery_or_none, names)
        return Listener(self.system.fusion, self.system.calibration, get_gallery, rate, criterion)

    def gallery(self, name: str | None = None, *, competitor_count: int = 0) -> Gallery:
        """Load a gallery of all speakers, or of `name` and up to `competitor_count` others."""
        with self._store.open_tables() as tables:
            if name is None:
                return self._store.load_gallery(tables)
            names = [self._resolve_name(tables, name)]
            if competitor_count:
                other_names = [other for other in tables.list_names() if other != names[0]]
                names += other_names[:competitor_count]
            return self._store.load_gallery(tables, names)

    def gmm(self, name: str) -> Mixture:
        """Return a speaker's MAP-adapted GMM, over the features of ``system.frontend``."""
        with self._store.open_tables() as tables:
            stats = self._store.sum_stats(tables, self._resolve_name(tables, name))
        return self.system.first_gmm.gmm(stats.streams[0])

    def speakers(self) -> list[Speaker]:
        """List the enrolled speakers, sorted by name."""
        if not self._store.is_initialized:
            return []
        with self._store.open_tables() as tables:
            return tables.list_speakers()

    def recordings(self, name: str) -> list[EnrolledRecording]:
        """List a speaker's recordings in enrollment order."""
        with self._store.open_tables() as tables:
            stored = tables.list_recordings(self._resolve_name(tables, name))
        return [EnrolledRecording.from_stored(recording) for recording in stored]

    def assess_speaker(self, name: str) -> Sufficiency:
        """Report whether a speaker has enough speech, and what would improve recognition."""
        with self._store.open_tables() as tables:
            name = self._resolve_name(tables, name)
            model = self._store.read_models(tables, [name])
            recordings = tables.list_recordings(name)
        recording_count = sum(len(recording.digests) for recording in recordings)
        seconds, is_narrowband = float(model.seconds[0]), bool(model.is_narrow[0])
        return assess_sufficiency(seconds, recording_count, is_narrowband)

    def rename(self, name: str, new_name: str) -> None:
        """Rename a speaker. Raises `SpeakerIdError` (``name-taken``) if `new_name` is in use."""
        with self._store.open_tables(write=True) as tables:
            name, new_name = self._resolve_name(tables, name), validate_name(new_name)
            if tables.has_speaker(new_name):
                cause = f"the speaker {new_name!r} is already enrolled"
                raise DatabaseError(cause, "name-taken", path=self.path)
            similar_names = tables.find_similar_names(new_name)
            check_new_name(new_name, [other for other in similar_names if other != name])
            tables.rename_speaker(name, new_name)

    def merge(self, name: str, into: str, *, force: bool = False) -> None:
        """Move the recordings of `name` to `into`, and remove `name`.

        Unless `force=True`, raises `SpeakerIdError` (``other-speaker``) if the speakers differ.
        """
        with self._store.open_tables(write=True) as tables:
            name, into = self._resolve_name(tables, name), self._resolve_name(tables, into)
            require(name != into, f"cannot merge the speaker {name!r} into itself")
            if not force:
                management.check_merge(self._store, tables, name, into)
            management.merge_speakers(self._store, tables, name, into)

    def remove(self, *names: str) -> None:
        """Remove these speakers in one transaction, and overwrite their data in the file."""
        with self._store.open_tables(write=True) as tables:
            for name in [self._resolve_name(tables, name) for name in names]:
                tables.remove_speaker(name)

    def remove_recording(self, name: str, id: str, *, keep_speaker: bool = False) -> None:
        """Remove the recording `id`, and rebuild the speaker's model without it.

        Removing the last recording removes the speaker. With `keep_speaker`, it raises
        `SpeakerIdError` (``last-recording``) instead.
        """
        with self._store.open_tables(write=True) as tables:
            name = self._resolve_name(tables, name)
            recording_ids = [recording.id for recording in tables.list_recordings(name)]
            if id not in recording_ids:
                id_list = format_truncated_list(recording_ids)
                cause = f"{name} has no recording {id!r}; the ids are {id_list}"
                raise SpeakerIdError(cause, "not-found")
            if len(recording_ids) > 1:
                tables.remove_recording(name, id)
                self._store.rebuild_model(tables, name)
            elif keep_speaker:
                cause = f"cannot remove {id!r}: it is the last recording of the speaker {name!r}"
                raise SpeakerIdError(cause, "last-recording")
            else:
                tables.remove_speaker(name)

    def recalibrate(self, system: System, *, force: bool = False) -> None:
        """Replace the calibration with that of `system`, which must otherwise be the same model.

        Unless `force` is true, raises `SpeakerIdError` (``weaker-calibration``) if the database
        would lose its LLRs, or its measured threshold for the default false-accept rate.
        """
        self._store.check_same_model(system)
        with self._store.open_tables(write=True) as tables:
            management.check_recalibration(self.system.calibration, system.calibration, force)
            tables.put_model(system.to_bytes())
            for name in tables.list_names():  # The calibration may use other quality measures.
                self._store.rebuild_model(tables, name, system.fusion)
        self._store.system = system

    def move(
        self,
        path: PathLike,
        model: System | PathLike | None = None,
        *,
        network: PathLike | None = None,
        jobs: int | None = None,
        on_done: Callable[[Enrollment], object] | None = None,
    ) -> list[Enrollment]:
        """Enroll all speakers again from their audio files, in a new database at `path`.

        This database is unchanged. The new database is created atomically.

        Parameters
        ----------
        path
            A file that must not exist yet.
        model
            The new database's model; by default the pretrained model.
        network
            An ONNX embedding model to add to `model`.
        jobs
            The number of cores; by default all.
        on_done
            Called with each speaker's `Enrollment`.

        Returns
        -------
        list of Enrollment
            One report per speaker.
        """
        system = _resolve_model(model)
        return management.migrate_database(self._store, Path(path), system, network, jobs, on_done)

    def _resolve_name(self, tables: Tables, name: str) -> str:
        """Return the normalized `name`. Raises `DatabaseError` if it is not enrolled."""
        name = validate_name(name)
        if tables.has_speaker(name):
            return name
        suggestions = tables.find_similar_names(name) or sorted(tables.list_names())
        cause = f"the speaker {name!r} is not enrolled"
        if suggestions:
            cause += f"; enrolled: {format_truncated_list(suggestions)}"
        raise DatabaseError(cause, "not-found", path=self.path)

    def _resolve_candidates(self, tables: Tables, among: Iterable[str]) -> list[str]:
        """Return the normalized names in `among`, sorted. All of them must be enrolled."""
        names = [among] if isinstance(among, str) else among
        resolved_names = sorted({self._resolve_name(tables, name) for name in names})
        require(resolved_names, "among is empty; expected at least one speaker name")
        return resolved_names


def _resolve_model(model: System | PathLike | None) -> System | None:
    """Load `model` if it is a path. A `System` or None is returned unchanged."""
    return load(model) if isinstance(model, str | os.PathLike) else model
