"""The calibration corpora and the recorded sounds of the pretrained model.

docs/pretrained.md describes the directories. The speakers of each corpus are split into two halves,
so that the benchmarks can measure a calibration on speakers that it has not seen.
"""

import csv
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import speakerid as sid
from speakerid.data.recordings import Catalog

SOUNDS_MANIFEST = Path(__file__).resolve().parents[1] / "data_manifests" / "sounds.csv"
HALVES = 0, 1


class Corpus(NamedTuple):
    """Trials as ``(model, test, is_target)``, and the recordings that they name."""

    rows: list[tuple[str, str, bool]]
    enroll: list[sid.Recording]
    test: list[sid.Recording]


def get_speaker(name: str) -> str:
    """Return the speaker of a model or a clip, in any of the corpora."""
    return re.match(r"\D*\d+", name)[0]


def get_half(name: str) -> int:
    """Return the half to which the speaker of a model or a clip belongs."""
    return zlib.crc32(get_speaker(name).encode()) % 2


def read_corpus(speech: Path, name: str) -> Corpus:
    """Read a corpus with its trial list or, if it has none, with every clip against every model."""
    manifests = speech / f"{name}-enroll.csv", speech / f"{name}-test.csv"
    directories = speech / name / "enroll", speech / name / "test"
    enroll, test = map(sid.read_recordings, manifests if manifests[0].exists() else directories)
    if (trials_path := speech / f"{name}-trials.txt").exists():
        trials = sid.read_trials(trials_path)
        rows = [(*trials.names(index), bool(label)) for index, label in enumerate(trials.labels)]
    else:
        models = Catalog(enroll).models()
        rows = [(model, clip.id, model == clip.speaker) for model in models for clip in test]
    return Corpus(rows, enroll, test)


def read_calibration_corpus(speech: Path, half: int) -> Corpus:
    """Concatenate one half of each calibration corpus."""
    names = ["dev", "voices", "foreign", "words"]
    if (speech / "telephone").exists():  # select_speech.py does not write it.
        names.append("telephone")
    corpora = [read_corpus(speech, name) for name in names]
    rows = [row for corpus in corpora for row in corpus.rows]
    names_in_half = {name for row in rows for name in row[:2]}
    names_in_half = {name for name in names_in_half if get_half(name) == half}
    return Corpus(
        [row for row in rows if names_in_half.issuperset(row[:2])],
        [recording for corpus in corpora for recording in corpus.enroll],
        [recording for corpus in corpora for recording in corpus.test],
    )


def list_sounds(sounds: Path, use: str = "train") -> tuple[list[Path], list[Path]]:
    """Return the noises and the impulse responses that the manifest marks with `use`."""
    noises, impulse_responses = [], []
    for row in csv.DictReader(SOUNDS_MANIFEST.read_text().splitlines()):
        if row["use"] == use:
            path = sounds / row["path"]
            paths = impulse_responses if row["path"].startswith("rooms/") else noises
            paths += sorted(path.iterdir()) if path.is_dir() else [path]
    return noises, impulse_responses
