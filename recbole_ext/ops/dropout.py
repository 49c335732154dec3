"""Dropout. PyTorch's own is the reference, and on the CPU spends most of its time generating random numbers."""

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ops.simd import workers


@njit(inline="always")
def hashed(index: int, seed: int) -> int:
    bits = np.uint32(np.uint32(index) + np.uint32(seed))
    bits = np.uint32(np.uint32(bits ^ bits >> np.uint32(16)) * np.uint32(0x85EBCA6B))
    bits = np.uint32(bits ^ np.uint32(seed >> 32))
    bits = np.uint32(np.uint32(bits ^ bits >> np.uint32(13)) * np.uint32(0xC2B2AE35))
    return np.uint32(np.uint32(bits ^ bits >> np.uint32(16)) * np.uint32(0x9E3779B1))  # type: ignore[return-value]


@njit(parallel=True, cache=True)
def _fill_mask(mask: np.ndarray, seed: int, threshold: int, scale: float) -> None:
    """Each entry is a hash of the seed and its index, so the number of threads does not matter."""
    for i in prange(len(mask)):
        mask[i] = np.float32(scale) if hashed(i, seed) >= np.uint32(threshold) else np.float32(0)


@njit(parallel=True, cache=True)
def _fill_keyed(mask: np.ndarray, keys: np.ndarray, site: int, threshold: int, scale: float) -> None:
    for client in prange(len(keys)):
        for row in range(mask.shape[1]):
            seed = np.int64(hashed(row, keys[client] + (site << 20))) + ((keys[client] >> 32) << 32)
            line = mask[client, row]
            for column in range(len(line)):
                line[column] = np.float32(scale) if hashed(column, seed) >= np.uint32(threshold) else np.float32(0)


def keyed_mask(keys: np.ndarray, site: int, rows: int, columns: int, p: float) -> Tensor:
    """(C, rows, columns) a dropout mask whose entry depends on its key, the site, its row and its column alone."""
    mask = torch.empty(len(keys), rows, columns)
    workers()
    _fill_keyed(mask.numpy(), keys, site, int(p * 2**32), 1 / (1 - p))
    return mask


def dropout(x: Tensor, p: float) -> Tensor:
    """Zero each entry with probability p < 1 and scale the rest. Follows `torch.manual_seed`."""
    if p == 0 or x.device.type != "cpu" or x.dtype != torch.float32:
        return F.dropout(x, p)
    mask = torch.empty(x.shape)
    workers()
    _fill_mask(mask.view(-1).numpy(), int(torch.randint(2**62, ())), int(p * 2**32), 1 / (1 - p))
    return x * mask
