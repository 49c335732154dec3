"""What a conversion reports about its input."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from recbole_ext.errors import InputError


@dataclass
class Summary:
    """How many rows (events, sensor readings or images) were kept, and why the others were dropped."""

    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    sources: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # From each role that was found to its column.

    def nothing_left(self, what: str) -> InputError:
        reasons = "; ".join(f"{count:,} dropped: {reason}" for reason, count in (+self.dropped).items())
        return InputError(f"{what} ({reasons})." if reasons else "The sources have no data rows.")

    def row_counts(self) -> dict[str, Any]:
        return {"rows": self.kept + self.dropped.total(), "kept": self.kept, "dropped": dict(+self.dropped)}
