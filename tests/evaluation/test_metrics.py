import numpy as np
import pytest
from llreval.bayes_error_rate import default_error_rate, fast_Bayes_error_rate
from llreval.quick_eval import tarnon_2_eer_cllr_mincllr
from scipy.optimize import brentq
from scipy.special import logit
from sklearn.metrics import roc_curve

from speakerid.errors import SpeakerIdError
from speakerid.evaluation import metrics


@pytest.mark.parametrize(
    ("targets", "nontargets", "expected"),
    [
        ([0, 0, 0, 0], [0, 0, 0, 0], (0.5, 0.5, 1)),
        ([1, 3], [0, 2], (0.5, 0.25, 0.5)),
        ([1, 2, 2, 3], [0, 1, 2, 2], (0.375, 0.375, 0.75)),
        ([0], [1, 2], (1, 0.5, 1)),
        ([2, 3], [0, 1], (0, 0, 0)),
    ],
)
def test_metrics_match_worked_examples(targets, nontargets, expected):
    functions = metrics.eer, metrics.eer_rocch, metrics.min_dcf
    assert [function(targets, nontargets) for function in functions] == pytest.approx(expected)


@pytest.fixture(params=range(12))
def tied_scores(request):
    """Target and nontarget scores, rounded so that many are equal."""
    rng = np.random.default_rng(request.param)
    sizes, digits = rng.integers(20, 400, 2), request.param % 3
    return (
        rng.normal(mean, 2, size).round(digits) for mean, size in zip((2, -2), sizes, strict=True)
    )


def stack_scores_and_labels(targets, nontargets):
    return np.r_[targets, nontargets], np.repeat([1, 0], [len(targets), len(nontargets)])


def test_metrics_match_scikit_learn(tied_scores):
    targets, nontargets = tied_scores
    scores, labels = stack_scores_and_labels(targets, nontargets)
    false_accept, hit_rate, _ = roc_curve(labels, scores, drop_intermediate=False)
    eer = brentq(lambda x: 1 - x - np.interp(x, false_accept, hit_rate), 0, 1)
    assert metrics.eer(targets, nontargets) == pytest.approx(eer, abs=1e-9)
    cost = (10 * 0.05 * (1 - hit_rate) + 2 * 0.95 * false_accept).min() / 0.5
    actual = metrics.min_dcf(targets, nontargets, p_target=0.05, c_miss=10, c_fa=2)
    assert actual == pytest.approx(cost)
    for far in 0, 0.01, 0.2:
        miss = 1 - hit_rate[false_accept <= far].max()
        assert metrics.miss_at_far(targets, nontargets, far) == pytest.approx(miss)


def test_metrics_match_llreval(tied_scores):
    targets, nontargets = tied_scores
    actual = [f(targets, nontargets) for f in (metrics.eer_rocch, metrics.cllr, metrics.min_cllr)]
    assert actual == pytest.approx(tarnon_2_eer_cllr_mincllr(targets, nontargets), abs=1e-6)
    prior_log_odds = logit(np.array([0.2]))
    cost = fast_Bayes_error_rate(
        *stack_scores_and_labels(targets, nontargets), prior_log_odds
    ) / default_error_rate(prior_log_odds)
    assert metrics.act_dcf(targets, nontargets, p_target=0.2) == pytest.approx(cost[0])


def test_huge_llrs_do_not_overflow():
    assert metrics.cllr([-1e4], [-1e4]) == pytest.approx(1e4 / np.log(2) / 2)


def test_top_n_accuracy_counts_ties_as_errors():
    # The true model is first, second, and tied for first; the last test has no target.
    scores = np.array([[3, 1, 0], [3, 2, 1], [0, 1, 1], [9, 9, 9]])
    labels = np.eye(4, 3, dtype=bool)
    assert [metrics.compute_top_n_accuracy(scores, labels, n) for n in (1, 2)] == [1 / 3, 1]


@pytest.mark.parametrize(
    ("targets", "costs", "message"),
    [
        ([], {}, "0 targets"),
        ([np.nan], {}, "NaN"),
        ([1], {"p_target": 1}, "p_target is 1"),
        ([1], {"c_fa": 0}, "positive"),
        ([1], {"c_miss": 1e308}, "out of range"),
    ],
)
def test_invalid_input_raises(targets, costs, message):
    with pytest.raises(SpeakerIdError, match=message):
        metrics.min_dcf(targets, [0], **costs)
