from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from scripts.benchmarks.synthetic import planted_groups, write_log
from tests.sensing.support import waves, write_samples
from tests.support import write_file

CLICKS = {"embedding_size": 4, "ffn_size": 8, "MAX_ITEM_LIST_LENGTH": 12, "rounds": 3, "clients_at_once": 5}
# With one batch and no dropout, a site's secret seed changes nothing.
UNSEEDED = {"dropout_prob": 0, "train_batch_size": 999, "valid_share": 0.3}


def write_clicks(name="clicks", users=range(12)):
    rows = [row for row in planted_groups(12, groups=2, events=20, items=6) if row[0] in users]
    write_log(Path("dataset_atomic", name), rows, "label")
    write_file(name, "item_id:token\tkind:token\n" + "".join(f"{i}\tk{i % 4}\n" for i in range(6)), "item")
    write_file(name, "user_id:token\tage:token\n" + "".join(f"{u}\t{u // 4}\n" for u in users), "user")


def write_click_sites():
    """Either a and b, or a, c and d, have all the users."""
    for name, users in {"a": range(5), "b": range(5, 12), "c": range(5, 8), "d": range(8, 12)}.items():
        write_clicks(name, users)
    write_clicks("agreed")
    Path("dataset_atomic/agreed/agreed.inter").unlink()
    Path("dataset_atomic/b/b.item").unlink()


def write_sensing_sites(training):
    """The public sample is the training rows of all, so the statistics are those of the simulation."""
    arrays = waves()
    subjects = {"a": [1], "b": [2, 3], "c": [2], "d": [3]}
    for name, rows in (
        {name: np.isin(arrays["subject"], x) for name, x in subjects.items()} | {"agreed": training}
    ).items():
        kept = ("x", "y", "classes") if name == "agreed" else arrays
        write_samples({key: arrays[key][rows] if len(arrays[key]) == 216 else arrays[key] for key in kept}, name)


def assert_same_weights(first, second, prefix=""):
    ours, theirs = (safetensors.torch.load_file(Path(run, "best.safetensors")) for run in (first, second))
    names = [name for name in theirs if name.startswith(prefix)]
    assert names
    for name in names:
        # The keys' bias has no gradient but rounding, which Adam scales up to a full step.
        if not name.endswith(("inputs.bias", "key_value.bias")):
            torch.testing.assert_close(
                ours[name], theirs[name], atol=1e-4, rtol=1e-3, msg=lambda text, n=name: f"{n}: {text}"
            )
