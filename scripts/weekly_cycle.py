"""Does M2Rec's time mode find a planted weekly cycle, and is it the times that it uses?

python scripts/weekly_cycle.py [--seeds 3]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.synthetic import weekly_habits, write_log

import recbole_ext

SETTINGS = {
    "use_text": False,
    "hidden_size": 32,
    "d_state": 8,
    "dropout_prob": 0.1,
    "learning_rate": 0.005,
    "train_batch_size": 512,
    "epochs": 15,
    "topk": [1],
    "valid_metric": "Hit@1",
    "eval_args": {"split": {"RS": [0.8, 0.1, 0.1]}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    print("| Filter | Timestamps | Test Hit@1 | Range over seeds |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_log(Path(folder, "weekly"), weekly_habits(users=600))
        # The causal mode reads no times, so it needs no second row.
        for mode, randomised in [("causal", False), ("time", False), ("time", True)]:
            options = SETTINGS | {"data_path": folder, "filter_mode": mode, "randomise_times": randomised}
            runs = (
                recbole_ext.train("M2Rec", "weekly", tempfile.mkdtemp(dir=folder), options | {"seed": s}) for s in seeds
            )
            hits = [result["test"]["hit@1"] for result in runs]
            times = "randomised" if randomised else "true"
            print(
                f"| {mode} | {times} | {statistics.mean(hits):.3f} | {min(hits):.3f} to {max(hits):.3f} |", flush=True
            )


if __name__ == "__main__":
    main()
