"""`train`: from recordings and options to a calibrated system."""

import logging
import os
import warnings
from collections import defaultdict
from typing import Any

from speakerid.augmentation.channels import Augmenter, Sounds, read_sounds
from speakerid.calibration.network_cohort import fit_network_backend
from speakerid.calibration.simulation import SimulationSettings
from speakerid.calibration.training import train_calibration
from speakerid.data.recordings import Catalog, Data, Recording, read_recordings
from speakerid.errors import Remedy, SpeakerIdError, SpeakerIdWarning, require, warn
from speakerid.features.frontend import create_preprocessor_for_frontends
from speakerid.features.precomputed import PrecomputedFeatures
from speakerid.features.store import compute_cache_key, open_store
from speakerid.features.utterance import Preprocessor
from speakerid.files import PathLike, check_output
from speakerid.parallel import limit_blas_threads
from speakerid.parallel.dask import open_workers
from speakerid.scoring.calibration import Calibration
from speakerid.scoring.fusion import Fusion
from speakerid.scoring.networks import (
    add_network,
    get_network_stream,
    needs_cohort,
    replace_network_stream,
)
from speakerid.streams.gmm import FrameSource
from speakerid.streams.network import Network
from speakerid.system import System, Training
from speakerid.training.corpus import Corpus, get_speaker_name, scan_corpus
from speakerid.training.held_out import HeldOutSet, select_held_out_set
from speakerid.training.settings import Settings
from speakerid.training.stages import TrainingContext
from speakerid.training.streams import FusionTrainer

MAX_BABBLE_SPEAKERS = 30
MAX_CALIBRATION_RECORDINGS = 1000

log = logging.getLogger(__name__)


def train(
    data: Data,
    *,
    out: PathLike | None = None,
    noise: Data | None = None,
    impulse_responses: Data | None = None,
    network: PathLike | None = None,
    calibrate: bool = True,
    store: PathLike | None = None,
    jobs: int | None = None,
    scheduler: Any = None,
    **options: Any,
) -> System:
    """Train a system on recordings of many speakers.

    Parameters
    ----------
    out
        A model file to write. If writing fails, the same call resumes without training again.
    noise, impulse_responses
        Recordings for augmentation, in addition to simulated ones.
    network
        An ONNX network to fuse with the GMMs: a file, or ``hf://OWNER/REPO/FILE``.
    calibrate
        With at least 20 labelled speakers, fit thresholds on a held-out subset.
    store
        A directory in which to keep features and UBMs for later runs. By default, a temporary one.
    jobs, scheduler
        The number of local workers, or a Dask client or scheduler address.
    **options
        The fields of `Settings`, such as `method`.

    Raises
    ------
    SpeakerIdError
        If an option is invalid, or more than 20% of the recordings are unusable.
    """
    settings, recordings = Settings(**options), read_recordings(data)
    sounds = read_sounds(noise), read_sounds(impulse_responses)
    sound_paths = [recording.path for group in sounds for recording in group]
    paths = [recording.path for recording in recordings] + sound_paths
    if out is not None:
        check_output(out, [*paths, network, data if isinstance(data, str | os.PathLike) else None])
    opened_network = None if network is None else Network.open(network)

    # Threaded BLAS rounds differently, and only the seed may determine the model.
    with open_workers(jobs, scheduler) as workers, limit_blas_threads():
        workers.check_paths_visible(paths)
        corpus = scan_corpus(recordings, workers)
        require(
            not (opened_network and corpus.n_features),
            "an ONNX speaker embedding model needs audio, but the data are precomputed features",
        )
        preprocessor, frontends, augmenter = _create_frontends(corpus, settings, sounds)
        sound_mtimes = [path.stat().st_mtime_ns for path in sound_paths]
        cache_key = compute_cache_key(
            preprocessor, frontends, augmenter, sound_mtimes, settings.seed
        )
        with open_store(store, compute_cache_key(cache_key, settings, corpus.key)) as feature_store:
            workers.check_paths_visible([feature_store.directory])
            context = TrainingContext(
                feature_store, cache_key, preprocessor, frontends, augmenter, settings.seed
            )
            trainer = FusionTrainer(corpus, settings, context, workers)
            fusion = trainer.train()
            feature_store.keep_on_exit = True
            system, is_complete = _build_system(
                trainer, fusion, recordings, opened_network, calibrate
            )
            if out is not None:
                system.save(out)
            feature_store.keep_on_exit = not is_complete
    return system


def _create_frontends(
    corpus: Corpus, settings: Settings, sounds: tuple[Sounds, Sounds]
) -> tuple[Preprocessor | PrecomputedFeatures, tuple[FrameSource, ...], Augmenter | None]:
    """Return the preprocessor, the frontends and the augmenter for a corpus."""
    if corpus.n_features:
        require(
            not (settings.augment or any(sounds) or settings.frontends),
            "augmentation and frontends need audio, but the data are precomputed features",
        )
        features = PrecomputedFeatures(corpus.n_features)
        return features, (features,), None
    if settings.augment is False and any(sounds):
        raise SpeakerIdError(
            "noise and impulse responses are used only with augmentation, which is disabled",
            remedy=Remedy("augment", "to use them", True),
        )
    frontends = settings.create_frontends(settings.rate or corpus.rate)
    preprocessor = create_preprocessor_for_frontends(frontends, settings.detector)
    augment = settings.defaults.augment if settings.augment is None else settings.augment
    if not (augment or any(sounds)):
        return preprocessor, frontends, None
    groups = corpus.groups
    step = len(groups) // MAX_BABBLE_SPEAKERS + 1
    babble_recordings = tuple(group.recordings[0] for group in groups[::step])
    return preprocessor, frontends, Augmenter(preprocessor.rate, *sounds, babble_recordings)


def _build_system(
    trainer: FusionTrainer,
    fusion: Fusion,
    recordings: list[Recording],
    network: Network | None,
    calibrate: bool,
) -> tuple[System, bool]:
    """Return the system with its network and calibration, and False if calibration failed."""
    context = trainer.context
    usable_recordings = [
        recording for recording in recordings if recording.id not in trainer.failures
    ]
    training = Training(
        recordings=len(usable_recordings),
        speakers=len(set(map(get_speaker_name, usable_recordings)) - {None}),
        speech_seconds=round(trainer.speech_seconds, 2),
        augmented=bool(context.augmenter),
        seed=context.seed,
    )
    held_out = None
    if calibrate or network:
        held_out = select_held_out_set(usable_recordings, context.seed)
    if network:
        fusion = _fuse_network(trainer, fusion, network, usable_recordings, held_out)
    calibration = None
    try:
        if calibrate and held_out:
            calibration = _calibrate_on_held_out(trainer, fusion, held_out)
    except SpeakerIdError as error:
        warn(f"calibration failed, so the trained model gives scores but no decisions: {error}")
        return System(fusion, None, training), False
    return System(fusion, calibration, training), True


def _fuse_network(
    trainer: FusionTrainer,
    fusion: Fusion,
    network: Network,
    recordings: list[Recording],
    held_out: HeldOutSet | None,
) -> Fusion:
    """Add a network. If it needs a cohort, build one from the speakers that are not held out."""
    fusion = add_network(fusion, network)
    if not needs_cohort(fusion):
        return fusion
    recordings_by_speaker = defaultdict(list)
    for recording in recordings:
        name = get_speaker_name(recording)
        if not held_out or name not in held_out.speakers:
            recordings_by_speaker[name or (recording.id,)].append(recording)
    speakers, sounds = list(recordings_by_speaker.values()), _get_sounds(trainer.context)
    return fit_network_backend(fusion, speakers, sounds, trainer.context.seed, trainer.workers)


def _get_sounds(context: TrainingContext) -> tuple[Sounds, Sounds]:
    """Return the augmenter's noises and impulse responses, which are empty without one."""
    augmenter = context.augmenter
    return (augmenter.noises, augmenter.impulse_responses) if augmenter else ((), ())


def _calibrate_on_held_out(
    trainer: FusionTrainer, fusion: Fusion, held_out: HeldOutSet
) -> Calibration:
    """Retrain `fusion` without the held-out speakers, and fit a calibration to their trials."""
    log.info("Calibrating on %d held-out speakers.", len(held_out.speakers))
    # Training has already issued the warnings about these recordings.
    with warnings.catch_warnings(action="ignore", category=SpeakerIdWarning):
        reduced_fusion = trainer.train(trainer.corpus.find_speaker_indices(held_out.speakers))
        if network_stream := get_network_stream(fusion):
            reduced_fusion = replace_network_stream(reduced_fusion, network_stream)
        require(
            reduced_fusion.is_normalized == fusion.is_normalized,
            f"too few speakers remain for a cohort after holding out {len(held_out.speakers)} "
            "speakers for calibration; score normalization requires a larger corpus",
        )
        simulation = SimulationSettings(
            *_get_sounds(trainer.context), MAX_CALIBRATION_RECORDINGS, seed=trainer.context.seed
        )
        enroll, test = Catalog(held_out.enroll), Catalog(held_out.test)
        return train_calibration(
            reduced_fusion, held_out.trials, enroll, test, simulation, trainer.workers
        )
