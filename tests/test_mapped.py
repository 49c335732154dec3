"""Each operation on mapped arrays against NumPy's own."""

import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext import mapped
from recbole_ext.io.ids import IdIndex, MappedIds, in_name_order

KEYS = st.lists(st.sampled_from([0, 0, 0, 1, 5, 6, 30]) | st.integers(0, 30), min_size=1, max_size=90)


@pytest.fixture(autouse=True)
def small_memory(monkeypatch):
    monkeypatch.setattr(mapped, "LARGE", 16)


@given(KEYS, st.sampled_from([np.int32, np.float64, "S2"]))
def test_sorting_is_stable(values, kind):
    key = np.array(values).astype(kind)
    ordered, rows = mapped.sorted_rows(key, mapped.arange(len(key)))
    assert rows.tolist() == np.argsort(key, kind="stable").tolist() and np.array_equal(ordered, np.sort(key))
    assert mapped.inverse(rows).tolist() == np.argsort(rows).tolist()
    assert mapped.ranked(key, [len(key) - 1, 0, len(key) // 2]) == ordered[[-1, 0, len(key) // 2]].tolist()


@given(KEYS)
def test_blocks_give_what_the_whole_gives(values):
    x, odd = np.array(values), np.array(values) % 2 == 1
    assert mapped.where(np.asarray, odd).tolist() == np.flatnonzero(odd).tolist()
    assert mapped.compress(x, odd).tolist() == x[odd].tolist()
    assert mapped.running_sums(odd).tolist() == np.cumsum(odd).tolist()
    assert mapped.tally(x, 31, odd).tolist() == np.bincount(x[odd], minlength=31).tolist()
    assert mapped.count_runs(lambda own: own // 2, np.sort(x)) == len(np.unique(x // 2))
    shards = list(mapped.shards(offsets := np.append(0, np.cumsum(x))))
    assert [row for rows, _ in shards for row in range(rows.start, rows.stop)] == list(range(len(x)))
    assert all(at[-1] - at[0] <= 16 or len(at) == 2 for _, at in shards) and shards[-1][1][-1] == offsets[-1]


@given(st.lists(st.text("ab0é𝄞.1", min_size=1, max_size=4), unique=True, max_size=50), st.text("a0é.1", max_size=4))
def test_mapped_ids_are_as_a_list(tokens, asked):
    tokens = ["", *tokens]
    ids = MappedIds(np.array([token.encode() for token in tokens]))
    assert list(ids) == tokens and list(ids[1:3]) == tokens[1:3]
    assert in_name_order(ids).tolist() == in_name_order(tokens).tolist()
    ours, plain = IdIndex(ids), IdIndex(tokens)
    assert [ours.find(token) for token in (*tokens, asked)] == [plain.find(token) for token in (*tokens, asked)]
    assert ours.add("new") == plain.add("new") == ours.find("new")


def test_a_result_is_remembered_only_while_its_source_lives():
    source, calls = np.arange(3), []
    for _ in range(2):
        assert mapped.remembered("sum", [source, None], lambda: calls.append(1) or 3) == 3
    before = len(mapped._remembered)
    del source
    gc.collect()
    assert len(calls) == 1 and len(mapped._remembered) < before
