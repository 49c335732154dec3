"""A log that is mapped and worked on in shards gives what it gives in memory. Here, 100 events count as large."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import recbole_ext
from recbole_ext import mapped
from recbole_ext.data import columnar, loading, pairs
from recbole_ext.data.dataset import Split
from recbole_ext.data.splits import with_recent_targets
from recbole_ext.next_item.batches import make_batch
from recbole_ext.next_item.evaluation import protocols
from recbole_ext.next_item.loading import load_dataset
from recbole_ext.next_item.models.base import softmax_samples
from recbole_ext.next_item.training import sparse_table
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.progress import Progress
from tests.daily_logs import DAY, START, write_items
from tests.support import CPU, HEADER, SMALL, Recorder, recx_json, refused, settings_for, without_timing, write_file

SERVED, FOLDER = {"benchmark": False}, Path("dataset_atomic/log")
QUICK = SMALL | {"epochs": 2, "train_batch_size": 32}


@pytest.fixture(autouse=True)
def log():
    generator, rows = np.random.default_rng(0), []
    for order in range(330):
        user, time = generator.integers(45), START + generator.integers(60) * DAY // 2 + 0.25 * (order % 2)
        for item in (generator.random(generator.integers(1, 5)) ** 2 * 28).astype(int):
            basket, price = "" if order % 7 == 0 else order, generator.choice(["1.5", "2", "7", ""])
            rows.append(f"é{user}\ti{item}\t{time}\t{basket}\t{generator.choice(['view', 'buy'])}\t{price}")
    header = f"{HEADER}\tbasket:token\tevent:token\tprice:float"
    write_file("log", "\n".join([header, *generator.permutation(rows)]) + "\n")
    write_items("log", domains=True)


@contextmanager
def large(by_duckdb=True):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mapped, "LARGE", 100)
        patch.setattr(pairs, "_ENTRIES_AT_ONCE", 60)
        patch.setattr(columnar, "LEAST_BYTES", 0 if by_duckdb else 2**60)
        yield


def loaded(**options):
    data = load_dataset(settings_for("log", **options), progress := Recorder())
    arrays = {name: x.tolist() for name, x in data.stored()[0].items() if not name.startswith("user_")}
    texts = data.stored()[1] | {"user_tokens": list(data.user_tokens)}
    derived = [x.tolist() for x in (data.repeated, data.first_sightings, data.basket_bounds, *data.seen_index._log)]
    return arrays, texts, derived, data.fingerprint(), data.counts(), progress.notes, progress.warnings


@pytest.mark.parametrize("by_duckdb", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        SERVED,
        SERVED
        | {"target_events": ["buy"], "valid_cases": 9, "test_cases": 7, "eval_args": {"split": {"LS": "test_only"}}},
        {"tie_order": "shuffle", "rm_dup_inter": "last", "val_interval": {"price": "[2,inf)"}},
        {"tie_order": "recbole", "normalize_all": True, "eval_args": {"split": {"RS": [8, 1, 1]}}},
        {"user_inter_num_interval": "[12,inf)", "item_inter_num_interval": "[14,inf)", "tie_order": "basket"},
        {"eval_args": {"split": {"TS": ["3d", "3d"]}}, "drop_cold_items": True, "cases_per_user": "last"},
    ],
)
def test_it_loads_the_same_and_then_from_the_kept_arrays(options, by_duckdb, monkeypatch):
    whole = loaded(**options)
    assert not (FOLDER / "log.arrays").exists()
    with large(by_duckdb):
        assert loaded(**options) == whole
        monkeypatch.delattr(loading, "read_events")
        assert loaded(**options) == whole


def test_kept_arrays_are_made_again_if_they_are_damaged_or_the_log_has_changed():
    with large():
        first = loaded()
        for pattern in ("*/*.npy", "*/*.json"):
            path = max((FOLDER / "log.arrays").glob(pattern), key=lambda path: path.stat().st_size)
            path.write_bytes(path.read_bytes().replace(b"\x01", b"\x02").replace(b'"i1"', b'"i0"'))
            assert loaded() == first
        (path := FOLDER / "log.inter").write_text(path.read_text().replace("\ti0\t", "\tx0\t"))
        assert "x0" in loaded()[1]["item_tokens"] and len(list((FOLDER / "log.arrays").iterdir())) == 1


@pytest.mark.parametrize("model", ["ItemKNN", "EASE", "PCTM", "PersonalPop", "Trending", "RecentPop"])
def test_counts_give_the_same_scores(model):
    options = SERVED | {"candidates": "all"}
    whole = recbole_ext.train(model, "log", "whole", options)
    with large():
        shards = recbole_ext.train(model, "log", "shards", options)
        lists = recbole_ext.load("shards").recommend_users(as_frame=True)
    assert shards["test"] == pytest.approx(whole["test"], abs=2e-3) and shards["counts"] == whole["counts"]
    expected = recbole_ext.load("whole").recommend_users(as_frame=True)
    assert lists["user"].equals(expected["user"]) and np.allclose(lists["score"], expected["score"], atol=1e-4)


def test_data_show_says_the_same():
    whole = recx_json("data", "show", "log", "--user", "é3")
    with large():
        sampled = {key: whole[key] for key in ("tied_timestamps", "notes")}
        assert recx_json("data", "show", "log", "--user", "é3") | sampled == whole


@pytest.mark.parametrize("options", [{}, SERVED, {"train_mode": "prefix"}, SERVED | {"train_days": 2}])
def test_an_epoch_has_each_target_once(options):
    def pairs_of(data, events):
        return zip(data.users_of(events).tolist(), data.items[events].tolist(), strict=True)

    with large():
        data = load_dataset(settings := settings_for("log", **QUICK | options))
        trainer, found = Trainer(recbole_ext.tasks.task_of("SASRec").settled(settings, data), data, CPU), []
        for share in (x for stage in range(trainer.epochs.stages) for x in trainer.epochs.steps(1, stage, None)):
            batch = make_batch(share.data, share.windows, CPU, one_pass=trainer.one_pass)
            rows = batch.rows if batch.target_rows is None else batch.rows[batch.target_rows]
            found += zip(batch.users[rows].tolist(), batch.targets.tolist(), strict=True)
        taught = with_recent_targets(data, options.get("train_days"))
        assert trainer.epochs.stages > 5 and sorted(found) == sorted(pairs_of(data, taught.targets(Split.TRAIN)))


class Killed(BaseException):
    pass


class KillAt(Progress):
    def __init__(self, text):
        self._text = text

    def note(self, text):
        if text.startswith(self._text):
            raise Killed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"), [(100, SERVED | {"weight_average": 0.9, "softmax_samples": 9}), (10**6, {})]
)
def test_a_run_that_is_killed_in_an_epoch_serves_and_resumes_exactly(size, options, monkeypatch):
    monkeypatch.setattr(mapped, "LARGE", size)
    monkeypatch.setattr(sparse_table, "_FROM_ITEMS", 0)
    settings = QUICK | options | {"checkpoint_steps": 4, "dropout_prob": 0.3}
    whole = recbole_ext.train("STARRec", "log", "whole", settings)
    with pytest.raises(Killed):
        recbole_ext.train("STARRec", "log", "killed", settings, progress=KillAt("Epoch 1, step 8"))
    assert len(recbole_ext.load("killed").recommend(["i1"])) == 10
    with pytest.raises(Killed):
        recbole_ext.resume("killed", progress=KillAt("Epoch 2, step 12"))
    refused("bad_setting", "train", "--resume", "killed", "--set", "epochs=1")
    resumed = recbole_ext.resume("killed", progress=(progress := Recorder()))
    assert next(note for note in progress.notes if note.startswith("Epoch")).startswith("Epoch 2, step 16")
    assert without_timing(resumed) == without_timing(whole)
    torch.testing.assert_close(*(load_file(f"{x}/last.safetensors") for x in ("killed", "whole")), atol=0, rtol=0)


def test_runs_share_their_arrays_and_outlive_the_data_set():
    with large():
        results = [recbole_ext.train("SASRec", "log", name, QUICK | {"epochs": 1}) for name in "ab"]
    linked = [path.name for path in Path("a").glob("events-*.npy") if path.samefile(Path("b", path.name))]
    assert len(linked) >= 3
    shutil.rmtree(FOLDER)
    Path("a").rename("moved")
    run = recbole_ext.load("moved")
    assert run.evaluate()["test"] == results[0]["test"] and len(dict(run.recommend_users(["é3"]))["é3"]) == 10
    Path("moved", linked[0]).unlink()
    refused("damaged", "evaluate", "moved")


def test_only_a_huge_evaluation_is_sampled_and_its_protocol_says_so(monkeypatch):
    assert "test_cases" not in recbole_ext.train("Pop", "log", "all")["protocol"]
    monkeypatch.setitem(protocols._SAMPLES, Split.TEST, ("test_cases", "test", 10, 500))
    result = recbole_ext.train("Pop", "log", "some")
    assert result["protocol"]["test_cases"] == result["counts"]["test_cases"] == 10
    assert "test_cases" not in result["valid_protocol"]
    assert recbole_ext.load("some").evaluate({"test_cases": None})["test"] == recbole_ext.load("all").evaluate()["test"]


def test_a_larger_catalogue_gets_more_negatives():
    sizes = 12_000, 100_000, 10**6, 10**7
    assert [softmax_samples("sampled", size) for size in sizes] == [2048, 2048, 8192, 32768]
    assert [softmax_samples("auto", size) for size in sizes] == [None, None, 8192, 32768]
