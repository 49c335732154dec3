import torch
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.ops.scores import count_at_least, table_product
from tests.support import threads


@given(rows=st.integers(1, 20), items=st.integers(1, 300), width=st.integers(1, 70), count=st.integers(1, 3))
def test_scores_and_counts_equal_pytorch(rows, items, width, count):
    torch.manual_seed(0)
    states, table = torch.randn(rows, width), torch.randn(items, width)
    with threads(count):
        scores = table_product(table)(states)
        torch.testing.assert_close(scores, states @ table.T, atol=1e-4, rtol=1e-4)
        scores = scores.round()
        assert torch.equal(count_at_least(scores[:, 1:], scores[:, :1]), (scores[:, 1:] >= scores[:, :1]).sum(1))


def test_equal_items_tie_exactly():
    scores = table_product(torch.randn(1, 64).repeat(1000, 1))(torch.randn(7, 64))
    assert (scores == scores[:, :1]).all()
