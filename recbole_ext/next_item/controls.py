"""Deliberate changes to a split data set, which test what a model really uses."""

from dataclasses import replace

import numpy as np

from recbole_ext.config.settings import Settings
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.data.domains import relabelled
from recbole_ext.errors import InputError

# Shown beside every score when they are on.
CONTROL_KEYS = (
    "randomise_times",
    "time_scale",
    "holdout_items",
    "shuffle_text",
    "embedding_noise",
    "permute_domains",
    "corrupt_domains",
    "block_cross_domain",
    "single_domain",
)


def randomised_times(data: Dataset, generator: np.random.Generator) -> np.ndarray:
    """Times drawn uniformly over each sequence's own span, in the same order."""
    assert data.seconds is not None
    lengths, starts = np.diff(data.offsets), data.offsets[:-1]
    low, high = (np.repeat(end.reduceat(data.seconds, starts), lengths) for end in (np.minimum, np.maximum))
    shares = generator.random(len(data.items))
    return low + (high - low) * shares[np.lexsort((shares, np.repeat(starts, lengths)))]


def without_training_events_of(data: Dataset, items: np.ndarray) -> Dataset:
    """The items keep only their validation and test events, as if they had just been released."""
    keep = ~np.isin(data.items, items) | (data.parts > Part.TRAIN)
    emptied = np.add.reduceat(keep.astype(np.int64), data.offsets[:-1]) == 0
    keep[data.offsets[1:][emptied] - 1] = True  # Every user keeps an event. A lone one trains nothing.
    parts = np.where(np.repeat(emptied, np.diff(data.offsets)), Part.CONTEXT, data.parts).astype(np.int8)
    return replace(data, parts=parts).select(keep)


def apply_controls(data: Dataset, settings: Settings) -> Dataset:
    generator = np.random.default_rng(settings["control_seed"])
    if settings["holdout_items"]:
        count = round(settings["holdout_items"] * (data.n_items - 1))
        data = without_training_events_of(data, generator.permutation(np.arange(1, data.n_items))[:count])
    if settings["randomise_times"] or settings["time_scale"]:
        if data.seconds is None:
            raise InputError(f"randomise_times and time_scale need timestamps, and {settings['dataset']} has none.")
        seconds = randomised_times(data, generator) if settings["randomise_times"] else data.seconds
        data = replace(data, seconds=seconds * (settings["time_scale"] or 1))
    if settings["permute_domains"] or settings["corrupt_domains"]:
        data = relabelled(data, settings, generator)
    return data
