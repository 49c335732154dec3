from pathlib import Path

import pytest
from flwr.app import Error, Message

import recbole_ext
from recbole_ext.errors import ProcessFailed
from recbole_ext.federated.rounds import Federation
from tests.federated.flower.grid import AT_SITES
from tests.federated.flower.support import CLICKS, write_click_sites
from tests.support import Recorder, recx


def sites(grid, names):
    write_click_sites()
    for name in names:
        grid.add(name)
    return CLICKS | AT_SITES | {"flower_sites": len(names)}


def test_a_lost_site_is_reported_and_rejoins_and_its_rounds_do_not_compete(grid):
    options, states, progress = sites(grid, "ab"), {}, Recorder()

    def before(request, node):
        if request["ask"] == "train" and grid.folders[node].name == "b":
            states[request["round"]] = {path.name: path.read_bytes() for path in Path("site-b").glob("*/private-*")}
            if request["round"] == 2:
                del grid.nodes[node]
        elif request["ask"] == "tally" and request["at"] == 3 and len(grid.nodes) == 1:
            grid.add("b")

    def far_better(entry):
        """Without the site, the validation cases are others, and may be much easier."""
        return {"logloss": 0.0 if "validated_without" in entry else 1 / entry["step"]}

    validate = Federation._validate
    grid.before = before
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Federation, "_validate", lambda self, entry: validate(self, entry) | far_better(entry))
        result = recbole_ext.train(
            "MRFF", "agreed", "run", options | {"rounds": 5, "stopping_step": 2}, progress=progress
        )
    assert [entry["dropped_out"] for entry in result["history"]] == [0, 7, 7, 0, 0] and result["best_step"] == 5
    assert [entry.get("validated_without") for entry in result["history"]] == [None, ["b"], ["b"], None, None]
    assert states[4]["private-1.safetensors"] == states[2]["private-1.safetensors"]
    assert (
        sum("'b' is lost" in text for text in progress.warnings) == 1 and "The site 'b' has rejoined." in progress.notes
    )
    assert result["lost_sites"] == {"b": [2, 3]} and result["sites"]["b"]["tested"]
    assert "was lost in 2 of 5 rounds" in recx("train", "--resume", "run").stdout
    assert "was lost in 2 of 5 rounds" in Path(recx("report", "run").stdout.split()[-1]).read_text()


def test_without_any_whole_validation_the_last_round_is_kept(grid):
    options = sites(grid, "ab") | {"flower_timeout": 1}
    grid.before = lambda request, node: request["ask"] == "tally" and grid.nodes.pop(101, None)
    result = recbole_ext.train("MRFF", "agreed", "run", options)
    assert result["best_step"] == 3 and not result["sites"]["b"]["tested"]
    assert all(text in " ".join(result["warnings"]) for text in ("the last round is kept", "test scores leave it out"))


@pytest.mark.parametrize("stage", ["setup", "share_keys", "collect_masked_vectors", "unmask"])
def test_secure_aggregation_survives_a_site_that_is_lost_at_any_stage(stage, grid):
    options = sites(grid, "acd") | {"rounds": 1, "eval_step": 0}

    def before(request, node):
        if request["ask"] == stage and node == 101:
            del grid.nodes[node]
        elif request["ask"] == "tally" and len(grid.nodes) == 2:
            grid.add("c")

    grid.before = before
    [entry] = recbole_ext.train("MRFF", "agreed", "run", options)["history"]
    assert entry["clients"] == (12 if stage == "unmask" else 9)  # By then, its masked sums have arrived.


def test_the_last_of_three_sites_is_never_asked_for_its_own_sums(grid):
    options = sites(grid, "acd") | {"flower_timeout": 1}
    grid.before = lambda request, node: request["ask"] == "train" and node > 100 and grid.nodes.pop(node)
    with pytest.raises(ProcessFailed, match="One site is left"):
        recbole_ext.train("MRFF", "agreed", "run", options)
    assert not any(packet.section("sums/") for packet in grid.packets())


def test_a_site_whose_worker_dies_is_asked_again(grid):
    pull, crashed = grid.pull_messages, []

    def crash_once(keys):
        replies = pull(keys)
        if replies and not crashed and grid.requests[int(keys[0])]["ask"] == "train":
            crashed.append(Message(Error(0), reply_to=replies[0]))
            return crashed
        return replies

    grid.pull_messages = crash_once
    result = recbole_ext.train("MRFF", "clicks", "run", CLICKS | {"engine": "flower", "flower_timeout": 30})
    assert crashed and [entry["clients"] for entry in result["history"]] == [12] * 3
