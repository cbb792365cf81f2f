"""Stored form of the embedding stream. `EmbeddingModel` and `EmbeddingStream` give the shapes."""

from numpy import ndarray as Array

from speakerid.formats.records import Part, Record


class ConvolutionLayerRecord(Record, frozen=True):
    weights: Array
    time_size: int
    frequency_size: int
    stride: int
    dilation: int
    residual: bool


class EmbeddingModelRecord(Record, frozen=True):
    filters: Array
    layers: tuple[ConvolutionLayerRecord, ...]
    attention_hidden: ConvolutionLayerRecord
    attention_output: Array
    projection: Array
    mean_weight: float
    energy_floor: float
    variance_floor: float
    normalization_frames: int


class EmbeddingRecord(Part, frozen=True, tag="embedding"):
    network: EmbeddingModelRecord
    whitening: Array
    distortion_hidden: Array
    distortion_output: Array
    speech_range_db: float
    margin_frames: int
