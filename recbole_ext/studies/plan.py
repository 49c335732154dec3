"""From a study's file to the settings of all its runs. Everything is checked before anything is trained."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recbole_ext import registry
from recbole_ext.config import kinds
from recbole_ext.config.properties import overall
from recbole_ext.config.settings import Layer, Settings, resolve_as_of
from recbole_ext.errors import InputError, quoted, some, suggestion
from recbole_ext.progress import Progress
from recbole_ext.studies import study_file
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.layering import Layering, Once
from recbole_ext.studies.searches import Search
from recbole_ext.studies.study_file import MOST_RUNS
from recbole_ext.studies.variants import Variant, read_variant
from recbole_ext.tasks import task_of


@dataclass(frozen=True)
class Job:
    """One run of a study."""

    title: str
    folder: Path
    settings: Any
    awaits: Search | None = None  # Until this search is finished, `settings` are the untuned ones.


class _Faults:
    """Collects the faults of a file, so that one message has them all."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._found: dict[str, str] = {}

    @contextmanager
    def of(self, variant: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._found.setdefault(str(error), variant)

    def refuse(self) -> None:
        if self._found:
            lines = (f"{self._source}, variant {quoted(variant)}: {text}" for text, variant in self._found.items())
            raise InputError("\n".join(lines))


def _check_scores(folder: StudyFolder, settings: Settings) -> None:
    """Check that a run will have the study's metrics and its protocol."""
    for metric in folder.metric.split(",") if folder.metric else [None]:
        names = task_of(settings["model"]).comparable_by(settings, metric and metric.strip())
    if folder.protocol and folder.protocol.lower() not in names:
        only = some(names, 9) or "its own"
        raise InputError(f"{settings['model']} has no protocol {quoted(folder.protocol)}, only {only}.")


def _chosen(variants: dict[str, Variant], names: Sequence[str], source: Path) -> list[Variant]:
    """The name of a sweep stands for all its variants."""
    chosen: dict[str, Variant] = {}
    for name in names or variants:
        found = [one for one in variants.values() if name in (one.name, one.sweep and one.sweep["name"])]
        if not found:
            raise InputError(f"{source} has no variant {quoted(name)}, only {some(variants, 30)}.")
        chosen |= {one.name: one for one in found}
    return list(chosen.values())


def _variants(study: Layer, only: Sequence[str], datasets: Sequence[str], source: Path) -> dict[str, Variant]:
    variants, faults = dict[str, Variant](), _Faults(source)
    for name, given in study_file.named(study.get("variants") or list(only), "variants", source).items():
        with faults.of(name):
            for one in read_variant(name, given, study.get("settings") or {}, variants, datasets, source.parent):
                if one.name.lower() in map(str.lower, variants):
                    raise InputError(f"{quoted(one.name)} occurs twice.")
                if one.space is not None and not study.get("tune"):
                    raise InputError("`space` has no effect unless the study has `tune`, such as `tune: 20`.")
                variants[one.name] = one
        if len(variants) > MOST_RUNS:
            raise InputError(f"{source} has more variants than the limit of {MOST_RUNS:,} runs.")
    faults.refuse()
    return variants


def _design(study: Layer, variants: dict[str, Variant], source: Path) -> dict[str, Any]:
    """What the folder records of the file, for its reports."""
    proposed = list(map(str, study_file.listed(study.get("proposed"))))
    if unknown := [name for name in proposed if name not in variants]:
        raise InputError(
            f"{source}: `proposed` names {quoted(unknown[0])}, which is no variant.{suggestion(unknown[0], variants)}"
        )
    return {
        "metric": ",".join(map(str, study_file.listed(study.get("metric")))) or None,
        "protocol": str(study["protocol"]) if study.get("protocol") else None,
        "trials": study.get("tune", 0),
        "proposed": proposed,
        "bases": {name: one.base.name for name, one in variants.items() if one.base},
        "sweeps": {name: one.sweep for name, one in variants.items() if one.sweep},
        "once": [name for name, one in variants.items() if registry.find(one.model).counting],
        "advice": study.get("advice", False),
    }


def plan(
    name: str,
    output: Path | None,
    layers: Sequence[Layer],
    only: dict[str, Sequence[Any]],
    progress: Progress,
    may_download: bool = False,
) -> tuple[StudyFolder, list[Job]]:
    """`layers` go above the file's settings. `only` may replace its `datasets` and `seeds`, and choose `variants`."""
    if any(str(key).lower() == "model" for layer in layers for key in layer):
        raise InputError("A model in --config or --set would replace every variant's. Put it in the study's file.")
    source = study_file.find(name)
    study = study_file.read(source)
    in_file = study_file.named(study.get("datasets") or list(only.get("datasets", ())), "datasets", source)
    datasets = {one: in_file.get(one, {}) for one in only.get("datasets") or in_file}
    known = [*in_file, *datasets, *(str(own["dataset"]) for own in in_file.values() if "dataset" in own)]
    everyone = _variants(study, only.get("variants", ()), list(dict.fromkeys(known)), source)
    variants = _chosen(everyone, only.get("variants", ()), source)
    seeds = list(only.get("seeds") or study_file.listed(study.get("seeds")) or [overall()["seed"]])
    if not all(type(seed) is int for seed in seeds) or len(set(seeds)) < len(seeds):
        raise InputError(f"The seeds should be a list of different whole numbers, not {quoted(seeds)}.")
    if (count := len(datasets) * len(variants) * len(seeds)) > MOST_RUNS:
        raise InputError(f"{source} has {count:,} runs, more than the limit of {MOST_RUNS:,}.")
    title, path = str(study.get("title") or source.stem), output or Path("studies", source.stem)
    folder = StudyFolder(
        path, title, list(datasets), [one.name for one in variants], seeds, **_design(study, everyone, source)
    )
    folder = replace(folder, settings_version=kinds.SETTINGS_VERSION)
    if StudyFolder.is_one(path):
        stored = StudyFolder.open(path)  # The other runs in the folder are still the study's.
        whole: dict[str, Any] = {
            key: list(dict.fromkeys(getattr(stored, key) + getattr(folder, key))) for key in only if only[key]
        }
        masked = {one: choice for one, choice in stored.masked.items() if stored.has_begun(one)}
        folder = replace(folder, settings_version=stored.settings_version, masked=masked, **whole)
    layering = Layering(folder, study.get("settings") or {}, layers, Once(progress), may_download)
    resolved, faults = {}, _Faults(source)
    for dataset, own in datasets.items():
        for variant in variants:
            with faults.of(variant.name):
                layering.progress.prefix = f"{variant.name}: "
                chosen, search = layering.layers(dataset, own, variant)
                for seed in {min(seeds), max(seeds)}:
                    settings = resolve_as_of(folder.settings_version, [*chosen, {"seed": seed}], layering.progress)
                try:
                    _check_scores(folder, settings)
                except InputError as error:
                    if variant is variants[0]:
                        raise
                    layering.progress.warn(f"{error} It will be listed as not compared.")
                resolved[dataset, variant.name] = settings, search
    faults.refuse()
    jobs = []
    for seed in seeds:  # Seeds go outermost, so that a study that is cut short has every variant.
        for (dataset, one), (settings, search) in resolved.items():
            if one not in folder.once or seed == seeds[0]:
                used = folder.seeds[0] if one in folder.once else seed
                place = folder.run_folder(dataset, one, used)
                jobs.append(Job(f"{one} on {dataset}, seed {used}", place, settings | {"seed": used}, search))
    return folder, jobs
