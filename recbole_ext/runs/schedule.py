"""When training validates, which step it keeps, and when it stops. A step is an epoch or a round."""

from collections.abc import Callable, Mapping
from typing import Any

from recbole_ext import registry
from recbole_ext.errors import BadSetting
from recbole_ext.runs.checkpoint import State, Weights
from recbole_ext.significance import smaller_is_better
from recbole_ext.tasks import task_of

# In a step's entry: the sites that its validation lacks. Its scores are of other cases, so it does not compete.
VALIDATED_WITHOUT = "validated_without"


def _competes(entry: dict[str, Any]) -> bool:
    return bool(entry["valid"]) and VALIDATED_WITHOUT not in entry


class Schedule:
    """The rules that the next-item trainer, the round loop and tuning all follow.

    The last step is always validated. If it is no multiple of `eval_step`, only `conclude` can choose it, and the
    checkpoint keeps the best of the regular steps. A run that is lengthened then equals one that was always that long.
    """

    def __init__(self, settings: Mapping[str, Any], has_valid_cases: bool = True) -> None:
        self.steps = 1 if registry.find(settings["model"]).counting else settings[task_of(settings["model"]).step_key]
        self._interval, self._patience = settings["eval_step"], settings["stopping_step"]
        self.validates = has_valid_cases and self._interval > 0
        self.metric = settings["valid_metric"].lower()
        self.smaller_is_better = smaller_is_better(self.metric)

    def is_done(self, state: State) -> bool:
        without_gain = sum(map(_competes, state.history[state.best_epoch :]))
        return len(state.history) >= self.steps or 0 < self._patience <= without_gain

    def _checked(self, scores: dict[str, float]) -> dict[str, float]:
        if self.metric not in scores:
            raise BadSetting(f"{self.metric} is not defined on these validation cases. Choose another valid_metric.")
        return scores

    def validation(self, step: int, score: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Calls `score` if this step is to be validated."""
        return self._checked(score()) if self.validates and (step == self.steps or not step % self._interval) else {}

    def is_best(self, state: State, entry: dict[str, Any]) -> bool:
        """Whether no step so far is better."""
        if not _competes(entry) or state.best_epoch in (0, entry["step"]):
            return _competes(entry) or not self.validates
        gain = entry["valid"][self.metric] - state.history[state.best_epoch - 1]["valid"][self.metric]
        return gain < 0 if self.smaller_is_better else gain > 0

    def record(self, state: State, entry: dict[str, Any]) -> bool:
        """Adds a step to the history, and returns whether it is now the one for the checkpoint to keep."""
        improved = self.is_best(state, entry) and not (self.validates and entry["step"] % self._interval)
        state.history.append(entry)
        state.best_epoch = entry["step"] if improved else state.best_epoch
        return improved

    def resume(self, state: State, score: Callable[[], dict[str, float]]) -> bool:
        """Fits a checkpoint's history to a run whose end has moved. Returns whether its last step was validated now."""
        if not (self.validates and state.history) or state.best_epoch == len(state.history):
            return False
        last = state.history[-1]
        if len(state.history) < self.steps and last["step"] % self._interval:
            last["valid"] = {}
            last.pop(VALIDATED_WITHOUT, None)
        if validate := self.is_done(state) and not last["valid"]:
            last["valid"] = self._checked(score())
        return validate

    def conclude(self, state: State, weights: Callable[[], Weights]) -> None:
        """Keeps the last step, whose `weights` these are, if it is the best or if no step has competed."""
        if state.best_epoch != len(state.history) and (not state.best_epoch or self.is_best(state, state.history[-1])):
            state.best_epoch, state.best_weights = len(state.history), weights()
