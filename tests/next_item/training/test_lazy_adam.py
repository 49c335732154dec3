import numpy as np
import pytest
import torch
from torch import nn

from recbole_ext.next_item.training import optimizers
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.next_item.training.optimizers import LazyAdam
from tests.support import CPU, SMALL, cycles, in_memory, settings_for


def test_deferred_rows_end_where_dense_adam_puts_them():
    """Row 0 waits longer than its momentum lasts, and row 1's gradients are so small that epsilon matters."""
    generator, results = np.random.default_rng(0), []
    steps = [[0, 1, 2] if step % 200 == 3 else generator.integers(1, 30, 3).tolist() for step in range(260)]
    for deferred in (True, False):
        torch.manual_seed(0)
        table, scales = nn.Embedding(30, 5), torch.ones(30).index_fill(0, torch.tensor(1), 1e-8)
        optimizer = torch.optim.Adam(table.parameters(), 0.01, fused=True)
        for epoch in (steps[:20], steps[20:195], steps[195:]):
            with LazyAdam(table, optimizer) if deferred else torch.enable_grad():
                for rows in map(torch.tensor, epoch):
                    optimizer.zero_grad()
                    (table(rows).sin() * scales[rows, None]).sum().backward()
                    optimizer.step()
        results.append([table.weight, optimizer.state[table.weight]])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(*(state["exp_avg_sq"] for _, state in results), atol=0, rtol=1e-3)


@pytest.mark.parametrize(
    ("model", "options"),
    [("STARRec", {}), ("AutoCDSR", {"pareto_item_table": True}), ("M2Rec", {}), ("SASRec", {"loss_type": "BPR"})],
)
def test_training_is_the_same_with_deferred_rows(model, options, monkeypatch):
    data, results = in_memory(cycles(items=200), domains=True), []
    for least in (0, 10**9):
        monkeypatch.setattr(optimizers, "_LAZY_FROM_ITEMS", least)
        trainer = Trainer(settings_for(model=model, **SMALL, softmax_samples=20, **options), data, CPU)
        assert isinstance(
            optimizers.lazy_updates(trainer.model, trainer.optimizer, trainer.settings), LazyAdam
        ) != bool(least)
        results.append(
            [trainer.train_epoch(1)["loss"], trainer.train_epoch(2)["loss"], trainer.model.item_embedding.weight]
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_frozen_table_is_not_deferred(monkeypatch):
    monkeypatch.setattr(optimizers, "_LAZY_FROM_ITEMS", 0)
    trainer = Trainer(settings_for(model="Pop", softmax_samples=5), in_memory(cycles()), CPU)
    assert trainer.train_epoch(1)["step"] == 1 and not trainer.model.item_embedding.weight.requires_grad
