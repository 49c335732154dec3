"""The typed settings of users' classes."""

import json
from pathlib import Path

import pytest

from tests.support import raises, recx_json, settings_for

MINE = """
from recbole_ext.models import GRU4Rec

class Mine(GRU4Rec):
    defaults = {"similarity": "cosine", "rounds": 3, "decay": 0.7}
"""


@pytest.mark.slow
def test_a_users_class_has_its_keys_checked_and_may_reuse_names(cycle):
    Path("reuses.py").write_text(MINE)
    with raises("bad_setting", invalid=["decay"]):
        settings_for(model="reuses:Mine", decay="abc")
    assert settings_for(model="reuses:Mine", similarity="dot")["similarity"] == "dot"
    study = {"datasets": [cycle], "variants": ["Pop", "reuses:Mine"], "settings": {"epochs": 1}}
    Path("study.yaml").write_text(json.dumps(study))
    assert recx_json("study", "study.yaml")["comparisons"][0]["metric"] == "ndcg@10"
