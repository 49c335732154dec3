"""M2Rec (arXiv 2505.04445): Mamba4Rec with a Fourier filter, frozen item text and a gate.

This follows the paper. The authors' code has none of the three in working form; see properties/model/M2Rec.yaml.
Each filter maps the convolved signal (T, E) to (T, E).
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.config.kinds import ONE_OR_MORE, Needs, Number, Positive, Unless, one_of
from recbole_ext.errors import BadArgument, BadSetting
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.inputs import TextGate, TextProjection, has_times, text_of
from recbole_ext.next_item.models.interface import Loss
from recbole_ext.next_item.models.mamba import Mamba
from recbole_ext.next_item.models.mamba4rec import Mamba4Rec
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.convolution import causal_convolution, circular_convolution
from recbole_ext.ops.layers import pick
from recbole_ext.ops.precision import in_float32
from recbole_ext.ops.scan import selective_scan

_DAY = 86_400
_INSTANT = 1e-8  # Days. The scan weighs its input by the step, so a step cannot be 0.
_GAP_BUCKETS = 32  # Powers of two of seconds. One more stands for the first position.


class FilterSettings(NextItemSettings):
    """The settings of the filter inside Mamba."""

    filter_mode: Annotated[str, one_of("causal", "circular", "channel", "time", "none")]
    filter_cutoff: Annotated[Number, Field(ge=0, le=0.5), Unless("filter_mode", "time", "none")]
    time_periods: Annotated[list[Positive], ONE_OR_MORE, Needs("filter_mode", "time")]
    scan_norm: Annotated[bool, Unless("filter_mode", "channel")]


class FourierFilter(nn.Module):
    """Learned complex weights on the low frequencies along positions (the paper's Eqs. 11 to 15).

    The circular form is the paper's, and mixes later items into earlier positions. The causal form uses the same
    kernel without wrapping round, and adds the signal back so that the latest item is not blurred.
    """

    def __init__(self, channels: int, length: int, cutoff: float, circular: bool) -> None:
        super().__init__()
        self.length, self.circular = length, circular
        shape = (math.floor(cutoff * length + 1e-9) + 1, channels, 2)  # Real and imaginary parts of the kept bins.
        initial = torch.tensor([1.0, 0.0]).expand(shape).clone() if circular else 0.02 * torch.randn(shape)
        self.weight = nn.Parameter(initial)

    def kernel(self) -> Tensor:
        """(L, E)."""
        if torch.jit.is_tracing():  # ONNX has no complex numbers, so this becomes a constant.
            bins = self.weight.detach().numpy() @ np.array([1, 1j])
            return torch.from_numpy(np.fft.irfft(bins, self.length, axis=0).astype(np.float32))
        return torch.fft.irfft(torch.view_as_complex(self.weight), self.length, dim=0)

    def forward(self, signal: Tensor, batch: Batch) -> Tensor:
        if self.circular:
            return circular_convolution(signal, self.kernel(), batch.layout)
        return signal + causal_convolution(signal, self.kernel(), batch.layout)


def gaps_in_seconds(batch: Batch) -> np.ndarray:
    """(T) float64 time since the previous token; 0 at the start of a sequence."""
    if batch.seconds is None:
        raise BadArgument("This model reads when each event happened, so a history needs its times. See --times.")
    gaps = np.diff(batch.seconds, prepend=0).clip(min=0)
    gaps[batch.layout.offsets[:-1]] = 0
    return gaps


class TimeFilter(nn.Module):
    """A damped Fourier sum in real time, added to the signal. With g = time_t - time_s, for each period k:

        Re(W_k · Σ_{s<=t} exp(-g/decay_k + 2πi·g/period_k) · c_s) / Σ_{s<=t} exp(-g/decay_k)

    The phase factors into one part for t and one for s, which leaves real sums that only decay: a scan.
    """

    no_weight_decay = ("log_decay",)

    def __init__(self, channels: int, periods: list[float]) -> None:
        super().__init__()
        self.periods = np.array(periods)  # Days.
        self.log_decay = nn.Parameter(torch.tensor(4 * self.periods, dtype=torch.float32).log())
        self.weight = nn.Parameter(0.02 * torch.randn(2, len(periods), channels))  # Real and imaginary parts.

    @in_float32
    def forward(self, signal: Tensor, batch: Batch) -> Tensor:
        layout, gaps = batch.layout, gaps_in_seconds(batch) / _DAY
        assert batch.seconds is not None
        elapsed = batch.seconds - np.repeat(batch.seconds[layout.offsets[:-1]], layout.lengths)
        phase = 2 * np.pi * (elapsed[:, None, None] / (_DAY * self.periods[:, None]) % 1)  # (T, periods, 1)
        exact = np.float64 if signal.dtype == torch.float64 else np.float32  # Not every device has float64.
        cos, sin = (layout.tensor(wave(phase).astype(exact)) for wave in (np.cos, np.sin))
        terms = torch.cat([cos * signal[:, None], sin * signal[:, None], torch.ones_like(cos)], dim=-1)

        step = layout.tensor(np.maximum(gaps, _INSTANT).astype(exact))[:, None]
        rates = -torch.exp(-self.log_decay).repeat_interleave(terms.shape[-1])[:, None]
        flat, ones = terms.flatten(1), torch.ones_like(step)
        sums = selective_scan(flat / step, step.expand_as(flat), rates, ones, ones, layout).view_as(terms)
        of_cos, of_sin, total = sums.split([signal.shape[1], signal.shape[1], 1], dim=-1)
        real, imaginary = cos * of_cos + sin * of_sin, sin * of_cos - cos * of_sin
        return signal + ((self.weight[0] * real - self.weight[1] * imaginary) / total).sum(1)


def channel_low_pass(channels: int, cutoff: float) -> Tensor:
    """(E, E) the released code's filter as a matrix: keep the first and last q bins across channels."""
    kept, bins = int(cutoff * channels), torch.arange(channels)
    mask = (bins < kept) | (bins >= channels - kept)
    return torch.fft.ifft(torch.fft.fft(torch.eye(channels, dtype=torch.float64)) * mask).real.float()


class FilteredMamba(Mamba):
    """Mamba with a filter after its convolution, and a norm after its scan."""

    low_pass: Tensor | None

    def __init__(self, config: FilterSettings) -> None:
        super().__init__(config)
        mode, cutoff, channels = config["filter_mode"], config["filter_cutoff"], len(self.D)
        self.filter: nn.Module | None = None
        if mode in ("causal", "circular"):
            self.filter = FourierFilter(channels, config["MAX_ITEM_LIST_LENGTH"], cutoff, mode == "circular")
        elif mode == "time":
            self.filter = TimeFilter(channels, config["time_periods"])
        self.register_buffer("low_pass", channel_low_pass(channels, cutoff) if mode == "channel" else None, False)
        normed = config["scan_norm"] and mode != "channel"  # The released code has no such norm.
        self.scan_norm = nn.LayerNorm(channels, eps=config["layer_norm_eps"]) if normed else nn.Identity()

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        signal, gate = self.in_proj(x).chunk(2, dim=-1)
        signal = self.convolve(signal, batch.layout)
        u = F.silu(self.filter(signal, batch) if self.filter else signal)
        dt_weight = self.dt_proj.weight if self.low_pass is None else self.low_pass @ self.dt_proj.weight
        return self.out_proj(self.scan_norm(self.scan(u, dt_weight, batch.layout)) * F.silu(gate))


class M2RecSettings(FilterSettings):
    """properties/model/M2Rec.yaml describes each of these."""

    text_in_items: Annotated[bool, Needs("use_text")]
    text_fusion: Annotated[str, one_of("output", "input", "none"), Needs("use_text")]
    text_gate: Annotated[str, one_of("scalar", "position", "fixed"), Needs("use_text"), Unless("text_fusion", "none")]


class M2Rec(Mamba4Rec):
    """Mamba4Rec with a filter in each Mamba block, and a gate that mixes in item text."""

    Settings = M2RecSettings

    @staticmethod
    def check_settings(settings: M2RecSettings) -> Iterator[str]:
        if settings["use_text"] and settings["text_fusion"] == "none" and not settings["text_in_items"]:
            yield "with text_fusion none and text_in_items false, nothing reads the text. Set use_text false"

    def __init__(self, config: M2RecSettings, dataset: Any) -> None:
        self.text_in_items = config["text_in_items"]
        super().__init__(config, dataset)
        width, mode, std = config["hidden_size"], config["filter_mode"], config["initializer_range"]
        self.causal = mode != "circular"
        self.needs_times = mode == "time"
        if self.needs_times and not has_times(config, dataset):
            raise BadSetting(f"filter_mode time needs timestamps, and {config['dataset']} has none.")
        self.gap_embedding = nn.Embedding(_GAP_BUCKETS + 1, width) if self.needs_times else None
        self.fusion = config["text_fusion"] if config["use_text"] else "none"
        if self.fusion != "none":
            self.text_branch = TextProjection(text_of(config, dataset), width, config["text_learning_rate"])
            self.gate = TextGate(width, config["text_gate"])
        self.initialise(std, config["mamba_init"])

    def mixer(self, config: M2RecSettings) -> nn.Module:
        return FilteredMamba(config)

    def _text(self, batch: Batch, at: Tensor | None = None) -> Tensor:
        """(T, D), or (M, D) at the given tokens."""
        if batch.baskets is None:
            return self.text_branch(pick(batch.items, at))
        return pick(batch.baskets.pool(self.text_branch(batch.baskets.items)), at)

    def encode(self, batch: Batch) -> Tensor:
        x = self.embed_batch(batch)
        if self.fusion == "input":
            x = self.gate(self._text(batch), x)
        if self.gap_embedding:
            buckets = np.minimum(np.log2(1 + gaps_in_seconds(batch)).astype(np.int64), _GAP_BUCKETS - 1)
            buckets[batch.layout.offsets[:-1]] = _GAP_BUCKETS
            x = x + self.gap_embedding(batch.layout.tensor(buckets))
        states = self.run_layers(x, batch)
        return self.gate(self._text(batch, batch.at), states) if self.fusion == "output" else states

    def batch_loss(self, batch: Batch) -> Loss:
        loss = super().batch_loss(batch)
        return loss if self.fusion == "none" else Loss(loss.total, {"text_gate": self.gate.weights.clone()})
