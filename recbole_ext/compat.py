"""The only place that patches RecBole 1.2.0. Each patch says why it exists.

recx's own commands need only the first two. The rest serves scripts that drive RecBole's `Config`,
`Dataset` and `Trainer` themselves.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

_model_defaults: dict[str, dict[str, Any]] = {}


def allow_metrics() -> None:
    """RecBole's metrics and `Interaction` use `np.float`, which NumPy 1.24 removed."""
    import numpy as np

    np.__dict__.setdefault("float", float)


def repeat_rows(evaluator: Any, rows: Any) -> None:
    """Its top-k metrics loop over cases in Python. So they get each distinct case once, and average over `rows`."""
    from recbole.evaluator.base_metric import TopkMetric

    for metric in evaluator.metric_class.values():
        if isinstance(metric, TopkMetric):
            metric.topk_result = lambda name, values, mean=metric.topk_result: mean(name, values[rows])


@functools.cache
def repair_recbole() -> None:
    """Make RecBole's own configuration and data loading work on current NumPy and pandas."""
    allow_metrics()
    _repair_config()
    _repair_dataset()
    stock = import_sequential_models()
    for name, value in list(vars(stock).items()):
        if isinstance(value, type):
            _let_get_model_find(name, value)


def add_model(name: str, model: type, trainer: type, defaults: dict[str, Any]) -> None:
    """Teach RecBole's `Config`, `get_model` and `get_trainer` a new name."""
    repair_recbole()
    _model_defaults[name] = defaults
    _let_get_model_find(name, model)
    setattr(importlib.import_module("recbole.trainer"), f"{name}Trainer", trainer)


def _let_get_model_find(name: str, model: type) -> None:
    """`get_model` first looks for a module among the general recommenders, and importing that package
    needs `kmeans_pytorch`, which RecBole does not declare. A module that is already loaded under the
    expected name is found without that import, even by a `get_model` that was imported earlier.
    """
    path = f"recbole.model.general_recommender.{name.lower()}"
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(path, None))
    setattr(module, name, model)
    sys.modules[path] = module


def _repair_config() -> None:
    from recbole.config import Config

    # It reads `np.float_`, which NumPy 2 removed, to set aliases that `allow_metrics` covers.
    Config.compatibility_settings = lambda self: None

    # It looks for a model's defaults only inside RecBole's own package.
    load_defaults = Config._load_internal_config_dict

    def load_with_ours(self: Any, model: str, model_class: type, dataset: str) -> None:
        load_defaults(self, model, model_class, dataset)
        if model in _model_defaults:
            defaults = self.internal_config_dict
            defaults.update(_model_defaults[model])
            # RecBole's own defaults are refused for a softmax loss, and load no time column.
            if {**defaults, **self.external_config_dict}.get("loss_type") == "CE":
                defaults["train_neg_sample_args"] = None
            if defaults["load_col"] == {"inter": ["user_id", "item_id"]}:
                defaults["load_col"] = {"inter": ["user_id", "item_id", "timestamp", "domain"]}

    Config._load_internal_config_dict = load_with_ours


def _repair_dataset() -> None:
    import numpy as np
    import pandas as pd
    from recbole.data.dataset import Dataset, SequentialDataset
    from recbole.utils import FeatureType

    # `fillna(inplace=True)` on a column changes nothing in pandas 3, silently.
    def fill_nan(self: Any) -> None:
        for feat in (getattr(self, name) for name in self.feat_name_list):
            for field in feat:
                kind = self.field2type[field]
                if kind == FeatureType.TOKEN:
                    feat[field] = feat[field].fillna(0)
                elif kind == FeatureType.FLOAT:
                    feat[field] = feat[field].fillna(feat[field].mean())
                else:
                    empty = np.array([], dtype=np.int64 if kind == FeatureType.TOKEN_SEQ else float)
                    feat[field] = [empty if isinstance(cell, float) else cell for cell in feat[field]]

    Dataset._fill_nan = fill_nan

    # For the same reason `_load_feat` crashes on an empty sequence cell.
    def read_csv(*args: Any, **options: Any) -> Any:
        frame = pd.read_csv(*args, **options)
        return frame.fillna({column: "" for column in frame if column.endswith("_seq")})

    module = sys.modules[Dataset.__module__]
    Dataset._load_feat = _while_patched(Dataset._load_feat, module, "pd", SimpleNamespace(read_csv=read_csv))

    # These expect `Series.agg(len)` to give each cell's length; pandas 3 gives the number of rows.
    aggregate = pd.Series.agg

    def aggregate_as_before(self: Any, func: Any = None, *args: Any, **options: Any) -> Any:
        if func is len:
            return self.map(len)
        return func(self.to_list()) if func is np.concatenate else aggregate(self, func, *args, **options)

    for owner, name in [
        (Dataset, "_remap"),
        (Dataset, "_normalize"),
        (Dataset, "_discretization"),
        (SequentialDataset, "_benchmark_presets"),
    ]:
        setattr(owner, name, _while_patched(getattr(owner, name), pd.Series, "agg", aggregate_as_before))


def _while_patched(method: Callable[..., Any], owner: Any, name: str, value: Any) -> Callable[..., Any]:
    """`method`, run with `owner.name` set to `value` for the length of the call only."""
    return mock.patch.object(owner, name, value)(method)


def fix_model(model: Any) -> None:
    """FEARec draws another history with the same target until one differs, and so never ends if all are equal.

    It does stop at once when there is only one, so keep one of each.
    """
    if hasattr(model, "same_item_index") and type(model).__module__.startswith("recbole."):
        histories = model.dataset.inter_feat[model.ITEM_SEQ]
        for item, samples in model.same_item_index.items():
            model.same_item_index[item] = list({histories[s].numpy().tobytes(): s for s in samples}.values())


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """FEARec prints as it is built, and any model might. Standard output is kept for results."""
    with redirect_stdout(sys.stderr):
        yield


def import_sequential_models() -> ModuleType:
    """Importing RecBole's SINE turns on PyTorch's anomaly detection, which slows every model in the process."""
    import torch

    with torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled()):  # Puts it back on leaving.
        return importlib.import_module("recbole.model.sequential_recommender")
