"""The least time that a STARRec epoch could take: its matrix products at the machine's best rate."""

from functools import partial

import torch
from torch import nn

from benchmarks.timing import seconds
from recbole_ext.next_item.loading import load_dataset
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.tasks import resolve


def epoch_flops(dataset: str) -> float:
    """With the defaults. There is no padding, masked pair or recomputation in it, nor any element-wise work."""
    settings = resolve([{"model": "STARRec", "dataset": dataset}])
    trainer = Trainer(settings, data := load_dataset(settings), torch.device("cpu"))
    lengths, targets = (
        trainer.epochs.windows.end - trainer.epochs.windows.start,
        int(trainer.epochs.windows.n_targets.sum()),
    )
    width, layers = settings["hidden_size"], settings["n_layers"]
    products = targets * (trainer.model.softmax_samples or data.n_items - 1) * width
    for name, module in trainer.model.named_modules():
        if isinstance(module, nn.Linear):
            rows = targets if name.startswith(f"layers.{layers - 1}.experts") else int(lengths.sum())
            products += rows * module.weight.numel()
    # A pair has a dot product and a weighted value, split among the heads, and a whole cosine for each head.
    products += layers * int((lengths * (lengths + 1) // 2).sum()) * (2 + settings["n_heads"]) * width
    return 2.0 * 3 * products  # A multiply and an add; one product forward and two backward.


def matmul_rate(device: str) -> float:
    """The most float32 FLOPs a second in some large products."""
    squares = (torch.randn(3, size, size, device=device) for size in (1024, 2048, 3072))
    return max(2 * len(a) ** 3 / seconds(partial(torch.mm, a, b, out=out), 8, budget=2) for a, b, out in squares)
