"""What a paper or a decision needs: models by data set and metric, ablations, and which model to use."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from recbole_ext.display import Cell, PValue, Table, shown
from recbole_ext.significance import LEVEL, smaller_is_better
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.report.tables import marked, protocol_note
from recbole_ext.studies.stats.arms import Scored, paired, same_cases, with_holm

_MARGIN = 0.01  # A faster model is preferred if its validation score is within this share of the best.
Column = tuple[str, str]  # A data set and a metric.
Columns = dict[Column, dict[str, Scored]]
Tests = dict[tuple[Column, str], dict[str, Any]]


def _only(columns: Columns, names: Sequence[str]) -> Columns:
    """With these variants, as far as they have the test cases and the protocol of the first."""
    chosen = {key: [column[name] for name in names if name in column] for key, column in columns.items()}
    return {key: {x.arm.name: x for x in own if same_cases(x, own[0])} for key, own in chosen.items() if own}


def _main_names(columns: Columns, study: StudyFolder | None) -> list[str]:
    """Without ablations, sweeps and single domains, unless the study has nothing else."""
    everyone = {name: one for column in columns.values() for name, one in column.items()}
    apart = {*study.bases, *study.sweeps} - {*study.proposed} if study else set()
    names = [name for name, one in everyone.items() if name not in apart and not one.cases[0].part_of]
    return names or list(everyone)


def main_columns(columns: Columns, study: StudyFolder | None) -> Columns:
    return _only(columns, _main_names(columns, study))


def _names(columns: Columns) -> list[str]:
    return list(dict.fromkeys(name for column in columns.values() for name in column))


def _tests(pairs: Iterable[tuple[Column, Scored, Scored]]) -> Tests:
    rows = [paired(ours, theirs) | {"column": column, "sign": ours.sign} for column, ours, theirs in pairs]
    return {(row["column"], row["name"]): row for row in with_holm(rows)}


def _mark(test: dict[str, Any] | None) -> str:
    return "" if not test or not test["significant"] else "*" if test["sign"] * test["difference"] > 0 else "†"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:+.1%}"


def _score(one: Scored) -> str:
    mean, deviation = shown(one.mean()), one.deviation()
    return mean if deviation is None else f"{mean} ± {deviation:.{len(mean.partition('.')[2])}f}"


def _ranked_cells(column: dict[str, Scored], marks: dict[str, str]) -> dict[str, Cell]:
    """Scores that are printed alike get the same emphasis."""
    printed = {name: one.sign * float(shown(one.mean())) for name, one in column.items()}
    styles = dict(zip(sorted(set(printed.values()), reverse=True), ("bold", "underline"), strict=False))
    return {name: Cell(_score(one), styles.get(printed[name], ""), marks[name]) for name, one in column.items()}


def _table(key: str, title: str, columns: Columns, rows: list[list[Any]], tests: Tests, note: str) -> Table:
    scored = [one for column in columns.values() for one in column.values()]
    seeds = sorted({len(one.cases) for one in scored if not one.arm.is_fixed} or {1})
    lead = f"Mean ± standard deviation over {' or '.join(map(str, seeds))} seeds." if seeds != [1] else "One run each."
    if covers := " or ".join(dict.fromkeys(test["covers"] for test in tests.values())):
        note += f" (paired test over {covers}, p < {LEVEL} after Holm's correction)."
    usual = {dataset: next(iter(column.values())).cases[0].protocol for (dataset, _), column in columns.items()}
    unusual = [(one.arm.name, own) for one in scored if (own := one.cases[0].protocol) != usual[one.arm.dataset]]
    missing = " A dash marks a run that is missing or not comparable." if any(None in row for row in rows) else ""
    note = f"{lead} {note}{missing} {protocol_note([*usual.items(), *unusual])}"
    header, groups = ["Model", *(metric for _, metric in columns)], ["", *(dataset for dataset, _ in columns)]
    improving = {one.arm.name for one in scored if one.arm.still_improving}
    return marked(Table(key, title, header, rows, note, groups), [row[0] in improving for row in rows])


def _proposed(columns: Columns, study: StudyFolder | None) -> list[str]:
    """The study's choice; or else the variants that are the user's own classes; or else the last variant."""
    arms = {name: one.arm for column in columns.values() for name, one in column.items()}
    models = {name: arm.model for name, arm in arms.items() if arm.runs[0].entry.target}  # No built-in baseline.
    if study and study.proposed:
        return [name for name in study.proposed if name in models]
    own = [name for name, model in models.items() if ":" in model]
    return own if 0 < len(own) < len(models) else list(models)[1:][-1:]


def _budget(columns: Columns, study: StudyFolder) -> str:
    searched = {
        (dataset, name): study.search_folder(dataset, name).is_dir()
        for (dataset, _), column in columns.items()
        for name in column
    }
    without = dict.fromkeys(name for (_, name), found in searched.items() if not found)
    exception = f", except for {', '.join(without)}, which had no search" if without else ""
    return f" Each model had a budget of {study.trials} tuning trials{exception}."


def _absent(columns: Columns, study: StudyFolder) -> list[str]:
    """The variants and data sets that belong in the table, and have no score."""
    present = {*_names(columns), *({*study.bases, *study.sweeps} - {*study.proposed})}
    datasets = {dataset for dataset, _ in columns}
    return [name for name in study.variants if name not in present] + [
        one for one in study.datasets if one not in datasets
    ]


def paper_table(columns: Columns, study: StudyFolder | None) -> Table:
    absent = _absent(columns, study) if study else []
    everyone, columns = _main_names(columns, study), main_columns(columns, study)
    proposed, pairs = _proposed(columns, study), []
    for key, column in columns.items():
        if baselines := [one for name, one in column.items() if name not in proposed]:
            best = max(baselines, key=lambda one: one.sign * one.mean())
            pairs += [(key, column[name], best) for name in proposed if name in column]
    tests = _tests(pairs)
    cells = [_ranked_cells(own, {name: _mark(tests.get((key, name))) for name in own}) for key, own in columns.items()]
    order = sorted(_names(columns), key=proposed.__contains__)
    rows: list[list[Any]] = [[name, *(column.get(name) for column in cells)] for name in order]
    for name in proposed if tests else ():
        gains = (tests.get((key, name)) for key in columns)
        shares = (test and Cell(_percent(test["relative"] and test["sign"] * test["relative"])) for test in gains)
        rows.append([f"Gain of {name}", *shares])
    note = "The best is in bold, and the second is underlined."
    note += _budget(columns, study) if study and study.trials else ""
    if absent:
        note += f" Left out, because they are not finished or cannot be scored: {', '.join(absent)}."
    if others := [name for name in everyone if name not in order]:
        note += f" Left out, because their test cases or protocol differ: {', '.join(others)}."
    if tests:
        note += " The gain is over the best baseline. * is significantly better than that baseline, and † worse"
    return _table("paper", "Test scores", columns, rows, tests, note)


def ablation_tables(columns: Columns, study: StudyFolder, bases: dict[str, str]) -> list[Table]:
    """`bases` has each ablation's full model."""
    tables, scored = [], _names(columns)
    for base in dict.fromkeys(bases.values()):
        names = [name for name in scored if bases.get(name) == base]
        own = {key: column for key, column in _only(columns, [base, *names]).items() if base in column}
        tests = _tests(
            (key, column[name], column[base]) for key, column in own.items() for name in names if name in column
        )
        rows: list[list[Any]] = [[base, *(Cell(_score(column[base])) for column in own.values())]]
        for name in names:
            found = [(column.get(name), tests.get((key, name))) for key, column in own.items()]
            rows.append([name, *(one and Cell(_score(one), mark=_mark(test)) for one, test in found)])
            rows.append(["(change)", *(test and Cell(_percent(test["relative"])) for _, test in found)])
        note = "They keep its tuned settings. " if study.trials and study.bases else ""
        note = f"Below each variant is its change from {base}. {note}† is significantly worse, and * better"
        tables += [_table("ablation", f"Ablations of {base}", own, rows, tests, note)] if tests else []
    return tables


def _lead(test: dict[str, Any]) -> str:
    size = "" if test["relative"] is None else f" of {abs(test['relative']):.1%}"
    return f"lead{size} in test {test['metric']}"


def _evidence(test: dict[str, Any], key: str = "p_unadjusted") -> str:
    p = shown(PValue(test[key]))
    return f"(p {'< ' + p[1:] if p[0] == '<' else '= ' + p}, over {test['covers']})"


def _choice(models: list[Scored], valid_metric: str) -> tuple[Scored, str]:
    """By validation scores alone: the best model, or the fastest of those within `_MARGIN` of it. With the reason."""
    sign = -1 if smaller_is_better(valid_metric) else 1
    scores = {one.arm.name: sign * (one.arm.validation(valid_metric) or 0) for one in models}
    best = max(scores.values())
    close = [one for one in models if scores[one.arm.name] >= best - _MARGIN * abs(best)]
    chosen = min(close, key=lambda one: one.arm.seconds())
    if scores[chosen.arm.name] == best:
        return chosen, f"it is best in validation {valid_metric}"
    leader = max(scores, key=scores.__getitem__)
    return chosen, f"it trains faster than {leader}, and is within {_MARGIN:.0%} of it in validation {valid_metric}"


def _test_evidence(chosen: Scored, others: list[Scored]) -> str:
    """A lead over all others needs no correction for many tests. The claim that any one of them is better does."""
    others = sorted(others, key=lambda one: -one.sign * one.mean())
    rival, against = others[0], with_holm([paired(one, chosen) for one in others])
    if shown(chosen.mean()) == shown(rival.mean()):
        return f"It is level with {rival.arm.name} in test {chosen.metric}."
    if chosen.sign * (chosen.mean() - rival.mean()) < 0:
        verdict = "is significant at 5%" if against[0]["significant"] else "could be chance"
        return f"{rival.arm.name} has a {_lead(against[0])}, which {verdict} {_evidence(against[0], 'p_value')}."
    tests = [(one, paired(chosen, one)) for one in others]
    rival, test = next(((one, test) for one, test in tests if test["p_unadjusted"] >= LEVEL), tests[0])
    verdict = "is significant at 5%" if test["p_unadjusted"] < LEVEL else "could be chance"
    return f"Its {_lead(test)} over {rival.arm.name} {verdict} {_evidence(test)}."


def _sentence(models: list[Scored], valid_metric: str) -> str:
    chosen, reason = _choice(models, valid_metric)
    return f"Use {chosen.arm.name}: {reason}. {_test_evidence(chosen, [one for one in models if one is not chosen])}"


def advice(columns: Columns) -> Iterator[str]:
    """By the first metric. All models are ranked by the `valid_metric` of the first."""
    first = {dataset: column for (dataset, _), column in reversed(columns.items())}
    for dataset, column in reversed(first.items()):
        metric = next(iter(column.values())).arm.valid_metric
        models = [one for one in column.values() if one.arm.validation(metric) is not None]
        text = f"There is no advice, because it needs two models with a validation {metric}."
        yield (f"{dataset}: " if len(first) > 1 else "") + (_sentence(models, metric) if len(models) > 1 else text)
