import numpy as np
import pytest
import torch
from torch import nn

from recbole_ext.next_item.training import sparse_table
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.next_item.training.optimizers import WeightAverage
from recbole_ext.next_item.training.sparse_table import LazyAdam
from tests.support import CPU, SMALL, cycles, in_memory, settings_for


@pytest.mark.parametrize(("decay", "averaging", "most_steps"), [(0, 0, 4096), (0.5, 0.99, 4096), (2, 0.9, 50)])
def test_deferred_rows_end_where_dense_adam_puts_them(decay, averaging, most_steps, monkeypatch):
    """Row 0 waits longer than its momentum lasts, and row 1's gradients are so small that epsilon matters."""
    monkeypatch.setattr(sparse_table, "_MOST_STEPS", most_steps)
    generator, results = np.random.default_rng(0), []
    steps = [[0, 1, 2] if step % 200 == 23 else generator.integers(1, 30, 3).tolist() for step in range(260)]
    for deferred in (True, False):
        torch.manual_seed(0)
        table, scales = nn.Embedding(30, 5), torch.ones(30).index_fill(0, torch.tensor(1), 1e-8)
        optimizer = torch.optim.AdamW(table.parameters(), weight_decay=decay, fused=True)
        lazy, table.sparse = LazyAdam(table, optimizer, average := WeightAverage(table, averaging)), deferred
        for epoch in (steps[:20], steps[20:235], steps[235:]):
            with lazy if deferred else torch.enable_grad():
                for number, rows in enumerate(map(torch.tensor, epoch)):
                    optimizer.param_groups[0]["lr"] = 0.01 * np.cos(number / 150)
                    optimizer.zero_grad()
                    (table(rows).sin() * scales[rows, None]).sum().backward()
                    optimizer.step()
                    average.update(lazy.mean if deferred else None)
        results.append([(table.weight, average.state), optimizer.state[table.weight]])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(*(state["exp_avg_sq"] for _, state in results), atol=0, rtol=1e-3)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("STARRec", {}),
        ("STARRec", {"preset": "quick"}),
        ("AutoCDSR", {"pareto_item_table": True}),
        ("M2Rec", {}),
        ("SASRec", {"loss_type": "BPR"}),
    ],
)
def test_training_is_the_same_with_deferred_rows(model, options, monkeypatch):
    data, results = in_memory(cycles(items=200), domains=True), []
    for least in (0, 10**9):
        monkeypatch.setattr(sparse_table, "_FROM_ITEMS", least)
        trainer = Trainer(settings_for(model=model, **SMALL, softmax_samples=20, **options), data, CPU)
        assert bool(trainer.lazy) != bool(least)
        results.append(
            [
                trainer.train_epoch(1)["loss"],
                trainer.train_epoch(2)["loss"],
                trainer.model.item_embedding.weight,
                trainer.average.state,
            ]
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_frozen_table_is_not_deferred(monkeypatch):
    monkeypatch.setattr(sparse_table, "_FROM_ITEMS", 0)
    trainer = Trainer(settings_for(model="Pop", softmax_samples=5), in_memory(cycles()), CPU)
    assert trainer.train_epoch(1)["step"] == 1 and not trainer.model.item_embedding.weight.requires_grad
