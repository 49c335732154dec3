"""What every classifier of windows (B, T, C) or images (B, H, W, C) has: its inputs, an encoder and a head."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from recbole_ext.errors import BadModel
from recbole_ext.ops.layers import FeedForward
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.models.alp import ALP
from recbole_ext.sensing.settings import SensingSettings
from recbole_ext.user_models import importing

AlpOfBlock = Callable[[int, int], ALP | None]  # From a block's index and its width.
_GAIN = 20  # Deviations above a twentieth of a standard deviation are compressed.


def no_alp(block: int, width: int) -> None:
    return None


class Inputs(nn.Module):
    """Adds channels to standardised windows. Images stay as they are.

    If the channels come in threes, each three are taken for a sensor's axes, and the length of their vector is added.
    It does not change when the sensor is turned. With `movements`, every channel comes once more, as the asinh of its
    deviation from its mean in the window. Small movements then count beside large ones.
    """

    offset: Tensor
    weight: Tensor

    def __init__(self, data: Samples, lengths: bool, movements: bool) -> None:
        super().__init__()
        is_window, channels = len(data.shape) == 2, data.shape[-1]
        self.sensors = channels // 3 if lengths and is_window and not channels % 3 else 0
        self.movements = movements and is_window
        self.shape = (*data.shape[:-1], (channels + self.sensors) * (1 + self.movements))
        if self.sensors:  # A length is measured in the axes' mean standard deviation, from its root mean square.
            variances = np.square(data.deviation, dtype=np.float64).reshape(-1, 3)
            weight = np.eye(self.sensors).repeat(3, 0) * (variances / variances.mean(1, keepdims=True)).reshape(-1, 1)
            offset = data.mean / data.deviation
            for name, value in (("offset", offset), ("weight", weight), ("usual", np.sqrt((1 + offset**2) @ weight))):
                self.register_buffer(name, torch.tensor(value, dtype=torch.float32), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.sensors:
            x = torch.cat([x, ((x + self.offset).square() @ self.weight).sqrt() - self.get_buffer("usual")], -1)
        if self.movements:
            deviations = _GAIN * (x - x.mean(1, keepdim=True))
            size = deviations.abs()  # This is asinh. PyTorch's own is ten times slower, and cannot be exported.
            x = torch.cat([x, (size + (size.square() + 1).sqrt()).log() * deviations.sign() / 2], -1)
        return x


def head_of(settings: SensingSettings, width: int, data: Samples) -> FeedForward:
    return FeedForward(width, settings["head_size"], "swish", settings["dropout_prob"], outputs=len(data.classes))


class Network(nn.Module):
    """A subclass makes the encoder and the head."""

    head: nn.Module
    width: int  # Of the features.
    samples_at_once = 128  # When nothing is trained.

    def __init__(self, data: Samples, lengths: bool, movements: bool | None = None) -> None:
        super().__init__()
        self.inputs = Inputs(data, lengths, lengths if movements is None else movements)

    @property
    def device(self) -> torch.device:
        return next(self.head.parameters()).device

    @property
    def alps(self) -> list[ALP]:
        return [module for module in self.modules() if isinstance(module, ALP)]

    def match_by(self, matching: str) -> None:
        for alp in self.alps:
            alp.matching = matching

    def encode(self, x: Tensor) -> Tensor:
        """Samples with their derived channels to (B, D)."""
        raise NotImplementedError

    def features(self, x: Tensor) -> Tensor:
        """Standardised samples to (B, D)."""
        return self.encode(self.inputs(x))

    def forward(self, x: Tensor) -> Tensor:
        """Standardised samples to logits (B, classes)."""
        return self.head(self.features(x))


class AnyEncoder(Network):
    """Around a module that is built as `Class(config, shape)`, and that maps samples to features.

    An alignment layer takes a sample's features for one token. Its output is added to them, as in a transformer block.
    """

    def __init__(self, kind: type, settings: SensingSettings, data: Samples, alp: AlpOfBlock = no_alp) -> None:
        super().__init__(data, settings["derived_channels"])
        name, shape = settings["network"], self.inputs.shape
        if not issubclass(kind, nn.Module):
            raise BadModel(f"The network {name} is not a subclass of torch.nn.Module.", model=name)
        try:
            self.encoder = kind(settings, shape)
            with torch.no_grad():
                found = self.encoder.eval()(torch.zeros(2, *shape))
        except Exception as error:  # The user's class can fail in any way.
            text = f"The network {name} failed on samples of the shape {shape}: {importing.describe(error)}"
            raise BadModel(text, model=name) from error
        if not isinstance(found, Tensor) or found.ndim != 2 or len(found) != 2:
            what = f"the shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
            raise BadModel(
                f"The network {name} should give features (B, D), and gave {what} for 2 samples.", model=name
            )
        self.width = width = found.shape[1]
        self.head, layer = head_of(settings, width, data), alp(0, width)
        self.alignment = layer and nn.Sequential(nn.LayerNorm(width), layer, nn.Linear(width, width))

    def encode(self, x: Tensor) -> Tensor:
        features = self.encoder(x)
        return features + self.alignment(features) if self.alignment else features
