"""The data that a Python caller gives: a data set's name, or a DataFrame."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recbole_ext import distributed
from recbole_ext.config.settings import Layer
from recbole_ext.errors import InputError
from recbole_ext.progress import Progress


@contextmanager
def data_settings(dataset: Any, items: Any, columns: Mapping[str, str] | None, progress: Progress) -> Iterator[Layer]:
    """The settings that name the data. A run stores its data, so a DataFrame's files need not last."""
    if not hasattr(dataset, "ndim") and not hasattr(dataset, "columns"):
        if items is not None or columns:
            raise InputError("items and columns go with a DataFrame of events, not with the name of a data set.")
        yield {"dataset": dataset}
        return
    from recbole_ext.converters.frames import DATASET, convert_frame  # Imports DuckDB.

    with tempfile.TemporaryDirectory() as own:
        distributed.on_rank_zero(lambda: convert_frame(dataset, items, columns or {}, Path(own), progress))
        yield {"dataset": DATASET, "data_path": own}
