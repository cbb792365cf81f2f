"""Loading, validating and repairing ONNX files."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models import DIMENSIONS, NEMO_METADATA, build_network, declare_tensor, save_network

import speakerid as sid
from speakerid.streams.network import Network
from speakerid.streams.onnx_file import prepare_onnx_model

MODEL_PATH = Path(__file__).parents[1] / "formats" / "2" / "isv.sid"
PARTIAL_POOLING = {"kernel_shape": [100], "strides": [100], "ceil_mode": 1}


def embed(model, samples):
    return Network(model.SerializeToString()).embed(samples, 16_000)


def run_python(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()


def test_wespeaker_models_get_mean_normalized_features(speech):
    expected = embed(build_network(feature_normalize_type="global-mean"), speech)
    np.testing.assert_allclose(embed(build_network(framework="wespeaker"), speech), expected)
    assert not np.allclose(embed(build_network(), speech), expected, atol=0.1)


def test_count_include_pad_does_not_affect_a_partial_window(speech):
    models = (build_network(pooling=PARTIAL_POOLING | {"count_include_pad": n}) for n in (0, 1))
    np.testing.assert_array_equal(*(embed(model, speech[:20_000]) for model in models))


def build_padded_network(pads, as_constant_node):
    model = build_network(pooling=PARTIAL_POOLING)
    graph, tensor = model.graph, numpy_helper.from_array(np.array(pads, np.int64), "pads")
    graph.node[1].input[0] = "padded"
    graph.node.insert(1, helper.make_node("Pad", ["bands", "pads"], ["padded"]))
    if as_constant_node:
        graph.node.insert(0, helper.make_node("Constant", [], ["pads"], value=tensor))
    else:
        graph.initializer.append(tensor)
    return model


def list_prepared_operators(model):
    prepared = onnx.load_model_from_string(prepare_onnx_model(model.SerializeToString())[0])
    return [node.op_type for node in prepared.graph.node]


@pytest.mark.parametrize("as_constant_node", [False, True])
def test_only_all_zero_pad_nodes_are_removed(speech, as_constant_node, capfd):
    model = build_padded_network([0] * 6, as_constant_node)
    assert "Pad" not in list_prepared_operators(model)
    expected = embed(build_network(pooling=PARTIAL_POOLING), speech[:20_000])
    np.testing.assert_array_equal(embed(model, speech[:20_000]), expected)
    assert not capfd.readouterr().err
    assert "Pad" in list_prepared_operators(build_padded_network([0] * 5 + [3], as_constant_node))


def serialize_with_external_data(as_constant_node):
    model = build_network()
    matrix = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(matrix, "weights.bin")
    matrix.ClearField("raw_data")
    if as_constant_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["matrix"], value=matrix))
        del model.graph.initializer[:]
    return model.SerializeToString()


def serialize_with_graph_change(change):
    model = build_network()
    change(model.graph)
    return model.SerializeToString()


def serialize_with_metadata(**changes):
    return build_network(**changes).SerializeToString()


def add_input(graph):
    graph.input.append(declare_tensor("y", 1))


def set_unknown_operator(graph):
    graph.node[1].op_type = "Odd"


def set_nan_weights(graph):
    graph.initializer[0].raw_data = np.full(80 * DIMENSIONS, np.nan, np.float32).tobytes()


def fix_frame_count(graph):
    graph.input[0].type.tensor_type.shape.dim[1].dim_value = 7


INVALID_FILES = {
    "empty": (b"", "not an ONNX file"),
    "text": (b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX file"),
    "truncated": (serialize_with_metadata()[:4000], "truncated"),
    "no framework": (serialize_with_metadata(framework=None), "framework = None"),
    "other framework": (serialize_with_metadata(framework="whisper"), "framework = 'whisper'"),
    **{
        f"no {key}": (serialize_with_metadata(**{key: None}), f"lacks {key}")
        for key in ("output_dim", "sample_rate", "language", "normalize_samples")
    },
    **{
        f"no {key}": (serialize_with_metadata(**NEMO_METADATA | {key: None}), f"lacks {key}")
        for key in ("feat_dim", "window_size_ms", "window_stride_ms")
    },
    "empty language": (serialize_with_metadata(language=""), "lacks language"),
    "negative rate": (serialize_with_metadata(sample_rate="-1"), "sample_rate = '-1'"),
    "normalization": (
        serialize_with_metadata(feature_normalize_type="per_feature"),
        "feature_normalize_type",
    ),
    "window": (serialize_with_metadata(**NEMO_METADATA, window_type="bartlett"), "window_type"),
    "wrong output_dim": (serialize_with_metadata(output_dim="7"), "expected output_dim, 7"),
    "external weights": (serialize_with_external_data(False), "external data"),
    "external constant": (serialize_with_external_data(True), "external data"),
    "two inputs": (serialize_with_graph_change(add_input), "has 2 inputs"),
    "no output": (serialize_with_graph_change(lambda graph: graph.output.pop()), "has 0 outputs"),
    "unknown operator": (serialize_with_graph_change(set_unknown_operator), "Odd"),
    "fixed frame count": (serialize_with_graph_change(fix_frame_count), "dimensions"),
    "nan weights": (serialize_with_graph_change(set_nan_weights), "NaN"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_an_invalid_file_raises_a_one_line_error(case, tmp_path, capfd):
    data, cause = INVALID_FILES[case]
    path = tmp_path / "invalid.onnx"
    path.write_bytes(data)
    with pytest.raises(sid.SpeakerIdError, match=cause) as error:
        sid.load(MODEL_PATH, network=path)
    assert str(error.value).startswith(f"{path}: cannot be used as a speaker embedding model: ")
    assert "\n" not in str(error.value) and error.value.code == "bad-network"
    assert not capfd.readouterr().err


def test_without_the_extra_only_running_a_network_fails(speaker_corpus, tmp_path):
    network_path = save_network(build_network(), tmp_path / "small.onnx")
    sid.load(MODEL_PATH, network=network_path).save(tmp_path / "fused.sid")
    script = """
import sys
sys.modules.update(sherpa_onnx=None, onnx=None, huggingface_hub=None)
import speakerid as sid
model, fused_model, network, clip = sys.argv[1:]
print(sid.load(model).compare(clip, clip).accepted, sid.load(fused_model).method)
for source in network, "hf://owner/repo/file.onnx":
    try:
        sid.load(model, network=source)
    except sid.SpeakerIdError as error:
        print(error)
"""
    clip = min(speaker_corpus.rglob("*.wav"))
    result, *errors = run_python(script, MODEL_PATH, tmp_path / "fused.sid", network_path, clip)
    assert result == "True isv + onnx"
    assert [line.endswith("pip install '.[network]'") for line in errors] == [True, True]


def test_a_network_is_downloaded_from_a_mock_hub(tmp_path, monkeypatch):
    data = build_network().SerializeToString()

    class HubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            exists = self.path == "/owner/repo/resolve/main/directory/small.onnx"
            self.send_response(200 if exists else 404)
            self.send_header("X-Repo-Commit", 40 * "a")
            self.send_header("ETag", '"one"')
            self.send_header("Content-Length", len(data) if exists else 0)
            self.end_headers()
            return exists

        def do_GET(self):
            if self.do_HEAD():
                self.wfile.write(data)

    script = """
import sys
import speakerid as sid
for file in "directory/small.onnx", "other.onnx", "":
    try:
        print(sid.load(sys.argv[1], network=f"hf://owner/repo/{file}").method)
    except sid.SpeakerIdError as error:
        print(error)
"""
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in [name for name in os.environ if name.startswith("HF_HUB_")]:
            monkeypatch.delenv(name)  # They configure the real hub.
        lines = run_python(script, MODEL_PATH)
        server.shutdown()
    method, missing_error, address_error = lines
    assert method == "isv + onnx"
    assert missing_error.startswith("hf://owner/repo/other.onnx: cannot download: ")
    assert "404" in missing_error and "hf://OWNER/REPO/FILE" in address_error
