"""The options of a conversion."""

from dataclasses import dataclass, field
from pathlib import Path

from recbole_ext.conditions import Condition

EVENT_FORMATS = ("table", "sequences", "amazon", "movielens", "kuairand", "kuaisar", "google-local")
SENSING_FORMATS = ("sensors", "hhar", "realworld", "combined", "hapt", "dsads", "images", "cifar10", "cifar100")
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
    title: str | None = None
    item_domain: str | None = None
    item_file: Path | None = None
    user_file: Path | None = None
    valid: Path | None = None
    test: Path | None = None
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
    expected_counts: dict[str, int] = field(default_factory=dict)  # Published counts, after a download.
