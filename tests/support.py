"""Small data sets and shortcuts that many tests use."""

import json
import os
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from recbole_ext.cli.main import main

from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.splits import leave_one_out
from recbole_ext.errors import InputError, RecxError
from recbole_ext.next_item.loading import load_dataset
from recbole_ext.next_item.models.interface import Model, build_model
from recbole_ext.progress import Progress
from recbole_ext.tasks import resolve

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
REAL_DATA = Path(os.environ.get("RECX_DATA_PATH", ROOT / "dataset_atomic")).absolute()
HEADER = "user_id:token\titem_id:token\ttimestamp:float"
CPU = torch.device("cpu")
SMALL = {
    "hidden_size": 16,
    "inner_size": 32,
    "d_state": 4,
    "train_batch_size": 128,
    "MAX_ITEM_LIST_LENGTH": 12,
    "ignore_unknown_keys": True,  # Not every model has all of these.
}


class Recorder(Progress):
    def __init__(self):
        self.notes, self.warnings = [], []

    def note(self, text):
        self.notes.append(text)

    def warn(self, text):
        self.warnings.append(text)


class FixedScores(Model):
    """Gives every history the same scores."""

    def __init__(self, scores):
        super().__init__()
        self.scores = torch.as_tensor(scores, dtype=torch.float32)

    def scorer(self):
        return lambda batch: self.scores.repeat(len(batch.at), 1)


def real_data(name):
    if not (REAL_DATA / name).exists():
        pytest.skip(f"needs {name} under RECX_DATA_PATH")
    return REAL_DATA / name


def settings_for(dataset="toy", model="SASRec", **overrides):
    return resolve([{"model": model, "dataset": dataset}, overrides])


def load_case(name, progress=None, **overrides):
    return load_dataset(settings_for(name, data_path=str(CASES), **overrides), progress or Progress())


def copy_case(name):
    """The files of a folder under cases/, into the working folder."""
    shutil.copytree(CASES / name, ".", dirs_exist_ok=True)


def write_file(name, text, suffix="inter"):
    path = Path("dataset_atomic", name, f"{name}.{suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_sequences(name, sequences):
    rows = [f"u{u}\ti{item}\t{1000 + t}" for u, items in enumerate(sequences) for t, item in enumerate(items)]
    return write_file(name, "\n".join([HEADER, *rows]) + "\n")


def cycles(users=60, items=20, seed=0):
    """Sequences in which item i is always followed by i + 1."""
    generator = np.random.default_rng(seed)
    starts, lengths = generator.integers(items, size=users), generator.integers(5, 16, size=users)
    return [((start + np.arange(length)) % items + 1).tolist() for start, length in zip(starts, lengths, strict=True)]


def in_memory(sequences, n_items=None, domains=False):
    """A leave-one-out data set whose item indices are the numbers given."""
    offsets = np.cumsum([0, *map(len, sequences)])
    items = np.concatenate(sequences).astype(np.int32)
    tokens = ["", *(f"i{i}" for i in range(1, (n_items or items.max()) + 1))]
    users = ["", *(f"u{u}" for u in range(len(sequences)))]
    parts = leave_one_out(offsets, "valid_and_test")
    seconds = 3600.0 * np.arange(len(items)) ** 1.5
    text = np.random.default_rng(0).normal(size=(len(tokens), 6)).astype(np.float32)
    data = Dataset(users, tokens, [""] * len(tokens), np.arange(1, len(users)), offsets, items, parts)
    data = data.with_columns(seconds=seconds, text=text)
    return replace(data, domain_tokens=["even", "odd"]).with_columns(domains=items % 2) if domains else data


def sequences_of(data):
    return {
        data.user_tokens[user]: [data.item_tokens[data.items[event]] for event in data.events_of(user)]
        for user in range(1, data.n_users)
    }


def target_tokens(data, part=Split.TEST):
    return [data.item_tokens[item] for item in data.items[data.targets(part)]]


def small_model(name, data=None, seed=0, **overrides):
    """Dropout is off, and weights are large enough for every branch to matter."""
    torch.manual_seed(seed)
    settings = settings_for(model=name, **SMALL | {"initializer_range": 0.3} | overrides)
    return build_model(settings, data or in_memory(cycles(), domains=True), CPU).eval()


def as_accelerator(monkeypatch):
    """The CPU then takes the paths of a GPU."""
    monkeypatch.setattr("recbole_ext.ops.layout.HOST_DEVICES", ())


@contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def assert_same_values_and_gradients(fast, reference, inputs, tolerance=2e-4):
    """The reference runs in float64. Errors are relative to each result's largest entry."""
    results = []
    for form, dtype in ((fast, torch.float32), (reference, torch.float64)):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        value = form(*leaves)
        weights = torch.arange(value.numel(), dtype=dtype).view(value.shape).cos() + 0.5
        results.append([value, *torch.autograd.grad((value * weights).sum(), leaves)])
    for got, expected in zip(*results, strict=True):
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=tolerance * max(1, expected.abs().max().item()))


def recx(*arguments, status=0):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@contextmanager
def raises(code, **fields):
    """As `pytest.raises`, for an error of recx with this code and at least these fields."""
    with pytest.raises(RecxError) as caught:
        yield
    assert (caught.value.code, {key: caught.value.fields.get(key) for key in fields}) == (code, fields), caught.value


def refused(code, *arguments, **fields):
    """The command must end with an error of this code, or of any for None, and these fields. Returns what it said."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code, result.output
    error = result.exception.__context__
    assert result.exit_code == (1 if isinstance(error, RecxError) and not isinstance(error, InputError) else 2)
    if code:
        with raises(code, **fields):
            raise error
    return result.stderr


def recx_json(*arguments):
    return json.loads(recx(*arguments, "--json").stdout)


def assignments(**settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={json.dumps(value)}")]


def without_timing(result):
    history = [{key: value for key, value in entry.items() if key != "train_seconds"} for entry in result["history"]]
    return result | {"history": history, "peak_memory_mb": None}
