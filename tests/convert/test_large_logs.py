import numpy as np
import pandas as pd
import pytest

from tests.support import recx, refused


def converted(name):
    return pd.read_csv(f"dataset_atomic/{name}/{name}.inter", sep="\t")


@pytest.mark.slow
def test_rows_keep_their_order_across_the_databases_blocks():
    numbers = np.arange(700_000)
    frame = pd.DataFrame({"user": numbers % 5000, "item": numbers, "time": 1_700_000_000 + numbers // 50, "kind": "a"})
    frame.to_csv("log.csv", index=False)
    recx("convert", "table", "log.csv", "--name", "log", "--where", "kind=a,b,c,d,e,f", "--keep", "kind")
    assert np.array_equal(converted("log")["item_id:token"], numbers)


def test_one_odd_cell_does_not_turn_a_kept_amount_into_text():
    def arguments(cell):
        frame = pd.DataFrame({"user": "u", "item": list("ab" * 10), "price": [cell, *["2.5"] * 19]})
        frame.to_csv("log.csv", index=False)
        return "convert", "table", "log.csv", "--name", "log", "--no-time", "--keep", "price", "--force"

    for cell, expected in {"#DIV/0!": np.nan, "\uff13.\uff15": 3.5}.items():
        recx(*arguments(cell))
        np.testing.assert_equal(converted("log")["price:float"][:2].tolist(), [expected, 2.5])
    refused("ambiguous", *arguments("about 3"), column="price")
