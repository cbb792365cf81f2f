import pickle
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import kaldiio
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp
from scipy.stats import norm

from speakerid.data.audio import read_pieces
from speakerid.data.kaldi import read_diag_gmm, read_features, write_diag_gmm, write_features
from speakerid.data.recordings import read_recordings
from speakerid.errors import AudioError, SpeakerIdError, SpeakerIdWarning

rng = np.random.default_rng(0)
GMM = rng.dirichlet(np.ones(4)), rng.normal(0, 2, (4, 5)), rng.uniform(0.5, 2, (4, 5))
FEATURES = {name: np.float32(rng.normal(0, 2, (n, 5))) for name, n in [("a", 300), ("é", 1)]}
needs_kaldi = pytest.mark.skipif(not shutil.which("gmm-global-copy"), reason="Kaldi is not on PATH")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_kaldi(command):
    subprocess.run(command.split(), check=True, capture_output=True)


def read_all_features(data):
    return {recording.id: read_features(recording) for recording in read_recordings(data)}


def assert_features_equal(features, expected, tolerance=0.0):
    assert list(features) == list(expected)
    for name, frames in features.items():
        np.testing.assert_allclose(frames, expected[name], atol=tolerance, strict=True)


def assert_kaldi_agrees(model, weights, means, variances):
    run_kaldi(f"gmm-global-get-frame-likes {model} scp:feats.scp ark:log_likelihoods.ark")
    log_likelihoods = dict(kaldiio.load_ark("log_likelihoods.ark"))
    for name, frames in FEATURES.items():
        densities = norm.logpdf(frames[:, None], means, np.sqrt(variances)).sum(axis=2)
        np.testing.assert_allclose(
            log_likelihoods[name], logsumexp(densities, 1, weights), atol=0.001
        )


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("gmm", [GMM, (np.ones(1), np.zeros((1, 1)), np.ones((1, 1)))])
def test_diag_gmm_round_trips(gmm, binary):
    write_diag_gmm("ubm", *gmm, binary=binary)
    for actual, expected in zip(read_diag_gmm("ubm"), gmm, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


@needs_kaldi
@pytest.mark.parametrize("binary", [True, False])
def test_kaldi_reads_exported_gmm_and_features(binary):
    write_diag_gmm("ubm", *GMM, binary=binary)
    write_features("feats.ark", FEATURES.items())
    assert_kaldi_agrees("ubm", *GMM)


@needs_kaldi
@pytest.mark.parametrize("binary", ["true", "false"])
def test_kaldi_trained_gmm_is_read(binary):
    write_features("feats.ark", FEATURES.items())
    run_kaldi(
        f"gmm-global-init-from-feats --binary={binary} --num-gauss=3 --num-iters=4 ark:feats.ark m"
    )
    assert_kaldi_agrees("m", *read_diag_gmm("m"))


@needs_kaldi
@pytest.mark.parametrize(
    "options_and_specifier",
    ["ark,t,scp", *(f"--compress --compression-method={m} ark,scp" for m in "135")],
)
def test_kaldi_written_features_are_read(options_and_specifier):
    write_features("ours.ark", FEATURES.items())
    *options, specifier = options_and_specifier.split()
    run_kaldi(f"copy-feats {' '.join(options)} ark:ours.ark {specifier}:feats.ark,feats.scp")
    run_kaldi("copy-feats scp:feats.scp ark:plain.ark")
    for data in ("feats.scp", "feats.ark"):
        assert_features_equal(read_all_features(data), dict(kaldiio.load_ark("plain.ark")), 1e-4)
        assert_features_equal(read_all_features(data), FEATURES, 0.1)


def test_feature_lists_support_speakers_and_ranges():
    write_features("data/feats.scp", iter(FEATURES.items()))
    Path("data/utt2spk").write_text("a ann\né bob\n", encoding="utf-8")
    for data in ("data", "data/feats.scp", "data/feats.ark"):
        assert_features_equal(read_all_features(data), FEATURES)
        assert [recording.speaker for recording in read_recordings(data)] == ["ann", "bob"]
    Path("part.scp").write_text("a data/feats.ark:2[10:19,1:2]\n")
    assert_features_equal(read_all_features("part.scp"), {"a": FEATURES["a"][10:20, 1:3]})


@pytest.mark.parametrize("text", [False, True])
def test_vad_scp_selects_speech_frames(text):
    frames = FEATURES["a"][:4]
    decisions = {"good": [0, 1, 1, 0], "silent": [0, 0, 0, 0], "stale": [1, 1]}
    write_features("feats.ark", [(name, frames) for name in [*decisions, "unlisted"]])
    vectors = {name: np.float32(values) for name, values in decisions.items()}
    kaldiio.save_ark("vad.ark", vectors, scp="vad.scp", text=text)
    with pytest.warns(SpeakerIdWarning, match="vad.scp: skipped.*unlisted"):
        good, silent, stale = read_recordings(".")
    np.testing.assert_array_equal(read_features(good), frames[1:3])
    with pytest.raises(AudioError, match="none of its frames") as raised:
        read_features(silent)
    assert raised.value.code == "no-speech"
    with pytest.raises(AudioError, match=r"has 4 frames, but vad\.scp marks 2"):
        read_features(stale)


@needs_kaldi
def test_vad_selection_matches_kaldi():
    write_features("feats.ark", [("a", FEATURES["a"])])
    run_kaldi("compute-vad --vad-energy-threshold=0 scp:feats.scp ark,scp:vad.ark,vad.scp")
    run_kaldi("select-voiced-frames scp:feats.scp scp:vad.scp ark:voiced.ark")
    voiced = dict(kaldiio.load_ark("voiced.ark"))
    assert 0 < len(voiced["a"]) < 300
    assert_features_equal(read_all_features("."), voiced)


@pytest.mark.parametrize("list_name", ["wav.scp", "wav.1.scp"])
def test_wav_archive_is_decoded(list_name):
    clips = {name: np.int16(rng.normal(0, 999, n)) for name, n in [("a", 800), ("b", 1200)]}
    kaldiio.save_ark(
        "audio.ark", {name: (8000, clip) for name, clip in clips.items()}, scp=list_name
    )
    decoded = {
        recording.id: np.concatenate([*read_pieces(recording, 8000)])
        for recording in read_recordings(list_name)
    }
    assert_features_equal(decoded, {name: np.float32(clip / 32768) for name, clip in clips.items()})


def test_export_writes_utt2spk_and_spk2utt(cli, speech):
    for name in "ann/2", "ann/1", "Bo b/3":
        Path("people", name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(f"people/{name}.wav", speech, 16000)
    assert cli("features", "people", "--out", "data/feats.scp", "--jobs", 1).status == 0
    assert Path("data/utt2spk").read_text() == "1 ann\n2 ann\n3 Bo_b\n"
    assert Path("data/spk2utt").read_text() == "Bo_b 3\nann 1 2\n"


def test_spaces_in_ids_are_kept_in_npz_and_replaced_in_ark():
    features = {"ann/my clip.wav": FEATURES["a"]}
    write_features("f.npz", features.items())
    assert_features_equal(dict(np.load("f.npz")), features)
    write_features("f.ark", features.items())
    assert list(read_all_features("f.scp")) == ["ann/my_clip.wav"]


def test_failed_export_preserves_existing_files():
    write_features("f.ark", FEATURES.items())
    with pytest.raises(SpeakerIdError, match="a_b"):
        write_features("f.ark", [("a b", FEATURES["a"]), ("a_b", FEATURES["a"])])
    assert_features_equal(read_all_features("f.scp"), FEATURES)
    assert sorted(path.name for path in Path().iterdir()) == ["f.ark", "f.scp"]


def test_archive_written_to_stream_gets_no_scp():
    with Path("all.ark").open("ab") as file:
        for entry in FEATURES.items():
            write_features(f"/dev/fd/{file.fileno()}", [entry])
    assert_features_equal(read_all_features("all.ark"), FEATURES)
    assert [path.name for path in Path().iterdir()] == ["all.ark"]


def test_feature_lists_never_run_commands_or_unpickle():
    class FileCreator:
        def __reduce__(self):
            return Path("ran").touch, ()

    Path("feats.scp").write_text("a touch ran |\n")
    Path("p.ark").write_bytes(b"a PKL" + pickle.dumps(FileCreator()))
    Path("p.scp").write_text("a p.ark:2\n")
    for data in ("feats.scp", "p.ark", "p.scp"):
        with pytest.raises(SpeakerIdError):
            read_features(read_recordings(data, allow_commands=True)[0])
    assert not Path("ran").exists()


@pytest.mark.parametrize("frames", [np.full((3, 2), np.nan), np.zeros((0, 0))])
def test_empty_or_nan_features_raise_audio_error(frames):
    write_features("f.ark", [("a", frames)])
    [recording] = read_recordings("f.ark")
    with pytest.raises(AudioError, match=r"^a \(in .*f\.ark\): has"):
        read_features(recording)


@settings(max_examples=100)
@given(
    st.booleans(),
    st.integers(0, 40) | st.integers(0, 400),
    st.binary(max_size=4),
    st.integers(0, 4),
)
def test_corrupt_files_give_finite_values_or_speakerid_error(
    tmp_path_factory, binary, index, inserted, removed
):
    model, archive = (
        tmp_path_factory.getbasetemp() / name for name in ("corrupt.mdl", "corrupt.ark")
    )
    write_diag_gmm(model, *GMM, binary=binary)
    kaldiio.save_ark(
        str(archive),
        {"a": FEATURES["a"][:9]},
        text=not binary,
        compression_method=2 if binary else None,
    )
    for path in (model, archive):
        data = path.read_bytes()
        path.write_bytes(data[:index] + inserted + data[index + removed :])
    with suppress(SpeakerIdError):
        assert all(np.isfinite(part).all() for part in read_diag_gmm(model))
    with suppress(SpeakerIdError):
        assert all(np.isfinite(frames).all() for frames in read_all_features(archive).values())
