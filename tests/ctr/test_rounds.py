import csv
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

import recbole_ext
from recbole_ext import InputError
from recbole_ext.ctr.averaging import MEMBERSHIP
from recbole_ext.ctr.scores import click_metrics, tally, tally_metrics
from recbole_ext.ctr.training import SHARES
from recbole_ext.errors import NotFinite
from recbole_ext.federated.messages import SERVER_ONLY
from recbole_ext.federated.privacy import with_gaussian_noise
from scripts.benchmarks.synthetic import planted_groups, write_log
from tests.ctr.support import BACKBONES, TINY, federation, one_upload, server_after
from tests.support import assignments, recx, recx_json, refused, without_timing


@pytest.mark.parametrize("backbone", BACKBONES)
def test_batched_clients_equal_one_at_a_time_with_dropout_on(backbone):
    torch.set_default_dtype(torch.float64)  # A fresh Adam magnifies the rounding error of a gradient near zero.
    try:
        options = {
            "backbone": backbone,
            "routing": "straight_through",
            "server_adam": backbone == "HSTU",
            "client_dropout": 0.2,
        }
        feds = [federation(clients_at_once=size, **options) for size in (1, 7)]
        histories = [[fed.train_round(round_) for round_ in (1, 2)] for fed in feds]
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(*(fed.snapshot() for fed in feds), atol=1e-6, rtol=0)
    assert histories[0][1]["bytes_up"] == histories[1][1]["bytes_up"] > 0


@pytest.mark.parametrize("options", [{}, {"private_head": True}, {"backbone": "LLaMA"}], ids=str)
def test_nothing_private_is_sent_and_private_state_survives_rounds(options):
    fed = federation(**options)
    owners, upload = fed.strategy.model.sequence_users, one_upload(fed)
    private = {name for name, owner in owners.items() if owner == "private"}
    assert ("head.output.weight" in private) == ("private_head" in options) and "user_embedding.weight" in private
    assert set(upload.updates) == set(owners) - private and set(upload.metadata) == {"groups"}
    assert set(fed.strategy.broadcast(fed.server, 1).tensors) == set(upload.updates) | {SHARES}
    start = fed.engine.snapshot()["blocks.0.private_ffn.up.weight"]
    fed.train_round(1), fed.train_round(2)
    moved = fed.engine.snapshot()["blocks.0.private_ffn.up.weight"] - start
    assert moved.abs().max() == pytest.approx(2 * fed.settings["private_learning_rate"], rel=0.01) and not torch.equal(
        moved[0], moved[1]
    )


def test_the_servers_adam_is_pytorchs():
    fed, name = federation(), "head.hidden.weight"
    weight = fed.server[name].clone().requires_grad_()
    optimizer = torch.optim.Adam([weight], fed.settings["learning_rate"])
    for round_ in (1, 2, 3):
        weight.grad = one_upload(fed, fed.strategy.trainable, round_).updates[name].mean(0)
        optimizer.step(), fed.train_round(round_)
        torch.testing.assert_close(fed.server[name], weight.detach())


def test_each_group_takes_its_members_mean():
    fed = federation(server_adam=False)
    groups = torch.tensor([[0, 1], [0, 1], [2, 1], [2, 1], [2, 3], [0, 1]])
    upload = replace(one_upload(fed), metadata={"groups": groups})
    server, logs = server_after(fed, upload[torch.arange(2)], upload[torch.arange(2, 6)])
    name = "blocks.0.group_ffn.up.weight"
    torch.testing.assert_close(server[name][2], fed.server[name][2] + upload.updates[name][2:5].mean(0))
    assert torch.equal(server[name][[1, 3]], fed.server[name][[1, 3]])
    name = "item_embedding.weight"
    torch.testing.assert_close(server[name], fed.server[name] + upload.updates[name].mean(0))
    assert logs == {"group_shares": [[0.5, 0, 0.5, 0], [0, 0.8333, 0, 0.1667]], "group_switching": None}


def test_switching_is_the_share_of_the_clients_choices_that_changed():
    fed = federation(gate_learning_rate=50.0)
    fed.train_round(1)
    before, entry = fed.engine.snapshot()[MEMBERSHIP], fed.train_round(2)
    changed = (before != fed.engine.snapshot()[MEMBERSHIP]).float().mean().item()
    assert changed > 0 and entry["group_switching"] == pytest.approx(changed, abs=1e-4)


@pytest.mark.parametrize("rate", [0.5, 0.01])
def test_the_histograms_of_two_sites_give_the_pooled_scores(rate):
    generator = np.random.default_rng(0)
    probabilities = 1 / (1 + (1 / rate - 1) * np.exp(generator.normal(size=4000)))
    labels = (generator.random(4000) < probabilities).astype(np.int8)
    first, second = (tally(probabilities[rows], labels[rows]) for rows in (slice(900), slice(900, None)))
    found = tally_metrics({name: first[name] + second[name] for name in first}, 9)
    assert found["auc"] == pytest.approx(roc_auc_score(labels, probabilities), abs=1e-3)
    assert found["logloss"] == pytest.approx(log_loss(labels, probabilities))


def test_absent_and_broken_clients_are_left_out_and_counted():
    fed = federation(client_fraction=0.5, client_dropout=0.3)
    entry = fed.train_round(1)
    assert entry["clients"] + entry["dropped_out"] == 12 and entry["dropped_out"] > 0
    sent = sum(value.nbytes for name, value in fed.server.items() if not name.startswith(SERVER_ONLY))
    assert entry["bytes_down"] == 12 * sent and 0 < entry["bytes_up"] < entry["clients"] * sent

    fed = federation()
    state = fed.engine.snapshot()
    state["user_embedding.weight"][5] = torch.nan
    fed.engine.restore(state)
    entry = fed.train_round(1)
    assert (entry["clients"], entry["not_finite"]) == (23, 1)
    assert all(value.isfinite().all() for value in fed.server.values())
    fed.server["final_norm.weight"][0] = torch.nan
    with pytest.raises(NotFinite, match="Every client sent NaN"):
        fed.train_round(2)


def test_clipping_bounds_a_whole_upload_and_the_noise_has_its_deviation():
    fed = federation("FedSASRec", clip_update=0.05, noise_multiplier=2)
    norms = torch.cat([value.flatten(1) for value in one_upload(fed).updates.values()], 1).norm(dim=1)
    torch.testing.assert_close(norms, torch.full((6,), 0.05))
    assert with_gaussian_noise({"w": torch.zeros(50_000)}, fed.settings)["w"].std().item() == pytest.approx(
        0.1, rel=0.02
    )


def test_epsilon_is_near_the_gaussian_mechanisms_own_bound():
    privacy = recbole_ext.train("MRFF", "clicks", "run", TINY | {"clip_update": 1, "noise_multiplier": 4})["privacy"]
    orders = np.linspace(1.1, 63, 1000)
    plain = (2 * orders / (2 * 4**2) + np.log(1e5) / (orders - 1)).min()
    assert 0.75 * plain < privacy["epsilon"] <= plain and privacy["delta"] == 1e-5


@pytest.mark.slow
def test_a_run_cut_at_any_write_resumes_to_the_same_result(monkeypatch):
    options, calls = TINY | {"rounds": 3, "client_fraction": 0.7, "client_dropout": 0.1}, []
    monkeypatch.setattr("recbole_ext.ctr.scores._RESAMPLES", 3)
    whole = recbole_ext.train("MRFF", "clicks", "whole", options)
    for number in range(4, 10):

        def fsync(descriptor, number=number):
            calls.append(descriptor)
            if len(calls) == number:
                raise KeyboardInterrupt

        calls.clear(), shutil.rmtree("cut", ignore_errors=True), monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(KeyboardInterrupt):
            recbole_ext.train("MRFF", "clicks", "cut", options)
        assert without_timing(recbole_ext.resume("cut")) == without_timing(whole)
        assert Path("cut/predictions.csv").read_text() == Path("whole/predictions.csv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("MRFF", {}),
        ("MRFF", {"backbone": "HSTU", "routing": "random", "private_ffn": False, "server_adam": False}),
        ("FedLLaMA", {"private_head": True}),
        ("FedSASRec", {"federation": "central", "central_learning_rate": 0.02, "public_ffns": 2}),
        ("FedSASRec", {"federation": "local"}),
    ],
    ids=str,
)
def test_it_learns_which_items_are_liked_with_no_side_features(model, options):
    write_log(Path("dataset_atomic/plain"), planted_groups(40, groups=1, events=40, items=6), "label")
    split = {"split": {"RS": [0.8, 0.1, 0.1]}}
    quick = {"rounds": 20, "eval_step": 10, "learning_rate": 0.02, "MAX_ITEM_LIST_LENGTH": 30, "past_labels": False}
    result = recbole_ext.train(model, "plain", "run", quick | options | {"eval_args": split})
    assert result["test"]["auc"] > 0.72 > 0.62 > result["test_click_rate"]["auc"] and result["test"]["user_auc"] > 0.7
    assert (result["history"][0]["bytes_up"] < 1000) == (options.get("federation") == "local")
    assert recbole_ext.load("run").evaluate()["test"] == result["test"]
    assert len(recbole_ext.load("run").predict(["39"], ["1"])) == 1


def test_metrics_equal_scikit_learns():
    generator = np.random.default_rng(0)
    probabilities, labels, users = (
        generator.integers(1, 10, 200) / 10,
        generator.integers(2, size=200),
        np.arange(200) % 4,
    )
    within = np.mean([roc_auc_score(labels[users == user], probabilities[users == user]) for user in range(4)])
    expected = {
        "auc": roc_auc_score(labels, probabilities),
        "logloss": log_loss(labels, probabilities),
        "user_auc": within,
    }
    assert click_metrics(probabilities, labels, users, 12) == pytest.approx(expected)


@pytest.mark.slow
def test_the_commands_on_a_moved_run():
    trained = recx(
        "train",
        "--model",
        "mrff",
        "--dataset",
        "clicks",
        "--output",
        "first",
        "--ignore-unknown-keys",
        *assignments(**TINY, epochs=9),
    )
    assert "click rate" in trained.stdout and "federated runs count rounds" in trained.stderr
    shutil.rmtree("dataset_atomic"), Path("first").rename("run")
    result = recx_json("train", "--resume", "run", "--set", "rounds=3")
    rows = list(csv.DictReader(Path("run/predictions.csv").read_text().splitlines()))
    assert roc_auc_score(*([float(row[key]) for row in rows] for key in ("label", "probability"))) == pytest.approx(
        result["test"]["auc"], abs=1e-6
    )
    assert recx_json("evaluate", "run")["test"] == result["test"] and "95% interval" in recx("evaluate", "run").stdout

    listed = recx_json("recommend", "run", "--user", "3", "0", "--keep-seen", "-k", 4)
    Path("pairs.csv").write_text("Item;User ID\n" + "".join(f"{row['item']};{row['user']}\n" for row in listed))
    predicted = [row["probability"] for row in recx_json("predict", "run", "pairs.csv")]
    assert (
        predicted == pytest.approx([row["score"] for row in listed], abs=2e-6)
        and 0 < min(predicted) < max(predicted) < 1
    )
    assert len(recx_json("recommend", "run", "--user", "0", "-k", 99)) < 12
    assert "private model" in refused("unsupported", "recommend", "run", "--history", "1")
    Path("pairs.csv").write_text("user,item\n0,1\nstranger,1\n")
    refused("not_found", "predict", "run", "pairs.csv", ids=["stranger"])


@pytest.mark.slow
def test_ml_100k_works_out_of_the_box():
    result = recbole_ext.train("FedSASRec", "ml-100k", "run", TINY | {"rounds": 1})
    assert result["protocol"]["threshold"] == {"rating": 4} and result["test"]["auc"] > 0.6
    assert result["features"]["item"] == ["release_year", "class", "(id)"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"LABEL_FIELD": "click"}, "threshold.rating=4"),
        ({"LABEL_FIELD": "timestamp"}, "line 4: timestamp is '2', and should be 0 or 1"),
        ({"item_features": ["knid"]}, "Did you mean kind"),
        ({"noise_multiplier": 1}, "needs clip_update"),
        ({"federation": "local"}, "no use for n_groups"),
        ({"preset": "best"}, "should be one of paper"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        recbole_ext.train("MRFF", "clicks", "run", options)
    assert not Path("run").exists()
