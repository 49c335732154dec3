"""The printed scores are those of the lists that are served."""

import csv
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import recbole_ext
from recbole_ext.next_item.evaluation.ranking import MISSED
from tests.support import SMALL, recx, recx_json, write_file, write_sequences

ITEMS = [f"i{item}" for item in range(1, 10)]
MODELS = [
    ("Pop", {}),
    ("PCTM", {}),
    ("ItemKNN", {}),
    (
        "SASRec",
        SMALL | {"epochs": 1, "MAX_ITEM_LIST_LENGTH": 3, "seen_offset": True, "blend": "PCTM", "blend_weight": 1},
    ),
    ("BERT4Rec", SMALL | {"epochs": 1}),
]
some_items = st.none() | st.lists(st.sampled_from(ITEMS), max_size=7)


@pytest.mark.slow
@given(
    sequences=st.lists(st.lists(st.integers(1, 9), min_size=4, max_size=9), min_size=3, max_size=8),
    model=st.sampled_from(MODELS),
    rules=st.fixed_dictionaries(
        {"only": some_items, "exclude": some_items, "where": st.sampled_from([None, "price>2", "price!=5,6"])}
    ),
    k=st.integers(1, 10),
    keep_seen=st.booleans(),
)
def test_printed_recall_is_that_of_the_served_lists(sequences, model, rules, k, keep_seen):
    write_sequences("log", sequences)
    write_file("log", "item_id:token\tprice:float\n" + "".join(f"{item}\t{item[1]}\n" for item in ITEMS), "item")
    folder = Path(tempfile.mkdtemp(dir="."))
    protocol = {"mask_seen": not keep_seen, "topk": [k], "valid_metric": f"Recall@{k}", "metric_decimal_place": 9}
    result = recbole_ext.train(model[0], "log", folder, model[1] | protocol)
    run = recbole_ext.load(folder)

    def served_recall(**chosen):
        hits = 0
        for sequence in sequences:
            *history, target = (f"i{item}" for item in sequence)
            listed = run.recommend(history, k, **chosen)
            assert listed == run.recommend(history, 99, **chosen)[:k]
            hits += target in [entry.item for entry in listed]
        return hits / len(sequences)

    assert result["test"][f"recall@{k}"] == pytest.approx(served_recall())
    assert run.evaluate(**rules)["test"][f"recall@{k}"] == pytest.approx(served_recall(**rules))
    shutil.rmtree(folder)


def test_a_masked_repeat_is_a_miss_and_the_user_is_told_which_protocol_suits():
    write_sequences("shop", [[1, 2, 3, 1], [1, 2, 3, 4], [4, 1, 2, 1], [2, 3, 5, 1]])
    printed = recx("train", "--model", "Pop", "--dataset", "shop", "--set", "mask_seen=true", "--output", "run").stdout
    for text in (printed, recx("data", "show", "shop").stdout):
        assert "16.7% of the events are repeats" in text and "mask_seen=false" in text
    report = recx_json("evaluate", "run")
    assert report["test"]["recall@10"] == 0.5 and report["protocol"]["repeats"] == "missed"
    assert [kind["recall@10"] for kind in report["test_by_repeat"].values()] == [1, 0]
    assert recx_json("evaluate", "run", "--keep-seen")["test"]["recall@10"] == 1
    ranks = list(csv.DictReader(Path("run/ranks.csv").read_text().splitlines()))
    assert [int(row["full_masked"]) == MISSED for row in ranks] == [True, False, True, False]
