"""With one domain pure noise for the other, does AutoCDSR attend less across domains, and keep its accuracy?

python scripts/noise_domain.py [--seeds 3]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import recbole_ext
from recbole_ext.data.synthetic import signal_and_noise, write_log

SETTINGS = {
    "hidden_size": 32,
    "inner_size": 64,
    "dropout_prob": 0.1,
    "attn_dropout_prob": 0.1,
    "learning_rate": 0.005,
    "train_batch_size": 1024,
    "epochs": 20,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    print("| Model | NDCG@10 on the signal | Range | Cross-domain attention | Range |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_log(Path(folder, "noisy"), signal_and_noise(users=2000, events=16, items=100), "domain")
        for model in ("SASRec", "AutoCDSR"):
            options = [SETTINGS | {"data_path": folder, "seed": seed} for seed in seeds]
            runs = [recbole_ext.train(model, "noisy", tempfile.mkdtemp(dir=folder), chosen) for chosen in options]
            figures = np.array([[r["test_by_domain"]["signal"]["ndcg@10"], r["cross_domain_attention"]] for r in runs])
            cells = (f"{column.mean():.3f} | {column.min():.3f} to {column.max():.3f}" for column in figures.T)
            print(f"| {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
