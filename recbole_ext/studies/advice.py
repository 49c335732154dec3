"""One sentence for each data set: which model to use, and whether its lead is real."""

from collections.abc import Iterator
from typing import Any

from recbole_ext.display import PValue, shown
from recbole_ext.studies.arms import LEVEL, Scored, paired, with_holm
from recbole_ext.studies.paper import Columns


def _lead(test: dict[str, Any]) -> str:
    size = "" if test["relative"] is None else f" of {abs(test['relative']):.1%}"
    return f"lead{size} in test {test['metric']}"


def _evidence(test: dict[str, Any], key: str = "p_unadjusted") -> str:
    p = shown(PValue(test[key]))
    return f"(p {'< ' + p[1:] if p[0] == '<' else '= ' + p}, over {test['covers']})"


def _sentence(models: list[Scored], valid_metric: str) -> str:
    """The leader is chosen on validation cases. Its lead is real if it beats every other model on the test cases.

    That needs no correction for many tests, because all of them must be significant. The claim that some other model
    beats the leader does need one.
    """
    sign = -1 if valid_metric == "logloss" else 1
    best = max(models, key=lambda one: (sign * (one.arm.validation(valid_metric) or 0), -one.arm.seconds()))
    others = sorted((one for one in models if one is not best), key=lambda one: -one.sign * one.mean())
    name, against = best.arm.name, with_holm([paired(one, best) for one in others])
    if test := next((row for row in against if row["significant"] and best.sign * row["difference"] > 0), None):
        return (
            f"Use {test['name']}, with care: its {_lead(test)} over {name} is real {_evidence(test, 'p_value')}, "
            f"but {name} was better on validation."
        )
    tests = [(one, paired(best, one)) for one in others]
    close = [(one, test) for one, test in tests if test["p_unadjusted"] >= LEVEL or best.sign * test["difference"] < 0]
    if not close:
        second, test = tests[0]
        return f"Use {name}: its {_lead(test)} over the next best, {second.arm.name}, is real {_evidence(test)}."
    fastest = min((one for one, _ in close), key=lambda one: one.arm.seconds())
    is_faster = fastest.arm.seconds() < best.arm.seconds()
    rival = fastest if is_faster else close[0][0]
    if shown(best.mean()) == shown(rival.mean()):
        doubt = f"it is level with {rival.arm.name} in test {best.metric}"
    elif best.sign * (best.mean() - rival.mean()) > 0:
        test = paired(best, rival)
        doubt = f"its {_lead(test)} over {rival.arm.name} could be chance {_evidence(test)}"
    else:
        test = next(row for row in against if row["name"] == rival.arm.name)
        doubt = f"{rival.arm.name} has a {_lead(test)}, which could be chance {_evidence(test, 'p_value')}"
    if is_faster:
        return f"Use {rival.arm.name}, which trains faster: {name} is best on validation, but {doubt}."
    return f"Use {name}: it is best on validation, although {doubt}."


def advice(columns: Columns) -> Iterator[str]:
    """By the first metric. All models are ranked by the `valid_metric` of the first."""
    first = {dataset: column for (dataset, _), column in reversed(columns.items())}
    for dataset, column in reversed(first.items()):
        metric = next(iter(column.values())).arm.valid_metric
        models = [one for one in column.values() if one.arm.validation(metric) is not None]
        text = f"There is no advice, because it needs two models with a validation {metric}."
        yield (f"{dataset}: " if len(first) > 1 else "") + (_sentence(models, metric) if len(models) > 1 else text)
