"""Lets a RecBole script use recx's models by name."""

from pathlib import Path
from typing import Any

from recbole.trainer import Trainer
from torch import Tensor

from recbole_ext import compat, registry
from recbole_ext.config import properties
from recbole_ext.next_item.training.step import choose_weight, gradients
from recbole_ext.runs.checkpoint import load_weights, save_weights, snapshot
from recbole_ext.tasks import task_of

# How RecBole is told to score clicks. Its trainer knows no clients, so it trains one model on all the data.
_LABELLED = {
    "metrics": ["AUC", "LogLoss"],
    "eval_args": {"split": {"LS": "valid_and_test"}, "order": "TO", "mode": "labeled"},
    "train_neg_sample_args": None,
    "load_col": None,
}


class SafeTrainer(Trainer):
    """RecBole's trainer, saving weights as safetensors. Current PyTorch refuses its pickled checkpoints."""

    def __init__(self, config: Any, model: Any) -> None:
        super().__init__(config, model)
        self.saved_model_file: str = str(Path(self.saved_model_file).with_suffix(".safetensors"))

    def _save_checkpoint(self, epoch: int, verbose: bool = True, **options: Any) -> None:
        if self.config["single_spec"] or self.config["local_rank"] == 0:
            save_weights(Path(options.get("saved_model_file", self.saved_model_file)), snapshot(self.model))

    def resume_checkpoint(self, resume_file: Any) -> None:
        """Loads the weights only. `recx train --resume` is the exact way to resume."""
        self.logger.warning("Resuming from weights only: the optimiser and the epoch count start afresh.")
        load_weights(Path(resume_file), self.model)

    def evaluate(
        self, eval_data: Any, load_best_model: bool = True, model_file: Any = None, show_progress: bool = False
    ) -> Any:
        if eval_data and load_best_model:
            load_weights(Path(model_file or self.saved_model_file), self.model)
        return super().evaluate(eval_data, load_best_model=False, show_progress=show_progress)


class ParetoTrainer(SafeTrainer):
    """RecBole's loop wants one loss to differentiate, so here the Pareto step costs one more backward pass."""

    def _train_epoch(self, train_data: Any, epoch_idx: int, loss_func: Any = None, show_progress: bool = False) -> Any:
        self.model.start_epoch(epoch_idx + 1)
        return super()._train_epoch(train_data, epoch_idx, loss_func or self._weighted_loss, show_progress)

    def _weighted_loss(self, interaction: Any) -> Tensor:
        loss = self.model.batch_loss(self.model.pack(interaction))
        if loss.penalty is None:
            return loss.total
        main, penalty = (gradients(part, self.model, keep_graph=True) for part in (loss.total, loss.penalty))
        return loss.total + choose_weight(loss, main, penalty, self.config)["penalty_weight"] * loss.penalty


def register() -> None:
    """Teach RecBole's `Config`, `get_model` and `get_trainer` recx's models, and repair its data loading.

    A name that RecBole has, such as SASRec, goes on meaning RecBole's own class. To get recx's, put
    `Recx` in front: RecxSASRec.
    """
    for entry in registry.MODELS + registry.CLICK_MODELS:
        taken = (properties.recbole_folder() / "properties" / "model" / f"{entry.name}.yaml").exists()
        defaults = task_of(entry.name).model_defaults(entry) | (_LABELLED if entry in registry.CLICK_MODELS else {})
        trainer = ParetoTrainer if "penalty_weight" in defaults else SafeTrainer
        compat.add_model(f"Recx{entry.name}" if taken else entry.name, entry.load(), trainer, defaults)
