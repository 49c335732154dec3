import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from recbole_ext.data.dataset import Split
from recbole_ext.sensing.cases import confusion, macro_f1
from recbole_ext.sensing.data.loading import load_samples, without_overlaps
from recbole_ext.sensing.task import SensingTask
from tests.sensing.support import waves, write_samples
from tests.support import Recorder, recx, recx_json, settings_for


def loaded(name="waves", **options):
    return load_samples(settings_for(name, "FedAvg", **options))


def test_clients_are_subjects_by_positions_split_in_order_without_shared_samples():
    data = loaded()
    assert data.client_names == ["1/arm", "1/leg", "2/arm", "2/leg", "3/arm", "3/leg"]
    assert (data.parts.reshape(-1, 12) == [0, 0, 0, 0, 0, 0, 0, -1, 2, 2, 2, 2]).all()
    write_samples(waves(each=30))
    assert (loaded().parts.reshape(-1, 30) == [0] * 19 + [-1, 1, -1] + [2] * 8).all()


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 30), st.integers(-1, 2)), min_size=1, max_size=25))
def test_no_raw_sample_lies_in_two_parts(windows):
    recording, start, before = np.array(windows).T
    parts = without_overlaps(before, recording, start, 5)
    assert ((parts == before) | (parts == Split.CONTEXT)).all()
    for i, j in itertools.combinations(np.flatnonzero(parts != Split.CONTEXT), 2):
        assert parts[i] == parts[j] or recording[i] != recording[j] or abs(start[i] - start[j]) >= 5


def test_statistics_are_of_each_sensors_training_samples():
    before, arrays = loaded(), waves()
    gyroscope = arrays["x"][before.training_rows(), :, 3:].astype(float)
    np.testing.assert_allclose([before.mean[3:], before.deviation[3:]], [[gyroscope.mean()] * 3, [gyroscope.std()] * 3])
    arrays["x"][before.parts != Split.TRAIN] *= 9
    write_samples(arrays)
    assert (loaded().mean == before.mean).all() and (loaded().deviation == before.deviation).all()


def test_a_held_out_subject_is_all_test_and_a_position_keeps_its_test_moments():
    data = loaded(holdout_subjects=2, holdout_positions="LEG")
    assert data.unseen.tolist() == [False, True, True, True, False, True]
    assert [len(data.rows(Split.TEST, client)) for client in range(6)] == [12, 12, 36, 36, 12, 12]
    assert not np.isin(data.parts[data.unseen[data.clients]], [Split.TRAIN, Split.VALID]).any()


def test_a_dirichlet_partition_is_skewed_seeded_and_big_enough():
    data = loaded("digits")
    table = np.zeros((10, 10))
    np.add.at(table, (data.clients, data.y), 1)
    assert table.sum() == 1797 and table.sum(1).min() >= 40 and np.median(table.max(1) / table.sum(1)) > 0.4
    assert (
        loaded("digits", seed=1).fingerprint() == data.fingerprint() != loaded("digits", partition_seed=1).fingerprint()
    )


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=20))
def test_macro_f1_is_scikit_learns(pairs):
    truth, predictions = np.array(pairs).T
    assert macro_f1(confusion(truth, predictions, 6)) == pytest.approx(
        100 * f1_score(truth, predictions, average="macro")
    )


def test_labels_as_text_and_names_in_capitals_give_the_same_clients():
    arrays = waves()
    write_samples({"X": arrays["x"], "Y": arrays["classes"][arrays["y"]], "Subject": arrays["subject"] * 1.0})
    report = recx_json("data", "show", "waves")
    assert report["classes"] == {"=walk": 72, "run": 72, "sit": 72} and list(report["clients"]) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"x": np.zeros((216, 4))}, [], "x has the shape (216, 4)"),
        ({"x": np.full((216, 32, 6), np.nan)}, [], "sample 0 of x"),
        ({"y": np.arange(216)}, [], "should index 3 classes"),
        ({"y": np.zeros(5)}, [], "y has the shape (5,)"),
        ({"y": np.array([{}] * 216)}, [], "could run code"),
        ({"rate": np.array(["fast"])}, [], "rate should be"),
        ({}, ["--set", "holdout_positions=hat"], "no position 'hat', only arm, leg"),
        ({}, ["--set", "holdout_devices=s3"], "differ by device"),
        ({}, ["--set", "holdout_positions=[arm, leg]"], "nothing to train on"),
        ({}, ["--set", "partition=dirichlet"], "Lower n_clients"),
        ({}, ["--set", "hidden_size=12", "--network", "transformer"], "multiple of 8"),
        ({}, ["--set", "patch_size=64"], "into 1 patches"),
        ({}, ["--network", "lstm"], "convolutions, transformer, or your own"),
        ({}, ["--network", "convolutions", "--set", "n_heads=4"], "n_heads (network is convolutions)"),
        ({}, ["--network", "convolutions", "--set", "pretrain_epochs=1"], "needs network: transformer"),
        ({}, ["--model", "SASRec"], "holds windows or images"),
        ({}, ["--dataset", "ml-100k"], "is an interaction log"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_run(change, flags, message, tmp_path):
    write_samples(waves() | change)
    assert message in recx("train", "--model", "FedAli", "--dataset", "waves", "--output", "r", *flags, status=2).stderr
    assert not (tmp_path / "r").exists()


def test_a_dirichlet_setting_gets_a_warning_where_the_data_has_its_own_clients():
    for options, expected in [({}, 0), ({"n_clients": 3}, 1), ({"n_clients": 2, "partition": "dirichlet"}, 0)]:
        SensingTask().load_data(settings_for("waves", "FedAvg", **options), progress := Recorder())
        assert ["n_clients has no effect" in warning for warning in progress.warnings] == [True] * expected
