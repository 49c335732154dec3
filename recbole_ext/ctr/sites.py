"""Clicks at real sites: the items and feature values that the sites agree on, and a site's data in those terms."""

from dataclasses import replace

import numpy as np

from recbole_ext.config.settings import data_folder
from recbole_ext.ctr.features import feature_codes, feature_columns, load_clicks, most_frequent
from recbole_ext.ctr.settings import ClickSettings
from recbole_ext.data.columns import in_shared_vocabulary
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.loading import item_column, open_file
from recbole_ext.data.locate import locate
from recbole_ext.errors import InputError
from recbole_ext.progress import SILENT

_VALUES = "values of "  # In feature_names: the values that a user feature may have.


def shared_vocabulary(settings: ClickSettings) -> Dataset:
    """A data set with no events, from the .item file, and from the values in any .user file."""
    folder, most = data_folder(settings["data_path"]) / settings["dataset"], settings["max_feature_values"]
    folder = folder if folder.is_dir() else locate(settings, SILENT)
    items, users = (open_file(folder, side, settings) for side in ("item", "user"))
    if items is None:
        raise InputError(f"The sites' common items go in {folder / folder.name}.item, and there is no such file.")
    tokens = ["", *filter(None, items.table(items.id_column("item"), []))]
    columns = feature_columns(items, "item", tokens, settings)
    columns |= {"(id)": tokens} if settings["embed_item_id"] or not columns else {}
    people = list(users.table(users.id_column("user"), [])) if users else []
    wanted = feature_columns(users, "user", people, settings)
    values = {_VALUES + name: most_frequent(column, most) for name, column in wanted.items()}
    nothing = np.empty(0, np.int32)
    return Dataset(
        [""],
        tokens,
        item_column(items, settings["TITLE_FIELD"], tokens, settings),
        owners=nothing,
        offsets=np.zeros(1, np.int64),
        items=nothing,
        parts=nothing,
        clicks=nothing,
        item_features=np.stack([feature_codes(column, most_frequent(column, most)) for column in columns.values()], 1),
        # Row 0 is no user. Its codes are the largest, so every site's table of user vectors has the same size.
        user_features=np.array([[len(choices) for choices in values.values()] or [1]], np.int32),
        feature_names={"item": list(columns), "user": list(wanted), **values},
    )


def site_data(settings: ClickSettings, shared: Dataset) -> Dataset:
    data = load_clicks(settings | {"item_features": [], "user_features": [], "DOMAIN_FIELD": None})
    users, names = open_file(locate(settings, SILENT), "user", settings), shared.feature_names["user"]
    columns = feature_columns(users, "user", data.user_tokens, settings | {"user_features": names})
    codes = [feature_codes(column, shared.feature_names[_VALUES + name]) for name, column in columns.items()]
    assert shared.user_features is not None
    by_user = np.stack(codes or [np.ones(data.n_users, np.int32)], 1)
    by_user[0] = shared.user_features[0]
    common = {name: getattr(shared, name) for name in ("item_tokens", "titles", "item_features", "feature_names")}
    items = in_shared_vocabulary(data.item_tokens, shared.item_tokens, "items", settings["dataset"])[data.items]
    return replace(data, items=items.astype(np.int32), user_features=by_user, **common)
