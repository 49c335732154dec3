import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.ops import softmax
from recbole_ext.ops.seen import Pairs
from tests.support import assert_same_values_and_gradients, threads


@given(
    rows=st.sampled_from([1, 5, 96, 97, 300]),
    items=st.sampled_from([1, 2, 48, 49, 500]),
    width=st.sampled_from([3, 16, 70]),
    scale=st.sampled_from([0.01, 1.0, 10.0]),
    count=st.integers(1, 3),
)
def test_fused_loss_equals_the_reference(rows, items, width, scale, count):
    torch.manual_seed(0)
    targets, bias = torch.randint(items, (rows,)), torch.randn(items)
    bias[~torch.isin(torch.arange(items), targets) & (torch.rand(items) < 0.3)] = -torch.inf
    with threads(count):
        assert_same_values_and_gradients(
            lambda hidden, table: softmax.softmax_loss(hidden, table, targets, bias),
            lambda hidden, table: softmax.reference_softmax_loss(hidden, table, targets, bias),
            [torch.randn(rows, width) * scale, torch.randn(items, width)],
        )


def test_tiles_for_other_devices_equal_the_reference(monkeypatch):
    monkeypatch.setattr(softmax, "_TILE_ELEMENTS", 100)
    monkeypatch.setattr(softmax, "fused_tiles", softmax.torch_tiles)
    torch.manual_seed(0)
    targets, bias = torch.randint(30, (20,)), torch.randn(30)
    assert_same_values_and_gradients(
        lambda hidden, table: softmax.softmax_loss(hidden, table, targets, bias),
        lambda hidden, table: softmax.reference_softmax_loss(hidden, table, targets, bias),
        [torch.randn(20, 8), torch.randn(30, 8)],
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_item_vector_gives_a_bad_loss(bad):
    table = torch.ones(5, 4)
    table[3, 1] = bad
    assert not softmax.softmax_loss(torch.ones(2, 4), table, torch.tensor([0, 1]), torch.zeros(5)).isfinite()


def test_a_target_outside_the_table_is_refused():
    with pytest.raises(IndexError):
        softmax.softmax_loss(torch.ones(1, 4), torch.ones(5, 4), torch.tensor([5]), torch.zeros(5))


@pytest.mark.parametrize("items", [40, 3000])
def test_classes_of_a_fixed_number_are_those_of_the_plain_sample(items):
    torch.manual_seed(0)
    probabilities, targets = (
        softmax.inclusion_probabilities(torch.randint(50, (items,)), 30),
        torch.randint(items, (20,)),
    )
    torch.manual_seed(1)
    classes, _, bias = softmax.sample_classes(probabilities, targets)
    torch.manual_seed(1)
    fixed, places, fixed_bias = softmax.sample_fixed_classes(probabilities, targets, 30)
    assert len(fixed) == 1 + min(items, 93) and torch.equal(fixed[places], targets)
    assert torch.equal(fixed[fixed_bias.isfinite()], classes) and torch.equal(fixed_bias[fixed_bias.isfinite()], bias)


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("most_targets", [1, 3])
def test_the_weighted_loss_of_baskets_agrees_with_its_reference(most_targets, extras, monkeypatch):
    monkeypatch.setattr(softmax, "_FUSED_FROM", 0)
    torch.manual_seed(0)
    rows = torch.arange(210).repeat_interleave(torch.randint(1, most_targets + 1, (210,)))
    targets, weights, groups = torch.randint(1, 130, rows.shape), torch.rand(len(rows)), torch.randint(5, (210,))
    bias, cells = torch.randn(130).index_fill(0, torch.tensor(0), -torch.inf), (torch.rand(210, 130) < 0.2).nonzero().T
    pairs = Pairs(*(x.int().contiguous().numpy() for x in (*cells, torch.randint(4, cells[0].shape))))

    def loss_by(form):
        def loss(hidden, table, amounts, terms):
            more = (softmax.Offsets(pairs, amounts), softmax.GroupBias(terms, groups)) if extras else (None, None)
            return form(hidden, table, rows, targets, weights, bias, *more) + 0 * (amounts.sum() + terms.sum())

        return loss

    inputs = [torch.randn(shape) for shape in ((210, 20), (130, 20), (4,), (5, 130))]
    forms = softmax.weighted_softmax_loss, softmax.reference_weighted_loss
    assert_same_values_and_gradients(*map(loss_by, forms), inputs)
