import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.ops import attention
from recbole_ext.ops.attention import packed_attention, reference_attention
from recbole_ext.ops.layout import Layout
from tests.support import as_accelerator, assert_same_values_and_gradients


@given(lengths=st.lists(st.integers(1, 30), min_size=1, max_size=8), causal=st.booleans())
def test_bucketed_attention_equals_one_sequence_at_a_time(lengths, causal):
    torch.manual_seed(0)
    layout = Layout(lengths)
    assert_same_values_and_gradients(
        lambda *x: packed_attention(*x, layout, causal=causal),
        lambda *x: reference_attention(*x, layout, causal=causal),
        [torch.randn(sum(lengths), 2, 3) for _ in range(3)],
    )


@pytest.mark.parametrize("causal", [True, False])
def test_pytorchs_fused_attention_equals_the_explicit_form(monkeypatch, causal):
    as_accelerator(monkeypatch)
    layout, generator = Layout([3, 1, 9, 4]), torch.Generator().manual_seed(0)

    def attend(query, key, value, sides, maps):
        bias = [part @ part.mT for part in attention.heads_first(sides, layout)]
        return attention.bucketed_attention(query, key, value, layout, causal=causal, bias=bias, maps=maps)

    inputs = list(torch.randn(4, 17, 2, 5, generator=generator))
    assert_same_values_and_gradients(lambda *x: attend(*x, None), lambda *x: attend(*x, []), inputs)


@given(lengths=st.lists(st.integers(1, 90), min_size=1, max_size=30), causal=st.booleans())
def test_attention_in_shared_rows_equals_one_sequence_at_a_time(lengths, causal):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        as_accelerator(patch)
        layout = Layout(lengths)
        [bucket] = layout.for_attention.buckets
        assert bucket.real.shape[0] % 8 == bucket.real.shape[1] % 64 == 0 and bucket.real.sum() == sum(lengths)
        assert_same_values_and_gradients(
            lambda *x: packed_attention(*x, layout, causal=causal),
            lambda *x: reference_attention(*x, layout, causal=causal),
            [torch.randn(sum(lengths), 2, 3) for _ in range(3)],
        )
