import numpy as np
import pytest

from speakerid.scoring.normalization import Cohort, normalize_scores


class IdentityStream:
    """A stream whose models are their own scores."""

    def score(self, models, model_indices, probe):
        return models[model_indices]


@pytest.mark.parametrize(
    ("norm", "expected"), [("z", 2), ("t", 1), ("s", 1.5), ("adaptive-s", 1.5)]
)
def test_normalization_of_a_worked_case(norm, expected):
    # Z-norm gives (5 - 1) / 2, and T-norm (5 - 2) / 3.
    model_moments, probe_moments = np.array([[1, 2]]), np.array([2, 3])
    z_weight = Cohort(norm, np.zeros((20, 1))).z_weight
    assert normalize_scores(np.array([5.0]), model_moments, probe_moments, z_weight) == [expected]


@pytest.mark.parametrize(("norm", "first_used"), [("s", 0), ("adaptive-s", 700)])
def test_only_adaptive_normalization_selects_the_highest_scores(norm, first_used):
    scores = np.arange(1000.0)
    moments = Cohort(norm, scores).compute_probe_moments(IdentityStream(), None)
    assert moments == pytest.approx((scores[first_used:].mean(), scores[first_used:].std()))
