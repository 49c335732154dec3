from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score

import recbole_ext
from recbole_ext.data.dataset import Split
from recbole_ext.federated.job import local_federation
from recbole_ext.sensing.strategies import fedridge, scoring
from tests.sensing.support import TINY, federation, waves, write_samples
from tests.support import CPU, assignments, recx, recx_json, refused

FIXED = {"ridge_penalty": 0.05, "personal_weight": 3.0}
SMALL = {"ridge_kernels": 32, "valid_share": 0.3}


def fitted(**options):
    (fed := federation("FedRidge", **FIXED | options)).train_round(1)
    return fed


def features_of(fed, rows):
    strategy = fed.strategy
    return strategy.features(scoring.inputs(strategy.model, strategy.data, rows)).double().numpy()


def outputs(fed, head, features):
    return (features @ head["head.weight"].numpy().T + head["head.bias"].numpy()) / fed.server["sharpness"].item()


def test_the_weights_are_scikit_learns_on_the_standardised_features_of_all_clients():
    data = (fed := fitted()).strategy.data
    features, targets = features_of(fed, rows := data.training_rows()), np.eye(3)[data.y[rows]]
    standard = (features - features.mean(0)) / features.std(0).clip(min=1e-4)
    expected = Ridge(0.05 * len(rows)).fit(standard, targets).predict(standard)
    np.testing.assert_allclose(outputs(fed, fed.server, features), expected, atol=1e-3)


@pytest.mark.parametrize("count", [1, 4, 50])
def test_the_federated_weights_are_the_same_under_any_partition(count):
    data = (fed := fitted()).strategy.data
    clients, names = np.random.default_rng(count).integers(count, size=len(data.y)), list(map(str, range(count)))
    torch.manual_seed(0)
    other = replace(data, clients=clients, client_names=names, unseen=np.zeros(count, bool))
    (other := local_federation(fed.settings | {"clients_at_once": 3}, other, CPU)).train_round(1)
    torch.testing.assert_close(other.server["head.weight"], fed.server["head.weight"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows_at_once", [4096, 5])
def test_a_personal_model_solves_the_regression_in_which_the_clients_samples_count_again(rows_at_once, monkeypatch):
    monkeypatch.setattr(fedridge, "_ROWS_AT_ONCE", rows_at_once)
    data = (fed := fitted()).strategy.data
    features, targets = features_of(fed, rows := data.training_rows()), np.eye(3)[data.y[rows]]
    standard, weights = (
        (features - features.mean(0)) / features.std(0).clip(min=1e-4),
        1 + 3.0 * (data.clients[rows] == 2),
    )
    ridge = Ridge(0.05 * len(rows), fit_intercept=False).fit(standard, targets - targets.mean(0), weights)
    found = outputs(fed, fed.strategy.weights_of(2, fed.server, {}), features)
    np.testing.assert_allclose(found, ridge.predict(standard) + targets.mean(0), atol=2e-3)
    assert np.abs(found - outputs(fed, fed.server, features)).max() > 0.02


def test_a_run_has_one_round_and_its_scores_are_those_of_its_predictions():
    result, arrays = recbole_ext.train("FedRidge", "waves", "run", SMALL | {"holdout_subjects": 3}), waves()
    assert len(result["history"]) == 1 and result["test"]["global"] > 90 and result["test"]["unseen_global"] > 90
    run, data = recbole_ext.load("run"), federation("FedRidge", **SMALL, holdout_subjects=3).strategy.data
    assert run.evaluate()["test"] == result["test"] and "baseline" not in result
    rows = data.pooled_rows(Split.TEST)
    for client, expected in (
        (None, result["test"]["global"]),
        ("2/leg", result["test_by_client"]["2/leg"]["generalization"]),
    ):
        labels = [one.label for one in run.predict(arrays["x"][rows], client)]
        assert 100 * f1_score(arrays["classes"][data.y[rows]], labels, average="macro") == pytest.approx(
            expected, abs=0.006
        )
    mixed = (arrays["x"][:6] + arrays["x"][12:18]) / 2
    assert run.predict(mixed, "1/arm") != run.predict(mixed)


def test_test_samples_change_nothing_that_it_chooses():
    first, arrays = federation("FedRidge", **SMALL), waves()
    tested = first.strategy.data.parts == Split.TEST
    arrays["x"][tested] = np.roll(arrays["x"][tested], 1, axis=2)
    write_samples(arrays)
    second = federation("FedRidge", **SMALL)
    first.train_round(1), second.train_round(1)
    torch.testing.assert_close(first.server, second.server, atol=0, rtol=0)


def test_a_new_wearer_needs_no_training_and_teaches_it_their_own_classes():
    recbole_ext.train("FedRidge", "waves", "run", SMALL | {"personal_weight": 100})
    arrays = waves(subjects=1, positions=1, each=30)
    np.savez("ann.npz", x=arrays["x"][..., ::-1], y=arrays["y"], classes=arrays["classes"])
    record = recx_json("personalize", "run", "ann.npz", "--client", "ann", "--output", "more")
    assert record["before"] < 60 < 80 < record["after"] and record["kept"] == "personal"
    assert [row["label"] for row in recx_json("predict", "more", "ann.npz", "--client", "ann")][-1] == "run"
    assert "one step" in refused(
        "bad_argument", "personalize", "run", "ann.npz", "--client", "b", "--output", "b", "--epochs", 3
    )


def test_it_reads_images():
    assert recbole_ext.train("FedRidge", "digits", "run", {"ridge_kernels": 96})["test"]["global"] > 90


@pytest.mark.parametrize("setting", ["rounds=3", "learning_rate=0.1", "hidden_size=8", "network=transformer"])
def test_a_setting_of_the_networks_is_refused(setting):
    assert "no effect" in refused("bad_setting", "train", "--model", "FedRidge", "--dataset", "waves", "--set", setting)


@pytest.mark.slow
def test_a_simulated_run_prints_it_as_the_baseline_and_a_private_one_does_not():
    options = TINY | {"baseline": True, "valid_share": 0.3, "rounds": 1, "learning_rate": 1e-5}
    printed = recx(
        "train", "--model", "FedPer", "--dataset", "waves", "--output", "run", *assignments(**options)
    ).stdout
    assert "Baseline: FedRidge" in printed and "train with --model FedRidge" in printed
    alone = recbole_ext.train("FedRidge", "waves", "ridge", {"valid_share": 0.3})
    assert recbole_ext.resume("run")["baseline"] == {key: alone[key] for key in ("model", "valid", "test")}
    assert "baseline" not in recbole_ext.train("FedAvg", "waves", "private", options | {"clip_update": 1})
