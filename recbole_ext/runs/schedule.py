"""When training validates, which step it keeps, and when it stops. A step is an epoch or a round."""

from collections.abc import Callable, Mapping
from typing import Any

from recbole.evaluator.register import smaller_metrics

from recbole_ext.errors import InputError
from recbole_ext.runs.checkpoint import State
from recbole_ext.tasks import task_of


class Schedule:
    """The rules that the next-item trainer, the round loop and tuning all follow."""

    def __init__(self, settings: Mapping[str, Any], has_valid_cases: bool = True) -> None:
        self._steps, self._patience = settings[task_of(settings["model"]).step_key], settings["stopping_step"]
        self._interval = min(settings["eval_step"], self._steps)
        self.validates = has_valid_cases and self._interval > 0
        self.metric = settings["valid_metric"].lower()
        self.smaller_is_better = self.metric.partition("@")[0] in smaller_metrics

    def is_done(self, state: State) -> bool:
        without_gain = sum(bool(entry["valid"]) for entry in state.history[state.best_epoch :])
        return len(state.history) >= self._steps or 0 < self._patience <= without_gain

    def validation(self, step: int, score: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Calls `score` if this step is to be validated."""
        if not self.validates or step % self._interval:
            return {}
        if self.metric not in (scores := score()):
            raise InputError(f"{self.metric} is not defined on these validation cases. Choose another valid_metric.")
        return scores

    def record(self, state: State, entry: dict[str, Any]) -> bool:
        """Adds a step to the history, and returns whether it is now the one to keep."""
        improved = bool(entry["valid"]) or not self.validates
        if entry["valid"] and state.best_epoch:
            gain = entry["valid"][self.metric] - state.history[state.best_epoch - 1]["valid"][self.metric]
            improved = gain < 0 if self.smaller_is_better else gain > 0
        state.history.append(entry)
        state.best_epoch = entry["step"] if improved else state.best_epoch
        return improved
