"""What the exports of all tasks share: their folder, and writing a module as ONNX."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from recbole_ext import machine
from recbole_ext.errors import BadOutput, Unsupported
from recbole_ext.files import is_writable, staging_folder, write_json

FORMAT, ONNX_FILE = 1, "model.onnx"
_OPSET, _TOLERANCE = 17, 2e-3
Inputs = dict[str, np.ndarray]


def check_output(output: Path, onnx: bool) -> None:
    """Call this before the work."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise BadOutput(f"{output} is not empty. Give --output a new folder.", path=output)
    if not is_writable(output.absolute().parent):
        raise BadOutput(f"Cannot write in {output.absolute().parent}. Give --output a folder in another place.")
    if onnx and not (find_spec("onnx") and find_spec("onnxruntime")):
        raise Unsupported("--onnx needs more packages. Install them with: pip install 'recbole-ext[onnx]'")


@contextmanager
def exporting(output: Path, record: dict[str, Any]) -> Iterator[Path]:
    """A folder for the files. If nothing fails, they reach `output`, with `record` as export.json."""
    with staging_folder(output.absolute()) as folder:
        yield folder
        write_json(folder / "export.json", record)
        output.mkdir(exist_ok=True)
        for path in folder.iterdir():
            path.replace(output / path.name)


def _threshold(graph: Any, x: Any, limit: Any, value: Any) -> Any:
    limit, value = (graph.op("CastLike", number, x) for number in (limit, value))
    return graph.op("Where", graph.op("Greater", x, limit), x, value)


def _swap_last_axes(graph: Any, x: Any) -> Any:
    return graph.op("Einsum", x, equation_s="...ij->...ji")


@torch.no_grad()
def write_onnx(
    module: nn.Module,
    example: Inputs,
    checks: Iterable[tuple[Inputs, np.ndarray]],
    axes: dict[str, dict[int, str]],
    path: Path,
    what: str,
    advice: str = "",
) -> dict[str, Any]:
    """Traces the module, which is on the CPU. Returns what export.json says of the file.

    `axes` has the free axes of each input, and then of the output. The file is kept only if ONNX Runtime gives the
    expected output for the inputs of all `checks`.
    """
    import onnxruntime

    *names, output = axes
    torch.onnx.register_custom_op_symbolic("aten::threshold", _threshold, _OPSET)
    torch.onnx.register_custom_op_symbolic("aten::mT", _swap_last_axes, _OPSET)
    try:
        with warnings.catch_warnings(action="ignore"), machine.kernels_of({"kernels": "reference"}):
            options: Any = {"input_names": names, "output_names": [output], "dynamic_axes": axes, "dynamo": False}
            inputs = tuple(torch.from_numpy(example[name]) for name in names)
            torch.onnx.export(module.eval(), inputs, path, opset_version=_OPSET, **options)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        for given, wanted in checks:
            if not np.linalg.norm(session.run(None, given)[0] - wanted) <= _TOLERANCE * np.linalg.norm(wanted):
                raise ValueError(f"it gives another result for {names[0]} of length {len(given[names[0]])}")
    except Exception as error:  # Tracing runs any model's code, and ONNX Runtime has errors of its own.
        reason = str(error).partition("\n")[0][:200] or "it needs other inputs"
        raise Unsupported(f"{what} cannot be written as ONNX ({reason}).", advice) from error
    return {"file": path.name, "inputs": names, "output": output}
