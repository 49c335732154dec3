"""The files in a data set's folder."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from recbole_ext.errors import BadArgument, Damaged, Unsupported, quoted
from recbole_ext.io.filters import parse_condition

FORMAT = 1
RECORD = "conversion.json"  # What `recx convert` did. Hand-made data sets have none.
PARTS = ("train", "valid", "test")


def check_name(name: str) -> None:
    if not name or name.startswith(".") or any(mark in name for mark in "/\\\0"):
        raise BadArgument(f"A data set is named by its folder's name alone, not {quoted(name)}. See --data-path.")


def find_file(folder: Path, suffix: str) -> Path | None:
    paths = (folder / f"{folder.name}.{suffix}{packing}" for packing in ("", ".gz"))
    return next((path for path in paths if path.is_file()), None)


def own_files(folder: Path) -> list[Path]:
    """The data files that a conversion replaces, samples and events first."""
    suffixes = ("inter", *(f"{part}.inter" for part in PARTS), "item", "user")
    paths = (folder / f"{folder.name}.{suffix}{packing}" for suffix in suffixes for packing in ("", ".gz"))
    return [path for path in (folder / f"{folder.name}.npz", *paths) if path.is_file()]


def arrays_folder(folder: Path) -> Path:
    """See `data.prepared`."""
    return folder / f"{folder.name}.arrays"


def conversion_record(folder: Path) -> dict[str, Any]:
    """Empty for a hand-made data set. It refuses a newer format."""
    path = folder / RECORD
    try:
        record = json.loads(path.read_bytes()) if path.exists() else {}
        newer = path.exists() and record["format"] > FORMAT
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise Damaged(f"{path} is damaged. Convert the data again, or delete that file.", path=path) from error
    if newer:
        raise Unsupported(f"{folder} was converted by a newer recx, to a format that this one cannot read. Upgrade it.")
    return record


def plan_of(record: dict[str, Any]) -> dict[str, Any] | None:
    """The options that repeat a conversion. A record without them still has the columns and the conditions."""
    if "options" in record or not record.get("source_format"):
        return record.get("options")
    found, columns = record.get("plan", {}), dict(record.get("columns", {}))
    if "reading" in record:
        keys = "columns", "header", "time_format", "subject_from", "where", "skip_bad_rows"
        own = {"channels": record["channels"], "rate": record["rate"], "window": record["shape"][0]}
        return {"format": record["source_format"]} | own | {key: record["reading"][key] for key in keys}
    own = {"session": columns.pop("session", None), "keep": list(found.get("kept", {}).values())}
    own |= {f"{side}_key": column for side, column in found.get("joined_on", {}).items()}
    own |= {"where": [asdict(parse_condition(text)) for text in found.get("where", ())]}
    own |= {"order_by": found.get("order_by", []), "columns": {"time": ""} | columns}
    return {"format": record["source_format"]} | (own if record["source_format"] == "table" else {})
