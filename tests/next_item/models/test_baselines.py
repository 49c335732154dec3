import torch
from torch.nn import functional as F

import recbole_ext
from recbole_ext.next_item.batches import Batch, make_batch, one_pass_windows
from recbole_ext.next_item.models.mamba4rec import partly_reversed
from recbole_ext.ops.layout import Layout
from tests.support import CASES, CPU, in_memory, small_model


def test_pop_counts_training_events_whatever_the_batches():
    options = {"data_path": str(CASES), "epochs": 3, "train_batch_size": 1}
    recbole_ext.train("Pop", "popularity", "run", options)
    ranked = recbole_ext.load("run").recommend(["x1"], k=20, keep_seen=True)
    assert [(entry.item, entry.score) for entry in ranked[:3]] == [("hot", 4), ("mid", 3), ("rare", 1)]
    assert {entry.score for entry in ranked[3:]} == {0}


def test_bert4rec_trains_on_the_last_training_item_and_on_nothing_held_out():
    data = in_memory([[1, 2, 3, 4, 5, 6], [7, 8, 9, 10]])
    model, batch = small_model("BERT4Rec", data), make_batch(data, one_pass_windows(data, 12), CPU, one_pass=True)
    draws = [model.cloze.for_training(batch) for _ in range(100)]
    assert set(torch.cat([masked.targets for masked in draws]).tolist()) == {1, 2, 3, 4, 7, 8}
    assert all(set(masked.layout.rows[masked.at].tolist()) == {0, 1} for masked in draws)


def test_bert4rec_sees_the_oldest_item_of_a_full_window_and_no_masked_one():
    model = small_model("BERT4Rec", MAX_ITEM_LIST_LENGTH=3)
    first, second = model.scorer()(Batch.of_histories([[1, 2, 3], [9, 2, 3]]))
    assert not torch.allclose(first, second, atol=1e-3)
    hidden = [Batch(Layout([3]), torch.tensor([1, item, 3]), torch.tensor([1])) for item in (2, 9)]
    assert torch.equal(*map(model.states, hidden))


def test_a_target_with_no_training_count_has_a_finite_loss():
    model = small_model("BERT4Rec", in_memory([[1, 2, 3, 4]]), use_text=True)
    assert model.class_bias[4].isinf() and model.prediction_loss(torch.ones(1, 17), torch.tensor([4])).isfinite()


def test_linear_attention_equals_its_masked_product():
    attention, x = small_model("LinRec", n_heads=2).layers[0].attention, torch.randn(6, 16)
    q, k, v = (part.transpose(0, 1) for part in attention.split_heads(x))
    weights = F.normalize(F.elu(q), dim=-1) @ F.normalize(F.elu(k), dim=-1).mT
    expected = attention.output((weights.tril() @ v / 8**0.5).transpose(0, 1).flatten(1))
    torch.testing.assert_close(attention(x, Layout([6])), expected)


def test_sigma_reverses_real_items_and_keeps_the_latest():
    assert partly_reversed(Layout([5, 2, 1, 4]), 2).tolist() == [2, 1, 0, 3, 4, 5, 6, 7, 9, 8, 10, 11]
