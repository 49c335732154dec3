"""With one domain pure noise for the other, does AutoCDSR attend less across domains, and keep its accuracy?

python scripts/noise_domain.py [--seeds 2]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from benchmarks.synthetic import signal_and_noise, write_log

import recbole_ext

SETTINGS = {
    "hidden_size": 32,
    "inner_size": 64,
    "dropout_prob": 0.1,
    "attn_dropout_prob": 0.1,
    "learning_rate": 0.005,
    "train_batch_size": 1024,
    "epochs": 20,
    "eval_step": 10,  # After the warm-up below, so that the chosen weights have met the penalty.
}
VARIANTS = [
    ("SASRec", "SASRec", {}),
    ("AutoCDSR", "AutoCDSR", {}),
    ("AutoCDSR, `penalty_warmup: 8`", "AutoCDSR", {"penalty_warmup": 8}),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=2)
    seeds = range(parser.parse_args().seeds)
    print("| Signal | Model | NDCG@10 on the signal | Cross-domain attention |\n|---|---|---|---|")
    for carries_over in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            write_log(Path(folder, "noisy"), signal_and_noise(2000, 16, 100, carries_over=carries_over), "domain")
            for title, model, extra in VARIANTS[: 2 + carries_over]:
                options = [SETTINGS | extra | {"data_path": folder, "seed": seed} for seed in seeds]
                runs = [recbole_ext.train(model, "noisy", tempfile.mkdtemp(dir=folder), chosen) for chosen in options]
                figures = np.array(
                    [[r["test_by_domain"]["signal"]["ndcg@10"], r["cross_domain_attention"]] for r in runs]
                )
                cells = (f"{column.mean():.3f} ({column.min():.3f} to {column.max():.3f})" for column in figures.T)
                signal = "carries over" if carries_over else "starts afresh"
                print(f"| {signal} | {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
