"""Scoring trials through simulated channels, so that a calibration generalizes to new ones.

Each entry is scored as it was recorded, and in a few groups whose entries share one channel. A
shared channel raises the scores of impostors, and different channels lower those of targets.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

import numpy as np

from speakerid.augmentation.channels import Augmenter, Channel, Sounds
from speakerid.calibration.pairing import NONTARGET, TARGET, Entry, TrialBatch
from speakerid.data.audio import read_pieces
from speakerid.errors import AudioError, SpeakerIdError, warn
from speakerid.features.utterance import Preprocessor
from speakerid.parallel import Workers
from speakerid.scoring.fusion import Fusion
from speakerid.scoring.stats import RecordingStats, ScoredTrials, SpeakerStats

GROUP_SIZE = 16  # Entries that share a channel.
NO_CHANNEL_PROBABILITY = 0.06
SINGLE_EFFECT_PROBABILITY = 0.7
TELEPHONE_PROBABILITY = 0.12
CROP_PROBABILITY = 0.25
MIN_CROP_SECONDS = 0.4
MAX_RECORDINGS_PER_ENTRY = 20
MAX_PAIRS = 4000  # For each label and condition in a batch.
NO_GROUP = -1


class Condition(IntEnum):
    """The channels of a trial's model and test."""

    AS_RECORDED = 0
    SHARED_CHANNEL = 1
    DIFFERENT_CHANNELS = 2


@dataclass(frozen=True)
class SimulationSettings:
    """The sampling limits and augmentation sources of channel simulation.

    Attributes
    ----------
    noises, impulse_responses
        Recordings to use in addition to the synthetic noises and impulse responses.
    max_recordings
        A trial list with more recordings is sampled.
    channels_per_entry
        The number of simulated channels through which each model and test is passed.
    """

    noises: Sounds = ()
    impulse_responses: Sounds = ()
    max_recordings: int = 5000
    channels_per_entry: int = 4
    seed: int = 0


class CalibrationSet(NamedTuple):
    """A set of n scored trials, with (n,) arrays of their labels, conditions and origin.

    `group_indices` is `NO_GROUP` unless model and test share a simulated channel.
    """

    trials: ScoredTrials
    labels: np.ndarray
    conditions: np.ndarray
    batch_indices: np.ndarray
    group_indices: np.ndarray

    @classmethod
    def concatenate(cls, sets: Iterable[CalibrationSet]) -> CalibrationSet:
        """Concatenate one or more sets of the same fusion."""
        trials, *columns = zip(*sets, strict=True)
        return cls(ScoredTrials.concatenate(trials), *map(np.concatenate, columns))


class EntryVersion(NamedTuple):
    """The statistics of a batch's entry through the channel of a group, or of `NO_GROUP`."""

    entry_index: int
    group_index: int
    stats: SpeakerStats


def score_simulated_trials(
    fusion: Fusion, batches: Sequence[TrialBatch], settings: SimulationSettings, workers: Workers
) -> CalibrationSet:
    """Score the pairs of each batch. Precomputed features are scored without simulation.

    Raises
    ------
    SpeakerIdError
        If no trial can be scored. An unusable recording is skipped with a warning.
    """
    entries = [entry for batch in batches for entry in batch.entries]
    recordings = chain(settings.noises, settings.impulse_responses, *entries)
    workers.check_paths_visible([recording.path for recording in recordings])
    calibration_sets, error_messages = [], set[str]()
    for batch_sets, errors in workers.map(
        BatchScorer(fusion, settings), batches, "Scoring", fork=True
    ):
        calibration_sets += batch_sets
        error_messages.update(map(str, errors))
    for message in sorted(error_messages):
        warn(f"skipped {message}")
    if not calibration_sets:
        raise SpeakerIdError(
            "none of the trials can be scored: no labelled pair has two usable recordings"
        )
    return CalibrationSet.concatenate(calibration_sets)


@dataclass(frozen=True, eq=False)
class BatchScorer:
    """A picklable callable that simulates channels for one `TrialBatch` and scores its pairs."""

    fusion: Fusion
    settings: SimulationSettings

    def __call__(self, batch: TrialBatch) -> tuple[list[CalibrationSet], list[AudioError]]:
        """Return the scored trials of `batch`, and the errors of its unusable recordings."""
        rng = np.random.default_rng([self.settings.seed, batch.index])
        versions, errors = self.accumulate_versions(batch, rng)
        return self.score_versions(batch, versions, rng) if versions else [], errors

    def accumulate_versions(
        self, batch: TrialBatch, rng: np.random.Generator
    ) -> tuple[list[EntryVersion], list[AudioError]]:
        """Return the statistics of each entry, original and simulated, and any `AudioError`s."""
        versions, usable_entries, errors = [], {}, []
        for index, entry in enumerate(batch.entries):
            usable_recordings, results = [], []
            for recording in entry:
                result = self.fusion.try_accumulate(recording)
                if isinstance(result, AudioError):
                    errors.append(result)
                else:
                    usable_recordings.append(recording)
                    results.append(result)
            if results:
                usable_entries[index] = usable_recordings[:MAX_RECORDINGS_PER_ENTRY]
                versions.append(EntryVersion(index, NO_GROUP, self.fusion.pool(results)))
        if versions and isinstance(preprocessor := self.fusion.preprocessor, Preprocessor):
            versions += self._simulate_groups(usable_entries, preprocessor.rate, rng)
        return versions, errors

    def score_versions(
        self, batch: TrialBatch, versions: list[EntryVersion], rng: np.random.Generator
    ) -> list[CalibrationSet]:
        """Score a sample of the labelled pairs. Return an empty list if there are none."""
        fusion = self.fusion
        entry_indices = np.array([version.entry_index for version in versions])
        group_indices = np.array([version.group_index for version in versions])
        labels = batch.labels[np.ix_(entry_indices, entry_indices)]
        conditions = np.where(
            group_indices[:, None] == group_indices,
            np.where(group_indices == NO_GROUP, Condition.AS_RECORDED, Condition.SHARED_CHANNEL),
            Condition.DIFFERENT_CHANNELS,
        )
        seconds = np.array([version.stats.seconds for version in versions])
        pair_mask = _sample_pairs(labels, conditions, seconds, rng)
        models = fusion.empty_model.stack(
            (fusion.model(version.stats) for version in versions), len(versions)
        )
        calibration_sets = []
        for test_index in np.flatnonzero(pair_mask.any(axis=1)):
            probe = fusion.probe(versions[test_index].stats, models[test_index : test_index + 1])
            model_indices = np.flatnonzero(pair_mask[test_index])
            trials = fusion.score(models, probe, model_indices)
            is_target = labels[test_index, model_indices] == TARGET
            batch_indices = np.full(len(model_indices), batch.index)
            shared_group_indices = np.where(
                group_indices[model_indices] == group_indices[test_index],
                group_indices[test_index],
                NO_GROUP,
            )
            calibration_sets.append(
                CalibrationSet(
                    trials,
                    is_target,
                    conditions[test_index, model_indices],
                    batch_indices,
                    shared_group_indices,
                )
            )
        return [CalibrationSet.concatenate(calibration_sets)] if calibration_sets else []

    def _simulate_groups(
        self, entries: dict[int, Entry], rate: int, rng: np.random.Generator
    ) -> Iterator[EntryVersion]:
        """Split `entries` into groups, and yield their statistics through each group's channel."""
        settings, order = self.settings, list(entries)
        # Adjacent entries often have the same speaker, so each group is a contiguous slice.
        groups: list[np.ndarray] = []
        for repetition in range(settings.channels_per_entry):
            shifted_order = np.roll(order, repetition * GROUP_SIZE // settings.channels_per_entry)
            groups += np.array_split(shifted_order, max(round(len(order) / GROUP_SIZE), 1))
        for group_index, group in enumerate(groups):
            babble_recordings = tuple(
                entry[0] for index, entry in entries.items() if index not in group
            )
            augmenter = Augmenter(
                rate, settings.noises, settings.impulse_responses, babble_recordings
            )
            channel = sample_channel(augmenter, rng)
            for index in group:
                is_cropped = channel is None or rng.random() < CROP_PROBABILITY
                clips = _read_clips(entries[index], rate, is_cropped, rng)
                if channel is not None:
                    clips = [channel(clip, rng) for clip in clips]
                results = [self.fusion.try_accumulate((clip, rate)) for clip in clips]
                stats = self.fusion.pool(
                    result for result in results if isinstance(result, RecordingStats)
                )
                if stats.seconds:
                    yield EntryVersion(index, group_index, stats)


def sample_channel(augmenter: Augmenter, rng: np.random.Generator) -> Channel | None:
    """Return a random channel, or None to leave the audio as it was recorded."""
    if rng.random() < NO_CHANNEL_PROBABILITY:
        return None
    is_telephone = rng.random() < TELEPHONE_PROBABILITY
    if rng.random() < SINGLE_EFFECT_PROBABILITY:
        return augmenter.sample_single_effect_channel(rng, telephone=is_telephone)
    return augmenter.sample_channel(rng, telephone=is_telephone)


def _read_clips(
    entry: Entry, rate: int, is_cropped: bool, rng: np.random.Generator
) -> list[np.ndarray]:
    """Read the first chunk of each recording, or one crop of log-uniform length."""
    if not is_cropped:
        return [next(read_pieces(recording, rate)) for recording in entry]
    clip = next(read_pieces(entry[rng.integers(len(entry))], rate))
    min_length = min(MIN_CROP_SECONDS * rate, len(clip))
    length = int(min_length * (len(clip) / min_length) ** rng.random())
    start = rng.integers(len(clip) - length + 1)
    return [clip[start : start + length]]


def _sample_pairs(
    labels: np.ndarray, conditions: np.ndarray, seconds: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return a (test, model) mask of at most `MAX_PAIRS` pairs for each label and condition.

    In each pair, the entry with more speech is the model.
    """
    ranks = np.argsort(np.argsort(seconds, kind="stable"))
    is_ordered = ranks[:, None] < ranks
    pair_mask = np.zeros(labels.shape, bool)
    for condition in Condition:
        for label in TARGET, NONTARGET:
            indices = np.flatnonzero(is_ordered & (conditions == condition) & (labels == label))
            pair_mask.flat[rng.permutation(indices)[:MAX_PAIRS]] = True
    return pair_mask
