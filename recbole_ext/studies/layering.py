"""The layers of settings of one variant on one data set: the study's, its own, its files' and the tuned ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from recbole_ext.config import yaml_io
from recbole_ext.config.settings import Layer, resolve_as_of
from recbole_ext.data.dataset import MANY_REPEATS
from recbole_ext.data.folder import check_name
from recbole_ext.data.loading import load_log
from recbole_ext.data.locate import available
from recbole_ext.errors import some
from recbole_ext.progress import SILENT, Progress
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.searches import Search, planned_search
from recbole_ext.studies.spaces import searchable
from recbole_ext.studies.variants import Own, Variant
from recbole_ext.tasks import task_of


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
    may_download: bool

    def _file_layers(self, file: Path, model: str, study: list[Layer], dataset: str) -> tuple[Layer, Layer]:
        """What goes below and above the study's settings. A file from `recx tune` must not change the protocol."""
        content, own = yaml_io.read_mapping(file), searchable(model)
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

    def _masks(self, label: str, layers: list[Layer]) -> bool:
        """For `mask_seen: auto`: whether the log has few repeats."""
        if label not in self.folder.masked:
            settings = resolve_as_of(self.folder.settings_version, [*layers, {"mask_seen": True}])
            if not self.may_download and settings["dataset"] not in available(Path(settings["data_path"])):
                return True
            share = load_log(settings, SILENT).repeat_share()
            self.folder.masked[label] = share < MANY_REPEATS
            choice = "masked" if share < MANY_REPEATS else "kept"
            self.progress.note(
                f"{share:.1%} of the events of {label} are repeats, so seen items are {choice}. See --set mask_seen."
            )
        return self.folder.masked[label]

    def _completed(self, label: str, layers: list[Layer], named: Layer) -> list[Layer]:
        layers = [*layers, *self.given, named]
        if {key: value for layer in layers for key, value in layer.items()}.get("mask_seen") == "auto":
            has_setting = not task_of(named["model"]).federated  # Otherwise `resolve` warns that it has no effect.
            return [*layers, {"mask_seen": has_setting and self._masks(label, layers)}]
        return layers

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
            whole = self._completed(label, layers, {"model": root.model, "dataset": name})
            search = planned_search(self.folder, label, root, whole, self.given, self.progress)
            winner = search and search.winner()
        layers = [*layers, winner or {}]
        for one in chain[1:]:
            layers = self._with_own(layers, one.parts([name, label]), one.model, study, name)
        return self._completed(label, layers, {"model": variant.model, "dataset": name}), None if winner else search
