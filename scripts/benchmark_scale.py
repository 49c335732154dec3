"""How time and peak memory grow with the data, on generated events. Each case has a process of its own.

    python scripts/benchmark_scale.py [--only users history catalogue clients long-user] [--shrink 100]

The time is the set-up, one epoch of STARRec or one round of MRFF, and scoring every test case.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from benchmarks.generated import generated
from benchmarks.timing import SampledEpochs, alone, figure, seconds

from recbole_ext import machine
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.federated.job import local_federation
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.evaluation.ranking import Asking, rank_targets
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.tasks import resolve

CPU = torch.device("cpu")
LONGEST, SAMPLE = 15, 1.5  # Seconds: the most that is run whole, and the least that is scaled up from.


@dataclass(frozen=True)
class Case:
    users: int
    length: int = 10
    items: int = 2000
    window: int = 50
    long_user: int = 0
    model: str = "STARRec"
    sampled_softmax: bool = False

    def shrunk(self, by: int) -> "Case":
        users, items = max(10, self.users // by), max(200, self.items // by)
        return replace(self, users=users, items=items, long_user=self.long_user // by)

    def __str__(self) -> str:
        extra = f", and one of {self.long_user:,}" if self.long_user else ""
        return f"{self.users:,} users of {self.length} events{extra}; {self.items:,} items"


PAIRS = {
    "users": (Case(100_000), Case(1_000_000)),
    "history": (Case(2000, 50), Case(2000, 500, window=500)),
    "catalogue": tuple(Case(100_000, items=items, sampled_softmax=True) for items in (100_000, 1_000_000)),
    "clients": (Case(1500, 30, model="MRFF"), Case(15_000, 30, model="MRFF")),
    "long-user": (Case(10_000), Case(10_000, long_user=100_000)),
}


def scaled(work: Callable[[int], object], total: int, least: int) -> tuple[float, bool]:
    """The seconds of `work(total)`, and whether they are estimated: on a line through two samples."""

    def timed(count: int) -> float:
        return seconds(lambda: work(min(count, total)))

    first = min(timed(least), timed(least))
    count, last = least, first
    while count < total and last - first < SAMPLE:
        last = timed(count := 3 * count)
    if count >= total:
        return last, False
    estimate = first + (last - first) * (total - least) / (count - least)
    return (estimate, True) if estimate > LONGEST else (timed(total), False)


def next_item(settings: Any, data: Dataset) -> list[tuple[float, bool]]:
    started = time.perf_counter()
    trainer, cases = Trainer(settings, data, CPU), data.targets(Split.TEST)
    set_up = time.perf_counter() - started
    epoch = scaled((epochs := SampledEpochs(trainer)).train, epochs.targets, settings["train_batch_size"])
    order, protocols = np.random.default_rng(0).permutation(cases), [Protocol.of(settings, "test")]

    def rank(count: int) -> None:
        rank_targets(trainer.model.eval().scorer(), Asking(data, settings, CPU), np.sort(order[:count]), protocols)

    return [(set_up, False), epoch, scaled(rank, len(cases), 64)]


def federated(settings: Any, data: Dataset) -> list[tuple[float, bool]]:
    started = time.perf_counter()
    federation = local_federation(settings, data, CPU)
    set_up = time.perf_counter() - started
    times = set_up, seconds(lambda: federation.train_round(1)), seconds(lambda: federation.reports(Split.TEST))
    return [(value, False) for value in times]


def measure(case: Case) -> tuple[list[tuple[float, bool]], float]:
    """The three times and the peak memory, after a tiny case has loaded the kernels."""
    clicks, options = case.model == "MRFF", {"softmax_samples": 4096} if case.sampled_softmax else {}
    settings = resolve([{"model": case.model, "dataset": "generated", "MAX_ITEM_LIST_LENGTH": case.window}, options])
    run = federated if clicks else next_item
    run(settings, generated(np.full(10, 10), 200, clicks=clicks))
    lengths = np.append(np.full(case.users, case.length), np.full(bool(case.long_user) * 1, case.long_user))
    return run(settings, generated(lengths, case.items, clicks=clicks)), machine.peak_memory_mb()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(PAIRS), default=list(PAIRS))
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this, for a quick trial")
    options = parser.parse_args()
    print(
        "| Grows | Data | Set-up | Epoch or round | Test | Time | Growth | Peak memory | Growth |\n" + "|---" * 9 + "|"
    )
    for name in options.only:
        before = None
        for case in (case.shrunk(options.shrink) for case in PAIRS[name]):
            times, peak = alone(measure, case)
            total = sum(value for value, _ in times)
            cells = [f"{'~' * estimated}{figure(value)} s" for value, estimated in times]
            slower, larger = (f"{total / before[0]:.1f}x", f"{peak / before[1]:.2f}x") if before else ("", "")
            cells += [f"{figure(total)} s", slower, f"{peak:,.0f} MB", larger]
            print(f"| {'' if before else name} | {case} | {' | '.join(cells)} |", flush=True)
            before = total, peak
    print(
        f"\n`~` marks work of more than {LONGEST} s, scaled up from a sample of batches or test cases. The window "
        "grows with the history, from 50 to 500. The catalogues use a sampled softmax; tests rank all items."
    )


if __name__ == "__main__":
    main()
