import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.errors import BadArgument
from recbole_ext.io.filters import Condition, parse_condition, sql_test
from recbole_ext.io.values import BLANKS

DATABASE = duckdb.connect()
NUMBERS = st.sampled_from(["0", "1", "1.0", "-1.50", "007", "1e3", "1e999", ".5", "+2."])
DATES = st.sampled_from(["2024-01-31", "2024-02-01"])
WORDS = st.sampled_from(["", "nan", "inf", "1_0", "2,5", "1,200", "0x1", "a'); --", "2024-01-31 10:00"]) | st.text(
    "01.e- \t\xa0aA|٣"
)
EQUALITIES = st.tuples(st.sampled_from(["=", "!="]), st.lists(NUMBERS | WORDS, min_size=1).map(",".join))
COMPARISONS = st.tuples(st.sampled_from(["<", "<=", ">", ">="]), NUMBERS | DATES)


@given(EQUALITIES | COMPARISONS, st.none() | NUMBERS | DATES | WORDS)
def test_python_and_sql_agree(parts, cell):
    condition = parse_condition("x" + "".join(parts))
    test, value = sql_test(condition, "x")
    cell = cell and cell.strip(BLANKS)
    (result,) = DATABASE.execute(f"SELECT {test} FROM (SELECT ?::VARCHAR AS x)", [value, cell]).fetchone()
    assert result is condition.matches(cell)


@pytest.mark.parametrize(
    ("text", "kept", "dropped"),
    [
        ("x=view, cart", ["View", " cart", "a|cart"], ["views", "", None]),
        ('x="a,b"', ["a,b"], ["a"]),
        ("x!=", ["a"], ["", None]),
        ("x==7", ["7", "7.0", 7.0], ["007"]),
        ("x>9", ["10", "9.5"], ["9", "a", None]),
        ("x<=2024-01-31", ["2024-01-31 23:00"], ["2024-02-01", "01/01/2024"]),
    ],
)
def test_what_a_condition_keeps(text, kept, dropped):
    assert [cell for cell in kept + dropped if parse_condition(text).matches(cell)] == kept


def test_a_column_may_have_spaces():
    assert parse_condition("Unit Price != 0") == Condition("Unit Price", "!=", ("0",))


@pytest.mark.parametrize("text", ["x", "=a", "x>a", "x>1,2", "x>", "x=\udcff"])
def test_bad_conditions_are_refused(text):
    with pytest.raises(BadArgument, match="--where"):
        parse_condition(text)
