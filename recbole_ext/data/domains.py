"""Cross-domain data: who belongs where, one domain on its own, and the labels that a model is shown."""

from dataclasses import replace

import numpy as np

from recbole_ext.data.columns import renumber
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.errors import InputError, quoted, some, suggestion

MAX_DOMAINS = 1000


def with_domains(data: Dataset, indices: np.ndarray, tokens: list[str]) -> Dataset:
    """`indices` has each event's place in `tokens`, whose first is the blank. Domains are numbered from 0."""
    used = np.flatnonzero(np.bincount(indices))
    if not used.any():
        return data
    if len(used) > MAX_DOMAINS:
        raise InputError(
            f"The domain column has {len(used):,} values, and the limit is {MAX_DOMAINS:,}. If it means something "
            "else, use --set DOMAIN_FIELD=null."
        )
    names = [tokens[index] or "(none)" for index in used]
    return replace(data, domains=np.searchsorted(used, indices).astype(np.int16), domain_tokens=names)


def find_domain(data: Dataset, name: str) -> int:
    if data.domains is None:
        raise InputError(f"This data has no domains, so there is no domain {quoted(name)}.")
    if name not in data.domain_tokens:
        hint = suggestion(name, data.domain_tokens)
        raise InputError(f"There is no domain {quoted(name)}, only {some(data.domain_tokens, 20)}.{hint}")
    return data.domain_tokens.index(name)


def usual_domains(data: Dataset) -> np.ndarray:
    """(items) the label that each item has most often."""
    assert data.labels is not None
    pairs, counts = np.unique(data.items.astype(np.int64) * MAX_DOMAINS + data.labels, return_counts=True)
    pairs = pairs[np.lexsort((counts, pairs // MAX_DOMAINS))]
    last = np.append(np.diff(pairs // MAX_DOMAINS) > 0, True)
    usual = np.zeros(data.n_items, np.int16)
    usual[pairs[last] // MAX_DOMAINS] = pairs[last] % MAX_DOMAINS
    return usual


def single_domain(data: Dataset, name: str) -> Dataset:
    """Only this domain's events. Its validation and test cases stay exactly those of the merged data.

    A case with no earlier event in the domain keeps its place, with a lone padding item for a history.
    """
    domain = find_domain(data, name)
    assert data.domains is not None
    inside = np.flatnonzero(data.domains == domain)
    sequences, firsts = np.unique(data.sequence_of(inside), return_index=True)
    bare = inside[firsts]
    bare = bare[(data.parts[bare] > Part.TRAIN) & (bare > data.offsets[sequences])]
    events = np.sort(np.concatenate([inside, bare - 1]))  # The event before stands in for the history.
    stand_in = data.domains[events] != domain
    items, item_tokens = renumber(np.where(stand_in, 0, data.items[events]), data.item_tokens)
    owners, user_tokens = renumber(data.owners[sequences], data.user_tokens)
    return Dataset(
        user_tokens,
        item_tokens,
        titles=renumber(data.items[inside], data.titles)[1],
        owners=owners,
        offsets=np.append(np.searchsorted(events, data.offsets[sequences]), len(events)),
        items=items,
        parts=np.where(stand_in, Part.CONTEXT, data.parts[events]).astype(np.int8),
        seconds=None if data.seconds is None else data.seconds[events],
        split=data.split,
        domains=np.zeros(len(events), np.int16),
        domain_tokens=[name],
        origins=events,
    )
