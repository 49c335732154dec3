import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from recbole_ext.ops.feed_forward import feed_forward, reference_feed_forward
from recbole_ext.ops.layers import unit_vectors
from tests.support import assert_same_values_and_gradients, threads


@given(
    st.integers(256, 400), st.sampled_from([16, 48]), st.sampled_from([16, 32]), st.integers(1, 3), st.integers(1, 3)
)
def test_the_fused_feed_forward_is_the_reference(rows, width, out, experts, count):
    torch.manual_seed(rows)
    inner = experts * 64 * (1 + rows % 2)
    shapes = (rows, width), (inner, width), (inner,), (out, inner), (rows, experts)
    inputs = [torch.randn(shape) for shape in shapes]
    assert "Fused" in feed_forward(inputs[0].requires_grad_(), *inputs[1:]).grad_fn.name()
    with threads(count):
        assert_same_values_and_gradients(feed_forward, reference_feed_forward, inputs, tolerance=1e-5)


def test_unit_vectors_are_normalised_ones():
    x = torch.randn(5, 2, 7, generator=torch.Generator().manual_seed(0))
    assert_same_values_and_gradients(unit_vectors, lambda x: F.normalize(x, dim=-1), [x])
