"""Tables about items or users: for a conversion, and for the rules and the new items of a run."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from pathlib import Path

from recbole_ext.convert.events.atomic_files import header_line, row_line
from recbole_ext.convert.request import Features, Request
from recbole_ext.errors import Ambiguous, InputError, Mismatch, MissingColumn, quoted, some
from recbole_ext.io import names, values
from recbole_ext.io.names import reserved_fields
from recbole_ext.io.table_base import File, Table, load_trimmed
from recbole_ext.io.tables import open_table
from recbole_ext.io.workspace import Workspace, workspace
from recbole_ext.progress import Progress

TITLES = ("title", "name", "itemname", "itemtitle", "productname", "producttitle", "movietitle")
_LONGEST_LIST = 200  # Characters. A longer cell with a bar is prose.
LISTS = ("categories", "genres", "tags", "tag")


def key_columns(side: str, planned: Sequence[str | None], row: Sequence[str]) -> list[int]:
    """The columns whose names fit the id: the `planned` ones first, then the usual ones, and then `id`."""
    usual = (name for group in names.USUAL[side] for name in group.split())
    return list(dict.fromkeys(i for name in (*planned, *usual, "id") if name for i in names.named(row, name)))


def _key(table: Table, side: str, planned: Sequence[str | None], known: Callable[[int], int], space: Workspace) -> int:
    """The column that fits by its name, and has known ids. `known` counts those in a column of `features`."""

    def asking(kind: type[InputError], text: str, indices: Sequence[int]) -> InputError:
        cells = (space.rows(f"SELECT c{index} FROM features WHERE c{index} NOTNULL LIMIT 3") for index in indices)
        lines = (
            f"\n  {quoted(table.columns[i])}: {some(quoted(x, 30) for (x,) in own)}"
            for i, own in zip(indices, cells, strict=True)
        )
        fields = {"flag": f"--{side}-key", "role": f"{side}_id", "choices": [table.columns[index] for index in indices]}
        return kind(f"{table.path}: {text}{''.join(lines)}\n", f"Name the column of ids with --{side}-key.", **fields)

    everything = [index for index, column in enumerate(table.columns) if column][:20]
    named = key_columns(side, planned, table.columns) or ([0] if len(table.columns) == 1 else [])
    counts = {index: count for index in named if (count := known(index))}
    if not counts:
        (rows,) = space.row("SELECT count(*) FROM features")
        if others := [index for index in everything if index not in named and 2 * known(index) > rows]:
            raise asking(Ambiguous, f"the column that has known {side} ids does not have a usual name.", others)
        if not named:
            raise asking(MissingColumn, f"no column has a usual name for the {side} id.", everything)
        return named[0]
    best, *others = sorted(counts, key=lambda index: -counts[index])
    if any(names.named([table.columns[best]], name) for name in planned if name):
        return best
    differing = "SELECT 1 FROM features WHERE c{} IS DISTINCT FROM c{} LIMIT 1"
    if rivals := [index for index in others if space.rows(differing.format(best, index))]:
        raise asking(Ambiguous, f"several columns could be the {side} id.", [best, *rivals])
    return best


def _in_events(side: str, index: int, space: Workspace) -> int:
    """How many of the events' ids are in a column of `features`."""
    ids = f"SELECT {values.sql_plain(f'c{index}')} FROM features"
    return space.row(f'SELECT count(DISTINCT "{side}") FROM events WHERE "{side}" IN ({ids})')[0]


def _fill_variants(key: int, width: int, space: Workspace) -> None:
    """A product's further rows have its id. Or they have their own, and the first column names the product."""
    cells = [f"c{index}" for index in range(width) if index != key]
    values.fill_down(space, "features", cells, f"coalesce(c{key}, 'row ' || rowid)")
    products, rows, *filled = space.row(
        f"SELECT count(DISTINCT c0), count(c0), {', '.join(f'count({c})' for c in ['c0', *cells])} FROM features"
    )
    for cell, count in zip(cells, filled[1:], strict=True) if key and 1 < products < rows else ():
        heads = f"SELECT count({cell}) FROM features WHERE rowid IN (SELECT min(rowid) FROM features GROUP BY c0)"
        if count == products == space.row(heads)[0]:  # Such as the title, which each first row has, and no other.
            values.fill_down(space, "features", cells, "c0")
            return


def load_side_table(
    table: Table,
    side: str,
    planned: Sequence[str | None],
    known: Container[str] | None,
    space: Workspace,
    skip_bad_rows: bool = False,
) -> tuple[int, int]:
    """Into the table `features`, with the columns c0, c1 and so on. Returns the id's column, and the malformed rows.

    None for the `known` ids stands for those of the table `events`.
    """

    def count_known(index: int) -> int:
        if known is None:
            return _in_events(side, index, space)
        return sum(cell in known for (cell,) in space.stream(f"SELECT DISTINCT c{index} FROM features"))

    bad = load_trimmed(table, "features", {f"c{i}": i for i in range(len(table.columns))}, space, skip_bad_rows)
    _fill_variants(key := _key(table, side, planned, count_known, space), len(table.columns), space)
    return key, bad


def _field_names(columns: Sequence[str], side: str, chosen: dict[int, str], kept: Sequence[str]) -> list[str]:
    """`chosen` has the names that the user gave to some columns. `kept` has the fields of `--keep`."""
    simple = [names.simplified(column) for column in columns]
    if side == "item" and "title" not in chosen.values():
        chosen = dict.fromkeys([simple.index(name) for name in TITLES if name in simple][:1], "title") | chosen
    taken = (*reserved_fields(), *(field.partition(":")[0] for field in kept))
    reserved = [name for name in taken if (side, name) != ("item", "domain")]  # Items may have their own domains.
    fields: list[str] = []
    for index, column in enumerate(columns):
        name = names.field_name(column)
        while name in (*reserved, *fields, *chosen.values()):
            name = f"{side}_{name}"
        fields.append(chosen.get(index, name))
    return fields


def _field_type(name: str, cell: str, space: Workspace) -> str:
    """Also respells the column. Whole numbers are as often codes as amounts, so they stay tokens."""
    present = f"FROM features WHERE NOT {values.sql_among(cell, values.MISSING)}"
    if name in ("title", "domain"):
        return "token"
    in_brackets = f"bool_and(starts_with({cell}, '[') AND suffix({cell}, ']'))"
    has_bars = f"bool_or('|' IN {cell}) AND max(length({cell})) < {_LONGEST_LIST}"
    if name in LISTS or space.row(f"SELECT {in_brackets} OR ({has_bars}) {present}")[0]:
        return "token_seq"
    odd = f"SELECT DISTINCT {cell} {present} AND NOT regexp_full_match({cell}, '-?(0|[1-9][0-9]*)([.][0-9]+)?')"
    if all(values.is_number(text) and not text.isdigit() for (text,) in space.stream(odd)):
        values.replace_cells(space, "features", cell, numbers := values.column_numbers(space, "features", cell, name))
        if numbers or space.rows(f"SELECT 1 {present} AND '.' IN {cell} LIMIT 1"):
            space.rows(f"UPDATE features SET {cell} = NULL WHERE {values.sql_number(cell)} ISNULL")
            return "float"
    space.rows(f"UPDATE features SET {cell} = {values.sql_token(cell)}")
    return "token"


def table_features(
    file: File, side: str, request: Request, space: Workspace, known: Container[str] | None = None
) -> Features:
    """Every column but the id is a feature."""
    given = getattr(request, f"{side}_key")
    planned = [given or space.summary.columns.get(side)]
    table = open_table(file, lambda row: 2 * bool(key_columns(side, planned, row)), space)
    if given and known is None:
        names.pick(file.path, table.columns, f"{side}_key", given, required=True)
    key, bad = load_side_table(table, side, planned, known, space, request.skip_bad_rows)
    if known is None and request.format == "table" and not _in_events(side, key, space):
        theirs, ours = (
            some(quoted(x) for (x,) in space.rows(f"SELECT DISTINCT {column} LIMIT 3"))
            for column in (f"c{key} FROM features", f'"{side}" FROM events')
        )
        raise Mismatch(f"{file.path} has no {side} of the events. Its ids are like {theirs}, and theirs like {ours}.")
    space.summary.plan.setdefault("joined_on", {})[side] = space.summary.decided[f"{side}_key"] = table.columns[key]
    others = [index for index, column in enumerate(table.columns) if column and index != key]
    columns = [table.columns[index] for index in others]
    wanted = {"title": request.title, "domain": request.item_domain} if side == "item" else {}
    pick = partial(names.pick, file.path, columns, required=True)
    chosen = {pick(role, name) or 0: role for role, name in wanted.items() if name}
    fields = _field_names(columns, side, chosen, space.summary.plan.get("kept", ()))
    types = {name: _field_type(name, f"c{index}", space) for name, index in zip(fields, others, strict=True)}

    def rows() -> Iterator[tuple[object, ...] | None]:
        yield from [None] * bad
        for token, *cells in space.stream(f"SELECT {', '.join(f'c{index}' for index in (key, *others))} FROM features"):
            own = zip(cells, types.items(), strict=True)
            yield (
                token,
                *(
                    values.as_list(x, "|,;" if name in LISTS else "|") if kind == "token_seq" else x
                    for x, (name, kind) in own
                ),
            )

    return Features(types, rows())


def table_as_item_file(file: File, key: str | None, folder: Path, progress: Progress) -> Path:
    """Write a table about new items as an atomic file in `folder`. `key` is the id's column in the training data."""
    request = Request(format="table", sources=(file.path,), name="items", output=folder, item_key=key)
    target = folder / "items.item"
    with workspace(folder / "scratch", progress, "Give the table one column named {role}.") as space:
        features = table_features(file, "item", request, space, known=())
        lines = [row_line(values.plain(row[0]), row[1:]) for row in features.rows if row]
    target.write_text(header_line("item", features) + "".join(lines), encoding="utf-8")
    return target
