"""The CPU's matrix product, in float32 and in bf16."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from recbole_ext.ops import softmax
from recbole_ext.ops.cpu import amx, matmul
from recbole_ext.ops.cpu.matmul import WINS_ALONE, bf16_instructions
from recbole_ext.ops.feed_forward import feed_forward
from recbole_ext.ops.linear import batched_linear, linear, reference_batched_linear
from recbole_ext.ops.precision import bf16_training
from recbole_ext.ops.scores import ItemTable
from recbole_ext.ops.seen import Pairs
from tests.support import CPU, assert_same_values_and_gradients, threads

WIDTHS = st.sampled_from([16, 48, 80, 96, 208])
needs_bf16 = pytest.mark.skipif(not bf16_instructions(), reason="needs a processor with bf16 instructions")


@given(st.sampled_from([256, 301]), WIDTHS, st.sampled_from([16, 21, 68, 112]), st.booleans(), st.integers(1, 3))
def test_linear_equals_pytorchs(rows, inputs, outputs, biased, count):
    torch.manual_seed(0)
    tensors = [torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)][: 2 + biased]
    with threads(count):
        assert_same_values_and_gradients(linear, F.linear, tensors)


@given(
    st.integers(1, 5),
    st.sampled_from([1, 7, 100]),
    WIDTHS,
    st.sampled_from(["own", "shared", "expanded"]),
    st.integers(1, 3),
)
def test_batched_linear_equals_the_reference(clients, rows, width, kind, count):
    torch.manual_seed(0)
    copies = clients if kind == "own" else 1

    def with_weights(form):
        return lambda x, *weights: form(
            x, *(w.expand(clients, *w.shape[1:]) if kind == "expanded" else w for w in weights)
        )

    tensors = [torch.randn(clients, rows, width), torch.randn(copies, 32, width), torch.randn(copies, 32)]
    with threads(count):
        assert_same_values_and_gradients(with_weights(batched_linear), with_weights(reference_batched_linear), tensors)


@needs_bf16
@given(st.sampled_from([288, 294, 304, 320, 346]), st.sampled_from([32, 64, 224]), st.sampled_from([32, 128, 160]))
def test_bf16_rounds_the_factors_and_nothing_else(rows, inputs, outputs):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, inputs, requires_grad=True), torch.randn(outputs, inputs)
    upstream = torch.randn(rows, outputs)
    with bf16_training(CPU, True):
        y = linear(x, weight.requires_grad_())
    a, b, c = (value.detach().bfloat16().float() for value in (x, weight, upstream))
    found = [y, *torch.autograd.grad(y, [x, weight], upstream)]
    torch.testing.assert_close(found, [a @ b.T, c @ b, c.T @ a], atol=1e-4, rtol=1e-4)


@needs_bf16
@given(st.sampled_from([256, 301]), WIDTHS, st.sampled_from([16, 21, 68, 112]), st.integers(1, 3))
def test_bf16_takes_any_shape(rows, inputs, outputs, count):
    """The factors are already rounded, so it does not matter which products are in bf16."""
    torch.manual_seed(0)
    shapes = (rows, inputs), (outputs, inputs), (outputs,), (rows, outputs)
    *tensors, upstream = (torch.randn(shape).bfloat16().float().requires_grad_() for shape in shapes)
    with threads(count), bf16_training(CPU, True):
        found, wanted = (
            [y := form(*tensors), *torch.autograd.grad(y, tensors, upstream)] for form in (linear, F.linear)
        )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_without_permission_for_amx_bf16_is_float32(monkeypatch):
    monkeypatch.setattr(matmul, "_HAS_AMX", True)
    monkeypatch.setattr(amx, "permitted", lambda: False)
    x, weight = torch.randn(288, 32), torch.randn(32, 32)
    with bf16_training(CPU, True):
        y = linear(x, weight)
    assert torch.equal(y, linear(x, weight))


def _loss(hidden, table, amounts):
    rows = torch.arange(len(hidden), dtype=torch.int32)
    pairs = Pairs(rows.numpy(), (rows * 7 % len(table)).numpy(), (rows % 3).numpy())
    targets, bias = rows.long() * 3 % len(table), torch.linspace(-1, 1, len(table))
    return softmax.softmax_loss(hidden, table, targets, bias, softmax.Offsets(pairs, amounts))


@needs_bf16
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (_loss, [(200, 64), (250, 64), (3,)]),
        (_loss, [(97, 96), (100, 96), (3,)]),
        (_loss, [(97, 48), (100, 48), (3,)]),
        (_loss, [(50, 17), (30, 17), (3,)]),
        (feed_forward, [(301, 32), (128, 32), (128,), (48, 128), (301, 2)]),
    ],
)
def test_kernels_in_bf16_are_close_to_float32(function, shapes):
    torch.manual_seed(0)
    inputs, results = [(torch.randn(shape) / 2).requires_grad_() for shape in shapes], []
    for enabled in (False, True):
        with threads(2), bf16_training(CPU, enabled):
            value = function(*inputs)
        results.append([value, *torch.autograd.grad(value.square().sum(), inputs)])
    for exact, rounded in zip(*results, strict=True):
        assert 0 < (rounded - exact).norm() < 0.01 * exact.norm()


@pytest.mark.slow
@pytest.mark.skipif(not WINS_ALONE, reason="needs a processor with AVX-512")
def test_the_kernels_for_a_processor_with_only_avx2(tmp_path):
    """This processor would never compile them, so Numba is told to."""
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "recbole_ext", "doctor", "--json"]
    checks = json.loads(subprocess.run(command, env=os.environ | target, capture_output=True).stdout)["checks"]
    compiled = {path.name.partition(".")[0] for path in tmp_path.rglob("*.nbi")}
    assert all(checks.values()) and {"scan", "attention", "softmax", "scores"} <= compiled and "linear" not in compiled


def test_shapes_that_do_not_match_never_reach_a_kernel():
    x, table = torch.ones(300, 32), torch.ones(64, 64)
    for call in (
        lambda: linear(x, table),
        lambda: linear(x, table[:, :32], table[0, :16]),
        lambda: batched_linear(x[None], table[None], None),
        lambda: batched_linear(x[None], table[None, :, :32], table[:1, :16]),
        lambda: batched_linear(x.expand(3, -1, -1), table[None, :, :32], table[:2]),
        lambda: feed_forward(x, table[:, :32], table[0, :16], table[:32], x[:, :1]),
        lambda: feed_forward(x, table[:, :32], table[0], table[:32], x[:9, :1]),
        lambda: softmax.softmax_loss(x, table[:, :32], torch.zeros(300, dtype=torch.long), table[0, :9]),
        lambda: feed_forward(x, table, table[0], table, x[:, :1]),
        lambda: softmax.softmax_loss(x, table, torch.zeros(300, dtype=torch.long), table[0]),
        lambda: ItemTable(table)(x),
    ):
        with pytest.raises((RuntimeError, ValueError), match=r"shape|size"):
            call()
