"""The properties particular to AutoCDSR and AutoCDSR+. Those that every model has are in test_contract.py."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import recbole_ext
from recbole_ext.data.dataset import DOMAINS
from recbole_ext.errors import MissingColumn
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models import base
from recbole_ext.next_item.models.interface import Loss
from recbole_ext.next_item.training.step import choose_weight, pareto_backward
from recbole_ext.ops.layout import Layout
from scripts.benchmarks.synthetic import signal_and_noise, write_log
from tests.support import SMALL, settings_for, small_model, without_timing

BACKBONES = ["SASRec", "BERT4Rec"]
FORMS = [{}, {"bottleneck": "per_sequence"}, {"backbone": "BERT4Rec"}]


def batch_of(*domains, items=None, at=None):
    """One sequence for each string of domain digits, read everywhere unless `at` is given."""
    labels = torch.tensor([int(digit) for digit in "".join(domains)])
    items = torch.arange(1, len(labels) + 1) if items is None else torch.tensor(items)
    at = torch.arange(len(labels)) if at is None else torch.tensor(at)
    layout = Layout([len(row) for row in domains])
    return Batch(layout, items, at, items[at] + 1, None, {DOMAINS: labels}, {DOMAINS: labels[at]})


def share(model, batch):
    maps = []
    model.states(batch, maps)
    return model.cross_domain_share(batch, maps).item()


@pytest.mark.parametrize("backbone", BACKBONES)
def test_on_one_domain_it_trains_exactly_as_its_backbone(backbone):
    write_log(Path("dataset_atomic/one"), [(*row[:3], "only") for row in signal_and_noise(20, 8, 10)], "domain")
    plain = recbole_ext.train(backbone, "one", "a", SMALL | {"epochs": 2})
    auto = recbole_ext.train("AutoCDSR", "one", "b", SMALL | {"epochs": 2, "backbone": backbone})
    for ours, theirs in zip(auto["history"], plain["history"], strict=True):
        assert (ours["penalty_loss"], ours["penalty_weight"], ours["pareto_unsolved"]) == (0, 0, 1)
        assert (ours["loss"], ours["valid"]) == (theirs["loss"], theirs["valid"])


@pytest.mark.parametrize(
    ("backbone", "domains", "expected"), [("SASRec", "010", 5 / 18), ("BERT4Rec", "00121", 1 - 9 / 25)]
)
def test_the_loss_under_uniform_attention(backbone, domains, expected):
    model = small_model("AutoCDSR", backbone=backbone)
    for layer in model.layers:
        torch.nn.init.zeros_(layer.attention.query.weight)
    assert share(model, batch_of(domains)) == pytest.approx(expected)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_the_loss_pools_real_queries_and_ignores_the_names_of_domains(backbone):
    model = small_model("AutoCDSR", backbone=backbone)
    long, short = share(model, batch_of("0110")), share(model, batch_of("01", items=[5, 6]))
    assert 0 < long < 1 and share(model, batch_of("0110", "01")) == pytest.approx((4 * long + 2 * short) / 6)
    assert share(model, batch_of("7227")) == long


@pytest.mark.parametrize("backbone", BACKBONES)
def test_plain_scores_do_not_depend_on_domains_unless_attention_is_blocked(backbone):
    mixed, single = batch_of("0110", at=[3]), batch_of("0000", at=[3])
    model, blocked = (small_model("AutoCDSR", backbone=backbone, block_cross_domain=flag) for flag in (False, True))
    assert torch.equal(model.scorer()(mixed), model.scorer()(single))
    assert not torch.allclose(blocked.scorer()(mixed), model.scorer()(mixed), atol=1e-4)
    assert blocked.cross_domain_attention(mixed) == 0 < model.cross_domain_attention(mixed)


OF_THE_CODE = {"preference_count": 2, "preference_index": None}  # Its weight has a closed form.


@pytest.mark.parametrize("name", ["AutoCDSR", "AutoCDSRPlus"])
def test_the_pareto_step_gives_the_weighted_gradient_with_one_softmax(name, monkeypatch):
    calls, softmax = [], base.softmax_loss
    monkeypatch.setattr(base, "softmax_loss", lambda *inputs: calls.append(1) or softmax(*inputs))
    model, batch = small_model(name), batch_of("01101", "100")
    logs = pareto_backward(model.batch_loss(batch), model, settings_for(model=name, **OF_THE_CODE)).logs
    weight, cosine = logs["penalty_weight"].item(), logs["gradient_cosine"].item()
    assert len(calls) == 1 and 0 < weight == pytest.approx((1 - 2 * cosine) / (2 - cosine), abs=1e-5)
    fixed = small_model(name, penalty_weight=weight)
    fixed.batch_loss(batch).total.backward()
    for ours, theirs in zip(model.parameters(), fixed.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("penalty", "options", "expected"),
    [
        ([0.0, 5.0], {}, (0.5, 0, 0)),
        ([0.0, 5.0], {"penalty_weight": "mgda"}, (1, 0, 0)),
        ([0.0, 5.0], {"pareto_rescale": True}, (0.1, 0, 0)),
        ([0.0, 5.0], {"pareto_item_table": True}, (0, 0, 1)),
        ([9.0, 1.0], {}, (0, 0, 1)),
        ([0.0, 0.0], {}, (0, 1, 0)),
        ([torch.nan, 1.0], {}, (0, 1, 0)),
    ],
)
def test_the_weight_is_clipped_and_failures_are_counted(penalty, options, expected):
    table = {"item_embedding.weight": torch.tensor([100.0])}
    main = {"w": torch.tensor([1.0, 0.0]), "not reached by the penalty": torch.ones(3)} | table
    loss = Loss(torch.tensor(7.0), penalty=torch.tensor(0.05))
    logs = choose_weight(
        loss, main, {"w": torch.tensor(penalty)} | table, settings_for(model="AutoCDSR", **OF_THE_CODE | options)
    )
    found = [logs[name].item() for name in ("penalty_weight", "pareto_unsolved", "pareto_clipped")]
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["AutoCDSR", "AutoCDSRPlus"])
def test_the_default_is_the_papers_preference(name):
    loss, gradients = Loss(torch.tensor(7.0), penalty=torch.tensor(0.35)), [{"w": row} for row in torch.eye(2)]
    weight = choose_weight(loss, *gradients, settings_for(model=name))["penalty_weight"].item()
    assert weight == pytest.approx(0.037, abs=1e-3)


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize(
    ("options", "transfers"),
    [({}, True), ({"bottleneck_mean": False}, False), ({"n_layers": 1}, False), ({"block_cross_domain": True}, False)],
    ids=str,
)
def test_other_domains_reach_an_item_only_through_averaged_tokens(form, options, transfers):
    model = small_model("AutoCDSRPlus", **form, **options)
    batches = [batch_of("0110", items=items) for items in ([1, 2, 3, 4], [1, 9, 8, 4])]
    states = [last_state(model, batch) for batch in batches]
    assert torch.allclose(*states, atol=1e-5) != transfers


def last_state(model, batch):
    """The output for the last item, with nothing masked."""
    outputs = []
    hook = model.output_norm.register_forward_hook(lambda *call: outputs.append(call[2]))
    model.run_layers(model.embed(batch.items), replace(batch, at=batch.at[:0]), None)
    hook.remove()
    return outputs[0][-1]


@pytest.mark.parametrize("name", ["AutoCDSR", "AutoCDSRPlus"])
def test_a_masked_item_and_its_domain_change_no_output(name):
    model = small_model(name, backbone="BERT4Rec")
    first, second = batch_of("0110", items=[1, 2, 3, 4], at=[1, 3]), batch_of("0011", items=[1, 9, 3, 8], at=[1, 3])
    assert torch.equal(model.states(first), model.states(second))


@pytest.mark.parametrize("averaged", [True, False])
def test_tokens_per_position_equal_a_plain_loop(averaged):
    model, batch = small_model("AutoCDSRPlus", n_layers=3, bottleneck_mean=averaged), batch_of("01101")
    embedded = model.embed(batch.items)
    x, tokens = model.with_positions(embedded, batch), model.input_norm(model.tokens.weight).expand(5, 2, -1, -1)

    def read(layer, queries, keys):
        q, (_, k, v) = layer.attention.split_heads(queries)[0], layer.attention.split_heads(keys)
        heads = torch.nn.functional.scaled_dot_product_attention(*(part.transpose(0, 1) for part in (q, k, v)))
        return layer.finish(layer.attention.output(heads.transpose(0, 1).flatten(1)), queries)

    for layer in model.layers:
        keys = [[torch.cat([tokens[t, d], x[: t + 1][batch.domains[: t + 1] == d]]) for d in (0, 1)] for t in range(5)]
        x = torch.cat([read(layer, x[t : t + 1], keys[t][batch.domains[t]]) for t in range(5)])
        tokens = torch.stack([torch.stack([read(layer, tokens[t, d], keys[t][d]) for d in (0, 1)]) for t in range(5)])
        tokens = tokens.mean(1, keepdim=True).expand_as(tokens) if averaged else tokens
    ours, plain = model.states(batch), model.output_norm(embedded + x)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
    both = (
        torch.autograd.grad(out[:, 0].sum(), [model.tokens.weight, model.item_embedding.weight])
        for out in (ours, plain)
    )
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_bottleneck_penalty_under_uniform_attention(form):
    model = small_model("AutoCDSRPlus", bottleneck_tokens=2, **form)
    for layer in model.layers:
        torch.nn.init.zeros_(layer.attention.query.weight)
    # Causal items see 1, 1 and 2 items of their stream. The mask at the end joins both streams, each of 2.
    expected = 2 / 4 if model.cloze else (2 / 3 + 2 / 3 + 2 / 4) / 3
    assert share(model, batch_of("010", at=[2])) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AutoCDSR", "AutoCDSRPlus"])
def test_resuming_the_pareto_step_is_exact(name):
    write_log(Path("dataset_atomic/mixed"), signal_and_noise(30, 10, 10), "domain")
    whole = recbole_ext.train(name, "mixed", "whole", SMALL | {"epochs": 3, "softmax_samples": 8})
    recbole_ext.train(name, "mixed", "cut", SMALL | {"epochs": 1, "softmax_samples": 8})
    assert without_timing(recbole_ext.resume("cut", {"epochs": 3})) == without_timing(whole)
    assert {"recommendation_loss", "penalty_loss", "gradient_cosine", "penalty_weight"} <= set(whole["history"][0])


def test_the_penalty_waits_for_its_warm_up():
    write_log(Path("dataset_atomic/mixed"), signal_and_noise(30, 10, 10), "domain")
    history = recbole_ext.train("AutoCDSR", "mixed", "run", SMALL | {"epochs": 2, "penalty_warmup": 1})["history"]
    assert history[0]["penalty_weight"] == 0 < history[1]["penalty_weight"]


def test_the_backbone_brings_its_own_defaults():
    for backbone in BACKBONES:
        ours, theirs = settings_for(model="AutoCDSR", backbone=backbone.lower()), settings_for(model=backbone)
        assert {key for key in theirs if ours[key] != theirs[key]} == {"model"}


def test_data_without_domains_is_refused(cycle):
    with pytest.raises(MissingColumn, match="needs a `domain` column"):
        recbole_ext.train("AutoCDSR", cycle, "run")
