"""The options of a conversion, and how an event format describes its source files to the shared code."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from recbole_ext.errors import BadArgument
from recbole_ext.io.filters import Condition, parse_condition
from recbole_ext.io.table_base import File

EVENT_FORMATS = ("table", "sequences", "amazon", "movielens", "kuairand", "kuaisar", "google-local")
SENSING_FORMATS = (
    *("sensors", "hhar", "realworld", "combined", "hapt", "dsads", "wisdm"),
    *("images", "cifar10", "cifar100"),
)
FORMATS = EVENT_FORMATS + SENSING_FORMATS
GROUPS = ("subject", "position", "device")  # The columns that tell one sensor stream from another.
WINDOW, OVERLAP, IMAGE_SIZE = 128, 0.5, 32


@dataclass(frozen=True, kw_only=True)
class Request:
    """The fields are `recx convert`'s options, whose help describes them."""

    format: str
    sources: tuple[Path, ...]
    name: str
    output: Path
    columns: dict[str, str] = field(default_factory=dict)  # From role to column. '' leaves a role out.
    header: tuple[str, ...] = ()
    where: tuple[Condition, ...] = ()
    session: str | None = None
    order_by: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    guests: tuple[str, ...] = ()
    keep_all_ids: bool = False
    title: str | None = None
    item_domain: str | None = None
    item_file: Path | None = None
    user_file: Path | None = None
    item_key: str | None = None
    user_key: str | None = None
    valid: Path | None = None
    test: Path | None = None
    allow_overlap: bool = False
    separator: str | None = None
    time_format: str | None = None
    encoding: str | None = None
    min_rating: float | None = None
    duplicates: str = "keep"
    k_core: int = 0
    channels: tuple[str, ...] = ()
    subject_from: str | None = None
    rate: float | None = None
    window: int | None = None
    overlap: float | None = None
    size: int | None = None
    skip_bad_rows: bool = False
    force: bool = False
    usual_time_format: str | None = None  # An earlier file's, which settles a doubt.
    usual_encoding: str | None = None
    expected_counts: dict[str, int] = field(default_factory=dict)  # Published counts, after a download.


@dataclass(frozen=True)
class EventFile:
    """One file of events, with what its format tells us about its columns and rows."""

    file: File
    columns: dict[str, str] = field(default_factory=dict)  # From role to column. '' leaves a role out.
    domain: str | None = None  # The domain of all its rows.
    part: str = ""  # train, valid or test, if the user supplies the split.
    may_lack_time: bool = False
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


@dataclass(frozen=True)
class TableFlags:
    """The flags of `recx predict` and `recx personalize` for a sensor table that differs from the training data's."""

    encoding: str | None = None
    time: str | None = None
    subject: str | None = None
    columns: Sequence[str] = ()
    time_format: str | None = None
    rate: float | None = None
    where: Sequence[str] | None = None
    skip_bad_rows: bool = False
    label: str | None = None  # None reads the training data's column, or one with a usual name. '' reads no labels.

    def conditions(self) -> tuple[Condition, ...]:
        return tuple(
            map(parse_condition, filter(None, [self.where] if isinstance(self.where, str) else self.where or ()))
        )

    def refuse_for(self, path: Path) -> None:
        if replace(self, encoding=None, columns=tuple(self.columns)) != TableFlags():
            raise BadArgument(f"{path} is not read as a sensor table, so the options for such tables do not apply.")
