"""HSTU, BSARec and eSASRec against their papers' checks, and the training options that all models share."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import recbole_ext
from recbole_ext.config.properties import files_in
from recbole_ext.data.dataset import SECONDS, Split
from recbole_ext.next_item.batches import Batch, make_batch, one_pass_windows, prefixes
from recbole_ext.next_item.models import bsarec, hstu
from recbole_ext.next_item.models.interface import build_model
from recbole_ext.next_item.training.optimizers import build_optimizer, limited_decay, set_learning_rates
from recbole_ext.progress import SILENT
from recbole_ext.studies.plan import plan
from tests.support import CPU, SMALL, cycles, in_memory, recx, settings_for, small_model, write_sequences

ITEMS, SECONDS_OF = [3, 1, 4, 15, 5], 1.7e9 + np.array([0, 2, 86_402, 90_000, 4e6, 9e6])


def timed(seconds):
    batch = replace(Batch.of_histories([ITEMS]), at=torch.arange(5))
    return replace(batch, columns={SECONDS: seconds[:-1]}, target_columns={SECONDS: seconds[1:]})


@pytest.mark.parametrize("from_target", [False, True])
def test_hstu_equals_its_equations(from_target):
    model = small_model("HSTU", n_layers=1, n_heads=2, use_target_time=from_target)
    [block], x = model.layers, 4 * model.item_embedding.weight[ITEMS] + model.position_embedding.weight[:5]
    u, v, q, k = F.silu(block.projection(F.layer_norm(x, [16], eps=1e-6))).view(5, 4, 2, 8).unbind(1)
    z = torch.zeros(5, 2, 8)
    for t in range(5):
        for s in range(t + 1):
            gap = SECONDS_OF[t + from_target] - SECONDS_OF[s]
            bias = block.by_distance[t - s] + block.by_time[int(math.log(max(1, gap)) / 0.301)]
            z[t] += F.silu((q[t] * k[s]).sum(1, keepdim=True) + bias) / (12 + 11) * v[s]
    expected = x + block.output(u.flatten(1) * F.layer_norm(z.flatten(1), [16], eps=1e-6))
    for shift in (0, 12_345_678):
        torch.testing.assert_close(model.encode(timed(SECONDS_OF + shift)), expected, atol=1e-4, rtol=1e-4)
    later = model.encode(timed(SECONDS_OF + 1e8 * (np.arange(6) == 5)))
    assert torch.allclose(later[:4], expected[:4], atol=1e-4)
    assert torch.allclose(later[4], expected[4], atol=1e-4) != from_target
    assert hstu.time_buckets(timed(SECONDS_OF), False)[0][0, 2, 1] == 37  # One day.


def test_the_protocol_says_when_hstu_reads_the_targets_time(cycle):
    train = ["train", "--model", "HSTU", "--dataset", cycle, "--set", "epochs=1"]
    assert "target_time" not in recx(*train).stdout
    assert "use_target_time True" in recx(*train, "--set", "use_target_time=true", "--output", "run").stdout
    assert len(recbole_ext.load("run").recommend(["i1"], 3, times=[5])) == 3


def test_bsarec_has_the_published_size():
    model = build_model(settings_for(model="BSARec"), in_memory([[1, 2]], n_items=12_101), CPU)
    assert sum(weight.numel() for weight in model.parameters()) == 878_208


def test_bsarecs_filter_is_the_published_matrix():
    gaps = torch.arange(50.0)[:, None] - torch.arange(50)
    expected = (1 + 2 * sum(torch.cos(2 * math.pi * k * gaps / 50) for k in (1, 2))) / 50
    torch.testing.assert_close(bsarec.low_pass(50, 5), expected, atol=1e-5, rtol=0)


def test_bsarecs_block_is_sasrecs_without_the_filter_and_the_filter_can_be_the_identity():
    model, x = small_model("BSARec", filter_weight=0, n_heads=2, inner_size=64), torch.randn(1, 12, 16)
    block, theirs = model.layers[0], small_model("SASRec", inner_size=64).layers[0]
    names = {name: name.removeprefix("attention.") for name in theirs.state_dict()}
    theirs.load_state_dict({name: block.state_dict()[ours] for name, ours in names.items()})
    mask = torch.full((1, 1, 12, 12), -1e4).triu(1)
    expected = theirs(x[0], Batch.of_histories([range(12)]).layout, None)
    torch.testing.assert_close(block(x, mask, model.low_pass)[0], expected, atol=1e-4, rtol=1e-4)
    block.filter_weight, block.high_scale.data = 1.0, torch.ones(16)
    torch.testing.assert_close(block(x, mask, model.low_pass), block(x, mask, torch.eye(12)), atol=1e-4, rtol=1e-4)


def test_bsarecs_padding_takes_part():
    model, batch = small_model("BSARec"), Batch.of_histories([ITEMS])
    before = model.encode(batch)
    model.item_embedding.weight.data[0] = torch.randn(16)
    assert not torch.allclose(model.encode(batch), before, atol=1e-3)


def test_esasrecs_positions_count_from_the_end():
    model = small_model("eSASRec")
    before = model.encode(Batch.of_histories([ITEMS[:2], ITEMS]))
    model.position_embedding.weight.data[2:] *= -1
    assert torch.isclose(model.encode(Batch.of_histories([ITEMS[:2], ITEMS])), before).all(1).tolist() == [True, False]


def test_cosine_scores():
    model, batch = small_model("SASRec", cosine_temperature=0.2), Batch.of_histories([ITEMS])
    expected = F.cosine_similarity(model.encode(batch), model.item_embedding.weight) / 0.2
    torch.testing.assert_close(model.scorer()(batch)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["SASRec", "BERT4Rec"])
def test_the_offset_covers_the_whole_history_in_scoring_and_in_the_loss(name):
    data = in_memory([[1, 2, 3, 4, 5, 6, 7, 8, 2], [9, 8, 7, 6]])
    model = small_model(name, data, seen_offset=True, MAX_ITEM_LIST_LENGTH=3, ft_ratio=1)
    batch = make_batch(data, prefixes(data, data.targets(Split.TEST), 3), CPU)
    plain = model.scorer()(batch)
    model.seen_offset.constant.data.fill_(-0.2)
    expected = -2.0 * torch.tensor([[0, *[1] * 8, 0], [*[0] * 7, 1, 1, 1]])
    torch.testing.assert_close((scores := model.scorer()(batch)) - plain, expected)
    torch.testing.assert_close(model.batch_loss(batch).total, F.cross_entropy(scores[:, 1:], batch.targets - 1))


@pytest.mark.parametrize("options", [{}, {"softmax_samples": 20}, {"loss_type": "BPR"}])
@pytest.mark.parametrize("returns", [False, True])
def test_the_offset_learns_whether_users_return(options, returns):
    generator = np.random.default_rng(0)
    write_sequences(
        "toy", [generator.choice(generator.permutation(40)[: 3 if returns else 20], 20, returns) for _ in range(60)]
    )
    settings = SMALL | options | {"epochs": 4, "eval_step": 0, "learning_rate": 0.01, "seen_offset": True}
    result = recbole_ext.train("GRU4Rec", "toy", "run", settings | {"topk": 3})
    kept, masked = (report["test"]["recall@3"] for report in result["protocols"][:2])
    assert kept > 0.9 if returns else kept == masked


@given(st.lists(st.integers(2, 30), min_size=1, max_size=5), st.integers(1, 8), st.integers(0, 9))
def test_random_windows_train_on_each_target_once(lengths, length, seed):
    data = in_memory(np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1]))
    windows = one_pass_windows(data, length, np.random.default_rng(seed))
    batch = make_batch(data, windows, CPU, one_pass=True)
    assert batch.targets.tolist() == data.items[data.targets(Split.TRAIN)].tolist()
    assert windows.n_targets.sum() == len(batch.at) and batch.layout.lengths.max() <= length


def test_the_schedule_warms_up_falls_and_resumes_exactly(cycle):
    options = SMALL | {"lr_schedule": "cosine", "lr_warmup_epochs": 2, "learning_rate": 0.1, "epochs": 4}
    optimizer = build_optimizer(torch.nn.Linear(1, 1), settings := settings_for(**options))
    for done, rate in {0.5: 0.025, 2: 0.1, 3: 0.0505, 4: 0.001, 9: 0.001}.items():
        set_learning_rates(optimizer, settings, done)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)
    write_sequences(cycle, cycles())
    whole = recbole_ext.train("SASRec", cycle, "whole", options | {"epochs": 5})
    recbole_ext.train("SASRec", cycle, "short", options | {"lr_schedule_epochs": 5})
    assert recbole_ext.resume("short", {"epochs": 5})["history"][-1]["loss"] == whole["history"][-1]["loss"]


@pytest.mark.parametrize(("targets", "decay"), [(100, 0.5), (10_000, 0.25)])
def test_weight_decay_is_limited_on_large_data(targets, decay):
    options = {"learner": "adamw", "learning_rate": 0.01, "train_batch_size": 100, "weight_decay_epochs": 4}
    assert limited_decay(settings_for(weight_decay=0.5, **options), targets) == decay


@pytest.mark.slow
def test_the_studies_of_the_papers_use_no_additions():
    for name in files_in("study"):
        if name.endswith(("-quick", "-paper")):
            for job in plan(name, None, [], {}, SILENT)[1]:
                assert not any(map(job.settings.get, ("seen_offset", "blend", "fit_validation", "lr_warmup_epochs")))
