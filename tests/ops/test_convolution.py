import torch
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.ops.convolution import (
    causal_convolution,
    circular_convolution,
    reference_circular_convolution,
    reference_convolution,
)
from recbole_ext.ops.layout import Layout
from tests.support import assert_same_values_and_gradients, threads


@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=5),
    channels=st.sampled_from([1, 16, 37]),
    count=st.integers(1, 3),
    circular=st.booleans(),
)
def test_the_direct_sum_equals_the_transform(lengths, channels, count, circular):
    torch.manual_seed(0)
    layout = Layout(lengths)
    with threads(count):
        assert_same_values_and_gradients(
            lambda *x: (circular_convolution if circular else causal_convolution)(*x, layout),
            lambda *x: (reference_circular_convolution if circular else reference_convolution)(*x, layout),
            [torch.randn(sum(lengths), channels), torch.randn(20, channels)],
        )
