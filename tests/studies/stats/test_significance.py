import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from recbole_ext.ctr.cases import auc_by_case
from recbole_ext.significance import by_unit, estimate, holm


@given(st.integers(2, 60), st.integers(0, 999))
def test_one_seed_is_scipys_paired_t_test(units, seed):
    ours, theirs = np.random.default_rng(seed).random((2, 1, units))
    found, expected = estimate(ours, theirs), scipy.stats.ttest_rel(ours[0], theirs[0])
    assert (found.p_value, *found.interval) == pytest.approx((expected.pvalue, *expected.confidence_interval()))
    assert estimate(ours).interval == pytest.approx(scipy.stats.ttest_1samp(ours[0], 0).confidence_interval())
    assert not found.covers_seeds


def test_when_only_seeds_vary_it_is_scipys_welch_test():
    ours, theirs = np.array([0.3, 0.5, 0.45]), np.array([0.1, 0.2, 0.15, 0.4])
    found = estimate(*(np.tile(side[:, None], 50) for side in (ours, theirs)))
    expected = scipy.stats.ttest_ind(ours, theirs, equal_var=False)
    assert (found.p_value, *found.interval) == pytest.approx((expected.pvalue, *expected.confidence_interval()))


def test_identical_scores_and_a_single_user_prove_nothing():
    scores = np.random.default_rng(0).random((3, 9))
    assert estimate(scores, scores).p_value == estimate(scores[:1], scores[:1]).p_value == 1
    assert (estimate(scores[:, :1], 0 * scores[:, :1]).interval, estimate(scores[:, :1]).p_value) == (None, 1)


def test_clients_that_share_one_model_prove_nothing():
    found = estimate(np.full((1, 40), 80.01), np.full((1, 40), 80.0))
    assert (found.interval, found.p_value) == (None, 1)


def test_holms_steps():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6]) and holm([]) == []


@given(st.integers(0, 999))
def test_auc_has_delongs_variance(seed):
    generator = np.random.default_rng(seed)
    labels, chances = np.arange(400) % 4 == 0, generator.random(400).round(1)
    values, pairs = auc_by_case(chances, labels), (np.sign(chances[labels, None] - chances[~labels]) + 1) / 2
    assert values.mean() == pytest.approx(roc_auc_score(labels, chances))
    assert values.var() / 400 == pytest.approx(pairs.mean(1).var() / 100 + pairs.mean(0).var() / 300)


def simulated(generator, seeds, seed_spread, gain=0.0, users=300, cases=1):
    """NDCG-like scores of two variants: mostly zero, with easy and hard users, tastes that differ, and lucky seeds."""
    ease, units = generator.normal(-1.5, 1, users).repeat(cases), np.arange(users).repeat(cases)
    sides = []
    for shift in (gain, 0):
        logits = ease + generator.normal(shift, 0.7, users).repeat(cases) + generator.normal(0, seed_spread, (seeds, 1))
        hits = (logits + generator.logistic(size=logits.shape) > 0) / np.log2(generator.integers(2, 12, logits.shape))
        sides.append(np.stack([by_unit(row, units) for row in hits]))
    return sides


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seeds", "seed_spread", "cases"),
    [(1, 0, 1), (1, 0, 8), (2, 0.3, 1), (3, 0, 1), (3, 0.2, 1), (3, 1, 1), (5, 0.3, 1)],
)
def test_with_no_true_difference_at_most_about_one_in_twenty_is_significant(seeds, seed_spread, cases):
    generator = np.random.default_rng(0)
    found = [estimate(*simulated(generator, seeds, seed_spread, cases=cases)).p_value < 0.05 for _ in range(1000)]
    assert np.mean(found) < 0.065


def test_a_true_difference_is_found_and_ignoring_seeds_would_find_false_ones():
    generator = np.random.default_rng(0)
    assert np.mean([estimate(*simulated(generator, 3, 0.05, gain=0.7)).p_value < 0.05 for _ in range(100)]) > 0.9
    pooled = ([side.mean(0, keepdims=True) for side in simulated(generator, 3, 1)] for _ in range(100))
    assert np.mean([estimate(*sides).p_value < 0.05 for sides in pooled]) > 0.4
