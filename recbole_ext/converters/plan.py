"""What a format makes of its source files."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from recbole_ext.converters.table_base import File


@dataclass(frozen=True)
class EventFile:
    file: File
    columns: dict[str, str] = field(default_factory=dict)  # From role to column. '' leaves a role out.
    domain: str | None = None  # Of all its rows.
    part: str = ""  # train, valid or test, where the user brings the split.
    anonymous_rows: bool = False  # The publisher leaves some user ids out, so that is no error.
    label_is_count: bool = False


@dataclass(frozen=True)
class Features:
    """Rows for an .item or .user file."""

    types: dict[str, str]  # From column to atomic type, without the id.
    rows: Iterable[tuple[object, ...] | None]  # The id, then the columns. None stands for a malformed row.


@dataclass(frozen=True)
class Plan:
    events: list[EventFile]
    # By side, `item` or `user`. Called after the events are read, so that their errors come first.
    features: Mapping[str, Callable[[], Features]] = field(default_factory=dict)
    time_format: str | None = None
