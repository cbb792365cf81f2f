"""The seven trial lists of the accuracy benchmark, scored with each stream's score kept."""

import pickle
import sys
import zlib
from functools import cache
from typing import NamedTuple

import numpy as np
import soundfile
from common import ROOT, WORK_DIRECTORY, get_speech_directory, prepare_wav_directory

import speakerid as sid
from speakerid.data.recordings import Catalog
from speakerid.evaluation import metrics
from speakerid.parallel import Workers
from speakerid.scoring.stats import ScoredTrials

sys.path.append(str(ROOT / "recipes"))
from pretrained_corpora import get_half


class TrialSet(NamedTuple):
    """A corpus, with its test clips in a channel condition and cut to at most `seconds`."""

    corpus: str
    condition: str = "clean"
    seconds: float | None = None


TRIAL_SETS = {
    "dev clean": TrialSet("dev"),
    "room": TrialSet("dev", "room"),
    "phone": TrialSet("dev", "phone"),
    **{name: TrialSet(name) for name in ("voices", "actors", "words", "telephone")},
}
SHORT_TRIAL_SETS = {
    f"{corpus}, {seconds} s": TrialSet(corpus, seconds=seconds)
    for corpus in ("dev", "telephone")
    for seconds in (1, 2)
}


class ScoredSet(NamedTuple):
    """The n trials of a list, and (n,) arrays. A rejected clip's trials are not `is_scored`."""

    trials: ScoredTrials
    labels: np.ndarray
    is_scored: np.ndarray
    halves: np.ndarray

    def compute_eer(self, scores, half=None):
        """Return the EER in percent, of all models or of one half. Rejected clips score lowest."""
        scores = np.where(self.is_scored, scores, -1000)
        rows = np.ones_like(self.labels) if half is None else self.halves == half
        return 100 * metrics.eer(scores[rows & self.labels], scores[rows & ~self.labels])


def score_trial_set(system, trial_set):
    """Score a whole trial list. The result is cached for the system's streams."""
    fusion, corpus = system.fusion, trial_set.corpus
    key = zlib.crc32(f"{trial_set} {fusion.auxiliary_type}".encode() + system.fingerprint)
    cache_path = WORK_DIRECTORY / "trials" / f"{corpus}-{key:08x}.pickle"
    if cache_path.exists():
        return pickle.loads(cache_path.read_bytes())

    listed = sid.read_trials(get_speech_directory() / f"{corpus}-trials.txt")
    test_directory = prepare_wav_directory(f"{corpus}/test", trial_set.condition)
    test = Catalog(sid.read_recordings(test_directory))
    models = _build_models(fusion, corpus, listed.models)

    def score_clip(test_index):
        (recording,) = test.find(listed.tests[test_index])
        stats = _accumulate(fusion, [_cut_middle(recording.path, trial_set.seconds)])
        model_indices = listed.model_index[listed.test_index == test_index]
        return fusion.score(models, fusion.probe(stats), model_indices)

    results = Workers().map(score_clip, range(len(listed.tests)), corpus, fork=True)
    trials, order = ScoredTrials.concatenate(results), np.argsort(listed.test_index, kind="stable")
    is_scored = (trials.model_quality["seconds"] > 0) & (trials.test_quality["seconds"] > 0)
    halves = np.array([get_half(name) for name in listed.models])[listed.model_index[order]]
    scored_set = ScoredSet(trials, listed.labels[order], is_scored, halves)
    cache_path.parent.mkdir(exist_ok=True)
    cache_path.write_bytes(pickle.dumps(scored_set))
    return scored_set


def _cut_middle(path, seconds):
    if seconds is None:
        return path
    samples, rate = soundfile.read(path, dtype="float32")
    length = round(seconds * rate)
    return samples[max(len(samples) - length, 0) // 2 :][:length], rate


def _accumulate(fusion, recordings):
    results = map(fusion.try_accumulate, recordings)
    return fusion.pool(result for result in results if not isinstance(result, sid.AudioError))


@cache
def _build_models(fusion, corpus, names):
    enroll = Catalog(sid.read_recordings(prepare_wav_directory(f"{corpus}/enroll")))

    def build_model(name):
        return fusion.model(_accumulate(fusion, enroll.find(name)))

    return fusion.empty_model.stack(Workers().map(build_model, names, fork=True), len(names))
