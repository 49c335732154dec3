"""The total of the sites' sums by Flower's SecAgg+ (Bell et al., CCS 2020), so that the server sees no site's own.

Flower adds whole numbers of 22 bits, and would round and clip anything else to fit. So each number is first written as
three such digits, which Flower adds exactly. The total is then right to about 1e-10 for each site.
"""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common import recorddict_compat
from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key

from recbole_ext.errors import OverLimit
from recbole_ext.federated.flower.exchange import Arrays

LEAST_SITES = 3  # Of two, each could subtract its own sums from the total, and Flower's protocol asks for three.
Layout = dict[str, Any]  # The shape and the type of each sum, by its name.
_BASE = 2**22  # With Flower's modulus of 2**32, up to 1,024 sites can add digits of this base.
_UNITS = 2.0**11, 2.0**-11, 2.0**-33


def layout_of(sums: Arrays) -> Layout:
    return {name: [list(value.shape), value.dtype.name] for name, value in sums.items()}


def to_digits(sums: Arrays, layout: Layout) -> list[np.ndarray]:
    """Three arrays of whole numbers within ±`_BASE` / 2. A sum that this site does not have is zero."""
    parts = (sums[name].ravel() if name in sums else np.zeros(math.prod(layout[name][0])) for name in layout)
    rest, digits = np.concatenate([np.zeros(0), *parts], dtype=np.float64), []
    if not (np.abs(rest) < (limit := _UNITS[0] * _BASE / 2)).all():
        raise OverLimit(f"A sum is beyond ±{limit:.1e}, the range of secure aggregation. Try a lower learning_rate.")
    for unit in _UNITS:
        digits.append((rest / unit).round())
        rest -= digits[-1] * unit
    return digits


def from_digits(digits: Sequence[np.ndarray], layout: Layout) -> Arrays:
    flat, sums, start = sum(digit * unit for digit, unit in zip(digits, _UNITS, strict=True)), {}, 0
    for name, (shape, kind) in layout.items():
        sums[name] = np.asarray(flat)[start : (start := start + math.prod(shape))].reshape(shape).astype(kind)
    return sums


def reply(message: Message, context: Context, sums: Callable[[], Arrays]) -> Message:
    """A site's part in one of the protocol's four stages."""

    def contribute(request: Message, _: Context) -> Message:
        layout = json.loads(str(recorddict_compat.recorddict_to_fitins(request.content, True).config["layout"]))
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(to_digits(sums(), layout)), 1, {})
        return Message(recorddict_compat.fitres_to_recorddict(result, False), reply_to=request)

    return secaggplus_mod(message, context, contribute)


class _Summing:
    """What Flower's workflow needs of a strategy. It gives the sites' mean, which this turns back into their total."""

    def __init__(self, nodes: Sequence[int], layout: Layout) -> None:
        self._nodes, self._layout = nodes, layout
        self.found: tuple[Arrays, set[int]] | None = None

    def configure_fit(self, round_: int, parameters: Any, manager: Any) -> list[tuple[Any, FitIns]]:
        request = FitIns(parameters, {"layout": json.dumps(self._layout)})
        return [(SimpleNamespace(node_id=node), request) for node in self._nodes]

    def aggregate_fit(self, round_: int, results: list[tuple[Any, FitRes]], failures: Any) -> tuple[None, dict]:
        digits = [(mean * len(results)).round() for mean in parameters_to_ndarrays(results[0][1].parameters)]
        self.found = from_digits(digits, self._layout), {proxy.node_id for proxy, _ in results}
        return None, {}


def total(
    send_and_receive: Callable[[Iterable[Message]], list[Message]], nodes: Sequence[int], layout: Layout
) -> tuple[Arrays, set[int]] | None:
    """The total of the sums that these nodes hold, and the nodes that it covers. None if too few stayed to the end."""
    summing, majority = _Summing(nodes, layout), len(nodes) // 2 + 1
    state = RecordDict({MAIN_CONFIGS_RECORD: ConfigRecord({Key.CURRENT_ROUND: 1}), MAIN_PARAMS_RECORD: ArrayRecord()})
    workflow = SecAggPlusWorkflow(1.0, majority, max_weight=1.0, clipping_range=_BASE / 2, quantization_range=_BASE)
    grid = SimpleNamespace(send_and_receive=lambda messages, timeout: send_and_receive(messages))
    workflow(cast(Any, grid), LegacyContext(Context(0, 0, {}, state, {}), strategy=cast(Any, summing)))
    return summing.found
