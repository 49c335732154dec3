"""From a study's file to the settings of all its searches and runs. Everything is checked before any training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock

from recbole_ext import registry
from recbole_ext.config.properties import read
from recbole_ext.config.settings import Layer, Pinned, Settings, named_in
from recbole_ext.errors import (
    BadArgument,
    BadFile,
    BadSetting,
    InputError,
    NotFound,
    OverLimit,
    Stale,
    quoted,
    some,
    suggestion,
)
from recbole_ext.io.dataset_files import check_name
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import read_settings
from recbole_ext.runs.provenance import input_digests
from recbole_ext.studies import spec
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.spec import MOST_RUNS, Own, Variant, read_variant
from recbole_ext.studies.tuning import search_folder
from recbole_ext.studies.tuning.spaces import NothingToSearch, search_space, searchable, untried_point
from recbole_ext.tasks import resolve, task_of


@dataclass(frozen=True)
class Search:
    """The arguments of one `recx tune`."""

    title: str
    folder: Path
    layers: Sequence[Layer]
    trials: int
    space: Layer | None

    def winner(self) -> Layer | None:
        """The best trial's settings, once the search is finished. Refuses a search that is no longer the study's."""
        if not search_folder.is_one(self.folder):
            return None
        settings = resolve(self.layers)
        space = search_folder.space_of(self.folder, settings, self.layers, self.space)
        found = search_folder.summary(self.folder)
        made = search_folder.check(self.folder, settings, space)
        if (done := len(found["trials"])) > self.trials:
            raise Stale(
                f"{self.folder} has had {done} trials, so `tune: {self.trials}` would not give equal budgets.",
                what="budget",
            )
        if (inputs := input_digests(settings)) and inputs != made.inputs:
            search_folder.check(self.folder, settings, space, search_folder.data_now(settings))
        finished = done == self.trials or untried_point(space, (row["settings"] for row in found["trials"]), 0) is None
        return found["best"]["settings"] if finished and found["best"] else None

    def run(self, progress: Progress) -> None:
        """If another shard of the study is at work on this search, wait for it."""
        from recbole_ext.studies.tuning.search import tune  # Imports PyTorch.

        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder.with_name(f".{self.folder.name}.lock")):
            tune(self.layers, self.folder, self.trials, self.space, progress)


def planned_search(
    study: StudyFolder, dataset: str, variant: Variant, layers: list[Layer], given: Sequence[Layer], progress: Progress
) -> Search | None:
    """None if the variant has nothing to tune. What the command line has `given` is not searched."""
    settings = resolve(layers)
    fixed = named_in([*given, variant.sweep["values"] if variant.sweep else {}])
    space = variant.space and {key: value for key, value in variant.space.items() if str(key).lower() not in fixed}
    try:
        search_space(settings, layers, space)
    except NothingToSearch:
        progress.note(f"{variant.name} has nothing to tune, and runs with its settings as they are.")
        return None
    search_folder.check_tunable(settings)
    return Search(
        f"Tuning {variant.name} on {dataset}", study.search_folder(dataset, variant.name), layers, study.trials, space
    )


class Once(Progress):
    """Shows each warning once, although every seed and data set gives it again."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self.prefix = progress, ""
        self._said: set[str] = set()

    def _say(self, text: str, how: Callable[[str], None]) -> None:
        if text not in self._said:
            self._said.add(text)
            how(text)

    def note(self, text: str) -> None:
        self._say(text, self._progress.note)

    def warn(self, text: str) -> None:
        self._say(self.prefix + text, self._progress.warn)


@dataclass(frozen=True)
class Layering:
    """Turns a data set and a variant into settings."""

    folder: StudyFolder
    shared: Layer
    given: Sequence[Layer]  # From the command line.
    progress: Once

    def _file_layers(self, file: Path, model: str, study: list[Layer], dataset: str) -> tuple[Layer, Layer]:
        """What goes below and above the study's settings. A file from `recx tune` must not change the protocol."""
        own = searchable(model, named_in([*study, content := read_settings(file)]))
        if (tuned_on := content.get("dataset", dataset)) != dataset:
            self.progress.warn(f"{file} is for the data set {tuned_on}, and is used on {dataset}.")
        if str(content.get("model", model)).lower() != model.lower():
            self.progress.warn(f"{file} is for the model {content['model']}, and is used for {model}.")
        merged = {key: value for layer in study for key, value in layer.items()}
        if replaced := [key for key, value in content.items() if key not in own and merged.get(key, value) != value]:
            self.progress.warn(f"The study's settings take the place of these in {file}: {some(replaced, 20)}.")
        return content, {key: value for key, value in content.items() if key in own}

    def _with_own(
        self, layers: list[Layer], parts: list[Own], model: str, study: list[Layer], name: str
    ) -> list[Layer]:
        for part in parts:
            below, above = self._file_layers(part.file, model, study, name) if part.file else ({}, {})
            layers = [below, *layers, above, part.settings]
        return layers

    def _completed(self, layers: list[Layer], named: Layer) -> list[Layer]:
        return [*(Pinned(**layer) for layer in self.folder.defaults), *layers, *self.given, named]

    def _warn_of_ignored(self, own: Layer, variant: Variant, names: list[str]) -> None:
        """The study itself gives each run its seed, its data set and its model."""
        general, *by_dataset = (part.settings for part in variant.parts(names))
        for key, where, layers in (
            ("seed", "`seeds` or --seed", [self.shared, own, general, *by_dataset, *self.given]),
            ("dataset", "`datasets` or --dataset", [self.shared, general, *by_dataset, *self.given]),
            ("model", "a variant's own `model`", [own, *by_dataset]),
        ):
            if any(key in layer for layer in layers):
                self.progress.warn(f"The setting {key} does not choose the runs' {key}. Use {where}.")

    def layers(self, label: str, own: Layer, variant: Variant) -> tuple[list[Layer], Search | None]:
        """All layers but the seed, and the search that they still wait for."""
        name, study, chain = str(own.get("dataset", label)), [self.shared, own], [variant]
        check_name(name)
        self._warn_of_ignored(own, variant, [name, label])
        while chain[0].base:
            chain.insert(0, chain[0].base)
        root, search, winner = chain[0], None, None
        layers = self._with_own(study, root.parts([name, label]), root.model, study, name)
        if self.folder.trials:
            whole = self._completed(layers, {"model": root.model, "dataset": name})
            search = planned_search(self.folder, label, root, whole, self.given, self.progress)
            winner = search and search.winner()
        layers = [*layers, winner or {}]
        for one in chain[1:]:
            layers = self._with_own(layers, one.parts([name, label]), one.model, study, name)
        return self._completed(layers, {"model": variant.model, "dataset": name}), None if winner else search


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
            raise BadSetting("\n".join(lines))


def _check_scores(folder: StudyFolder, settings: Settings) -> None:
    """Check that a run will have the study's metrics and its protocol."""
    for metric in folder.metric.split(",") if folder.metric else [None]:
        names = task_of(settings["model"]).comparable_by(settings, metric and metric.strip())
    if folder.protocol and folder.protocol.lower() not in names:
        only = some(names, 9) or "its own"
        raise NotFound(f"{settings['model']} has no protocol {quoted(folder.protocol)}, only {only}.")


def _chosen(variants: dict[str, Variant], names: Sequence[str], source: Path) -> list[Variant]:
    """The name of a sweep stands for all its variants."""
    chosen: dict[str, Variant] = {}
    for name in names or variants:
        found = [one for one in variants.values() if name in (one.name, one.sweep and one.sweep["name"])]
        if not found:
            raise NotFound(f"{source} has no variant {quoted(name)}, only {some(variants, 30)}.", name=name)
        chosen |= {one.name: one for one in found}
    return list(chosen.values())


def _variants(study: spec.StudyFile, only: Sequence[str], datasets: Sequence[str], source: Path) -> dict[str, Variant]:
    variants, faults = dict[str, Variant](), _Faults(source)
    for name, given in spec.named(study.variants or list(only), "variants", source).items():
        with faults.of(name):
            for one in read_variant(name, given, study.settings, variants, datasets, source.parent):
                if one.name.lower() in map(str.lower, variants):
                    raise BadFile(f"{quoted(one.name)} occurs twice.")
                if one.space is not None and not study.tune:
                    raise BadSetting("`space` has no effect unless the study has `tune`, such as `tune: 20`.")
                variants[one.name] = one
        if len(variants) > MOST_RUNS:
            raise OverLimit(f"{source} has more variants than the limit of {MOST_RUNS:,} runs.", limit=MOST_RUNS)
    faults.refuse()
    return variants


def _design(study: spec.StudyFile, variants: dict[str, Variant], source: Path) -> dict[str, Any]:
    """What the folder records of the file, for its reports."""
    proposed = study.proposed
    if unknown := [name for name in proposed if name not in variants]:
        raise NotFound(
            f"{source}: `proposed` names {quoted(unknown[0])}, which is no variant.{suggestion(unknown[0], variants)}"
        )
    return {
        "metric": ",".join(study.metric) or None,
        "protocol": study.protocol,
        "trials": study.tune,
        "proposed": proposed,
        "bases": {name: one.base.name for name, one in variants.items() if one.base},
        "sweeps": {name: one.sweep for name, one in variants.items() if one.sweep},
        "once": [name for name, one in variants.items() if registry.find(one.model).is_fixed],
        "advice": study.advice,
    }


def plan(
    name: str,
    output: Path | None,
    layers: Sequence[Layer],
    only: dict[str, Sequence[Any]],
    progress: Progress,
) -> tuple[StudyFolder, list[Job]]:
    """`layers` go above the file's settings. `only` may replace its `datasets` and `seeds`, and choose `variants`."""
    if "model" in named_in(layers):
        raise BadArgument("A model in --config or --set would replace every variant's. Put it in the study's file.")
    source = spec.find(name)
    study = spec.read(source)
    in_file = spec.named(study.datasets or list(only.get("datasets", ())), "datasets", source)
    datasets = {one: in_file.get(one, {}) for one in only.get("datasets") or in_file}
    known = [*in_file, *datasets, *(str(own["dataset"]) for own in in_file.values() if "dataset" in own)]
    everyone = _variants(study, only.get("variants", ()), list(dict.fromkeys(known)), source)
    variants = _chosen(everyone, only.get("variants", ()), source)
    seeds = list(only.get("seeds") or study.seeds or [read("overall")["seed"]])
    if len(set(seeds)) < len(seeds):
        raise BadArgument(f"The seeds should be a list of different whole numbers, not {quoted(seeds)}.")
    if (count := len(datasets) * len(variants) * len(seeds)) > MOST_RUNS:
        raise OverLimit(f"{source} has {count:,} runs, more than the limit of {MOST_RUNS:,}.", limit=MOST_RUNS)
    title, path = study.title or source.stem, output or Path("studies", source.stem)
    folder = StudyFolder(
        path, title, list(datasets), [one.name for one in variants], seeds, **_design(study, everyone, source)
    )
    if StudyFolder.is_one(path):
        stored = StudyFolder.open(path)  # The other runs in the folder are still the study's.
        whole: dict[str, Any] = {
            key: list(dict.fromkeys(getattr(stored, key) + getattr(folder, key))) for key in only if only[key]
        }
        folder = replace(folder, defaults=stored.defaults, **whole)
    layering = Layering(folder, study.settings, layers, Once(progress))
    resolved, faults = {}, _Faults(source)
    for dataset, own in datasets.items():
        for variant in variants:
            with faults.of(variant.name):
                layering.progress.prefix = f"{variant.name}: "
                chosen, search = layering.layers(dataset, own, variant)
                for seed in {min(seeds), max(seeds)}:
                    settings = resolve([*chosen, {"seed": seed}], layering.progress)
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
