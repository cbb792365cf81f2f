"""Side information that a fusion computes only if its calibration uses it."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from speakerid.features.utterance import Utterance
from speakerid.scoring.stats import SpeakerStats
from speakerid.streams import Stream


class AuxiliaryFeatures:
    """Additional quality measures and signatures for a calibration. This base class has none.

    A signature is an auxiliary embedding. A high cosine similarity between the signatures of a
    model and a test indicates that they share a channel or a spoken text.

    Parameters
    ----------
    streams
        The fusion's streams.
    band_mask
        (2, n_streams) bool: whether each stream scores wideband and narrowband trials. The fusion
        uses `self.band_mask` to select the streams whose quality measures it averages.
    """

    measure_names: ClassVar[tuple[str, ...]] = ()
    signature_sizes: ClassVar[Mapping[str, int]] = {}

    def __init__(self, streams: Sequence[Stream], band_mask: np.ndarray) -> None:
        self.streams = streams
        self.band_mask = band_mask

    def analyze(self, utterance: Utterance) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        """Return the utterance's quality measures and its auxiliary embeddings, both by name."""
        return {}, {}

    def pack_signatures(self, stats: SpeakerStats, has_speech: Sequence[bool]) -> np.ndarray:
        """Quantize the auxiliary embeddings in `stats` and concatenate them as one int8 vector.

        `has_speech` tells, for each stream, whether it accumulated any frames.
        """
        return np.zeros(0, np.int8)

    def compare_signatures(
        self, models: np.ndarray, model_indices: np.ndarray, probe: np.ndarray, bands: np.ndarray
    ) -> np.ndarray:
        """Return the cosine similarities of the auxiliary embeddings of n trials.

        Parameters
        ----------
        models, probe
            (n_models, size) and (size,) int8, from `pack_signatures`.
        model_indices, bands
            (n,): the row of `models` and the band index of each trial.

        Returns
        -------
        np.ndarray
            (n,) structured array with one field for each auxiliary embedding.
        """
        return np.zeros(len(model_indices), np.dtype([]))
