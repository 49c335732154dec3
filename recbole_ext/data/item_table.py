"""What is known of the items, as text, for conditions such as `in_stock=true`."""

from typing import TypedDict

from recbole_ext.data.atomic import AtomicFile
from recbole_ext.data.settings import LogSettings

Cell = str | list[str]
_LONGEST = 200  # Characters in the mean cell of a column that a run keeps. Longer ones are prose.


class ItemTable(TypedDict):
    """Each column has one cell for each id."""

    ids: list[str]
    columns: dict[str, list[Cell]]


def item_table(file: AtomicFile | None, tokens: list[str], settings: LogSettings) -> ItemTable | None:
    """The short columns of an .item file, for the items of a data set. Titles are stored elsewhere."""
    others = (settings["ITEM_ID_FIELD"].lower(), settings["TITLE_FIELD"].lower())
    names = [name for name, kind in file.types.items() if kind != "float_seq" and name not in others] if file else []
    if not file or not names or others[0] not in file.types:
        return None
    rows = file.table(others[0], names)
    table = ItemTable(ids=[token for token in tokens if token in rows], columns={})
    for name, cells in zip(names, zip(*(rows[token] for token in table["ids"]), strict=True), strict=False):
        if sum(map(len, cells)) <= _LONGEST * len(cells):
            is_list = file.types[name] == "token_seq"
            table["columns"][name] = [cell.split(settings["seq_separator"]) if is_list else cell for cell in cells]
    return table
