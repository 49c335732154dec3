"""Whatever a program could use in a release still works. Additions are free; the stored record is never regenerated."""

import json

import pytest

from recbole_ext.config.settings import resolve
from tests import interface
from tests.support import ROOT, Recorder

RELEASED = json.loads((ROOT / "tests" / "stored" / "interface-1.json").read_text())


def released_settings(model):
    stored = RELEASED["settings"][model]
    shared = RELEASED["settings"][stored["like"]]["own"]
    return {key: value for key, value in shared.items() if key not in stored["without"]} | stored["own"]


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_released_flags_keep_their_meaning(command):
    released, current = RELEASED["commands"][command], interface.commands()[command]
    for flag, then in released.items():
        now = current[flag]
        assert [now[key] for key in ("nargs", "is_flag", "default")] == [
            then["nargs"],
            then["is_flag"],
            then["default"],
        ]
        assert now["required"] <= then["required"] and now["multiple"] >= then["multiple"], flag
        assert set(then["choices"]) <= set(now["choices"]), flag
    assert not [flag for flag in current.keys() - released.keys() if current[flag]["required"]]


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_released_signatures_only_gain_optional_parameters(name):
    released, current = RELEASED["signatures"][name], interface.signatures()[name]
    positional = [parameter for parameter in released if "POSITIONAL" in parameter[1]]
    assert current[: len(positional)] == positional
    assert all(parameter in current for parameter in released)
    assert all(default or kind.startswith("VAR") for _, kind, default in (p for p in current if p not in released))


@pytest.mark.parametrize("model", RELEASED["settings"])
def test_released_settings_are_all_honoured(model):
    released, progress = released_settings(model), Recorder()
    settings = resolve([released], progress)
    assert {key: settings[key] for key in released} == released
    assert not progress.warnings
