"""The pictures in a report, as SVG."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
import safetensors
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from recbole_ext.display import shown
from recbole_ext.runs.finished import Finished
from recbole_ext.runs.folder import reading
from recbole_ext.studies.comparison import Arm

_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "recx", "font.size": 9}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25}
_STYLE |= {"axes.axisbelow": True, "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"]}
_MOST_LABELS = 60


@dataclass(frozen=True)
class Chart:
    """One picture with its caption."""

    title: str
    svg: bytes


def _label(text: object) -> str:
    whole = shown(str(text))
    return whole if len(whole) <= 36 else "..." + whole[-33:]


def _chart(title: str, draw: Callable[..., None], *arguments: Any, height: float = 3.0) -> Chart:
    with matplotlib.rc_context(_STYLE):
        figure, svg = Figure((5.6, height), layout="constrained"), io.BytesIO()
        draw(figure.subplots(), *arguments)
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return Chart(title, svg.getvalue())


def _legend(axes: Axes, handles: Sequence[Any], labels: Sequence[str]) -> None:
    # Matplotlib hides a label that starts with an underscore.
    texts = [" " + _label(label) for label in labels]
    axes.legend(handles, texts, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def _by_step(axes: Axes, run: Finished, title: str) -> None:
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
    _by_step(axes, arms[0].runs[0], title)
    _legend(axes, list(handles.values()), list(handles))


def _intervals(axes: Axes, rows: list[dict[str, Any]], key: str) -> None:
    for place, row in enumerate(rows):
        axes.plot(row["interval"] or [], [place] * len(row["interval"] or []), color="C0", linewidth=2)
        axes.plot(row[key], place, "o", color="C0")
        axes.plot(row.get("values", []), [place + 0.22] * len(row.get("values", [])), "|", color="0.4")
    if key == "difference":
        axes.axvline(0, color="0.2", linewidth=0.8)
    against = f" minus {_label(rows[0]['baseline'])}'s" if key == "difference" else ""
    axes.set(yticks=range(len(rows)), yticklabels=[_label(row["name"]) for row in rows], ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel(f"test {rows[0]['metric']}{against}")
    axes.xaxis.set_major_locator(MaxNLocator(5))


def overview(arms: Sequence[Arm], found: dict[str, Any]) -> Iterator[Chart]:
    """For the arms of one data set: intervals and learning curves."""
    for kind, key, title in (
        ("variants", "mean", "Scores, with 95% intervals and each seed"),
        ("comparisons", "difference", "Paired differences, with 95% intervals"),
    ):
        if rows := [row for row in found.get(kind, []) if row["dataset"] == arms[0].dataset]:
            yield _chart(title, _intervals, rows, key, height=1.1 + 0.35 * len(rows))
    metric = str(arms[0].runs[0].settings.get("valid_metric")).lower()
    if any(entry["valid"] for arm in arms for entry in arm.runs[0].result["history"]):
        title = "Validation. A dot marks the step kept"
        yield _chart(title, _curves, arms, metric, lambda entry: entry["valid"].get(metric))
    if any(arm.runs[0].result["history"] for arm in arms):
        yield _chart("Training loss", _curves, arms, "loss", lambda entry: entry["loss"])


def _shares(axes: Axes, run: Finished, key: str, layer: int, part: str) -> None:
    history = [entry for entry in run.result["history"] if key in entry]
    shares = np.array([entry[key][layer] for entry in history]).T
    steps = [entry["step"] + side for entry in history for side in (-0.5, 0.5)]
    handles = axes.stackplot(steps, shares.repeat(2, 1), alpha=0.85)
    _by_step(axes, run, "share")
    axes.set(ylim=(0, 1), xlim=(steps[0], steps[-1]))
    _legend(axes, handles[:12], [f"{part} {number + 1}" for number in range(len(handles[:12]))])


def _logged(axes: Axes, run: Finished, keys: list[str]) -> None:
    lines = []
    for key in keys:
        points = {entry["step"]: entry[key] for entry in run.result["history"] if key in entry}
        lines += axes.plot(list(points), list(points.values()), marker=".")
    _by_step(axes, run, "")
    _legend(axes, lines, [key.replace("_", " ") for key in keys])


def _spectrum(axes: Axes, run: Finished, weight: np.ndarray) -> None:
    """Over channels, the size of the filter's learned weights."""
    if run.settings["filter_mode"] == "time":
        places, sizes, unit = np.array(run.settings["time_periods"]), np.hypot(*weight), "period, days"
        axes.set_xscale("log")
        axes.set(xticks=places, xticklabels=[f"{days:g}" for days in places])
    else:
        places, unit = np.arange(len(weight)) / run.settings["MAX_ITEM_LIST_LENGTH"], "cycles per event"
        sizes = np.linalg.norm(weight, axis=-1)
    low, middle, high = np.quantile(sizes, [0.1, 0.5, 0.9], axis=1)
    axes.errorbar(places, middle, [middle - low, high - middle], marker="o", capsize=2)
    axes.set(xlabel=unit, ylabel="size: median and 10% to 90% of channels", ylim=(0, None))


def _clients(axes: Axes, scores: dict[str, dict[str, float]]) -> None:
    names = list(dict.fromkeys(name for own in scores.values() for name in own))
    lines = [axes.plot([own.get(name, np.nan) for own in scores.values()], "o", markersize=3.5)[0] for name in names]
    if len(scores) <= _MOST_LABELS:
        axes.set_xticks(range(len(scores)), [_label(name) for name in scores], rotation=90, fontsize=6)
    axes.set(ylabel="macro-F1 x 100", xlabel="client")
    axes.legend(lines, map(_label, names), frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))


def _confusion(axes: Axes, counts: list[list[int]], classes: list[str]) -> None:
    matrix = np.array(counts)
    image = axes.imshow(matrix / np.maximum(matrix.sum(1, keepdims=True), 1), cmap="Blues", vmin=0, vmax=1)
    if len(classes) <= _MOST_LABELS:
        axes.set_xticks(range(len(classes)), [_label(name) for name in classes], rotation=90)
        axes.set_yticks(range(len(classes)), [_label(name) for name in classes])
    axes.set(xlabel="prediction", ylabel="truth")
    axes.grid(False)
    axes.figure.colorbar(image, label="share of the true class")


def own_pictures(run: Finished) -> Iterator[Chart]:
    """Charts of what the run's method logs or learns, such as expert loads or filter spectra."""
    result = run.result
    for key, part, title in (("expert_load", "expert", "Expert load"), ("group_shares", "group", "Group shares")):
        for layer in range(len(next((entry[key] for entry in result["history"] if key in entry), []))):
            yield _chart(f"{title}, layer {layer + 1}", _shares, run, key, layer, part)
    crossing = ("cross_domain_attention", "penalty_weight", "gradient_cosine")
    if keys := [key for key in crossing if any(key in entry for entry in result["history"])]:
        yield _chart("Cross-domain attention and the penalty's weight", _logged, run, keys)
    if run.settings.get("filter_mode") in ("causal", "circular", "time"):
        with reading(run.run.best_file), safetensors.safe_open(run.run.best_file, "np") as file:
            filters = [file.get_tensor(name) for name in sorted(file.keys()) if name.endswith(".filter.weight")]
        for layer, weight in enumerate(filters):
            yield _chart(f"Filter spectrum, layer {layer + 1}", _spectrum, run, weight)
    if result.get("test_by_client"):
        yield _chart("Each client's test scores", _clients, result["test_by_client"], height=3.6)
        score = "global" if "global" in result["test_confusion"] else "personalization"
        yield _chart(f"Confusion ({score})", _confusion, result["test_confusion"][score], result["classes"], height=3.6)
