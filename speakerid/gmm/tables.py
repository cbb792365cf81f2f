"""A mixture's parameters in the memory layout of the compiled kernels."""

import math
from typing import NamedTuple

import numpy as np

from speakerid.kernels.jit import compiled
from speakerid.kernels.memory import allocate_aligned
from speakerid.kernels.simd import VECTOR_BYTES

# Beyond this many standard deviations from the centre, expanded squares lose too much precision.
MAX_SHIFT = 1_000
SYMMETRY_TOLERANCE = 1e-4


class Tables(NamedTuple):
    """Precomputed parameters of K components in D dimensions, all of one dtype.

    The score of component k, ``log2(weight * density)``, is
    ``constants[k] - |scales[k] @ (frame - centre) + shifts[k]|**2``. Base 2 makes exponentials
    cheapest. W is D rounded up to a whole number of SIMD vectors; the padding is zero.

    Attributes
    ----------
    centre
        Shape (1, W). Subtracted from every frame.
    means
        Shape (K, W), relative to `centre`.
    scales
        Diagonals of shape (K, W), or lower triangular matrices of shape (K, D, D).
    shifts
        Shape (K, D).
    constants
        Shape (K,).
    """

    centre: np.ndarray
    means: np.ndarray
    scales: np.ndarray
    shifts: np.ndarray
    constants: np.ndarray

    @classmethod
    def from_parameters(
        cls, centre: np.ndarray, means: np.ndarray, whiteners: np.ndarray, log_peaks: np.ndarray
    ) -> Tables:
        """Build tables in the dtype of `centre` from the `Mixture` attributes of these names."""
        dtype = centre.dtype
        centred_means = means - centre
        scales = whiteners / math.sqrt(2 * math.log(2))
        if scales.ndim == 2:
            shifts = -scales * centred_means
            scales = _pad_rows(scales, dtype)
        else:
            shifts = -np.matvec(scales, centred_means)
        padded_rows = _pad_rows(np.concatenate([centre[None], centred_means]), dtype)
        padded_centre, padded_means = padded_rows[:1], padded_rows[1:]
        constants = log_peaks / math.log(2)
        return cls(
            padded_centre, padded_means, scales, shifts.astype(dtype), constants.astype(dtype)
        )

    @property
    def is_well_conditioned(self) -> bool:
        """Whether all means are within `MAX_SHIFT` standard deviations of the centre."""
        return bool(np.abs(self.shifts).max() < MAX_SHIFT)

    def convert_frames(self, frames: np.ndarray) -> np.ndarray:
        """Return `frames` as a read-only, C-contiguous array in the dtype of the tables.

        With one array type, numba compiles each kernel only once for each dtype.
        """
        view = np.ascontiguousarray(frames, self.centre.dtype).view()
        view.setflags(write=False)
        return view


def _pad_rows(matrix: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Copy `matrix` to aligned memory, with each row zero-padded to whole SIMD vectors."""
    row_count, column_count = matrix.shape
    lane_count = VECTOR_BYTES // dtype.itemsize
    padded = allocate_aligned(row_count, column_count + -column_count % lane_count, dtype)
    padded[:, :column_count] = matrix
    return padded


@compiled
def invert_cholesky(covariances: np.ndarray, inverses: np.ndarray) -> bool:
    """Compute the inverse of each covariance matrix's lower Cholesky factor.

    Unlike LAPACK's general inverse, this stays accurate for features of very different scales.

    Parameters
    ----------
    covariances
        Shape (K, D, D).
    inverses
        Output of shape (K, D, D), initially zero.

    Returns
    -------
    bool
        False if a matrix is not symmetric and positive definite.
    """
    n_features = covariances.shape[1]
    factor = np.empty((n_features, n_features))
    for component_index in range(len(covariances)):
        matrix, inverse = covariances[component_index], inverses[component_index]
        for row in range(n_features):
            for column in range(row + 1):
                residual = matrix[row, column]
                tolerance = SYMMETRY_TOLERANCE * math.sqrt(
                    matrix[row, row] * matrix[column, column]
                )
                if abs(residual - matrix[column, row]) > tolerance:
                    return False
                for inner_index in range(column):
                    residual -= factor[row, inner_index] * factor[column, inner_index]
                factor[row, column] = (
                    residual * inverse[column, column] if column < row else math.sqrt(residual)
                )
            if not factor[row, row] > 0:
                return False
            inverse[row, row] = 1 / factor[row, row]
            for column in range(row):
                multiplier = factor[row, column] * inverse[row, row]
                for inner_index in range(column + 1):
                    inverse[row, inner_index] -= multiplier * inverse[column, inner_index]
    return True
