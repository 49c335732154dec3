"""Each item's text, from the columns of an .item file that `text_fields` names."""

from recbole_ext.data.atomic import AtomicFile
from recbole_ext.next_item.settings import NextItemSettings


def text_columns(file: AtomicFile | None, settings: NextItemSettings) -> list[str]:
    return [name.lower() for name in settings["text_fields"] if file and name.lower() in file.types]


def item_texts(file: AtomicFile | None, settings: NextItemSettings) -> dict[str, str]:
    """By item id, for the items that have any. In atomic files `_` stands for a space within a token."""
    if file is None:
        return {}
    table = file.table(file.id_column("item"), text_columns(file, settings))
    return {item: ". ".join(filter(None, cells)).replace("_", " ") for item, cells in table.items() if any(cells)}
