import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from recbole_ext.ops.pareto import min_norm_weights, penalty_weight, penalty_weight_on_device, preference_constraints

COSINES = st.floats(-0.99, 0.99)


@pytest.mark.parametrize(("cosine", "weight"), [(-0.5, 0.8), (0, 0.5), (0.5, 0), (0.9, -8 / 11)])
def test_the_default_step(cosine, weight):
    assert penalty_weight(cosine, preference_constraints((7, 0.05), 2, 2)) == pytest.approx(weight, abs=1e-6)


@given(cosine=COSINES, ratio=st.floats(0, 0.99))
def test_the_default_step_has_a_closed_form(cosine, ratio):
    constraints = preference_constraints((1, ratio), 2, 2)
    assert penalty_weight(cosine, constraints) == pytest.approx((1 - 2 * cosine) / (2 - cosine), abs=1e-6)


@given(cosine=COSINES)
def test_with_no_constraint_the_weight_is_one(cosine):
    assert penalty_weight(cosine, np.empty((0, 2))) == pytest.approx(1)


@pytest.mark.parametrize(("ratio", "weight"), [(0.15, 0.04), (0.17, 1), (0.5, 1), (0.52, 4.1)])
def test_the_papers_preference_makes_the_weight_jump(ratio, weight):
    assert penalty_weight(0, preference_constraints((1, ratio), 5, 1)) == pytest.approx(weight, rel=0.1)


@given(seed=st.integers(0, 10_000), rows=st.integers(2, 6), width=st.integers(1, 6))
def test_the_solver_is_optimal_and_agrees_with_scipy(seed, rows, width):
    vectors = np.random.default_rng(seed).normal(size=(rows, width)) + 1
    gram = vectors @ vectors.T
    weights, tolerance = min_norm_weights(gram), 0.01 * gram.max()
    assert weights.min() >= 0 and weights.sum() == pytest.approx(1)
    assert (gram @ weights).min() >= weights @ gram @ weights - tolerance
    simplex = {"bounds": [(0, 1)] * rows, "constraints": {"type": "eq", "fun": lambda b: b.sum() - 1}}
    best = minimize(lambda b: b @ gram @ b, np.full(rows, 1 / rows), **simplex).fun
    assert weights @ gram @ weights == pytest.approx(best, abs=tolerance / 4)


def test_two_gradients_give_mgdas_closed_form():
    a, b = np.array([3.0, 1.0]), np.array([-1.0, 0.5])
    assert min_norm_weights(np.stack([a, b]) @ np.stack([a, b]).T)[0] == pytest.approx(
        (b - a) @ b / ((a - b) @ (a - b))
    )
    assert min_norm_weights(np.ones((2, 2))).sum() == 1


@given(
    cosine=COSINES, ratio=st.floats(0.001, 3), count=st.integers(1, 12), index=st.integers(0, 12), mgda=st.booleans()
)
def test_the_weight_on_the_device_is_the_solvers(cosine, ratio, count, index, mgda):
    losses, chosen = (1.0, ratio), min(index, count)
    expected = penalty_weight(cosine, np.empty((0, 2)) if mgda else preference_constraints(losses, count, chosen))
    found = penalty_weight_on_device(torch.tensor(cosine), None if mgda else torch.tensor(losses), count, chosen)
    assert found.nan_to_num(0).clamp(0, 1).item() == pytest.approx(np.clip(expected or 0, 0, 1), abs=1e-4)
