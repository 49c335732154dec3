"""Times recx beside its peers in one run, and prints the table in docs/performance.md.

    python scripts/benchmark.py [--rectools-python PATH] [--write] [--only ROW...] [--device cuda] [--precision bf16]

Each side runs in a process of its own. Use an idle machine. Stock RecBole needs about 12 GB for ML-1M.
"""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from benchmarks import commands, limit, logs, ours, table
from benchmarks.clients import SAMPLED_CLIENTS, round_seconds
from benchmarks.rectools_peer import rectools_figures
from benchmarks.scans import scan_seconds
from benchmarks.stock import STOCK_EVENTS, stock
from benchmarks.table import compared, row, share
from benchmarks.timing import alone, figure

from recbole_ext.doctor import diagnose
from recbole_ext.ops.cpu.matmul import bf16_instructions

TARGETS = {
    "amazon-beauty": {"epoch": 50, "rectools": 30, "limit": 60, "ranking": 6, "memory": 1},
    "ml-1m": {"epoch": 400, "rectools": 6, "memory": 1},
    "kuaisar-r": {"federated": 10},
}
PRECISION_EPOCHS, RANKED_CASES = 20, 8192
WHOLE_RUN = {"preset": "quick", "epochs": 8, "eval_step": 8}
WHOLE_RUN_SCORE = 0.0611
NOTES = {
    "first": "The first `train` is STARRec on ml-100k for 10 epochs, with an empty cache of kernels.",
    "recommend": "`recommend` and the import are whole processes. The run is STARRec on ml-100k.",
    "load": "Both read the same atomic file, with ids as text. recx also numbers the ids, sorts and splits.",
    "million": f"The ranking is of {RANKED_CASES:,} cases with seen items kept and masked, and includes encoding them.",
    "bf16": f"Both precisions train for {PRECISION_EPOCHS} epochs from one seed. The scores are on validation, "
    "and must be within 1%.",
    "whole": f"The whole run is `recx train` for STARRec with `{json.dumps(WHOLE_RUN)}`, from its "
    f"start to its last table. It uses no text, and its test score must reach BSARec's {WHOLE_RUN_SCORE}.",
    "lists": "Both list 10 unseen items for every user into a DataFrame, from SASRec in RecTools' shape.",
    "scan": "The scan has 64 sequences of 50 tokens, 128 channels and 32 states. All forms give the same values and "
    "gradients.",
    "epoch": "recx's epoch is the second of a real run. RecBole's is **scaled up** from its fastest timed batch, on "
    f"the first {STOCK_EVENTS:,} events and the whole catalogue. We turn off the anomaly detection that it ships with.",
    "busy": "The busy process is an endless loop in a session of its own, as a program in another terminal is.",
    "limit": "The limit is the epoch's matrix products, forward and backward, at the best rate of large float32 "
    "`torch.mm` calls. It counts no padding, recomputation, scan or element-wise work.",
    "ranking": "recx ranks every test case under all protocols. RecBole's full ranking is **scaled up** from the users "
    "of its sample.",
    "pop100": "Both draw pop100 by RecBole's rules. RecBole's time is **scaled up** from its fastest timed batch.",
    "memory": "recx's memory is for `recx train` with two epochs, in a fresh process with kernels already compiled. "
    "RecBole's process held **only its sample**.",
    "rectools": "Both SASRecs have RecTools' shape, with a feed-forward layer as wide as the model, a full softmax and "
    f"their default batch sizes. recx trains on up to {ours.SAMPLED_TARGETS:,} targets. RecTools is timed on **a few "
    "steps**, without its loader, and padding is not counted as targets.",
    "federated": f"One client at a time is **scaled up** from {SAMPLED_CLIENTS} random clients.",
}
_NEED_STOCK = {"epoch", "whole", "ranking", "pop100", "memory"}
_NEED_A_RUN, _FIRST_DATASET_ONLY = (
    _NEED_STOCK | {"limit", "busy"},
    {"limit", "busy", "whole", "ranking", "bf16", "lists"},
)


def starrec_rows(dataset: str, rows: set[str], folder: Path, options: argparse.Namespace) -> Iterator[str]:
    device, targets = options.device, TARGETS.get(dataset, {})
    settings = {"epochs": 2, "device": device, "precision": options.precision}
    result = ours.whole_run(dataset, folder, settings)
    epoch, work = result["history"][1]["train_seconds"], f"STARRec epoch, {dataset}"
    if "limit" in rows:
        flops, rate = alone(limit.epoch_flops, dataset), alone(limit.matmul_rate, device)
        peer = f"{figure(flops / 1e9)} GFLOP at {figure(rate / 1e9)} a second: {figure(flops / rate)} s"
        percent, least = 100 * flops / rate / epoch, targets.get("limit", 0)
        goal = f"{least}%" if least else ""
        yield row(f"{work}, share of the limit", f"{figure(epoch)} s", peer, f"{percent:.0f}%", goal, percent >= least)
    if "busy" in rows:
        with commands.busy_process():
            beside = ours.whole_run(dataset, folder / "busy", settings)["history"][1]["train_seconds"]
        yield share(f"{work}, beside a busy process", beside, "on an idle machine", epoch, 3)
    if not rows & _NEED_STOCK:
        return
    theirs = alone(stock, dataset, rows, options.stock_batches, not options.no_anomaly, device)
    if "epoch" in rows:
        yield compared(work, epoch, "RecBole SASRec", theirs["epoch, no detection"], targets.get("epoch"))
    if "epoch" in theirs:
        yield compared(work, epoch, "RecBole SASRec as shipped", theirs["epoch"], None)
    if "whole" in rows:
        started = time.perf_counter()
        score = ours.whole_run(dataset, folder / "whole", WHOLE_RUN | {"device": device})["test"]["ndcg@10"]
        mine, work = time.perf_counter() - started, f"A whole run, {dataset}, to masked NDCG@10 {score:.4f}"
        yield share(
            work, mine, "one RecBole SASRec epoch", theirs["epoch, no detection"], 0.25, score >= WHOLE_RUN_SCORE
        )
    if "ranking" in rows:
        mine, work = alone(ours.all_protocols, folder, device), f"All ranking protocols, {dataset}"
        yield compared(work, mine, "RecBole, full ranking alone", theirs["ranking"], targets.get("ranking"))
    if "pop100" in rows:
        mine = alone(ours.pop100, folder, device)
        yield compared(f"pop100 evaluation, {dataset}", mine, "RecBole SASRec", theirs["pop100"], None)
    if "memory" in rows:
        peak, most = result["peak_memory_mb"], targets.get("memory", 0)
        cells = f"{peak:,.0f} MB", f"RecBole, on a sample: {theirs['memory']:,.0f} MB"
        ratio, goal = f"{figure(theirs['memory'] / peak)}x", f"under {most} GB" if most else ""
        yield row(f"Peak memory of a whole run, {dataset}", *cells, ratio, goal, peak < 1024 * most)


def rectools_rows(dataset: str, rows: set[str], folder: Path, options: argparse.Namespace) -> Iterator[str]:
    python, device = options.rectools_python, options.device
    theirs = rectools_figures(python, dataset, device, "lists" in rows) if python else {}
    peer = f"RecTools {theirs.get('version', '')}".strip()
    if "rectools" in rows:
        mine, target = alone(ours.sasrec_rate, dataset, device), TARGETS.get(dataset, {}).get("rectools")
        yield compared(f"SASRec training, {dataset}", mine, peer, theirs.get("rate"), target, "targets/s")
    if "lists" in rows:
        mine, work = alone(ours.all_lists, dataset, folder, device), f"Lists for all users, {dataset}"
        yield share(work, mine, peer, theirs["lists"], 0.33) if theirs else compared(work, mine, peer, None, None)


def precision_row(dataset: str, device: str) -> str:
    work = f"STARRec epoch in bf16, {dataset}"
    if device == "cpu" and not bf16_instructions():
        return row(work, "not run: this processor has no bf16 instructions", "", "")
    (exact, exact_score), (mine, score) = alone(ours.both_precisions, dataset, device, PRECISION_EPOCHS).values()
    close = abs(score / exact_score - 1) <= 0.01
    return share(f"{work}; NDCG@10 {score:.4f}", mine, f"float32, NDCG@10 {exact_score:.4f}", exact, 0.65, close)


def command_rows(rows: set[str], folder: Path, device: str) -> Iterator[str]:
    if "first" in rows:
        first, second = commands.first_and_second_train(folder)
        yield share("The first `train` after installing", first, "the second", second, 1.5)
    if "recommend" in rows:
        ours.whole_run("ml-100k", folder / "served", {"epochs": 1})
        mine, theirs = commands.recommend_and_import(folder / "served", "196")
        yield share("`recx recommend --user`", mine, '`python -c "import torch"`', theirs, 2)
    if "load" in rows:
        mine, theirs = alone(logs.load_and_read_csv, 2_000_000)
        yield share("Load and split 2 million events", mine, "`pandas.read_csv`", theirs, 1.2)
    if "million" in rows:
        (mine, flops), rate = alone(ours.large_ranking, 10**6, RANKED_CASES, device), alone(limit.matmul_rate, device)
        yield share("Full ranking of a million items", mine, "its products by `torch.mm`", flops / rate, 1.5)


def all_rows(options: argparse.Namespace, folder: Path) -> Iterator[str]:
    rows = set(options.only)
    if "scan" in rows:
        times, work = alone(scan_seconds, options.device), "Scan, forward and backward"
        yield compared(work, times["recx"], "per-step PyTorch loop", times["loop"], 10)
        yield compared(work, times["recx"], "mambapy's parallel scan", times.get("mambapy"), 25)
    yield from command_rows(rows, folder, options.device)
    if rows & _NEED_A_RUN and options.datasets:
        small = {"epochs": 1, "user_inter_num_interval": "[0,25]"}
        ours.whole_run("ml-100k", folder / "compile", small | {"device": options.device})
    for index, dataset in enumerate(options.datasets):
        chosen = rows - _FIRST_DATASET_ONLY if index else rows
        if chosen & _NEED_A_RUN:
            yield from starrec_rows(dataset, chosen, folder / str(index), options)
        if "bf16" in chosen:
            yield precision_row(dataset, options.device)
        if chosen & {"rectools", "lists"}:
            yield from rectools_rows(dataset, chosen, folder / "lists", options)
    if "federated" in rows:
        clients, batched, single = alone(round_seconds, name := options.click_dataset, options.device)
        work = f"MRFF round of {clients:,} clients, {name}"
        yield compared(work, batched, "one client at a time", single, TARGETS.get(name, {}).get("federated"))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--datasets", nargs="*", default=["amazon-beauty", "ml-1m"], help="some rows use only the first")
    add("--click-dataset", default="kuaisar-r", help="for the federated row")
    add("--only", nargs="+", choices=list(NOTES), default=list(NOTES), help="the rows to measure")
    add("--rectools-python", metavar="PATH", help="the interpreter of an environment with rectools[torch]")
    add("--write", action="store_true", help="replace the table in docs/performance.md")
    add("--stock-batches", type=int, choices=range(1, 5), help="batches to time; by default 2, or 1 if that is slow")
    add("--no-anomaly", action="store_true", help="time RecBole only without the anomaly detection that it ships")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="for both sides")
    add("--precision", choices=["float32", "bf16"], default="float32", help="for STARRec's epoch")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    if options.rectools_python and not shutil.which(options.rectools_python):
        parser.error(f"{options.rectools_python} is not a program")
    if options.write and not table.has_markers():
        parser.error(f"{table.PAGE} needs the lines {table.START.strip()} and {table.END}")
    return options


def main() -> None:
    options, facts = parse(), diagnose()
    on_gpu = options.device == "cuda"
    hardware = f"{facts['gpus'][0]}, scan {facts['scan']}" if on_gpu else f"{facts['threads']} threads"
    lines = [f"{hardware}, torch {facts['versions']['torch']}, {options.precision}\n\n{table.HEADER}"]
    print(lines[0], flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for line in all_rows(options, Path(folder)):
            print(line, flush=True)
            lines.append(line)
    lines.append("".join(f"\n- {note}" for name, note in NOTES.items() if name in options.only))
    print(lines[-1])
    if options.write:
        table.write("\n".join(lines))


if __name__ == "__main__":
    main()
