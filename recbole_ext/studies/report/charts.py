"""The pictures in a report: scores, learning curves, sweeps, searches, and what one run's method logs or learns."""

import base64
import io
import warnings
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
from recbole_ext.studies.folder import Sweep
from recbole_ext.studies.stats.arms import Arm

_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "recx", "font.size": 9}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25}
_STYLE |= {"axes.axisbelow": True, "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"]}
_STYLE |= {"pdf.fonttype": 42}  # Publishers refuse the default, Type 3.
_INTERVALS = "Bars are 95% intervals."
_MOST_LABELS, _MOST_LINES = 60, 12
_IN_EVERY_ENTRY = ("step", "loss", "valid", "train_seconds")


@dataclass(frozen=True)
class Chart:
    """One picture with its caption. It is drawn anew for each format."""

    title: str
    draw: Callable[[Axes], None]
    height: float
    note: str

    @property
    def caption(self) -> str:
        return f"{self.title}. {self.note}" if self.note else self.title

    def as_url(self) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(self.picture('svg')).decode()}"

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


def chart(title: str, draw: Callable[..., None], *arguments: Any, height: float = 3.0, note: str = "") -> Chart:
    return Chart(title, lambda axes: draw(axes, *arguments), height, note)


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
    for kind, key, title in (("variants", "mean", "Scores"), ("comparisons", "difference", "Paired differences")):
        own = [row for row in found.get(kind, []) if row["dataset"] == arms[0].dataset]
        groups = dict.fromkeys((row["metric"], row.get("baseline")) for row in own)
        for metric, baseline in groups:
            rows = [row for row in own if (row["metric"], row.get("baseline")) == (metric, baseline)]
            named = f"{title} from {baseline}" if len({other for _, other in groups}) > 1 else title
            named += f": {metric}" if len({other for other, _ in groups}) > 1 else ""
            yield chart(
                named,
                _intervals,
                rows,
                key,
                height=1.1 + 0.35 * len(rows),
                note=_INTERVALS + " Ticks are seeds." * (key == "mean"),
            )
    metric = arms[0].valid_metric
    if any(entry["valid"] for arm in arms for entry in arm.runs[0].result["history"]):
        note = "A dot marks the step that was kept."
        yield chart("Validation", _curves, arms, metric, lambda entry: entry["valid"].get(metric), note=note)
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
        handles += axes.plot(places, [row["valid"] for row in rows], marker="o")
    axes.set_ylabel(f"validation {points[0][1]['valid_metric']}")
    if others:
        legend(axes, handles, list(lines))


def sensitivity(sweeps: dict[str, Sweep], dataset: str, found: dict[str, Any]) -> Iterator[Chart]:
    """One chart for each sweep, of the scores that may choose a value. Single domains have different cases."""
    curves: dict[str, list[Any]] = {}
    for row in {row["name"]: row for row in found.get("variants", []) if row["dataset"] == dataset}.values():
        if row["valid"] is not None and (sweep := sweeps.get(row["name"])) and "single_domain" not in sweep["values"]:
            curves.setdefault(sweep["name"], []).append((sweep["values"], row))
    for name, points in curves.items():
        title = f"Sweep {name}: {points[0][1]['valid_metric']}"
        yield chart(title, _sensitivity, points, note="Validation scores, as means over seeds.")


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
    if run.entry.origin == "user" and run.task.step_key == "epochs":  # Only there can a class log values.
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
