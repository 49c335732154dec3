import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.arrays import groups
from recbole_ext.data.dataset import Split
from recbole_ext.errors import InputError
from recbole_ext.next_item.batches import make_batch, one_pass_windows
from recbole_ext.next_item.loading import load_dataset
from tests.support import CPU, HEADER, in_memory, load_case, real_data, sequences_of, settings_for, write_file


def test_short_users_are_split_as_in_recbole_and_counted():
    counts = load_case("recommend-latest").counts()
    assert (counts["train_targets"], counts["valid_cases"], counts["test_cases"]) == (4, 1, 2)
    assert (counts["users_without_valid_case"], counts["users_without_test_case"]) == (3, 2)


def test_popularity_counts_training_events_only():
    data = load_case("popularity")
    counts = dict(zip(data.item_tokens, data.train_counts.tolist(), strict=True))
    assert {item: count for item, count in counts.items() if count} == {"hot": 4, "mid": 3, "rare": 1}


@pytest.mark.parametrize(("keep", "expected"), [("first", "cab"), ("last", "abc")])
def test_removing_duplicates_keeps_the_order_of_ties(keep, expected):
    write_file("toy", f"{HEADER}\nu\ta\t2\nu\tb\t2\nu\tc\t2\nu\tc\t1\n")
    assert sequences_of(load_dataset(settings_for(rm_dup_inter=keep))) == {"u": list(expected)}


def test_an_item_file_filters_only_when_asked():
    write_file("toy", f"{HEADER}\nu\ta\t1\nu\tb\t2\nu\tc\t3\n")
    write_file("toy", "item_id:token\tbrand:token\na\tx\nb\ty\n", "item")
    assert sequences_of(load_dataset(settings_for())) == {"u": list("abc")}
    assert sequences_of(load_dataset(settings_for(load_col={"item": ["item_id"]}))) == {"u": list("ab")}
    assert sequences_of(load_dataset(settings_for(val_interval={"brand": ["y"]}))) == {"u": ["b"]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"user_inter_num_interval": "[50,inf)"}, "No interactions are left"),
        ({"val_interval": {"rating": "[3,inf)"}}, "rating, which is in no file"),
        ({"val_interval": {"timestamp": "soon"}}, "should be an interval"),
    ],
)
def test_filters_that_cannot_work(settings, message):
    with pytest.raises(InputError, match=message):
        load_case("popularity", **settings)


def test_the_data_path_wins_over_the_built_in_set():
    assert len(load_dataset(settings_for("ml-100k")).items) == 100_000
    write_file("ml-100k", f"{HEADER}\nu\ta\t1\n")
    assert len(load_dataset(settings_for("ml-100k")).items) == 1


def test_beauty_has_its_published_counts():
    counts = load_dataset(settings_for("amazon-beauty", data_path=str(real_data("amazon-beauty").parent))).counts()
    assert list(counts.values())[:6] == [22_363, 12_101, 198_502, 131_413, 22_363, 22_363]


@given(
    lengths=st.lists(st.integers(2, 30), min_size=1, max_size=8),
    window=st.integers(1, 12),
    budget=st.integers(1, 40),
)
def test_one_pass_trains_on_every_target_once_and_on_nothing_else(lengths, window, budget):
    data = in_memory(np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1]))
    windows, seen = one_pass_windows(data, window), []
    for group in groups(windows.n_targets, budget):
        batch = make_batch(data, windows[group], CPU, one_pass=True)
        assert len(batch.at) == windows.n_targets[group].sum() <= max(budget, window)
        assert batch.layout.lengths.max() <= window
        assert (batch.targets == batch.items[batch.at] + 1).all()
        assert (data.parts[batch.items.numpy() - 1] == Split.TRAIN).all()
        seen += batch.targets.tolist()
    assert seen == data.items[data.targets(Split.TRAIN)].tolist()
