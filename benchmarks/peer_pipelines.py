"""The GMM-UBM pipeline, from WAV files to an EER, in Kaldi and in librosa with scikit-learn.

Both use all cores, 20 MFCCs with deltas and delta-deltas, an energy VAD, per-recording CMVN,
512 components and means-only MAP. EM stops before the UBM's likelihood exceeds that of a UBM that
speakerid trains on the same frames. That comparison is not timed.
"""

import math
import re
import shlex
import time
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import kaldiio
import librosa
import numpy as np
import soundfile
from common import CORE_COUNT, run_kaldi
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

import speakerid as sid
from speakerid.data.kaldi import read_diag_gmm, write_diag_gmm
from speakerid.evaluation import metrics
from speakerid.gmm import Mixture, train_ubm
from speakerid.parallel import Workers

COMPONENT_COUNT = 512
RELEVANCE = 10
TOP_COUNT = 5
INITIAL_FRAME_COUNT, INITIAL_ITERATION_COUNT = 100_000, 10
MAX_ITERATION_COUNT = 20
TOLERANCE = 0.01  # The minimum gain in log-likelihood per frame, as in speakerid.


@dataclass(frozen=True)
class Workload:
    """Directories of WAV files, with a subdirectory for each model in `enroll`."""

    background: Path
    enroll: Path
    test: Path
    trials: Path

    def list_audio_paths(self, trials):
        """Return the background paths, the paths of each model in `trials`, and the test paths."""
        return (
            sorted(self.background.glob("*/*.wav")),
            [sorted((self.enroll / model).glob("*.wav")) for model in trials.models],
            [self.test / f"{test}.wav" for test in trials.tests],
        )


class TimeLimitExceeded(Exception):
    """The pipeline has exceeded `Stopwatch.limit_seconds`."""


class Stopwatch:
    """Accumulates the wall-clock seconds of named stages."""

    def __init__(self, limit_seconds=math.inf):
        self.limit_seconds = limit_seconds
        self.stage_seconds = {}

    @property
    def total_seconds(self):
        return sum(self.stage_seconds.values())

    def add(self, stage, seconds):
        """Add `seconds` to `stage`. Raise `TimeLimitExceeded` if the total exceeds the limit."""
        self.stage_seconds[stage] = self.stage_seconds.get(stage, 0) + seconds
        if self.total_seconds > self.limit_seconds:
            raise TimeLimitExceeded

    @contextmanager
    def measure(self, stage):
        """Add the wall-clock time of the ``with`` block to `stage`."""
        start = time.perf_counter()
        yield
        self.add(stage, time.perf_counter() - start)


def train_to_reference_likelihood(ubm_iterator, frames, stopwatch):
    """Consume `ubm_iterator` until it converges or exceeds the likelihood of speakerid's UBM.

    Return the last UBM that does not exceed that likelihood, and its mean log-likelihood on
    (n_frames, n_features) `frames` minus the reference. Training time is added to `stopwatch`.
    """

    def compute_log_likelihood(ubm):
        return ubm.statistics(frames).log_likelihood / len(frames)

    blocks = np.array_split(frames, len(frames) // 25_000 + 1)
    reference_log_likelihood = compute_log_likelihood(train_ubm(blocks, COMPONENT_COUNT))
    ubm, log_likelihood = None, -math.inf
    start = time.perf_counter()
    for candidate in islice(ubm_iterator, 1 + MAX_ITERATION_COUNT):
        seconds = time.perf_counter() - start
        candidate_log_likelihood = compute_log_likelihood(candidate)
        if ubm is not None and candidate_log_likelihood > reference_log_likelihood:
            break
        stopwatch.add("UBM", seconds)
        gain = candidate_log_likelihood - log_likelihood
        ubm, log_likelihood = candidate, candidate_log_likelihood
        if gain < TOLERANCE:
            break
        start = time.perf_counter()
    return ubm, log_likelihood - reference_log_likelihood


def adapt_means(ubm, counts, first_order_stats):
    """Return the MAP means from `counts` (K,) and uncentred `first_order_stats` (K, D)."""
    return (first_order_stats + RELEVANCE * ubm.means) / (counts + RELEVANCE)[:, None]


def compute_eer(scores, trials):
    """Return the EER of (n_trials,) `scores` under the labels of `trials`."""
    return metrics.eer(scores[trials.labels], scores[~trials.labels])


def run_kaldi_pipeline(workload, directory, stopwatch):
    """Return the EER, and the UBM's log-likelihood per frame minus that of speakerid's."""
    trials = sid.read_trials(workload.trials)
    background_paths, enroll_paths, test_paths = workload.list_audio_paths(trials)
    training_paths = [*background_paths, *(path for paths in enroll_paths for path in paths)]
    keys = {path: f"{index:07}" for index, path in enumerate([*training_paths, *test_paths])}
    kaldi = KaldiRunner(directory, keys)
    with stopwatch.measure("features"):
        kaldi.extract_features()
    background_list = kaldi.write_feature_list("background", background_paths)
    frames = np.concatenate(list(kaldiio.load_scp(str(directory / background_list)).values()))
    ubm, log_likelihood_gap = train_to_reference_likelihood(
        kaldi.iter_ubms(background_paths), frames, stopwatch
    )

    with stopwatch.measure("enrollment"):
        write_diag_gmm(directory / "ubm.mdl", ubm.weights, ubm.means, ubm.variances)
        list(
            Workers().map(
                lambda indexed_paths: kaldi.enroll_speaker(ubm, *indexed_paths),
                list(enumerate(enroll_paths)),
            )
        )
    with stopwatch.measure("scoring"):
        test_paths = np.array(test_paths)
        ubm_scores = kaldi.score_ubm(test_paths)
        scores = np.empty(len(trials))

        def score_model(model_index):
            trial_mask = trials.model_index == model_index
            test_indices = trials.test_index[trial_mask]
            model_scores = kaldi.score_recordings(
                f"{model_index}.mdl", model_index, test_paths[test_indices]
            )
            scores[trial_mask] = model_scores - ubm_scores[test_indices]

        list(Workers().map(score_model, range(len(trials.models))))
        return compute_eer(scores, trials), log_likelihood_gap


class KaldiRunner:
    """Runs the steps of Kaldi's speaker recognition recipes in `directory`, one job per core."""

    def __init__(self, directory, keys):
        self.directory, self.keys = directory, keys
        self.feature_locations = {}

    def run_script(self, script):
        """Run the Bash `script` in `directory`, stopping at the first failed command."""
        run_kaldi(
            "bash", "-eo", "pipefail", "-c", f"cd {shlex.quote(str(self.directory))}\n{script}"
        )

    def run_jobs(self, script):
        """Run `script` in parallel on each core, with the job index substituted for ``JOB``."""
        scripts = [script.replace("JOB", str(job)) for job in range(CORE_COUNT)]
        list(Workers().map(self.run_script, scripts))

    def write_feature_list(self, name, paths):
        """Write ``name.scp`` with the feature locations of `paths`, and return its file name."""
        lines = (f"{self.keys[path]} {self.feature_locations[self.keys[path]]}\n" for path in paths)
        (self.directory / f"{name}.scp").write_text("".join(lines))
        return f"{name}.scp"

    def write_job_lists(self, name, paths):
        """Split `paths` into one feature list per job, named ``name.JOB.scp``."""
        for job in range(CORE_COUNT):
            self.write_feature_list(f"{name}.{job}", paths[job::CORE_COUNT])

    def extract_features(self):
        """Compute normalized MFCCs of all speech frames, and fill `feature_locations`."""
        lines = [f"{key} {path}\n" for path, key in self.keys.items()]
        for job in range(CORE_COUNT):
            (self.directory / f"wav.{job}.scp").write_text("".join(lines[job::CORE_COUNT]))
        self.run_jobs("""
            compute-mfcc-feats --num-ceps=20 --num-mel-bins=40 --dither=0 \\
                scp:wav.JOB.scp ark:mfcc.JOB
            compute-vad --vad-energy-threshold=5.5 ark:mfcc.JOB ark:vad.JOB
            add-deltas ark:mfcc.JOB ark:- |
                select-voiced-frames ark:- ark,s,cs:vad.JOB ark:voiced.JOB
            compute-cmvn-stats ark:voiced.JOB ark:cmvn.JOB
            apply-cmvn --norm-vars=true ark,s,cs:cmvn.JOB ark:voiced.JOB \\
                "ark,scp:$PWD/feats.JOB.ark,feats.JOB.scp"
        """)
        for job in range(CORE_COUNT):
            lines = (self.directory / f"feats.{job}.scp").read_text().splitlines()
            self.feature_locations |= dict(line.split(maxsplit=1) for line in lines)

    def iter_ubms(self, paths):
        """Yield the initial UBM, then the UBM after each EM iteration (sid/train_diag_ubm.sh)."""
        self.write_job_lists("background", paths)
        self.run_script(f"""
            gmm-global-init-from-feats --num-gauss={COMPONENT_COUNT} \\
                --num-gauss-init={COMPONENT_COUNT // 2} --num-frames={INITIAL_FRAME_COUNT} \\
                --num-iters={INITIAL_ITERATION_COUNT} --num-threads={CORE_COUNT} \\
                scp:background.scp em.mdl
        """)
        yield Mixture(*read_diag_gmm(self.directory / "em.mdl"))
        while True:
            # The recipe's preselection of 30 components is no faster than this exact E-step.
            self.run_jobs("gmm-global-acc-stats em.mdl scp:background.JOB.scp JOB.acc")
            self.run_script("""
                gmm-global-est --remove-low-count-gaussians=false em.mdl \\
                    'gmm-global-sum-accs - *.acc |' em.mdl
            """)
            yield Mixture(*read_diag_gmm(self.directory / "em.mdl"))

    def enroll_speaker(self, ubm, model_index, paths):
        """Write a speaker model. Kaldi has no MAP update for a global GMM, so NumPy does that."""
        feature_list = self.write_feature_list(f"enroll.{model_index}", paths)
        self.run_script(f"""
            gmm-global-acc-stats --update-flags=mw --binary=false ubm.mdl scp:{feature_list} \\
                {model_index}.stats
        """)
        text = (self.directory / f"{model_index}.stats").read_text()
        counts_text, first_order_text, *_ = re.findall(r"\[([^]]*)]", text)
        counts = np.array(counts_text.split(), float)
        first_order_stats = np.array(first_order_text.split(), float).reshape(ubm.means.shape)
        means = adapt_means(ubm, counts, first_order_stats)
        write_diag_gmm(self.directory / f"{model_index}.mdl", ubm.weights, means, ubm.variances)

    def score_ubm(self, paths):
        """Select the top components of each test frame, and return the UBM's log-likelihoods."""
        self.write_job_lists("test", paths)
        self.run_jobs(
            f"gmm-gselect --n={TOP_COUNT} ubm.mdl scp:test.JOB.scp ark,scp:top.JOB,top.JOB.scp"
        )
        self.run_script("sort top.*.scp > top.scp")
        return self.score_recordings("ubm.mdl", "ubm", paths)

    def score_recordings(self, model_file, name, paths):
        """Return each recording's mean log-likelihood under `model_file`, on top components."""
        feature_list = self.write_feature_list(f"trials.{name}", paths)
        self.run_script(f"""
            gmm-global-get-frame-likes --average=true --gselect=scp:top.scp {model_file} \\
                scp:{feature_list} ark,t:{name}.scores
        """)
        return np.loadtxt(self.directory / f"{name}.scores", usecols=1, ndmin=1)


def run_scikit_learn_pipeline(workload, _directory, stopwatch):
    """Return the EER, and the UBM's log-likelihood per frame minus that of speakerid's."""
    trials = sid.read_trials(workload.trials)
    background_paths, enroll_paths, test_paths = workload.list_audio_paths(trials)
    workers = Workers()
    extract_librosa_features(test_paths[0])  # Imports and compilation are not timed.
    with stopwatch.measure("features"):
        frames = np.concatenate(list(workers.map(extract_librosa_features, background_paths)))
        enroll_frames = [
            np.concatenate(list(workers.map(extract_librosa_features, paths)))
            for paths in enroll_paths
        ]
        test_frames = list(workers.map(extract_librosa_features, test_paths))
    ubm, log_likelihood_gap = train_to_reference_likelihood(
        iter_scikit_learn_ubms(frames), frames, stopwatch
    )

    def create_estimator(means):
        estimator = GaussianMixture(COMPONENT_COUNT, covariance_type="diag")
        estimator.weights_ = ubm.weights.astype(np.float32)
        estimator.means_ = means.astype(np.float32)
        estimator.precisions_cholesky_ = (ubm.variances**-0.5).astype(np.float32)
        return estimator

    ubm_estimator = create_estimator(ubm.means)

    def enroll_speaker(speaker_frames):
        posteriors = ubm_estimator.predict_proba(speaker_frames)
        return create_estimator(adapt_means(ubm, posteriors.sum(0), posteriors.T @ speaker_frames))

    with stopwatch.measure("enrollment"):
        models = list(workers.map(enroll_speaker, enroll_frames))
    with stopwatch.measure("scoring"):
        ubm_scores = list(workers.map(ubm_estimator.score, test_frames))

    def score_trial(index):
        model, test_index = models[trials.model_index[index]], trials.test_index[index]
        return model.score(test_frames[test_index]) - ubm_scores[test_index]

    scores = []
    for start in range(0, len(trials), 2000):  # In batches, so that the time limit can apply.
        with stopwatch.measure("scoring"):
            scores += workers.map(score_trial, range(len(trials))[start : start + 2000], batch=50)
    return compute_eer(np.array(scores), trials), log_likelihood_gap


def extract_librosa_features(path):
    """Return (n_frames, 60) normalized MFCCs and deltas of the frames within 35 dB of the peak."""
    samples, rate = soundfile.read(path, dtype="float32")
    framing = {"n_fft": 512, "win_length": 400, "hop_length": 160, "window": "hamming"}
    emphasized = librosa.effects.preemphasis(samples)
    cepstra = librosa.feature.mfcc(y=emphasized, sr=rate, n_mfcc=20, n_mels=40, **framing)
    deltas = [librosa.feature.delta(cepstra, width=5, order=order) for order in (1, 2)]
    rms = librosa.feature.rms(y=samples, frame_length=400, hop_length=160)[0]
    frames = np.vstack([cepstra, *deltas]).T[rms > rms.max() * 10 ** (-35 / 20)]
    return (frames - frames.mean(axis=0)) / frames.std(axis=0)


def iter_scikit_learn_ubms(frames):
    """Yield a UBM fitted to a subset of `frames`, then the UBM after each full EM iteration."""
    estimator = GaussianMixture(
        COMPONENT_COUNT,
        covariance_type="diag",
        init_params="k-means++",
        reg_covar=1e-3,
        max_iter=INITIAL_ITERATION_COUNT,
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimator.fit(np.random.default_rng(0).permutation(frames)[:INITIAL_FRAME_COUNT])
    while True:
        weights = estimator.weights_.astype(float)
        yield Mixture(weights / weights.sum(), estimator.means_, estimator.covariances_)
        # Calling `fit` for one iteration would run, and time, a second E-step.
        estimator._m_step(frames, estimator._e_step(frames)[1])
