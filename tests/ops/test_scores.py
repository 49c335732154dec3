import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.ops.scores import ItemTable, best_items, count_ahead, reference_best_items, reference_count_ahead
from tests.support import threads


@pytest.mark.slow
@given(rows=st.integers(1, 120), items=st.integers(1, 300), width=st.integers(1, 70), count=st.integers(1, 3))
def test_scores_and_counts_equal_pytorch(rows, items, width, count):
    torch.manual_seed(0)
    states, table = torch.randn(rows, width), ItemTable(torch.randn(items, width))
    with threads(count):
        scores = table(states)
        torch.testing.assert_close(scores, states @ table.vectors.T, atol=1e-4, rtol=1e-4)
        cells, counted = (torch.randint(rows, (37,)), torch.randint(items, (37,))), torch.rand(items) < 0.8
        assert torch.equal(table.at(states, *cells), scores[cells])
        table = ItemTable(table.vectors[torch.randint(min(items, 9), (items,))])  # Many items tie.
        scores, lasts = table(states), torch.randint(items + 1, (rows,))
        limits, places = scores[:, :1], torch.arange(items)
        ahead = (scores > limits) | ((scores == limits) & (places <= lasts[:, None]))
        assert torch.equal(table.count_ahead(states, limits[:, 0], lasts, counted), (ahead & counted).sum(1))
        for form in (count_ahead, reference_count_ahead):
            assert torch.equal(form(scores, cells[0], limits[cells[0], 0], lasts[cells[0]]), ahead.sum(1)[cells[0]])


def test_equal_items_tie_exactly():
    scores = ItemTable(torch.randn(1, 64).repeat(1000, 1))(torch.randn(7, 64))
    assert (scores == scores[:, :1]).all()


@given(rows=st.integers(1, 5), items=st.integers(1, 400), k=st.integers(1, 130), count=st.integers(1, 3))
def test_the_best_items_are_pytorchs(rows, items, k, count):
    torch.manual_seed(items)
    scores = torch.randn(rows, items + 3).masked_fill(torch.rand(rows, items + 3) < 0.3, -torch.inf)[:, :items]
    with threads(count):
        for own in (scores, scores.round()):
            assert all(map(torch.equal, best_items(own, k), reference_best_items(own, k)))


def test_equal_scores_are_listed_by_index():
    for form in (best_items, reference_best_items):
        assert form(torch.tensor([[-torch.inf, 1, 2, 1, 2, 1]]), 4)[1].tolist() == [[2, 4, 1, 3]]
