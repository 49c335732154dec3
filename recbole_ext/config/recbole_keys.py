"""RecBole's keys that recx does not use, and what to tell someone who sets them."""

import importlib.util
from pathlib import Path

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


def recbole_folder() -> Path:
    """RecBole's installed package, found without importing it."""
    spec = importlib.util.find_spec("recbole")
    assert spec and spec.origin
    return Path(spec.origin).parent
