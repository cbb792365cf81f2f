"""Splitting labelled recordings into an enrollment set, a test set and a trial list."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

import numpy as np

from speakerid.data.manifests import check_manifest_compatible, is_audio_file, write_manifest
from speakerid.data.recordings import Data, Recording, read_recordings
from speakerid.data.trials import Trials
from speakerid.errors import SpeakerIdError, format_truncated_list, warn
from speakerid.files import PathLike, check_output

SPLIT_FILE_NAMES = ("enroll.csv", "test.csv", "trials.txt")
_MIN_MODELS_PER_TEST = 10

type _FileKeys = dict[str, Hashable]  # By recording id; equal for a file and its copies.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """An evaluation protocol. Its trials name models by speaker, and test utterances by id."""

    enroll: list[Recording]
    test: list[Recording]
    trials: Trials
    cross_session: bool
    """Whether every target trial is known to compare two recording sessions."""

    def write(self, output_directory: PathLike) -> None:
        """Write ``enroll.csv``, ``test.csv`` and ``trials.txt`` to `output_directory`."""
        check_manifest_compatible(self.enroll + self.test)
        enroll_path, test_path, trials_path = (
            Path(output_directory, name) for name in SPLIT_FILE_NAMES
        )
        for path in (enroll_path, test_path, trials_path):
            check_output(path)
        write_manifest(enroll_path, self.enroll)
        write_manifest(test_path, self.test)
        self.trials.write(trials_path)


def split_trials(
    data: Data, *, seed: int = 0, max_trials: int = 1_000_000, same_sex: bool = False
) -> Split:
    """Enroll each speaker from half of their sessions, and test on the other half.

    Speakers with unknown sessions are split by file. No file, copy of it or segment of it is in
    both the enrollment set and the test set.

    Parameters
    ----------
    data
        Recordings with speaker labels. See `read_recordings`.
    seed
        Seeds the choice of sessions and the sampling of trials.
    max_trials
        The maximum number of trials. If there are more model-test pairs, they are sampled.
    same_sex
        Pair a test utterance only with the models of its speaker's sex.

    Raises
    ------
    SpeakerIdError
        If the recordings yield no target trial or no nontarget trial.
    """
    if seed < 0:
        raise SpeakerIdError(f"seed is {seed}; expected 0 or more")
    if max_trials < _MIN_MODELS_PER_TEST:
        raise SpeakerIdError(f"max_trials is {max_trials}; expected {_MIN_MODELS_PER_TEST} or more")
    recordings = _select_labelled_recordings(read_recordings(data))
    file_keys = _compute_file_keys(recordings)
    recordings_by_speaker = _group_by_speaker(recordings, file_keys)
    speaker_groups = (
        _get_speaker_sexes(recordings_by_speaker)
        if same_sex
        else dict.fromkeys(recordings_by_speaker, "")
    )
    rng = np.random.default_rng(seed)
    session_split_speakers = _find_session_split_speakers(recordings_by_speaker)
    enroll, test = _partition_recordings(
        recordings_by_speaker, session_split_speakers, file_keys, rng
    )

    models = {str(recording.speaker) for recording in enroll}
    target_speakers = models & {recording.speaker for recording in test}
    if not target_speakers or len(recordings_by_speaker) < 2:
        raise SpeakerIdError(
            "trials require at least two speakers, one of which has at least two different files; "
            f"the number of speakers is {len(recordings_by_speaker)}"
        )
    if impostors := sorted(recordings_by_speaker.keys() - models):
        log.info(
            "Speakers with one session or file are used only as impostors: %s",
            format_truncated_list(impostors),
        )
    if excluded_count := len(recordings) - len(enroll) - len(test):
        log.info("Recordings excluded to keep enrollment and test disjoint: %d", excluded_count)
    if same_session_speakers := sorted(target_speakers - session_split_speakers):
        warn(
            "no two recording sessions are known for "
            f"{format_truncated_list(same_session_speakers)}, so target trials may share a "
            "session and underestimate error rates; use <speaker>/<session>/ directories or a "
            "session column"
        )
    trials, test = _sample_trials(sorted(models), test, speaker_groups, max_trials, rng)
    if same_sex and np.all(trials.labels):
        raise SpeakerIdError("same_sex=True leaves no impostors: no two speakers have the same sex")
    return Split(enroll, test, trials, cross_session=not same_session_speakers)


def _select_labelled_recordings(recordings: list[Recording]) -> list[Recording]:
    """Return the labelled recordings, unique by id. An id equal to a speaker name gets a suffix."""
    speakers = {recording.speaker for recording in recordings if recording.speaker}
    if not speakers:
        raise SpeakerIdError(
            "no recording has a speaker label; trials need speakers, from one directory per "
            "speaker or a speaker column in a manifest"
        )
    if unlabelled_ids := [recording.id for recording in recordings if not recording.speaker]:
        warn(f"skipped recordings with no speaker: {format_truncated_list(unlabelled_ids)}")
    used_names = speakers | {recording.id for recording in recordings}
    recordings_by_id = {
        recording.id: replace(recording, model=None)
        for recording in recordings
        if recording.speaker
    }
    for name in speakers & recordings_by_id.keys():
        new_id = f"{name}-clip"
        while new_id in used_names:
            new_id += "-clip"
        recordings_by_id[name] = replace(recordings_by_id[name], id=new_id)
    return list(recordings_by_id.values())


def _compute_file_keys(recordings: list[Recording]) -> _FileKeys:
    """Map each recording id to a key that is equal for byte-identical files."""
    paths = {recording.path for recording in recordings if is_audio_file(recording)}
    if missing_paths := sorted(path for path in paths if not path.is_file()):
        raise SpeakerIdError(f"no such file: {format_truncated_list(missing_paths)}", "not-found")
    sizes = {path: path.stat().st_size for path in paths}
    size_counts = Counter(sizes.values())
    # A file with a unique size has no copy, so it is not hashed.
    digests = {path: _hash_file(path) for path in paths if size_counts[sizes[path]] > 1}
    return {recording.id: digests.get(recording.path, recording.file) for recording in recordings}


def _hash_file(path: Path) -> bytes:
    """Return the SHA-256 digest of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _group_by_speaker(
    recordings: list[Recording], file_keys: _FileKeys
) -> dict[str, list[Recording]]:
    """Group by speaker, dropping duplicates and audio that has two speaker labels."""
    duplicates = defaultdict(list)
    for recording in recordings:
        key = file_keys[recording.id], recording.channel, recording.start, recording.end
        duplicates[key].append(recording)
    recordings_by_speaker, conflicting_ids = defaultdict(list), []
    for copies in duplicates.values():
        if len({copy.speaker for copy in copies}) == 1:
            recordings_by_speaker[str(copies[0].speaker)].append(copies[0])
        else:
            conflicting_ids += [copy.id for copy in copies]
    if conflicting_ids:
        ids = format_truncated_list(conflicting_ids)
        warn(f"skipped identical audio with different speakers: {ids}")
    return dict(sorted(recordings_by_speaker.items()))


def _get_speaker_sexes(recordings_by_speaker: dict[str, list[Recording]]) -> dict[str, str]:
    """Return each speaker's sex. Raise `SpeakerIdError` if one is missing or inconsistent."""
    sexes = {
        speaker: {recording.sex for recording in recordings if recording.sex}
        for speaker, recordings in recordings_by_speaker.items()
    }
    if unknown_sex_speakers := [speaker for speaker, values in sexes.items() if not values]:
        raise SpeakerIdError(
            f"the sex of {format_truncated_list(unknown_sex_speakers)} is not given; use a "
            "manifest with a sex column, or a Kaldi data directory with spk2gender"
        )
    if conflicting_speakers := [speaker for speaker, values in sexes.items() if len(values) > 1]:
        names = format_truncated_list(conflicting_speakers)
        raise SpeakerIdError(
            f"the recordings of {names} specify more than one sex; expected one per speaker"
        )
    return {speaker: values.pop() for speaker, values in sexes.items()}


def _find_session_split_speakers(recordings_by_speaker: dict[str, list[Recording]]) -> set[str]:
    """Return the speakers who are split by session. The others are split by file.

    A speaker qualifies with two or more known sessions. If any speaker does, so does each speaker
    whose recordings all have a session.
    """
    sessions = {
        speaker: {recording.session for recording in recordings}
        for speaker, recordings in recordings_by_speaker.items()
    }
    multi_session_speakers = {
        speaker for speaker, names in sessions.items() if len(names - {None}) > 1
    }
    if not multi_session_speakers:
        return set()
    return multi_session_speakers | {speaker for speaker, names in sessions.items() if all(names)}


def _partition_recordings(
    recordings_by_speaker: dict[str, list[Recording]],
    session_split_speakers: set[str],
    file_keys: _FileKeys,
    rng: np.random.Generator,
) -> tuple[list[Recording], list[Recording]]:
    """Return the enrollment and test recordings, sorted by id and with no file in common."""
    enroll: list[Recording] = []
    test: list[Recording] = []
    for speaker, recordings in recordings_by_speaker.items():
        groups_by_key = defaultdict(list)
        for recording in recordings:
            key = (
                recording.session if speaker in session_split_speakers else file_keys[recording.id]
            )
            if key:
                groups_by_key[key].append(recording)
        groups = list(groups_by_key.values())
        for rank, index in enumerate(rng.permutation(len(groups))):
            (enroll if rank < len(groups) // 2 else test).extend(groups[index])
    enrolled_files = {file_keys[recording.id] for recording in enroll}
    test = [recording for recording in test if file_keys[recording.id] not in enrolled_files]
    return sorted(enroll, key=attrgetter("id")), sorted(test, key=attrgetter("id"))


def _sample_trials(
    models: list[str],
    test: list[Recording],
    speaker_groups: dict[str, str],
    max_trials: int,
    rng: np.random.Generator,
) -> tuple[Trials, list[Recording]]:
    """Pair each test recording with models of its speaker's group, sampling if over `max_trials`.

    Return the trials and the test recordings that they use.
    """
    model_groups = np.array([speaker_groups[model] for model in models])
    group_models = {
        group: np.flatnonzero(model_groups == group) for group in set(speaker_groups.values())
    }

    def get_candidate_models(recording: Recording) -> np.ndarray:
        """Return the indices into `models` of those in the speaker group of `recording`."""
        return group_models[speaker_groups[str(recording.speaker)]]

    test = [recording for recording in test if len(get_candidate_models(recording))]
    models_per_test = max(map(len, group_models.values()))
    possible_count = sum(len(get_candidate_models(recording)) for recording in test)
    if possible_count > max_trials:
        log.info("Sampling from %s possible trials", f"{possible_count:,}")
        models_per_test = min(models_per_test, max(max_trials // len(test), _MIN_MODELS_PER_TEST))
        sampled_indices = rng.permutation(len(test))[: max_trials // models_per_test]
        test = [test[index] for index in np.sort(sampled_indices)]

    candidate_models = [get_candidate_models(recording) for recording in test]
    return _create_trials(models, test, candidate_models, models_per_test, rng), test


def _create_trials(
    models: list[str],
    test: list[Recording],
    candidate_models: list[np.ndarray],
    models_per_test: int,
    rng: np.random.Generator,
) -> Trials:
    """Pair each `test` recording with up to `models_per_test` models, including its target model.

    ``candidate_models[i]`` has the indices into `models` from which those of ``test[i]`` are drawn.
    """
    index_by_model = {model: index for index, model in enumerate(models)}
    # -1 marks a test recording whose speaker has no model, and so no target trial.
    target_indices = np.array(
        [index_by_model.get(str(recording.speaker), -1) for recording in test]
    )
    model_samples = []
    for candidates, target_index in zip(candidate_models, target_indices, strict=True):
        sample_size = min(models_per_test, len(candidates))
        sampled_models = rng.choice(candidates, sample_size, replace=False)
        if target_index >= 0 and target_index not in sampled_models:
            sampled_models[0] = target_index
        model_samples.append(sampled_models)
    model_index = np.concatenate(model_samples, dtype=np.int32)
    test_index = np.repeat(np.arange(len(test), dtype=np.int32), list(map(len, model_samples)))
    test_ids = tuple(recording.id for recording in test)
    labels = model_index == target_indices[test_index]
    trials = Trials(tuple(models), test_ids, model_index, test_index, labels)
    return trials.select(np.argsort(trials.pairs()))
