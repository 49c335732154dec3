from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

import recbole_ext
from recbole_ext.errors import ProcessFailed
from recbole_ext.federated import job
from tests.sensing.support import TINY, waves, write_samples
from tests.support import Recorder

OPTIONS = TINY | {"valid_share": 0.3, "rounds": 3, "client_dropout": 0.1}


def workers():
    return [child for child in psutil.Process().children() if "LokyProcess" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_workers_give_the_weights_and_scores_of_one_process_and_a_dead_one_gets_a_message(module, monkeypatch):
    module("from recbole_ext.models import FedAli\nclass Mine(FedAli): pass")
    write_samples(waves(subjects=5))
    alone = recbole_ext.train("mine:Mine", "waves", "alone", OPTIONS)
    monkeypatch.setattr(job, "worker_count", lambda *arguments: 2)
    together = recbole_ext.train("mine:Mine", "waves", "together", OPTIONS)
    assert all(together[key] == alone[key] for key in ("test", "test_sinkhorn", "test_last_round")) and not workers()
    torch.testing.assert_close(
        *(safetensors.torch.load_file(Path(run, "last.safetensors")) for run in ("alone", "together"))
    )

    class Killer(Recorder):
        def step(self, entry):
            for worker in workers():
                with suppress(psutil.Error):
                    worker.kill()

    with pytest.raises(ProcessFailed, match="A worker process ended"):
        recbole_ext.resume("together", {"rounds": 50}, progress=Killer())
