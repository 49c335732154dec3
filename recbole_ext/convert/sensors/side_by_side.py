"""Phone apps write a file for each sensor. This joins such files by their times, into one table."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from recbole_ext.convert.request import GROUPS
from recbole_ext.errors import BadFile, MissingColumn
from recbole_ext.io.folders import expand
from recbole_ext.io.table_base import Table, load_trimmed
from recbole_ext.io.workspace import Workspace

_SENSOR = re.compile(
    r"(?<![a-z])((?:linear|total|user)?[ _]?acc(?:el(?:erometer|eration)?)?"
    r"|gyro?(?:scope)?|mag(?:netometer)?|gravity)(?![a-z])",
    re.I,
)
_MOST_STEPS = 3  # How far back, in its own sampling intervals, another sensor's reading may lie.
Part = tuple[Table, dict[str, int], Collection[int]]  # A sensor's table, with the columns of its roles and channels.


def _sensor_of(path: Path) -> str:
    return found[1] if (found := _SENSOR.search(path.name)) else ""


def by_recording(paths: Iterable[Path]) -> list[list[Path]]:
    """The files of one folder whose names differ only in the sensor are one recording."""
    groups = defaultdict(list)
    for path in paths:
        groups[path.with_name(_SENSOR.sub("*", path.name, count=1))].append(path)
    return list(groups.values())


def sensor_files(folder: Path, space: Workspace) -> list[Path]:
    joined = [group for group in by_recording(expand([folder], space)) if len(group) > 1]
    if len(joined) != 1:
        raise BadFile(
            f"{folder} is not a table of sensor readings, nor a folder with one file for each sensor.", path=folder
        )
    return joined[0]


class SideBySide:
    """The first sensor's rows, each with the latest reading of every other. A channel is named as in `Gyroscope x`."""

    def __init__(self, parts: Sequence[Part], space: Workspace) -> None:
        self._parts, self._space, self.path = parts, space, parts[0][0].path
        self.columns, self._sources = list[str](), list[str]()
        for number, (table, roles, channels) in enumerate(parts):
            if "time" not in roles:
                raise MissingColumn(
                    f"{table.path} has no time column, so it cannot be joined with the other sensors.", role="time"
                )
            for index, name in enumerate(table.columns):
                if index in channels or not number:
                    bare = (
                        index in channels and not _SENSOR.search(name) and not re.fullmatch("[agm][xyz]", name.lower())
                    )
                    self.columns.append(f"{_sensor_of(table.path)} {name}" if bare else name)
                    self._sources.append(f"sensor{number}.c{index}")

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool, sample: bool = False) -> int:
        space, bad, joins, tests = self._space, 0, "", ["true"]
        groups = [group for group in GROUPS if all(group in roles for _, roles, _ in self._parts)]
        for number, (table, roles, _) in enumerate(self._parts):
            name, time = f"sensor{number}", f"c{roles['time']}"
            bad += load_trimmed(table, name, {f"c{i}": i for i in range(len(table.columns))}, space, skip_bad_rows)
            time = f"concat_ws(' ', {time}, c{roles['clock']})" if "clock" in roles else time
            moment = f"coalesce(TRY_CAST(replace({time}, ',', '.') AS DOUBLE), epoch(TRY_CAST({time} AS TIMESTAMPTZ)))"
            stream = f"concat_ws(chr(31), '', {', '.join([*(f'c{roles[group]}' for group in groups), 'NULL'])})"
            keys = f"rowid AS row, {moment} AS t, {stream} AS stream"
            space.rows(f"CREATE OR REPLACE TABLE {name} AS SELECT *, {keys} FROM {name}")
            if number:
                steps = f"SELECT t - lag(t) OVER (PARTITION BY stream ORDER BY t) AS step FROM {name}"
                (step,) = space.row(f"SELECT coalesce(median(step), 0) FROM ({steps}) WHERE step > 0")
                joins += (
                    f" ASOF LEFT JOIN {name} ON sensor0.stream = {name}.stream AND sensor0.t + {step / 2} >= {name}.t"
                )
                tests.append(f"sensor0.t - {name}.t <= {_MOST_STEPS * step}")
        rows = f"FROM sensor0{joins} WHERE {' AND '.join(tests)} ORDER BY sensor0.row"
        space.rows(f"CREATE OR REPLACE TABLE joined AS SELECT sensor0.row {rows}")
        cells = ", ".join("NULL" if index is None else self._sources[index] for index in indices)
        (kept,) = space.row(f"INSERT INTO {into} SELECT {cells} {rows}")
        space.summary.dropped["another sensor has no reading then"] += (
            space.row("SELECT count(*) FROM sensor0")[0] - kept
        )
        return bad

    def location(self, row: int) -> str:
        (own,) = self._space.row("SELECT row FROM joined LIMIT 1 OFFSET ?", row)
        return f"{self._parts[0][0].location(own)}, or another sensor's row at that time"
