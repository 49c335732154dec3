"""Cross-domain data: who belongs where, one domain on its own, and the labels that a model is shown."""

from dataclasses import replace

import numpy as np

from recbole_ext import mapped
from recbole_ext.data.atomic import renumber
from recbole_ext.data.dataset import DOMAINS, Dataset, Split, rows_of
from recbole_ext.errors import BadSetting, NotFound, OverLimit, quoted, some, suggestion

MAX_DOMAINS = 1000


def with_domains(data: Dataset, indices: np.ndarray, tokens: list[str]) -> Dataset:
    """`indices` has each event's place in `tokens`, whose first is the blank. Domains are numbered from 0."""
    used = np.flatnonzero(mapped.tally(indices, len(tokens)))
    if not used.any():
        return data
    if len(used) > MAX_DOMAINS:
        raise OverLimit(
            f"The domain column has {len(used):,} values, and the limit is {MAX_DOMAINS:,}. If it means something "
            "else, use --set DOMAIN_FIELD=null.",
            limit=MAX_DOMAINS,
        )
    names = [tokens[index] or "(none)" for index in used]
    domains = mapped.each(lambda own: np.searchsorted(used, own).astype(np.int16), indices)
    return replace(data, domain_tokens=names).with_columns(domains=domains)


def find_domain(data: Dataset, name: str) -> int:
    if data.domains is None:
        raise NotFound(f"This data has no domains, so there is no domain {quoted(name)}.", name=name)
    if name not in data.domain_tokens:
        hint = suggestion(name, data.domain_tokens)
        raise NotFound(f"There is no domain {quoted(name)}, only {some(data.domain_tokens, 20)}.{hint}", name=name)
    return data.domain_tokens.index(name)


def usual_domains(data: Dataset) -> np.ndarray:
    """(items) the domain that models are most often shown for each item."""
    pairs, counts = np.zeros((2, 0), np.int64)
    for items, shown in mapped.blocks(data.items, data.model_columns[DOMAINS]):
        pairs, places = np.unique(np.append(pairs, items.astype(np.int64) * MAX_DOMAINS + shown), return_inverse=True)
        counts = np.bincount(places, np.append(counts, np.ones(len(items))))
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
    held_out, bare = data.parts[inside[firsts]] > Split.TRAIN, data.history_end(inside[firsts])
    bare = bare[held_out & (bare > data.offsets[sequences])]
    events = np.sort(np.concatenate([inside, bare - 1]))  # The event before stands in for the history.
    stand_in = data.domains[events] != domain
    items, item_tokens = renumber(np.where(stand_in, 0, data.items[events]), data.item_tokens)
    owners, user_tokens = renumber(data.sequence_users[sequences], data.user_tokens)
    used, columns = np.union1d([0], data.items[inside]), rows_of(data.columns, events)
    for key in data.named("columns"):
        columns[key][stand_in] = 0
    return replace(
        data,
        user_tokens=user_tokens,
        item_tokens=item_tokens,
        titles=[data.titles[item] for item in used],
        sequence_users=owners,
        offsets=np.append(np.searchsorted(events, data.offsets[sequences]), len(events)),
        items=items,
        parts=np.where(stand_in, Split.CONTEXT, data.parts[events]).astype(np.int8),
        columns=columns,
        item_columns=rows_of(data.item_columns, used),
        user_columns=rows_of(data.user_columns, np.union1d([0], data.sequence_users[sequences])),
        domain_tokens=[name],
        merged_fingerprint=data.fingerprint(),
    ).with_columns(domains=np.zeros(len(events), np.int16), origins=events, tied=None, shown_domains=None)


def with_unrelated_domain(data: Dataset, generator: np.random.Generator) -> Dataset:
    """Pairs the users at random, and makes one user of each pair, whose two histories alternate at random.

    The second history gets its own copies of the items, and is the domain `unrelated`. Every event keeps its part, and
    its order within its domain. Times are dropped, since the two histories have no common clock.
    """
    if data.domains is not None or len(data.sequence_users) != data.n_users - 1 or len(data.sequence_users) < 2:
        raise BadSetting("unrelated_domain needs data without domains, with two or more users and one history each.")
    if data.baskets is not None:
        raise BadSetting("unrelated_domain would mix other events into baskets. Set tie_order to file.")
    places, lengths = generator.permutation(len(data.sequence_users)), np.diff(data.offsets)
    pairs, second = np.repeat(places // 2, lengths), np.repeat(places % 2, lengths)
    stages, draws = (
        np.maximum(data.parts if data.periods is None else data.periods, Split.TRAIN),
        generator.random(len(pairs)),
    )
    moments = draws[np.lexsort((draws, stages, data.event_users()))]
    order = np.lexsort((moments, stages, pairs))
    copies = [f"{token} (unrelated)" for token in data.item_tokens[1:]]
    items, item_tokens = renumber((data.items + second * len(copies))[order], data.item_tokens + copies)
    originals = np.concatenate([[0], (np.unique(data.items + second * len(copies)) - 1) % len(copies) + 1])
    users = np.concatenate([[0], data.sequence_users[np.argsort(places)[::2]]])
    return replace(
        data,
        user_tokens=[data.user_tokens[user] for user in users],
        item_tokens=item_tokens,
        titles=[data.titles[item] for item in originals],
        sequence_users=np.arange(1, len(users), dtype=data.sequence_users.dtype),
        offsets=np.concatenate([[0], np.cumsum(np.bincount(pairs))]),
        items=items.astype(data.items.dtype),
        parts=data.parts[order],
        columns=rows_of(data.columns, order),
        item_columns=rows_of(data.item_columns, originals),
        user_columns=rows_of(data.user_columns, users),
        domain_tokens=["own", "unrelated"],
        per_second=None,
    ).with_columns(domains=second[order].astype(np.int16), seconds=None, tied=None)
