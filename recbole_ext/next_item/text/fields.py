"""Each item's text, from the columns of an .item file that `text_fields` names."""

from recbole_ext.config.settings import Settings
from recbole_ext.data.atomic import AtomicFile


def text_columns(file: AtomicFile | None, settings: Settings) -> list[str]:
    return [name.lower() for name in settings["text_fields"] if file and name.lower() in file.types]


def item_texts(file: AtomicFile | None, settings: Settings) -> dict[str, str]:
    """By item id, for the items that have any. In atomic files `_` stands for a space within a token."""
    if file is None:
        return {}
    table = file.table(file.require(settings["ITEM_ID_FIELD"], "ITEM_ID_FIELD"), text_columns(file, settings))
    return {item: ". ".join(filter(None, cells)).replace("_", " ") for item, cells in table.items() if any(cells)}
