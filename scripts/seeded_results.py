"""Shows that a refactoring changes no number: every model's seeded losses, scores and lists on tiny data.

    python scripts/seeded_results.py record before.json     # on the commit before
    python scripts/seeded_results.py compare before.json    # on the commit after

It uses the public API only, so it runs on any release. Rounding depends on the processor, so run both on one machine.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import recbole_ext

NEXT_ITEM = {"epochs": 2, "MAX_ITEM_LIST_LENGTH": 8, "train_batch_size": 128, "text_components": 4}
CLICKS = {"rounds": 3, "embedding_size": 4, "MAX_ITEM_LIST_LENGTH": 8, "clients_at_once": 7}
SENSING = {"rounds": 2, "eval_step": 1, "hidden_size": 16, "inner_size": 16, "head_size": 16, "prototypes": 8}
RECBOLE_MODELS = ["Caser", "CORE", "FEARec", "FOSSIL", "FPMC", "GCSAN", "HGN", "HRM", "LightSANs", "NARM"]
RECBOLE_MODELS += ["NextItNet", "NPE", "RepeatNet", "SHAN", "SINE", "SRGNN", "STAMP", "TransRec"]
PACKED_MODELS = ["STARRec", "M2Rec", "AutoCDSR", "AutoCDSRPlus", "Mamba4Rec", "SASRec", "BERT4Rec", "GRU4Rec"]
PACKED_MODELS += ["LinRec", "SIGMA", "Pop"]
STRATEGIES = ["FedAli", "FedAvg", "FedProx", "FedPer", "MOON", "FedProto", "FedPAC", "LocalOnly", "Centralised"]
RUNS: list[tuple[str, str, dict[str, Any], dict[str, Any]]] = [
    *((model, "log", NEXT_ITEM, {}) for model in PACKED_MODELS + RECBOLE_MODELS),
    (
        "STARRec",
        "log",
        NEXT_ITEM,
        {"preset": "tuned", "blend": "PCTM", "mask_seen": True, "softmax_samples": 8, "eval_step": 1, "refit": True},
    ),
    ("STARRec", "log", NEXT_ITEM, {"use_text": True, "loss_type": "BPR", "holdout_items": 0.2}),
    ("M2Rec", "log", NEXT_ITEM, {"filter_mode": "time", "randomise_times": True}),
    ("AutoCDSR", "log", NEXT_ITEM, {"backbone": "BERT4Rec", "corrupt_domains": 0.3}),
    ("AutoCDSRPlus", "log", NEXT_ITEM, {"bottleneck": "per_sequence"}),
    ("SASRec", "log", NEXT_ITEM, {"single_domain": "d1", "eval_args": {"split": {"TS": [6, 2, 2]}}}),
    ("SASRec", "log", NEXT_ITEM, {"block_cross_domain": True, "precision": "bf16", "metrics": ["GiniIndex"]}),
    *((model, "log", CLICKS, {}) for model in ("MRFF", "FedSASRec", "FedHSTU", "FedLLaMA")),
    ("MRFF", "log", CLICKS, {"preset": "paper", "client_fraction": 0.5, "client_dropout": 0.2}),
    ("FedSASRec", "log", CLICKS, {"federation": "central", "embed_item_id": True}),
    ("FedSASRec", "log", CLICKS, {"federation": "local", "item_features": ["kind"], "user_features": []}),
    ("FedSASRec", "log", CLICKS, {"clip_update": 0.1}),
    *((model, "waves", SENSING, {}) for model in STRATEGIES),
    ("FedAli", "waves", SENSING, {"pretrain_epochs": 1, "holdout_subjects": [3]}),
    ("FedAli", "digits", SENSING, {"n_clients": 3, "local_epochs": 1}),
]
_MEASURED = ("format", "warnings", "train_seconds", "peak_memory_mb")


def _write_table(path: Path, header: str, rows: Any) -> None:
    path.write_text("\n".join("\t".join(map(str, row)) for row in [header.split(), *rows]) + "\n")


def write_data(root: Path) -> np.ndarray:
    """Writes the data sets `log` and `waves`, and returns some windows to label."""
    generator = np.random.default_rng(0)
    for name in ("log", "waves"):
        (root / name).mkdir()
    events = [
        (f"u{user}", f"i{item}", 1_700_000_000 + 5000 * step**2, f"d{item % 2}", generator.integers(2))
        for user in range(30)
        for step, item in enumerate((user + generator.integers(1, 4, 5 + user // 2).cumsum()) % 24)
    ]
    _write_table(root / "log/log.inter", "user_id:token item_id:token timestamp:float domain:token label:float", events)
    items = [(f"i{item}", f"k{item % 5}", f"t{item % 3} x") for item in range(24)]
    _write_table(root / "log/log.item", "item_id:token kind:token tags:token_seq", items)
    _write_table(root / "log/log.user", "user_id:token age:token", [(f"u{user}", user % 4) for user in range(30)])
    np.savez(root / "text.npz", ids=[item for item, *_ in items], vectors=generator.normal(size=(24, 6)))
    subject, y, _ = (index.ravel() for index in np.indices((3, 3, 14)))
    x = generator.normal(size=(len(y), 32, 6)) + np.eye(6)[y][:, None]
    np.savez(root / "waves/waves.npz", x=x.astype(np.float32), y=y, subject=subject + 1)
    return x[::20]


def _without_measurements(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_measurements(part) for key, part in value.items() if key not in _MEASURED}
    return [_without_measurements(part) for part in value] if isinstance(value, list | tuple) else value


def all_results(root: Path) -> dict[str, Any]:
    windows, results = write_data(root), {}
    for index, (model, dataset, shared, own) in enumerate(RUNS):
        shared = shared | {"ignore_unknown_keys": True}  # Not every model reads all of these.
        settings = shared | own | {"data_path": str(root), "text_vectors": str(root / "text.npz"), "tensorboard": False}
        result = recbole_ext.train(model, dataset, root / f"run-{index}", settings)
        run = recbole_ext.load(root / f"run-{index}")
        torch.manual_seed(0)
        if dataset == "waves":
            result["answers"] = run.predict(windows, client="1")
        elif dataset == "log":
            result["answers"] = list(run.recommend_users(["u3", "u29"], k=3))
        result["evaluated"] = run.evaluate(valid=True)
        results[f"{model} on {dataset} {own or ''}".strip()] = _without_measurements(result)
    return json.loads(json.dumps(results))


def differences(before: Any, after: Any, where: str = "") -> list[str]:
    """Keys that only `after` has are additions, and not differences."""
    if isinstance(before, dict) and isinstance(after, dict):
        return [found for key in before for found in differences(before[key], after.get(key), f"{where}/{key}")]
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        return [found for i, part in enumerate(before) for found in differences(part, after[i], f"{where}/{i}")]
    return [] if before == after else [f"{where}: {before} became {after}"]


def main(action: str, file: str) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        results = all_results(Path(root))
    if action == "record":
        Path(file).write_text(json.dumps(results, indent=1))
        print(f"Recorded {len(results)} runs.")
    elif found := differences(_without_measurements(json.loads(Path(file).read_text())), results):
        sys.exit("\n".join(found))
    else:
        print(f"All {len(results)} runs are identical.")


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("record", "compare"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
