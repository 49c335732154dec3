"""Models of merged domains against models of one domain alone, on that domain's cases."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from recbole_ext.errors import InputError
from recbole_ext.studies.arms import Scored, on_common_cases, paired


def _settings_apart(ours: Scored, theirs: Scored) -> int:
    settings = theirs.arm.runs[0].settings
    return sum(settings.get(key) != value for key, value in ours.arm.runs[0].settings.items() if key != "seed")


def _pairs(column: Sequence[Scored]) -> Iterator[tuple[Scored, Scored, Scored]]:
    """The merged arm of the same model whose settings are closest to a single-domain arm's; that arm; and its whole."""
    for alone in (one for one in column if one.cases[0].part_of):
        if merged := [one for one in column if not one.cases[0].part_of and one.arm.model == alone.arm.model]:
            with suppress(InputError):
                yield *on_common_cases(min(merged, key=partial(_settings_apart, alone)), alone), alone


def transfer(column: Sequence[Scored]) -> Iterator[dict[str, Any]]:
    """`column` has the arms of one data set under one metric."""
    for ours, theirs, alone in _pairs(column):
        domain = {"domain": alone.arm.runs[0].settings["single_domain"]}
        for group, mask in {"all": None, **ours.cases[0].groups.get("switch", {})}.items():
            means = {"merged": ours.mean(mask), "alone": theirs.mean(mask)}
            yield paired(ours, theirs, mask) | domain | {"group": group} | means


def attention_by_outcome(column: Sequence[Scored]) -> Iterator[dict[str, Any]]:
    """The AutoCDSR paper's table: attention across domains, by whether the single and the merged model were right.

    A case is right if it scores above 0. Runs are matched by seed, and cases are pooled over the seeds. Each model on
    the merged one's backbone is shown on the same cases.
    """
    for merged, single, alone in _pairs(column):
        shown = []
        for one in column:
            backbone = one.arm.runs[0].settings.get("backbone", one.arm.model)
            if backbone == merged.arm.model and not one.cases[0].part_of and one.cases[0].attention is not None:
                with suppress(InputError):
                    shown.append(on_common_cases(one, alone)[0])
        by_seed = [
            {run.result["seed"]: cases for run, cases in zip(one.arm.runs, one.cases, strict=True)}
            for one in (single, merged, *shown)
        ]
        if not (seeds := sorted(set.intersection(*map(set, by_seed)))):
            continue
        rights = [np.concatenate([cases[seed].values > 0 for seed in seeds]) for cases in by_seed[:2]]
        about = {
            "dataset": alone.arm.dataset,
            "metric": alone.metric,
            "domain": alone.arm.runs[0].settings["single_domain"],
        }
        for one, cases in zip(shown, by_seed[2:], strict=True):
            attention = np.concatenate([np.asarray(cases[seed].attention) for seed in seeds])
            for of_single, of_merged in itertools.product((True, False), repeat=2):
                if (mask := (rights[0] == of_single) & (rights[1] == of_merged)).any():
                    outcome = {"alone_right": of_single, "merged_right": of_merged, "cases": int(mask.sum())}
                    yield about | {"name": one.arm.name} | outcome | {"attention": float(attention[mask].mean())}
