"""Fusing an external ONNX network, and the packaged backend for CAM++.

recipes/build_campplus.py builds the packaged file, which holds none of the network's weights.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec

from speakerid.errors import require
from speakerid.features.utterance import Preprocessor
from speakerid.formats import archive
from speakerid.formats.model import KnownNetworkRecord
from speakerid.formats.records import from_record
from speakerid.scoring.fusion import FusedStream, Fusion
from speakerid.scoring.normalization import Cohort
from speakerid.streams.network import Network
from speakerid.streams.onnx import OnnxStream

CAMPPLUS_COHORT_PATH = Path(__file__).parents[1] / "assets" / "campplus-cohort.zip"
NETWORK_WEIGHT = 2  # Relative to the sum of the other streams' weights.


def add_network(fusion: Fusion, network: Network) -> Fusion:
    """Add `network` as a stream. Only CAM++ has a packaged whitening transform and cohort."""
    campplus = _read_campplus_backend()
    if not network.has_signature(campplus.signature):
        return replace_network_stream(fusion, FusedStream(OnnxStream.from_network(network)))
    stream = OnnxStream(network, campplus.centre, campplus.whitening)
    return replace_network_stream(fusion, FusedStream(stream, from_record(campplus.cohort, Cohort)))


def replace_network_stream(fusion: Fusion, network_stream: FusedStream) -> Fusion:
    """Append `network_stream` with `NETWORK_WEIGHT`, and remove any earlier network."""
    require(
        isinstance(fusion.preprocessor, Preprocessor),
        "an ONNX speaker embedding model needs audio, but this model takes precomputed features",
    )
    previous_network_stream = get_network_stream(fusion)
    other_streams = [fused for fused in fusion.streams if fused is not previous_network_stream]
    weighted_stream = replace(
        network_stream,
        wideband_weight=NETWORK_WEIGHT * sum(fused.wideband_weight for fused in other_streams),
        narrowband_weight=NETWORK_WEIGHT * sum(fused.narrowband_weight for fused in other_streams),
    )
    return replace(fusion, streams=(*other_streams, weighted_stream))


def get_network_stream(fusion: Fusion) -> FusedStream | None:
    """Return the stream of the external network, or None."""
    return next((fused for fused in fusion.streams if isinstance(fused.stream, OnnxStream)), None)


def needs_cohort(fusion: Fusion) -> bool:
    """Return whether the fusion has an external network without a cohort."""
    network_stream = get_network_stream(fusion)
    return network_stream is not None and network_stream.cohort is None


@cache
def _read_campplus_backend() -> KnownNetworkRecord:
    """Read the packaged fingerprint, whitening transform and cohort of CAM++."""
    with CAMPPLUS_COHORT_PATH.open("rb") as file:
        return msgspec.convert(archive.read(file, CAMPPLUS_COHORT_PATH)[1], KnownNetworkRecord)
