"""Small ONNX speaker networks, which embed a clip as its long-term spectrum."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

DIMENSIONS = 24
METADATA = {
    "framework": "3d-speaker",
    "language": "any",
    "sample_rate": "16000",
    "output_dim": str(DIMENSIONS),
    "normalize_samples": "1",
}
NEMO_METADATA = {
    "framework": "nemo",
    "feat_dim": "80",
    "window_size_ms": "25",
    "window_stride_ms": "10",
}


def declare_tensor(name, *shape, element_type=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element_type, shape)


def build_network(seed=0, pooling=None, **metadata_changes):
    """Build a network that projects the bands' RMS with a random zero-mean matrix.

    `pooling` holds the attributes of an initial `AveragePool`. Metadata set to None is omitted.
    """
    metadata = METADATA | metadata_changes
    metadata = {key: value for key, value in metadata.items() if value is not None}
    is_nemo = metadata.get("framework") == "nemo"
    nodes = [
        helper.make_node("Transpose", ["x"], ["bands"], perm=[0, 1, 2] if is_nemo else [0, 2, 1]),
        helper.make_node(
            "AveragePool" if pooling else "Identity", ["bands"], ["pooled"], **pooling or {}
        ),
        helper.make_node("Mul", ["pooled", "pooled"], ["squares"]),
        helper.make_node("ReduceMean", ["squares"], ["power"], axes=[2], keepdims=0),
        helper.make_node("Sqrt", ["power"], ["spectrum"]),
        helper.make_node("MatMul", ["spectrum", "matrix"], ["embedding"]),
    ]
    inputs = [declare_tensor("x", "N", "T", 80)]
    outputs = [declare_tensor("embedding", "N", DIMENSIONS)]
    if is_nemo:
        length = declare_tensor("length", "N", element_type=TensorProto.INT64)
        inputs = [declare_tensor("x", "N", 80, "T"), length]
        outputs.insert(0, declare_tensor("spectrum", "N", 80))
    matrix = np.random.default_rng(seed).normal(size=(80, DIMENSIONS)).astype(np.float32)
    weights = [numpy_helper.from_array(matrix - matrix.mean(axis=0), "matrix")]
    graph = helper.make_graph(nodes, "small", inputs, outputs, weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    helper.set_model_props(model, metadata)
    return model


def save_network(model, path):
    path.write_bytes(model.SerializeToString())
    return path
