"""The interface of a stream, and vector operations that streams share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

import numpy as np

from speakerid.formats.records import Part
from speakerid.kernels import simd
from speakerid.kernels.jit import compiled


class Stream[S](Protocol):
    """A subsystem that scores trials. `S` is the type of its statistics, which add with ``+``.

    To be loaded from a model file, a stream must be listed in `STREAMS`.
    """

    record: ClassVar[Any]
    """The `Part` subclass that serializes the stream. Its tag identifies the stream type."""

    @property
    def is_symmetric(self) -> bool:
        """Whether `probe` equals `model`, so that two models can be scored against each other."""

    @property
    def empty(self) -> S:
        """The zero statistics: the identity element of ``+``."""

    def accumulate(self, utterance: Any, *, probe_only: bool = False) -> S:
        """Return the statistics of an `Utterance`.

        With `probe_only`, the statistics that only `model` requires may be omitted.
        """

    def model(self, stats: S) -> np.ndarray:
        """Return the speaker model, as an array of constant shape and dtype."""

    def probe(self, stats: S) -> np.ndarray:
        """Return the representation of a test utterance."""

    def score(self, models: np.ndarray, which: np.ndarray, probe: np.ndarray) -> np.ndarray:
        """Return the (n,) raw scores of one probe against n speaker models.

        `which` holds the n row indices into `models`. Higher scores indicate a target trial.
        """

    def embed(self, stats: S) -> np.ndarray:
        """Return an embedding of unit length, for cosine scoring."""

    def quality(self, stats: S) -> dict[str, float]:
        """Return quality measures for calibration, by name."""

    def signatures(self, stats: S) -> dict[str, np.ndarray]:
        """Return auxiliary embeddings of the channel, by name, for format 2 calibrations."""

    def pack(self, stats: S) -> dict[str, np.ndarray]:
        """Return the arrays of `stats` that `model` requires, for storage in a database."""

    def unpack(self, arrays: Mapping[str, np.ndarray]) -> S:
        """Rebuild the statistics from the arrays that `pack` returns."""

    def store(self) -> Part:
        """Return the stream's record for a model file."""


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale (..., D) vectors to unit length. A zero vector stays zero."""
    return vectors / (np.sqrt(np.vecdot(vectors, vectors))[..., None] + 1e-30)


def compute_int8_dot_products(
    models: np.ndarray, model_indices: np.ndarray, probe: np.ndarray
) -> np.ndarray:
    """Return ``models[model_indices] @ probe`` exactly, as float64, without copying the rows.

    Parameters
    ----------
    models
        (n_models, D) int8.
    probe
        (D,) int8.
    """
    products = np.zeros(len(model_indices))
    probe_row = np.ascontiguousarray(probe)[None]
    _fill_dot_products(np.ascontiguousarray(models), model_indices, probe_row, products)
    return products


@compiled
def _fill_dot_products(
    models: np.ndarray, model_indices: np.ndarray, probe: np.ndarray, products: np.ndarray
) -> None:
    """Write ``models[model_indices] @ probe[0]`` to `products`, with SIMD instructions.

    `models` is (n_models, D) int8, `probe` is (1, D) int8, and `products` is (n_trials,) float64.
    """
    dimension = probe.shape[1]
    simd_length = dimension - dimension % simd.VECTOR_BYTES
    for trial in range(len(model_indices)):
        row = model_indices[trial]
        next_row = model_indices[min(trial + 1, len(model_indices) - 1)]
        dot_product = 0
        for column in range(0, simd_length, simd.VECTOR_BYTES):
            simd.prefetch(models, next_row, column)  # A cohort is larger than the L2 cache.
            dot_product += simd.dot_int8(
                simd.load(models, row, column), simd.load(probe, 0, column)
            )
        # Unsigned indices and an int32 sum let the compiler vectorize the remaining columns.
        remainder = np.int32(0)
        for index in range(np.uint64(simd_length), np.uint64(dimension)):
            product = np.int32(models[np.uint64(row), index]) * np.int32(probe[0, index])
            remainder = np.int32(remainder + product)
        products[trial] = dot_product + remainder
