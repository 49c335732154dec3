"""Takes a run from wherever it stands to its result. A new run and a resumed one are the same here."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from recbole_ext import distributed
from recbole_ext.config.settings import Settings
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.data.loading import load_dataset
from recbole_ext.files import write_atomically, write_json
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import Protocol, table_protocols
from recbole_ext.next_item.models.build import build_model, choose_device
from recbole_ext.next_item.results import ranks_csv, summary
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.progress import Progress
from recbole_ext.runs import memory
from recbole_ext.runs.checkpoint import save_weights
from recbole_ext.runs.folder import Run, reading
from recbole_ext.sensing.samples import Samples


@contextmanager
def _repeatable(threads: int, deterministic: bool) -> Iterator[None]:
    """Sums are split by thread, so a resumed run rounds the same only with as many threads as before."""
    previous = torch.get_num_threads(), torch.get_deterministic_debug_mode()
    options: Any = torch.utils.deterministic
    filled, options.fill_uninitialized_memory = options.fill_uninitialized_memory, False
    torch.set_num_threads(threads)
    if deterministic:
        torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_num_threads(previous[0])
        torch.set_deterministic_debug_mode(previous[1])
        options.fill_uninitialized_memory = filled


@contextmanager
def _training(run: Run, settings: Settings, threads: int, device: torch.device, is_new: bool) -> Iterator[None]:
    """A new run that finds no memory for its first steps gives up its data, and so is removed like any refused one."""
    try:
        with memory.allocating(settings), _repeatable(threads, settings["reproducibility"] and device.type == "cpu"):
            yield
    except memory.TooLarge:
        untrained = not (run.last_file.exists() or run.pretrained_file.exists())
        if is_new and untrained and distributed.size() == 1:
            for file in (run.manifest_file, run.vocabulary_file, run.events_file):
                file.unlink()
        raise


def data_of(run: Run, settings: Settings, progress: Progress) -> Dataset:
    return distributed.on_rank_zero(
        lambda: run.data() if run.manifest_file.exists() else load_dataset(settings, progress)
    )


def begin(
    run: Run, data: Dataset | Samples, settings: Settings, device: torch.device, validates: bool, progress: Progress
) -> AbstractContextManager[None]:
    """Store the data, now that nothing has refused it. Returns the context to train in."""

    def store() -> int:
        """Returns the run's threads. They are a machine's, so another number of ranks divides the same total."""
        if not run.manifest_file.exists():
            run.save_data(data, torch.get_num_threads() * distributed.local_size())
        with reading(run.manifest_file):
            return int(run.manifest()["threads"])

    is_new = not run.manifest_file.exists()
    threads = max(1, distributed.on_rank_zero(store) // distributed.local_size())
    for note in data.notes():
        progress.note(note)
    if not validates:
        progress.warn("Nothing is validated, so training runs to its end and keeps the last weights.")
    return _training(run, settings, threads, device, is_new)


def complete(run: Run, settings: Settings, progress: Progress) -> dict[str, Any]:
    with distributed.synchronised_errors():
        device = choose_device(settings)
    data = data_of(run, settings, progress)
    with distributed.synchronised_errors():  # So that rank 0 lives to remove the folder of a run that is refused.
        with memory.building(lambda chosen: build_model(chosen, data, torch.device("cpu")), settings, device):
            trainer = Trainer(settings, data, device, progress)
        memory.check_batches(trainer)
    if samples := trainer.model.softmax_samples:
        progress.note(f"Training uses a sampled softmax of about {samples:,} items. Ranking is not sampled by this.")
    with begin(run, data, settings, device, trainer.validates, progress):
        state = trainer.fit(run.last_file, run.best_file)
        # A crash may have come between the two files.
        distributed.on_rank_zero(lambda: save_weights(run.best_file, state.best_weights))
        outcomes = evaluate(trainer.model, data, Part.TEST, table_protocols(settings), settings, device, progress)
        [valid] = evaluate(trainer.model, data, Part.VALID, [Protocol.of(settings, "valid")], settings, device)
        distributed.on_rank_zero(lambda: write_atomically(run.ranks_file, ranks_csv(data, outcomes)))
        if settings["refit"]:
            progress.note(f"Training again on all events, for {state.best_epoch} epochs.")
            again = Trainer(settings | {"epochs": state.best_epoch}, data.all_for_training(), device, progress)
            weights = again.fit(run.refit_last_file).best_weights
            distributed.on_rank_zero(lambda: save_weights(run.refit_file, weights))
        result = summary(trainer, state, valid, outcomes)
    distributed.on_rank_zero(lambda: write_json(run.result_file, result))
    return distributed.on_rank_zero(lambda: result)  # Times and memory differ between ranks.
