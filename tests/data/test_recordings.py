import os
import pickle
import shutil
import unicodedata
import warnings
from contextlib import suppress
from pathlib import Path

import audio_kinds
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speakerid.data.audio import describe, read_pieces
from speakerid.data.manifests import write_manifest
from speakerid.data.recordings import Catalog, Recording, read_recordings
from speakerid.errors import AudioError, SpeakerIdError, SpeakerIdWarning

pytestmark = pytest.mark.filterwarnings("error::speakerid.errors.SpeakerIdWarning")
WAV = audio_kinds.encode_with_soundfile(np.zeros(1600))
DECOMPOSED = unicodedata.normalize("NFD", "Zoë")


def write_files(directory, *clips, **texts):
    for name, data in [*((clip, WAV) for clip in clips), *texts.items()]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return directory


def write_csv(directory, text):
    return write_files(directory, **{"list.csv": text}) / "list.csv"


def read_fields(data, *fields, **options):
    return [
        tuple(getattr(recording, f) for f in fields)
        for recording in read_recordings(data, **options)
    ]


def get_ids(recordings):
    return [recording.id for recording in recordings]


def test_directory_levels_are_speaker_and_session(tmp_path):
    write_files(
        tmp_path, "ann/01.wav", "007/mon/deep/01.WAV", f"{DECOMPOSED}/a b.Mp3", "id1-x-3.flac"
    )
    assert read_fields(tmp_path, "id", "speaker", "session") == [
        ("007/mon/deep/01.WAV", "007", "mon"),
        ("a b", "Zoë", None),
        ("ann/01.wav", "ann", None),
        ("id1-x-3", None, None),
    ]


def test_non_audio_is_skipped_and_misnamed_audio_is_listed(tmp_path):
    ignored_names = [
        "._a.wav",
        ".git/a.wav",
        "__MACOSX/ann/a.wav",
        "ann/Thumbs.db",
        "ann/photo.JPG",
    ]
    texts = {"ann/a.trans.txt": "HELLO", "ann/a.PHN": "0 30 h#", "README": "Zoë", "ann/Icon\r": ""}
    misnamed_files = {
        "ann/memo": audio_kinds.encode_mp3(np.zeros(8000)),
        "ann/broken.wav": "<html>",
    }
    write_files(tmp_path, *ignored_names, "ann/a.wav", "ann/b.dat", **texts, **misnamed_files)
    os.mkfifo(tmp_path / "ann/pipe")
    assert get_ids(read_recordings(tmp_path)) == ["a", "b", "broken", "memo"]
    write_files(tmp_path, **{"ann/c.vox": bytes(range(200))})
    with pytest.warns(SpeakerIdWarning, match="ann/c.vox"):
        read_recordings(tmp_path)


def test_non_utf8_directory_name_is_escaped(tmp_path):
    [recording] = read_recordings(write_files(tmp_path, os.fsdecode(b"Zo\xeb/a.wav")))
    assert recording.speaker == "Zo%eb" and describe(recording).seconds == 0.1


def test_symlinks_are_followed_without_cycles(tmp_path):
    root = write_files(tmp_path, "root/ann/a.wav", "elsewhere/b.wav", "outside/c.wav") / "root"
    links = {"bob": "../elsewhere", "ann/up": "..", "ann/above": "../..", "ann/gone.wav": "none"}
    for name, target in {**links, "ann/self.wav": "self.wav", "bob/back": "../root"}.items():
        (root / name).symlink_to(target)
    expected = [("a", "ann"), ("b", "bob"), ("gone", "ann"), ("self", "ann")]
    assert read_fields(root, "id", "speaker") == expected
    (root / "alias").symlink_to("ann")
    with pytest.warns(SpeakerIdWarning) as caught:
        assert read_fields(root, "id", "speaker") == expected
    assert "same directory" in str(caught[0].message)


def test_speaker_directory_without_audio_warns(tmp_path):
    write_files(tmp_path, "ann/a.wav", ".git/HEAD", **{"cy/notes.txt": "to do"})
    (tmp_path / "bob/monday").mkdir(parents=True)
    with pytest.warns(SpeakerIdWarning, match="with no audio: bob, cy$"):
        assert get_ids(read_recordings(tmp_path)) == ["a"]


def test_order_is_independent_of_location_and_row_order(tmp_path, monkeypatch):
    rows = ["bob/01.wav", "ann/01.wav", "ann/z.wav"]
    write_files(tmp_path / "here", *rows)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    monkeypatch.chdir(tmp_path)
    expected = get_ids(read_recordings("here"))
    for order in (rows, rows[::-1] + rows):
        assert (
            get_ids(read_recordings(write_csv(Path("there"), "\n".join(["path", *order]))))
            == expected
        )
    assert get_ids(read_recordings([f"here/{row}" for row in rows])) == expected
    recordings = read_recordings(["here/bob", "here/ann"])
    assert get_ids(recordings) == expected and all(
        recording.path.is_absolute() for recording in recordings
    )
    assert read_recordings(pickle.loads(pickle.dumps(recordings[::-1]))) == recordings


def test_canonically_equivalent_file_names_are_rejected(tmp_path):
    write_files(tmp_path, "Zoë.wav", f"{DECOMPOSED}.wav")
    if len(list(tmp_path.iterdir())) == 1:
        pytest.skip("this file system has one spelling for both")
    with pytest.raises(SpeakerIdError, match="rename one"):
        read_recordings(tmp_path)


def test_colliding_ids_are_prefixed_with_paths(tmp_path):
    write_files(tmp_path, "x/ann/01.wav", "x/bob/01.wav", "y/ann/01.wav", "y/bob/01.wav")
    data = [tmp_path / name for name in ("x", "y/ann/01.wav", "y/bob")]
    assert get_ids(read_recordings(data)) == [
        "x/ann/01.wav",
        "x/bob/01.wav",
        "y/ann/01.wav",
        "y/bob/01.wav",
    ]


CLEAN = (
    "id,path,speaker,start,end,channel,sex\n007,NA/a.wav,NA,0.5,1.5,2,f\nb,Zoë/b c.wav,Zoë,,,,m\n"
)
VARIANTS = {
    "clean": CLEAN,
    "excel": "\ufeff" + CLEAN.replace(",", ";").replace(".5", ",5").replace("\n", "\r\n"),
    "title": "My calls\n\n" + CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "header case": CLEAN.replace("id,path,speaker", "ID, Path ,SPEAKER"),
    "blank rows": CLEAN.replace("\n", "\n,,,,,,\n\n"),
    "windows paths": CLEAN.replace("NA/a.wav", ".\\na\\A.WAV").replace("/", "\\"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "lettered channel": CLEAN.replace(",2,", ",B,"),
    "open end": CLEAN.replace(",,,,m", ",0,-1,,m"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_manifest_variants_give_same_recordings(variant, tmp_path):
    write_files(tmp_path, "NA/a.wav", f"{DECOMPOSED}/b c.wav")
    recordings = read_recordings(write_csv(tmp_path, VARIANTS[variant]))
    assert recordings == [
        Recording("007", tmp_path / "NA/a.wav", "NA", start=0.5, end=1.5, channel=2),
        Recording("b", tmp_path / DECOMPOSED / "b c.wav", "Zoë"),
    ]
    assert [recording.columns["sex"] for recording in recordings] == ["f", "m"]


def test_manifest_channel_overrides_option(tmp_path):
    assert read_fields(write_csv(tmp_path, CLEAN), "channel", channel="left") == [(2,), (1,)]


def test_segments_of_one_file_get_distinct_ids(tmp_path):
    path = write_csv(tmp_path, "path,start,end,channel\na.wav,0,2,A\na.wav,2,4.5,A\na.wav,,,B\n")
    assert get_ids(read_recordings(path)) == ["a-1-0-2", "a-1-2-4.5", "a-2"]


def test_missing_file_raises_only_when_read(tmp_path):
    existing, missing = read_recordings(
        write_csv(write_files(tmp_path, "a.wav"), "path\na.wav\nb.wav\n")
    )
    assert len(next(read_pieces(existing, 16000))) == 1600
    with pytest.raises(AudioError, match=r"b\.wav: no such file"):
        next(read_pieces(missing, 16000))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,speaker\na.wav,ann\n", "column named path"),
        ("path,speaker\n", "contains no recordings"),
        ("path,speaker\n,ann\n", "line 2: the path is empty"),
        ("id,path\nu,a.wav\nu,b.wav\n", "line 3: u has different audio on line 2"),
        ("path,speaker\na.wav,ann\na.wav,bob\n", "line 3: a has a different speaker on line 2"),
        ("path,start,end\na.wav,3,2\n", "line 2: start 3 and end 2"),
        ("path,start\na.wav,nan\n", "line 2"),
        ("path,start\na.wav,1e308\n", r"line 2: start 1e\+308"),
        ("path,end\na.wav,1e300\n", r"line 2: start 0 and end 1e\+300"),
        ("path,end\na.wav,1e999\n", "line 2: start 0 and end inf"),
        ("path,channel\na.wav,0\n", "line 2: channel 0: channels count from 1"),
        ("path\nC:\\calls\\a.wav\n", "line 2: .* Windows drive"),
    ],
)
def test_invalid_manifest_error_names_line(text, message, tmp_path):
    with pytest.raises(SpeakerIdError, match=rf"list\.csv.*{message}"):
        read_recordings(write_csv(tmp_path, text))


@pytest.mark.parametrize("field", ["start", "end"])
@pytest.mark.parametrize("seconds", [-2, 1e300, 10**400, np.inf, np.nan], ids=range(5))
def test_recording_rejects_time_out_of_range(field, seconds):
    with pytest.raises(SpeakerIdError, match=f"^{field} is .*; expected a time from 0 to"):
        Recording("u", "a.wav", **{field: seconds})


UNUSUAL_NAMES = [
    *(" a.wav", "a.wav", "b .wav", " .wav", "c\\d.wav", "e\nf.wav", "g\rh.wav", "# i.wav"),
    *("file:j.wav", "C:/k.wav", "=l.wav", 'm"n.wav', "100%20.wav", " ann /o.wav", "ann/ o.wav"),
    *map(os.fsdecode, [b"Zo\xeb.wav", b"Zo\xe9.wav", b"Zo\xeb/p.wav"]),
]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "txt"])
def test_unusual_file_names_round_trip_through_manifest(suffix, tmp_path):
    write_files(tmp_path, *UNUSUAL_NAMES)
    recordings = read_recordings(tmp_path)
    assert len(set(get_ids(recordings))) == len(UNUSUAL_NAMES)
    manifest_path = tmp_path / f"list.{suffix}"
    for listed in (recordings, read_recordings([tmp_path / name for name in UNUSUAL_NAMES])):
        write_manifest(manifest_path, listed, ["id", "path"])
        expected = [(recording.id, recording.path) for recording in listed]
        assert read_fields(manifest_path, "id", "path") == expected


def test_speaker_directory_with_padding_round_trips(tmp_path):
    recordings = read_recordings(write_files(tmp_path, " ann / monday/a.wav"))
    write_manifest(tmp_path / "list.csv", recordings)
    assert read_recordings(tmp_path / "list.csv") == recordings


def test_manifest_rejects_id_that_would_not_round_trip(tmp_path):
    with pytest.raises(SpeakerIdError, match="id ' a' cannot be written"):
        write_manifest(tmp_path / "list.csv", [Recording(" a", "a.wav")])


def test_manifest_accepts_file_uri(tmp_path):
    path = write_files(tmp_path, "a b.wav") / "a b.wav"
    assert read_fields(write_csv(tmp_path, f"path\n{path.as_uri()}\n"), "path") == [(path,)]


def test_empty_or_missing_input_has_error_code(tmp_path):
    for data, message, code in [
        (tmp_path, "contains no", "no-recordings"),
        ("none", "no such", "not-found"),
        ("", "no such", "not-found"),
        ([], "no rec", "no-recordings"),
    ]:
        with pytest.raises(SpeakerIdError, match=message) as raised:
            read_recordings(data)
        assert raised.value.code == code


KALDI = {
    "wav.scp": "r1 audio/one file.wav\r\n\r\nr2\taudio/two.wav\r\n",
    "segments": "u1 r1 0.00 0.05\nu2 r1 0.05 -1 1\nu3 r2 0 0.1\n",
    "utt2spk": "u1 ann\nu2 bob\nu3 ann\n",
    "spk2gender": "ann f\nbob m\n",
}


@pytest.mark.parametrize(
    "speakers", [{"utt2spk": KALDI["utt2spk"]}, {"spk2utt": "ann u1 u3\nbob u2"}]
)
def test_kaldi_data_directory_is_read(speakers, tmp_path):
    lists = {name: text for name, text in KALDI.items() if name != "utt2spk"} | speakers
    directory = write_files(
        write_files(tmp_path, "audio/one file.wav", "audio/two.wav") / "data/train", **lists
    )
    one, two = tmp_path / "audio/one file.wav", tmp_path / "audio/two.wav"
    assert read_recordings(directory) == [
        Recording("u1", one, "ann", "r1", end=0.05),
        Recording("u2", one, "bob", "r1", start=0.05, channel=2),
        Recording("u3", two, "ann", "r2", end=0.1),
    ]
    assert read_recordings(directory / "wav.scp")[1].columns == {"sex": "m"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("wav.scp", "r1 a.wav\nr1 b.wav\n", "line 2: r1 is listed twice"),
        ("wav.scp", "r1\n", "line 1: expected a key"),
        ("segments", "u1 r9 0 1\n", "line 1: r9 is not in wav.scp"),
        ("segments", "u1 r1 0 1e300\n", r"line 1: start 0 and end 1e\+300"),
        ("segments", "u1 r1 0\n", "line 1: invalid segment u1; expected"),
        ("utt2spk", "u1 ann\n", "no speaker for u2, u3"),
    ],
)
def test_invalid_kaldi_list_error_names_line(name, text, message, tmp_path):
    with pytest.raises(SpeakerIdError, match=f"{name}.*{message}"):
        read_recordings(write_files(tmp_path, **KALDI | {name: text}))


def test_kaldi_segment_overshoot_is_limited(tmp_path):
    lists = {"wav.scp": "r a.wav\n", "segments": "near r 0 0.5\nfar r 0 0.7\n"}
    far, near = read_recordings(write_files(tmp_path, "a.wav", **lists))
    assert sum(map(len, read_pieces(near, 16000))) == 1600
    with pytest.raises(AudioError, match=r"^far .*ends before 0\.7 s"):
        list(read_pieces(far, 16000))


def test_commands_run_only_when_allowed(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, "a.wav", **{"wav.scp": "u touch ran; cat a.wav |\n"}))
    with pytest.raises(SpeakerIdError, match="pass allow_commands=True"):
        read_recordings(".")
    [recording] = read_recordings(".", allow_commands=True)
    assert not Path("ran").exists()
    assert describe(recording).seconds == 0.1 and Path("ran").exists()


def test_catalog_resolves_speakers_ids_and_paths(tmp_path):
    write_files(
        tmp_path, "ann/01.wav", "ann/x.wav", "Zoë/01.wav", "bob/bob.wav", "cy/cy.wav", "cy/y.wav"
    )
    catalog = Catalog(read_recordings(tmp_path))
    assert get_ids(catalog.find("ann")) == ["ann/01.wav", "x"]
    for name in (DECOMPOSED, "Zoë/01.wav", ".\\Zoë\\01.wav", "Zoë/01"):
        assert get_ids(catalog.find(name)) == ["Zoë/01.wav"]
    assert catalog.find("x") == catalog.find("ann/x.wav") == catalog.find("x.wav")
    assert get_ids(catalog.find("bob")) == ["bob"]  # A speaker and an id, with the same audio.
    assert list(catalog.models()) == ["Zoë", "ann", "bob", "cy"]
    for name, message in [
        ("01", "matches Zoë/01.wav, ann/01.wav"),
        ("cy", "matches a speaker and a recording"),
        ("Ann", "no model"),
    ]:
        with pytest.raises(SpeakerIdError, match=f"^{name}: {message}"):
            catalog.find(name)


def test_recording_can_belong_to_two_models(tmp_path):
    text = "path,speaker,model\na.wav,ann,m1\na.wav,ann,m2\nb.wav,ann,m2\nc.wav,bob,\n"
    catalog = Catalog(read_recordings(write_csv(tmp_path, text)))
    models = {name: get_ids(recordings) for name, recordings in catalog.models().items()}
    assert models == {"bob": ["c"], "m1": ["a"], "m2": ["a", "b"]}
    assert get_ids(catalog.find("ann")) == ["a", "b"]


RANDOM_TOKENS = st.lists(
    st.sampled_from([*',;"\t\n\r |:[]\\/.-0eé\0', "inf", "path", "x" * 300]), max_size=3
)


@settings(max_examples=100)
@given(st.sampled_from(["list.csv", *KALDI]), st.integers(0, 90), st.integers(0, 9), RANDOM_TOKENS)
def test_corrupt_lists_give_recordings_or_speakerid_error(
    tmp_path_factory, name, index, removed, tokens
):
    texts = {"list.csv": CLEAN, **KALDI}
    texts[name] = texts[name][:index] + "".join(tokens) + texts[name][index + removed :]
    directory = write_files(tmp_path_factory.getbasetemp() / "corrupt lists", **texts)
    with suppress(SpeakerIdError), warnings.catch_warnings(action="ignore"):
        recordings = read_recordings(directory / name if name == "list.csv" else directory)
        assert all(recording.id and recording.path.is_absolute() for recording in recordings)
        describe(recordings[0])
