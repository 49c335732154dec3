"""The server and the sites in one process, with a stand-in for Flower's grid that records every packet."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import recbole_ext
from recbole_ext import registry
from recbole_ext.errors import Mismatch, ProcessFailed
from recbole_ext.federated import job
from recbole_ext.federated.flower import apps, exchange, processes, server
from recbole_ext.federated.flower.exchange import Packet
from recbole_ext.federated.flower.launch import shard_folder
from recbole_ext.federated.flower.site_folder import SiteFolder
from recbole_ext.sensing.data.loading import load_samples
from tests.federated.flower.support import CLICKS, UNSEEDED, assert_same_weights, write_click_sites, write_sensing_sites
from tests.sensing.support import TINY
from tests.support import Recorder, recx, recx_json, refused, settings_for, write_file

AT_SITES = {"engine": "flower", "flower_address": "127.0.0.1:1", "flower_timeout": 30}


class Grid:
    def __init__(self):
        self.nodes, self.sent, self.received, self.replies, self.before = {}, [], [], {}, lambda metadata, node: None

    def add(self, name, **settings):
        own = {"dataset": name, "data_path": str(Path("dataset_atomic").absolute())} | settings
        self.nodes[len(self.sent) + len(self.nodes)] = SiteFolder.for_own_data(Path(f"site-{name}"), name, own)

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        [(content, node)] = messages
        self.sent.append(request := Packet.of(content))
        self.before(request.metadata, node)
        if node in self.nodes:
            reply = apps.answer(self.nodes[node], request).content()
            self.received.append(Packet.of(reply))
            self.replies[str(len(self.sent))] = SimpleNamespace(content=reply, has_error=lambda: False)
        return [str(len(self.sent))]

    def pull_messages(self, ids):
        return [self.replies.pop(key) for key in ids if key in self.replies]


@pytest.fixture
def grid(monkeypatch, tmp_path):
    grid = Grid()

    def fit(run, settings, progress):
        count = 0 if settings["flower_address"] else settings["flower_sites"]
        grid.nodes |= {i: SiteFolder.for_shard(shard_folder(tmp_path, i), run, i, count) for i in range(count)}
        return server.serve(grid, run, tmp_path, progress)

    monkeypatch.setattr(exchange, "Message", lambda content, node, kind: (content, node))
    monkeypatch.setattr(exchange, "_PAUSE", 0)
    monkeypatch.setattr(job, "fit_on_flower", fit)
    return grid


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((entry.name, TINY) for entry in registry.SENSING_MODELS),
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
    local = recbole_ext.train(model, dataset, "local", options)
    recbole_ext.train(model, dataset, "flower", options | {"engine": "flower", "rounds": 2})
    result = recbole_ext.resume("flower", {"rounds": 3})
    assert_same_weights("flower", "local")
    assert result["test"] == pytest.approx(local["test"], abs=1e-4) and result["engine"] == "flower"
    assert [entry["bytes_up"] for entry in result["history"]] == [entry["bytes_up"] for entry in local["history"]]
    assert sum(packet.metadata["ask"] == "train" for packet in grid.sent) == 6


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
    assert result["privacy"]["randomness"] == "secret" and result["privacy"]["epsilon"] > 0


@pytest.mark.slow
def test_no_private_weight_or_row_leaves_a_click_site(grid):
    write_click_sites(), grid.add("a"), grid.add("b")
    result = recbole_ext.train("MRFF", "agreed", "run", CLICKS | AT_SITES | {"seed": 987654})
    assert result["counts"]["clients"] == 12 and [entry["clients"] for entry in result["history"]] == [12] * 3
    own = Path("site-b", result["site_run"])
    private = {
        name.removeprefix("clients/")
        for name in safetensors.numpy.load_file(own / "best.safetensors")
        if "clients/" in name
    }
    assert "user_embedding.weight" in private
    for packet in grid.received:
        assert packet.metadata.keys() <= {"name", "identity", "clients", "trainable", "targets"}
        assert not private & packet.section("updates/").keys()
        rest = {name for name in packet.arrays if not name.startswith("updates/")}
        assert rest in (set(), {"clients", "loss", "metadata/groups"}, {"probability", "label"})
        assert (np.diff(packet.arrays.get("probability", [0])) >= 0).all()
    assert not any("987654" in json.dumps(packet.metadata) for packet in grid.sent)
    assert not safetensors.numpy.load_file("run/events.safetensors")["items"].size
    assert not any(name.endswith(tuple(private)) for name in safetensors.numpy.load_file("run/last.safetensors"))

    assert recx_json("evaluate", own)["test"] == json.loads((own / "result.json").read_text())["test"]
    assert len(recx_json("recommend", own, "--user", 7, "--keep-seen", "-k", 3)) == 3
    assert "at its sites" in refused("unsupported", "recommend", "run", "--all-users")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["FedAli", "FedPAC"])
def test_real_sensing_sites_give_the_simulations_weights_and_send_no_window(model, grid):
    options = TINY | UNSEEDED
    write_sensing_sites(load_samples(settings_for("waves", model, **options)).training_rows())
    grid.add("a"), grid.add("b")
    local, result = (
        recbole_ext.train(model, "waves", "local", options),
        recbole_ext.train(model, "agreed", "run", options | AT_SITES),
    )
    assert_same_weights("run", "local", "server/")
    assert result["test"]["personalization"] == local["test"]["personalization"]
    assert list(result["test_by_client"]) == ["a/1", "a/2", "b/1", "b/2", "b/3", "b/4"]
    assert not any(value.shape[-2:] == (32, 6) for packet in grid.received for value in packet.arrays.values())
    assert recbole_ext.load(Path("site-b", result["site_run"])).predict(np.zeros((1, 32, 6)), "3/leg")
    for folder, output in (("run", "centre"), (Path("site-b", result["site_run"]), "site")):
        record = recbole_ext.load(folder).personalize("dataset_atomic/a/a.npz", "new", output, epochs=1)
        assert (record["before"] is None) == (model == "FedPAC" and output == "centre")
        assert recbole_ext.load(output).predict(np.full((1, 32, 6), 5), "new")
    if model == "FedAli":
        assert list(recbole_ext.load("run").evaluate(on="b")["test"]) == ["global"]


def test_a_site_that_is_lost_mid_round_comes_back_with_its_private_state(grid):
    write_click_sites(), grid.add("a"), grid.add("b")
    states = {}

    def before(metadata, node):
        if metadata["ask"] == "train" and grid.nodes[node].name == "b":
            states[metadata["round"]] = {path.name: path.read_bytes() for path in Path("site-b").glob("*/private-*")}
            if metadata["round"] == 2:
                del grid.nodes[node]
        elif metadata["ask"] == "report" and metadata["at"] == 3:
            grid.add("b")

    grid.before, progress = before, Recorder()
    result = recbole_ext.train("MRFF", "agreed", "run", CLICKS | AT_SITES | {"rounds": 5}, progress=progress)
    assert [entry["dropped_out"] for entry in result["history"]] == [0, 7, 7, 0, 0]
    assert states[4]["private-1.safetensors"] == states[2]["private-1.safetensors"]
    assert "The site 'b' did not answer." in progress.warnings and result["sites"]["b"]["tested"]


def test_a_client_app_that_dies_is_asked_again(grid):
    pull, crashes = grid.pull_messages, [SimpleNamespace(has_error=lambda: True)]
    grid.pull_messages = lambda ids: (
        [crashes.pop()] if crashes and grid.sent[int(ids[0]) - 1].metadata["ask"] == "train" else pull(ids)
    )
    result = recbole_ext.train("MRFF", "clicks", "run", CLICKS | {"engine": "flower", "flower_timeout": 30})
    assert not crashes and [entry["clients"] for entry in result["history"]] == [12] * 3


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
    grid.nodes[99] = SiteFolder.for_own_data(Path("other"), "a", grid.nodes[0].settings)
    with pytest.raises(Mismatch, match="Another site has that name"):
        recbole_ext.resume("run", {"flower_timeout": 30})


def test_plain_http_off_loopback_needs_the_flag():
    assert processes.connection("site.invalid:9092", None, False) == {"address": "site.invalid:9092", "insecure": False}
    assert processes.connection("site.invalid:9092", None, True)["insecure"]
    assert all(
        processes.connection(f"{host}:1", None, False)["insecure"] for host in ("localhost", "127.0.0.1", "[::1]")
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("flower link --host site.invalid", "or --insecure"),
        ("flower node --address http://localhost:1 --dataset clicks --output s", "HOST:PORT"),
        ("flower node --address localhost:1 --dataset clicks --output s --set encodin=x", "Did you mean encoding"),
        ("flower node --address localhost:1 --dataset clicks --output s --set noise_multiplier=1", "server adds"),
        ("train --model MRFF --dataset clicks --address localhost:1", "goes with --engine flower"),
        ("train --model SASRec --dataset clicks --engine flower", "not federated"),
        ("train --model Centralised --dataset waves --engine flower --address localhost:1", "in one place"),
    ],
)
def test_refusals(command, message):
    assert message in recx(*command.split(), status=2).stderr
