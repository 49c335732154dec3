from pathlib import Path

import numpy as np
import torch

from recbole_ext.federated.job import local_federation
from recbole_ext.sensing.data.loading import load_samples
from tests.support import CPU, settings_for

TINY = {
    "hidden_size": 16,
    "n_layers": 2,
    "baseline": False,
    "head_size": 16,
    "prototypes": 8,
    "rounds": 2,
    "eval_step": 1,
}
TINY |= {"local_epochs": 1, "train_batch_size": 16, "ignore_unknown_keys": True}  # Only FedAli has prototypes.
TINY |= {"baseline": False, "ridge_kernels": 32}
AS_PUBLISHED = {"network": "transformer", "inner_size": 16, "derived_channels": False, "server_adam": False}


def waves(subjects=3, positions=2, each=12, length=32):
    """Three classes that differ in one channel's level. Windows overlap by half, and a recording has one class."""
    subject, position, y, place = (a.ravel() for a in np.indices((subjects, positions, 3, each)))
    x = np.random.default_rng(0).normal(size=(len(y), length, 6)) + 2 * np.eye(6)[y][:, None] + 5
    return {
        "x": x.astype(np.float16),
        "y": y,
        "subject": subject + 1,
        "position": position,
        "recording": np.arange(len(y)) // each,
        "start": place * length // 2,
        "classes": np.array(["sit", "=walk", "run"]),
        "positions": np.array(["arm", "leg"]),
    }


def write_samples(arrays, name="waves"):
    path = Path("dataset_atomic", name, f"{name}.npz")
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)
    return path


def federation(model="FedAli", **options):
    settings = settings_for("waves", model, **TINY | options)
    data = load_samples(settings)
    torch.manual_seed(0)
    return local_federation(settings, data, CPU)
