"""Hands RecTools the same training events, and runs `rectools_steps.py` in its environment."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.ours import sasrec_settings
from recbole_ext.data.dataset import Split
from recbole_ext.next_item.loading import load_dataset


def rectools_figures(python: str, dataset: str, device: str, with_lists: bool) -> dict[str, Any]:
    """RecTools' version, and its real targets a second, and its seconds for all users' lists."""
    settings = sasrec_settings(dataset)
    data = load_dataset(settings)
    events = np.flatnonzero(data.parts == Split.TRAIN)
    shape = {
        "n_blocks": settings["n_layers"],
        "n_heads": settings["n_heads"],
        "n_factors": settings["hidden_size"],
        "dropout_rate": settings["hidden_dropout_prob"],
        "session_max_len": settings["MAX_ITEM_LIST_LENGTH"],
    }
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/events.npz", users=data.sequence_of(events), items=data.items[events], n_items=data.n_items)
        script = Path(__file__).with_name("rectools_steps.py")
        command = [
            python,
            str(script),
            f"{folder}/events.npz",
            json.dumps(shape),
            device,
            str(torch.get_num_threads()),
            json.dumps(with_lists),
        ]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])
