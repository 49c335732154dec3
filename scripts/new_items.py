"""How well a run trained with `holdout_items` ranks the held-out items, when each is the target.

python scripts/new_items.py RUN...
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.evaluation.ranking import Asking, rank_targets
from recbole_ext.next_item.models.interface import build_model
from recbole_ext.runs.checkpoint import load_weights
from recbole_ext.runs.folder import Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    print("| Run | Split | Cases | Ranked among | Recall@10 | By chance |\n|---|---|---|---|---|---|")
    for folder in parser.parse_args().runs:
        run, device = Run.open(folder), torch.device("cpu")
        settings, data = run.settings(), run.data(Dataset)
        model = build_model(settings, data, device).eval().requires_grad_(False)
        load_weights(run.best_file, model)
        new = data.train_counts[data.items] == 0
        # With the new items as a domain of their own, ranking within a domain is `recommend --only-new`.
        data = replace(data, domain_tokens=["known", "new"]).with_columns(domains=new.astype(np.int16))
        for part in (Split.VALID, Split.TEST):
            cases = data.targets(part)[new[data.targets(part)]]
            for pool in ("all", "domain"):
                asking = Asking(data, settings | {"candidates": pool}, device)
                [ranking] = rank_targets(model.scorer(), asking, cases, [Protocol("full")])
                size, recall = ranking.candidates[0], np.mean(ranking.ranks <= 10)
                figures = f"{len(cases):,} | {size:,} | {recall:.4f} | {10 / size:.4f}"
                print(f"| {folder.name} | {part.name.lower()} | {figures} |")


if __name__ == "__main__":
    main()
