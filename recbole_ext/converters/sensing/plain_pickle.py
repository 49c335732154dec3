"""Reads a pickle of plain values and byte arrays without importing or calling anything that it names."""

import pickle
from pathlib import Path
from typing import Any

from recbole_ext.errors import InputError, quoted


class ArrayStub:
    """Stands in for a NumPy array or dtype, and only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def uint8_parts(self) -> tuple[tuple[int, ...], bytes, str]:
        """A uint8 array's shape, content and order. Raises ValueError for any other."""
        if self.state is None:  # Protocol 5.
            content, dtype, shape, order = self.arguments
        else:
            _, shape, dtype, fortran, content = self.state
            order = "F" if fortran else "C"
        if dtype.arguments[0] not in ("u1", b"u1"):
            raise ValueError("not an array of bytes")
        return shape, content, order


_ARRAY_PARTS = {("numpy", "ndarray"), ("numpy", "dtype")} | {
    (f"numpy.{core}.{module}", name)
    for core in ("core", "_core")
    for module, name in (("multiarray", "_reconstruct"), ("numeric", "_frombuffer"))
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ARRAY_PARTS:
            return type("ArrayStub", (ArrayStub,), {})  # A new class, because a pickle can set class attributes.
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in protocol 2.
            return lambda text, _: str.encode(text, "latin1")
        raise pickle.UnpicklingError(f"it asks for {quoted(f'{module}.{name}')}, which recx does not run")


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = _Unpickler(file, encoding="bytes").load()
        return {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"Cannot read {path}: {str(error).partition(chr(10))[0] or 'it is damaged'}.") from error
