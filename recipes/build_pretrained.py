"""Build a pretrained model: GMM streams and an embedding stream, fused and calibrated.

    python recipes/build_pretrained.py SPEECH --out model.sid

docs/pretrained.md describes the directory SPEECH, which recipes/select_speech.py makes from the
public corpora. The scored calibration trials are cached in --cache.
"""

import argparse
import logging
import pickle
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from pretrained_cohort import CohortSampler, accumulate_cohort, fit_back_end
from pretrained_corpora import HALVES, list_sounds, read_calibration_corpus

import speakerid as sid
from speakerid.augmentation.channels import Augmenter, read_sounds
from speakerid.calibration.model import GalleryRule, MlpCalibration
from speakerid.calibration.regression import FitOptions
from speakerid.calibration.simulation import CalibrationSet, SimulationSettings
from speakerid.calibration.training import build_calibration_set, fit_calibration
from speakerid.data.recordings import Catalog
from speakerid.parallel import Workers
from speakerid.scoring.fusion import Fusion
from speakerid.streams.embedding import EmbeddingStream
from speakerid.streams.embedding_model import EmbeddingModel
from speakerid.training.settings import PITCH_FRONTEND, TELEPHONE_FRONTENDS, WIDEBAND_FRONTENDS

EMBEDDING_WEIGHTS = Path(__file__).resolve().parent / "neural" / "embedding.npz"
CACHE_DIRECTORY = Path(__file__).resolve().parents[1] / "build" / "pretrained"
# Five of the default method's ten frontends. The last serves only telephone-band trials.
FRONTENDS = (
    WIDEBAND_FRONTENDS[0],
    *WIDEBAND_FRONTENDS[2:4],
    PITCH_FRONTEND,
    TELEPHONE_FRONTENDS[3],
)
# The mean weights of these streams and the network; calibration learns how they vary by trial.
# Fitting the means too gives the network over half the weight, and raises the EER on sentences.
WIDEBAND_WEIGHTS, NARROWBAND_WEIGHTS = (1, 1, 1, 1.5, 0, 1.5), (0, 0, 0, 1, 2, 1)
FIT_OPTIONS = FitOptions(keep_mean_weights=True, as_recorded_llr_weight=50)
GMM_COHORT_SIZE = 200
CHANNELS_PER_ENTRY = 6  # Fewer channels make the thresholds less reliable on unseen devices.
# The default rule accepts far fewer impostors than requested on a shared channel. These values were
# chosen on the scenes of benchmarks/decisions.py, and on mixed-sex galleries.
GALLERY_RULE = GalleryRule(leniency=1.8, usual_likeness=-0.3, gain=0.9, max_doubt=0.3)
CREDIT = (
    "Trained on LibriSpeech (Panayotov, Chen, Povey and Khudanpur, 2015), LibriTTS-R (Koizumi and "
    "others, 2023) and Speech Commands (Warden, 2018), all CC BY 4.0, on Mozilla Common Voice "
    "(CC0) and on AudioMNIST (Becker and others, 2018; MIT). Calibrated also on speechocean762 "
    "and the Gridspace-Stanford Harper Valley corpus (Wu and others, 2020; CC BY 4.0). Augmented "
    "with ESC-10 (Piczak, 2015; CC BY 3.0), music by Tanner Helland (CC BY 4.0), Kevin MacLeod and "
    "Mihai Sorohan (CC BY 3.0), ambience by Digifish music and SDLx (CC BY), and OpenAIR's rooms."
)


def load_or_compute[Result](path: Path, compute: Callable[[], Result]) -> Result:
    """Return the result that is cached in `path`, after computing it if there is none."""
    if not path.exists():
        content = pickle.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return pickle.loads(path.read_bytes())


def train_gmms(speech: Path, sounds: Path) -> sid.System:
    """Train the ISV streams on the background set. More data makes them no better."""
    noises, impulse_responses = list_sounds(sounds)
    system = sid.train(
        speech / "background",
        frontends=FRONTENDS,
        noise=noises,
        impulse_responses=impulse_responses,
        calibrate=False,
    )
    streams = []
    for fused in system.fusion.streams:
        models = fused.cohort.models
        indices = np.linspace(0, len(models) - 1, min(GMM_COHORT_SIZE, len(models))).astype(int)
        streams.append(replace(fused, cohort=replace(fused.cohort, models=models[indices])))
    return replace(system, fusion=replace(system.fusion, streams=tuple(streams)))


def add_embedding_stream(
    system: sid.System, network: EmbeddingModel, speech: Path, sounds: Path
) -> sid.System:
    """Add the network, with a cohort of the training speakers."""
    speakers = []
    for directory in speech / "background", speech / "voices" / "train":
        speakers += Catalog(sid.read_recordings(directory)).models().values()
    fusion, stream = system.fusion, EmbeddingStream.from_network(network)
    talkers = tuple(recordings[0] for recordings in speakers[:200])
    augmenter = Augmenter(fusion.preprocessor.rate, *map(read_sounds, list_sounds(sounds)), talkers)
    statistics = accumulate_cohort(CohortSampler(stream, fusion.preprocessor, augmenter), speakers)
    streams = *fusion.streams, fit_back_end(stream, statistics)
    return replace(system, fusion=replace(fusion, streams=streams))


def score_calibration_half(fusion: Fusion, speech: Path, sounds: Path, half: int) -> CalibrationSet:
    """Score one half of the calibration speakers, as recorded and through simulated channels."""
    rows, enroll, test = read_calibration_corpus(speech, half)
    settings = SimulationSettings(
        *map(read_sounds, list_sounds(sounds)), channels_per_entry=CHANNELS_PER_ENTRY, seed=half
    )
    trials = sid.Trials.from_rows(rows)
    calibration_set = build_calibration_set(
        fusion, trials, Catalog(enroll), Catalog(test), settings, Workers()
    )
    # Batch indices must stay distinct when the halves are concatenated.
    return calibration_set._replace(
        batch_indices=len(HALVES) * calibration_set.batch_indices + half
    )


def load_calibration_sets(
    system: sid.System, speech: Path, sounds: Path, cache: Path = CACHE_DIRECTORY
) -> list[CalibrationSet]:
    """Return the scored trials of each half. They are cached for any fusion weights."""
    streams = tuple(
        replace(
            fused,
            wideband_weight=float(fused.wideband_weight > 0),
            narrowband_weight=float(fused.narrowband_weight > 0),
        )
        for fused in system.fusion.streams
    )
    unweighted = sid.System(replace(system.fusion, streams=streams))
    return [
        load_or_compute(
            cache / f"trials-{unweighted.fingerprint.hex()[:12]}-{half}.pickle",
            lambda half=half: score_calibration_half(unweighted.fusion, speech, sounds, half),
        )
        for half in HALVES
    ]


def apply_fusion_weights(fusion: Fusion, calibration_set: CalibrationSet) -> CalibrationSet:
    """Return the trials with the fused scores that the weights of `fusion` give."""
    trials = calibration_set.trials
    weights = fusion.weights[trials.is_narrow.astype(int)]
    scores = np.vecdot(trials.stream_scores, weights)
    return calibration_set._replace(trials=trials._replace(scores=scores, weights=weights))


def fit_pretrained_calibration(fusion: Fusion, calibration_set: CalibrationSet) -> MlpCalibration:
    """Calibrate the fused scores that the weights of `fusion` give."""
    calibration = fit_calibration(apply_fusion_weights(fusion, calibration_set), FIT_OPTIONS)
    return replace(calibration, gallery=GALLERY_RULE)


def set_fusion_weights(fusion: Fusion) -> Fusion:
    """Return `fusion` with `WIDEBAND_WEIGHTS` and `NARROWBAND_WEIGHTS`."""
    streams = tuple(
        replace(fused, wideband_weight=wideband_weight, narrowband_weight=narrowband_weight)
        for fused, wideband_weight, narrowband_weight in zip(
            fusion.streams, WIDEBAND_WEIGHTS, NARROWBAND_WEIGHTS, strict=True
        )
    )
    return replace(fusion, streams=streams)


def build_pretrained(
    speech: Path, out: Path, sounds: Path | None, embedding: Path, cache: Path
) -> None:
    sounds = sounds or speech.absolute().parent / "sounds"
    network = EmbeddingModel.load(embedding)
    system = add_embedding_stream(train_gmms(speech, sounds), network, speech, sounds)
    system = replace(system, fusion=set_fusion_weights(system.fusion), credit=CREDIT)
    trials = CalibrationSet.concatenate(load_calibration_sets(system, speech, sounds, cache))
    system = replace(system, calibration=fit_pretrained_calibration(system.fusion, trials))
    system.save(out)
    print(system.summary(), f"Saved as {out}", sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("speech", type=Path, help="the directory of speech and lists")
    parser.add_argument("--sounds", type=Path, help="by default `sounds`, beside the speech")
    parser.add_argument(
        "--embedding",
        type=Path,
        default=EMBEDDING_WEIGHTS,
        help="weights from neural/train_embedding.py",
    )
    parser.add_argument("--cache", type=Path, default=CACHE_DIRECTORY, help="for scored trials")
    parser.add_argument("--out", type=Path, required=True, help="the model file to write")
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    Workers.may_fork = True  # This program has no threads of its own.
    try:
        build_pretrained(**vars(parser.parse_args()))
    except sid.SpeakerIdError as error:
        parser.exit(2, f"error: {error}\n")
