"""What became of a source's rows."""

from collections import Counter
from dataclasses import dataclass, field

from recbole_ext.errors import InputError

MAX_VALUES = 2**30  # In `x`, which is built in memory.


@dataclass
class Account:
    """A row is a sensor's reading or an image."""

    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    sources: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # From role to column, in a user's own table.

    def nothing_left(self, what: str) -> InputError:
        reasons = "; ".join(f"{count:,} dropped: {reason}" for reason, count in (+self.dropped).items())
        return InputError(f"{what} ({reasons})." if reasons else "The sources have no data rows.")


def check_size(values: int, advice: str) -> None:
    if values > MAX_VALUES:
        raise InputError(f"The samples would hold more than the limit of {MAX_VALUES:,} values. {advice}")
