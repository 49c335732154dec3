"""recx through RecBole's own classes, and beside them."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.utils import get_model, get_trainer, init_seed

import recbole_ext
from recbole_ext.data.dataset import Split
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.loading import load_dataset
from recbole_ext.next_item.settings import METRICS
from scripts.benchmarks.synthetic import planted_groups, write_log
from tests.support import (
    CASES,
    CPU,
    HEADER,
    SMALL,
    cycles,
    recx,
    sequences_of,
    settings_for,
    small_model,
    write_file,
    write_sequences,
)

pytestmark = pytest.mark.filterwarnings("ignore:::recbole", "ignore:__array_wrap__")


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # RecBole overwrites it; this puts it back afterwards.
    recbole_ext.register()


def recbole_config(model, dataset, **settings):
    return Config(model, dataset, config_dict={"data_path": "dataset_atomic", "gpu_id": ""} | settings)


def recbole_script(name, dataset, **settings):
    config = recbole_config(name, dataset, **SMALL | {"learning_rate": 0.01, "dropout_prob": 0.1} | settings)
    init_seed(0, False)
    train, valid, test = data_preparation(config, create_dataset(config))
    model = get_model(config["model"])(config, train.dataset)
    trainer = get_trainer(config["MODEL_TYPE"], config["model"])(config, model)
    trainer.fit(train, valid, verbose=False)
    return model, trainer.evaluate(test)


def test_a_recbole_script_trains_and_evaluates_starrec_by_name(cycle):
    model, result = recbole_script("STARRec", cycle, epochs=12, topk=[1, 10])
    assert type(model).__module__ == "recbole_ext.next_item.models.starrec"
    assert result["recall@1"] > 0.9
    assert [path.suffix for path in Path("saved").iterdir()] == [".safetensors"]


def test_recboles_models_leave_anomaly_detection_off():
    assert not torch.is_anomaly_enabled()


def test_recboles_own_names_keep_their_classes():
    assert get_model("SASRec").__module__.startswith("recbole.")
    assert get_model("RecxSASRec").__module__.startswith("recbole_ext.")


def test_the_built_in_set_loads_with_its_token_sequences():
    dataset = create_dataset(recbole_config("STARRec", "ml-100k", load_col={"inter": "*", "item": "*"}))
    assert (dataset.inter_num, len(dataset.item_feat["class"][1]) > 0) == (100_000, True)


def random_log(users):
    generator = np.random.default_rng(0)
    weights = 1 / np.arange(3, 153)
    walks = [generator.choice(150, generator.integers(4, 20), p=weights / weights.sum()) for _ in range(users)]
    write_sequences("toy", walks)
    return load_dataset(settings_for())


def test_all_metrics_equal_recboles_on_the_same_model():
    data, options = (
        random_log(150),
        {"metrics": list(METRICS), "topk": [1, 10, 20], "metric_decimal_place": 6},
    )
    model, theirs = recbole_script("STARRec", "toy", epochs=2, **options)
    [ours] = evaluate(model, data, Split.TEST, [Protocol("full")], settings_for(**SMALL, **options), CPU)
    assert ours.metrics == pytest.approx(dict(theirs), abs=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["uni20", "pop20"])
def test_sampling_by_recboles_rules_gives_recboles_scores_within_chance(mode):
    data = random_log(1200)
    sampled = {"split": {"LS": "test_only"}, "order": "TO", "mode": mode}
    model, theirs = recbole_script("Mamba4Rec", "toy", epochs=1, train_batch_size=1024, eval_args=sampled)
    [ours] = evaluate(model, data, Split.TEST, [Protocol(mode, sampler="recbole")], settings_for(**SMALL), CPU)
    assert ours.metrics["ndcg@10"] == pytest.approx(theirs["ndcg@10"], abs=0.015)


def test_filters_equal_recboles():
    generator = np.random.default_rng(0)
    rows = [
        f"u{generator.integers(60)}\ti{generator.integers(70)}\t{t}\t{generator.integers(1, 6)}" for t in range(800)
    ]
    write_file("toy", "\n".join([HEADER + "\trating:float", *generator.permutation(rows)]) + "\n")
    filters = {
        "rm_dup_inter": "last",
        "val_interval": {"rating": "[2,3];(4,5]"},
        "user_inter_num_interval": "[5,inf)",
        "item_inter_num_interval": "(3,12]",
        "load_col": {"inter": "*"},
    }
    theirs = create_dataset(recbole_config("STARRec", "toy", **filters))
    expected = {
        theirs.id2token("user_id", user): theirs.id2token("item_id", group["item_id"].to_numpy()).tolist()
        for user, group in theirs.inter_feat.sort_values("timestamp").groupby("user_id")
    }
    assert 10 < len(expected) < 60
    assert sequences_of(load_dataset(settings_for(**filters))) == expected


def test_our_sasrec_equals_recboles_with_the_same_weights(cycle):
    config = recbole_config("SASRec", cycle, **SMALL, initializer_range=0.3, train_neg_sample_args=None)
    theirs, ours = get_model("SASRec")(config, create_dataset(config)).eval(), small_model("SASRec")
    ours.load_state_dict(dict(zip(ours.state_dict(), reordered(theirs), strict=True)))
    interaction = {
        "item_id_list": torch.tensor([[3, 1, 4, 0], [5, 0, 0, 0]]),
        "item_length": torch.tensor([3, 1]),
    }
    got = ours.scorer()(Batch.of_histories([[3, 1, 4], [5]]))
    torch.testing.assert_close(got, theirs.full_sort_predict(interaction), atol=1e-4, rtol=1e-4)


def reordered(sasrec):
    """RecBole's weights in our order: only the input norm stands elsewhere."""
    weights = list(sasrec.state_dict().values())
    return weights[:2] + weights[-2:] + weights[2:-2]


def test_missing_features_are_filled():
    config = recbole_config("STARRec", "missing-features", data_path=str(CASES), load_col={"inter": "*", "item": "*"})
    dataset = create_dataset(config)
    dataset.build()
    features, (a, b) = dataset.item_feat, dataset.token2id("item_id", ["a", "b"])
    assert (features["brand"][b], features["price"][b], features["tags"][b].any()) == (0, 20.0, False)
    assert dataset.id2token("tags", features["tags"][a]).tolist() == ["p", "q"]
    assert all((features[name] >= 0).all() for name in features.interaction)


def test_presplit_histories_get_their_own_lengths():
    options = {
        "benchmark_filename": ["train", "valid", "test"],
        "alias_of_item_id": ["item_id_list"],
        "load_col": None,
    }
    dataset = create_dataset(recbole_config("STARRec", "presplit", data_path=str(CASES), **options))
    assert (dataset.inter_feat["item_length"].tolist(), dataset.item_num) == ([1, 2, 3, 4], 6)


def test_recbole_reads_converted_titles_with_quotes():
    source = CASES / "quoted-titles" / "quoted-titles"
    recx("convert", "table", f"{source}.inter", "--item-file", f"{source}.item", "--name", "toy")
    theirs = create_dataset(recbole_config("STARRec", "toy", load_col={"inter": "*", "item": "*"}))
    titles = ['"Blue" Harbour', '12" Single', '"Unfinished', "Plain"]
    assert (theirs.id2token("title", theirs.item_feat["title"].to_numpy(int)[1:]).tolist(), theirs.inter_num) == (
        titles,
        8,
    )
    assert load_dataset(settings_for()).titles[1:] == titles


@pytest.mark.parametrize("name", ["M2Rec", "RecxBERT4Rec", "RecxGRU4Rec", "LinRec", "SIGMA", "RecxPop"])
def test_the_other_models_run_in_a_recbole_script(name, cycle):
    np.savez("text.npz", ids=[f"i{item}" for item in range(1, 21)], vectors=np.eye(20))
    model, result = recbole_script(name, cycle, epochs=4, text_vectors="text.npz", filter_mode="time")
    assert type(model).__module__.startswith("recbole_ext.")
    assert result["recall@10"] > (0.2 if name in ("RecxPop", "RecxBERT4Rec") else 0.7)  # Those two learn slowly or not.


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("AutoCDSR", {}), ("AutoCDSRPlus", {"load_col": None})])
def test_the_pareto_trainer_runs_in_a_recbole_script(name, options, cycle):
    if options:
        write_file(cycle, "item_id:token\tdomain:token\n" + "".join(f"i{i}\t{i > 10}\n" for i in range(1, 21)), "item")
    else:
        rows = [(user, item, t, item > 10) for user, items in enumerate(cycles()) for t, item in enumerate(items)]
        write_log(Path("dataset_atomic", cycle), rows, "domain")
    assert get_trainer(None, name).__name__ == "ParetoTrainer"
    assert recbole_script(name, cycle, epochs=6, hidden_dropout_prob=0.1, **options)[1]["recall@10"] > 0.8


def test_mrff_trains_on_labels_in_a_recbole_script():
    write_log(Path("dataset_atomic/toy"), planted_groups(100, groups=1, events=12, items=6))
    path = Path("dataset_atomic/toy/toy.inter")
    path.write_text(path.read_text().replace("timestamp:float", "timestamp:float\tlabel:float"))
    assert recbole_script("MRFF", "toy", epochs=4)[1]["auc"] > 0.72
