"""Several local epochs, the proximal term, the centred gate, FedNCF and recalibration."""

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss

import recbole_ext
from recbole_ext.ctr.averaging import MEMBERSHIP
from recbole_ext.ctr.cases import platt_scaling, recalibrated
from recbole_ext.ctr.layers import ClientWeights, no_dropout
from recbole_ext.ctr.training import fresh_adam_step
from recbole_ext.errors import BadSetting
from scripts.benchmarks.synthetic import planted_groups, write_log
from tests.ctr.support import TINY, federation, one_upload
from tests.support import Recorder, settings_for, without_timing


@pytest.fixture
def in_float64():
    """Adam magnifies the rounding error of a gradient near zero."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("server_adam", [False, True])
@pytest.mark.parametrize("model", ["FedSASRec", "FedNCF"])
def test_local_epochs_are_steps_of_pytorchs_optimisers(model, server_adam, in_float64):
    options = {"local_epochs": 3, "proximal_weight": 0.7, "dropout_prob": 0, "server_adam": server_adam}
    fed = federation(model, **options)
    strategy, settings, upload = fed.strategy, fed.settings, one_upload(fed, [4, 9])
    weights = dict(strategy.model.named_parameters())
    shared = [weights[name] for name in upload.updates]
    private = [weight for name, weight in weights.items() if name not in upload.updates]
    of_shared = torch.optim.SGD(shared, 0.1) if server_adam else torch.optim.Adam(shared, settings["learning_rate"])
    optimisers = of_shared, torch.optim.Adam(private, settings["private_learning_rate"])
    for _ in range(3):
        strategy.model.zero_grad()
        batch = strategy.batches.before(strategy.last_target[[9]])
        loss = strategy.model.click_losses(ClientWeights(weights), batch, no_dropout)[0].sum()
        (loss + 0.35 * sum((weights[name] - fed.server[name]).square().sum() for name in upload.updates)).backward()
        for optimiser in optimisers:
            optimiser.step()
    for name, update in upload.updates.items():
        change = weights[name].detach() - fed.server[name]
        torch.testing.assert_close(update[1], change / -0.3 if server_adam else change, atol=1e-7, rtol=1e-5)


def test_a_client_keeps_its_groups_through_its_local_epochs():
    once, thrice = (one_upload(federation(local_epochs=n, gate_learning_rate=50.0), round_=2) for n in (1, 3))
    assert torch.equal(once.metadata["groups"], thrice.metadata["groups"]) and torch.equal(once.loss, thrice.loss)


def test_the_kernels_first_adam_step_is_the_plain_one():
    gradient = torch.tensor([0.0, 1e-9, -3.0, 0.2]).repeat(9)
    torch.testing.assert_close(fresh_adam_step(gradient, 0.1), fresh_adam_step(gradient.double(), 0.1).float())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("MRFF", {"proximal_weight": 0.1}, "local_epochs above 1"),
        ("FedSASRec", {"local_epochs": 2, "federation": "central"}, "no use for local_epochs"),
        ("FedNCF", {"n_groups": 2, "backbone": "HSTU"}, "no use for backbone, n_groups"),
        ("MRFF", {"rounds_per_checkpoint": 2, "engine": "flower"}, "rounds_per_checkpoint must be 1"),
    ],
)
def test_settings_that_could_have_no_effect_are_refused(model, options, message):
    with pytest.raises(BadSetting, match=message):
        settings_for("clicks", model, **options)


@pytest.mark.slow
def test_the_centred_gate_keeps_every_group_in_use(tmp_path):
    write_log(tmp_path / "dataset_atomic" / "clicks", planted_groups(120, events=12), "label")
    for side in ("item", "user"):
        (tmp_path / "dataset_atomic" / "clicks" / f"clicks.{side}").unlink()
    largest = {}
    for centring in (True, False):
        fed = federation(gate_centring=centring, embedding_size=16, dropout_prob=0.1, past_labels=False)
        history = [fed.train_round(round_) for round_ in range(1, 41)]
        largest[centring] = np.mean([np.max(entry["group_shares"]) for entry in history[-10:]])
        assert (fed.engine.snapshot()[MEMBERSHIP] >= 0).all()
    assert largest[True] < 0.45 < largest[False]


def test_fedncf_learns_and_ignores_the_history():
    fed = federation("FedNCF", past_labels=False, dropout_prob=0, learning_rate=0.05)
    losses = [fed.train_round(round_)["loss"] for round_ in range(1, 31)]
    assert losses[-1] < losses[0] - 0.02
    batch = fed.strategy.batches.before(fed.strategy.last_target[[3]])
    weights = ClientWeights(fed.server, fed.engine.private_of(np.array([3])))
    before = fed.strategy.model.last_logits(weights, batch)
    batch.items.fill_(1)
    assert torch.equal(before, fed.strategy.model.last_logits(weights, batch))


def test_platt_scaling_undoes_overconfidence():
    generator = np.random.default_rng(0)
    true = generator.uniform(0.05, 0.95, 20_000)
    slope, intercept = platt_scaling(recalibrated(true, 4, 1), generator.random(len(true)) < true)
    assert (slope, intercept) == pytest.approx((0.25, -0.25), abs=0.04)


@pytest.mark.slow
def test_runs_are_compared_after_recalibration():
    results = [recbole_ext.train(name, "clicks", name, TINY) for name in ("FedNCF", "MRFF")]
    found = recbole_ext.compare(["FedNCF", "MRFF"], "recalibrated_logloss")
    expected = [result["test_recalibrated"]["logloss"] for result in results]
    assert [row["mean"] for row in found["variants"]] == pytest.approx(expected, abs=1e-5)
    fit, (*_, labels, probabilities) = (
        results[1]["test_recalibrated"],
        np.loadtxt("MRFF/predictions.csv", delimiter=",", skiprows=1).T,
    )
    assert log_loss(labels, recalibrated(probabilities, fit["slope"], fit["intercept"])) == pytest.approx(
        expected[1], abs=1e-5
    )


@pytest.mark.slow
def test_a_run_with_few_checkpoints_resumes_to_the_same_result():
    class Interrupter(Recorder):
        def note(self, text):
            if text.startswith("Round 4"):
                raise KeyboardInterrupt

    settings = TINY | {"rounds": 5}
    with pytest.raises(KeyboardInterrupt):
        recbole_ext.train("MRFF", "clicks", "cut", settings | {"rounds_per_checkpoint": 3}, progress=Interrupter())
    resumed = recbole_ext.resume("cut", progress=(progress := Recorder()))
    assert [note[:7] for note in progress.notes if note.startswith("Round")] == ["Round 4", "Round 5"]
    assert without_timing(resumed) == without_timing(recbole_ext.train("MRFF", "clicks", "whole", settings))
