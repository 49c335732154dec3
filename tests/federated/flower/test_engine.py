"""The server and the sites in one process."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn.metrics import log_loss

import recbole_ext
from recbole_ext import registry
from recbole_ext.errors import Mismatch, ProcessFailed
from recbole_ext.federated.flower.connection import Connection
from recbole_ext.federated.flower.site_folder import SiteFolder
from recbole_ext.sensing.data.loading import load_samples
from tests.federated.flower.grid import AT_SITES
from tests.federated.flower.support import CLICKS, UNSEEDED, assert_same_weights, write_click_sites, write_sensing_sites
from tests.sensing.support import TINY
from tests.support import recx, recx_json, refused, settings_for, write_file


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((entry.name, TINY) for entry in registry.SENSING_MODELS if entry.learns),
        ("FedAli", TINY | {"flower_sites": 3}),
        ("MRFF", CLICKS | {"flower_sites": 4, "client_fraction": 0.3}),
        ("FedProto", TINY | {"pretrain_epochs": 1, "client_fraction": 0.4}),
        ("MRFF", CLICKS | {"client_fraction": 0.7, "client_dropout": 0.2, "clip_update": 0.1}),
        ("FedHSTU", CLICKS | {"federation": "central"}),
        ("FedLLaMA", CLICKS | {"federation": "local"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_strategy_gives_the_local_engines_weights_across_a_resume(model, options, grid):
    dataset, more = ("waves", {"valid_share": 0.3}) if "prototypes" in options else ("clicks", {})
    options = options | more | {"rounds": 3}
    local = recbole_ext.train(model, dataset, "local", {key: options[key] for key in options if key != "flower_sites"})
    recbole_ext.train(model, dataset, "flower", options | {"engine": "flower", "rounds": 2})
    result = recbole_ext.resume("flower", {"rounds": 3})
    assert_same_weights("flower", "local")
    assert result["test"] == pytest.approx(local["test"], abs=1e-4) and result["engine"] == "flower"
    assert [entry["bytes_up"] for entry in result["history"]] == [entry["bytes_up"] for entry in local["history"]]
    assert sum(request["ask"] == "train" for request in grid.requests) == 3 * (sites := options.get("flower_sites", 2))
    assert any(request["ask"] == "unmask" for request in grid.requests) == (sites > 2)


@pytest.mark.parametrize("model", ["MRFF", "FedAli"])
def test_real_sites_train_with_secret_noise_and_may_all_be_left_out_of_a_round(model, grid, monkeypatch):
    if model == "MRFF":
        write_click_sites()
    else:
        write_sensing_sites(load_samples(settings_for("waves", model)).training_rows())
    grid.add("a"), grid.add("b", clip_update=1000)
    samples = iter([slice(0), slice(None)])
    monkeypatch.setattr("recbole_ext.federated.rounds.poisson_sample", lambda clients, fraction: clients[next(samples)])
    options = CLICKS if model == "MRFF" else TINY | UNSEEDED | {"bank_merge": "average"}
    noise = {"clip_update": 0.1, "noise_multiplier": 1, "rounds": 2}
    result = recbole_ext.train(model, "agreed", "run", options | AT_SITES | noise)
    assert [entry["clients"] for entry in result["history"]] == [0, result["counts"]["clients"]]
    assert recbole_ext.load(Path("site-b", result["site_run"]))._settings["clip_update"] == 0.1
    assert result["privacy"]["randomness"] == "secret" and result["privacy"]["epsilon"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "sites"), [("FedAli", "ab"), ("FedProto", "acd"), ("FedRidge", "acd"), ("SCAFFOLD", "ab")]
)
def test_real_sensing_sites_give_the_simulations_weights(model, sites, grid):
    options = TINY | UNSEEDED
    write_sensing_sites(load_samples(settings_for("waves", model, **options)).training_rows())
    for name in sites:
        grid.add(name)
    local = recbole_ext.train(model, "waves", "local", options)
    result = recbole_ext.train(
        model, "agreed", "run", options | AT_SITES | {"flower_sites": len(sites), "baseline": True}
    )
    assert_same_weights("run", "local", "server/")
    assert result["secure_aggregation"] == (len(sites) == 3) and not {"baseline", "test_by_client"} & result.keys()
    for key in ("test", "test_accuracy", "test_deviation"):
        assert result[key]["personalization"] == pytest.approx(local[key]["personalization"], abs=0.011)
    assert result["test_worst_tenth"]["personalization"] == round(local["test_worst_tenth"]["personalization"])
    own = Path("site-a", result["site_run"])
    assert list(json.loads((own / "result.json").read_text())["test_by_client"]) == ["arm", "leg"]
    assert recbole_ext.load(own).predict(np.full((1, 32, 6), 5), "leg")
    for folder, output in (("run", "centre"), (own, "site")):
        record = recbole_ext.load(folder).personalize("dataset_atomic/a/a.npz", "new", output)
        assert (record["before"] is None) == (model == "FedProto" and output == "centre")
        assert recbole_ext.load(output).predict(np.full((1, 32, 6), 5), "new")
    if model == "FedAli":
        assert list(recbole_ext.load("run").evaluate(on="b")["test"]) == ["global"]
        assert recbole_ext.load("run").export("exported")["onnx"]


@pytest.mark.slow
def test_a_click_site_keeps_an_ordinary_run_and_the_coordinator_no_users(grid):
    write_click_sites(), grid.add("a"), grid.add("b")
    result = recbole_ext.train("MRFF", "agreed", "run", CLICKS | AT_SITES | {"seed": 987654})
    assert result["counts"]["clients"] == 12 and [entry["clients"] for entry in result["history"]] == [12] * 3
    assert "987654" not in json.dumps(grid.requests)
    assert not safetensors.numpy.load_file("run/events.safetensors")["items"].size
    assert not any("user_embedding" in name for name in safetensors.numpy.load_file("run/last.safetensors"))
    folders = [Path(f"site-{name}", result["site_run"]) for name in "ab"]
    cases = pd.concat(pd.read_csv(folder / "predictions.csv") for folder in folders)
    assert result["test"]["logloss"] == pytest.approx(log_loss(cases["label"], cases["probability"]), abs=1e-4)
    assert recx_json("evaluate", folders[1])["test"] == json.loads((folders[1] / "result.json").read_text())["test"]
    assert len(recx_json("recommend", folders[1], "--user", 7, "--keep-seen", "-k", 3)) == 3
    assert "at its sites" in refused("unsupported", "recommend", "run", "--all-users")


def test_a_sites_bad_rows_are_named_only_in_its_own_log(grid, capsys):
    write_click_sites(), grid.add("a"), grid.add("b")
    write_file("b", "user_id:token\titem_id:token\tlabel:float\ttimestamp:float\n" + "u\tsecret\t1\t1\n" * 5)
    with pytest.raises(Mismatch, match="'b' cannot take part") as error:
        recbole_ext.train("MRFF", "agreed", "run", CLICKS | AT_SITES)
    assert "secret" not in str(error.value) and "did not agree on: 'secret'" in capsys.readouterr().err


def test_too_few_sites_or_two_of_one_name_stop_the_run(grid):
    write_click_sites(), grid.add("a")
    with pytest.raises(ProcessFailed, match="Only 1 of 2 sites"):
        recbole_ext.train("MRFF", "agreed", "run", CLICKS | AT_SITES | {"flower_timeout": 0.5})
    grid.join(SiteFolder.for_own_data(Path("other"), "a", grid.folders[100].settings))
    with pytest.raises(Mismatch, match="Another site has that name"):
        recbole_ext.resume("run", {"flower_timeout": 30})


def test_plain_http_off_loopback_needs_the_flag():
    assert not Connection.to("site.invalid:9092", None, False).insecure
    assert Connection.to("site.invalid:9092", None, True).insecure
    assert all(Connection.to(f"{host}:1", None, False).insecure for host in ("localhost", "127.0.0.1", "[::1]"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("flower link --host site.invalid", "or --insecure"),
        ("flower node --address http://localhost:1 --dataset clicks --output s", "HOST:PORT"),
        ("flower node --address localhost:1 --dataset clicks --output s --set encodin=x", "Did you mean encoding"),
        ("flower node --address localhost:1 --dataset clicks --output s --set noise_multiplier=1", "server adds"),
        ("train --model MRFF --dataset clicks --address localhost:1", "goes with --engine flower"),
        ("train --model FedPAC --dataset waves --engine flower --address localhost:1", "each client's own head"),
        ("train --model SASRec --dataset clicks --engine flower", "not federated"),
        ("train --model Centralised --dataset waves --engine flower --address localhost:1", "in one place"),
    ],
)
def test_refusals(command, message):
    assert message in recx(*command.split(), status=2).stderr
