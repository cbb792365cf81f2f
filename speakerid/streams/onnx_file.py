"""Validating and repairing an ONNX file. sherpa-onnx exits the process on many invalid files."""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from speakerid.errors import SpeakerIdError, require

# For each framework, the integer metadata that sherpa-onnx reads and the values that it supports.
_COMMON_RANGES = {"output_dim": range(2, 4097), "sample_rate": range(8000, 48_001)}
_KALDI_RANGES = _COMMON_RANGES | {"normalize_samples": range(2)}
_NEMO_RANGES = _COMMON_RANGES | {
    "feat_dim": range(4, 257),
    "window_size_ms": range(5, 101),
    "window_stride_ms": range(5, 101),
}
METADATA_RANGES = {"3d-speaker": _KALDI_RANGES, "wespeaker": _KALDI_RANGES, "nemo": _NEMO_RANGES}
WINDOW_TYPES = ("hann", "hanning", "hamming", "povey", "rectangular", "sine", "blackman")


def prepare_onnx_model(data: bytes) -> tuple[bytes, int]:
    """Return the model that sherpa-onnx should run, and its sample rate in Hz.

    Raises `SpeakerIdError` if `data` is not a self-contained speaker embedding model.
    """
    try:
        model = onnx.load_model_from_string(data)
    except (DecodeError, UnicodeDecodeError) as error:
        raise SpeakerIdError(f"it is not an ONNX file, or is truncated: {error}") from None
    require(model.graph.node, "it is not an ONNX file: its graph has no nodes")
    require(
        not any(map(_has_external_data, _iter_tensors(model))),
        "it refers to external data files; export it as a single file with embedded weights",
    )
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    _check_metadata(metadata)
    _check_inputs_and_outputs(model.graph, is_nemo=metadata["framework"] == "nemo")
    if metadata["framework"] == "wespeaker":
        # WeSpeaker trains on mean-normalized features, but its exports do not declare that.
        onnx.helper.set_model_props(model, metadata | {"feature_normalize_type": "global-mean"})
    _remove_zero_pads(model.graph)
    _exclude_padding_from_pooling(model.graph)
    return model.SerializeToString(), int(metadata["sample_rate"])


def _remove_zero_pads(graph: Any) -> None:
    """Remove `Pad` nodes that add no padding, and connect their consumers to their inputs.

    onnxruntime fuses such a node into a following `AveragePool`, and then divides a partial last
    window by the full kernel size. Older WeSpeaker exports have them.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.output and node.attribute:
            constants[node.output[0]] = node.attribute[0].t
    output_names = {output.name for output in graph.output}
    has_subgraphs = any(
        attribute.HasField("g") for node in graph.node for attribute in node.attribute
    )
    for pad in [node for node in graph.node if _is_zero_pad(node, constants)]:
        pad_input, pad_output = pad.input[0], pad.output[0]
        if pad_output in output_names or has_subgraphs:  # Its output name may still be referenced.
            pad.CopyFrom(onnx.helper.make_node("Identity", [pad_input], [pad_output]))
            continue
        graph.node.remove(pad)
        for node in graph.node:
            node.input[:] = [pad_input if name == pad_output else name for name in node.input]


def _is_zero_pad(node: Any, constants: Mapping[str, Any]) -> bool:
    """Return whether `node` is a `Pad` operator whose padding is constant and all zeros."""
    if node.op_type != "Pad" or not (node.input and node.output):
        return False
    for attribute in node.attribute:
        if attribute.name == "pads":  # Before opset 11.
            return not any(attribute.ints)
    pads = constants.get(node.input[1]) if len(node.input) > 1 else None
    if pads is None or pads.data_type != onnx.TensorProto.INT64:
        return False
    return not any(pads.raw_data) and not any(pads.int64_data)


def _exclude_padding_from_pooling(graph: Any) -> None:
    """Average a partial last window over its own frames only, as PyTorch does in training."""
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "AveragePool" and "count_include_pad" in attributes:
            has_pads = "pads" in attributes and any(attributes["pads"].ints)
            has_auto_pad = "auto_pad" in attributes and attributes["auto_pad"].s.startswith(b"SAME")
            if not (has_pads or has_auto_pad):
                attributes["count_include_pad"].i = 0


def _iter_tensors(message: Message) -> Iterator[Any]:
    """Yield every tensor, including those in attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _iter_tensors(child)


def _has_external_data(tensor: Any) -> bool:
    """Return whether the data of the ONNX `TensorProto` `tensor` is in a separate file."""
    return tensor.data_location == onnx.TensorProto.EXTERNAL or bool(tensor.external_data)


def _check_metadata(metadata: Mapping[str, str]) -> None:
    """Raise `SpeakerIdError` if a metadata key for sherpa-onnx is missing or unsupported."""
    framework = metadata.get("framework")
    if framework not in METADATA_RANGES:
        raise SpeakerIdError(
            f"its metadata has framework = {framework!r:.40}; "
            "expected a sherpa-onnx export of 3d-speaker, wespeaker or nemo"
        )
    ranges = METADATA_RANGES[framework]
    missing_keys = [key for key in (*ranges, "language") if not metadata.get(key, "").strip("\0")]
    require(not missing_keys, f"its metadata lacks {', '.join(missing_keys)}")
    normalization = "per_feature" if framework == "nemo" else "global-mean"
    supported_values = {key: set(map(str, values)) for key, values in ranges.items()}
    supported_values["feature_normalize_type"] = {normalization, ""}
    supported_values["window_type"] = {*WINDOW_TYPES, ""}
    for key, values in supported_values.items():
        value = metadata.get(key, "")
        require(value in values, f"its metadata has {key} = {value!r:.40}, which is not supported")


def _check_inputs_and_outputs(graph: Any, is_nemo: bool) -> None:
    """Raise `SpeakerIdError` unless `graph` maps features to a batch of float32 embeddings.

    A NeMo model has the input length as a second input, and the embeddings as its second output.
    """
    weight_names = {tensor.name for tensor in graph.initializer}
    input_count = sum(value.name not in weight_names for value in graph.input)
    expected_count = 2 if is_nemo else 1
    require(
        input_count == expected_count,
        f"it has {input_count} inputs; expected {expected_count} for the features",
    )
    require(
        len(graph.output) >= expected_count,
        f"it has {len(graph.output)} outputs; expected at least {expected_count} for the embedding",
    )
    embedding_type = graph.output[expected_count - 1].type.tensor_type
    require(
        embedding_type.elem_type == onnx.TensorProto.FLOAT and len(embedding_type.shape.dim) == 2,
        f"its output has {len(embedding_type.shape.dim)} dimensions and ONNX element type "
        f"{embedding_type.elem_type}; expected a 2-dimensional batch of float32 vectors",
    )
