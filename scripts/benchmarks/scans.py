"""The selective scan, forward and backward, on 64 sequences of 50 tokens with 128 channels and 32 states."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from benchmarks.timing import seconds
from recbole_ext.ops.layout import Layout
from recbole_ext.ops.scan import reference_scan, selective_scan

SEQUENCES, LENGTH, CHANNELS, STATES = 64, 50, 128, 32


def parallel_scan(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, layout: Layout) -> Tensor:
    """mambapy's own method, which reads nothing of its block, with no skip connection."""
    from mambapy.mamba import MambaBlock

    u, delta, b, c = (x.unflatten(0, (SEQUENCES, LENGTH)) for x in (u, delta, b, c))
    return MambaBlock.selective_scan(None, u, delta, a, b, c, u.new_zeros(CHANNELS)).flatten(0, 1)


def scan_seconds(device: str) -> dict[str, float]:
    """A peer is timed only after it has given the same values and gradients."""
    torch.manual_seed(0)
    layout, tokens = Layout([LENGTH] * SEQUENCES, device), SEQUENCES * LENGTH
    inputs = [torch.randn(tokens, CHANNELS), torch.rand(tokens, CHANNELS), -torch.rand(CHANNELS, STATES)]
    leaves = [x.to(device, copy=True).requires_grad_() for x in (*inputs, *torch.randn(2, tokens, STATES))]

    def both_ways(scan: Callable[..., Tensor]) -> list[Tensor]:
        out = scan(*leaves, layout)
        return [out, *torch.autograd.grad(out.square().sum(), leaves)]

    scans: dict[str, Callable[..., Tensor]] = {"recx": selective_scan, "loop": reference_scan}
    scans |= {"mambapy": parallel_scan} if find_spec("mambapy") else {}
    expected = both_ways(selective_scan)
    for scan in scans.values():
        for theirs, mine in zip(both_ways(scan), expected, strict=True):
            torch.testing.assert_close(theirs, mine, rtol=0, atol=2e-4 * mine.abs().max().item())
    return {name: seconds(partial(both_ways, scan), 20, budget=3) for name, scan in scans.items()}
