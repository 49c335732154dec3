import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.data.dataset import Split
from recbole_ext.errors import NotFinite
from recbole_ext.next_item.evaluation import ranking
from recbole_ext.next_item.evaluation.candidates import Candidates
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import Protocol, table_protocols
from recbole_ext.next_item.evaluation.ranking import MISSED, Asking, rank_targets
from recbole_ext.next_item.loading import load_dataset
from recbole_ext.next_item.settings import METRICS
from tests.support import CASES, CPU, FixedScores, Recorder, in_memory, load_case, settings_for, small_model, write_file

UNI100 = Protocol("uni100", sampler="distinct")


def outcome(scores, data, protocol, progress=None, **settings):
    return evaluate(
        FixedScores(scores),
        data,
        Split.TEST,
        [protocol],
        settings_for(**settings),
        CPU,
        progress or Recorder(),
    )[0]


@pytest.mark.parametrize(
    ("mask", "ranks", "expected"),
    [(False, [4, 3, 5], [0, 0.3333, 0.2611]), (True, [1, 1, 3], [0.6667, 1, 0.7778])],
)
def test_seen_items_kept_and_masked(mask, ranks, expected):
    data = load_case("seen-items")
    table = dict(line.split("\t") for line in (CASES / "seen-items" / "scores.tsv").read_text().splitlines())
    scores = [float(table.get(item, 99)) for item in data.item_tokens]
    got = outcome(scores, data, Protocol("full", mask), topk=[1, 3, 6, 10], metric_decimal_place=4)
    assert got.ranking.ranks.tolist() == ranks
    assert [got.metrics[name] for name in ("hit@1", "hit@3", "mrr@6")] == expected
    assert got.report(data, settings_for())["protocol"] == {
        "split": "leave-one-out",
        "mode": "full",
        "mask_seen": mask,
    }


def test_list_metrics_are_left_out_when_there_are_too_few_items():
    progress = Recorder()
    got = outcome(np.arange(7), load_case("seen-items"), Protocol("full"), progress, metrics=list(METRICS))
    assert got.metrics["hit@10"] == 1 and "itemcoverage@10" not in got.metrics
    assert "ItemCoverage" in progress.warnings[0]


@pytest.mark.parametrize("name", ["tied-scores", "tied-scores-reordered"])
def test_a_tie_can_count_against_the_target_in_any_row_order(name):
    shutil.copy(CASES / "tied-scores" / f"{name}.inter", write_file("toy", ""))
    got = outcome(np.ones(14), load_dataset(settings_for()), Protocol("full"), topk=[5], equal_scores="against_target")
    assert (got.metrics["hit@5"], got.ranking.ranks.tolist()) == (0, [13] * 4)


def test_nan_scores_are_an_error():
    with pytest.raises(NotFinite, match="NaN"):
        outcome([0, 1, 2, np.nan, 4, 5, 6], load_case("seen-items"), UNI100)


def test_negatives_are_distinct_unseen_and_repeatable():
    data, progress = load_case("sampled-negatives"), Recorder()
    cases = data.targets(Split.TEST)
    drawn = Candidates(data, 1).negatives(cases, UNI100)
    assert sorted(data.item_tokens[item] for item in drawn[0]) == sorted(f"i{i}" for i in range(21, 121))
    assert (drawn > 0).sum(1).tolist() == [100, 70, 70]
    assert np.array_equal(drawn[1:], Candidates(data, 1).negatives(cases[1:], UNI100))
    assert not np.array_equal(drawn, Candidates(data, 2).negatives(cases, UNI100))
    got = outcome([item != "i20" for item in data.item_tokens], data, UNI100, progress)
    assert (got.ranking.ranks[0], got.short_cases) == (101, 2)
    assert "the least is 70" in progress.warnings[0]


@pytest.mark.parametrize(
    ("sampler", "shares"),
    # Training events are 1 1 1 2 3 3, less the history 3; RecBole counts targets, less the test target 5.
    [("distinct", [3 / 4, 1 / 4, 0, 0, 0]), ("recbole", [2 / 6, 1 / 6, 1 / 6, 2 / 6, 0])],
)
def test_popularity_follows_each_samplers_counts(sampler, shares):
    data = in_memory([[1, 1, 1, 2, 4, 5], [3, 3, 4, 5]] * 2000)
    drawn = Candidates(data, 0).negatives(data.targets(Split.TEST)[1::2], Protocol("pop1", sampler=sampler))
    assert np.bincount(drawn[:, 0], minlength=6)[1:] / 2000 == pytest.approx(shares, abs=0.03)


def test_sampling_ends_when_the_target_is_the_only_item():
    data = in_memory([[1, 1, 1, 1]])
    for sampler in ("distinct", "recbole"):
        assert outcome([0, 1], data, Protocol("pop100", sampler=sampler), metrics=["GAUC"]).ranking.ranks.tolist() == [
            1
        ]


@given(
    sequences=st.lists(st.lists(st.integers(1, 12), min_size=4, max_size=15), min_size=1, max_size=6),
    protocol=st.builds(
        Protocol, st.sampled_from(["uni3", "pop5"]), st.booleans(), st.sampled_from(["distinct", "recbole"])
    )
    | st.builds(Protocol, st.just("full"), st.booleans()),
    rows=st.integers(1, 4),
    ties=st.sampled_from(["as_listed", "against_target"]),
)
def test_ranks_equal_a_plain_count_over_each_cases_candidates(sequences, protocol, rows, ties):
    data, scores = in_memory(sequences, 12), torch.tensor([9, 1, 2, 2, 3, 0, 5, 5, 5, -1, 7, 4, 2.0])
    settings = settings_for(eval_batch_size=rows, MAX_ITEM_LIST_LENGTH=2, equal_scores=ties)
    cases, as_listed = data.targets(Split.TEST), ties == "as_listed" and not protocol.sampler
    [ranking] = rank_targets(FixedScores(scores).scorer(), Asking(data, settings, CPU), cases, [protocol], k=2)
    for row, (*history, target) in enumerate(sequences):
        pool = set(range(1, 13))
        if protocol.sampler:
            pool = set(Candidates(data, settings["eval_seed"]).negatives(cases, protocol)[row].tolist()) - {0}
            assert target not in pool and not (protocol.sampler == "distinct" and pool & set(history))
        pool = (pool - set(history if protocol.mask_seen else ())) | {target}
        assert ranking.candidates[row] == len(pool)
        if protocol.masks and target in history:
            pool.remove(target)
        ahead = sum((scores[item], -item * as_listed) >= (scores[target], -target * as_listed) for item in pool)
        assert ranking.ranks[row] == (ahead if target in pool else MISSED)
        assert [scores[item] for item in ranking.top[row] if item] == sorted(scores[list(pool)], reverse=True)[:2]


@pytest.mark.parametrize("seen_offset", [False, True])
@pytest.mark.parametrize("domains", [False, True])
def test_ranks_without_a_matrix_of_scores_equal_those_with_one(seen_offset, domains, monkeypatch):
    """Histories repeat items, and several items have one vector."""
    generator = np.random.default_rng(0)
    data = in_memory([generator.integers(1, 150, length) for length in generator.integers(4, 60, 70)], 150, domains)
    model = small_model("SASRec", data, seen_offset=seen_offset).requires_grad_(False)
    model.item_embedding.weight[1:40] = model.item_embedding.weight[1].clone()
    for weight in model.seen_offset.parameters() if seen_offset else ():
        weight.normal_(std=0.1)
    settings, found = settings_for(MAX_ITEM_LIST_LENGTH=12), []
    for cost, unused in ((0, "HeldScores"), (10**6, "ProductScores")):
        with monkeypatch.context() as patch:
            patch.setattr(ranking, "_CELL_COST", cost)
            patch.delattr(ranking, unused)
            ranked = rank_targets(
                model.scorer(), Asking(data, settings, CPU), data.targets(Split.TEST), table_protocols(settings)
            )
        found.append([(one.ranks.tolist(), one.candidates.tolist()) for one in ranked])
    assert found[0] == found[1]


def test_tiles_grow_with_a_gpus_memory(monkeypatch):
    def rows(gigabytes):
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes << 30)
        )
        return next(ranking.tiles(np.full(9000, 200), 3700, settings_for(), torch.device("cuda"))).stop

    assert next(ranking.tiles(np.full(9000, 200), 3700, settings_for(), CPU)).stop == 20
    assert (rows(8), rows(80)) == (327, 1310)
