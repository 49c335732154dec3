"""The shipped property files, and the defaults of models that have none there."""

import inspect
import re
from importlib import resources
from pathlib import Path
from typing import Any

from recbole_ext import registry
from recbole_ext.config import recbole_keys, yaml_io

_READS = re.compile(r"""config(?:\[|\.get\()\s*["'](\w+)["']""")


def _folder() -> Path:
    return Path(str(resources.files("recbole_ext.properties")))


def overall() -> dict[str, Any]:
    return yaml_io.read_mapping(_folder() / "overall.yaml")


def dataset_properties() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_folder() / "dataset").glob("*.yaml"))}


def study_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_folder() / "study").glob("*.yaml"))}


def search_spaces() -> dict[str, Any]:
    return yaml_io.read_mapping(_folder() / "search.yaml")


def preset(name: str, task: str = "click") -> dict[str, Any]:
    path = _folder() / "preset" / (f"{name.lower()}.yaml" if task == "click" else f"{name.lower()}.{task}.yaml")
    return yaml_io.read_mapping(path) if name.isalpha() and path.exists() else {}


def _packed() -> dict[str, Any]:
    return yaml_io.read_mapping(_folder() / "packed.yaml")


def _of_recbole(name: str) -> dict[str, Any]:
    path = recbole_keys.recbole_folder() / "properties" / "model" / f"{name}.yaml"
    return yaml_io.read_mapping(path) if path.exists() else {}


def _of_class(base: type) -> dict[str, Any]:
    target = f"{base.__module__}:{base.__name__}"
    if target == "recbole_ext.next_item.models.base:PackedRecommender":
        return _packed()
    if any(entry.target == target for entry in registry.MODELS):
        return model_defaults(base.__name__)
    return _of_recbole(base.__name__) if target.startswith("recbole.") else dict(vars(base).get("defaults", {}))


def _of_recx(name: str) -> dict[str, Any]:
    return yaml_io.read_mapping(_folder() / "model" / f"{name}.yaml")


def model_defaults(name: str, backbone: object = None) -> dict[str, Any]:
    """A model with a backbone has its defaults too. A user's class has its bases', and its attribute `defaults`."""
    entry = registry.find(name)
    if entry.federated:
        shared = (yaml_io.read_mapping(_folder() / f"{kind}.yaml") for kind in ("federated", entry.task))
        return {key: value for layer in (*shared, _of_recx(entry.name)) for key, value in layer.items()}
    if entry.origin == "recx":
        own = _of_recx(entry.name)
        if "backbone" not in own:
            return _packed() | own
        # The settings for masking exist on either backbone, so that a RecBole script can switch it.
        bert = _of_recx("BERT4Rec")
        chosen = bert if str(backbone or own["backbone"]).lower() == "bert4rec" else _of_recx("SASRec")
        return _packed() | {key: bert[key] for key in ("mask_ratio", "ft_ratio")} | chosen | own
    if entry.origin == "recbole":
        return _of_recbole(entry.name)
    return {key: value for base in reversed(entry.load().__mro__) for key, value in _of_class(base).items()}


def undeclared_keys(name: str) -> set[str]:
    """The keys that a user's class is seen to read. A class written for RecBole declares none."""
    entry = registry.find(name)
    keys = set()
    for base in entry.load().__mro__ if entry.origin == "user" else ():
        if not base.__module__.startswith(("recbole.model.abstract", "recbole_ext.", "torch.", "builtins")):
            try:
                keys |= set(_READS.findall(inspect.getsource(inspect.getmodule(base) or base)))
            except (OSError, TypeError):  # No source, as for a class typed at a prompt.
                continue
    return keys
