"""Secret noise, the bound on one client's influence, and the accounting, for both federated tasks."""

import itertools
import secrets
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from opacus.accountants import RDPAccountant

import recbole_ext
from recbole_ext import registry
from recbole_ext.ctr.averaging import GroupAveraging
from recbole_ext.ctr.training import SHARES
from recbole_ext.federated import privacy
from tests.ctr import support as ctr
from tests.federated.flower.support import CLICKS, write_clicks
from tests.sensing import support as sensing
from tests.support import Recorder, assignments, refused, settings_for

NOISE = {"clip_update": 0.05, "noise_multiplier": 2}
RUNS = {
    "MRFF": ("clicks", CLICKS | NOISE),
    "FedAli": ("waves", sensing.TINY | sensing.AS_PUBLISHED | NOISE | {"bank_merge": "average", "valid_share": 0.3}),
}
HONOURING = ["FedAvg", "FedProx", "MOON", "FedPer", "FedAli", "Ditto"]


@pytest.fixture(autouse=True)
def data_sets(monkeypatch):
    write_clicks(), sensing.write_samples(sensing.waves())
    monkeypatch.setattr("recbole_ext.ctr.scores._RESAMPLES", 3)


def train(model, output="run", **options):
    return recbole_ext.train(model, RUNS[model][0], output, RUNS[model][1] | options)


def federation(model, **options):
    if model in HONOURING:
        return sensing.federation(model, bank_merge="average", **sensing.AS_PUBLISHED | options)
    return ctr.federation(model, **options)


def server_of(run):
    stored = safetensors.torch.load_file(Path(run, "last.safetensors"))
    return {name: value for name, value in stored.items() if name.startswith("server/")}


def flat(tensors):
    """Without MRFF's groups, and with FedAli's banks on the scale on which they are clipped."""
    unit = sensing.TINY["hidden_size"] ** 0.5
    return torch.cat(
        [x.flatten() / (unit if "bank" in name else 1) for name, x in tensors.items() if "group" not in name]
    )


def aggregated(fed, *uploads):
    return ctr.server_after(fed, *uploads)[0]


def opacus_epsilon(rounds, fraction):
    accountant = RDPAccountant()
    for _ in range(rounds):
        accountant.step(noise_multiplier=NOISE["noise_multiplier"], sample_rate=fraction)
    return pytest.approx(accountant.get_epsilon(1e-5), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", RUNS)
def test_no_file_of_a_run_lets_one_redraw_its_noise(model, monkeypatch):
    drawn, randbits = [], secrets.randbits
    monkeypatch.setattr(secrets, "randbits", lambda bits: drawn.append(randbits(bits)) or drawn[-1])
    train(model, rounds=1), train(model, "same seed", rounds=1)
    shutil.copytree("run", "copy")
    for name in ("last.safetensors", "best.safetensors", "result.json"):
        Path("copy", name).unlink()
    recbole_ext.resume("copy")
    shutil.copytree("run", "longer"), shutil.copytree("run", "longer copy")
    recbole_ext.resume("longer", {"rounds": 2}), recbole_ext.resume("longer copy", {"rounds": 2})
    for first, second in (("run", "same seed"), ("run", "copy"), ("longer", "longer copy")):
        assert (flat(server_of(first)) != flat(server_of(second))).float().mean() > 0.5
    stored = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert drawn and len(set(drawn)) == len(drawn)
    for secret in drawn:
        forms = str(secret).encode(), f"{secret:x}".encode(), secret.to_bytes(32, "little"), secret.to_bytes(32, "big")
        assert not any(form in stored for form in forms)


@pytest.mark.slow
@pytest.mark.parametrize("model", RUNS)
def test_the_secret_is_the_only_thing_that_a_run_cannot_repeat(model, monkeypatch):
    for output in ("first", "second"):
        seeds = itertools.count()
        monkeypatch.setattr(privacy, "secret_generator", lambda seeds=seeds: np.random.default_rng(next(seeds)))
        train(model, output, client_fraction=0.5)
    torch.testing.assert_close(server_of("first"), server_of("second"), atol=0, rtol=0)


def test_the_secret_generator_is_a_stream_cipher():
    assert privacy.secret_generator().bit_generator.state["bit_generator"].endswith("ChaCha")


def test_the_client_sample_and_the_laplace_noise_are_secret():
    fed = federation("MRFF", client_fraction=0.25, **NOISE)
    samples = [tuple(fed._sample(1)) for _ in range(500)]
    assert len(set(samples)) > 100 and np.mean(list(map(len, samples))) == pytest.approx(3, abs=0.4)
    fed = federation("MRFF", laplace_noise=0.1)
    assert (flat(ctr.one_upload(fed).updates) != flat(ctr.one_upload(fed).updates)).float().mean() > 0.99


@pytest.mark.parametrize("model", ["MRFF", *HONOURING])
def test_a_round_with_no_uploads_has_noise_of_the_right_standard_deviation(model):
    fed = federation(model, client_fraction=0.5, client_dropout=0.2, server_adam=False, **NOISE)
    changes = torch.cat([flat(aggregated(fed)) - flat(fed.server) for _ in range(30)])
    assert changes.std().item() == pytest.approx(2 * 0.05 / (0.4 * len(fed.strategy.trainable)), rel=0.03)
    after = aggregated(fed, ctr.one_upload(fed, [0])[torch.tensor([False])])  # As when all of a batch send NaN.
    assert not any(torch.equal(after[name], fed.server[name]) for name in after.keys() - {SHARES})


@pytest.mark.parametrize("model", HONOURING)
def test_a_sensing_client_moves_the_server_by_at_most_the_clip_over_the_expected_count(model, monkeypatch):
    monkeypatch.setattr(privacy, "secret_generator", lambda: np.random.default_rng(0))
    fed = federation(model, **NOISE)
    upload = ctr.one_upload(fed, [0])
    changes = {name: value - fed.server[name] for name, value in upload.updates.items()}
    assert flat(changes).norm().item() == pytest.approx(0.05, rel=1e-3)
    upload.metadata["samples"] *= 1000
    influence = flat(aggregated(fed, upload)) - flat(aggregated(fed))
    assert influence.norm().item() == pytest.approx(0.05 / 6, rel=1e-2)


def test_clipping_alone_keeps_the_weighted_mean_and_claims_nothing():
    loose, plain = federation("FedAvg", clip_update=1e6), federation("FedAvg")
    loose.train_round(1), plain.train_round(1)
    torch.testing.assert_close(loose.server, plain.server)
    assert loose.strategy.details([])["privacy"]["epsilon"] is None and "privacy" not in plain.strategy.details([])


def test_a_users_update_and_groups_together_stay_within_the_clip(monkeypatch):
    fed, sums = federation("MRFF", **NOISE), []

    def record(values, settings):
        sums.extend(value.flatten() for value in values.values())
        return values

    monkeypatch.setattr("recbole_ext.ctr.averaging.with_gaussian_noise", record)
    _, logs = ctr.server_after(fed, ctr.one_upload(fed, [0]))
    assert torch.cat(sums).norm().item() == pytest.approx(0.05, rel=1e-4) and logs["group_switching"] is None


def test_the_exact_sizes_of_groups_do_not_reach_the_servers_state(monkeypatch):
    monkeypatch.setattr(privacy, "secret_generator", lambda: np.random.default_rng(0))
    monkeypatch.setattr(GroupAveraging, "_noisy_members", lambda self, members: torch.full((2, 4), 3.0))
    fed = federation("MRFF", **NOISE)
    upload = ctr.one_upload(fed)
    zeros = replace(upload, updates={name: 0 * value for name, value in upload.updates.items()})
    torch.testing.assert_close(aggregated(fed, zeros), aggregated(fed), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model", RUNS)
def test_epsilon_is_opacuss_for_the_most_rounds_ever_allowed(model):
    # Scores without decimals soon stop improving.
    result = train(model, rounds=60, stopping_step=1, client_fraction=0.5, metric_decimal_place=1)
    done, claim = len(result["history"]), result["privacy"]
    assert done < 59 and claim["epsilon"] == opacus_epsilon(60, 0.5) and claim["randomness"] == "secret"
    fewer = recbole_ext.resume("run", {"rounds": done + 1, "stopping_step": 0})
    assert fewer["privacy"] == claim and fewer["history"][:done] == result["history"]
    assert len(fewer["history"]) == done + 1
    more = recbole_ext.resume("run", {"rounds": 70, "stopping_step": 1})
    assert more["privacy"]["epsilon"] == opacus_epsilon(70, 0.5) and not more["warnings"]
    assert recbole_ext.load("run").evaluate()["test"] == more["test"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        *(
            (entry.name, {key: 1}, f"cannot honour {key}")
            for entry in registry.SENSING_MODELS
            for key in ("laplace_noise", "clip_update", "noise_multiplier")
            if entry.name not in HONOURING
        ),
        ("FedAli", NOISE, "bank_merge=average"),
        ("FedAvg", {"noise_multiplier": 1}, "needs clip_update"),
        ("FedAvg", NOISE | {"pretrain_epochs": 1}, "public pretrain_dataset"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(model, options, message):
    command = ["train", "--model", model, "--dataset", "waves", "--output", "run", *assignments(**options)]
    assert message in " ".join(refused("bad_setting", *command).split()) and not Path("run").exists()


def test_a_delta_without_noise_gets_a_warning():
    recbole_ext.train("MRFF", "clicks", "run", CLICKS | {"privacy_delta": 1e-6}, progress=(progress := Recorder()))
    assert any("privacy_delta has no effect" in warning for warning in progress.warnings)


def test_laplace_noise_has_its_variance_and_zero_changes_nothing():
    updates = {"w": torch.zeros(10, 20_000)}
    assert privacy.with_laplace_noise(updates, settings_for(model="MRFF")["laplace_noise"]) is updates
    noisy = privacy.with_laplace_noise(updates, 0.5)["w"]
    assert noisy.mean(0).var().item() == pytest.approx(2 * 0.5**2 / 10, rel=0.06)
    assert noisy.abs().mean().item() == pytest.approx(0.5, rel=0.02)
