"""Round trips of the model file, and the rejection of invalid files."""

import io
import json
import pickle
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import speakerid as sid
from speakerid.formats import archive

MODEL = sid.load(Path(__file__).with_name("1") / "isv.sid")
DATA = MODEL.to_bytes()


def rewrite_archive(change=lambda document: None, members=None, compression=zipfile.ZIP_STORED):
    """Return `DATA` with a changed document or members, and valid checksums."""
    with zipfile.ZipFile(io.BytesIO(DATA)) as source:
        files = {name: source.read(name) for name in source.namelist()}
    document = json.loads(files["speakerid.json"])
    change(document)
    files |= {"speakerid.json": json.dumps(document), **(members or {})}
    with zipfile.ZipFile(output := io.BytesIO(), "w", compression) as target:
        for name, data in files.items():
            target.writestr(name, data)
    return output.getvalue()


def get_first_stream(document):
    return document["content"]["fusion"]["streams"][0]["stream"]


def rewrite_first_stream(**fields):
    return rewrite_archive(lambda document: get_first_stream(document).update(fields))


def encode_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_a_model_round_trips_to_the_same_bytes(tmp_path):
    MODEL.save(tmp_path / "model.sid")
    assert sid.load(tmp_path / "model.sid").to_bytes() == DATA
    weights = MODEL.fusion.preprocessor.vad.layers[0]
    np.testing.assert_array_equal(np.load(tmp_path / "model.sid")["0"], weights)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint16", "bool"])
def test_arrays_keep_their_shape_and_type(dtype):
    arrays = [np.arange(6).reshape(2, 3).T.astype(dtype), np.zeros((0, 60), dtype)]
    version, tree = archive.read(io.BytesIO(archive.dumps({"Zoë": arrays})), "m.sid")
    assert version == archive.VERSION
    for expected, actual in zip(arrays, tree["Zoë"], strict=True):
        np.testing.assert_array_equal(expected, actual, strict=True)


def test_diarization_settings_are_stored_but_not_in_the_fingerprint():
    settings = replace(MODEL.diarization, min_checked_seconds=7.5)
    loaded = sid.System.read(replace(MODEL, diarization=settings).to_bytes())
    assert loaded.diarization == settings and loaded.fingerprint == MODEL.fingerprint


def test_a_stored_setting_changes_the_score(speech):
    clips = (speech[:32_000], 16_000), (speech[32_000:], 16_000)
    changed = sid.System.read(rewrite_first_stream(relevance=50))
    assert changed.compare(*clips).score != pytest.approx(MODEL.compare(*clips).score, abs=1e-3)
    assert changed.fingerprint != MODEL.fingerprint


INVALID_FILES = {
    "empty": (b"", "is empty"),
    "pickle": (pickle.dumps({"a": 1}), "not a speakerid model"),
    "truncated": (DATA[: len(DATA) // 2], "truncated"),
    "newer": (
        rewrite_archive(lambda document: document.update(version=archive.VERSION + 1)),
        "newer speakerid",
    ),
    "compressed": (rewrite_archive(compression=zipfile.ZIP_DEFLATED), "corrupt"),
    "objects": (rewrite_archive(members={"0.npy": encode_npy(np.array([{}]))}), "corrupt"),
    "nan": (rewrite_archive(members={"0.npy": encode_npy(np.array([np.nan]))}), "corrupt"),
    "half infinity": (
        rewrite_archive(members={"0.npy": encode_npy(np.float16([1, -np.inf]))}),
        "corrupt",
    ),
    "deep": (rewrite_archive(members={"speakerid.json": "[" * 100_000}), "corrupt"),
    "nan number": (rewrite_first_stream(relevance=float("nan")), "corrupt"),
    "other kind": (rewrite_first_stream(kind="x-vector"), "unknown kind, 'x-vector'"),
    "invalid value": (rewrite_first_stream(relevance=0), "above 0"),
    "missing field": (
        rewrite_archive(lambda document: get_first_stream(document).pop("ubm")),
        "ubm",
    ),
    "unknown field": (rewrite_first_stream(colour=1), "colour"),
    "text for number": (rewrite_first_stream(relevance="2"), "relevance"),
    "wrong shape": (rewrite_archive(members={"1.npy": encode_npy(np.ones(1))}), "shape"),
    "other calibration": (
        rewrite_archive(
            lambda document: document["content"]["calibration"].update(kind="isotonic")
        ),
        "unknown kind, 'isotonic'",
    ),
    "other content": (archive.dumps({"a": 1}), "altered"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_files_are_rejected_with_the_cause(case):
    data, message = INVALID_FILES[case]
    with pytest.raises(sid.SpeakerIdError, match=rf"^m\.sid: .*{message}"):
        sid.System.read(data, "m.sid")


def test_oversized_npy_shape_is_rejected_before_allocation():
    header = encode_npy(np.zeros(1)).replace(b"(1,), }" + 8 * b" ", b"(9999, 9999), }")
    data = rewrite_archive(members={"0.npy": header})
    tracemalloc.start()
    with pytest.raises(sid.SpeakerIdError, match="corrupt"):
        sid.System.read(data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1e6


def test_non_finite_arrays_are_not_saved():
    with pytest.raises(sid.SpeakerIdError, match="finite"):
        archive.dumps([np.array([np.inf])])


@settings(max_examples=200)
@given(st.integers(0, len(DATA) - 1), st.binary(max_size=4), st.integers(0, 4))
def test_corruption_raises_or_leaves_model_unchanged(offset, inserted, deleted_count):
    try:
        loaded = sid.System.read(DATA[:offset] + inserted + DATA[offset + deleted_count :])
    except sid.SpeakerIdError:
        return
    assert loaded.to_bytes() == DATA


KEYS = st.sampled_from(["array", "kind", "levels", "weights", "mfcc", "isv", "0.npy"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=100)
@given(st.sampled_from(["kind", "frontend", "ubm", "subspace", "relevance"]), JSON)
def test_any_json_gives_a_model_or_a_speakerid_error(name, value):
    try:
        assert isinstance(
            sid.System.read(rewrite_first_stream(**{name: value}), "m.sid"), sid.System
        )
    except sid.SpeakerIdError as error:
        assert str(error).startswith("m.sid: ")
