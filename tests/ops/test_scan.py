import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.ops.layout import Layout
from recbole_ext.ops.scan import reference_scan, selective_scan
from tests.support import assert_same_values_and_gradients, threads


def inputs(tokens, channels, states, step=1.0, seed=0):
    torch.manual_seed(seed)
    u, b, c = torch.randn(tokens, channels), torch.randn(tokens, states), torch.randn(tokens, states)
    return [u, torch.rand(tokens, channels) * step, -torch.rand(channels, states) * 8, b, c]


@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=6),
    channels=st.sampled_from([1, 7, 16, 40]),
    states=st.sampled_from([1, 5, 32]),
    step=st.sampled_from([1e-3, 1.0, 200.0]),
    count=st.integers(1, 3),
)
def test_fused_scan_equals_the_reference(lengths, channels, states, step, count):
    layout = Layout(lengths)
    with threads(count):
        assert_same_values_and_gradients(
            lambda *x: selective_scan(*x, layout),
            lambda *x: reference_scan(*x, layout),
            inputs(sum(lengths), channels, states, step),
        )


def test_error_does_not_build_up_over_a_long_slow_sequence():
    layout = Layout([1000])
    assert_same_values_and_gradients(
        lambda *x: selective_scan(*x, layout),
        lambda *x: reference_scan(*x, layout),
        inputs(1000, 16, 4, 1e-3),
    )


def test_reference_by_hand_with_a_fresh_state_for_each_sequence():
    ones = torch.ones(4, 1)
    y = reference_scan(ones, ones, torch.tensor([[-math.log(2)]]), ones, 2 * ones, Layout([1, 3]))
    torch.testing.assert_close(y[:, 0], torch.tensor([2.0, 2.0, 3.0, 3.5]))


def test_nan_is_passed_on():
    x = inputs(3, 16, 2)
    x[2][0, 0] = torch.nan
    assert selective_scan(*x, Layout([3]))[:, 0].isnan().all()


def test_a_gradient_that_decays_is_right_and_leaves_the_processors_rounding_alone():
    layout = Layout([60])
    assert_same_values_and_gradients(
        lambda *x: selective_scan(*x, layout)[-1], lambda *x: reference_scan(*x, layout)[-1], inputs(60, 16, 5)
    )
    assert (torch.tensor(1e-30) * 1e-10).item() > 0
