"""A GRU over packed tokens."""

from torch import Tensor, nn

from recbole_ext.ops.layout import Layout
from recbole_ext.ops.precision import in_float32


class PackedGRU(nn.GRU):
    """A GRU without biases, as in RecBole's GRU4Rec."""

    def __init__(self, width: int, hidden: int, layers: int = 1) -> None:
        super().__init__(width, hidden, layers, bias=False, batch_first=True)
        for weight in self.parameters():
            nn.init.xavier_uniform_(weight)

    @in_float32  # As in the scan, rounding would build up along a sequence.
    def over(self, x: Tensor, layout: Layout) -> Tensor:
        """(T, D) to (T, hidden). A bucket's padding is on the right, where it changes no real token."""
        return layout.collect([self(part)[0] for part in layout.spread(x)])
