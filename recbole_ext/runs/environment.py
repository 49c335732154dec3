"""What a run's numbers depend on beside its settings: the device, the threads and the random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from recbole_ext import distributed
from recbole_ext.config.general import RunSettings
from recbole_ext.errors import InputError
from recbole_ext.tasks import task_of


def choose_device(settings: RunSettings) -> torch.device:
    if settings["device"] == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA device. Use --device cpu, or see `recx doctor`.")
    if settings["device"] == "mps" and "model" in settings and task_of(settings["model"]).federated:
        raise InputError("Federated models sum in float64, which mps does not have. Use --device cpu.")
    if settings["device"] == "mps" and not torch.backends.mps.is_available():
        raise InputError("PyTorch finds no mps device. Use --device cpu.")
    automatic = "cuda" if settings["use_gpu"] and torch.cuda.is_available() else "cpu"
    device = torch.device(automatic if settings["device"] == "auto" else settings["device"])
    if device.type != "cuda" or distributed.size() == 1:
        return device
    if (ranks := distributed.local_size()) > (gpus := torch.cuda.device_count()):
        raise InputError(f"Each of {ranks} ranks needs its own GPU, and PyTorch finds {gpus}. Lower --nproc-per-node.")
    torch.cuda.set_device(distributed.local_rank())
    return torch.device("cuda", distributed.local_rank())


def seed_all(*keys: int) -> np.random.Generator:
    """Seeds every generator that a model might use. The keys are the seed and the step, which is 0 for construction."""
    derived = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(derived)
    np.random.seed(derived)
    torch.manual_seed(derived)
    return np.random.default_rng(derived)


@contextmanager
def repeatable(threads: int, deterministic: bool) -> Iterator[None]:
    """Sums are split by thread, so a resumed run rounds the same only with as many threads as before."""
    previous = torch.get_num_threads(), torch.get_deterministic_debug_mode()
    options: Any = torch.utils.deterministic
    filled, options.fill_uninitialized_memory = options.fill_uninitialized_memory, False
    torch.set_num_threads(threads)
    if deterministic:
        torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_num_threads(previous[0])
        torch.set_deterministic_debug_mode(previous[1])
        options.fill_uninitialized_memory = filled
