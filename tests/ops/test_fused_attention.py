import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from recbole_ext.ops.attention import Cosines, bucketed_attention, packed_attention
from recbole_ext.ops.convolution import shifted_sum, short_convolution
from recbole_ext.ops.layout import Layout
from tests.support import assert_same_values_and_gradients, threads

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=5)


@given(LENGTHS, st.sampled_from([5, 16, 32]), st.sampled_from([-1, 0.0, 0.2]), st.integers(1, 2), st.integers(1, 3))
def test_the_kernel_with_cosines_is_attention_in_buckets(lengths, width, threshold, right_heads, count):
    """The reference runs in float64, which the kernel does not take."""
    torch.manual_seed(sum(lengths))
    layout, tokens = Layout(lengths), sum(lengths)
    sides = [F.normalize(torch.randn(tokens, heads, 20), dim=-1) for heads in (1, right_heads)]

    def attend(query, key, value, left, right, scales):
        return packed_attention(query, key, value, layout, causal=True, cosines=Cosines(left, right, threshold, scales))

    with threads(count):
        assert_same_values_and_gradients(
            attend, attend, [*torch.randn(3, tokens, 2, width), *sides, 3 * torch.randn(2)]
        )


@given(LENGTHS, st.sampled_from([0.2, 0.5]))
def test_the_kernel_drops_the_weights_that_the_buckets_drop(lengths, p):
    layout, results = Layout(lengths), []
    for attend in (packed_attention, bucketed_attention):
        torch.manual_seed(sum(lengths))
        inputs = torch.randn(3, sum(lengths), 2, 16, requires_grad=True)
        out = attend(*inputs, layout, causal=True, dropout=p)
        results.append([out, *torch.autograd.grad(out.sin().sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@given(LENGTHS, st.integers(1, 5), st.integers(1, 40))
def test_the_short_convolution_is_a_sum_of_shifted_copies(lengths, taps, channels):
    torch.manual_seed(taps)
    layout, inputs = Layout(lengths), [torch.randn(sum(lengths), channels), torch.randn(taps, channels)]
    assert_same_values_and_gradients(
        lambda *x: short_convolution(*x, layout), lambda *x: shifted_sum(*x, layout), inputs
    )
