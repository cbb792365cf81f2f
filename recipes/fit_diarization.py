"""Refit a model's diarization settings on simulated conversations of the training half.

The merge weights are fitted by logistic regression, with the model's current weights as the prior
mean. They are saved only if they lower the cost: the speaker confusion plus a count penalty.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from conversations import RATE, SCENARIOS, Conversation, Simulator
from scipy.optimize import linear_sum_assignment, minimize

import speakerid as sid
from speakerid.diarization.embeddings import Windows
from speakerid.diarization.merging import MAX_CLUSTER_COUNT, Merger, Partition, merge_pair
from speakerid.diarization.resegmentation import encode_one_hot
from speakerid.diarization.segmentation import build_block
from speakerid.features.utterance import FRAMES_PER_SECOND
from speakerid.formats.diarization import MergeWeights
from speakerid.parallel import limit_blas_threads

PRIOR_PRECISION = 0.1
MIN_PURITY = 0.75  # A cluster with a lower fraction of its main speaker has no valid label.
COUNT_PENALTIES = np.arange(-0.4, 1.3, 0.2)  # Per unit of the log cluster count.
WRONG_COUNT_COST = 0.1  # As a fraction of confused subsegments.
CHECK_FALSE_ALARM_RATE = 0.01


class Example(NamedTuple):
    """A conversation before merging, with the (S,) reference labels of its subsegments."""

    merger: Merger
    windows: Windows
    partition: Partition
    reference: np.ndarray

    def count_overlaps(self, partition: Partition) -> np.ndarray:
        """Return the (n_clusters, n_speakers) subsegment counts."""
        return encode_one_hot(partition.labels).T @ encode_one_hot(self.reference)


class Result(NamedTuple):
    """Merge weights with their cost, and the threshold that gives `CHECK_FALSE_ALARM_RATE`."""

    cost: float
    weights: MergeWeights
    check_log_odds: float


def prepare_example(system: sid.System, conversation: Conversation) -> Example:
    """Segment and cluster `conversation`, and label its subsegments from the reference turns."""
    utterances = system.fusion.preprocessor.read_utterances((conversation.samples, RATE))
    block = build_block(list(utterances))
    if not len(block.times):
        raise sid.AudioError("no segment was confirmed as speech", "no-speech")
    speakers = np.unique([turn.speaker for turn in conversation.turns], return_inverse=True)[1]
    starts = [turn.start * FRAMES_PER_SECOND for turn in conversation.turns[1:]]
    reference = speakers[np.searchsorted(starts, block.times.mean(axis=1))]
    diarizer = system.diarizer
    return Example(diarizer.create_merger(), *diarizer.propose_clusters(block), reference)


def fit_weights(prior: MergeWeights, examples: list[Example]) -> MergeWeights:
    """Fit the weights in `prior` by logistic regression, with `prior` as the Gaussian prior's mean.

    The training data are the cluster pairs at each step of a sequence of correct merges.
    """
    feature_rows, signs, pair_weights = [], [], []
    for example in examples:
        merger, windows, partition, _ = example
        while len(partition.clusters) > 1:
            overlaps = example.count_overlaps(partition)
            speakers = overlaps.argmax(axis=1)
            is_pure = overlaps.max(axis=1) > MIN_PURITY * overlaps.sum(axis=1)
            first, second = np.triu_indices(len(speakers), 1)
            is_target = speakers[first] == speakers[second]
            features = merger.measure_pairs(windows, partition)
            zeros = np.zeros(len(first))
            feature_rows.append(np.column_stack([features.get(name, zeros) for name in prior]))
            signs.append(np.where(is_target, 1, -1))
            pair_weights.append((is_pure[first] & is_pure[second]) / (len(speakers) - 1))
            if not is_target.any():
                break
            log_odds = np.where(is_target, merger.compute_log_odds(partition, features), -np.inf)
            partition = merge_pair(windows, partition, int(log_odds.argmax()))
    feature_rows, signs, pair_weights = map(np.concatenate, (feature_rows, signs, pair_weights))
    prior_mean = np.array(list(prior.values()))

    def compute_loss(weights: np.ndarray) -> float:
        penalty = PRIOR_PRECISION * np.sum((weights - prior_mean) ** 2) / 2
        return pair_weights @ np.logaddexp(0, -signs * (feature_rows @ weights)) + penalty

    return dict(zip(prior, minimize(compute_loss, prior_mean).x.round(2).tolist(), strict=True))


def tune_count_penalty(weights: MergeWeights, examples: list[Example]) -> Result:
    """Add the best of `COUNT_PENALTIES` to `weights`, and fit the threshold of the check.

    Merging selects the best of many pairs, whose log odds are biased upwards. The penalty does not
    change the order of the merges, so one sequence of merges evaluates all of its values.
    """
    errors, single_speaker_log_odds = [], []
    for example in examples:
        settings = replace(example.merger.settings, **{example.merger.weights_name: weights})
        merger = replace(example.merger, settings=settings)
        step_errors, step_log_odds = [], []
        for partition, log_odds in merger.iter_merges(example.windows, example.partition):
            overlaps = example.count_overlaps(partition)
            confusion = 1 - overlaps[linear_sum_assignment(-overlaps)].sum() / overlaps.sum()
            step_errors.append((confusion, overlaps.shape[0] != overlaps.shape[1]))
            log_count = np.log(min(len(overlaps), MAX_CLUSTER_COUNT))
            step_log_odds.append(log_odds - COUNT_PENALTIES * log_count)
            if (step_log_odds[-1] < 0).all() and example.reference.any():
                break
        last_steps = (np.array(step_log_odds) < 0).argmax(axis=0)
        errors.append(np.array(step_errors)[last_steps])
        if not example.reference.any():
            zeros = np.zeros(len(COUNT_PENALTIES))
            single_speaker_log_odds.append(np.min([zeros, *step_log_odds[:-1]], axis=0))
    confusions, wrong_count_rates = np.mean(errors, axis=0).T
    costs = confusions + WRONG_COUNT_COST * wrong_count_rates
    best = costs.argmin()
    print(f"confusion {confusions[best]:.1%}, count right {1 - wrong_count_rates[best]:.0%}")
    count_weight = round(float(weights.get("log_cluster_count", 0) - COUNT_PENALTIES[best]), 2)
    check_log_odds = np.quantile(single_speaker_log_odds, CHECK_FALSE_ALARM_RATE, axis=0)[best]
    weights = weights | {"log_cluster_count": count_weight}
    return Result(float(costs[best]), weights, round(float(check_log_odds), 2))


@limit_blas_threads()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="the directory of the calibration corpora")
    parser.add_argument("sounds", type=Path, help="the directory of data_manifests/sounds.csv")
    parser.add_argument("--out", type=Path, required=True, help="the model file to write")
    parser.add_argument("--model", type=Path, help="by default, the pretrained model")
    parser.add_argument("--count", type=int, default=10, help="conversations per scenario")
    arguments = parser.parse_args()

    system = sid.load(arguments.model)
    simulator = Simulator.from_directories(arguments.speech, arguments.sounds, half=0)
    examples = []
    for name in SCENARIOS:
        for index in range(arguments.count):
            try:
                examples.append(prepare_example(system, simulator.simulate(name, index)))
            except sid.AudioError as error:
                print(f"skipped conversation {index} of {name!r}: {error}")

    weights_name = system.diarizer.create_merger().weights_name
    current_weights = getattr(system.diarization, weights_name)
    candidates = current_weights, fit_weights(current_weights, examples)
    results = [tune_count_penalty(weights, examples) for weights in candidates]
    _, weights, check_log_odds = min(results, key=lambda result: result.cost)
    check_log_odds = min(check_log_odds, system.diarization.check_log_odds)
    print(f"saved {weights_name} {weights} and check_log_odds {check_log_odds}")
    settings = replace(system.diarization, check_log_odds=check_log_odds, **{weights_name: weights})
    replace(system, diarization=settings).save(arguments.out)


if __name__ == "__main__":
    main()
