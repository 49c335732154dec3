"""Masked-autoencoder pre-training. It reads no labels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.errors import Mismatch, NotFinite
from recbole_ext.progress import Progress
from recbole_ext.sensing.data.loading import load_samples
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.models.transformer import NORM_EPS, Block, Transformer, initialise
from recbole_ext.sensing.settings import HOLDOUTS, SensingSettings

_DECODER_KERNELS = 3, 7, 7, 15
_DROPOUT = 0.1


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """(B, Z, W) and (B, n) to (B, n, W)."""
    return x.take_along_dim(index[..., None], dim=1)


class MaskedAutoencoder(nn.Module):
    """The network as an encoder of the visible patches, and a decoder that fills in the hidden ones."""

    def __init__(self, network: Transformer, settings: SensingSettings) -> None:
        super().__init__()
        width, patches = settings["hidden_size"], network.patches
        self.hidden = min(patches.count - 1, max(1, int(settings["mask_ratio"] * patches.count)))
        blocks = (Block(settings, None if patches.is_image else kernel, 0.0) for kernel in _DECODER_KERNELS)
        self.decoder = nn.Sequential(nn.Linear(width, width), *blocks, nn.LayerNorm(width, eps=NORM_EPS))
        self.output = nn.Linear(width, patches.values)
        self.mask_patch = nn.Parameter(0.05 * torch.randn(patches.values))
        initialise(self)
        self.network = network

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The predictions and the true values of some random patches, (B, hidden, P) each."""
        patches, cut = self.network.patches, self.network.patches.cut(self.network.inputs(x))
        order = torch.rand(cut.shape[:2], device=x.device).argsort(1)
        hidden, shown = order[:, : self.hidden], order[:, self.hidden :].sort(1).values
        encoded = self.network.norm(self.network.blocks(patches.embed(_rows(cut, shown)) + patches.positions[shown]))
        masks = patches.embed(self.mask_patch) + patches.positions[hidden]
        original_order = torch.cat([shown, hidden], 1).argsort(1)
        tokens = _rows(torch.cat([encoded + patches.positions[shown], masks], 1), original_order)
        return self.output(_rows(self.decoder(tokens), hidden)), _rows(cut, hidden)


def _unlabelled(data: Samples, settings: SensingSettings, progress: Progress) -> Samples:
    """The run's own samples, or those of `pretrain_dataset` normalised with the run's statistics."""
    if settings["pretrain_dataset"] in (None, settings["dataset"]) and not settings["flower_address"]:
        return data
    changes: Any = dict.fromkeys(HOLDOUTS) | {"dataset": settings["pretrain_dataset"]}
    other = load_samples(settings | changes, progress)
    if other.shape != data.shape:
        raise Mismatch(f"pretrain_dataset has samples of shape {other.shape}, and these have {data.shape}.")
    return replace(other, classes=data.classes, mean=data.mean, deviation=data.deviation)


def pretrain(network: Transformer, data: Samples, settings: SensingSettings, progress: Progress) -> list[float]:
    """Trains the encoder and its banks on training samples. Returns each epoch's loss."""
    data = _unlabelled(data, settings, progress)
    device, light = network.device, settings | {"dropout_prob": _DROPOUT, "drop_path": _DROPOUT}
    learner = Transformer(light, data, network.alignment_layer)
    learner.load_state_dict(network.state_dict())
    model = MaskedAutoencoder(learner, light).to(device).train()
    optimizer = torch.optim.Adam(model.parameters(), settings["pretrain_learning_rate"], fused=True)
    rows, losses = torch.from_numpy(data.training_rows()), []
    for epoch in range(1, settings["pretrain_epochs"] + 1):
        total = torch.zeros((), device=device)
        for batch in rows[torch.randperm(len(rows))].split(settings["train_batch_size"]):
            loss = F.mse_loss(*model(torch.from_numpy(data.normalised(data.x[batch.numpy()])).to(device)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(batch)
        if not total.isfinite():
            raise NotFinite("The pre-training loss became NaN or infinite. Try a lower pretrain_learning_rate.")
        for alp in learner.alps:
            alp.global_bank.copy_(alp.local_bank)
        losses.append(total.item() / len(rows))
        progress.note(f"Pre-training epoch {epoch}: loss {losses[-1]:.4f}")
    network.load_state_dict(learner.state_dict())
    return losses
