"""How an event format describes its source files to the shared reading code."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from recbole_ext.converters.table_base import File


@dataclass(frozen=True)
class EventFile:
    """One file of events, with what its format tells us about its columns and rows."""

    file: File
    columns: dict[str, str] = field(default_factory=dict)  # From role to column. '' leaves a role out.
    domain: str | None = None  # The domain of all its rows.
    part: str = ""  # train, valid or test, if the user supplies the split.
    anonymous_rows: bool = False  # The publisher leaves some user ids out, so such rows are dropped without an error.
    label_is_count: bool = False


@dataclass(frozen=True)
class Features:
    """The columns and rows of an .item or .user file."""

    types: dict[str, str]  # From column to atomic type, without the id.
    rows: Iterable[tuple[object, ...] | None]  # The id, then the columns. None stands for a malformed row.


@dataclass(frozen=True)
class Plan:
    """The event files to read and the side files to write."""

    events: list[EventFile]
    # By side, `item` or `user`. Called after the events are read, so that their errors come first.
    features: Mapping[str, Callable[[], Features]] = field(default_factory=dict)
    time_format: str | None = None
