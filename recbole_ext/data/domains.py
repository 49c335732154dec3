"""Cross-domain data: who belongs where, one domain on its own, and the labels that a model is shown."""

from dataclasses import replace

import numpy as np

from recbole_ext.data.columns import renumber
from recbole_ext.data.dataset import DOMAINS, Dataset, Part, rows_of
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
    return replace(data, domain_tokens=names).with_columns(domains=np.searchsorted(used, indices).astype(np.int16))


def find_domain(data: Dataset, name: str) -> int:
    if data.domains is None:
        raise InputError(f"This data has no domains, so there is no domain {quoted(name)}.")
    if name not in data.domain_tokens:
        hint = suggestion(name, data.domain_tokens)
        raise InputError(f"There is no domain {quoted(name)}, only {some(data.domain_tokens, 20)}.{hint}")
    return data.domain_tokens.index(name)


def usual_domains(data: Dataset) -> np.ndarray:
    """(items) the domain that models are most often shown for each item."""
    shown = data.model_columns[DOMAINS]
    pairs, counts = np.unique(data.items.astype(np.int64) * MAX_DOMAINS + shown, return_counts=True)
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
    used, columns = np.union1d([0], data.items[inside]), rows_of(data.columns, events)
    for key in data.named("columns"):
        columns[key][stand_in] = 0
    return replace(
        data,
        user_tokens=user_tokens,
        item_tokens=item_tokens,
        titles=[data.titles[item] for item in used],
        owners=owners,
        offsets=np.append(np.searchsorted(events, data.offsets[sequences]), len(events)),
        items=items,
        parts=np.where(stand_in, Part.CONTEXT, data.parts[events]).astype(np.int8),
        columns=columns,
        item_columns=rows_of(data.item_columns, used),
        user_columns=rows_of(data.user_columns, np.union1d([0], data.owners[sequences])),
        domain_tokens=[name],
        merged_fingerprint=data.fingerprint(),
    ).with_columns(domains=np.zeros(len(events), np.int16), origins=events, tied=None, shown_domains=None)
