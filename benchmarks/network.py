"""The pretrained model alone and fused with CAM++.

    SPEAKERID_TEST_DATA=DIRECTORY python benchmarks/network.py [accuracy] [cost]

`accuracy` uses the first 40 models and 200 tests of each trial list, or all with FULL=1. MODEL
names another model file. Embeddings are cached in build/benchmarks, so a second run is faster.
"""

import os
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import sherpa_onnx
import soundfile
from common import (
    COMMAND,
    get_speech_directory,
    measure_command,
    measure_interleaved,
    prepare_wav_directory,
    print_header,
    print_row,
    run_benchmarks,
)
from embeddings import cache_embeddings, get_campplus_path

import speakerid as sid
from speakerid.data.recordings import Catalog
from speakerid.evaluation import metrics
from speakerid.parallel import Workers

CORPORA = "dev", "voices", "actors", "words", "telephone"
MAX_MODELS, MAX_TESTS = 40, 200
FAR = 0.01
RATE = 16_000


@cache
def load_system(with_network):
    return sid.load(os.environ.get("MODEL"), network=get_campplus_path() if with_network else None)


def read_trial_sample(corpus):
    """Return the trials of `MAX_MODELS` models and `MAX_TESTS` tests, or all with FULL=1."""
    trials = sid.read_trials(get_speech_directory() / f"{corpus}-trials.txt")
    if os.environ.get("FULL"):
        return trials
    trials = trials.select(trials.model_index < MAX_MODELS)
    target_tests = np.unique(trials.test_index[trials.labels])
    step = -(-len(target_tests) // MAX_TESTS)
    return trials.select(np.isin(trials.test_index, target_tests[::step]))


def build_model(fusion, recordings):
    """Return the speaker model of the pooled usable `recordings`."""
    results = map(fusion.try_accumulate, recordings)
    return fusion.model(
        fusion.pool(result for result in results if not isinstance(result, sid.AudioError))
    )


def compute_margins(system, corpus, trials):
    """Return each trial's LLR, and its score minus its threshold. An unusable clip is rejected."""
    fusion = system.fusion

    def build_models(subset, names):
        catalog = Catalog(sid.read_recordings(prepare_wav_directory(f"{corpus}/{subset}")))
        models = Workers().map(partial(build_model, fusion), [*map(catalog.find, names)])
        return fusion.empty_model.stack(models, len(names))

    models, probes = build_models("enroll", trials.models), build_models("test", trials.tests)
    llrs, margins = np.full((2, len(trials)), -1e3)
    is_usable = models.seconds[trials.model_index] > 0
    for test_index in np.flatnonzero(probes.seconds):
        trial_indices = np.flatnonzero((trials.test_index == test_index) & is_usable)
        probe = probes[test_index : test_index + 1]
        scored = fusion.score(models, probe, trials.model_index[trial_indices].astype(int))
        calibrated = system.calibration.apply(scored)
        llrs[trial_indices] = calibrated.to_llr(scored.scores)
        margins[trial_indices] = scored.scores - calibrated.compute_thresholds(FAR, FAR)
    return llrs, margins


@cache_embeddings()
def measure_accuracy():
    """Print the EER and the error rates at `FAR` for each corpus, with and without CAM++."""
    print_header("Corpus", "System", "EER", f"False accepts at far={FAR}", "Misses")
    for corpus in CORPORA:
        trials = read_trial_sample(corpus)
        is_target = trials.labels
        for name, with_network in ("Alone", False), ("With CAM++", True):
            llrs, margins = compute_margins(load_system(with_network), corpus, trials)
            rates = (
                metrics.eer(llrs[is_target], llrs[~is_target]),
                np.mean(margins[~is_target] >= 0),
                np.mean(margins[is_target] < 0),
            )
            print_row(corpus, name, *(f"{rate:.1%}" for rate in rates))


def embed_with_sherpa(extractor, path):
    samples, rate = soundfile.read(path, dtype="float32")
    stream = extractor.create_stream()
    stream.accept_waveform(rate, samples)
    stream.input_finished()
    return extractor.compute(stream)


def measure_cost():
    """Print the time of `verify` against sherpa-onnx, and its time and memory on long audio."""
    clips = sorted(prepare_wav_directory("dev/test").iterdir())[::60]
    speaker_directory = min(prepare_wav_directory("dev/enroll").iterdir())
    config = sherpa_onnx.SpeakerEmbeddingExtractorConfig(str(get_campplus_path()), num_threads=1)
    extractor = sherpa_onnx.SpeakerEmbeddingExtractor(config)
    with tempfile.TemporaryDirectory() as directory:
        database = sid.SpeakerDatabase(Path(directory, "one.db"), load_system(with_network=True))
        database.enroll("speaker", speaker_directory)
        timings = [
            measure_interleaved(
                partial(database.verify, "speaker", clip),
                partial(embed_with_sherpa, extractor, clip),
            )
            for clip in clips
        ]
        seconds, sherpa_seconds = np.mean(timings, axis=0)
        print(
            f"\nVerifying a 4 s clip takes {1000 * seconds:.1f} ms, and sherpa-onnx alone "
            f"{1000 * sherpa_seconds:.1f} ms: {seconds / sherpa_seconds:.2f} times"
        )

        samples = np.concatenate(
            [soundfile.read(path, dtype="int16")[0] for path in speaker_directory.iterdir()]
        )
        long_path = Path(directory, "long.wav")
        for minutes in 1, 60:
            soundfile.write(long_path, np.resize(samples, minutes * 60 * RATE), RATE)
            arguments = "verify", "speaker", long_path, "--db", database.path
            seconds, megabytes = measure_command(*COMMAND, *arguments)
            print(f"`verify` of {minutes} min takes {seconds:.1f} s and {megabytes:.0f} MB")


if __name__ == "__main__":
    Workers.may_fork = True
    run_benchmarks({"accuracy": measure_accuracy, "cost": measure_cost})
