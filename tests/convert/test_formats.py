"""The named formats, on made-up rows in each publisher's layout, and on real samples where those are at hand."""

import gzip
import json
from pathlib import Path

import pytest

import recbole_ext
from recbole_ext.convert.public import reviews
from tests.convert.support import convert, loaded, refusal, saved, written
from tests.support import real_data, recx_json

HEADER = ["user_id:token", "item_id:token", "rating:float", "timestamp:float"]


def json_gz(name, *records):
    return saved(name, gzip.compress("".join(json.dumps(record) + "\n" for record in records).encode()))


def review(asin, **more):
    return {
        "reviewerID": "A1",
        "asin": asin,
        "overall": 5.0,
        "unixReviewTime": 1393545600,
        "reviewTime": "02 28, 2014",
    } | more


def test_amazon_2014_with_python_literals():
    meta = {"asin": "0001", "title": "Tom &amp; Jerry's <b>12\"</b>", "categories": [["Toys", "Soft Toys"], ["Toys"]]}
    convert("amazon", json_gz("reviews_Toys_5.json.gz", review("0001")), saved("meta_Toys.json", repr(meta)))
    assert written() == [HEADER, ["A1", "0001", "5", "1393545600"]]
    assert written("item")[1][2] == "Toys Soft_Toys"
    assert loaded().titles[1] == "Tom & Jerry's 12\""


def test_amazon_metadata_is_never_executed():
    meta = saved("meta_Toys.json", "{'asin': '0001'}\n{'asin': open('executed', 'w')}\n")
    reviews = json_gz("reviews_Toys_5.json.gz", review("0001"))
    refusal("amazon", reviews, meta, code="bad_row", where="meta_Toys.json, line 2")
    assert convert("amazon", reviews, meta, "--skip-bad-rows")["side_files"]["item"]["dropped"] == {"malformed row": 1}
    assert not Path("executed").exists()


def test_amazon_2023_joins_on_the_parent():
    row = {
        "rating": 4.0,
        "title": "A review",
        "asin": "B1",
        "parent_asin": "P1",
        "user_id": "U",
        "timestamp": 1549866158332,
    }
    meta = {"parent_asin": "P1", "title": "Card", "store": "Shop", "description": ["One.", "Two."], "categories": []}
    convert("amazon", json_gz("Cards.jsonl.gz", row), json_gz("meta_Cards.jsonl.gz", meta))
    assert (written()[1], written("item")[1]) == (
        ["U", "P1", "4", "1549866158.332"],
        ["P1", "Card", "", "Shop", "One. Two."],
    )


@pytest.mark.parametrize(
    "text",
    [
        "A39HTATAQ9V7YF,0205616461,5.0,1369699200",
        "0205616461,A39HTATAQ9V7YF,5.0,1369699200",
        "user_id,parent_asin,rating,timestamp\nA39HTATAQ9V7YF,0205616461,5.0,1369699200000",
    ],
    ids=["2014", "2018", "2023"],
)
def test_amazon_ratings(text):
    convert("amazon", saved("ratings_Beauty.csv", text))
    assert written() == [HEADER, ["A39HTATAQ9V7YF", "0205616461", "5", "1369699200"]]


def test_several_amazon_categories_are_domains():
    json_gz("raw/reviews_Toys_5.json.gz", review("a")), json_gz("raw/Gift_Cards_5.json.gz", review("b"), review("c"))
    convert("amazon", "raw")
    assert {name: row["items"] for name, row in recx_json("data", "show", "toy")["domains"].items()} == {
        "Toys": 1,
        "Gift_Cards": 2,
    }
    saved("raw/ratings_Toys.csv", "A1,B000000001,5,1")
    assert "count twice" in refusal("amazon", "raw", code="ambiguous")


@pytest.mark.parametrize(
    "files",
    [
        {"u.data": "1\t7\t4\t881250949", "u.item": "7|Café: 2 (1995)|01-Jan-1995||x|0|1|0|0|0|1" + "|0" * 13},
        {
            "ratings.dat": "1::7::4::881250949",
            "movies.dat": "7::Café: 2 (1995)::Action|Comedy",
            "users.dat": "1::F::1::10::01",
        },
        {
            "ratings.csv": "userId,movieId,rating,timestamp\n1,7,4.0,881250949",
            "movies.csv": "movieId,title,genres\n7,Café: 2 (1995),Action|Comedy",
        },
    ],
    ids=["100k", "dat", "csv"],
)
def test_movielens(files):
    for name, text in files.items():
        saved(f"ml/{name}", text.encode("utf-8" if name.endswith("csv") else "latin-1"))
    saved("ml/README", "About")
    convert("movielens", "ml")
    assert (written()[1], written("item")[1]) == (
        ["1", "7", "4", "881250949"],
        ["7", "Café: 2", "1995", "Action Comedy"],
    )


def test_only_the_metadata_of_items_with_events_is_parsed(monkeypatch):
    parsed, parse = [], reviews.parse_record
    monkeypatch.setattr(reviews, "parse_record", lambda line: parsed.append(line) or parse(line))
    events = "".join(f'{{"reviewerID": "u", "asin": "{item}", "unixReviewTime": 1400000000}}\n' for item in "abc")
    lines = [
        "{'asin': 'a', 'title': 'A'}",
        "{'asin': 'x', 'title': 'Unused', 'related': {'also_bought': ['a']}}",
        '{"similar": [{"asin": "x"}], "asin": "y", "parent_asin": "b", "title": "B"}',
        '{"similar": [{"asin": "x"}], "asin": "\\u0063", "title": "C"}',
    ]
    record = convert("amazon", saved("reviews_Toys.json", events), saved("meta_Toys.json", "\n".join(lines)))
    assert [row[:2] for row in written("item")[1:]] == [["a", "A"], ["b", "B"], ["c", "C"]]
    assert record["side_files"]["item"]["rows"] == 4 and lines[1] not in parsed


def test_kuairand():
    header = "user_id,video_id,date,hourmin,time_ms,is_click,is_like,tab\n"
    saved("data/log_standard_4_08_to_4_21_pure.csv", header + "0,0,20220421,400,1650485801301,1,0,4\n")
    saved("data/log_random_4_22_to_5_08_pure.csv", header + "0,9,20220422,400,1650585801301,1,0,1\n")
    saved("data/video_features_basic_pure.csv", 'video_id,author_id,video_duration,tag\n0,5,17200.0,"12,65"\n')
    saved("data/user_features_pure.csv", "user_id,user_active_degree\n0,full_active\n")
    convert("kuairand", "data", "--domain", "tab")
    assert written()[1:] == [["0", "0", "1", "1650485801.301", "4"]]
    assert (written("item")[1], written("user")[1]) == (["0", "5", "17200.0", "12 65"], ["0", "full_active"])


def test_kuaisar():
    saved("k/rec_inter.csv", "user_id,item_id,timestamp,click,time\n1,2,1685336204570.0,0,2023-05-29 12:56:44\n")
    saved(
        "k/src_inter.csv",
        "keyword,item_id,click_cnt,search_session_id,user_id,search_session_timestamp\n"
        '"[20, 3]",3,2,8,1,1685336205000\n',
    )
    saved("k/item_features.csv", 'item_id,caption\n2,"[20, 34]"\n')
    convert("kuaisar", "k")
    assert written()[1:] == [
        ["1", "2", "0", "1685336204.57", "recommendation"],
        ["1", "3", "1", "1685336205", "search"],
    ]
    assert written("item")[1] == ["2", "20 34"]


def test_google_local():
    row = {"user_id": "118026874392842649478", "name": "N", "time": 1620085852324, "rating": 5, "gmap_id": "0x1:0x2"}
    meta = {"name": "Farm", "gmap_id": "0x1:0x2", "description": None, "category": ["Gift shop"], "address": "VT"}
    sources = json_gz("review-Vermont.json.gz", row, row | {"user_id": None}), json_gz("meta-Vermont.json.gz", meta)
    assert convert("google-local", *sources)["dropped"] == {"no user id": 1}
    assert written()[1] == ["118026874392842649478", "0x1:0x2", "5", "1620085852.324"]
    assert written("item")[1] == ["0x1:0x2", "Farm", "Gift_shop", "", "VT"]


@pytest.mark.parametrize("kind", ["amazon", "movielens", "kuairand", "kuaisar", "google-local"])
def test_sources_without_events(kind):
    json_gz("raw/meta_Toys.json.gz", {"asin": "a"})
    assert "There is no" in refusal(kind, "raw", code="no_data")


@pytest.mark.parametrize(
    ("kind", "source", "rows", "trains"),
    [
        ("amazon", "amazon-2014", 2002, False),
        ("amazon", "amazon-2018", 2972, True),
        ("amazon", "amazon-2023", 10, False),
        ("movielens", "movielens-1m", 1694, True),
        ("movielens", "movielens-csv", 962, True),
    ],
)
def test_real_samples(kind, source, rows, trains):
    record = convert(kind, real_data("raw-samples") / source)
    assert record["rows"] == record["kept"] == len(loaded().items) == rows
    if trains:
        assert all(loaded().titles[1:])
        assert recbole_ext.train("STARRec", "toy", "run", {"epochs": 1})["counts"]["interactions"] == rows


def test_real_google_metadata():
    meta = real_data("raw-samples") / "google-local-2021" / "meta-Vermont.json.gz"
    places = {json.loads(line)["gmap_id"] for line in gzip.decompress(meta.read_bytes()).splitlines()}
    convert(
        "google-local", json_gz("review.json.gz", *({"user_id": "1", "time": 1, "gmap_id": p} for p in places)), meta
    )
    assert len(places) > 100 and all(loaded().titles[1:])
