"""The recipes of the pretrained model, on small substitutes for the public corpora."""

import importlib
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from conftest import create_calibration_set

import speakerid as sid
from speakerid.data.recordings import Catalog
from speakerid.scoring.quality import build_quality_dtype
from speakerid.scoring.stats import ScoredTrials


@pytest.fixture
def import_recipe(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "recipes")
    return importlib.import_module


def write_clips(paths, speech):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, speech[:4000], 16_000, format="WAV")


def test_downloads_become_calibration_corpora(import_recipe, speech, split, tmp_path):
    select, rng, out = import_recipe("select_speech"), random.Random(0), tmp_path / "speech"
    for language in "br", "sv-SE":
        rows = [(f"client{i}", f"{i}-{j}.mp3", '"Hej') for i in range(3) for j in range(5)]
        write_clips((tmp_path / "cv" / language / "clips" / row[1] for row in rows), speech)
        lines = map("\t".join, [("client_id", "path", "sentence"), *rows])
        (tmp_path / "cv" / language / "validated.tsv").write_text("\n".join(lines))
    names = [f"{word}/{i}_nohash_{j}.wav" for word in select.WORDS for i in "ab" for j in "01"]
    write_clips((tmp_path / "commands" / name for name in names), speech)
    names = [f"WAVE/SPEAKER{i}/{i}{j}.WAV" for i in range(2) for j in range(8)]
    write_clips((tmp_path / "ocean" / name for name in names), speech)

    select.write_common_voice(tmp_path / "cv", out / "voices", rng)
    select.write_speech_commands(tmp_path / "commands", out / "words", rng)
    select.write_speechocean(tmp_path / "ocean", out / "foreign", rng)
    clip = replace(split.test[0], id=split.test[0].id.replace("/", "-"))
    model = replace(split.enroll[0], id="enrollment", model="first")
    trials = sid.Trials.from_rows([("first", clip.id, clip.speaker == model.speaker)])
    select.write_dev(select.Split([model], [clip], trials, cross_session=True), out)

    for name, expected_count in {"dev": 1, "voices": 18, "foreign": 12, "words": 16}.items():
        rows, enroll, test = import_recipe("pretrained_corpora").read_corpus(out, name)
        assert len(rows) == expected_count
        for model_name, test_name, is_target in rows:
            model, clip = Catalog(enroll).find(model_name)[0], Catalog(test).find(test_name)[0]
            assert is_target == (model.speaker == clip.speaker)
    speakers = {recording.speaker for recording in sid.read_recordings(out / "voices" / "train")}
    assert speakers == {"sv-SE-0000", "sv-SE-0001", "sv-SE-0002"}


def test_cached_trials_are_fused_with_the_weights_of_their_band(import_recipe, system):
    first, second = system.fusion.streams[:2]
    streams = (
        replace(first, wideband_weight=3, narrowband_weight=1),
        replace(second, narrowband_weight=1),
    )
    quality = np.zeros(2, build_quality_dtype([]))
    quality["narrowband"], scores = [0, 1], np.array([[4.0, 8], [4, 8]])
    trials = ScoredTrials(np.zeros(2), scores, scores * 0, quality, quality, quality)
    calibration_set = import_recipe("build_pretrained").apply_fusion_weights(
        replace(system.fusion, streams=streams), create_calibration_set(trials, np.zeros(2, bool))
    )
    assert calibration_set.trials.scores.tolist() == [5, 6]


def test_distortion_detector_gives_the_log_odds_of_two_gaussians(import_recipe):
    rng = np.random.default_rng(0)
    is_distorted = rng.random(10_000) < 0.5
    pooled = 5 + 3 * rng.normal(size=(10_000, 2)) + np.outer(is_distorted, [3, 0])
    hidden, output = import_recipe("pretrained_cohort").fit_distortion_detector(
        pooled, is_distorted
    )
    points = np.array([[3.5, 5], [6.5, 2], [6.5, 8], [9.5, 5]])
    log_odds = np.maximum(points @ hidden[:-1] + hidden[-1], 0) @ output[:-1] + output[-1]
    # Means of 5 and 8 with a variance of 9 give the log odds (x - 6.5) / 3.
    np.testing.assert_allclose(log_odds, [-1, 0, 0, 1], atol=0.15)
