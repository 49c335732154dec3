"""Charts of what one run's method logs or learns, such as expert loads or filter spectra."""

from collections.abc import Iterator

import numpy as np
import safetensors
from matplotlib.axes import Axes

from recbole_ext.runs.finished import Finished
from recbole_ext.runs.folder import reading
from recbole_ext.studies.charts import Chart, by_step, chart, legend, short

_MOST_LABELS, _MOST_LINES = 60, 12
_IN_EVERY_ENTRY = ("step", "loss", "valid", "train_seconds")


def _shares(axes: Axes, run: Finished, key: str, layer: int, part: str) -> None:
    history = [entry for entry in run.result["history"] if key in entry]
    shares = np.array([entry[key][layer] for entry in history]).T
    steps = [entry["step"] + side for entry in history for side in (-0.5, 0.5)]
    handles = axes.stackplot(steps, shares.repeat(2, 1), alpha=0.85)
    by_step(axes, run, "share")
    axes.set(ylim=(0, 1), xlim=(steps[0], steps[-1]))
    legend(axes, handles[:12], [f"{part} {number + 1}" for number in range(len(handles[:12]))])


def _logged(axes: Axes, run: Finished, keys: list[str]) -> None:
    lines = []
    for key in keys:
        points = {entry["step"]: entry[key] for entry in run.result["history"] if key in entry}
        lines += axes.plot(list(points), list(points.values()), marker=".")
    by_step(axes, run, "")
    legend(axes, lines, [key.replace("_", " ") for key in keys])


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
        axes.set_xticks(range(len(scores)), [short(name) for name in scores], rotation=90, fontsize=6)
    axes.set(ylabel="macro-F1 x 100", xlabel="client")
    axes.legend(lines, map(short, names), frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))


def _confusion(axes: Axes, counts: list[list[int]], classes: list[str]) -> None:
    matrix = np.array(counts)
    image = axes.imshow(matrix / np.maximum(matrix.sum(1, keepdims=True), 1), cmap="Blues", vmin=0, vmax=1)
    if len(classes) <= _MOST_LABELS:
        axes.set_xticks(range(len(classes)), [short(name) for name in classes], rotation=90)
        axes.set_yticks(range(len(classes)), [short(name) for name in classes])
    axes.set(xlabel="prediction", ylabel="truth")
    axes.grid(False)
    axes.figure.colorbar(image, label="share of the true class")


def _own_value(axes: Axes, run: Finished, key: str) -> None:
    """A value with several numbers gets a line for each of its first ones."""
    points = {entry["step"]: np.ravel(entry[key])[:_MOST_LINES] for entry in run.result["history"] if key in entry}
    width = min(map(len, points.values()))
    lines = axes.plot(list(points), np.array([row[:width] for row in points.values()], float), marker=".")
    by_step(axes, run, short(key))
    if width > 1:
        legend(axes, lines, list(map(str, range(width))))


def own_pictures(run: Finished) -> Iterator[Chart]:
    result = run.result
    for key, part, title in (("expert_load", "expert", "Expert load"), ("group_shares", "group", "Group shares")):
        for layer in range(len(next((entry[key] for entry in result["history"] if key in entry), []))):
            yield chart(f"{title}, layer {layer + 1}", _shares, run, key, layer, part)
    crossing = ("cross_domain_attention", "penalty_weight", "gradient_cosine")
    if keys := [key for key in crossing if any(key in entry for entry in result["history"])]:
        yield chart("Cross-domain attention and the penalty's weight", _logged, run, keys)
    if ":" in str(result.get("model")):  # A user's class.
        charted = (*_IN_EVERY_ENTRY, *crossing, "expert_load", "group_shares")
        for key in dict.fromkeys(key for entry in result["history"] for key in entry if key not in charted):
            yield chart(f"Logged value {key}", _own_value, run, key)
    if run.settings.get("filter_mode") in ("causal", "circular", "time"):
        with reading(run.run.best_file), safetensors.safe_open(run.run.best_file, "np") as file:
            filters = [file.get_tensor(name) for name in sorted(file.keys()) if name.endswith(".filter.weight")]
        for layer, weight in enumerate(filters):
            yield chart(f"Filter spectrum, layer {layer + 1}", _spectrum, run, weight)
    if result.get("test_by_client"):
        yield chart("Each client's test scores", _clients, result["test_by_client"], height=3.6)
        score = "global" if "global" in result["test_confusion"] else "personalization"
        yield chart(f"Confusion ({score})", _confusion, result["test_confusion"][score], result["classes"], height=3.6)
