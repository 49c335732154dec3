import re
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext import registry
from recbole_ext.config import properties, yaml_io
from recbole_ext.config.kinds import Needs, accepts
from recbole_ext.config.properties import files_in
from recbole_ext.errors import BadSetting, InputError
from recbole_ext.runs.folder import user_layers
from recbole_ext.tasks import resolve, restore, schema_of
from tests.support import CASES, Recorder, load_case, raises, settings_for

SURPRISES = CASES / "config-surprises"


def resolved(*assignments, files=(), model="SASRec", dataset="toy", progress=None):
    return resolve([*user_layers(files, assignments), {"model": model, "dataset": dataset}], progress or Recorder())


def test_layers_from_weakest_to_strongest():
    Path("a.yaml").write_text("epochs: 5\nseed: 1\nattn_dropout_prob: 0.3")
    Path("b.yaml").write_text("epochs: 6\nseed: 2")
    settings = resolved("seed=3", files=["a.yaml", "b.yaml"], dataset="ml-1m")
    assert settings["stopping_step"] == 10
    assert settings["learning_rate"] == schema_of("SASRec").defaults["learning_rate"]
    assert (settings["hidden_dropout_prob"], settings["MAX_ITEM_LIST_LENGTH"]) == (0.2, 200)
    assert (settings["attn_dropout_prob"], settings["epochs"], settings["seed"]) == (0.3, 6, 3)


@pytest.mark.parametrize(
    ("assignment", "key", "value"),
    [
        ("learning_rate=1e-6", "learning_rate", 1e-6),
        ("Learner=AdamW", "learner", "adamw"),
        ("checkpoint_dir=2024-10-12", "checkpoint_dir", "2024-10-12"),
        ("topk=20", "topk", [10, 20]),
        ("metrics=recall", "metrics", ["Recall", "NDCG"]),
        ("user_inter_num_interval=[5,inf)", "user_inter_num_interval", "[5,inf)"),
        ("val_interval.rating=[3,inf)", "val_interval", {"rating": "[3,inf)"}),
        ("clip_grad_norm=5", "clip_grad_norm", {"max_norm": 5, "norm_type": 2}),
        ("rm_dup_inter=None", "rm_dup_inter", None),
        ("num_layers=3", "n_layers", 3),
    ],
)
def test_assignments(assignment, key, value):
    assert resolved(assignment)[key] == value


def test_a_models_own_key_wins_over_its_synonym():
    assert settings_for(n_layers=3, num_layers=1)["n_layers"] == 3
    assert settings_for(model="Mamba4Rec", num_layers=4, n_layers=3)["num_layers"] == 4


def test_a_split_by_time_needs_exact_order():
    with pytest.raises(BadSetting, match="tie_order recbole"):
        resolved("tie_order=recbole", "eval_args.split={TS: [8, 1, 1]}")


def test_nested_keys_merge():
    assert resolved("eval_args.mode=pop100", "eval_args.mode.valid=uni10")["eval_args"] == {
        "split": {"LS": "valid_and_test"},
        "group_by": "user",
        "order": "TO",
        "mode": {"valid": "uni10", "test": "pop100"},
    }


def test_a_typo_and_an_obsolete_key_are_refused_together():
    with raises("bad_setting", unknown=["learning_rte", "min_user_inter_num"]):
        resolved(files=[SURPRISES / "typo.yaml"])


def test_partial_eval_args_keep_leave_one_out():
    counts = load_case("config-surprises", **yaml_io.read_mapping(SURPRISES / "partial-eval.yaml")).counts()
    assert (counts["train_targets"], counts["valid_cases"], counts["test_cases"]) == (36, 2, 2)


def test_the_selecting_metric_is_always_computed():
    assert resolved(files=[SURPRISES / "late-failure.yaml"])["topk"] == [5, 10]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epochs=0", "epochs is 0"),
        ("epochs=true", "should be a number"),
        ("learning_rate=.nan", "finite"),
        ("hidden_dropout_prob=1", "less than 1"),
        ("n_heads=3", "not a multiple"),
        ("eval_args.mdoe=full", "Did you mean mode"),
        ("eval_args.order=RO", "should be one of TO"),
        ("eval_args.mode=labeled", "pop100"),
        ("eval_args=3", "should have keys"),
        ("metrics=[AUC]", "should be one of"),
        ("valid_metric=ndcg", "cut-off"),
        ("item_inter_num_interval=5", "interval"),
        ("encoding=klingon", "encoding"),
        ("epochs", "KEY=VALUE"),
        ("topk=[1", "not valid YAML"),
        ("seed=!!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_bad_values_are_named(assignment, message):
    with pytest.raises(InputError, match=message):
        resolved(assignment)


def test_every_recbole_default_is_honoured_or_reported():
    folder = properties.recbole_folder() / "properties"
    names = ["overall", "model/SASRec", "dataset/sample", "quick_start_config/sequential"]
    theirs = {key: value for name in names for key, value in yaml_io.read_mapping(folder / f"{name}.yaml").items()}
    progress = Recorder()
    settings = resolve([theirs, {"model": "SASRec", "dataset": "toy"}], progress)
    reported = set(re.findall(r"(?<=[:,] )\w+", progress.warnings[0]))
    assert set(theirs) - set(settings) == reported & set(theirs)
    assert (settings["valid_metric"], settings["learning_rate"]) == ("MRR@10", 0.001)


def test_model_and_data_set_may_come_from_a_file():
    assert resolve([{"model": "star-rec", "dataset": 2024}])["model"] == "STARRec"
    with raises("not_found", name="StarRek"):
        resolve([{"model": "StarRek", "dataset": "toy"}])


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry", registry.MODELS + registry.CLICK_MODELS + registry.SENSING_MODELS, ids=lambda entry: entry.name
)
def test_shipped_files_are_valid_and_survive_storage(entry):
    assert Any not in schema_of(entry.name).kinds.values()
    for dataset in ["1e3", *files_in("dataset")]:
        settings = settings_for(dataset, entry.name)
        assert restore(yaml_io.parse(yaml_io.dump(settings), "stored")) == settings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: " + b"[" * 5000, "nested"),
        (b"#" * 2**21, "larger than"),
        (b"- 1", "key: value"),
        (b"a: caf\xe9", "UTF-8"),
        (b"a: 1\n\tb: 2", "line 2"),
        (
            b"a0: &a0 1\n" + b"".join(b"a%d: &a%d [%s]\n" % (i + 1, i + 1, b"*a%d," % i * 9) for i in range(12)),
            "expands",
        ),
    ],
    ids=range(6),
)
def test_bad_files(content, message):
    Path("bad.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        user_layers(["bad.yaml"])


@given(
    key=st.sampled_from([*properties.read("overall"), "eval_args.mode", "eval_args.split", "n_heads"]),
    value=st.text("ab01-.,:[]{}()~ '!&*", max_size=8),
)
def test_any_assignment_is_accepted_or_refused_cleanly(key, value):
    try:
        assert resolved(f"{key}={value}")["model"] == "SASRec"
    except InputError as error:
        assert key.partition(".")[0] in str(error)


@pytest.mark.parametrize("preset", ["quick", "tuned", "best"])
def test_no_preset_blends_counts_into_pop(preset):
    assert settings_for(model="Pop", preset=preset)["blend"] is None
    assert settings_for(model="SASRec", preset=preset)["blend"] == "learned"


def test_a_path_object_is_taken_as_its_text(tmp_path):
    assert settings_for(data_path=tmp_path)["data_path"] == str(tmp_path)


@pytest.mark.parametrize(
    ("model", "setting", "switch", "reason"),
    [
        ("STARRec", "n_experts=8", "feed_forward=none", "feed_forward is none"),
        ("STARRec", "d_state=8", "use_mamba=false", "use_mamba is false"),
        ("STARRec", "similarity_threshold=0.5", "use_attention=false", "use_attention is false"),
        ("M2Rec", "filter_cutoff=0.3", "filter_mode=time", "filter_mode is time"),
        ("M2Rec", "text_encoder=other", "use_text=false", "use_text is false"),
        ("AutoCDSR", "preference_count=9", "penalty_weight=0.5", "penalty_weight is 0.5"),
        ("SASRec", "stopping_step=3", "eval_step=0", "eval_step is 0"),
        ("MRFF", "gate_centring=false", "routing=random", "routing is random"),
        ("MRFF", "balance_weight=1", "n_groups=0", "n_groups is 0"),
        ("FedAli", "sinkhorn_iterations=9", "matching=cosine", "matching is cosine"),
    ],
)
def test_a_setting_that_another_turns_off_gets_a_warning(model, setting, switch, reason):
    expected = f"These settings have no effect here: {setting.partition('=')[0]} ({reason})."
    for assignments, warnings in [([setting], []), ([switch], []), ([setting, switch], [expected])]:
        resolved(*assignments, model=model, progress=(progress := Recorder()))
        assert progress.warnings == warnings


def test_what_a_preset_sets_gets_no_warning_and_a_blend_reads_its_models_settings():
    progress = Recorder()
    resolved("preset=paper", model="FedSASRec", progress=progress)
    resolved("blend=PCTM", "pctm_window=3", "recent_days=2", progress=progress)  # The fallback reads recent_days.
    assert not progress.warnings
    resolved("pctm_window=3", progress=progress)
    assert progress.warnings == ["These settings have no effect here: pctm_window (model is SASRec and blend is null)."]


def test_every_condition_names_a_setting_and_values_that_it_can_have():
    schemas = [schema_of(entry.name) for entry in registry.ALL_MODELS if entry.origin == "recx"]
    kinds = [pair for schema in schemas for pair in schema.kinds.items()]
    marks = {mark for _, kind in kinds for mark in getattr(kind, "__metadata__", ()) if isinstance(mark, Needs)}
    assert len(marks) > 20
    for mark in marks:
        for key in mark.keys:
            assert any(name == key and all(accepts(kind, value) for value in mark.values) for name, kind in kinds), key
