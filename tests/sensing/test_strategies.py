import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from recbole_ext.data.dataset import Split
from recbole_ext.federated.messages import BY_CLIENT
from recbole_ext.sensing.strategies.baselines import COUNTS, MEANS, contrast, head_shares
from tests.sensing.support import AS_PUBLISHED, federation, waves, write_samples


def trained(model, rounds=2, **options):
    fed = federation(model, **options)
    for round_ in range(1, rounds + 1):
        fed.train_round(round_)
    return fed


def uploads(fed, round_=1, clients=range(6)):
    clients = np.array(clients)
    return fed.strategy.upload(fed.strategy.broadcast(fed.server, round_), clients, fed.engine.private_of(clients))[0]


def same(first, second):
    return all(torch.allclose(value, second.server[name], atol=1e-6) for name, value in first.server.items())


def test_the_server_weighs_clients_by_their_training_samples():
    write_samples({name: v[30:] if len(v) == 216 else v for name, v in waves().items()})
    fed = federation("FedAvg", server_adam=False)
    upload = uploads(fed)
    fed.train_round(1)
    sizes = np.bincount(fed.strategy.data.clients[fed.strategy.data.training_rows()])
    assert sizes[0] < sizes[1]
    for name, value in upload.updates.items():
        np.testing.assert_allclose(fed.server[name], np.average(value, axis=0, weights=sizes), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "key"), [("FedProx", "proximal_weight"), ("MOON", "contrast_weight")])
def test_with_no_weight_on_its_term_a_strategy_is_fedavg(model, key):
    plain = trained("FedAvg")
    assert same(trained(model, **{key: 0}), plain) and not same(trained(model), plain)


def test_fedprox_keeps_clients_near_the_server():
    def drift(fed):
        return sum((value - fed.server[name]).square().sum() for name, value in uploads(fed).updates.items())

    assert (
        drift(federation("FedProx", proximal_weight=15, local_epochs=4))
        < drift(federation("FedAvg", local_epochs=4)) / 4
    )


def test_the_server_runs_pytorchs_adam_on_the_clients_mean_change_at_falling_rates():
    fed, name = federation("FedAvg", lr_decay_round=2), "head.up.weight"
    weight, settings = fed.server[name].clone().requires_grad_(), fed.settings
    optimizer = torch.optim.Adam([weight], betas=(0.9, 0.99), eps=1e-6)
    for round_, factor in ((1, 1), (2, 1), (3, 2 / 3), (4, 2 / 4)):
        change = uploads(fed, round_).updates[name].double().mean(0) - fed.server[name]
        weight.grad = -change.float() / (factor * settings["local_learning_rate"])
        optimizer.param_groups[0]["lr"] = factor * settings["learning_rate"]
        optimizer.step(), fed.train_round(round_)
        torch.testing.assert_close(fed.server[name], weight.detach())


def test_dittos_server_is_fedavgs_and_its_personal_models_stay_nearer_with_more_weight():
    def distance(fed):
        return (fed.engine.snapshot()["head.up.weight"] - fed.server["head.up.weight"]).norm()

    loose, tight = (trained("Ditto", 3, proximal_weight=weight, local_epochs=3) for weight in (0, 10))
    plain = trained("FedAvg", 3, local_epochs=3)
    assert same(loose, plain) and same(tight, plain) and distance(tight) < distance(loose) / 2


def test_scaffolds_controls_are_the_papers_second_option_and_the_server_has_their_mean():
    fed, name, steps = trained("SCAFFOLD", 1), "head.up.weight", 2
    assert all(torch.equal(value, fed.server[key]) for key, value in trained("FedAvg", 1).server.items())
    own, server = fed.engine.snapshot()[control := f"control of {name}"], fed.server
    change = uploads(fed, 2).updates[name] - server[name]
    fed.train_round(2)
    expected = own - server[control] - change / (steps * fed.settings["local_learning_rate"])
    torch.testing.assert_close(fed.engine.snapshot()[control], expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(fed.server[control], expected.mean(0), atol=1e-5, rtol=1e-4)


def test_moons_term_is_ln_2_when_its_references_coincide():
    z, other = torch.randn(2, 5, 4)
    assert contrast(z, other, other, 0.5).item() == pytest.approx(math.log(2))
    assert contrast(z, z, other, 0.5) < math.log(2) < contrast(z, other, z, 0.5)


@pytest.mark.parametrize(
    ("model", "encoder", "head"), [("FedPer", True, False), ("FedProto", False, False), ("LocalOnly", False, False)]
)
def test_private_weights_never_travel(model, encoder, head):
    fed = federation(model)
    upload = uploads(fed)
    for sent in (upload.updates | upload.metadata, fed.strategy.broadcast(fed.server, 1).tensors):
        assert ("encoder.norm.weight" in sent, any("head" in name for name in sent)) == (encoder, head)


def test_fedproto_weighs_class_means_by_their_counts_and_starts_as_local_training():
    fed = federation("FedProto")
    metadata = uploads(fed).metadata
    fed.train_round(1)
    expected = metadata["class sums"][:, 1].sum(0) / metadata[COUNTS][:, 1].sum()
    np.testing.assert_allclose(fed.server[MEANS][1], expected, atol=1e-6)
    alone = trained("LocalOnly", 1)
    torch.testing.assert_close(fed.engine.snapshot(), alone.engine.snapshot())
    assert fed.train_round(2)["loss"] > alone.train_round(2)["loss"]


@given(st.integers(0, 999))
def test_fedpacs_shares_are_the_minimum_on_the_simplex(seed):
    generator = np.random.default_rng(seed)
    h, v = generator.normal(size=(5, 3)), generator.random(5)
    cost, shares = np.diag(v) + (h[2] - h) @ (h[2] - h).T, head_shares(h, v)
    simplex = {"bounds": [(0, 1)] * 5, "constraints": {"type": "eq", "fun": lambda a: a.sum() - 1}}
    np.testing.assert_allclose(
        shares[2], minimize(lambda a: a @ cost @ a, [0.2] * 5, tol=1e-12, **simplex).x, atol=3e-3
    )
    np.testing.assert_allclose(shares.sum(1), 1)


def test_fedpac_changes_the_heads_of_those_who_took_part():
    fed = federation("FedPAC", client_fraction=0.5)
    before, name = dict(fed.server), BY_CLIENT + "head.down.weight"
    fed.train_round(1)
    assert torch.equal((fed.server[name] != before[name]).flatten(1).any(1), fed.engine.snapshot()["has trained"] > 0)


def test_fedalis_first_round_leaves_the_glu_alone_and_later_ones_reset_the_local_bank():
    fed, glu, bank = federation(**AS_PUBLISHED, prototype_decay=1), "blocks.0.alp.glu.weight", "blocks.0.alp.{}_bank"
    first = uploads(fed, 1)
    assert (first.updates[glu] == fed.server[glu]).all()
    assert not torch.equal(first.updates[bank.format("global")][0], fed.server[bank.format("global")])
    second = uploads(fed, 2)
    assert (second.updates[glu] != fed.server[glu]).any()
    assert (second.updates[bank.format("global")] == fed.server[bank.format("global")]).all()


@pytest.mark.parametrize(
    "change",
    [
        {"alp_beta": 0},
        {"prototype_decay": 1},
        {"use_glu": False},
        {"matching": "cosine"},
        {"bank_merge": "average"},
        {"bank_update": "hard"},
        {"keep_local_bank": True},
    ],
    ids=str,
)
def test_each_ablation_changes_the_training(change):
    assert not same(trained("FedAli", **{"prototype_decay": 0} | change), trained("FedAli", prototype_decay=0))


def test_at_the_papers_sizes_the_upload_is_1_84_times_fedavgs():
    write_samples(waves(subjects=2, positions=1, each=2, length=128))
    sizes = {
        "hidden_size": 192,
        "inner_size": 384,
        "head_size": 1024,
        "prototypes": 2048,
        "n_layers": 6,
        "preset": "paper",
    }
    ours, theirs = (uploads(federation(model, **sizes), clients=[0]).size_in_bytes() for model in ("FedAli", "FedAvg"))
    assert ours / theirs == pytest.approx(1.84, abs=0.01)


@pytest.mark.slow
def test_a_client_does_not_depend_on_those_computed_before_it():
    assert same(trained("FedAli"), trained("FedAli", clients_at_once=4))
    fed = trained("FedAli")
    torch.testing.assert_close(uploads(fed, 3, [4]).updates, uploads(fed, 3, [1, 4])[torch.tensor([1])].updates)


def test_a_client_with_nan_is_left_out_and_keeps_its_model():
    fed = federation("FedAli")
    fed.strategy.data.x[fed.strategy.data.rows(Split.TRAIN, 0)] = np.nan
    entry = fed.train_round(1)
    assert (entry["clients"], entry["not_finite"]) == (5, 1)
    assert all(value.isfinite().all() for value in fed.snapshot().values())
