"""Linear discriminant analysis (LDA) and probabilistic LDA (PLDA)."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
lazy from scipy.linalg import eigh

from speakerid.errors import require

# The shrinkage of the between-speaker variances towards their mean. With few training speakers,
# the smallest variances are underestimated.
SHRINKAGE = 0.3


@dataclass(frozen=True, eq=False)
class Plda:
    """Two-covariance PLDA (Ioffe, 2006), diagonalized by LDA.

    Attributes
    ----------
    mean
        (R,): the mean of the speakers' means.
    lda
        (R, D): projects to a space in which the within-speaker covariance is the identity.
    between
        (D,): the between-speaker variances in that space.
    """

    mean: np.ndarray
    lda: np.ndarray
    between: np.ndarray

    def __post_init__(self) -> None:
        expected_shape = self.mean.shape + self.between.shape
        require(
            self.lda.ndim == 2 and self.lda.shape == expected_shape,
            f"plda.lda has shape {self.lda.shape}; expected the matrix shape {expected_shape}",
        )
        require(
            (self.between >= 0).all(),
            f"plda.between has a negative variance, {self.between.min(initial=0)}; "
            "expected values of at least 0",
        )

    @classmethod
    def train(cls, batches: Iterable[tuple[np.ndarray, np.ndarray]], dimensions: int) -> Plda:
        """Estimate the model from batches of (n, R) vectors and their (n,) speaker labels.

        LDA keeps the `dimensions` directions with the largest between-speaker variance.
        """
        counts, speaker_means, scatter = _accumulate_speaker_statistics(batches)
        within_covariance = scatter - (counts * speaker_means.T) @ speaker_means
        within_covariance /= max(counts.sum() - len(counts), 1)
        ridge = 1e-3 * np.trace(within_covariance) / len(within_covariance) + 1e-9
        within_covariance += ridge * np.eye(len(within_covariance))

        mean = speaker_means.mean(axis=0)
        deviations = speaker_means - mean
        between_covariance = deviations.T @ deviations / len(deviations)
        eigenvalues, eigenvectors = eigh(between_covariance, within_covariance)
        variances = eigenvalues.clip(0)[::-1][:dimensions]
        shrunk_variances = (1 - SHRINKAGE) * variances + SHRINKAGE * variances.mean()
        return cls(mean, eigenvectors[:, ::-1][:, :dimensions].copy(), shrunk_variances)

    def project(self, vectors: np.ndarray) -> np.ndarray:
        """Centre (..., R) vectors and project them to (..., D)."""
        return (vectors - self.mean) @ self.lda

    def compute_llrs(self, models: np.ndarray, probe: np.ndarray) -> np.ndarray:
        """Return the same-speaker LLRs of projected (..., D) models against a (D,) probe."""
        total_variance = 1 + self.between
        gain = self.between / total_variance
        # Both terms are -2 times a Gaussian log density, up to a shared constant.
        target_deviance = (probe - gain * models) ** 2 / (1 + gain) + np.log(1 + gain)
        nontarget_deviance = probe**2 / total_variance + np.log(total_variance)
        return (nontarget_deviance - target_deviance).sum(axis=-1) / 2


def _accumulate_speaker_statistics(
    batches: Iterable[tuple[np.ndarray, np.ndarray]],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (S,) vector counts and (S, R) means of S speakers, and the (R, R) scatter."""
    counts_and_sums: dict[int, np.ndarray] = {}
    scatter = np.zeros(())
    for vectors, labels in batches:
        # The sum of the leading column of ones is the vector count.
        augmented = np.column_stack([np.ones(len(vectors)), vectors])
        scatter = scatter + augmented[:, 1:].T @ augmented[:, 1:]
        for label in np.unique(labels):
            batch_sum = augmented[labels == label].sum(axis=0)
            counts_and_sums[label] = counts_and_sums.get(label, 0) + batch_sum
    totals = np.stack(list(counts_and_sums.values()))
    return totals[:, 0], totals[:, 1:] / totals[:, :1], scatter
