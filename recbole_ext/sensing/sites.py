"""Sensing at real sites: the classes and statistics that the sites agree on, and a site's data in those terms."""

from dataclasses import replace
from typing import Any

from recbole_ext.data.columns import in_shared_vocabulary
from recbole_ext.errors import InputError
from recbole_ext.sensing.loading import load_samples
from recbole_ext.sensing.samples import Samples
from recbole_ext.sensing.settings import HOLDOUTS, SensingSettings


def shared_vocabulary(settings: SensingSettings) -> Samples:
    """The classes, shape and statistics of a public sample."""
    whole: Any = {"partition": "dirichlet", "n_clients": 1, "min_client_samples": 1, "test_share": 0, "valid_share": 0}
    data = load_samples(settings | (whole | dict.fromkeys(HOLDOUTS)))
    empty = {name: getattr(data, name)[:0] for name in ("x", "y", "clients", "parts", "unseen", "client_names")}
    return replace(data, **empty, partition="at each site")


def site_data(settings: SensingSettings, shared: Samples) -> Samples:
    data = load_samples(settings)
    for fact in ("shape", "channels", "rate"):
        if (own := getattr(data, fact)) and (common := getattr(shared, fact)) and own != common:
            raise InputError(f"{settings['dataset']} has the {fact} {own}, and the sites agreed on {common}.")
    y = in_shared_vocabulary(data.classes, shared.classes, "classes", settings["dataset"])[data.y]
    return replace(data, y=y, classes=shared.classes, mean=shared.mean, deviation=shared.deviation)
