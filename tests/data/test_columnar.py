"""The fast reader and the fast sort, against the plain ones."""

from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recbole_ext.arrays import stable_order
from recbole_ext.data import columnar
from recbole_ext.data.atomic import AtomicFile
from recbole_ext.data.events import _order_and_times
from recbole_ext.errors import InputError
from recbole_ext.next_item.loading import load_dataset
from tests.support import Recorder, settings_for, write_file

HEADER = "user_id:token\titem_id:token\trating:float\ttimestamp:float\tdomain:token\tnote:token"
IDS = st.sampled_from(["1", "01", "a b", "NULL", "é", "#x", "\\N", "a,b", "a" * 20])
TIMES = st.sampled_from(["5", "007", "170000000012345678", "5.", "5.25", "5.250"])
ROWS = st.tuples(IDS, IDS, st.sampled_from(["1", "4.5", ""]), TIMES, st.sampled_from(["x", "y", ""]), st.just('a "b'))
ODD_CELLS = st.sampled_from(["", " 1", "1 ", '"1"', "-3", "1e3", "x\ty", "1\r", "1\n", "\x0b", "\0", "9" * 19])


def outcome(least_bytes, **options):
    progress = Recorder()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columnar, "LEAST_BYTES", least_bytes)
        try:
            arrays, texts = load_dataset(settings_for("log", **options), progress).stored()
        except InputError as error:
            return str(error)
    return {name: (x.dtype, x.tolist()) for name, x in arrays.items()}, texts, progress.warnings, progress.notes


@pytest.mark.slow
@settings(max_examples=120)
@given(
    rows=st.lists(ROWS.map(list), min_size=1, max_size=12),
    odd=st.none() | st.tuples(st.integers(0, 5), ODD_CELLS),
    end=st.sampled_from(["\n", "\r\n", "\n\n"]),
    options=st.sampled_from([{}, {"val_interval": {"rating": "[2,inf)", "domain": ["x"]}}, {"tie_order": "recbole"}]),
)
def test_a_large_file_loads_as_a_small_one_does(rows, odd, end, options):
    if odd:
        rows[0][odd[0]] = odd[1]
    write_file("log", "\ufeff" + end.join([HEADER, *map("\t".join, rows)]) + end)
    assert outcome(0, **options) == outcome(2**60, **options)


def test_a_huge_file_is_grouped_in_portions(monkeypatch):
    lines = (f"u{n * n % 31}\ti{n % 13}\t1\t{n}\t{'x' * (n % 3)}\t\n" for n in range(200))
    write_file("log", f"{HEADER}\n{''.join(lines)}")
    expected = outcome(2**60)
    monkeypatch.delattr(AtomicFile, "rows")
    monkeypatch.setattr(columnar, "GROUPED_BYTES", 200)
    assert outcome(0) == expected


def test_a_regular_file_is_not_read_line_by_line(monkeypatch):
    write_file("log", f"{HEADER}\n" + "".join(f"u\ti{n % 3}\t1\t{9 - n}.5\tx\t\n" for n in range(5)))
    monkeypatch.delattr(AtomicFile, "rows")
    assert outcome(0)[0]["items"][1] == [2, 1, 3, 2, 1]


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([-(2**63), -1, 0, 2**40, 2**63 - 1]), st.floats(0, 1))))
def test_the_order_is_lexsorts(rows):
    keys = [np.array([row[index] for row in rows], kind) for index, kind in enumerate((np.int8, np.int64, np.float32))]
    for chosen in (keys, keys[::-1], keys[:1]):
        assert stable_order(chosen).tolist() == np.lexsort(chosen).tolist()


@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 7, 1_700_000_000, 10**17]),
            st.sampled_from(["0", "5", "001", "0010", "000001", "1" * 12]),
        ),
        min_size=1,
    )
)
def test_decimal_times_sort_and_tie_exactly(times):
    texts = [f"{whole}.{digits}" for whole, digits in times]
    wholes, fractions = np.array([whole for whole, _ in times]), np.array([float(f"0.{digits}") for _, digits in times])
    order, seconds = _order_and_times(wholes.copy(), fractions.copy(), True)
    exact = np.unique([Decimal(text) for text in texts], return_inverse=True)[1]
    assert np.array_equal(np.unique(order, return_inverse=True)[1], exact) and np.array_equal(
        seconds, wholes + fractions
    )


def test_a_lack_of_memory_is_said_and_changes_no_result(monkeypatch):
    write_file("log", "\n".join([HEADER, *(f"u{n % 3}\ti{n % 5}\t1\t{n}\tx\tn" for n in range(20))]))
    monkeypatch.setattr(columnar, "_MB_PER_THREAD", 1)
    monkeypatch.setattr(columnar, "_MB_PER_COLUMN", 0)
    *found, notes = outcome(0)
    assert found == [*outcome(2**40)[:3]] and "line by line" in notes[0]
