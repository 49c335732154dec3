"""What real sites agree on beforehand, as a data set with no rows; and a site's own data in those terms."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext import registry
from recbole_ext.config.settings import Layer, Settings, resolve
from recbole_ext.ctr.features import feature_codes, feature_columns, most_frequent
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.loading import item_column, load_dataset, open_file
from recbole_ext.data.locate import has_events, locate
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.progress import SILENT, Progress
from recbole_ext.sensing.loading import load_samples
from recbole_ext.sensing.samples import Samples

_VALUES = "values of "  # In feature_names: the values that a user feature may have.


def kind_of(settings: Settings) -> Any:
    return Samples if registry.find(settings["model"]).sensing else Dataset


def agreed_items(settings: Settings) -> Dataset:
    """From the .item file, and from the values in any .user file."""
    folder, most = Path(settings["data_path"], settings["dataset"]), settings["max_feature_values"]
    folder = folder if folder.is_dir() else locate(settings, SILENT)
    items, users = (open_file(folder, side, settings) for side in ("item", "user"))
    if items is None:
        raise InputError(f"The sites' common items go in {folder / folder.name}.item, and there is no such file.")
    tokens = ["", *filter(None, items.table(items.require(settings["ITEM_ID_FIELD"], "ITEM_ID_FIELD"), []))]
    columns = feature_columns(items, "item", tokens, settings)
    columns |= {"(id)": tokens} if settings["embed_item_id"] or not columns else {}
    people = list(users.table(users.require(settings["USER_ID_FIELD"], "USER_ID_FIELD"), [])) if users else []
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


def agreed_samples(settings: Settings) -> Samples:
    """The classes, shape and statistics of a public sample."""
    whole = {"partition": "dirichlet", "n_clients": 1, "min_client_samples": 1, "test_share": 0, "valid_share": 0}
    data = load_samples(settings | whole | {key: None for key in settings if key.startswith("holdout_")})
    empty = {name: getattr(data, name)[:0] for name in ("x", "y", "clients", "parts", "unseen", "client_names")}
    return replace(data, **empty, partition="at each site")


def site_settings(layers: list[Layer], progress: Progress) -> Settings:
    """Those that a site gives itself, checked, with the place of its data."""
    model = "MRFF" if has_events(locate(resolve(layers, needs_model=False), progress)) else "FedAli"
    settings = resolve([*layers, {"model": model}], progress)
    given = {str(key).lower() for layer in layers for key in layer} - {"model"} | {"data_path"}
    return {key: value for key, value in settings.items() if key.lower() in given}


def _in_terms_of(own: list[str], agreed: list[str], kind: str, settings: Settings) -> np.ndarray:
    index = {token: place for place, token in enumerate(agreed)}
    if unknown := [token for token in own if token not in index]:
        raise InputError(
            f"{settings['dataset']} has {kind} that the sites did not agree on: {some(map(quoted, unknown))}."
        )
    return np.array([index[token] for token in own])


def _site_events(settings: Settings, agreed: Dataset) -> Dataset:
    data = load_dataset(settings | {"item_features": [], "user_features": [], "DOMAIN_FIELD": None})
    users, names = open_file(locate(settings, SILENT), "user", settings), agreed.feature_names["user"]
    columns = feature_columns(users, "user", data.user_tokens, settings | {"user_features": names})
    codes = [feature_codes(column, agreed.feature_names[_VALUES + name]) for name, column in columns.items()]
    assert agreed.user_features is not None
    by_user = np.stack(codes or [np.ones(data.n_users, np.int32)], 1)
    by_user[0] = agreed.user_features[0]
    shared = {name: getattr(agreed, name) for name in ("item_tokens", "titles", "item_features", "feature_names")}
    items = _in_terms_of(data.item_tokens, agreed.item_tokens, "items", settings)[data.items]
    return replace(data, items=items.astype(np.int32), user_features=by_user, **shared)


def _site_samples(settings: Settings, agreed: Samples) -> Samples:
    data = load_samples(settings)
    for fact in ("shape", "channels", "rate"):
        if (own := getattr(data, fact)) and (common := getattr(agreed, fact)) and own != common:
            raise InputError(f"{settings['dataset']} has the {fact} {own}, and the sites agreed on {common}.")
    y = _in_terms_of(data.classes, agreed.classes, "classes", settings)[data.y]
    return replace(data, y=y, classes=agreed.classes, mean=agreed.mean, deviation=agreed.deviation)


def site_data(settings: Settings, agreed: Dataset | Samples) -> Dataset | Samples:
    return _site_events(settings, agreed) if isinstance(agreed, Dataset) else _site_samples(settings, agreed)
