"""Boosts, reserved places and diversity: how a list departs from the order of the model's scores."""

import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from recbole_ext.data.dataset import Dataset
from recbole_ext.data.features import ItemTable
from recbole_ext.errors import BadArgument, OverLimit, quoted
from recbole_ext.io.ids import IdIndex
from recbole_ext.ops.scores import best_items
from recbole_ext.serving.rules import Rules

Scale = Literal["log", "linear", "probability"]  # How a model's scores relate to an item's odds.
Amounts = str | Sequence[str] | Mapping[str, float] | None
MOST_DIVERSE, _LEAST_POOL, _POOL_FACTOR = 100, 50, 5  # The longest diverse list, and the items that it chooses from.
_WIDTH, _WORDS_SHARE, _LONGEST_TEXT, _ROWS_AT_ONCE = 1024, 0.75, 200, 32


def _unit_rows(matrix: Any) -> Any:
    return scipy.sparse.diags_array(1 / np.sqrt((matrix * matrix).sum(1)).clip(1e-9)) @ matrix


def _hashed(items: np.ndarray, features: np.ndarray, n_items: int) -> Any:
    """(V, _WIDTH) sparse unit rows. A feature weighs more the fewer items have it, and not at all if one has."""
    pairs = np.unique(features.astype(np.int64) * n_items + items)
    distinct, of_pair, counts = np.unique(pairs // n_items, return_inverse=True, return_counts=True)
    generator, weights = np.random.default_rng(0), np.log(len(np.unique(items)) / counts) * (counts > 1)
    columns, signs = generator.integers(_WIDTH, size=len(distinct)), generator.choice([-1, 1], len(distinct))
    cells = pairs % n_items, columns[of_pair]
    return _unit_rows(scipy.sparse.csr_array(((weights * signs)[of_pair], cells), (n_items, _WIDTH)))


class Likeness:
    """How alike two items are: by the words of their titles and columns, and by the users who took both.

    It does not depend on the model, so the variety of two models' lists can be compared.
    """

    def __init__(self, data: Dataset, tables: Iterable[ItemTable], index: IdIndex) -> None:
        words = [
            (index.find(token), zlib.crc32(f"{name} {word}".encode(errors="replace")))
            for table in tables
            for name, cells in table["columns"].items()
            for token, cell in zip(table["ids"], cells, strict=True)
            for text in ([cell] if isinstance(cell, str) else cell)
            for word in re.findall(r"\w+(?:\.\d+)?", text[:_LONGEST_TEXT].lower())
        ]
        items, features = np.array(words, np.int64).reshape(-1, 2).T
        by_words = _hashed(items, features, data.n_items)
        by_users = _hashed(data.items, data.event_users(), data.n_items)
        joined = math.sqrt(_WORDS_SHARE) * by_words + math.sqrt(1 - _WORDS_SHARE) * by_users
        self._rows = _unit_rows(joined).astype(np.float32).tocsr()

    def vectors(self, items: np.ndarray) -> np.ndarray:
        """(B, C) to (B, C, W). Their products are the likenesses."""
        return self._rows[items.ravel()].toarray().reshape(*items.shape, _WIDTH)

    def variety(self, lists: np.ndarray) -> np.ndarray:
        """(B, k) to (B): 1 less the mean likeness of two items in a list."""
        vectors, sizes = self.vectors(lists) * (lists > 0)[..., None], (lists > 0).sum(1)
        between = np.square(vectors.sum(1)).sum(1) - np.square(vectors).sum((1, 2))
        return 1 - between / np.maximum(sizes * (sizes - 1), 1)


class Favour(NamedTuple):
    """A boost's factor or a number of reserved places, for the items that meet a condition."""

    condition: str
    amount: float
    items: Tensor  # (V) a mask.

    def __str__(self) -> str:
        return f"{self.condition}:{self.amount:g}"


def as_texts(given: Any) -> Any:
    """A mapping from conditions to amounts, as the command line spells them. Anything else stays as it is."""
    return [f"{key}:{value}" for key, value in given.items()] if isinstance(given, Mapping) else given


def favours(kind: str, given: Amounts, rules: Rules, device: torch.device, warnings: list[str]) -> Iterator[Favour]:
    """`kind` is boost or reserve."""
    texts = as_texts(given) or ()
    for text in [texts] if isinstance(texts, str) or not isinstance(texts, Iterable) else texts:
        match = re.fullmatch(r"(.+):\s*(\d*\.?\d+(?:[eE][-+]?\d+)?)\s*", str(text))
        if not match or not 1e-9 <= (amount := float(match[2])) <= 1e9 or (kind == "reserve" and amount % 1):
            wanted = "a factor above 0" if kind == "boost" else "a number of places"
            raise BadArgument(
                f"{kind} {quoted(text)} should be a condition, a colon and {wanted}, as in 'brand=Acme:2'."
            )
        found = rules.allowed(None, None, match[1])
        warnings += found.warnings
        yield Favour(match[1].strip(), amount, torch.as_tensor(found.items, device=device))


def check_diversity(diversity: Any) -> float:
    if not isinstance(diversity, Real) or not 0 <= float(diversity) <= 1:
        raise BadArgument(f"diversity is {quoted(diversity)}: should be a number from 0 to 1.")
    return float(diversity)


@dataclass(frozen=True, eq=False)
class Shaping:
    boosts: tuple[Favour, ...] = ()
    reserves: tuple[Favour, ...] = ()
    diversity: float = 0.0
    likeness: Likeness | None = None  # Diversity needs it.

    def described(self) -> dict[str, Any]:
        own = {"boost": [*map(str, self.boosts)], "reserve": [*map(str, self.reserves)], "diversity": self.diversity}
        return {key: value for key, value in own.items() if value}

    @property
    def favoured(self) -> tuple[Favour, ...]:
        """A model that scores only its own candidates takes some of each of these among them."""
        return (*(boost for boost in self.boosts if boost.amount > 1), *self.reserves)

    def check_length(self, k: int) -> None:
        if (reserved := sum(one.amount for one in self.reserves)) > k:
            raise BadArgument(f"{reserved:g} places are reserved in a list of {k}. Reserve fewer, or raise k.")
        if self.diversity and k > MOST_DIVERSE:
            raise OverLimit(f"With diversity, a list may have {MOST_DIVERSE} items, and k is {k}.", limit=MOST_DIVERSE)

    def boosted(self, scores: Tensor, scale: Scale) -> Tensor:
        """(B, V) with the odds multiplied. A left-out item stays at -inf."""
        if not self.boosts:
            return scores
        factors = torch.stack([torch.where(one.items, one.amount, 1.0) for one in self.boosts]).prod(0)
        if scale == "log":
            return scores + factors.log()
        positive = scores * factors if scale == "linear" else scores * factors / (1 + scores * (factors - 1))
        return torch.where(scores > 0, positive, scores / factors)

    def best(self, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """As `best_items`, but with the reserved places and the diversity."""
        if not (self.reserves or self.diversity):
            return best_items(scores, k)
        items = torch.from_numpy(np.concatenate([self._chosen(part, k) for part in scores.split(_ROWS_AT_ONCE)]))
        return scores.gather(1, items.to(scores.device)), items

    def _chosen(self, scores: Tensor, k: int) -> np.ndarray:
        """By maximal marginal relevance. Once the places left are all needed, only reserved items may take them."""
        size = max(_LEAST_POOL, _POOL_FACTOR * k) if self.diversity else k
        pools = [best_items(scores, size)[1]]
        pools += [best_items(scores.masked_fill(~one.items, -torch.inf), int(one.amount))[1] for one in self.reserves]
        on_device, rows = torch.cat(pools, 1), np.arange(len(scores))
        items, values = on_device.cpu().numpy(), scores.gather(1, on_device).double().cpu().numpy()
        free, values = items > 0, np.where(items > 0, values, 0)
        lowest = np.where(free[:, :size], values[:, :size], values[:, :1]).min(1, keepdims=True)
        relevance = (1 - self.diversity) * (values - lowest) / np.maximum(values[:, :1] - lowest, 1e-9)
        shape = len(self.reserves), *items.shape
        meets = np.array([one.items[on_device].cpu().numpy() for one in self.reserves], bool).reshape(shape)
        needs = np.array([(pool > 0).sum(1).cpu().numpy() for pool in pools[1:]], int).reshape(shape[:2])
        vectors = self.likeness.vectors(items) if self.diversity and self.likeness else None
        chosen, nearest = np.zeros((len(items), k), np.int64), np.zeros(items.shape)
        for place in range(k):
            wanted = (meets & (needs > 0)[..., None]).any(0) | (needs.clip(0).sum(0) < k - place)[:, None]
            picks = np.where(free & wanted, relevance - self.diversity * nearest, -np.inf).argmax(1)
            chosen[:, place] = items[rows, picks] * free[rows, picks]
            free &= items != chosen[:, place, None]
            needs -= meets[:, rows, picks]
            if vectors is not None:
                nearest = np.maximum(nearest, (vectors @ vectors[rows, picks][..., None])[..., 0])
        return chosen

    def remarks(self, item: int) -> Iterator[str]:
        """What a reason says of them."""
        for one in self.boosts:
            if one.items[item] and one.amount != 1:
                yield f"{'boosted' if one.amount > 1 else 'lowered'} by {one.condition}"
        yield from (f"places are reserved for {one.condition}" for one in self.reserves if one.items[item])


PLAIN = Shaping()
