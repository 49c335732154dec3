"""The property files of recx and of RecBole, and what to tell someone who sets a key that recx does not use."""

import copy
import functools
import importlib.util
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from recbole_ext import registry
from recbole_ext.config import yaml_io
from recbole_ext.tasks import Task, task_of

# Models spell the same idea in two ways. Either spelling reaches the one that the model has.
SYNONYMS = {"n_layers": "num_layers", "dropout_prob": "hidden_dropout_prob"}
SYNONYMS |= {other: name for name, other in SYNONYMS.items()}

# RecBole 1.x ignores these filters, so going on would train on other data than the user meant.
OBSOLETE = {
    "min_user_inter_num": 'user_inter_num_interval: "[5,inf)"',
    "max_user_inter_num": 'user_inter_num_interval: "[0,100]"',
    "min_item_inter_num": 'item_inter_num_interval: "[5,inf)"',
    "max_item_inter_num": 'item_inter_num_interval: "[0,100]"',
    "lowest_val": 'val_interval: {rating: "[3,inf)"}',
    "highest_val": 'val_interval: {rating: "(-inf,3]"}',
    "equal_val": 'val_interval: {rating: "[5,5]"}',
    "not_equal_val": 'val_interval: {rating: "(-inf,3);(3,inf)"}',
    "eval_setting": "eval_args: {split: {LS: valid_and_test}, mode: full}",
}

_NEGATIVES = "loss_type CE needs no negatives, and BPR draws one uniformly"
_SEVERAL_PROCESSES = "start several processes with torchrun"
REASONS = {
    "epochs": "federated runs count rounds",
    "gpu_id": "choose a GPU with CUDA_VISIBLE_DEVICES",
    "repeatable": "mask_seen decides whether seen items are ranked",
    "valid_metric_bigger": "the direction follows from valid_metric",
    "threshold": "ranking uses no labels; val_interval drops rows by value",
    "train_neg_sample_args": _NEGATIVES,
    "neg_sampling": _NEGATIVES,
    "training_neg_sample_num": _NEGATIVES,
    **dict.fromkeys(("nproc", "world_size", "local_rank", "ip", "port", "offset", "single_spec"), _SEVERAL_PROCESSES),
    **dict.fromkeys(("valid_neg_sample_args", "test_neg_sample_args"), "eval_args.mode chooses the negatives"),
    **dict.fromkeys(("eta", "model_type", "model_input_type", "eval_type"), "only RecBole's own loaders read it"),
}
_FOLDER = Path(str(resources.files("recbole_ext.properties")))
_parsed = functools.cache(yaml_io.read_mapping)


def recbole_folder() -> Path:
    """RecBole's installed package, found without importing it."""
    spec = importlib.util.find_spec("recbole")
    assert spec and spec.origin
    return Path(spec.origin).parent


def _read(name: str, folder: Path = _FOLDER) -> dict[str, Any]:
    """A file that does not exist has no settings."""
    return copy.deepcopy(_parsed(path)) if (path := folder / f"{name}.yaml").exists() else {}


def overall() -> dict[str, Any]:
    return _read("overall")


def search_spaces() -> dict[str, Any]:
    return _read("search")


def warm_start() -> dict[str, Any]:
    return _read("warm_start")


def preset(name: str, task: Task, version: object = None) -> dict[str, Any]:
    """A preset that has changed keeps its first form in a second file."""
    stem = f"preset/{name.lower()}.{task.name}"
    return ((str(version) == "1" and _read(f"{stem}.1")) or _read(stem)) if name.isalpha() else {}


def dataset_properties() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("dataset/*.yaml"))}


def study_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("study/*.yaml"))}


@functools.cache
def all_keys() -> frozenset[str]:
    """Every key that some model of recx or of RecBole has, in lower case."""
    theirs = recbole_folder() / "properties"
    paths = [*_FOLDER.glob("*.yaml"), *_FOLDER.glob("model/*.yaml"), *theirs.glob("model/*.yaml")]
    paths += [theirs / "overall.yaml", theirs / "dataset" / "sample.yaml"]
    keys = [key for path in paths if path.stem != "search" for key in _parsed(path)]
    return frozenset(map(str.lower, [*keys, *REASONS]))


def task_defaults(task: Task) -> dict[str, Any]:
    """What all of recx's own models for this task share."""
    return {key: value for name in task.property_files for key, value in _read(name).items()}


def _of_recbole(name: str) -> dict[str, Any]:
    own = _read(name, recbole_folder() / "properties" / "model")
    return own | ({"numerical_features": []} if "selected_features" in own else {})


def _of_class(base: type) -> dict[str, Any]:
    if base.__module__.startswith("recbole."):
        return _of_recbole(base.__name__)
    if any(entry.target == f"{base.__module__}:{base.__name__}" for entry in registry.MODELS):
        return model_defaults(base.__name__)
    return _read(vars(base)["_property_file"]) if "_property_file" in vars(base) else vars(base).get("defaults", {})


def class_defaults(classes: Iterable[type]) -> dict[str, Any]:
    """Later classes win."""
    return {key: value for base in classes for key, value in _of_class(base).items()}


def model_defaults(name: str, backbone: object = None) -> dict[str, Any]:
    """A model with a backbone has its defaults too. A user's class has its bases', and its attribute `defaults`."""
    entry = registry.find(name)
    if entry.origin != "recx":
        return _of_recbole(entry.name) if entry.origin == "recbole" else class_defaults(entry.load().__mro__[::-1])
    shared, own = {} if entry.counting else task_defaults(task_of(name)), _read(f"model/{entry.name}")
    if entry in registry.MODELS and "backbone" in own:
        # The settings for masking exist on either backbone, so that a RecBole script can switch it.
        bert = _read("model/BERT4Rec")
        shared |= {key: bert[key] for key in ("mask_ratio", "ft_ratio")}
        shared |= bert if str(backbone or own["backbone"]).lower() == "bert4rec" else _read("model/SASRec")
    return shared | own


def of_recbole_itself() -> dict[str, Any]:
    """What RecBole's `Config` holds for any sequential model before the user sets anything."""
    folder = recbole_folder() / "properties"
    return _read("overall", folder) | _read("dataset/sample", folder) | _read("quick_start_config/sequential", folder)
