"""What `recx doctor` reports."""

import platform
from typing import Any

import torch

from recbole_ext import machine
from recbole_ext.config.settings import data_folder
from recbole_ext.ops.cpu.kernel import threading_layer
from recbole_ext.ops.cpu.matmul import bf16_instructions
from recbole_ext.ops.layout import Layout
from recbole_ext.ops.scan import reference_scan, scan_name, scan_problem, selective_scan
from recbole_ext.ops.softmax import reference_softmax_loss, softmax_loss


def _agree(fast: Any, reference: Any, inputs: list[torch.Tensor], *constants: Any) -> bool:
    results = []
    for form in (fast, reference):
        value = form(*(x.requires_grad_() for x in inputs), *constants)
        results.append([value, *torch.autograd.grad(value.square().sum(), inputs)])
    return all(torch.allclose(a, b, rtol=1e-3, atol=1e-4) for a, b in zip(*results, strict=True))


def _check_kernels(device: str) -> dict[str, bool]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator).to(device)

    scan_inputs = [draw(9, 20), draw(9, 20), -draw(20, 4), draw(9, 4), draw(9, 4)]
    loss_inputs, targets = [draw(9, 20), draw(50, 20)], torch.arange(9, device=device)
    scan = _agree(selective_scan, reference_scan, scan_inputs, Layout([4, 5], device))
    return {"scan": scan, "softmax_loss": _agree(softmax_loss, reference_softmax_loss, loss_inputs, targets, draw(50))}


def diagnose() -> dict[str, Any]:
    """Versions, hardware, and whether the kernels for this processor, and for a GPU, match their references."""
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    checks = _check_kernels("cpu")
    if gpus:
        checks |= {f"cuda_{name}": agrees for name, agrees in _check_kernels("cuda").items()}
    return {
        "versions": machine.versions(),
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "numba_threading": threading_layer(),
        "memory_gb": machine.memory_gb(),
        "gpus": gpus,
        "scan": scan_name(torch.device("cuda" if gpus else "cpu")),
        **({"mamba_ssm": problem} if gpus and (problem := scan_problem(torch.device("cuda"), "mamba-ssm")) else {}),
        "cpu_bf16": bf16_instructions() or "none",
        "data_path": str(data_folder(None)),
        "checks": checks,
    }
