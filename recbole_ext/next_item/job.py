"""Trains a next-item model, and scores it under every standard protocol."""

from typing import Any, cast

import numpy as np
import torch

from recbole_ext import distributed
from recbole_ext.arrays import run_numbers
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.display import counted, csv_text
from recbole_ext.errors import BadSetting, NoData
from recbole_ext.files import write_atomically
from recbole_ext.next_item.baselines.comparison import best_baseline, cart_report
from recbole_ext.next_item.baselines.counting import CountingTrainer
from recbole_ext.next_item.blend.base import Blend
from recbole_ext.next_item.blend.loading import build_blend
from recbole_ext.next_item.choices import choices_in_words
from recbole_ext.next_item.evaluation.carts import has_carts
from recbole_ext.next_item.evaluation.evaluate import (
    Outcome,
    asking_for,
    by_item_count,
    cross_domain_attention,
    evaluate,
    switches_domain,
)
from recbole_ext.next_item.evaluation.protocols import Protocol, table_protocols
from recbole_ext.next_item.models.checks import check_users_class
from recbole_ext.next_item.models.interface import Model, build_model
from recbole_ext.next_item.settings import COUNTING, NextItemSettings
from recbole_ext.next_item.task import INITIAL, RANKS, STAGES
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.next_item.training.optimizers import schedule_length
from recbole_ext.next_item.warm_start.settings import leakage_warnings
from recbole_ext.next_item.warm_start.weights import WarmStart, warm_start
from recbole_ext.ops.cpu.matmul import bf16_instructions
from recbole_ext.ops.scan import scan_name, scan_problem
from recbole_ext.progress import Progress
from recbole_ext.runs import environment
from recbole_ext.runs.checkpoint import State, Weights, save_weights
from recbole_ext.runs.folder import Run

_COPIES = {"adam": 4, "adamw": 4, "adagrad": 3, "rmsprop": 3, "sgd": 2}  # A weight, its gradient, and its moments.


def _ranks_csv(data: Dataset, outcomes: list[Outcome], attention: np.ndarray | None) -> str:
    """One row per test target, with its rank under each protocol."""
    cases = data.targets(Split.TEST)
    columns = {
        "user": [data.user_tokens[user] for user in data.users_of(cases)],
        "item": [data.item_tokens[item] for item in data.items[cases]],
        "history_length": (data.history_end(cases) - data.first_of(cases)).tolist(),
    }
    if data.baskets is not None:
        columns["basket"] = (run_numbers(data.basket_of(cases)) + 1).tolist()
    if data.domains is not None:
        columns["domain"] = [data.domain_tokens[domain] for domain in data.domains[cases]]
        columns["switch"] = switches_domain(data, cases).tolist()
        columns["event"] = (cases if data.origins is None else data.origins[cases]).tolist()
    columns |= {outcome.protocol.name: outcome.ranking.ranks.tolist() for outcome in outcomes}
    if attention is not None:
        columns["cross_domain_attention"] = attention.round(4).tolist()
    return csv_text([list(columns), *zip(*columns.values(), strict=True)])


def _trainer(settings: NextItemSettings, data: Dataset, device: torch.device, progress: Progress) -> Any:
    return (CountingTrainer if settings["model"] in COUNTING else Trainer)(settings, data, device, progress)


class NextItemJob:
    """The `tasks.Job` of the next-item task."""

    def __init__(
        self, run: Run, settings: NextItemSettings, data: Dataset, device: torch.device, progress: Progress
    ) -> None:
        if problem := scan_problem(device, settings.get("scan_kernel", "auto")):
            raise BadSetting(f"scan_kernel {settings['scan_kernel']} cannot be used: {problem}. Try scan_kernel auto.")
        copies = _COPIES[settings.get("learner", "sgd")]
        environment.check_weights(lambda chosen, where: build_model(chosen, data, where), copies, settings, device)
        check_users_class(settings, data, device, progress)
        self._run, self._settings, self._data, self._device, self._progress = run, settings, data, device, progress
        self._trainer = _trainer(settings, data, device, progress)
        self.schedule, self._blend_report = self._trainer.schedule, cast(dict[str, Any], {})
        for text in choices_in_words(data, settings):
            progress.note(text)
        if not len(data.targets(Split.VALID)):
            if settings.get("blend") in COUNTING and settings["blend_weight"] == "auto":
                raise NoData("There are no validation cases to choose the blend's weight on. Set blend_weight.")
            if settings["fit_validation"]:
                raise NoData("fit_validation needs validation cases, and this split has none.")
        if settings.get("precision") == "bf16" and device.type == "cpu" and not bf16_instructions():
            progress.warn("This processor has no bf16 instructions (AVX-512 or AMX), so precision bf16 has no effect.")
        elif settings.get("precision") == "bf16" and not self._trainer.model.takes_bf16:
            progress.warn(f"{settings['model']} needs Fourier transforms, which bf16 lacks. It trains in float32.")
        if samples := min(self._trainer.model.softmax_samples or 0, data.n_items - 1):
            progress.note(f"Training uses a sampled softmax of about {samples:,} items. Ranking is not affected.")
        self._start: WarmStart | None = None
        if settings.get("warm_start_from"):
            model = self._trainer.model
            self._start = distributed.on_rank_zero(lambda: warm_start(run, model, settings, data, progress))

    def _blended(self, model: Model, data: Dataset, weights: Weights) -> Model:
        """Adds the blend to the `weights` too. It is fitted for the first model, and kept for any refit."""
        if not self._settings.get("blend"):
            return model
        blend = build_blend(model, self._settings, data, self._device)
        if self._blend_report:
            blend.take_fit_from(self._model)
        blend.count(data, self._progress)
        if not self._blend_report:
            with self._progress.task("Fitting the blend", None):
                self._blend_report = blend.fit(asking_for(blend, data, Split.VALID, self._settings, self._device))
        weights |= blend.stored()
        return blend

    def _begin_warm(self, start: WarmStart) -> None:
        """A checkpoint, if there is one, then replaces these weights."""
        path, record = self._run.folder / INITIAL, start.record(self._data, self._settings["fit_validation"])
        distributed.on_rank_zero(lambda: None if path.exists() else start.write(path))
        start.prepare(self._trainer, Split.TRAIN)
        self._progress.note(
            "Starting from {run}, with {new_training_events:,} new training events, {new_users:,} new users and "
            "{new_items:,} new items.".format(**record)
        )
        if not record["new_training_events"]:
            self._progress.warn(
                "No training event is new to these weights, so each epoch has all events. If you expected new ones, "
                "check the data set, eval_args.split and val_interval."
            )
        for warning in leakage_warnings({"warm_start": record}):
            self._progress.warn(warning)

    def fit(self) -> State:
        if self._start:
            self._begin_warm(self._start)
        state = self._trainer.fit(self._run.last_file, self._run.best_file)
        self._model = self._blended(self._trainer.model, self._data, state.best_weights)
        return state

    def close(self) -> None:
        """It starts no processes."""

    def validation(self, state: State) -> dict[str, float]:
        if not self._blend_report:
            return state.history[state.best_epoch - 1]["valid"]
        protocols = [Protocol.of(self._settings, "valid")]
        return evaluate(self._model, self._data, Split.VALID, protocols, self._settings, self._device)[0].metrics

    def _fit_again(self, up_to: Split, epochs: int, stage: str) -> Model:
        """From new initial weights or those of the warm start, for as many epochs as were best on validation."""
        events = "all events" if up_to == Split.TEST else "the training and validation events"
        length = "" if self._trainer.mode == "counting" else f", for {counted(epochs, 'epochs')}"
        self._progress.note(f"Training again on {events}{length}.")
        data, (file, last_file) = self._data.all_for_training(up_to), (self._run.folder / x for x in STAGES[stage])
        shorter = {"epochs": epochs, "lr_schedule_epochs": schedule_length(self._settings)}
        again = _trainer(self._settings | self._trainer.chosen | shorter, data, self._device, self._progress)
        if self._start:
            self._start.prepare(again, up_to)
        weights = again.fit(last_file).best_weights
        model = self._blended(again.model, data, weights)
        distributed.on_rank_zero(lambda: save_weights(file, weights))
        return model

    def _comparisons(self, model: Model, tested: Outcome) -> dict[str, Any]:
        """The simple baseline of a served log, and the scores for the rest of a cart."""
        data, settings, found = self._data, self._settings, {}
        if not settings["benchmark"] and tested.metrics:
            self._progress.note("Scoring the simple baselines.")
            found["baseline"] = best_baseline(tested, data, settings, self._device)
        if has_carts(data, Split.TEST):
            found["cart"] = cart_report(model, data, settings, self._device)
        return found

    def scores(self, state: State) -> dict[str, Any]:
        run, settings, data, device, tested = self._run, self._settings, self._data, self._device, self._model
        [valid] = evaluate(tested, data, Split.VALID, [Protocol.of(settings, "valid")], settings, device)
        if settings["fit_validation"]:
            tested = self._fit_again(Split.VALID, state.best_epoch, "fit_validation")
        outcomes = evaluate(tested, data, Split.TEST, table_protocols(settings), settings, device, self._progress)
        model = tested.trained if isinstance(tested, Blend) else tested
        attention, by_case = cross_domain_attention(model, data, settings, device)
        distributed.on_rank_zero(lambda: write_atomically(run.folder / RANKS, _ranks_csv(data, outcomes, by_case)))
        beside = self._comparisons(tested, outcomes[0])
        if settings["refit"]:
            self._fit_again(Split.TEST, state.best_epoch, "refit")
        reports = [outcome.report(data, settings) for outcome in outcomes]
        # Without a blend, these are the scores that chose the epoch, which a run that never validates does not have.
        chosen = {} if self._blend_report else {"valid": state.history[state.best_epoch - 1]["valid"]}
        return {
            **valid.report(data, settings) | chosen | reports[0],
            "valid_protocol": valid.protocol.describe(data, settings, Split.VALID),
            "protocols": reports,
            "valid_by_item_count": by_item_count(valid.ranking, data, Split.VALID, settings),
            "test_by_item_count": by_item_count(outcomes[0].ranking, data, Split.TEST, settings),
            **({"text": data.text_report} if data.text_report else {}),
            **({} if attention is None else {"cross_domain_attention": attention}),
            **({"blend": self._blend_report} if self._blend_report else {}),
            **({"merged_fingerprint": data.merged_fingerprint} if data.merged_fingerprint else {}),
            **beside,
            **({"chosen": self._trainer.chosen} if self._trainer.chosen else {}),
            **({"choices": data.choices} if data.choices else {}),
            "repeat_share": data.repeat_share(),
            **({"warm_start": self._start.record(data, settings["fit_validation"])} if self._start else {}),
            "softmax_samples": model.softmax_samples,
            "refit": settings["refit"],
            "train_mode": self._trainer.mode,
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "precision": settings.get("precision", "float32"),
            "ranks": distributed.size(),
            "scan": scan_name(device, settings.get("scan_kernel", "auto")),
        }
