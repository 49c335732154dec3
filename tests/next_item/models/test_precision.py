"""Ops and models under bf16 autocast, and by an accelerator's paths."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as F

from recbole_ext.data.dataset import Split
from recbole_ext.next_item.batches import make_batch, one_pass_windows, prefixes
from recbole_ext.ops import softmax
from recbole_ext.ops.convolution import causal_convolution, circular_convolution
from recbole_ext.ops.layout import Layout
from recbole_ext.ops.scan import selective_scan
from tests.next_item.models.support import DATA, WITHOUT_WAITS, needs_gpu
from tests.support import as_accelerator, small_model

WITH_A_WAIT = [("AutoCDSRPlus", {"backbone": "BERT4Rec"})]
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def step(model, device, context):
    """The loss and all its gradients in one vector."""
    one_pass = model.causal or model.masks_items
    windows = one_pass_windows(DATA, 6) if one_pass else prefixes(DATA, DATA.targets(Split.TRAIN), 6)
    torch.manual_seed(0)
    with context:
        loss = model.batch_loss(make_batch(DATA, windows, torch.device(device), one_pass=one_pass))
    total = loss.total if loss.penalty is None else loss.total + loss.penalty
    gradients = torch.autograd.grad(total, [weight for weight in model.parameters() if weight.requires_grad])
    return total, torch.cat([gradient.flatten() for gradient in gradients])


@every_device
@pytest.mark.parametrize(("name", "switches"), WITHOUT_WAITS + WITH_A_WAIT, ids=str)
def test_a_step_in_bf16_is_close_to_float32(name, switches, device):
    model = small_model(name, DATA, initializer_range=0.1, **switches).to(device)
    model.apply(lambda module: setattr(module, "training", isinstance(module, torch.nn.GRU)))  # For cuDNN's backward.
    exact, exact_gradient = step(model, device, nullcontext())
    loss, gradient = step(model, device, torch.autocast(device, torch.bfloat16))
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(exact.item(), rel=0.02)
    assert 0 < (gradient - exact_gradient).norm() < 0.1 * exact_gradient.norm()
    assert step(model.train(), device, torch.autocast(device, torch.bfloat16))[1].isfinite().all()


@pytest.mark.parametrize(("name", "switches"), WITHOUT_WAITS + WITH_A_WAIT, ids=str)
def test_a_step_by_an_accelerators_paths_equals_the_cpus(name, switches, monkeypatch):
    model = small_model(name, DATA, initializer_range=0.1, **switches)
    expected = step(model, "cpu", nullcontext())
    as_accelerator(monkeypatch)
    torch.testing.assert_close(step(model, "cpu", nullcontext()), expected, atol=2e-5, rtol=1e-3)


@every_device
def test_scans_and_convolutions_stay_in_float32(device):
    torch.manual_seed(0)
    layout, (u, delta, b, c) = Layout([3, 6], device), torch.rand(4, 9, 4, device=device).bfloat16()
    cases = (selective_scan, [u, delta, -b[:4], b, c]), (causal_convolution, [u, b]), (circular_convolution, [u, b])
    for function, inputs in cases:
        with torch.autocast(device, torch.bfloat16):
            got = function(*inputs, layout)
        torch.testing.assert_close(got, function(*(x.float() for x in inputs), layout), rtol=0, atol=0)


@every_device
def test_the_tiled_loss_rounds_its_products_and_nothing_else(device, monkeypatch):
    """One row a tile. In bf16, a sum of 400 like terms would stall, and a bias near 100 would lose its fraction."""
    monkeypatch.setattr(softmax, "_TILE_ELEMENTS", 1)
    torch.manual_seed(0)
    leaves = [x.to(device).requires_grad_() for x in (1 + torch.rand(400, 8) / 4, torch.randn(6, 8) / 4)]
    targets, bias = torch.zeros(400, dtype=torch.long, device=device), 100 + torch.rand(6, device=device)
    bias[3] = -torch.inf
    with torch.autocast(device, torch.bfloat16):
        loss = softmax.softmax_loss(*leaves, targets, bias)
    hidden, table = (x.bfloat16() for x in leaves)
    torch.testing.assert_close(loss, F.cross_entropy((hidden @ table.T).float() + bias, targets), rtol=1e-4, atol=0)
    exact = torch.autograd.grad(softmax.reference_softmax_loss(*leaves, targets, bias), leaves)
    for got, expected in zip(torch.autograd.grad(loss, leaves), exact, strict=True):
        assert 0 < (got - expected).norm() < 0.01 * expected.norm()
