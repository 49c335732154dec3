"""The processes that torchrun starts, and what they tell each other.

Outside `process_group` there is one process, whatever the launcher, so a script may serve or score on one rank alone.
PyTorch is imported late, and only under torchrun: a run's folder is made before that import.
"""

import atexit
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

from recbole_ext.errors import RecxError

_TIMEOUT = timedelta(days=1)  # Rank 0 may download or embed for hours. torchrun ends the wait if a rank dies.
_group: ContextVar[Any] = ContextVar("group", default=None)  # `torch.distributed`, inside `process_group`.
_failures = itertools.count()
Value = TypeVar("Value")


def _launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


@contextmanager
def process_group() -> Iterator[None]:
    """Work with torchrun's other processes, if there are any. A group that the caller has made is used as it is."""
    if not _launched():
        yield
        return
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=_TIMEOUT)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    token = _group.set(dist)
    try:
        yield
    finally:
        _group.reset(token)


def size() -> int:
    return _group.get().get_world_size() if _group.get() else 1


def rank() -> int:
    return _group.get().get_rank() if _group.get() else 0


def local_size() -> int:
    """How many of the ranks are on this machine."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if _group.get() else 1


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"]) if _group.get() else 0


def gather(value: Value) -> list[Value]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * size()
    if size() > 1:
        _group.get().all_gather_object(values, value)
    return values


def union(indices: Any) -> Any:
    """The distinct values of all ranks' tensors (N), in ascending order. None is negative, and N may differ."""
    import torch

    own, longest = indices.unique(), indices.new_zeros(size())
    longest[rank()] = len(own)
    _group.get().all_reduce(longest)
    padded = [indices.new_full((int(longest.max()),), -1) for _ in range(size())]
    _group.get().all_gather(padded, torch.cat([own, padded[0][len(own) :]]))
    found = torch.cat(padded).unique()
    return found[found >= 0]


def add_up(array: Any) -> None:
    """In place: a NumPy array becomes the sum of all ranks' arrays."""
    if size() > 1 and array.size:
        import torch

        _group.get().all_reduce(torch.from_numpy(array))


@contextmanager
def synchronised_errors() -> Iterator[None]:
    """All ranks leave the block at once, and if one is refused all raise. The block must not talk to other ranks."""
    try:
        yield
    except (RecxError, OSError) as error:
        gather(error)
        raise
    failures: list[Exception | None] = gather(None)
    if failure := next(filter(None, failures), None):
        raise failure


def on_rank_zero(work: Callable[[], Value]) -> Value:
    """Rank 0 does the work. The others wait, and get its result or its error."""
    with synchronised_errors():
        box: list[Any] = [None if rank() else work()]
    if size() > 1:
        _group.get().broadcast_object_list(box, 0)
    return box[0]


def share_of_rank(jobs: Iterator[Value]) -> Iterator[Value]:
    """This rank's part of jobs that every rank lists alike."""
    return itertools.islice(jobs, rank(), None, size())


def report_once(report: Callable[[], None]) -> None:
    """Only the first rank to fail reports. The others wait for that, since torchrun ends them all when one exits."""
    if not _launched():
        report()
        return
    import torch.distributed as dist

    store, _, _ = next(dist.rendezvous("env://"))  # The launcher's store works even when the group is broken.
    key = f"recx/failure/{os.environ['TORCHELASTIC_RESTART_COUNT']}/{next(_failures)}"
    if store.add(key, 1) == 1:
        report()
        store.set(f"{key}/reported", "")
    store.wait([f"{key}/reported"])
