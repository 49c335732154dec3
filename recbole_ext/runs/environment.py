"""The machine that a run trains on: its device, its threads, its random generators and its memory."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from recbole_ext import distributed, machine, progress
from recbole_ext.config.kinds import Mark
from recbole_ext.config.schema import RunSettings
from recbole_ext.errors import OutOfMemory, Unsupported, first_line
from recbole_ext.tasks import schema_of

_CPU_FAILURES = ("DefaultCPUAllocator", "size calculation overflowed")  # PyTorch has no error class for these.


def cuda_problem(index: int) -> str | None:
    """Why a GPU that PyTorch counts cannot be used. The driver or the card may be too old for this build."""
    try:
        torch.ones(2, device=torch.device("cuda", index)).sum().item()
    except (RuntimeError, AssertionError) as error:
        return f"{first_line(error).rstrip('.')}. This PyTorch was built for CUDA {torch.version.cuda}"
    return None


def _has_gpu(required: bool) -> bool:
    if not torch.cuda.device_count():
        if required:
            raise Unsupported("PyTorch finds no CUDA device. Use --device cpu, or see `recx doctor`.")
        return False
    if problem := cuda_problem(min(distributed.local_rank(), torch.cuda.device_count() - 1)):
        advice = "An older driver or card needs a build for CUDA 12: see docs/gpu.md."
        if required:
            raise Unsupported(f"The GPU cannot be used: {problem}.", advice)
        progress.CURRENT.get().warn(f"The GPU cannot be used, so the CPU is: {problem}. {advice}")
    return not problem


def choose_device(settings: RunSettings) -> torch.device:
    if settings["device"] == "mps" and not torch.backends.mps.is_available():
        raise Unsupported("PyTorch finds no mps device. Use --device cpu.")
    wants_gpu = settings["device"] == "cuda" or (settings["device"] == "auto" and settings["use_gpu"])
    automatic = "cuda" if wants_gpu and _has_gpu(settings["device"] == "cuda") else "cpu"
    device = torch.device(automatic if settings["device"] == "auto" else settings["device"])
    if device.type != "cuda" or distributed.size() == 1:
        return device
    if (ranks := distributed.local_size()) > (gpus := torch.cuda.device_count()):
        raise Unsupported(f"Each of {ranks} ranks needs its own GPU, and PyTorch finds {gpus}. Lower --nproc-per-node.")
    torch.cuda.set_device(distributed.local_rank())
    return torch.device("cuda", distributed.local_rank())


def device_facts(device: torch.device) -> dict[str, Any]:
    """What a result says of where it was made."""
    facts = {"device": device.type, "threads": torch.get_num_threads()}
    if device.type == "cuda":
        facts["gpu"] = torch.cuda.get_device_name(device)
        facts["peak_gpu_memory_mb"] = round(torch.cuda.max_memory_allocated(device) / 2**20, 1)
    return facts


def seed_all(*keys: int) -> np.random.Generator:
    """Seeds every generator that a model might use. The keys are the seed and the step, which is 0 for construction."""
    derived = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(derived)
    np.random.seed(derived)
    torch.manual_seed(derived)
    return np.random.default_rng(derived)


def random_state(device: torch.device) -> dict[str, Any]:
    """Of the generators that `seed_all` seeds, as JSON."""
    name, key, *rest = np.random.get_state()
    state = {"python": random.getstate(), "numpy": [name, np.asarray(key).tolist(), *rest]}
    own = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return state | {kind: x.numpy().tobytes().hex() for kind, x in (own | {"cpu": torch.get_rng_state()}).items()}


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    def of(kind: str) -> torch.Tensor:
        return torch.frombuffer(bytearray.fromhex(state[kind]), dtype=torch.uint8)

    version, key, normal = state["python"]
    random.setstate((version, tuple(key), normal))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(of("cpu"))
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(of(device.type), device)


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


def _growth(settings: Mapping[str, Any]) -> dict[str, float]:
    """Each size that can be lowered, as a multiple of its default. The largest comes first."""
    schema = schema_of(settings["model"])
    sizes = [key for key in schema.marked(Mark.SIZE) if (settings.get(key) or 0) > 1]
    growth = {key: settings[key] / (schema.defaults.get(key) or 1) for key in sizes}
    return dict(sorted(growth.items(), key=lambda pair: -pair[1]))


def _advice(settings: Mapping[str, Any]) -> str:
    growth = _growth(settings)
    chosen = [key for key in growth if growth[key] > 1] or growth
    return f"Lower {' or '.join(f'{key} ({settings[key]:,})' for key in chosen)}."


def require_memory(size: float, what: str, settings: Mapping[str, Any], device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    limit = torch.cuda.get_device_properties(device).total_memory if on_gpu else machine.memory_limit()
    if size > limit:
        raise OutOfMemory(
            f"These settings need at least {size / 2**30:,.1f} GB of memory for {what}, and "
            f"{'the GPU has' if on_gpu else 'this process may use'} {limit / 2**30:,.1f} GB. {_advice(settings)}"
        )


def check_weights(
    build: Callable[[Any, torch.device], nn.Module], copies: int, settings: Any, device: torch.device
) -> None:
    """Counts the weights of a model that is larger than its default, on the `meta` device, which allocates nothing.

    Training holds each weight `copies` times. A very deep model is slow to build, so it is counted at two depths.
    """

    def size(changes: dict[str, int]) -> int:
        with torch.device("meta") as meta:
            return sum(value.nbytes for value in {*build(settings | changes, meta).state_dict(keep_vars=True).values()})

    if max(_growth(settings).values(), default=1) > 1:
        shallow = {key: 2 for key in schema_of(settings["model"]).marked(Mark.DEPTH) if settings.get(key, 0) > 3}
        try:
            base = size(shallow)
            total = base + sum((settings[key] - 2) * (size(shallow | {key: 3}) - base) for key in shallow)
        except Exception:  # A constructor may need real values. If it has a fault, the real build reports that.
            return
        require_memory(total * copies, "the weights and their copies in training", settings, device)


@contextmanager
def advice_on_failure(settings: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in _CPU_FAILURES):
            raise OutOfMemory(
                f"These settings need more memory than this process can get. {_advice(settings)}"
            ) from error
        raise
