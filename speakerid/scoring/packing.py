"""Serialization of statistics and speaker models, for databases and voiceprints."""

import msgspec
import numpy as np

from speakerid.formats.speaker_models import (
    ArrayRecord,
    SpeakerModelRecord,
    StatsRecord,
    translate_decoding_errors,
)
from speakerid.scoring.fusion import Fusion
from speakerid.scoring.quality import build_quality_array
from speakerid.scoring.stats import SpeakerModels, SpeakerStats


def pack_stats(fusion: Fusion, stats: SpeakerStats) -> bytes:
    """Serialize the part of `stats` that `Fusion.model` needs."""
    streams = [
        _to_array_records(fused.stream.pack(stream_stats))
        for fused, stream_stats in zip(fusion.streams, stats.streams, strict=True)
    ]
    signatures = _to_array_records(stats.signatures)
    record = StatsRecord(streams, stats.seconds, stats.wideband_seconds, stats.measures, signatures)
    return msgspec.msgpack.encode(record, enc_hook=np.generic.item)


def unpack_stats(fusion: Fusion, data: bytes) -> SpeakerStats:
    """Deserialize `pack_stats` output. Raises `SpeakerIdError` if it does not match `fusion`."""
    with translate_decoding_errors("a stored recording"):
        record = msgspec.msgpack.decode(data, type=StatsRecord)
        streams = []
        for fused, array_records in zip(fusion.streams, record.streams, strict=True):
            templates = fused.stream.pack(fused.stream.empty)
            arrays = {
                name: array_records[name].to_array(template) for name, template in templates.items()
            }
            streams.append(fused.stream.unpack(arrays))
        signatures = {
            name: record.signatures[name].to_array(np.empty(size))
            for name, size in fusion.auxiliary.signature_sizes.items()
            if name in record.signatures
        }
    return SpeakerStats(
        tuple(streams), record.seconds, record.wideband_seconds, record.measures, signatures
    )


def pack_model(model: SpeakerModels) -> bytes:
    """Serialize a batch of one speaker model."""
    names = model.quality.dtype.names or ()
    wideband_quality, narrowband_quality = (
        dict(zip(names, band, strict=True)) for band in model.quality[0].tolist()
    )
    record = SpeakerModelRecord(
        vectors=[ArrayRecord.from_array(vectors[0]) for vectors in model.vectors],
        moments=ArrayRecord.from_array(model.moments[0]),
        quality=(wideband_quality, narrowband_quality),
        signatures=ArrayRecord.from_array(model.signatures[0]) if model.signatures.size else None,
    )
    return msgspec.msgpack.encode(record)


def unpack_model(fusion: Fusion, data: bytes) -> SpeakerModels:
    """Deserialize `pack_model` output. Raises `SpeakerIdError` if it does not match `fusion`."""
    template = fusion.empty_model
    with translate_decoding_errors("a stored speaker"):
        record = msgspec.msgpack.decode(data, type=SpeakerModelRecord)
        vectors = tuple(
            array_record.to_array(template_vectors[0])[None]
            for array_record, template_vectors in zip(record.vectors, template.vectors, strict=True)
        )
        moments = record.moments.to_array(template.moments[0])[None]
        # The model may have been stored under a calibration that uses other signatures.
        signatures = np.zeros_like(template.signatures)
        if record.signatures and record.signatures.shape == signatures.shape[1:]:
            signatures[0] = record.signatures.to_array(signatures[0])
    quality = build_quality_array(template.quality.dtype, record.quality)
    return SpeakerModels(vectors, moments, quality, signatures)


def _to_array_records(arrays: dict[str, np.ndarray]) -> dict[str, ArrayRecord]:
    return {name: ArrayRecord.from_array(array) for name, array in arrays.items()}
