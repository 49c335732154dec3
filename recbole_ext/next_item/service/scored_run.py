"""Scoring a trained run again: on its own cases, on later events, or under rules and boosts."""

import copy
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from recbole_ext import machine
from recbole_ext.config.settings import Layer
from recbole_ext.data.catalogue import data_settings
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.settings import DAY, duration
from recbole_ext.errors import BadSetting
from recbole_ext.io.ids import Ids
from recbole_ext.next_item.baselines.comparison import best_baseline
from recbole_ext.next_item.blend.loading import load_model
from recbole_ext.next_item.evaluation.evaluate import Outcome, evaluate, known_at_test
from recbole_ext.next_item.evaluation.protocols import EVERY_CASE, Protocol, with_chosen_cases
from recbole_ext.next_item.evaluation.ranking import Ranking
from recbole_ext.next_item.models.interface import Model
from recbole_ext.next_item.service import vectors
from recbole_ext.next_item.service.later_events import Served, ranks_on, report_on
from recbole_ext.next_item.service.shaped_scores import ShapedLists, each_option
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.task import weight_files, written_weights
from recbole_ext.runs.opened import OpenedRun
from recbole_ext.serving.lists import ListingRun
from recbole_ext.serving.rules import Where
from recbole_ext.serving.shaping import PLAIN, Amounts


class ScoredRun(ListingRun):
    """The part of a `Recommender` that scores. It loads whichever of the run's weights has not seen the cases."""

    _settings: NextItemSettings
    _shaped: ShapedLists | None = None  # While it is scored with boosts and the like.

    @property
    def data(self) -> Dataset:
        return self._trained

    @property
    def settings(self) -> NextItemSettings:
        return self._settings

    def _model(self, weights: Path, data: Dataset, settings: NextItemSettings) -> Model:
        return load_model(weights, settings, data, self._device, data.n_items - self._trained.n_items, self._progress)

    @cached_property
    def _fallback_half_life(self) -> float:
        """The one that validation chose for Trending, if it did."""
        result = self._run.result() if self._run.result_file.exists() else {}
        chosen = result.get("baseline", {}).get("trend_half_life", self._settings["trend_half_life"])
        return duration(chosen) or self._settings["recent_days"] * DAY

    def _tested_model(self, settings: NextItemSettings, part: Split) -> Model:
        """Refitted weights have seen the held-out events, so they are never scored."""
        *_, weights = (path for trained, path in weight_files(self._run, self._settings).items() if trained < part)
        return self._model(weights, self._trained, settings)

    def _report(self, settings: NextItemSettings, part: Split) -> dict[str, Any]:
        data, protocols = self._trained, [Protocol.of(settings, part.name.lower())]
        model = self._tested_model(settings, part)
        if changed := [key for key in EVERY_CASE if settings.get(key) != self._settings.get(key)]:
            if settings["single_domain"]:
                raise BadSetting(f"{changed[0]} chooses among the cases of all domains, and this run has only one.")
            data = with_chosen_cases(data, settings)
        model = self._shaped.of(model, settings) if self._shaped else model
        [outcome] = evaluate(model, data, part, protocols, settings, self._device, self._progress)
        return self._with_options(outcome.report(data, settings))

    def _with_options(self, report: dict[str, Any]) -> dict[str, Any]:
        report["protocol"] |= self._shaped.shaping.described() if self._shaped else {}
        return report

    def _as_served(self, weights: Path, settings: NextItemSettings) -> Served:
        own: Any = {"dataset": self._settings["dataset"], "data_path": self._settings["data_path"]}
        load = partial(self._model, weights, settings=settings | own)
        served = Served(self._served, load, self._fallback_half_life, settings, self._device)
        return served._replace(shaped=partial(self._shaped.of, settings=settings)) if self._shaped else served

    @property
    def _as_listed(self) -> Any:
        """The settings under which ranks are places in the served lists."""
        whole = self._settings["eval_args"] | {"mode": {"valid": "full", "test": "full"}}
        return self._settings | {"eval_args": whole, "equal_scores": "as_listed"}

    @cached_property
    def tested(self) -> Outcome:
        """The test cases in the lists of the model that was not fitted on them."""
        settings = self._as_listed
        with machine.turn(settings):
            model, protocols = self._tested_model(settings, Split.TEST), [Protocol.of(settings, "test")]
            return evaluate(model, self._trained, Split.TEST, protocols, settings, self._device)[0]

    def baseline(self) -> dict[str, Any]:
        """As result.json has it for a served log."""
        with machine.turn(self._settings):
            stored = self._run.result().get("baseline")
            return stored or best_baseline(self.tested, self._trained, self._as_listed, self._device)

    def ranks_of(self, other: "ScoredRun", part: Split) -> Ranking:
        """Of the other run's test cases, by this run's model that was trained up to `part`."""
        served = self._as_served(weight_files(self._run, self._settings)[part], self._as_listed)
        data = known_at_test(other.data, other.settings)
        with machine.turn(self._settings):
            return ranks_on(served, data, other.settings["dataset"], self._progress)

    def _report_on(self, settings: NextItemSettings) -> dict[str, Any]:
        *_, weights = written_weights(self._run, settings).values()
        report = report_on(self._as_served(weights, settings), self._progress)
        report["protocol"]["weights"] = weights.name
        return self._with_options(report)

    def evaluate(
        self,
        *settings: Layer,
        valid: bool = False,
        on: Any = None,
        columns: Mapping[str, str] | None = None,
        only: Ids = None,
        exclude: Ids = None,
        where: Where = None,
        boost: Amounts = None,
        reserve: Amounts = None,
        diversity: float = 0.0,
    ) -> dict[str, Any]:
        """Under rules, only the items that they leave are ranked, and any other target is a miss.

        `on` is a data set's name, or a DataFrame of events with the `columns` that `train` takes.
        """
        ruled, shaping = copy.copy(self), self._warned_shaping(boost, reserve, diversity)
        if (allowed := self.allowed(only, exclude, where)) is not None:
            ruled._served = self._served.with_columns(allowed=allowed)
            ruled._trained = self._trained.with_columns(allowed=allowed[: self._trained.n_items])
        with data_settings(on, None, columns, lambda: self._trained.plan, self._progress) as data:
            place = {key: value for key, value in data.items() if key != "dataset"}
            scored = partial(OpenedRun.evaluate, ruled, *settings, place, valid=valid, on=data["dataset"])
            if shaping is PLAIN:
                return scored()
            options = {}
            for name, own in each_option(shaping):
                ruled._shaped = ShapedLists(own, self._likeness)
                report = scored()
                options[name] = report["valid" if valid else "test"] | ruled._shaped.measures(len(self.items))
            return report | {"options": options}

    def _scores_of_vectors(self) -> dict[str, Any]:
        """The test scores of the lists that inner products alone give, and the run's own."""
        if not self._trained.counts()["test_cases"] or not self._run.result_file.exists():
            return {}
        model, protocols = self._tested_model(self._settings, Split.TEST), [Protocol.of(self._settings, "test")]
        [outcome] = evaluate(
            vectors.Products(model), self._trained, Split.TEST, protocols, self._settings, self._device
        )
        stored = self._run.result()
        return {"protocol": stored["protocol"], "test": outcome.metrics, "test_of_run": stored["test"]}
