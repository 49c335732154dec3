"""What each of two ranks runs for test_distributed.py. Starting them is slow, so all cases share one launch."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import torch
from click.testing import CliRunner
from recbole_ext.cli.main import main

import recbole_ext
from recbole_ext import distributed, mapped
from recbole_ext.data.dataset import Dataset
from recbole_ext.next_item.models.transformer import SASRec
from recbole_ext.next_item.training import sparse_table
from recbole_ext.next_item.training.epochs import Epochs
from recbole_ext.ops.dropout import dropout
from recbole_ext.runs.folder import Run
from tests.support import SMALL, assignments, settings_for

BASE = SMALL | {"epochs": 2, "train_batch_size": 48, "eval_batch_size": 5, "learning_rate": 0.003, "device": "cpu"}
PLAIN = BASE | {"dropout_prob": 0.0, "hidden_dropout_prob": 0.0, "attn_dropout_prob": 0.0, "initializer_range": 0.2}
SGD = {"learner": "sgd", "learning_rate": 0.1}  # Adam would hide a gradient of the wrong scale.
SAMPLED = {"softmax_samples": 4}
EQUAL = {
    "starrec": ("STARRec", PLAIN | {"refit": True}),
    "diversity": ("STARRec", PLAIN | SGD | {"diversity_weight": 5.0, "n_layers": 2}),
    "sasrec": ("SASRec", PLAIN),
    "empty_shares": ("STARRec", PLAIN | SGD | {"train_batch_size": 12, "diversity_weight": 5.0, "epochs": 1}),
    "early_stop": ("SASRec", PLAIN | {"learning_rate": 1e-12, "epochs": 9, "stopping_step": 1}),
    "pareto": ("AutoCDSR", PLAIN),
    "warmup": ("AutoCDSR", PLAIN | SGD | {"penalty_warmup": 1, "penalty_weight": "mgda", "train_batch_size": 16}),
    "fixed_penalty": ("AutoCDSR", PLAIN | SGD | {"penalty_weight": 2.0, "penalty_warmup": 0, "train_mode": "prefix"}),
    "streams": ("AutoCDSRPlus", PLAIN | SGD),
    "all_masked": ("BERT4Rec", PLAIN | SGD | {"mask_ratio": 0.999999, "ft_ratio": 0.0}),
    "adapter": ("NARM", PLAIN | {"dropout_probs": [0.0, 0.0], "embedding_size": 8, "epochs": 1}),
    "pop": ("Pop", BASE),
    "touched_rows": ("SASRec", PLAIN | SAMPLED | {"learner": "adamw", "weight_decay": 0.5, "weight_average": 0.9}),
    "touched_rows_sgd": ("STARRec", PLAIN | SAMPLED | SGD | {"train_batch_size": 12, "epochs": 1}),
    "touched_rows_pareto": ("AutoCDSR", PLAIN | SAMPLED | {"pareto_item_table": True}),
}
SHARDS = BASE | SAMPLED | {"train_batch_size": 6, "checkpoint_steps": 3}
WARM = {"warm_start_from": "ranks/starrec", "epochs": 1, "eval_args": {"split": {"LS": "test_only"}}}
WARM |= {"train_batch_size": 48}
RANK = os.environ.get("RANK")
masks = []


class Probe(SASRec):
    """Records a dropout mask, and gives scores that cannot be ranked on rank 1 only."""

    def batch_loss(self, batch):
        masks.append(dropout(torch.ones(64), 0.5).tolist())
        return super().batch_loss(batch)

    def scorer(self):
        scores = super().scorer()
        return lambda batch: scores(batch) * (torch.nan if RANK == "1" else 1)


def command(*arguments):
    result = CliRunner().invoke(main, ["train", *arguments], catch_exceptions=False)
    return {"status": result.exit_code, "out": result.stdout, "err": result.stderr}


def halved(settings):
    """The two ranks' batches together are then one process's."""
    return settings | {"train_batch_size": settings["train_batch_size"] // 2}


def in_shards():
    with patch.object(mapped, "LARGE", 40):
        result = recbole_ext.train("SASRec", "two", "ranks/shards", SHARDS)
        with distributed.process_group():
            epochs = Epochs(Run.open(Path("ranks/shards")).data(Dataset), settings_for("two", **SHARDS), True, True)
            shares = [share for stage in range(epochs.stages) for share in epochs.steps(1, stage, None)]
    users = {int(user) for share in shares if share.counted for user in share.data.sequence_users}
    return {"result": result, "users": sorted(users), "targets": sum(share.counted for share in shares)}


def cases():
    sparse_table._FROM_ITEMS = 0
    for name, (model, settings) in EQUAL.items():
        yield name, recbole_ext.train(model, "two", f"ranks/{name}", halved(settings))
    yield "shards", in_shards()
    yield "resumed", recbole_ext.resume("begun_alone", {"epochs": 2})
    yield "warm", recbole_ext.train("STARRec", "two", "ranks/warm", halved(WARM))
    recbole_ext.train("SASRec", "two", "begun_together", PLAIN | {"epochs": 1})
    sasrec = ["--model", "SASRec", "--dataset", "two", *assignments(**BASE)]
    yield "json", command(*sasrec, "--json", "--set", "precision=bf16")
    yield "finished", command("--resume", "ranks/sasrec", "--json")
    yield "used_folder", command(*sasrec, "--output", "ranks/sasrec")
    yield "no_data", command("--model", "SASRec", "--dataset", "absent", "--output", "refused")
    yield "usage", command("--no-such-flag")
    yield "federated", command("--model", "MRFF", "--dataset", "two", "--output", "refused")
    yield "diverged", command(*sasrec, "--output", "diverged", *assignments(learner="sgd", learning_rate=1e30))
    yield "one_rank_fails", command(*sasrec, "--output", "probe", "--model", "__main__:Probe")
    yield "masks", masks
    if RANK == "0":  # Serving must not wait for the other rank.
        yield "served", recbole_ext.load("ranks/sasrec").evaluate()


if __name__ == "__main__":
    Path(f"rank{RANK}.json").write_text(json.dumps(dict(cases())))
