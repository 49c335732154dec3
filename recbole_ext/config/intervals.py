"""RecBole's interval notation, such as `[5,inf)` or `(0,1];[3,4]`."""

import re
from typing import Any

_INTERVAL = re.compile(r"\s*([\[(])([^,]+),([^,]+)([\])])\s*")


def parse(value: Any) -> list[tuple[str, float, float, str]]:
    """An unquoted `[5,10]` reaches us from YAML as a list, and means the same."""
    text = f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)
    intervals = []
    for part in text.split(";"):
        match = _INTERVAL.fullmatch(part)
        try:
            if match and float(match[2]) <= float(match[3]):
                intervals.append((match[1], float(match[2]), float(match[3]), match[4]))
                continue
        except ValueError:
            pass
        raise ValueError('should be an interval such as "[5,inf)"')
    return intervals


def contains(intervals: Any, numbers: Any) -> Any:
    """Which of an array's numbers lie in any of the intervals."""
    inside = False
    for opening, low, high, closing in parse(intervals):
        above = numbers >= low if opening == "[" else numbers > low
        inside = inside | (above & (numbers <= high if closing == "]" else numbers < high))
    return inside
