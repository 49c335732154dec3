"""The one training loop."""

import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recbole_ext import distributed, machine
from recbole_ext.arrays import groups
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.splits import with_recent_targets
from recbole_ext.errors import BadSetting, NoData, NotFinite, Unsupported
from recbole_ext.next_item.batches import Windows, make_batch, one_pass_windows, prefixes
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.models.interface import build_model
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.training.optimizers import (
    WeightAverage,
    build_optimizer,
    lazy_updates,
    limited_decay,
    set_learning_rates,
)
from recbole_ext.next_item.training.step import Step, share_of
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.checkpoint import State, load_state, save_state, save_weights, snapshot
from recbole_ext.runs.environment import seed_all
from recbole_ext.runs.schedule import Schedule


class Trainer:
    """Builds a next-item model and its optimiser, and trains it epoch by epoch with checkpoints."""

    def __init__(
        self, settings: NextItemSettings, data: Dataset, device: torch.device, progress: Progress = SILENT
    ) -> None:
        self.settings, self.data, self.device, self.progress = settings, data, device, progress
        self._taught = with_recent_targets(data, settings["train_days"])
        targets = self._taught.targets(Split.TRAIN)
        if not len(targets):
            raise NoData(f"{settings['dataset']} has nothing to train on: no user has two training events.")
        machine.prepare_for_training()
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
        self.mode, length = "one_pass" if self.one_pass else "prefix", settings["MAX_ITEM_LIST_LENGTH"]
        pooled = self.model.pools_baskets
        if self.model.masks_items and data.baskets is not None and not pooled:
            raise Unsupported(
                f"{settings['model']} masks single events, so it would predict them from their own baskets. Let the "
                "class set pools_baskets = True (see docs/own-model.md), or use --set tie_order=file."
            )
        self.windows = (
            one_pass_windows(self._taught, length, None, pooled)
            if self.one_pass
            else prefixes(data, targets, length, pooled)
        )
        self.schedule = Schedule(settings, len(data.targets(Split.VALID)) > 0)
        self.chosen: dict[str, Any] = {}  # As `CountingTrainer` has it.
        self.new_events: np.ndarray | None = None  # In a warm start: a mask of those that the weights have not seen.

    @cached_property
    def step(self) -> Step:
        """Made on first use: that takes all ranks, and any of them may be refused before."""
        return Step(self.model, self.settings)

    def fit(self, last_file: Path, best_file: Path | None = None) -> State:
        """Train, or go on from `last_file`. The model ends with the best weights."""
        state = load_state(last_file, self.model, self.optimizer, self.average.state) if last_file.exists() else State()
        schedule = self.schedule
        schedule.resume(state, lambda: self._averaged(self.validate))
        while not schedule.is_done(state):
            entry = self.train_epoch(epoch := len(state.history) + 1)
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
        schedule.conclude(state, lambda: self._averaged(lambda: snapshot(self.model)))
        self.model.load_state_dict(state.best_weights)
        return state

    def _averaged(self, work: Callable[[], Any]) -> Any:
        with self.average.applied():
            return work()

    def _save(self, state: State, last_file: Path, best_file: Path | None) -> None:
        distributed.on_rank_zero(lambda: save_state(last_file, self.model, self.optimizer, state, self.average.state))
        if best_file:
            distributed.on_rank_zero(lambda: save_weights(best_file, state.best_weights))

    def validate(self) -> dict[str, float]:
        protocols = [Protocol.of(self.settings, "valid")]
        return evaluate(self.model, self.data, Split.VALID, protocols, self.settings, self.device)[0].metrics

    def _new_and_replayed(self, windows: Windows, generator: np.random.Generator) -> Windows:
        """The windows with a new target, and a random share of the others. With nothing new, all of them."""
        if self.new_events is None:
            return windows
        count = np.cumsum(self.new_events & (self.data.parts == Split.TRAIN))
        last = self.data.basket_start(self.data.basket_of(windows.end) + 1) - 1
        new = count[last] > count[windows.start if self.one_pass else windows.end - 1]
        return (
            windows[new | (generator.random(len(new)) < self.settings["warm_start_replay"])] if new.any() else windows
        )

    def train_step(self, windows: Windows, sums: dict[str, torch.Tensor]) -> None:
        """Update the weights by one batch, and add its loss and logs to `sums`. The host never waits for a GPU here."""
        # Batch normalisation, in some of RecBole's models, cannot train on one row.
        mine, count = share_of(windows, least=1 if self.one_pass else 2)
        self.optimizer.zero_grad()
        batch = make_batch(self._taught, mine, self.device, one_pass=self.one_pass)
        loss = self.step.backward(batch, count / int(windows.n_targets.sum()))
        if (clip := self.settings["clip_grad_norm"])["max_norm"]:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip["max_norm"], clip["norm_type"])
        self.optimizer.step()
        self.average.update()
        widest = torch.float64 if self.device.type in ("cpu", "cuda") else torch.float32
        for name, logged in {"loss": loss.total, **loss.logs}.items():
            value = torch.as_tensor(logged).detach()
            if name not in sums:
                sums[name] = torch.zeros_like(value, dtype=widest)
            sums[name].add_(value, alpha=count)

    def train_epoch(self, epoch: int) -> dict[str, Any]:
        """One pass over every training target, or in a warm start over some. Returns its entry in the history."""
        started = time.perf_counter()
        generator = seed_all(self.settings["seed"], epoch)
        windows = self.windows
        if self.one_pass and self.settings["random_windows"]:
            windows = one_pass_windows(self._taught, self.settings["MAX_ITEM_LIST_LENGTH"], generator, windows.pooled)
        windows = self._new_and_replayed(windows, generator)
        windows = windows[generator.permutation(len(windows))] if self.settings["shuffle"] else windows
        if distributed.rank():  # The same batches, but other dropout masks and negatives.
            seed_all(self.settings["seed"], epoch, distributed.rank())
        done, total, sums = 0, int(windows.n_targets.sum()), dict[str, torch.Tensor]()
        self.model.train()
        self.model.start_epoch(epoch)
        title = f"Epoch {epoch} of at most {self.settings['epochs']}"
        with self.progress.task(title, total) as advance, lazy_updates(self.model, self.optimizer, self.settings):
            for group in groups(windows.n_targets, self.settings["train_batch_size"]):
                targets = int(windows.n_targets[group].sum())
                done += targets
                set_learning_rates(self.optimizer, self.settings, epoch - 1 + done / total)
                self.train_step(windows[group], sums)
                advance(targets)
        self.step.share_buffers()
        # A NaN stays in the sum, so one look before anything is saved does what one at every step would.
        parts = distributed.gather({name: value.cpu().numpy() for name, value in sums.items()})
        means = {name: (np.sum([part[name] for part in parts], axis=0) / total).tolist() for name in sums}
        self._check(np.isfinite(means["loss"]), "The loss", epoch)
        self._check(all(weight.isfinite().all() for weight in self.model.parameters()), "A weight", epoch)
        return {"step": epoch, **means, "train_seconds": round(time.perf_counter() - started, 4)}

    def _check(self, finite: bool, what: str, epoch: int) -> None:
        if not finite:
            kept = f"The checkpoint of epoch {epoch - 1} is kept. " if epoch > 1 else ""
            raise NotFinite(
                f"{what} became NaN or infinite in epoch {epoch}. {kept}Try a lower learning_rate, or clip_grad_norm."
            )
