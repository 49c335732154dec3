"""From a study's file to the settings of all its runs. Everything is checked before anything is trained."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recbole_ext.config import kinds, yaml_io
from recbole_ext.config.properties import overall, study_files
from recbole_ext.config.settings import Layer, Settings, resolve_as_of
from recbole_ext.data.folder import check_name
from recbole_ext.errors import InputError, quoted, some, suggestion
from recbole_ext.progress import Progress
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.tasks import task_of

MOST_RUNS = 10_000
_KEYS = ("title", "datasets", "variants", "seeds", "settings", "metric", "protocol")
_SYNONYMS = {"dataset": "datasets", "models": "variants", "seed": "seeds"}


@dataclass(frozen=True)
class Job:
    """One run of a study."""

    title: str
    folder: Path
    settings: Settings


def _find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    if name.lower() not in (shipped := study_files()):
        raise InputError(f"There is no file or shipped study {quoted(name)}. Those are {some(shipped, 30)}.")
    return shipped[name.lower()]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _named(value: Any, key: str, source: Path) -> dict[str, dict[str, Any]]:
    """Names with their settings, from a mapping, or a list of names, of one-key mappings or of settings with `name`."""
    pairs: list[tuple[Any, Any]] = []
    for entry in _listed(value):
        if isinstance(value, list) and isinstance(entry, dict) and (name := entry.get("name") or entry.get("model")):
            pairs.append((name, {setting: given for setting, given in entry.items() if setting != "name"}))
        else:
            pairs += entry.items() if isinstance(entry, dict) else [(entry, None)]
    if not pairs:
        raise InputError(f"{source} names no {key}.")
    seen = set()
    for name, settings in pairs:
        if not isinstance(name, str | int | float) or not str(name).strip() or not isinstance(settings or {}, dict):
            form = "a name, or a name with `key: value` settings under it"
            raise InputError(f"{source}: each of {key} should be {form}.")
        if str(name).lower() in seen:
            raise InputError(f"{source} has {quoted(name)} twice among its {key}.")
        seen.add(str(name).lower())
    return {str(name): settings or {} for name, settings in pairs}


def _read(source: Path) -> dict[str, Any]:
    study = {_SYNONYMS.get(str(k).lower(), str(k).lower()): value for k, value in yaml_io.read_mapping(source).items()}
    if unknown := sorted(study.keys() - _KEYS):
        hint = suggestion(unknown[0], _KEYS) or " Settings go under `settings`."
        raise InputError(f"{source}: {quoted(unknown[0])} is not a key of a study.{hint}")
    if not isinstance(study.get("settings") or {}, dict):
        raise InputError(f"{source}: `settings` should have `key: value` lines.")
    return study


class _Once(Progress):
    """Shows each warning once, although every seed and data set gives it again."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self.prefix = progress, ""
        self._said: set[str] = set()

    def warn(self, text: str) -> None:
        if self.prefix + text not in self._said:
            self._said.add(self.prefix + text)
            self._progress.warn(self.prefix + text)


def _check_scores(folder: StudyFolder, baseline: Settings) -> None:
    """Check that the baseline will have the metric and the protocol that the study is compared by."""
    names = task_of(baseline["model"]).comparable_by(baseline, folder.metric)
    if folder.protocol and folder.protocol.lower() not in names:
        only = some(names, 9) or "its own"
        raise InputError(f"{baseline['model']} has no protocol {quoted(folder.protocol)}, only {only}.")


def plan(
    name: str, output: Path | None, layers: Sequence[Layer], only: dict[str, Sequence[Any]], progress: Progress
) -> tuple[StudyFolder, list[Job]]:
    """`layers` go above the file's settings. `only` may replace its `datasets` and `seeds`, and choose `variants`."""
    if any(str(key).lower() == "model" for layer in layers for key in layer):
        raise InputError("A model in --config or --set would replace every variant's. Put it in the study's file.")
    source = _find(name)
    study = _read(source)
    datasets = _named(study.get("datasets") or list(only.get("datasets", ())), "datasets", source)
    variants = _named(study.get("variants") or list(only.get("variants", ())), "variants", source)
    datasets = {one: datasets.get(one, {}) for one in only.get("datasets") or datasets}
    if unknown := sorted(set(only.get("variants", ())) - variants.keys()):
        raise InputError(f"{source} has no variant {quoted(unknown[0])}, only {some(variants, 30)}.")
    variants = {one: variants[one] for one in only.get("variants") or variants}
    seeds = list(only.get("seeds") or _listed(study.get("seeds")) or [overall()["seed"]])
    if not all(type(seed) is int for seed in seeds) or len(set(seeds)) < len(seeds):
        raise InputError(f"The seeds should be a list of different whole numbers, not {quoted(seeds)}.")
    if (count := len(datasets) * len(variants) * len(seeds)) > MOST_RUNS:
        raise InputError(f"{source} has {count:,} runs, more than the limit of {MOST_RUNS:,}.")
    chosen: dict[str, Any] = {key: str(study[key]) for key in ("metric", "protocol") if study.get(key)}
    title, path = str(study.get("title") or source.stem), output or Path("studies", source.stem)
    stored = StudyFolder.open(path) if StudyFolder.is_one(path) else None
    version = stored.settings_version if stored else kinds.SETTINGS_VERSION
    folder = StudyFolder(path, title, list(datasets), list(variants), seeds, settings_version=version, **chosen)
    resolved, once = {}, _Once(progress)
    for dataset in datasets:
        check_name(dataset)
        for variant, own in variants.items():
            once.prefix, shared = f"{variant}: ", [{"model": variant}, study.get("settings") or {}, datasets[dataset]]
            try:
                for seed in {min(seeds), max(seeds)}:
                    named = {"dataset": dataset, "seed": seed}
                    resolved[dataset, variant] = resolve_as_of(version, [*shared, own, *layers, named], once)
            except InputError as error:
                raise InputError(f"{source}, variant {quoted(variant)}: {error}") from None
    for dataset in datasets:
        _check_scores(folder, resolved[dataset, next(iter(variants))])
    if any(only.values()) and stored:  # The other runs in the folder are still the study's.
        both = {key: getattr(stored, key) + getattr(folder, key) for key in only if only[key]}
        whole: dict[str, Any] = {key: list(dict.fromkeys(values)) for key, values in both.items()}
        folder = replace(folder, **whole)
    return folder, [  # Seeds go outermost, so that a study that is cut short has every variant.
        Job(f"{variant} on {dataset}, seed {seed}", folder.run_folder(dataset, variant, seed), own | {"seed": seed})
        for seed in seeds
        for (dataset, variant), own in resolved.items()
    ]
