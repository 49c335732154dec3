import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recbole.data.dataset import Dataset as RecBoleDataset

import recbole_ext
from recbole_ext.data.dataset import Split
from recbole_ext.data.splits import by_ratio
from recbole_ext.errors import BadSetting, NoData
from recbole_ext.next_item.batches import make_batch, one_pass_windows, prefixes
from recbole_ext.next_item.loading import load_dataset
from tests.support import (
    CASES,
    CPU,
    HEADER,
    Recorder,
    load_case,
    recx,
    recx_json,
    refused,
    sequences_of,
    settings_for,
    target_tokens,
    write_file,
)


def cases(data, part):
    """Each target after its history, as one word."""
    windows = prefixes(data, data.targets(part), 50)
    spans = zip(windows.start, windows.end, strict=True)
    return ["".join(data.item_tokens[item] for item in data.items[start : end + 1]) for start, end in spans]


@given(
    lengths=st.lists(st.integers(1, 60), min_size=1, max_size=5),
    ratios=st.sampled_from([[0.8, 0.1, 0.1], [7, 1, 2], [0.9, 0, 0.1], [1, 5, 5]]),
)
def test_ratios_round_as_recboles(lengths, ratios):
    offsets = np.cumsum([0, *lengths])
    for parts in np.split(by_ratio(offsets, ratios), offsets[1:-1]):
        cuts = RecBoleDataset._calcu_split_ids(None, len(parts) - 1, [r / sum(ratios) for r in ratios])
        assert parts[0] == Split.TRAIN and np.searchsorted(parts[1:], [1, 2]).tolist() == cuts


def test_a_ratio_split_ranks_each_target_on_its_own():
    options = {"data_path": str(CASES), "epochs": 1, "eval_args": {"split": {"RS": [0.8, 0.1, 0.1]}, "mode": "uni5"}}
    result = recbole_ext.train("SASRec", "config-surprises", "run", options)
    assert [result["counts"][key] for key in ("train_targets", "valid_cases", "test_cases")] == [32, 4, 4]
    assert result["protocol"]["split"] == "ratio 0.8/0.1/0.1"


@pytest.mark.parametrize(
    "arguments",
    [
        {"split": {"TS": [0.6, 0.2, 0.2]}},
        {"split": {"RS": [6, 2, 2]}, "group_by": None},
        {"split": {"TS": ["1970-01-01 00:00:12", "1970-01-01T01:00:16+01:00"]}},
    ],
    ids=str,
)
def test_by_global_time_all_training_is_earlier_than_all_validation_and_test(arguments):
    generator = np.random.default_rng(0)
    rows = [f"u{generator.integers(30)}\ti{generator.integers(9)}\t{generator.integers(20)}" for _ in range(400)]
    write_file("toy", "\n".join([HEADER, *rows]))
    data = load_dataset(settings_for(eval_args=arguments))
    train, valid, test = (data.seconds[data.parts == part] for part in range(3))
    assert train.max() < valid.min() and valid.max() < test.min()
    assert len(train) == pytest.approx(240, abs=30) and len(test) == pytest.approx(80, abs=30)


@pytest.mark.parametrize("per_second", [1, 1000])
@pytest.mark.parametrize(
    ("cuts", "sizes"), [(["1w", "7D"], [6, 7, 7]), (["48h", "0d"], [18, 2, 0]), (["0d", "1.5d"], [18, 0, 2])]
)
def test_durations_count_back_from_the_last_event(cuts, sizes, per_second):
    rows = [f"u{day % 2}\ti{day}\t{(1_700_000_000 + day * 86_400) * per_second}" for day in range(20)]
    write_file("toy", "\n".join([HEADER, *rows]))
    data = load_dataset(settings_for(eval_args={"split": {"TS": cuts}}))
    assert data.parts[data.seconds.argsort()].tolist() == np.repeat([0, 1, 2], sizes).tolist()
    assert data.split == f"time {cuts[0]}/{cuts[1].lower()}"
    with pytest.raises(NoData, match="span 19 days, so holding out 2w and 1w leaves none"):
        load_dataset(settings_for(eval_args={"split": {"TS": ["2w", "1w"]}}))


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"TS": ["7d", "2024-01-01"]}, "two durations"),
        ({"TS": [7, 7]}, "two durations"),
        ({"TS": [0.8, 0.1, 0.1]}, "needs timestamps"),
        ({"RS": [0.8, 0.2]}, "three shares"),
        ({"TS": ["2024-02-01", "2024-01-01"]}, "validation first"),
        ({"RS": [8, 1, 1], "LS": "test_only"}, "exactly one"),
    ],
)
def test_splits_that_cannot_be_made(split, message):
    write_file("toy", HEADER.replace("timestamp", "position") + "\nu\ta\t1")
    with pytest.raises(BadSetting, match=message):
        load_dataset(settings_for(eval_args={"split": split}))


@pytest.mark.parametrize("names", [None, ["train", "valid", "test"]])
def test_recboles_presplit_form(names):
    data = load_case("presplit", benchmark_filename=names)
    assert [cases(data, part) for part in range(3)] == [["ab", "abc"], ["abcd"], ["abcde"]]
    assert (data.n_items - 1, data.split) == (5, "files")


def test_presplit_rows_that_do_not_continue_each_other_keep_their_histories():
    header = "user_id:token\titem_id_list:token_seq\titem_id:token\n"
    write_file("toy", header + "u\ta b c\td\nu\tx y\tz\nu\ta\tb\n", "train.inter")
    write_file("toy", header + "u\tq r\ts\n", "test.inter")
    data = load_dataset(settings_for())
    assert (sorted(cases(data, Split.TRAIN)), cases(data, Split.TEST)) == (["ab", "abcd", "xyz"], ["qrs"])
    batch = make_batch(data, one_pass_windows(data, 50), CPU, one_pass=True)
    assert sorted(data.item_tokens[item] for item in batch.targets) == ["b", "d", "z"]
    recbole_ext.train("Pop", "toy", "run")
    assert list(recbole_ext.load("run").recommend_users(keep_seen=False)) == [("u", [])]  # All rows count as seen.


def test_plain_event_files_are_the_split_even_against_time():
    for part, rows in {"train": "u\tb\t2\nu\ta\t1", "valid": "u\tc\t0", "test": "u\te\t9\nu\td\t8\nnew\ta\t9"}.items():
        write_file("toy", f"{HEADER}\n{rows}", f"{part}.inter")
    progress = Recorder()
    data = load_dataset(settings_for(), progress)
    assert [cases(data, part) for part in range(3)] == [["ab"], ["abc"], ["abcd", "abcde"]]
    assert "1 users have held-out events that are older" in progress.warnings[0]


def test_recboles_float32_order_on_request():
    assert sequences_of(load_case("timestamp-precision", tie_order="recbole"))["u1"] == list("edcba")


@pytest.mark.parametrize(("normalised", "wrong"), [(False, 149), (True, 4)])
def test_float32_order_changes_these_many_test_targets_of_ml_100k(normalised, wrong):
    exact = target_tokens(load_dataset(settings_for("ml-100k")))
    rounded = target_tokens(load_dataset(settings_for("ml-100k", tie_order="recbole", normalize_all=normalised)))
    assert sum(a != b for a, b in zip(exact, rounded, strict=True)) == wrong


def test_show_reports_ties_and_a_seeded_shuffle_removes_their_order():
    write_file("toy", "\n".join([HEADER, *(f"u\t{item}\t{item // 100}" for item in range(300))]))
    show = ["data", "show", "toy", "--user", "u"]
    plain = recx_json(*show)
    assert plain["tied_timestamps"] == {"share": round(297 / 299, 4), "ascending_item_id": 1, "same_order": None}
    assert plain["sequence"] == [str(item) for item in range(300)] and plain["lengths"]["max"] == 300
    shuffle = [*show, "--set", "tie_order=shuffle"]
    shuffled = recx_json(*shuffle)
    assert shuffled["tied_timestamps"]["ascending_item_id"] == pytest.approx(0.5, abs=0.1)
    assert [int(item) // 100 for item in shuffled["sequence"]] == [item // 100 for item in range(300)]
    assert recx_json(*shuffle, "--set", "seed=1") == shuffled != recx_json(*shuffle, "--set", "tie_seed=1")
    assert "99.3% of consecutive events" in recx(*show).stdout
    refused("not_found", "data", "show", "toy", "--user", "v", name="v")


@pytest.mark.parametrize(("order", "warned"), [("file", True), ("shuffle", False)])
def test_data_show_warns_of_an_order_of_ties_that_users_share(order, warned):
    write_file("tied", HEADER + "\n" + "".join(f"u{user}\ti{item}\t7\n" for user in range(40) for item in (3, 1, 4, 2)))
    shown = recx_json("data", "show", "tied", "--set", f"tie_order={order}")
    assert shown["tied_timestamps"]["same_order"] == pytest.approx(1 if warned else 0.5, abs=0.05)
    assert any("tie_order=shuffle" in note for note in shown["notes"]) == warned


def test_a_column_of_the_users_can_give_the_split():
    rows = [
        f"{user}\t{item}\t{time}" for user, items in enumerate(["abc", "cab", "bcd"]) for time, item in enumerate(items)
    ]
    write_file("log", "\n".join([HEADER, *rows]))
    rule = {"eval_args": {"split": {"US": "Part"}}}
    with pytest.raises(BadSetting, match=r"no \.user file"):
        load_dataset(settings_for("log", **rule))
    write_file("log", "user_id:token\tpart:token\n2\ttest\n1\tValidation\n0\ttrain\n", "user")
    data = load_dataset(settings_for("log", **rule))
    assert [cases(data, part) for part in (Split.TRAIN, Split.VALID, Split.TEST)] == [
        ["ab", "abc"],
        ["ca", "cab"],
        ["bc", "bcd"],
    ]
    assert data.train_counts.sum() == 3
    assert cases(load_dataset(settings_for("log", **rule, cases_per_user="last")), Split.TEST) == ["bcd"]
    write_file("log", "user_id:token\tpart:token\n2\ttest\n1\tdev\n", "user")
    assert "is not for 0, 1" in refused("bad_file", "data", "show", "log", "--set", "eval_args.split={US: part}")
