import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.data.atomic import split_fields
from recbole_ext.data.dataset import Split
from recbole_ext.errors import BadFile, InputError
from recbole_ext.io import lines
from recbole_ext.next_item.loading import load_dataset
from tests.support import HEADER, Recorder, load_case, raises, sequences_of, settings_for, target_tokens, write_file

CLEAN = f"{HEADER}\nu1\tb\t20\nu1\ta\t10\nu2\tc\t5\nu1\tc\t30\n"


def load(text, suffix="inter", **settings):
    write_file("toy", text, suffix)
    return load_dataset(settings_for(**settings))


def test_ids_are_opaque_text():
    data = load_case("odd-ids")
    assert sorted(data.item_tokens[1:]) == sorted(["NA", "007", "7", "null", "[PAD]", "None"])
    assert (len(data.items), data.items.min(), target_tokens(data)) == (8, 1, ["null", "007"])


def test_exactly_the_rows_with_blank_ids_are_dropped_and_named():
    progress = Recorder()
    assert sequences_of(load_case("blank-ids", progress)) == {"u1": list("abcd")}
    assert "lines 2, 4" in progress.warnings[0]


def test_quotes_survive_and_swallow_nothing():
    data = load_case("quoted-titles")
    assert (data.titles[1:], len(data.items)) == (['"Blue" Harbour', '12" Single', '"Unfinished', "Plain"], 8)


def test_times_ten_seconds_apart_keep_their_order():
    data = load_case("timestamp-precision")
    assert sequences_of(data) == {"u1": list("abcde"), "u2": list("aceb")}
    assert (target_tokens(data, Split.VALID)[0], target_tokens(data)[0]) == ("d", "e")


@pytest.mark.parametrize(
    ("later", "earlier"),
    [
        ("1700000000000000001", "1700000000000000000"),
        ("1700000000.000000002", "1700000000.000000001"),
        ("1700000000000000001.0", "1.7e18"),
        ("-1.25", "-1.5"),
    ],
)
def test_order_is_exact_and_ties_keep_file_order(later, earlier):
    data = load(f"{HEADER}\nu\tz\t{later}\nu\ty\t{later}\nu\ta\t{earlier}\n")
    assert sequences_of(data) == {"u": ["a", "z", "y"]}


def test_position_orders_data_without_times():
    data = load(CLEAN.replace("timestamp", "position"))
    assert (sequences_of(data)["u1"], data.seconds) == (list("abc"), None)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\t", ","),
        CLEAN.replace("\t", "; "),
        CLEAN.replace("\t", "|"),
        CLEAN.replace("\t", " "),
        CLEAN.replace("\n", "\t\n"),
        CLEAN.replace("\n", "\n\n\t\t\n"),
        CLEAN.replace(HEADER, HEADER.upper()),
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\tRemarks\n"),
        "\ufeff" + CLEAN,
        "Export of: clicks\n\n" + CLEAN,
        "".join('"' + line.replace("\t", '","') + '"\n' for line in CLEAN.splitlines()),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(text):
    assert load(text).fingerprint() == load(CLEAN).fingerprint()


def test_gzip_and_other_encodings():
    assert load(gzip.compress(CLEAN.encode()), "inter.gz").fingerprint() == load(CLEAN).fingerprint()
    assert load(CLEAN.encode("utf-16"), encoding="utf-16").fingerprint() == load(CLEAN).fingerprint()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "no interactions"),
        ("user,item,time\n1,2,3", "recx convert table"),
        (CLEAN.replace("item_id", "item"), "no column item_id.*ITEM_ID_FIELD"),
        (CLEAN.replace("timestamp", "when"), "no column timestamp.*TIME_FIELD"),
        (CLEAN.replace(":float", ":date"), "line 1.*name:type"),
        (CLEAN.replace("\t10", "\tsoon"), "line 3: timestamp 'soon'"),
        (CLEAN.replace("\t10", "\tnan"), "line 3"),
        (CLEAN.replace("\t10", "\t1e999999999"), "line 3"),
        (CLEAN.replace("\t10", "\t"), "line 3: timestamp is empty"),
        (CLEAN.replace("\t10", "\t10\t1"), "line 3 has 4 fields"),
        (CLEAN.replace("u2", "é").encode("cp1252"), "encoding="),
    ],
)
def test_bad_files_get_one_message(text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_a_cut_off_gzip_is_an_error():
    with pytest.raises(BadFile, match="Cannot read"):
        load(gzip.compress(CLEAN.encode())[:-9], "inter.gz")


def test_blocks_keep_line_numbers_and_the_limit(monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK", 50)
    monkeypatch.setattr(lines, "MAX_LINE", 100)
    assert len(load(CLEAN + "u\ta\t1\n" * 100).items) == 104
    with raises("over_limit", limit=100):
        load(CLEAN + "u\ta\t1\n" * 100 + "x" * 500)


@given(fields=st.lists(st.text('ab",; ', max_size=6), min_size=1, max_size=4), separator=st.sampled_from("\t,; "))
def test_well_formed_quoting_is_unescaped(fields, separator):
    line = separator.join('"' + field.replace('"', '""') + '"' for field in fields)
    assert split_fields(line, separator) == fields


@given(fields=st.lists(st.text('ab" ', max_size=6), min_size=1, max_size=4))
def test_no_quote_changes_the_number_of_tab_separated_fields(fields):
    assert len(split_fields("\t".join(fields), "\t")) == len(fields)
