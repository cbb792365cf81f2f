"""Streams: subsystems that turn utterances into statistics, speaker models and raw scores."""

from typing import Any

from speakerid.streams.base import Stream
from speakerid.streams.embedding import EmbeddingStream
from speakerid.streams.gmm import GmmStream
from speakerid.streams.gmm_ubm import GmmUbm
from speakerid.streams.isv import Isv
from speakerid.streams.ivector import IVector
from speakerid.streams.onnx import OnnxStream

__all__ = [
    "STREAMS",
    "EmbeddingStream",
    "GmmStream",
    "GmmUbm",
    "IVector",
    "Isv",
    "OnnxStream",
    "Stream",
]

STREAMS: dict[str, Any] = {
    "isv": Isv,
    "gmm-ubm": GmmUbm,
    "ivector": IVector,
    "embedding": EmbeddingStream,
    "onnx": OnnxStream,
}
"""The stream classes that a model file can hold, by the tags of their records. Extensible."""
