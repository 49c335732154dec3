"""Decides whether a new run replaces the live one, by the lists that both give for the same cases."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.data.dataset import Split
from recbole_ext.errors import BadOutput, Damaged, NoData, NotFound, Unsupported
from recbole_ext.files import make_folder, writing
from recbole_ext.next_item.baselines.comparison import paired_difference
from recbole_ext.next_item.evaluation.per_case import case_scores, comparable
from recbole_ext.next_item.service.recommender import Recommender
from recbole_ext.next_item.warm_start.events import EarlierRun
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run
from recbole_ext.significance import LEVEL

_FORCE = "--force repoints the link without a comparison."


@dataclass
class Decision:
    promoted: bool
    reason: str
    previous: str | None = None  # The run that the link named.
    scores: dict[str, Any] = field(default_factory=dict)


def _unseen_cases(candidate: Recommender, live: Run) -> tuple[Split, np.ndarray]:
    """The live run's latest model that was fitted on the fewest of the test cases, and a mask of the other targets."""
    data = candidate.data
    seen = EarlierRun(candidate.settings, live).seen(data, with_validation=True)
    baskets = data.basket_of(targets := data.targets(Split.TEST))
    unseen = {part: ~np.isin(baskets, baskets[mask[targets]]) for part, mask in seen.items()}
    return max(unseen.items(), key=lambda one: (one[1].sum(), one[0]))


def _against_live(candidate: Recommender, live: Recommender, folder: Path, metric: str) -> dict[str, Any]:
    data, (part, chosen) = candidate.data, _unseen_cases(candidate, Run.open(folder))
    if not chosen.any():
        return {"cases": 0}
    ours, theirs = candidate.tested.ranking[chosen], live.ranks_of(candidate, part)[chosen]
    theirs.cases[:] = ours.cases
    users = data.sequence_users[data.sequence_of(data.targets(Split.TEST)[chosen])]
    means = (float(case_scores(one.ranks, one.cases, metric).mean()) for one in (ours, theirs))
    found = dict(zip(("candidate", "live"), means, strict=True)) | {"cases": ours.count_cases()}
    return found | {"difference": paired_difference(ours, theirs, users, metric)}


def _compare(candidate: Any, live: Any, folder: Path) -> Decision:
    if not (isinstance(candidate, Recommender) and isinstance(live, Recommender)):
        raise Unsupported("Only two next-item runs can be compared by their lists.", _FORCE)
    if not candidate.data.counts()["test_cases"]:
        raise NoData("The new run has no test cases to compare it on.", _FORCE)
    metric, baseline = comparable(candidate.settings["valid_metric"]), candidate.baseline()
    scores = {"metric": metric, "protocol": candidate.tested.protocol.describe(candidate.data, candidate.settings)}
    scores |= (found := _against_live(candidate, live, folder, metric))
    scores["baseline"] = {"model": baseline["model"], "difference": (margin := baseline["difference"][metric])}
    if not found["cases"]:
        return Decision(False, f"The live run was fitted on all test cases of the new one. {_FORCE}", scores=scores)
    text = f"On {found['cases']:,} cases that neither was fitted on, its {metric} is {found['candidate']:.4f}"
    text += f" and the live run's {found['live']:.4f} (p = {found['difference']['p_value']:.2g}, paired by user)."
    text += f" Against {baseline['model']}, the best simple rule, it has {margin['value']:+.4f} on all its test cases."
    if found["difference"]["value"] < 0 and found["difference"]["p_value"] < LEVEL:
        return Decision(False, f"The new run is significantly worse than the live one. {text}", scores=scores)
    if margin["value"] < 0:
        return Decision(False, f"The new run is worse than the simple baseline. {text}", scores=scores)
    return Decision(True, f"The new run is not worse. {text}", scores=scores)


def _point(link: Path, folder: Path) -> None:
    """In one step, so that a server always finds a run. The link is relative, and survives a move of both."""
    make_folder(link.parent)
    new = link.with_name(f".{link.name}.{os.getpid()}.partial")
    with writing(link):
        new.symlink_to(os.path.relpath(folder, link.parent.resolve()), target_is_directory=True)
        new.replace(link)


def _ready(folder: Path, load: Callable[[Path], Any]) -> Any:
    if not Run.open(folder).result_file.exists():
        raise NoData(f"{folder} is not finished. Go on with `recx train --resume`.")
    (opened := load(folder)).warm_up()
    return opened


def promote(run: Path, link: Path, load: Callable[[Path], Any], force: bool, progress: Progress) -> Decision:
    if link.exists() and not link.is_symlink():
        raise BadOutput(f"{link} is no link, and would be lost. Give --link a new name.", path=link)
    candidate = _ready(folder := run.resolve(), load)
    if not link.is_symlink():
        decision = Decision(True, "There was no live run to compare it with.")
        differences = Run.open(folder).result().get("baseline", {}).get("difference", {})
        if any(found["value"] < 0 for found in differences.values()):
            progress.warn(f"{run} is worse than the best simple rule. `recx study shortlist` may find a better model.")
        _point(link, folder)
        return decision
    if (previous := link.resolve()) == folder:
        return Decision(True, "It already was the live run.")
    try:
        live = None if force else _ready(previous, load)
    except (NotFound, Damaged) as error:
        decision = Decision(True, f"The live run cannot be opened: {error.message}")
    else:
        decision = Decision(True, "It was forced.") if force else _compare(candidate, live, previous)
    if link.resolve() != previous:
        raise BadOutput(f"{link} was repointed during the comparison. Run the command again.", path=link)
    if decision.promoted:
        _point(link, folder)
    decision.previous = str(previous)
    return decision
