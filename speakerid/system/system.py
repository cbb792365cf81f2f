"""`System`: the public interface to a trained fusion and its calibration."""

import hashlib
import io
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import IO, Any, Literal, Self

import numpy as np

from speakerid.calibration import CALIBRATIONS
from speakerid.calibration.model import MlpCalibration
from speakerid.calibration.network import NetworkCalibration
from speakerid.data.audio import Audio
from speakerid.data.recordings import Catalog, Data, Recording, read_recordings
from speakerid.diarization.identification import build_timeline
from speakerid.diarization.pipeline import Diarizer
from speakerid.diarization.settings import CountRange, DiarizationSettings
from speakerid.errors import SpeakerIdError, require, warn
from speakerid.features.frontend import Frontend, create_preprocessor_for_frontends
from speakerid.features.precomputed import PrecomputedFeatures
from speakerid.features.vad import LearnedVad
from speakerid.files import PathLike, atomic_write
from speakerid.formats import archive, model_v2
from speakerid.formats.campplus_v2 import read_campplus_calibration
from speakerid.formats.model import ModelRecord
from speakerid.formats.records import restore_part, to_record
from speakerid.gmm import Mixture
from speakerid.parallel import Workers
from speakerid.parallel.dask import open_workers
from speakerid.scoring.answers import Decision, Identification
from speakerid.scoring.auxiliary import AuxiliaryFeatures
from speakerid.scoring.calibration import Calibration
from speakerid.scoring.decisions import DEFAULT_FAR, Criterion, Gallery
from speakerid.scoring.description import describe_fusion, get_method, list_settings
from speakerid.scoring.fusion import FusedStream, Fusion, Role
from speakerid.scoring.networks import add_network, needs_cohort
from speakerid.scoring.stats import RecordingStats
from speakerid.streams import EmbeddingStream, GmmStream, GmmUbm, OnnxStream
from speakerid.streams.network import Network
from speakerid.system.description import Training, format_score_label, format_summary
from speakerid.system.recognition import (
    AudioOrVoiceprint,
    Channel,
    compare_speakers,
    compute_embedding,
    create_voiceprint,
    identify_speaker,
)
from speakerid.system.serialization import read_model_contents
from speakerid.timelines.timeline import Timeline
lazy from speakerid.augmentation.channels import read_sounds
lazy from speakerid.calibration.network_cohort import fit_cohort_on_trials
lazy from speakerid.calibration.simulation import SimulationSettings
lazy from speakerid.calibration.training import train_calibration
lazy from speakerid.data.kaldi import write_diag_gmm
lazy from speakerid.data.scores import Scores
lazy from speakerid.data.trials import Trials, read_trials
lazy from speakerid.diarization.grouping import Grouper
lazy from speakerid.scoring.batch import score_trials
lazy from speakerid.scoring.frame_scores import FrameScores, compute_frame_scores
lazy from speakerid.scoring.map_settings import replace_map_settings

FINGERPRINT_FORMAT_VERSION = 2  # Voiceprints hold the fingerprint, so it must never change.


@dataclass(frozen=True, eq=False, repr=False)
class System:
    """An immutable speaker recognition system. `speakerid.train` and `speakerid.load` return one.

    Attributes
    ----------
    calibration
        Maps scores to LLRs and thresholds. Without one, a decision needs an explicit threshold.
    credit
        The attribution for the training data.
    """

    fusion: Fusion
    calibration: Calibration | None = None
    training: Training | None = None
    credit: str = ""
    diarization: DiarizationSettings = field(default_factory=DiarizationSettings)

    def __post_init__(self) -> None:
        auxiliary_type = self.calibration.auxiliary_type if self.calibration else AuxiliaryFeatures
        if self.fusion.auxiliary_type is not auxiliary_type:
            object.__setattr__(self, "fusion", replace(self.fusion, auxiliary_type=auxiliary_type))

    @classmethod
    def from_ubm(cls, ubm: Mixture, frontend: Frontend | None = None, **settings: Any) -> Self:
        """Create a GMM-UBM system from a diagonal UBM.

        Parameters
        ----------
        frontend
            If None, the system takes precomputed features instead of audio.
        **settings
            `relevance`, `adapt` and `top`, as in `train`.
        """
        if frontend is None:
            features = PrecomputedFeatures(ubm.n_features)
            return cls(Fusion(features, (FusedStream(GmmUbm(features, ubm, **settings)),)))
        preprocessor = create_preprocessor_for_frontends([frontend], LearnedVad())
        return cls(Fusion(preprocessor, (FusedStream(GmmUbm(frontend, ubm, **settings)),)))

    @property
    def method(self) -> str:
        """The stream types of the system, such as ``gmm-ubm`` or ``isv + onnx``."""
        return get_method(self.fusion)

    @property
    def first_gmm(self) -> GmmStream:
        """The first stream that has a UBM."""
        if stream := self.fusion.find_stream(GmmStream):  # type: ignore[type-abstract]
            return stream
        raise SpeakerIdError(f"the model has no UBM, because its method is {self.method}")

    @property
    def ubm(self) -> Mixture:
        """The UBM of `first_gmm`."""
        return self.first_gmm.ubm

    @property
    def frontend(self) -> Any:
        """The frontend of `first_gmm`."""
        return self.first_gmm.frontend

    @property
    def network(self) -> Network | None:
        """The external ONNX network, if there is one."""
        stream = self.fusion.find_stream(OnnxStream)
        return stream.network if stream else None

    @property
    def score_kind(self) -> Literal["raw", "normalized", "llr"]:
        """The kind of scores that `score` returns."""
        if self.calibration and self.calibration.has_llrs:
            return "llr"
        return "normalized" if self.fusion.is_normalized else "raw"

    @property
    def diarizer(self) -> Diarizer:
        """The diarization pipeline of this system."""
        return Diarizer(self.fusion, self.calibration, self.diarization)

    @cached_property
    def fingerprint(self) -> bytes:
        """A SHA-256 hash of the fusion. It does not depend on the calibration."""
        data = archive.dumps(self.fusion.store(), FINGERPRINT_FORMAT_VERSION)
        return hashlib.sha256(data).digest()

    def with_network(self, source: PathLike) -> Self:
        """Return this system fused with a network: an ONNX file, or ``hf://OWNER/REPO/FILE``.

        CAM++ extends the calibration of the pretrained model, or of one with an embedding stream.
        Any other pair needs `calibrate`.
        """
        network = Network.open(source)
        if self.network and network.has_signature(self.network.signature):
            return self
        fusion = add_network(self.fusion, network)
        calibration: Calibration | None = None
        if self.network or needs_cohort(fusion):
            return replace(self, fusion=fusion, calibration=None)
        has_embedding = fusion.find_stream(EmbeddingStream) is not None
        if self.fingerprint.startswith(model_v2.PRETRAINED_FINGERPRINT):
            calibration = restore_part(read_campplus_calibration(), CALIBRATIONS)
        elif isinstance(self.calibration, MlpCalibration) and has_embedding:
            # The rule's false-accept rate is measured only for such systems.
            calibration = NetworkCalibration.from_cohort(self.calibration, fusion)
        return replace(self, fusion=fusion, calibration=calibration)

    def with_map_settings(self, **settings: Any) -> Self:
        """Return this GMM-UBM system with other MAP settings and the same UBM.

        A calibration is valid only for its original settings, so a change removes it.

        Parameters
        ----------
        **settings
            Any of `relevance`, `adapt` and `top`, as in `train`.

        Raises
        ------
        SpeakerIdError
            If the method is not ``gmm-ubm``, or a T- or S-norm cohort needs readaptation.
        """
        fusion = replace_map_settings(self.fusion, settings)
        if fusion is self.fusion:
            return self
        if self.score_kind == "llr":
            changes = ", ".join(f"{name}={value!r}" for name, value in settings.items())
            warn(
                f"the MAP settings {changes} differ from those used in calibration; "
                "the calibration is removed, so the scores are not LLRs"
            )
        return replace(self, fusion=fusion, calibration=None)

    def accumulate(
        self, audio: Audio, *, channel: Channel = None, role: Role = Role.ANY
    ) -> RecordingStats:
        """Accumulate the statistics of a recording, and check it for multiple speakers."""
        return self.fusion.accumulate(
            audio, channel=channel, role=role, speaker_check=self.diarizer.check_speakers
        )

    def compare(
        self,
        first: AudioOrVoiceprint,
        second: AudioOrVoiceprint,
        *,
        far: float = DEFAULT_FAR,
        threshold: float | None = None,
        channel: Channel = None,
    ) -> Decision:
        """Decide whether two recordings or voiceprints are of the same speaker.

        Parameters
        ----------
        far
            The false-accept rate: the fraction of impostors that may be accepted.
        threshold
            The minimum accepted score. It overrides `far` and needs no calibration.
        """
        return compare_speakers(self, first, second, Criterion(far, threshold), channel)

    def identify(
        self,
        gallery: Gallery,
        voice: AudioOrVoiceprint,
        criterion: Criterion,
        channel: Channel = None,
    ) -> Identification:
        """Identify the speaker of a recording or a voiceprint among a gallery's speakers."""
        return identify_speaker(self, gallery, voice, criterion, channel)

    def diarize(
        self,
        audio: Audio,
        *,
        speakers: int | None = None,
        min_speakers: int | None = None,
        max_speakers: int | None = None,
        channel: Channel = None,
    ) -> Timeline:
        """Return the speaker segments, labelled ``unknown-1``, ``unknown-2`` and so on.

        Audio without speech gives an empty timeline.

        Parameters
        ----------
        speakers
            The number of speakers, if it is known.
        min_speakers, max_speakers
            Inclusive bounds on the speaker count, instead of `speakers`.
        """
        counts = CountRange.from_options(speakers, min_speakers, max_speakers)
        return build_timeline(self.diarizer.diarize(audio, counts, channel))

    def group(
        self, data: Data, *, speakers: int | None = None, jobs: int | None = None
    ) -> list[Recording]:
        """Cluster recordings by speaker, and return them with a `speaker` such as ``voice-1``.

        A `SpeakerIdWarning` reports each unusable recording, which is skipped, and each recording
        with several speakers, which is grouped by its dominant speaker.
        """
        grouper = Grouper(self.diarizer, Workers(jobs))
        return grouper.label(read_recordings(data), speakers)

    def embed(self, audio: Audio, *, channel: Channel = None) -> np.ndarray:
        """Return a float32 speaker embedding of unit length, for cosine scoring.

        For telephone-band audio, the dimensions of the wideband streams are zero.
        """
        return compute_embedding(self.fusion, audio, channel)

    def voiceprint(self, audio: Audio, *, channel: Channel = None) -> np.ndarray:
        """Return a speaker model as a uint8 vector of fixed length, to store instead of audio.

        `compare`, `verify` and `identify` accept it, and give the same result as for the audio.
        Raises `AudioError` if the recording has multiple speakers.
        """
        return create_voiceprint(self, audio, channel)

    def score(
        self,
        trials: Trials | PathLike,
        *,
        enroll: Data,
        test: Data,
        jobs: int | None = None,
        scheduler: Any = None,
    ) -> Scores:
        """Score a trial list. Unusable recordings are listed in the result's `failed`."""
        trials, enroll_catalog, test_catalog = _read_protocol(trials, enroll, test)
        with open_workers(jobs, scheduler) as workers:
            scores, failures = score_trials(
                self.fusion, self.calibration, trials, enroll_catalog, test_catalog, workers
            )
        for message in failures.values():
            warn(f"skipped {message}")
        return Scores(
            trials,
            scores,
            self.score_kind,
            failures,
            model=format_score_label(self.fusion, self.training, self.fingerprint),
            settings=self.list_settings(),
        )

    def score_frames(
        self, enroll: Audio | list[Audio], test: Audio, *, channel: Channel = None
    ) -> FrameScores:
        """Return the log-likelihood ratio and the time of each speech frame of `test`.

        Only for ``gmm-ubm``. The mean of the ratios is the trial's raw score.

        Parameters
        ----------
        enroll
            The speaker's audio, a directory or manifest of it, or a list of recordings.
        """
        enrollment: Sequence[Any]
        if isinstance(enroll, str | os.PathLike):
            enrollment = read_recordings(enroll)
        else:
            enrollment = enroll if isinstance(enroll, list) else [enroll]
        require(enrollment, "enroll is empty; expected at least one recording")
        return compute_frame_scores(self.fusion, enrollment, test, channel)

    def calibrate(
        self,
        trials: Trials | PathLike,
        *,
        enroll: Data,
        test: Data,
        network: PathLike | None = None,
        noise: Data | None = None,
        impulse_responses: Data | None = None,
        max_recordings: int = 5000,
        seed: int = 0,
        jobs: int | None = None,
        scheduler: Any = None,
    ) -> Self:
        """Return a copy calibrated on a trial list. LLRs require target trials.

        Parameters
        ----------
        network
            A network to fuse first. If it needs a cohort, a third of the speakers form it.
        noise, impulse_responses
            Recordings for the channel simulation that augments the trials.
        max_recordings
            A trial list with more recordings is subsampled.
        """
        trials, enroll_catalog, test_catalog = _read_protocol(trials, enroll, test)
        catalogs = enroll_catalog, test_catalog
        system = self if network is None else self.with_network(network)
        fusion = replace(system.fusion, auxiliary_type=AuxiliaryFeatures)
        with open_workers(jobs, scheduler) as workers:
            sounds = read_sounds(noise), read_sounds(impulse_responses)
            if network is not None and needs_cohort(fusion):
                fusion, trials = fit_cohort_on_trials(
                    fusion, trials, catalogs, sounds, seed, workers
                )
            settings = SimulationSettings(*sounds, max_recordings=max_recordings, seed=seed)
            calibration = train_calibration(fusion, trials, *catalogs, settings, workers)
        return replace(self, fusion=fusion, calibration=calibration)

    def save(self, path: PathLike) -> None:
        """Write the model file, with owner-only permissions if it has a cohort."""
        has_cohort = any(fused.cohort for fused in self.fusion.streams)
        with atomic_write(path, private=has_cohort) as temporary_path:
            temporary_path.write_bytes(self.to_bytes())

    def to_bytes(self) -> bytes:
        """Return the contents of the model file."""
        calibration = self.calibration and self.calibration.store()
        record = to_record(self, ModelRecord, fusion=self.fusion.store(), calibration=calibration)
        return archive.dumps(record)

    @classmethod
    def read(cls, file: IO[bytes] | bytes, name: PathLike = "the data") -> Self:
        """Read a model file of any released format. Error messages start with `name`."""
        contents = read_model_contents(io.BytesIO(file) if isinstance(file, bytes) else file, name)
        return cls(*contents)

    def export_kaldi(self, path: PathLike, *, binary: bool = True) -> None:
        """Write `ubm` as a Kaldi DiagGmm."""
        write_diag_gmm(path, self.ubm.weights, self.ubm.means, self.ubm.variances, binary=binary)

    def describe(self) -> dict[str, Any]:
        """Return the settings, the training data and the calibration as JSON data."""
        return describe_fusion(self.fusion) | {
            "scores": self.score_kind,
            "training": self.training and asdict(self.training),
            "calibration": self.calibration and self.calibration.describe(),
            "credit": self.credit or None,
        }

    def list_settings(self) -> dict[str, str]:
        """Return a mapping from setting names to formatted values, for report labels."""
        seed = {"seed": str(self.training.seed)} if self.training else {}
        return list_settings(self.fusion) | seed

    def summary(self) -> str:
        """Return the content of `describe` as a few lines of text."""
        return format_summary(self.fusion, self.calibration, self.training, self.credit)

    def __repr__(self) -> str:
        return f"<speakerid.System: {self.method}, {self.score_kind} scores>"


def _read_protocol(
    trials: Trials | PathLike, enroll: Data, test: Data
) -> tuple[Trials, Catalog, Catalog]:
    """Return the trial list and the catalogs of the enrollment and test recordings."""
    if isinstance(trials, str | os.PathLike):
        trials = read_trials(trials)
    return trials, Catalog(read_recordings(enroll)), Catalog(read_recordings(test))
