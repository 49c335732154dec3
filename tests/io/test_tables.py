import bz2
import csv
import gzip
import io
import json
import lzma
import shutil
import zipfile
from pathlib import Path

import duckdb
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recbole_ext.convert import run as conversion
from recbole_ext.data.dataset import Split
from recbole_ext.io import lines, table_base
from recbole_ext.next_item.loading import load_dataset
from tests.convert.support import convert, loaded, refusal, saved, written
from tests.support import recx, refused, sequences_of, settings_for, target_tokens

CLEAN = "user_id,item_id,rating,timestamp\nu1,007,4.5,30\nu1,1e3,3,10\nu2,1000,,20\nu2,NB,1,5\n"
ROWS = [["u1", "007", "4.5", "30"], ["u1", "1e3", "3", "10"], ["u2", "1000", "", "20"], ["u2", "NB", "1", "5"]]
EXPECTED = [["user_id:token", "item_id:token", "rating:float", "timestamp:float"], *ROWS]
JSON_LINES = "".join(
    json.dumps({"userId": u, "productId": i, "Stars": float(r) if r else None, "ts": int(t)}) + "\n"
    for u, i, r, t in ROWS
)


def zipped(**files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("it's [a] * {file}.CSV", CLEAN),
        ("a.tsv", CLEAN.replace(",", "\t")),
        ("a.txt", CLEAN.replace(",", " ")),
        ("a.csv", "sep=;\n" + CLEAN.replace(",", ";").replace("4.5", "4,5")),
        ("a.csv", CLEAN.replace(",", " , ")),
        ("a.csv", "\ufeff" + CLEAN.replace("\n", "\r\n", 2)),
        ("a.csv", CLEAN.replace("\n", "\r")),
        ("a.csv", CLEAN.replace("\n", ",\n")),
        ("a.csv", CLEAN.replace("\n", "\n\n  \n,,,\n")),
        ("a.csv", "User and item export by time\nMade: today, by me\n\n" + CLEAN),
        ("a.csv", CLEAN.replace("user_id,item_id,rating,timestamp", "User ID,ITEM-ID,Rating,Date Time")),
        ("a.csv", "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines())),
        ("a.csv.gz", gzip.compress(CLEAN.encode())),
        ("a.csv.bz2", bz2.compress(CLEAN.encode())),
        ("a.csv.xz", lzma.compress(CLEAN.encode())),
        ("a.csv.zst", lines.zstd.compress(CLEAN.encode())),
        ("a.zip", zipped(export=CLEAN)),
        ("a.jsonl", JSON_LINES),
        ("a.log.gz", gzip.compress(JSON_LINES.replace("\n", "\r\n\r\n").replace("userId", "USERID", 1).encode())),
    ],
    ids=range(20),
)
def test_a_table_as_people_save_it_gives_the_clean_result(name, content):
    record = convert("table", saved(name, content))
    assert written() == EXPECTED
    assert record["rows"] == record["kept"] + sum(record["dropped"].values())


def test_parquet_with_its_own_types():
    duckdb.sql(
        """COPY (FROM (VALUES (12345678901234567890123::HUGEINT::VARCHAR, 7.0::DOUBLE, true,
        TIMESTAMP_NS '2024-01-01 00:00:00.000000001')) t("user", item, clicked, "time")) TO 'a.parquet'"""
    )
    convert("table", "a.parquet")
    assert written()[1] == ["12345678901234567890123", "7", "1", "1704067200.000000001"]
    assert "as Parquet" in refusal("table", saved("b.parquet", CLEAN), code="bad_file")


def test_columns_can_be_named_and_are_never_run_as_sql():
    odd = """a"); DROP TABLE raw; --'"""
    text = io.StringIO()
    csv.writer(text).writerows([[odd, "what", "when", "label", "area"], ["'u", "i'", "5", "EMI", "x  y"]])
    convert(
        "table",
        saved("a.csv", text.getvalue()),
        "--user",
        odd,
        "--item",
        "WHAT",
        "--time",
        "when",
        "--label",
        "",
        "--domain",
        "area",
    )
    assert written() == [
        ["user_id:token", "item_id:token", "timestamp:float", "domain:token"],
        ["'u", "i'", "5", "x y"],
    ]


def test_no_header_and_no_time():
    path = saved("a.csv", "1,9\n1,8\n2,7\n")
    refusal("table", path, code="bad_file", flag="--columns")
    refusal("table", path, "--columns", "user,item", code="missing_column", role="time")
    convert("table", path, "--columns", "user,item", "--no-time")
    assert (sequences_of(loaded()), loaded().seconds) == ({"1": ["9", "8"], "2": ["7"]}, None)


@pytest.mark.parametrize(
    ("row", "message", "reason"),
    [
        ("u3,a,1", "does not have the table's 4 fields", "malformed row"),
        ("u3,a,1,2,3", "does not have the table's 4 fields", "malformed row"),
        ('u3,"a\tb",1,2', "tab or line break", "tab or line break in an id"),
        ("u3,a,1,", "no time", "no time"),
        ("u3,a,1,soon", "unreadable time: 'soon'", "unreadable time"),
        ("u3,a,good,2", "rating is not a number: 'good'", "rating is not a number"),
        ("u3,a,inf,2", "rating is not a number", "rating is not a number"),
    ],
)
def test_a_bad_row_is_named_by_its_line_or_counted(row, message, reason):
    path = saved("a.csv", f'Title\n\n{CLEAN}\nu4,b,"2\n",7\n{row}\nu4,c,2,8\n')
    rejected = refusal("table", path, code="bad_row")
    assert "a.csv, line 11: " in rejected and message in rejected and "--skip-bad-rows" in rejected
    record = convert("table", path, "--skip-bad-rows")
    assert (record["rows"], record["kept"], record["dropped"]) == (7, 6, {reason: 1})


@pytest.mark.parametrize("row", ['{"userId": "u", "productId"', "[1]", '{"userId": "u", "productId": 1}'])
def test_a_bad_json_line_is_named_or_counted(row):
    path = saved("a.jsonl", f"{JSON_LINES}\n{row}\n{JSON_LINES}")
    refusal("table", path, code="bad_row", where="a.jsonl, line 6")
    record = convert("table", path, "--skip-bad-rows")
    assert (record["rows"], record["kept"]) == (9, 8)


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_no_row_is_lost_or_invented_where_buffers_meet(form, monkeypatch):
    monkeypatch.setattr(table_base, "LINE_BYTES", 1000)
    rows = [{"user": f"u{n}", "item": "x" * (n % 31 + 1), "time": n, "note": '\n1,2,3,4\n"'} for n in range(5000)]
    text = io.StringIO()
    if form == "csv":
        csv.writer(text).writerows([list(rows[0]), *(row.values() for row in rows)])
    else:
        text.writelines(json.dumps(row) + "\n" for row in rows)
    convert("table", saved(f"a.{form}", text.getvalue()))
    assert written()[1:] == [[row["user"], row["item"], str(row["time"])] for row in rows]


def test_two_stray_quotes_never_join_rows():
    text = 'user,item,time,note\nu,a,1,"starts here\nu,b,2,\nu,c,3,a disk of 12"\n'
    assert "line 2: quoted text runs on" in refusal("table", saved("a.csv", text), code="bad_row")
    assert convert("table", saved("a.tsv", text.replace(",", "\t")))["kept"] == 3


def test_a_date_and_a_time_column_are_joined():
    convert("table", saved("a.csv", "User,Item,Date,Time\nu,a,2024-01-31,15:30\nu,b,2024-01-31,\n"))
    assert [row[2] for row in written()[1:]] == ["1706715000", "1706659200"]


def test_naming_the_title_and_domain_keeps_the_other_columns():
    items = saved("i.csv", "item_id,headline,title,section\n007,Big,small,news\n")
    convert("table", saved("a.csv", CLEAN), "--item-file", items, "--title", "headline", "--item-domain", "section")
    assert written("item")[0][1:] == ["title:token", "item_title:token", "domain:token"]
    assert (max(loaded().titles), loaded().domain_tokens) == ("Big", ["(none)", "news"])


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (CLEAN.replace("u1,1e3", 'u1,"1e3'), 3),
        (CLEAN.replace("u1,1e3", 'u1,"1e3').replace("NB", '"NB"'), 3),
        (CLEAN + 'u3,"cut', 6),
    ],
)
def test_an_unclosed_quote_never_swallows_rows(text, line):
    assert f"line {line}: a quoted field is not closed" in refusal(
        "table", saved("a.csv", text), "--skip-bad-rows", code="bad_row"
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", CLEAN.splitlines()[0], "no data rows"),
        ("a.csv", CLEAN.replace("u1", "\x81").encode("latin-1"), "--encoding"),
        ("a.csv", CLEAN.replace("item_id", "thing"), "--item"),
        (
            "a.csv",
            CLEAN.replace("user_id,item_id,rating,timestamp", "user,item,customer,time") + "u1,a,3,9",
            "both 'user' and 'customer'",
        ),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-6], "Cannot read"),
        ("a.csv", CLEAN + "x" * (lines.MAX_LINE * 2), "line 6 is longer than the limit"),
        ("a.jsonl", JSON_LINES + '{"a":' * 100_000, "line 5 is nested deeper than the limit"),
        ("a.json", json.dumps([1, 2], indent=1), "neither a JSON list of objects"),
        ("a.xlsx", "PK", "Save it as CSV"),
        ("a.zip", "PK", "Cannot unpack"),
    ],
    ids=range(11),
)
def test_files_that_are_refused(name, content, message):
    assert message in refusal("table", saved(name, content))


@pytest.mark.parametrize("name", ["../../../../escaped.csv", "/escaped.csv", "..\\..\\..\\..\\escaped.csv"])
def test_an_archive_writes_nothing_outside_its_folder(name):
    assert convert("table", saved("a.zip", zipped(**{name: CLEAN})))["kept"] == 4
    assert not list(Path().rglob("escaped.csv")) and not Path("/escaped.csv").exists()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings(encoding):
    convert("table", saved("a.csv", CLEAN.replace("u1", "é€").encode(encoding)), "--encoding", encoding)
    assert written()[1][0] == "é€"


def test_filters_account_for_every_row_and_equal_the_loaders():
    generator = np.random.default_rng(0)
    rows = [
        f"{generator.integers(50)},{generator.integers(60)},{generator.integers(1, 6)},{generator.integers(99)}"
        for _ in range(600)
    ]
    path = saved("a.csv", "\n".join(["user,item,rating,time", *rows]))
    record = convert("table", path, "--duplicates", "last", "--k-core", 5, "--min-rating", 2)
    filtered = sequences_of(loaded())
    assert set(record["dropped"]) == {"rating too low or missing", "duplicate", "outside the 5-core"}
    assert record["kept"] + sum(record["dropped"].values()) == 600
    convert("table", path, "--min-rating", 2)
    core = {"user_inter_num_interval": "[5,inf)", "item_inter_num_interval": "[5,inf)"}
    assert sequences_of(load_dataset(settings_for(rm_dup_inter="last", **core))) == filtered
    assert "No interactions are left" in refusal("table", path, "--k-core", 99, code="no_data")


def test_side_files():
    items = 'ID,Name,Price,Genres,Rating\n007,"""Blue""\nHarbour",1.5,Sci Fi|Drama,4\n007,Again,,,\nzz,Unused,2,,\n'
    users = saved("u.jsonl", '{"user": "u2", "zip": "01234", "likes": ["a b", "c"]}')
    record = convert("table", saved("a.csv", CLEAN), "--item-file", saved("i.csv", items), "--user-file", users)
    assert written("item")[:3] == [
        ["item_id:token", "title:token", "price:float", "genres:token_seq", "item_rating:token"],
        ["007", '"""Blue"" Harbour"', "1.5", "Sci_Fi Drama", "4"],
        ["1000", "", "", "", ""],
    ]
    assert written("user")[1] == ["u2", "01234", "a_b c"]
    assert record["side_files"]["item"] == {
        "rows": 3,
        "kept": 1,
        "dropped": {"repeated, or has no events": 2},
        "without_a_row": 3,
    }


def test_the_users_own_split():
    convert("table", saved("train.csv", CLEAN), "--test", saved("test.csv", "time,user,item\n99,u1,z\n"))
    data = loaded()
    assert (data.split, target_tokens(data), target_tokens(data, Split.VALID)) == ("files", ["z"], [])
    assert "your own split" in refusal(
        "table", "train.csv", "--test", "test.csv", "--duplicates", "last", code="bad_argument"
    )


def test_only_force_replaces_and_only_with_a_whole_result(monkeypatch):
    command = ["convert", "table", saved("dataset_atomic/toy/raw.csv", CLEAN), "--name", "toy"]
    recx(*command, "--title", "rating")
    assert "--force" in refused("bad_output", *command)

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(conversion, "write_json", interrupted)
        recx(*command, "--force", "--min-rating", 4, status=130)
    assert written() == EXPECTED
    recx(*command, "--force", "--min-rating", 4)
    assert len(written()) == 2
    assert sorted(path.name for path in Path("dataset_atomic").rglob("*")) == [
        "conversion.json",
        "raw.csv",
        "toy",
        "toy.inter",
    ]


def test_a_newer_format_is_refused():
    convert("table", saved("a.csv", CLEAN))
    saved("dataset_atomic/toy/conversion.json", '{"format": 2}')
    assert "newer recx" in refused("unsupported", "data", "show", "toy")


IDS = st.text("ab07e.,;|\"'\\ #é\u2028", min_size=1, max_size=5).filter(lambda text: text == text.strip())
EVENTS = st.lists(
    st.tuples(IDS, IDS, st.integers(1_700_000_000 * 10**9, 1_700_000_000 * 10**9 + 5)), min_size=1, max_size=8
)


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(events=EVENTS, form=st.sampled_from([",", ";", "\t", "|", "json"]))
def test_converting_then_loading_returns_the_events(events, form):
    shutil.rmtree("dataset_atomic", ignore_errors=True)
    text = io.StringIO()
    if form == "json":
        text.writelines(json.dumps({"user": u, "item": i, "time": t, "name": i + "!"}) + "\n" for u, i, t in events)
    else:
        csv.writer(text, delimiter=form).writerows(
            [("user", "item", "time", "name"), *((*e, e[1] + "!") for e in events)]
        )
    convert("table", saved("a.txt", text.getvalue()), "--title", "name")
    data, expected = loaded(tie_order="file"), {}
    for user, item, _ in sorted(events, key=lambda event: event[2]):
        expected.setdefault(user, []).append(item)
    assert sequences_of(data) == expected
    assert data.titles[1:] == [" ".join(f"{item}!".split()) for item in data.item_tokens[1:]]


def test_another_separator_is_named():
    clean = convert("table", saved("a.csv", CLEAN)) and written()
    assert convert("table", saved("b.csv", CLEAN.replace(",", "^")), "--separator", "^") and written() == clean
