"""Dropout. PyTorch's own is the reference, and on the CPU spends most of its time drawing numbers."""

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ops.simd import workers


@njit(parallel=True, cache=True)
def _fill_mask(mask: np.ndarray, seed: int, threshold: int, scale: float) -> None:
    """Each entry is a hash of the seed and its index, so the number of threads does not matter."""
    low, high = np.uint32(seed), np.uint32(seed >> 32)
    for i in prange(len(mask)):
        bits = np.uint32(np.uint32(i) + low)
        bits = np.uint32(np.uint32(bits ^ bits >> np.uint32(16)) * np.uint32(0x85EBCA6B))
        bits = np.uint32(bits ^ high)
        bits = np.uint32(np.uint32(bits ^ bits >> np.uint32(13)) * np.uint32(0xC2B2AE35))
        bits = np.uint32(np.uint32(bits ^ bits >> np.uint32(16)) * np.uint32(0x9E3779B1))
        mask[i] = np.float32(scale) if bits >= np.uint32(threshold) else np.float32(0)


def dropout(x: Tensor, p: float) -> Tensor:
    """Zero each entry with probability p < 1 and scale the rest. Follows `torch.manual_seed`."""
    if p == 0 or x.device.type != "cpu" or x.dtype != torch.float32:
        return F.dropout(x, p)
    mask = torch.empty(x.shape)
    workers()
    _fill_mask(mask.view(-1).numpy(), int(torch.randint(2**62, ())), int(p * 2**32), 1 / (1 - p))
    return x * mask
