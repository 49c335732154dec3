"""The property files of recx and of RecBole."""

import copy
import functools
import importlib.util
from importlib import resources
from pathlib import Path
from typing import Any

from recbole_ext.config import yaml_io

_FOLDER = Path(str(resources.files("recbole_ext.properties")))
_NOT_SETTINGS = ("search", "recbole_keys", "format-1", "served")
_parsed = functools.cache(yaml_io.read_mapping)


def recbole_folder() -> Path:
    """RecBole's installed package, found without importing it."""
    spec = importlib.util.find_spec("recbole")
    assert spec and spec.origin
    return Path(spec.origin).parent


def read(name: str, folder: Path = _FOLDER) -> dict[str, Any]:
    """Such as `overall` or `model/SASRec`. A file that does not exist has no settings."""
    return copy.deepcopy(_parsed(path)) if (path := folder / f"{name}.yaml").exists() else {}


def of_recbole(name: str) -> dict[str, Any]:
    return read(name, recbole_folder() / "properties")


def files_in(folder: str) -> dict[str, Path]:
    """The files of `dataset` or `study`, by name."""
    return {path.stem: path for path in sorted(_FOLDER.glob(f"{folder}/*.yaml"))}


@functools.cache
def all_keys() -> frozenset[str]:
    """Every key that some model of recx or of RecBole has, in lower case."""
    theirs = recbole_folder() / "properties"
    paths = [*_FOLDER.glob("*.yaml"), *_FOLDER.glob("model/*.yaml"), *theirs.glob("model/*.yaml")]
    paths += [theirs / "overall.yaml", theirs / "dataset" / "sample.yaml"]
    keys = [key for path in paths if path.stem not in _NOT_SETTINGS for key in _parsed(path)]
    return frozenset(map(str.lower, [*keys, *read("recbole_keys")["unused"]]))
