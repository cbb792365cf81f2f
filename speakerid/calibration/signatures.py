"""The side information of a calibration: acoustic measures and auxiliary embeddings."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from speakerid.calibration import acoustics
from speakerid.features.utterance import Utterance
from speakerid.scoring.auxiliary import AuxiliaryFeatures
from speakerid.scoring.stats import SpeakerStats
from speakerid.streams import Stream
from speakerid.streams.base import compute_int8_dot_products, l2_normalize

INT8_SCALE = 127


class _Slot(NamedTuple):
    """The position of one signature in the packed vector."""

    source_index: int
    """0 for the utterance, and i + 1 for stream i."""
    name: str
    columns: slice


class AcousticFeatures(AuxiliaryFeatures):
    """Packs the signatures of the utterance and of each stream into one int8 vector."""

    measure_names = acoustics.MEASURE_NAMES
    signature_sizes = acoustics.SIGNATURE_SIZES

    def __init__(self, streams: Sequence[Stream], band_mask: np.ndarray) -> None:
        super().__init__(streams, band_mask)
        self._slots = self._allocate_slots()
        self._size = self._slots[-1].columns.stop
        self._names = list(dict.fromkeys(slot.name for slot in self._slots))

        # For each band and name: the columns that are compared, and the number of their sources.
        source_mask = np.insert(band_mask, 0, True, axis=1)
        self._column_masks = np.zeros((len(band_mask), len(self._names), self._size), np.int8)
        self._source_counts = np.zeros((len(band_mask), len(self._names)))
        for source_index, name, columns in self._slots:
            name_index = self._names.index(name)
            self._column_masks[:, name_index, columns] = source_mask[:, source_index, None]
            self._source_counts[:, name_index] += source_mask[:, source_index]

    def _allocate_slots(self) -> list[_Slot]:
        """Assign consecutive columns to the embeddings of the utterance, then of each stream."""
        sizes_by_source = [self.signature_sizes]
        for stream in self.streams:
            signatures = stream.signatures(stream.empty)
            sizes_by_source.append({name: len(vector) for name, vector in signatures.items()})
        slots, offset = [], 0
        for source_index, sizes in enumerate(sizes_by_source):
            for name, size in sizes.items():
                slots.append(_Slot(source_index, name, slice(offset, offset + size)))
                offset += size
        return slots

    def analyze(self, utterance: Any) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        """Return the utterance's spectral quality measures and auxiliary embeddings, by name."""
        if not isinstance(utterance, Utterance):  # Precomputed features have no spectrum.
            return {}, {}
        return acoustics.analyze_utterance(utterance)

    def pack_signatures(self, stats: SpeakerStats, has_speech: Sequence[bool]) -> np.ndarray:
        """L2-normalize each auxiliary embedding, and concatenate them as one int8 vector."""
        signatures_by_source: list[Mapping[str, np.ndarray]] = [stats.signatures]
        for index, stream in enumerate(self.streams):
            signatures_by_source.append(
                stream.signatures(stats.streams[index]) if has_speech[index] else {}
            )
        packed = np.zeros(self._size)
        for source_index, name, columns in self._slots:
            if name in signatures_by_source[source_index]:
                packed[columns] = l2_normalize(signatures_by_source[source_index][name])
        return np.rint(INT8_SCALE * packed).astype(np.int8)

    def compare_signatures(
        self, models: np.ndarray, model_indices: np.ndarray, probe: np.ndarray, bands: np.ndarray
    ) -> np.ndarray:
        """Return each embedding's cosine similarity per trial, as an (n,) structured array.

        An embedding that several streams provide is averaged over the streams of the trial's band.
        """
        similarity = np.zeros(len(model_indices), [(name, float) for name in self._names])
        for band in np.unique(bands):
            is_band = bands == band
            for index, name in enumerate(self._names):
                masked_probe = probe * self._column_masks[band, index]
                products = compute_int8_dot_products(models, model_indices[is_band], masked_probe)
                source_count = max(self._source_counts[band, index], 1)
                similarity[name][is_band] = products / (source_count * INT8_SCALE**2)
        return similarity
