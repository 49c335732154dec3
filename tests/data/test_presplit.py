"""RecBole's pre-split rows give the same data in any order."""

import random
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recbole_ext.next_item.loading import load_dataset
from tests.support import recx_json, settings_for, write_file

WINDOW = 3


def write_rows(sequences, seed=None):
    for part, ends in {"train": slice(0, -2), "valid": slice(-2, -1), "test": slice(-1, None)}.items():
        rows = [
            f"u{user}\t{' '.join(items[max(0, end - WINDOW) : end])}\t{items[end]}"
            for user, items in enumerate(sequences)
            for end in range(1, len(items))[ends]
        ]
        if seed is not None:
            random.Random(seed).shuffle(rows)
        write_file("toy", "\n".join(["user_id:token\titem_id_list:token_seq\titem_id:token", *rows]), f"{part}.inter")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text("abc", min_size=4, max_size=25), min_size=1, max_size=3), st.integers(0, 99))
def test_each_user_is_one_sequence_whatever_the_order_and_the_repeats(sequences, seed):
    found = []
    for order in (None, seed):
        write_rows(sequences, order)
        found.append(load_dataset(settings_for(MAX_ITEM_LIST_LENGTH=WINDOW)))
    assert found[0].fingerprint() == found[1].fingerprint()
    assert found[1].offsets[1:].tolist() == [len("".join(sequences[: n + 1])) for n in range(len(sequences))]


def test_masking_knows_the_whole_history():
    write_rows(["abcdefghij", "klmab"], seed=1)
    result = recx_json(
        "train", "--model", "Pop", "--dataset", "toy", "--set", "MAX_ITEM_LIST_LENGTH=3", "--output", "r"
    )
    assert result["counts"]["interactions"] == 15
    assert Path("r/ranks.csv").read_text().splitlines()[1].startswith("u0,j,9,13,4,")
