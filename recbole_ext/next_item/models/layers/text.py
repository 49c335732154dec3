"""Frozen item text, projected to a model's width."""

import torch
from torch import Tensor, nn


class TextProjection(nn.Module):
    """A learned linear map from frozen text vectors to the model's width."""

    text: Tensor

    def __init__(self, text: Tensor, width: int, learning_rate: float | None) -> None:
        """`text` is (items, W), with zeros for padding and missing text. A run stores it with its data."""
        super().__init__()
        self.register_buffer("text", text, persistent=False)
        self.linear = nn.Linear(text.shape[1], width, bias=False)
        self.own_learning_rate = learning_rate

    def forward(self, items: Tensor | None = None) -> Tensor:
        """(T) to (T, D), or all items to (items, D)."""
        return self.linear(self.text if items is None else self.text.index_select(0, items))


class TextInItems(TextProjection):
    """Item vector = id vector + scale x projected text, for inputs and candidates alike.

    Training hides some id vectors at each step, so that text alone learns to stand for an item.
    """

    def __init__(self, text: Tensor, width: int, learning_rate: float | None, scale: float, id_dropout: float) -> None:
        super().__init__(text, width, learning_rate)
        self.scale, self.id_dropout = scale, id_dropout

    def add_to(self, ids: Tensor, items: Tensor | None = None) -> Tensor:
        """`ids` are the id vectors of `items`, or of all items."""
        if self.training and self.id_dropout:
            ids = ids * (torch.rand(len(ids), 1, device=ids.device) >= self.id_dropout)
        return torch.add(ids, self(items), alpha=self.scale)


class TextGate(nn.Module):
    """alpha x text + beta x state (the M2Rec paper's Eq. 16). Both start at 1/2."""

    def __init__(self, width: int, kind: str) -> None:
        """`kind` is scalar, fixed, or position, in which each position moves the two by its own content."""
        super().__init__()
        self.weights = nn.Parameter(torch.full((2,), 0.5), requires_grad=kind != "fixed")
        self.by_position = nn.Linear(2 * width, 2, bias=False) if kind == "position" else None

    def forward(self, text: Tensor, state: Tensor) -> Tensor:
        """(M, D) twice to (M, D)."""
        weights: Tensor = self.weights
        if self.by_position:
            weights = weights * 2 * self.by_position(torch.cat([text, state], dim=-1)).sigmoid()
        return weights[..., :1] * text + weights[..., 1:] * state
