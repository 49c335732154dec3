import pytest
import torch

from recbole_ext.ops.dropout import dropout, keyed_dropout, reference_keyed_dropout
from tests.support import assert_same_values_and_gradients, threads


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_has_the_law_of_pytorchs(p):
    torch.manual_seed(0)
    x = torch.ones(4000, 64, requires_grad=True)
    y, again = dropout(x, p), dropout(x, p)
    torch.testing.assert_close(y.unique(), torch.nn.functional.dropout(x, p).unique())
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    dropped = (y == 0).float()
    assert (dropped.mean(0) - p).abs().max() < 0.035
    assert abs(dropped.mean() - p) < 0.004
    for other in (dropped.roll(1, 0), dropped.roll(1, 1), (again == 0).float()):
        assert abs((dropped * other).mean() - p * p) < 0.005


def test_the_mask_follows_the_seed_and_not_the_threads():
    masks = []
    for count in (1, 3):
        torch.manual_seed(1)
        with threads(count):
            masks.append(dropout(torch.ones(1000), 0.5))
    assert torch.equal(*masks)


@pytest.mark.parametrize("shape", [(3, 5, 7), (3, 65, 48)])
def test_keyed_masks_are_the_same_on_every_device(shape):
    keys = torch.tensor([5, 2**61 + 12345, 2**40 - 1])
    assert_same_values_and_gradients(
        lambda x: keyed_dropout(x, keys, 3, 0.3),
        lambda x: reference_keyed_dropout(x, keys, 3, 0.3),
        [torch.randn(shape)],
    )
