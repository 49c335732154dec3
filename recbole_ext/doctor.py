"""What `recx doctor` reports."""

import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recbole_ext import machine
from recbole_ext.config.settings import data_folder
from recbole_ext.ops import short_sequences
from recbole_ext.ops.attention import packed_attention
from recbole_ext.ops.convolution import short_convolution
from recbole_ext.ops.cpu.kernel import threading_layer
from recbole_ext.ops.cpu.matmul import bf16_instructions
from recbole_ext.ops.dropout import dropout
from recbole_ext.ops.feed_forward import feed_forward
from recbole_ext.ops.layout import Layout
from recbole_ext.ops.linear import linear
from recbole_ext.ops.scan import scan_name, scan_problem, selective_scan
from recbole_ext.ops.scores import ItemTable, best_items
from recbole_ext.ops.softmax import softmax_loss
from recbole_ext.ops.transport import fused_plan
from recbole_ext.runs.environment import cuda_problem


def _agrees(function: Callable[..., Tensor], *inputs: Tensor) -> bool:
    """Whether its values and gradients are the same with the kernels and without them."""
    results = []
    for kernels in ("auto", "reference"):
        with machine.kernels_of({"kernels": kernels}), torch.random.fork_rng(devices=[]):
            value = function(*(x.requires_grad_() for x in inputs))
            results.append([value, *(torch.autograd.grad(value.square().sum(), inputs) if value.requires_grad else ())])
    return all((a - b).abs().max() <= 1e-3 * b.abs().max() for a, b in zip(*results, strict=True))


def _check_kernels(device: str) -> dict[str, bool]:
    """Each family of kernels, on inputs that are large enough to reach it."""
    generator, layout = torch.Generator().manual_seed(0), Layout([150, 150], device)

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator).to(device)

    x, table, heads, states = draw(300, 16), draw(64, 16), draw(300, 2, 16), draw(300, 4)
    targets, bias = torch.arange(300, device=device) % 64, draw(64)
    checks: dict[str, tuple[Any, ...]] = {
        "scan": (partial(selective_scan, layout=layout), x, draw(300, 16), -draw(16, 4), states, draw(300, 4)),
        "softmax_loss": (partial(softmax_loss, targets=targets, bias=bias), x, table),
        "linear": (linear, x, table, draw(64)),
        "feed_forward": (feed_forward, x, table, draw(64), draw(16, 64), draw(300, 1)),
        "attention": (partial(packed_attention, layout=layout, causal=True), heads, draw(300, 2, 16), draw(300, 2, 16)),
        "convolution": (partial(short_convolution, layout=layout), x, draw(4, 16)),
        "dropout": (partial(dropout, p=0.5 * (device == "cpu")), x),
        "short_attention": (partial(short_sequences.attention, p=0), draw(4, 8, 3, 2, 16)),
        "ranking": (lambda x, table: best_items(ItemTable(table.detach())(x.detach()), 5)[0], x, table),
        "sinkhorn": (lambda x, table: fused_plan(table.detach(), x.detach(), 5, 3), x, table),
    }
    return {name: _agrees(*check) for name, check in checks.items()}


def diagnose() -> dict[str, Any]:
    """Versions, hardware, and whether the kernels for this processor, and for a GPU, match their references."""
    problems = {index: cuda_problem(index) for index in range(torch.cuda.device_count())}
    gpus = [torch.cuda.get_device_name(index) for index, problem in problems.items() if not problem]
    unusable, on_gpu = [f"GPU {index}: {x}" for index, x in problems.items() if x], bool(problems) and not problems[0]
    checks = _check_kernels("cpu")
    if on_gpu:
        checks |= {f"cuda_{name}": agrees for name, agrees in _check_kernels("cuda").items()}
    return {
        "versions": machine.versions(),
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "numba_threading": threading_layer(),
        "memory_gb": machine.memory_gb(),
        "gpus": gpus,
        **({"unusable_gpus": unusable} if unusable else {}),
        "scan": scan_name(torch.device("cuda" if on_gpu else "cpu")),
        **({"mamba_ssm": problem} if on_gpu and (problem := scan_problem(torch.device("cuda"), "mamba-ssm")) else {}),
        "cpu_bf16": bf16_instructions() or "none",
        "data_path": str(data_folder(None)),
        "checks": checks,
    }
