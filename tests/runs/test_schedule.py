from pathlib import Path

import pytest
import safetensors.torch
import torch

import recbole_ext
from recbole_ext.runs.trackers import Trackers
from tests.sensing.support import TINY, waves, write_samples
from tests.support import SMALL, raises, refused, without_timing


@pytest.mark.slow
def test_the_last_round_is_validated_and_a_longer_run_equals_one_that_was_always_long():
    write_samples(waves(subjects=2, positions=1))
    options = TINY | {"eval_step": 2, "valid_share": 0.3}
    short = recbole_ext.train("FedAli", "waves", "cut", options | {"rounds": 3})
    assert [bool(entry["valid"]) for entry in short["history"]] == [False, True, True]
    whole = recbole_ext.train("FedAli", "waves", "whole", options | {"rounds": 5})
    assert without_timing(recbole_ext.resume("cut", {"rounds": 5})) == without_timing(whole)


@pytest.mark.slow
@pytest.mark.parametrize("average", [0, 0.5])
def test_the_last_epoch_can_be_the_best_wherever_the_run_ends(cycle, average, monkeypatch):
    options = SMALL | {"eval_step": 2, "learning_rate": 0.01, "weight_average": average}

    def train(folder, epochs):
        return without_timing(recbole_ext.train("GRU4Rec", cycle, folder, options | {"epochs": epochs}))

    def interrupt(self, entry):
        if entry["step"] == 3:
            raise KeyboardInterrupt

    three = train("three", 3)
    assert three["best_step"] == 3 and recbole_ext.load("three").evaluate(valid=True)["valid"] == three["valid"]
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Trackers, "step", interrupt)
        train("shortened", 9)
    with raises("bad_setting", invalid=["epochs"]):
        recbole_ext.resume("shortened", {"epochs": 2})
    assert without_timing(recbole_ext.resume("shortened", {"epochs": 3})) == three
    assert without_timing(recbole_ext.resume("three", {"epochs": 5})) == train("five", 5)
    torch.testing.assert_close(*(safetensors.torch.load_file(f"{run}/best.safetensors") for run in ("three", "five")))


def test_a_full_disk_under_tensorboard_is_one_message(cycle):
    resource = pytest.importorskip("resource")
    recbole_ext.train("Pop", cycle, "run", {"epochs": 1, "stopping_step": 0, "topk": list(range(1, 11))})
    limits, step = resource.getrlimit(resource.RLIMIT_FSIZE), Trackers.step

    def without_room(self, entry):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            step(self, entry)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(Trackers, "step", without_room)
        messages = refused("write_failed", "train", "--resume", "run", "--set", "epochs=3")
    assert messages.count("Error") == 1 and "log_tensorboard" in messages and "Traceback" not in messages
    assert len(recbole_ext.resume("run")["history"]) == 3 and Path("run/result.json").exists()
