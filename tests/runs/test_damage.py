"""Each file of a finished run is damaged in turn. Every command then gives the right result, or names the file."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from recbole_ext.cli.main import main

import recbole_ext
from tests.federated.flower.support import CLICKS, write_clicks
from tests.sensing.support import TINY, waves, write_samples
from tests.support import ROOT, SMALL, cycles, recx, recx_json, refused, without_timing, write_sequences

STORED = ROOT / "tests" / "stored" / "format-1"
QUICK = {"tensorboard": False}


def next_item(folder, seed):
    write_sequences("cycle", cycles(users=8, seed=seed))
    recbole_ext.train("GRU4Rec", "cycle", folder, SMALL | QUICK | {"epochs": 1, "refit": True, "seed": seed})
    return ["recommend", "run", "--user", "u1"], "epochs=2"


def clicks(folder, seed):
    write_clicks()
    recbole_ext.train("MRFF", "clicks", folder, CLICKS | QUICK | {"rounds": 1, "seed": seed})
    user, item = Path(folder, "predictions.csv").read_text().splitlines()[1].split(",")[:2]
    Path("pairs.csv").write_text(f"user,item\n{user},{item}\n")
    return ["predict", "run", "pairs.csv"], "rounds=2"


def sensing(folder, seed):
    write_samples(arrays := waves(subjects=2, positions=1, each=12 + seed))
    options = QUICK | {"rounds": 1, "seed": seed, "pretrain_epochs": 1, "n_layers": 1}
    recbole_ext.train("FedAvg", "waves", folder, {k: v for k, v in TINY.items() if k != "prototypes"} | options)
    np.save("windows.npy", arrays["x"][:2])
    return ["predict", "run", "windows.npy"], "rounds=2"


def damages(name):
    """The file's damaged contents, by kind. None is a missing file."""
    content = Path("whole", name).read_bytes()
    if name.endswith(".safetensors"):  # The header stays valid.
        start = 8 + int.from_bytes(content[:8], "little")
        cut, reordered = content[:-4], content[:start] + content[start:][::-1]
    else:
        first, *rest = content.splitlines(keepends=True)
        cut = b"".join([first, *rest[:-1]]) if rest else first[:-9]
        reordered = b"".join([first, *reversed(rest)])
    found = {"missing": None, "cut": cut, "reordered": reordered, "swapped": Path("other", name).read_bytes()}
    return {kind: damaged for kind, damaged in found.items() if damaged != content}


def files(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*.*")}


def fresh_copy():
    shutil.rmtree("run", ignore_errors=True)
    shutil.copytree("whole", "run")


def outcome(command):
    result = CliRunner().invoke(main, [*command, "--json"])
    value = json.loads(result.stdout) if not result.exit_code else None
    if value and command[0] == "train":
        value = without_timing(value)
    elif value and command[0] == "compare":
        del value["warnings"]
    return result, value


@pytest.mark.slow
@pytest.mark.parametrize("make", [next_item, clicks, sensing])
def test_every_command_gives_the_right_result_or_names_the_damaged_file(make, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("recbole_ext.ctr.scores._RESAMPLES", 5)
    make("other", 2)
    serve, longer = make("whole", 1)
    readers = [["evaluate", "run"], serve, ["compare", "whole", "run"], ["report", "run", "--format", "csv"]]
    resume = ["train", "--resume", "run"]
    commands = [*readers, resume, [*resume, "--set", longer]]
    fresh_copy()
    right = [outcome(command)[1] for command in commands]
    assert all(right)
    for name in files("whole"):
        for kind, content in damages(name).items():
            for command, expected in zip(commands, right, strict=True):
                if command is commands[0] or command is commands[-1]:
                    fresh_copy()
                    Path("run", name).unlink() if content is None else Path("run", name).write_bytes(content)
                before = files()
                result, value = outcome(command)
                about = f"{name} {kind}, {command}: {result.stderr}"
                if result.exit_code:
                    assert result.exit_code == 2 and name in result.stderr and files() == before, about
                else:
                    assert value == expected and files().keys() >= before.keys(), about


@pytest.mark.parametrize(
    ("model", "name"), [("STARRec", "ranks.csv"), ("MRFF", "predictions.csv"), ("FedAli", "confusion.csv")]
)
def test_the_cases_of_a_run_without_digests_are_paired_by_id(model, name):
    shutil.copytree(STORED / model, "run")
    header, *rows = Path("run", name).read_text().splitlines(keepends=True)
    Path("run", name).write_text("".join([header, *reversed(rows)]))
    [row] = recx_json("compare", STORED / model, "run")["comparisons"]
    assert (row["difference"], row["interval"]) == (0, [0, 0])


def test_ranks_without_a_column_or_with_another_ones_values_are_refused(cycle):
    recbole_ext.train("Pop", cycle, "a", {"epochs": 1})
    shutil.copytree("a", "b")
    header, *rows = (line.split(",") for line in Path("a/ranks.csv").read_text().splitlines())
    for table in ([row[:3] + row[4:] for row in (header, *rows)], [header, *([*r[:3], r[4], *r[4:]] for r in rows)]):
        Path("b/ranks.csv").write_text("".join(",".join(row) + "\n" for row in table))
        assert "b/ranks.csv is damaged" in refused("damaged", "compare", "a", "b")


@pytest.fixture(params=["new", "first release"])
def refitted(request):
    """The folder `run`, and the command that serves it."""
    if request.param == "new":
        return next_item("run", 1)[0]
    shutil.copytree(STORED / "STARRec", "run")
    return ["recommend", "run", "--user", "0"]


def test_a_missing_refit_is_an_error_and_is_made_again(refitted):
    lists = recx_json(*refitted)
    Path("run/refit.safetensors").unlink()
    assert "refit.safetensors is missing. `recx train --resume run`" in refused("damaged", *refitted)
    recx("train", "--resume", "run", "--refit")
    assert recx_json(*refitted) == lists
    Path("run/refit.safetensors").unlink(), Path("run/result.json").unlink()
    assert "no run/refit.safetensors yet" in recx(*refitted).stderr


def test_a_damaged_checkpoint_loses_nothing_and_its_advice_works(refitted):
    Path("run/last.safetensors").write_bytes(Path("run/last.safetensors").read_bytes()[:100])
    before, command = files(), ["train", "--resume", "run", "--set", "epochs=3"]
    assert "delete it and any result.json" in refused("damaged", *command) and files() == before
    Path("run/last.safetensors").unlink(), Path("run/result.json").unlink()
    assert "begins again from the start" in recx(*command).stderr


def test_an_edited_setting_is_named_with_its_first_value():
    next_item("run", 1)
    path = Path("run/settings.yaml")
    path.write_text(path.read_text().replace("mask_seen: false", "mask_seen: true"))
    assert "has mask_seen: false" in refused("damaged", "evaluate", "run")
    Path("run/digests.json").unlink()
    assert "digests.json is missing" in recx("evaluate", "run").stderr


def test_a_comment_in_the_settings_locks_nothing():
    serve = next_item("run", 1)[0]
    lists, path = recx_json(*serve), Path("run/settings.yaml")
    path.write_text("# My note.\n" + path.read_text())
    assert (
        recx_json(*serve) == lists and len(recx_json("train", "--resume", "run", "--set", "epochs=2")["history"]) == 2
    )


def test_a_report_never_replaces_a_file_of_the_run():
    shutil.copytree(STORED / "MRFF", "run")
    recx("report", "run", "--output", "run/predictions.csv", status=2)
    assert files() == files(STORED / "MRFF")
