"""The next-item task."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext import registry
from recbole_ext.config import properties
from recbole_ext.config.settings import Layer
from recbole_ext.data.dataset import MANY_REPEATS, STORED_APART, UNSCORED, Dataset, Split
from recbole_ext.display import Table, protocol_name
from recbole_ext.errors import NotFound, quoted
from recbole_ext.next_item.choices import served_defaults
from recbole_ext.next_item.evaluation.per_case import case_scores, comparable, ranking_metric
from recbole_ext.next_item.evaluation.protocols import Protocol, cold_notes, repeats_advice, table_protocols
from recbole_ext.next_item.loading import load_dataset
from recbole_ext.next_item.settings import (
    NextItemSettings,
    check,
)
from recbole_ext.next_item.warm_start.settings import leakage_warnings
from recbole_ext.progress import Progress
from recbole_ext.runs.finished import Cases, Finished, ids_digest
from recbole_ext.runs.folder import Run
from recbole_ext.tasks import Job, Task

RANKS, INITIAL = "ranks.csv", "initial.safetensors"
STAGES = {  # See `Task.stages`.
    "fit_validation": ("with-valid.safetensors", "with-valid-last.safetensors"),
    "refit": ("refit.safetensors", "refit-last.safetensors"),
}
_IN_EACH_ROW = ("split", "mode", "mask_seen", "sampler", "eval_seed", "cases_with_fewer_negatives")


def weight_files(run: Run, settings: NextItemSettings) -> dict[Split, Path]:
    """A run holds up to three models, by the last part that each was trained on. The last of them is served."""
    files = {Split.TRAIN: run.best_file}
    files |= {Split.VALID: run.folder / STAGES["fit_validation"][0]} if settings["fit_validation"] else {}
    return files | ({Split.TEST: run.folder / STAGES["refit"][0]} if settings["refit"] else {})


def written_weights(run: Run, settings: NextItemSettings) -> dict[Split, Path]:
    """Those of the `weight_files` that an unfinished run has so far."""
    return {
        part: path for part, path in weight_files(run, settings).items() if path.exists() or run.result_file.exists()
    }


_LENGTHS = {"1-4": 0, "5-9": 5, "10-19": 10, "20-49": 20, "50-199": 50, "200+": 200}  # From name to the least.
_IDS = ["user", "item", "history_length"]
_OF_CANDIDATES = ("mode", "sampler", "eval_seed", "candidates", "repeats", "mask_seen")


def _protocol(report: dict[str, Any]) -> Protocol:
    described = report["protocol"]
    return Protocol(described["mode"], described["mask_seen"], described.get("sampler"))


def _groups(table: Any) -> dict[str, dict[str, np.ndarray]]:
    band = np.searchsorted(list(_LENGTHS.values()), table["history_length"].to_numpy(np.int64), "right") - 1
    groups = {"history_length": {title: band == i for i, title in enumerate(_LENGTHS) if (band == i).any()}}
    if "domain" in table:
        groups["domain"] = {one: (table["domain"] == one).to_numpy() for one in sorted(set(table["domain"]))}
    if "switch" in table and (switch := (table["switch"] == "1").to_numpy()).any():
        groups["switch"] = {name: mask for name, mask in (("same domain", ~switch), ("switch", switch)) if mask.any()}
    return groups


def _blend_in_words(blend: dict[str, Any], metric: str) -> str:
    if "weight" in blend:
        return f"These scores are of a blend with {blend['model']}, whose weight is {blend['weight']:g}."
    if "valid_with" not in blend:
        return "There are too few validation cases to fit the blend, so these scores are of the network alone."
    blended, alone = (blend[key].get(metric, 0) for key in ("valid_with", "valid_without"))
    verdict = "These scores are of the learned blend" if blend["used"] else "The learned blend is not used"
    return f"{verdict}. Validation cases that it was not fitted on have {blended:.4f} with it, and {alone:.4f} without."


def _beside_baseline(report: dict[str, Any], baseline: dict[str, Any], names: list[str]) -> Table:
    def in_words(found: dict[str, Any] | None) -> str | None:
        if not found:
            return None
        return "{:+.4f} to {:+.4f}".format(*found["interval"]) if found["interval"] else "unknown"

    differences = [baseline["difference"].get(name) for name in names]
    rows = [
        [report["model"], *map(report["test"].get, names)],
        [f"{baseline['model']}, the best simple rule", *map(baseline["test"].get, names)],
        ["difference", *(found and f"{found['value']:+.4f}" for found in differences)],
        ["95% interval, paired by user", *map(in_words, differences)],
    ]
    return Table("baseline", "", ["Beside the baseline", *names], rows)


def _recbole_defaults(model: str) -> dict[str, Any]:
    own = properties.of_recbole(f"model/{model}")
    return own | ({"numerical_features": []} if "selected_features" in own else {})


class NextItemTask(Task):
    """Which item does a user take next?"""

    name, step_key, unit, property_files = "next_item", "epochs", "users", ("packed",)
    Settings, Data = NextItemSettings, Dataset
    cases_file, input_files, stages, stored_apart, unscored = RANKS, (INITIAL,), STAGES, STORED_APART, UNSCORED
    check, load_data = staticmethod(check), staticmethod(load_dataset)

    def refusal(self, key: str, value: Any) -> str | None:
        if key in ("noise_multiplier", "clip_update", "laplace_noise", "privacy_delta") and value:
            return f"{key} cannot be honoured: this model does not clip its updates or add noise"
        if key == "engine" and str(value).lower() == "flower":
            return "this model is not federated, so it cannot use Flower. For several processes, use torchrun"
        return None

    def class_defaults(self, classes: Iterable[type]) -> dict[str, Any]:
        ours, found = {entry.target: entry for entry in registry.MODELS}, dict[str, Any]()
        for base in classes:
            if base.__module__.startswith("recbole."):
                found |= _recbole_defaults(base.__name__)
            elif entry := ours.get(f"{base.__module__}:{base.__name__}"):
                found |= self.model_defaults(entry)
            else:
                found |= vars(base).get("defaults", {})
        return found

    def model_defaults(self, entry: registry.Entry, given: Layer | None = None) -> dict[str, Any]:
        """A model with a backbone has its defaults too. A user's class has its bases', and its own `defaults`."""
        if entry.origin != "recx":
            is_own = entry.origin == "user"
            return self.class_defaults(entry.load().__mro__[::-1]) if is_own else _recbole_defaults(entry.name)
        shared, own = {} if entry.counting else self.shared_defaults(), properties.read(f"model/{entry.name}")
        if "backbone" in own:  # The settings for masking exist on either, so that a RecBole script can switch it.
            bert, backbone = properties.read("model/BERT4Rec"), (given or {}).get("backbone") or own["backbone"]
            shared |= {key: bert[key] for key in ("mask_ratio", "ft_ratio")}
            shared |= bert if str(backbone).lower() == "bert4rec" else properties.read("model/SASRec")
        return shared | own

    def preset(self, name: str, entry: registry.Entry | None) -> dict[str, Any]:
        """A model that learns nothing stays a plain baseline, and takes only the preset's protocol."""
        preset = super().preset(name, entry)
        return preset if not entry or entry.learns else {key: preset[key] for key in preset.keys() & {"mask_seen"}}

    def defaults_for_data(self, given: Layer, entry: registry.Entry | None) -> dict[str, Any]:
        return served_defaults(given, entry)

    def choices(self, data: Dataset) -> dict[str, Any]:
        return {key: choice["value"] for key, choice in data.choices.items()}

    def job(self, run: Run, settings: Any, data: Any, device: Any, progress: Progress) -> Job:
        from recbole_ext.next_item.job import NextItemJob

        return NextItemJob(run, settings, data, device, progress)

    def open(self, run: Run, device: str, progress: Progress) -> Any:
        return self.open_with_items(run, device, progress, None, None)

    def open_with_items(self, run: Run, device: str, progress: Progress, items: Path | None, encoding: Any) -> Any:
        from recbole_ext.next_item.service.recommender import Recommender

        return Recommender(run, device, items, progress, encoding)

    def warnings(self, result: dict[str, Any]) -> list[str]:
        return [*super().warnings(result), *leakage_warnings(result)]

    def summary(self, result: dict[str, Any], settings: NextItemSettings) -> Iterator[str]:
        if (share := result.get("repeat_share")) and settings["mask_seen"] != (share < MANY_REPEATS):
            yield repeats_advice(share)
        yield from cold_notes(result["counts"])
        if text := result.get("text"):
            yield f"Item text from {text['encoder']}, for {text['coverage']:.1%} of items"
        if result["valid"]:
            metric = settings["valid_metric"].lower()
            score = f"{metric} {result['valid'][metric]:.4f} ({protocol_name(result['valid_protocol'])})"
            chosen = f"Epoch {result['best_step']} of {len(result['history'])} is best on validation"
            yield f"{'Validation' if result.get('train_mode') == 'counting' else chosen}: {score}"
        if blend := result.get("blend"):
            yield _blend_in_words(blend, settings["valid_metric"].lower())
        if "cross_domain_attention" in result:
            yield f"Share of attention that crosses domains: {result['cross_domain_attention']:.4f}"

    def tables(self, report: dict[str, Any], part: str) -> list[Table]:
        """A row for each protocol, and then rows for new and repeated targets and for each domain."""
        reports, protocol = report.get("protocols", [report]), report["protocol"]
        if not (names := list(dict.fromkeys(metric for one in reports for metric in one[part]))):
            return [Table(part, "There are no test cases.", [], [])]
        rows = [[protocol_name(one["protocol"]), *map(one[part].get, names)] for one in reports]
        unusual = [f"{key} {value}" for key, value in protocol.items() if key not in (*_IN_EACH_ROW, "benchmark")]
        title = f"{part.title()} ({', '.join([protocol['split'], *unusual])})"
        found = [Table(part, "", [title, *names], rows)]
        if not protocol.get("benchmark", True):  # Its protocol is too long for a column.
            found = [Table(part, f"{title.removesuffix(')')}, benchmark false)", [part.title(), *names], rows)]
        if baseline := report.get("baseline", {}) if part == "test" else {}:
            found.append(_beside_baseline(report, baseline, names))
        if options := report.get("options"):
            columns, recall = list(options["none"]), next((x for x in reversed(names) if "recall" in x), names[0])
            changes = (f"{own[recall] - options['none'][recall]:+.4f}" for own in options.values())
            rows = [[name, x, *map(own.get, columns)] for (name, own), x in zip(options.items(), changes, strict=True)]
            found.append(Table("options", "", ["By option", f"change in {recall}", *columns], rows))
        if kinds := report.get(f"{part}_by_case"):
            rows = [[kind.replace("_", " "), *map(row.get, ["cases", *names])] for kind, row in kinds.items()]
            found.append(Table("by_case", "", ["By kind of case", "cases", *names], rows))
        if (kinds := report.get(f"{part}_by_repeat")) and kinds["repeat"]["cases"]:
            rows = [[kind, *map(row.get, ["cases", *names])] for kind, row in kinds.items()]
            for kind, row in baseline.get("test_by_repeat", {}).items():
                rows.append([f"{kind}, by {baseline['model']}", *map(row.get, ["cases", *names])])
            found.append(Table("by_repeat", "", [f"By target ({protocol_name(protocol)})", "cases", *names], rows))
        if (cart := report.get("cart")) and part == "test":
            own = {f"of a {who}": row for who, row in cart["test"].items()} | {"by EASE": cart["baseline"]["test"]}
            rows = [[title, cart["cases"], *map(row.get, names)] for title, row in own.items()]
            found.append(Table("cart", "", ["The rest of a cart, given a random half", "cases", *names], rows))
        if groups := report.get(f"{part}_by_domain"):
            total = {"cases": sum(group["cases"] for group in groups.values())}
            means = [(f"({kind} mean)", report[f"{part}_{kind}"] | total) for kind in ("macro", "micro")]
            rows = [[title, *map(row.get, ["cases", *names])] for title, row in [*groups.items(), *means]]
            found.append(Table("by_domain", "", [f"By domain ({protocol_name(protocol)})", "cases", *names], rows))
        if groups := report.get(f"{part}_by_switch"):
            rows = [[title, *map(row.get, ["cases", *names])] for title, row in groups.items()]
            found.append(Table("by_switch", "", ["By the domain of the event before", "cases", *names], rows))
        return found

    def default_metric(self, run: Finished) -> str:
        return comparable(str(run.settings.get("valid_metric")))

    def comparable_by(self, settings: NextItemSettings, metric: str | None) -> list[str]:
        ranking_metric(metric or "ndcg@10")
        return [protocol.name for protocol in table_protocols(settings)]

    def cases(self, run: Finished, metric: str, protocol: str | None) -> Cases:
        ranking_metric(metric)
        reports = {_protocol(report).name: report for report in run.result["protocols"]}  # By column of ranks.csv.
        if (name := (protocol or next(iter(reports))).lower()) not in reports:
            raise NotFound(
                f"{run.run.folder} has no protocol {quoted(protocol)}, only {', '.join(reports)}.", name=protocol
            )
        targets, described = run.table(_IDS), reports[name]["protocol"]
        cases = np.arange(len(targets))
        if "basket" in targets:
            by_domain = ["domain"] if described.get("candidates") == "domain" else []
            cases = targets.groupby(["basket", *by_domain], sort=False).ngroup().to_numpy()
        table = targets.iloc[np.unique(cases, return_index=True)[1]]
        # Distinct negatives are unseen, so masking changes nothing there.
        keys = _OF_CANDIDATES[:-1] if described.get("sampler") == "distinct" else _OF_CANDIDATES
        return Cases(
            values=case_scores(targets[name].to_numpy(np.int64), cases, metric),
            units=table["user"].factorize()[0],
            protocol=described,
            ids=ids_digest(targets[_IDS]),
            conditions={f"candidates ({key})": described.get(key) for key in keys},
            groups=_groups(table),
            events=table["event"].to_numpy(np.int64) if "event" in table else None,
            part_of=run.result.get("merged_fingerprint"),
            attention=table["cross_domain_attention"].to_numpy(float) if "cross_domain_attention" in table else None,
            warnings=reports[name].get("warnings", ()),
        )
