"""Times RecTools' SASRec. It runs in RecTools' environment, so it imports nothing of recx."""

import json
import sys
import time
from typing import Any

import numpy as np
import pandas as pd
import rectools
import torch
from pytorch_lightning import Callback, Trainer
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.transformers.sasrec import SASRecDataPreparator
from torch.utils.data import DataLoader, Subset

WARM_UP, STEPS = 2, 6


class RealUsers(SASRecDataPreparator):
    """Leaves out the users of weight 0, who are there only to put every item into the catalogue."""

    def get_dataloader_train(self) -> DataLoader:
        loader = super().get_dataloader_train()
        real = [index for index in range(len(loader.dataset)) if any(loader.dataset[index][1])]
        return DataLoader(Subset(loader.dataset, real), loader.batch_size, shuffle=True, collate_fn=loader.collate_fn)


class Clock(Callback):
    """Each step's seconds, from the forward pass to the optimiser, and its targets without padding."""

    def __init__(self) -> None:
        self.steps: list[tuple[float, int]] = []

    def on_train_batch_start(self, *arguments: Any) -> None:
        self.started = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        targets = int((batch["y"] != 0).sum())  # This waits for a GPU.
        self.steps.append((time.perf_counter() - self.started, targets))


def make_trainer(device: str) -> Trainer:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(accelerator=device, devices=1, max_steps=WARM_UP + STEPS, callbacks=[Clock()], **quiet)


def main() -> None:
    path, shape, device, threads, with_lists = sys.argv[1:]
    torch.set_num_threads(int(threads))
    torch.manual_seed(0)
    events = np.load(path)
    catalogue = np.arange(1, events["n_items"]).repeat(2)
    real = pd.DataFrame({"user_id": events["users"], "item_id": events["items"], "weight": 1.0})
    frame = pd.concat([real, pd.DataFrame({"user_id": -catalogue, "item_id": catalogue, "weight": 0.0})])
    frame["datetime"] = pd.to_datetime(np.arange(len(frame)), unit="s")
    model = SASRecModel(
        **json.loads(shape),
        loss="softmax",
        data_preparator_type=RealUsers,
        get_trainer_func=make_trainer,
        get_trainer_func_kwargs={"device": device},
        recommend_torch_device=device,
    ).fit(dataset := Dataset.construct(frame.reset_index(drop=True)))
    assert model.data_preparator.item_id_map.size == events["n_items"]
    [clock] = [callback for callback in model.fit_trainer.callbacks if isinstance(callback, Clock)]
    seconds, targets = np.sum(clock.steps[WARM_UP:], axis=0)
    found, users = {"version": rectools.__version__, "rate": targets / seconds}, real["user_id"].unique()
    for _ in range(2 if json.loads(with_lists) else 0):
        started = time.perf_counter()
        assert len(model.recommend(users, dataset, k=10, filter_viewed=True)) == 10 * len(users)
        found["lists"] = min(found.get("lists", np.inf), time.perf_counter() - started)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
