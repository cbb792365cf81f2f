"""A third-party stream and VAD, written to the documented protocols."""

from dataclasses import dataclass

import numpy as np
import pytest

import speakerid as sid
from speakerid.features.utterance import Preprocessor
from speakerid.features.vad import VADS
from speakerid.formats.records import Part, Storable
from speakerid.scoring.fusion import FusedStream, Fusion
from speakerid.streams import STREAMS
from speakerid.streams.base import l2_normalize

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")


class LevelVadRecord(Part, tag="loud"):
    range_db: float


@dataclass(frozen=True)
class LevelVad(Storable):
    range_db: float
    record = LevelVadRecord

    def __call__(self, utterance):
        return (utterance.loudness > utterance.loudness.max() - self.range_db).astype(np.float32)


class SpectrumRecord(Part, tag="spectrum"):
    centre: np.ndarray


@dataclass(frozen=True)
class MeanSpectrum(Storable):
    """The long-term spectrum of the lowest bins, minus a mean spectrum."""

    centre: np.ndarray
    record = SpectrumRecord
    is_symmetric = True

    @property
    def empty(self):
        return np.zeros_like(self.centre)

    def accumulate(self, utterance, *, probe_only=False):
        power = utterance.compute_power(utterance.framing)[: len(self.centre), utterance.is_speech]
        return power.sum(axis=1, dtype=float)

    def model(self, stats):
        shape = np.log(stats + 1e-9) - self.centre
        return l2_normalize(shape - shape.mean())

    probe = embed = model

    def score(self, models, model_indices, probe):
        return models[model_indices] @ probe

    def quality(self, stats):
        return {"tilt": float(np.log((stats[-1] + 1e-9) / (stats[9] + 1e-9)))}

    def signatures(self, stats):
        return {}

    def pack(self, stats):
        return {"sums": stats}

    def unpack(self, arrays):
        return arrays["sums"]


@pytest.mark.usefixtures("one_simulated_channel")
def test_extensions_are_scored_calibrated_saved_and_enrolled(
    split, speaker_corpus, tmp_path, monkeypatch
):
    fusion = Fusion(Preprocessor(16_000, LevelVad(25)), (FusedStream(MeanSpectrum(np.zeros(100))),))
    lists = {"enroll": split.enroll, "test": split.test}
    system = sid.System(fusion).calibrate(split.trials, **lists)
    assert sid.evaluate(system.score(split.trials, **lists), intervals=False).eer < 0.3
    system.save(tmp_path / "model.sid")
    with pytest.raises(sid.SpeakerIdError, match="unknown kind"):
        sid.load(tmp_path / "model.sid")

    monkeypatch.setitem(VADS, "loud", LevelVad)
    monkeypatch.setitem(STREAMS, "spectrum", MeanSpectrum)
    first, second = sorted((speaker_corpus / "voice2-01").rglob("*.wav"))[:2]
    sid.SpeakerDatabase(tmp_path / "home.db", tmp_path / "model.sid").enroll("ann", first)
    database = sid.SpeakerDatabase(tmp_path / "home.db")
    assert database.verify("ann", second).llr == pytest.approx(system.compare(first, second).llr)
    assert "spectrum" in database.system.summary() and "loud" in database.system.summary()
