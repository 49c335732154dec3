"""Typed settings: those of users' classes, and those that are newer than a stored folder."""

import json
import shutil
from pathlib import Path
from typing import Annotated

import pytest

from recbole_ext import InputError, registry
from recbole_ext.config import kinds, properties, yaml_io
from recbole_ext.config.schema import schema_of
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.runs.folder import Run
from tests.support import ROOT, assignments, recx_json, settings_for
from tests.test_interface import RELEASED, released_settings

FORMAT_1 = ROOT / "tests" / "stored" / "format-1"
MINE = """
from recbole_ext.models import GRU4Rec

class Mine(GRU4Rec):
    defaults = {"similarity": "cosine", "rounds": 3, "decay": 0.7}
"""


def test_a_users_class_has_its_keys_checked_and_may_reuse_names(cycle):
    Path("reuses.py").write_text(MINE)
    with pytest.raises(InputError, match="decay is 'abc'"):
        settings_for(model="reuses:Mine", decay="abc")
    assert settings_for(model="reuses:Mine", similarity="dot")["similarity"] == "dot"
    study = {"datasets": [cycle], "variants": ["Pop", "reuses:Mine"], "settings": {"epochs": 1}}
    Path("study.yaml").write_text(json.dumps(study))
    assert recx_json("study", "study.yaml")["comparisons"][0]["metric"] == "ndcg@10"


@pytest.fixture
def later_release(monkeypatch):
    """It adds the setting `novelty`, whose default is not the old behaviour."""
    overall = properties.overall()
    monkeypatch.setattr(properties, "overall", lambda: overall | {"novelty": 2})
    monkeypatch.setattr(kinds, "SETTINGS_VERSION", kinds.SETTINGS_VERSION + 1)
    kind = Annotated[int, kinds.Added(kinds.SETTINGS_VERSION, old=0)]
    monkeypatch.setitem(kinds.fields_of(NextItemSettings), "novelty", kind)
    assert settings_for()["novelty"] == 2


def test_stored_runs_studies_and_searches_keep_their_behaviour(later_release):
    shutil.copytree(FORMAT_1, "old")
    assert Run.open(Path("old/STARRec")).settings()["novelty"] == 0
    runs = recx_json("study", "old/study.yaml", "--output", "old/study", "--data-path", "old", "--dry-run")
    assert all(run["finished"] for run in runs)
    given = ["--model", "GRU4Rec", "--dataset", "log", *assignments(epochs=2, embedding_size=4, hidden_size=4)]
    recx_json("tune", *given, "--data-path", "old", "--output", "old/tuning", "--trials", 3)
    assert yaml_io.read_mapping(Path("old/tuning/best.yaml"))["novelty"] == 0


def test_every_setting_that_is_newer_than_the_first_release_has_an_old_value():
    for entry in registry.ALL_MODELS:
        if entry.name in RELEASED["settings"]:
            schema, released = schema_of(entry.name), released_settings(entry.name)
            assert schema.defaults.keys() - {*released, "data_path"} <= schema.old_behaviour(1).keys()
