"""Every shipped study names data that a user can get, and each of its variants takes a step on stand-in data."""

import numpy as np
import pytest

from recbole_ext import registry
from recbole_ext.config.properties import files_in
from recbole_ext.data import catalogue
from recbole_ext.data.catalogue import built_in
from recbole_ext.federated.job import local_federation
from recbole_ext.federated.task import FederatedTask
from recbole_ext.next_item.text import TextEncoder
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.progress import SILENT
from recbole_ext.runs.lifecycle import create_run, train_new_run
from recbole_ext.studies.plan import plan
from recbole_ext.tasks import task_of
from tests.sensing import support as sensing
from tests.support import CPU, Recorder, cycles, write_file

SMALL = {"hidden_size": 24, "inner_size": 16, "head_size": 16, "d_state": 4, "prototypes": 4, "n_clients": 3}
SMALL |= {"local_epochs": 1, "min_client_samples": 10, "tensorboard": False, "ease_items": 64, "uniform_negatives": 4}
SMALL |= {"ridge_kernels": 16}
SHORTLISTS = {"shortlist-next-item": "ml-1m", "shortlist-sensing": "dsads", "shortlist-clicks": "kuaisar-r"}
BY_HAND = "kuairand-1k-music"  # docs/results.md says how to prepare it.


def write_stand_in(name, entry):
    """With the columns that the real data set has."""
    if entry.format in ("cifar10", "cifar100"):
        labels = np.arange(150) % 3
        images = np.random.default_rng(0).integers(255, size=(150, 8, 8, 3), dtype=np.uint8)
        sensing.write_samples({"x": images, "y": labels, "classes": np.array(["a", "b", "c"])}, name)
    elif entry.format not in ("amazon", "movielens", "kuairand", "kuaisar", "table"):
        positions = np.array(["torso", "left_arm", "left_leg"])
        arrays = sensing.waves(subjects=8, positions=3, each=10) | {"positions": positions}
        sensing.write_samples(arrays, name)
    else:
        has_domains = "domain" in entry.columns or entry.format == "kuaisar" or name == "amazon-food-home"
        extra = {"label:float": ["0", "1"]} if "kuai" in name else {}
        extra |= {"domain:token": ["recommendation", "search", "search"]} if has_domains else {}
        extra |= {"domain:token": ["9", "9", "4"]} if name == BY_HAND else {}
        extra |= {"music_type:token": ["9", "9", "4"]} if entry.format == "kuairand" else {}
        rows = ["\t".join(["user_id:token", "item_id:token", "timestamp:float", *extra])]
        for user, items in enumerate(cycles(users=8)):
            for time, item in enumerate((items * 7)[: 32 + user]):
                cells = (values[(user + time) % len(values)] for values in extra.values())
                rows.append("\t".join([f"u{user}", f"i{item}", str(10**9 + 9000 * time), *cells]))
        write_file(name, "\n".join(rows))
        write_file(name, "item_id:token\ttitle:token\n" + "".join(f"i{item}\tt{item}\n" for item in range(21)), "item")
        if name == BY_HAND:
            parts = enumerate(["train", "train", "valid", "test"] * 2)
            write_file(name, "user_id:token\tpart:token\n" + "".join(f"u{n}\t{part}\n" for n, part in parts), "user")


@pytest.mark.slow
@pytest.mark.parametrize("name", files_in("study"))
def test_a_shipped_study_can_be_run(name, monkeypatch):
    folder, jobs = plan(
        name, None, [], {"datasets": [SHORTLISTS[name]]} if name in SHORTLISTS else {}, told := Recorder()
    )
    assert not told.warnings
    assert len(folder.seeds) >= 3 and len({job.folder for job in jobs}) == len(jobs)
    datasets, entries = {job.settings["dataset"] for job in jobs}, catalogue.entries()
    assert datasets <= {*entries, *built_in(), BY_HAND}
    for dataset in datasets:
        write_stand_in(dataset, entries.get(dataset, entries["ml-1m"]))
    monkeypatch.setattr(TextEncoder, "revision", lambda self: "stand-in")
    monkeypatch.setattr(
        TextEncoder, "encode", lambda self, texts, _: np.random.default_rng(0).normal(size=(len(texts), 6))
    )
    # Each variant runs on one of the data sets, in turn.
    labels = list(folder.datasets)
    chosen = {
        folder.run_folder(labels[n % len(labels)], variant, folder.seeds[0])
        for n, variant in enumerate(folder.variants)
    }
    for job in (job for job in jobs if job.folder in chosen):
        settings = job.settings | {key: value for key, value in SMALL.items() if job.settings.get(key)}
        task = task_of(settings["model"])
        settings = task.settled(settings, data := task.load_data(settings, SILENT))
        if isinstance(task, FederatedTask):
            entry = local_federation(settings, data, CPU).train_round(1)
        elif registry.find(settings["model"]).counting:
            entry = {"loss": train_new_run(create_run(settings, job.folder), SILENT)["test"]["ndcg@10"]}
        else:
            entry = Trainer(settings, data, CPU).train_epoch(1)
        assert np.isfinite(entry.get("ridge_penalty", entry["loss"])), job.title
