"""The pictures in a report: scores, learning curves, sweeps and searches."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from recbole_ext.display import shown
from recbole_ext.runs.finished import Finished
from recbole_ext.studies.arms import Arm
from recbole_ext.studies.folder import Sweep

_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "recx", "font.size": 9}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25}
_STYLE |= {"axes.axisbelow": True, "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"]}
_STYLE |= {"pdf.fonttype": 42}  # Publishers refuse the default, Type 3.


@dataclass(frozen=True)
class Chart:
    """One picture with its caption. It is drawn anew for each format."""

    title: str
    draw: Callable[[Axes], None]
    height: float

    def picture(self, form: str) -> bytes:
        """`form` is svg, pdf or png. In an SVG the browser draws the text, so a font's missing letters do no harm."""
        undated: Any = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(form)
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            figure, content = Figure((5.6, self.height), layout="constrained"), io.BytesIO()
            self.draw(figure.subplots())
            figure.savefig(content, format=form, dpi=200, metadata=undated)
        return content.getvalue()


def short(text: object) -> str:
    whole = shown(str(text))
    return whole if len(whole) <= 36 else "..." + whole[-33:]


def chart(title: str, draw: Callable[..., None], *arguments: Any, height: float = 3.0) -> Chart:
    return Chart(title, lambda axes: draw(axes, *arguments), height)


def legend(axes: Axes, handles: Sequence[Any], labels: Sequence[str]) -> None:
    # Matplotlib hides a label that starts with an underscore.
    texts = [" " + short(label) for label in labels]
    axes.legend(handles, texts, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def by_step(axes: Axes, run: Finished, title: str) -> None:
    axes.set(xlabel=run.task.step_key.removesuffix("s"), ylabel=title)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _curves(axes: Axes, arms: Sequence[Arm], title: str, value: Callable[[dict[str, Any]], Any]) -> None:
    handles = {}
    for index, arm in enumerate(arms):
        for run in arm.runs:
            if points := {entry["step"]: value(entry) for entry in run.result["history"] if value(entry) is not None}:
                kept = [list(points).index(run.result["best_step"])] if run.result["best_step"] in points else []
                style: Any = {"color": f"C{index}", "linestyle": ["-", "--", ":"][index // 10 % 3], "linewidth": 1.1}
                style |= {"marker": "o", "markersize": 4, "markevery": kept}
                [handles[arm.name]] = axes.plot(list(points), list(points.values()), **style)
    by_step(axes, arms[0].runs[0], title)
    legend(axes, list(handles.values()), list(handles))


def _intervals(axes: Axes, rows: list[dict[str, Any]], key: str) -> None:
    for place, row in enumerate(rows):
        axes.plot(row["interval"] or [], [place] * len(row["interval"] or []), color="C0", linewidth=2)
        axes.plot(row[key], place, "o", color="C0")
        axes.plot(row.get("values", []), [place + 0.22] * len(row.get("values", [])), "|", color="0.4")
    if key == "difference":
        axes.axvline(0, color="0.2", linewidth=0.8)
    against = f" minus {short(rows[0]['baseline'])}'s" if key == "difference" else ""
    axes.set(yticks=range(len(rows)), yticklabels=[short(row["name"]) for row in rows], ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel(f"test {rows[0]['metric']}{against}")
    axes.xaxis.set_major_locator(MaxNLocator(5))


def overview(arms: Sequence[Arm], found: dict[str, Any]) -> Iterator[Chart]:
    """For the arms of one data set: intervals and learning curves."""
    for kind, key, title in (
        ("variants", "mean", "Scores, with 95% intervals and each seed"),
        ("comparisons", "difference", "Paired differences, with 95% intervals"),
    ):
        own = [row for row in found.get(kind, []) if row["dataset"] == arms[0].dataset]
        for metric in (metrics := dict.fromkeys(row["metric"] for row in own)):
            rows = [row for row in own if row["metric"] == metric]
            named = f"{title}: {metric}" if len(metrics) > 1 else title
            yield chart(named, _intervals, rows, key, height=1.1 + 0.35 * len(rows))
    metric = arms[0].valid_metric
    if any(entry["valid"] for arm in arms for entry in arm.runs[0].result["history"]):
        title = "Validation. A dot marks the step kept"
        yield chart(title, _curves, arms, metric, lambda entry: entry["valid"].get(metric))
    if any(entry["loss"] is not None for arm in arms for entry in arm.runs[0].result["history"]):
        yield chart("Training loss", _curves, arms, "loss", lambda entry: entry["loss"])


def _places(axes: Axes, key: str, values: list[Any], ticks: bool = True) -> list[float]:
    """Where values lie on the x axis: numbers by their size, on a log scale if they are far apart; others in order."""
    axes.set_xlabel(short(key))
    if all(type(value) in (int, float) for value in values):
        if min(values) > 0 and max(values) >= 8 * min(values):
            axes.set_xscale("log")
        if ticks:
            axes.set_xticks(values, [f"{value:g}" for value in values])
            axes.minorticks_off()
        return values
    names = list(dict.fromkeys(map(str, values)))
    axes.set_xticks(range(len(names)), map(short, names))
    return [names.index(str(value)) for value in values]


def _sensitivity(axes: Axes, points: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    """The first swept setting is on the x axis, and each combination of the others has a line."""
    key, *others = points[0][0]
    lines: dict[str, list[tuple[float, dict[str, Any]]]] = {}
    for place, (values, row) in zip(_places(axes, key, [values[key] for values, _ in points]), points, strict=True):
        lines.setdefault(", ".join(f"{other}={values[other]}" for other in others), []).append((place, row))
    handles = []
    for line in lines.values():
        places, rows = zip(*sorted(line, key=lambda point: point[0]), strict=True)
        means = np.array([row["mean"] for row in rows])
        ends = np.array([row["interval"] or [row["mean"]] * 2 for row in rows])
        handles.append(axes.errorbar(places, means, np.abs(ends.T - means), marker="o", capsize=3))
    axes.set_ylabel(f"test {points[0][1]['metric']}")
    if others:
        legend(axes, handles, list(lines))


def sensitivity(sweeps: dict[str, Sweep], dataset: str, found: dict[str, Any]) -> Iterator[Chart]:
    """One chart for each sweep and metric. Single domains have different cases, so they get none."""
    curves: dict[tuple[str, str], list[Any]] = {}
    for row in found.get("variants", []):
        if row["dataset"] == dataset and (sweep := sweeps.get(row["name"])) and "single_domain" not in sweep["values"]:
            curves.setdefault((sweep["name"], row["metric"]), []).append((sweep["values"], row))
    for (name, metric), points in curves.items():
        yield chart(f"Sweep {name}: {metric}, with 95% intervals", _sensitivity, points)


def _trials(axes: Axes, found: dict[str, Any], key: str | None) -> None:
    numbered = [(number, row) for number, row in enumerate(found["trials"], 1) if row["valid"] is not None]
    values = [row["settings"].get(key) if key else number for number, row in numbered]
    places = _places(axes, key, values, ticks=len(set(values)) <= 5) if key else values
    for state, style in {"complete": "oC0", "pruned": "xC7"}.items():
        if points := [(x, row["valid"]) for x, (_, row) in zip(places, numbered, strict=True) if row["state"] == state]:
            axes.plot(*zip(*points, strict=True), style, label=state)
    if not key:
        axes.set_xlabel("trial")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_ylabel(f"validation {found['metric']}")
    legend(axes, *axes.get_legend_handles_labels())


def search(found: dict[str, Any]) -> Iterator[Chart]:
    yield chart("Each trial's score", _trials, found, None)
    for key in found["best"]["settings"]:
        yield chart(f"Scores by {key}", _trials, found, key)
