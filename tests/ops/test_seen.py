"""The seen items of each place, their offsets in the loss, and the loss over a target's own negatives."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.ops import softmax
from recbole_ext.ops.seen import AGES, COUNTS, Pairs, Repeats
from tests.support import assert_same_values_and_gradients, threads


@given(st.lists(st.lists(st.integers(0, 6), min_size=1, max_size=70), min_size=1, max_size=4))
def test_pairs_have_each_earlier_item_once_with_its_age_and_count(sequences):
    items, offsets = np.concatenate(sequences), np.cumsum([0, *map(len, sequences)])
    firsts, ends = np.repeat(offsets[:-1], np.diff(offsets)), np.arange(len(items)) + 1
    expected = set()
    for row, (first, end) in enumerate(zip(firsts, ends, strict=True)):
        past = items[first:end].tolist()[::-1]
        for item in set(past) - {0}:
            age, count = (past.index(item) + 1).bit_length() - 1, past.count(item).bit_length() - 1
            expected.add((row, item - 1, min(age, AGES - 1) * COUNTS + min(count, COUNTS - 1)))
    found = list(zip(*Repeats(items, offsets).pairs(firsts, ends, np.arange(7) - 1), strict=True))
    assert set(found) == expected and len(found) == len(expected)


@pytest.mark.parametrize("tiles", ["fused_tiles", "torch_tiles"])
@given(rows=st.sampled_from([1, 97, 300]), items=st.sampled_from([2, 49, 200]), size=st.sampled_from([0.1, 30]))
def test_offsets_in_the_loss_equal_the_reference(tiles, rows, items, size):
    torch.manual_seed(0)
    targets, bias = torch.randint(items, (rows,)), torch.randn(items)
    cells = np.nonzero((torch.rand(rows, items) < 0.3).numpy())
    pairs = Pairs(*np.array([*cells, (cells[0] + cells[1]) % 5], np.int32))

    def form(loss):
        return lambda hidden, table, amounts: loss(hidden, table, targets, bias, softmax.Offsets(pairs, amounts))

    with threads(2), pytest.MonkeyPatch.context() as patch:
        patch.setattr(softmax, "_TILE_ELEMENTS", 5000)
        patch.setattr(softmax, "fused_tiles", getattr(softmax, tiles))
        inputs = [torch.randn(rows, 8), torch.randn(items, 8), size * torch.randn(5)]
        assert_same_values_and_gradients(form(softmax.softmax_loss), form(softmax.reference_softmax_loss), inputs)


@given(rows=st.integers(1, 40), width=st.sampled_from([3, 64]), skip_hits=st.booleans())
def test_the_loss_over_own_negatives_equals_the_reference(rows, width, skip_hits):
    torch.manual_seed(0)
    candidates = torch.randint(9, (rows, 6))
    with threads(2):
        assert_same_values_and_gradients(
            lambda hidden, table: softmax.candidate_loss(hidden, table, candidates, skip_hits),
            lambda hidden, table: softmax.reference_candidate_loss(hidden, table, candidates, skip_hits),
            [torch.randn(rows, width), torch.randn(9, width)],
        )
