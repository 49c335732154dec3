"""The one training loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recbole_ext import distributed, machine
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.splits import with_recent_targets
from recbole_ext.errors import BadSetting, NoData, NotFinite, Unsupported
from recbole_ext.next_item.batches import make_batch
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.models.interface import build_model
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.training.epochs import Epochs, Share
from recbole_ext.next_item.training.optimizers import (
    WeightAverage,
    build_optimizer,
    limited_decay,
    set_learning_rates,
)
from recbole_ext.next_item.training.sparse_table import LazyAdam, can_defer, sparse_table
from recbole_ext.next_item.training.step import Step
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.checkpoint import State, Weights, load_state, save_state, save_weights, snapshot
from recbole_ext.runs.environment import random_state, seed_all, set_random_state
from recbole_ext.runs.schedule import Schedule


@dataclass
class Position:
    """Where an epoch stands. A checkpoint that holds this goes on exactly as the epoch would have."""

    stage: int = 0
    next_step: int = 0  # Within the stage.
    steps: int = 0
    targets: int = 0
    seconds: float = 0.0
    sums: list[dict[str, Any]] = field(default_factory=list)  # By rank: of the loss and the logs, over the targets.
    random: list[dict[str, Any]] = field(default_factory=list)  # By rank.


class Trainer:
    """Builds a next-item model and its optimiser, and trains it epoch by epoch with checkpoints."""

    def __init__(
        self, settings: NextItemSettings, data: Dataset, device: torch.device, progress: Progress = SILENT
    ) -> None:
        self.settings, self.data, self.device, self.progress = settings, data, device, progress
        taught = with_recent_targets(data, settings["train_days"])
        targets = taught.targets(Split.TRAIN)
        if not len(targets):
            raise NoData(f"{settings['dataset']} has nothing to train on: no user has two training events.")
        machine.prepare_for_training()
        self._widest = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
        seed_all(settings["seed"], 0)
        self.model = build_model(settings, data, device)
        self.optimizer = build_optimizer(self.model, settings | {"weight_decay": limited_decay(settings, len(targets))})
        self.average = WeightAverage(self.model, settings["weight_average"])
        takes_windows = self.model.causal or self.model.masks_items
        if settings["train_mode"] == "one_pass" and not takes_windows:
            raise BadSetting(
                f"With these settings {settings['model']} reads later items, so one pass would show it its "
                "targets. Use train_mode prefix or auto."
            )
        self.one_pass = takes_windows and settings["train_mode"] != "prefix"
        self.mode, pooled = "one_pass" if self.one_pass else "prefix", self.model.pools_baskets
        if self.model.masks_items and data.baskets is not None and not pooled:
            raise Unsupported(
                f"{settings['model']} masks single events, so it would predict them from their own baskets. Let the "
                "class set pools_baskets = True (see docs/own-model.md), or use --set tie_order=file."
            )
        self.epochs = Epochs(taught, settings, self.one_pass, pooled)
        table = sparse_table(self.model, settings)
        self.lazy = LazyAdam(table, self.optimizer, self.average) if table and can_defer(table, settings) else None
        self.table = table if self.lazy or distributed.size() > 1 else None  # Its gradients are sparse.
        self.schedule = Schedule(settings, len(data.targets(Split.VALID)) > 0)
        self.chosen: dict[str, Any] = {}  # As `CountingTrainer` has it.

    @cached_property
    def step(self) -> Step:
        """Made on first use: that takes all ranks, and any of them may be refused before."""
        return Step(self.model, self.settings, self.table)

    def fit(self, last_file: Path, best_file: Path | None = None) -> State:
        """Train, or go on from `last_file`. The model ends with the best weights."""
        state = load_state(last_file, self.model, self.optimizer, self.average.state) if last_file.exists() else State()
        schedule = self.schedule
        if not state.position:
            schedule.resume(state, lambda: self._averaged(self.validate))

        def save(position: Position) -> None:
            state.position = asdict(position)
            self._save(state, last_file, None)
            if best_file and not state.best_epoch:  # So that the run can be tried before its first epoch ends.
                distributed.on_rank_zero(lambda: save_weights(best_file, self._averaged_weights()))

        while state.position or not schedule.is_done(state):
            entry = self.train_epoch(epoch := len(state.history) + 1, Position(**state.position or {}), save)
            state.position = None
            with self.average.applied():
                entry["valid"] = schedule.validation(epoch, self.validate)
                if improved := schedule.record(state, entry):
                    state.best_weights = snapshot(self.model)
            self._save(state, last_file, best_file if improved else None)
            score = f", valid {schedule.metric} {entry['valid'][schedule.metric]:.4f}" if entry["valid"] else ""
            best = " (best)" if score and schedule.is_best(state, entry) else ""
            self.progress.note(f"Epoch {epoch}: loss {entry['loss']:.4f}, {entry['train_seconds']:.1f} s{score}{best}")
            if best_file:  # A refit is no part of the history.
                self.progress.step(entry)
        schedule.conclude(state, self._averaged_weights)
        self.model.load_state_dict(state.best_weights)
        return state

    def _averaged(self, work: Callable[[], Any]) -> Any:
        with self.average.applied():
            return work()

    def _averaged_weights(self) -> Weights:
        return self._averaged(lambda: snapshot(self.model))

    def _save(self, state: State, last_file: Path, best_file: Path | None) -> None:
        distributed.on_rank_zero(lambda: save_state(last_file, self.model, self.optimizer, state, self.average.state))
        if best_file:
            distributed.on_rank_zero(lambda: save_weights(best_file, state.best_weights))

    def validate(self) -> dict[str, float]:
        protocols = [Protocol.of(self.settings, "valid")]
        return evaluate(self.model, self.data, Split.VALID, protocols, self.settings, self.device)[0].metrics

    def train_step(self, share: Share, sums: dict[str, torch.Tensor]) -> None:
        """Update the weights by one batch, and add its loss and logs to `sums`. The host never waits for a GPU here."""
        self.optimizer.zero_grad()
        batch = make_batch(share.data, share.windows, self.device, one_pass=self.one_pass)
        loss = self.step.backward(batch, share.counted / share.total)
        if self.table and not self.lazy and self.table.weight.grad is not None:
            self.table.weight.grad = self.table.weight.grad.to_dense()
        if (clip := self.settings["clip_grad_norm"])["max_norm"]:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip["max_norm"], clip["norm_type"])
        self.optimizer.step()
        self.average.update(self.lazy.mean if self.lazy else None)
        for name, logged in {"loss": loss.total, **loss.logs}.items():
            value = torch.as_tensor(logged).detach()
            if name not in sums:
                sums[name] = torch.zeros_like(value, dtype=self._widest)
            sums[name].add_(value, alpha=share.counted)

    @contextmanager
    def _sparse_steps(self) -> Iterator[None]:
        """After it, the weights and the optimiser's state are whole."""
        if self.table:
            self.table.sparse = True
        try:
            with self.lazy or nullcontext():
                yield
        finally:
            if self.table:
                self.table.sparse = False

    def _steps(self, epoch: int, at: Position, generator: np.random.Generator) -> Iterator[tuple[Share, float]]:
        """From a position on, which it moves. With each, the share of the epoch that is done after it."""
        while at.stage < self.epochs.stages:
            shares = self.epochs.steps(epoch, at.stage, generator)
            done = np.cumsum([share.total for share in shares]).tolist()
            for share in shares[at.next_step :]:
                at.next_step, at.steps, at.targets = at.next_step + 1, at.steps + 1, at.targets + share.total
                yield share, (at.stage + done[at.next_step - 1] / done[-1]) / self.epochs.stages
            at.stage, at.next_step = at.stage + 1, 0

    def _means(self, sums: dict[str, torch.Tensor], at: Position, epoch: int) -> dict[str, Any]:
        """A NaN stays in the sum, so one look before anything is saved does what one at every step would."""
        self.step.share_buffers()
        at.sums = distributed.gather({name: value.tolist() for name, value in sums.items()})
        means = {name: (np.sum([own[name] for own in at.sums], axis=0) / at.targets).tolist() for name in sums}
        self._check(np.isfinite(means["loss"]), "The loss", epoch)
        self._check(all(weight.isfinite().all() for weight in self.model.parameters()), "A weight", epoch)
        return means

    def train_epoch(
        self, epoch: int, at: Position | None = None, save: Callable[[Position], None] = lambda _: None
    ) -> dict[str, Any]:
        """One pass over every training target, or in a warm start over some. Returns its entry in the history."""
        if at and at.steps and len(at.random) != distributed.size():
            self.progress.note(f"The number of ranks has changed, so epoch {epoch} begins again from these weights.")
        at, rank = at if at and len(at.random) == distributed.size() else Position(), distributed.rank()
        started, generator = time.perf_counter() - at.seconds, seed_all(self.settings["seed"], epoch)
        if rank:  # The same batches, but other dropout masks.
            seed_all(self.settings["seed"], epoch, rank)
        self.model.train()
        self.model.start_epoch(epoch)
        sums: dict[str, torch.Tensor] = {}
        if at.steps:
            set_random_state(at.random[rank], self.device)
            sums = {name: torch.tensor(x, dtype=self._widest, device=self.device) for name, x in at.sums[rank].items()}
        steps, done = self._steps(epoch, at, generator), 0.0
        with self.progress.task(f"Epoch {epoch} of at most {self.settings['epochs']}", 1) as advance:
            for first in steps:
                with self._sparse_steps():
                    for share, now in chain([first], islice(steps, self.settings["checkpoint_steps"] - 1)):
                        set_learning_rates(self.optimizer, self.settings, epoch - 1 + now)
                        self.train_step(share, sums)
                        advance(now - done)
                        done = now
                if done < 1 and at.stage < self.epochs.stages:
                    loss, at.seconds = self._means(sums, at, epoch)["loss"], time.perf_counter() - started
                    at.random = distributed.gather(random_state(self.device))
                    save(at)
                    rate = f"{at.targets / at.seconds:,.0f} targets a second"
                    self.progress.note(
                        f"Epoch {epoch}, step {at.steps:,} ({done:.1%}) is saved: loss {loss:.4f}, {rate}"
                    )
        return {"step": epoch, **self._means(sums, at, epoch), "train_seconds": round(time.perf_counter() - started, 4)}

    def _check(self, finite: bool, what: str, epoch: int) -> None:
        if not finite:
            kept = "The last checkpoint is kept. " if epoch > 1 else ""
            raise NotFinite(
                f"{what} became NaN or infinite in epoch {epoch}. {kept}Try a lower learning_rate, or clip_grad_norm."
            )
