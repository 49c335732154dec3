"""One sentence for each data set: which model to use, and whether its lead is real."""

from collections.abc import Iterator
from typing import Any

from recbole_ext.display import PValue, shown
from recbole_ext.studies.arms import LEVEL, Scored, paired
from recbole_ext.studies.paper import Columns


def _lead(test: dict[str, Any]) -> str:
    size = "" if test["relative"] is None else f" of {abs(test['relative']):.1%}"
    return f"lead{size} in test {test['metric']}"


def _evidence(test: dict[str, Any]) -> str:
    p = shown(PValue(test["p_unadjusted"]))
    return f"(p {'< ' + p[1:] if p[0] == '<' else '= ' + p}, over {test['covers']})"


def _sentence(models: list[Scored]) -> str:
    """The leader is chosen on validation cases. Its lead is real if it beats every other model on the test cases.

    That needs no correction for many tests, because all of them must be significant.
    """
    sign = -1 if str(models[0].arm.runs[0].settings.get("valid_metric")).lower() == "logloss" else 1
    best = max(models, key=lambda one: (sign * (one.arm.validation() or 0), -one.arm.seconds()))
    tests = [(one, paired(best, one)) for one in models if one is not best]
    tests.sort(key=lambda pair: best.sign * pair[1]["difference"])
    name, (second, test) = best.arm.name, tests[0]
    if best.sign * test["difference"] < 0 and test["p_unadjusted"] < LEVEL:
        return (
            f"Use {second.arm.name}, with care: its {_lead(test)} over {name} is real {_evidence(test)}, "
            f"but {name} was better on validation."
        )
    if not (close := [(one, test) for one, test in tests if test["p_unadjusted"] >= LEVEL]):
        return f"Use {name}: its {_lead(test)} over the next best, {second.arm.name}, is real {_evidence(test)}."
    rival, test = min(close, key=lambda pair: pair[0].arm.seconds())
    if rival.arm.seconds() < best.arm.seconds():
        return (
            f"Use {rival.arm.name}, which trains faster: {name} is best on validation, but the difference between "
            f"the two in test {test['metric']} could be chance {_evidence(test)}."
        )
    rival, test = close[0]
    return (
        f"Use {name}: it is best on validation, although its difference from the slower {rival.arm.name} in test "
        f"{test['metric']} could be chance {_evidence(test)}."
    )


def advice(columns: Columns) -> Iterator[str]:
    """By the first metric."""
    first = {dataset: column for (dataset, _), column in reversed(columns.items())}
    for dataset, column in reversed(first.items()):
        if len(models := [one for one in column.values() if one.arm.validation() is not None]) > 1:
            yield (f"{dataset}: " if len(first) > 1 else "") + _sentence(models)
