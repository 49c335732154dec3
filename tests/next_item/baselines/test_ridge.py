"""The blend's regression of the next item, against a plain least-squares fit."""

import numpy as np
import pytest
import scipy.sparse

import recbole_ext
from recbole_ext.data.dataset import Split
from recbole_ext.next_item.baselines.ridge import next_item_weights
from recbole_ext.next_item.loading import load_dataset
from tests.next_item.orders import QUICK, convert, orders
from tests.support import HEADER, settings_for, write_file


@pytest.mark.parametrize("ties", ["file", "basket"])
def test_the_weights_solve_the_regression(ties):
    random, rows = np.random.default_rng(0), []
    for user in range(12):
        times, items = 10**9 + 86400 * np.sort(random.integers(40, size=26)), random.permutation(30)[:26]
        rows += [f"u{user}\ti{item}\t{time}" for item, time in zip(items, times, strict=True)]
    write_file("log", "\n".join([HEADER, *rows]))
    data = load_dataset(settings_for("log", tie_order=ties))
    baskets = data.basket_of(np.arange(len(data.items)))
    sizes, trained = np.bincount(baskets)[baskets], data.targets(Split.TRAIN)
    x, y = np.zeros((2, baskets[-1] + 1, data.n_items))
    for target in trained:
        y[baskets[target], data.items[target]] = (data.train_counts[data.items[target]] + 1) ** -0.25 / sizes[
            target
        ] ** 0.5
        for event in range(data.first_of(target), data.history_end(target)):
            back, days = baskets[target] - baskets[event], (data.seconds[target] - data.seconds[event]) / 86400
            weight = 0.8 ** (back - 1) * max(np.exp(-days / 4), 0.3) / sizes[event] ** 0.5
            x[baskets[target], data.items[event]] = weight * (back <= 20)
    expected = np.linalg.solve(x.T @ x + 50 * np.eye(data.n_items), x.T @ y)
    found = scipy.sparse.vstack(list(next_item_weights(data, 100, 100))).toarray()
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert scipy.sparse.vstack(list(next_item_weights(data, 5, 3))).nnz == 15


@pytest.mark.slow
def test_a_run_keeps_the_regression_that_it_was_scored_with():
    result = recbole_ext.train(
        "STARRec", convert(orders()), "run", QUICK | {"blend_ridge_items": 20, "repeat_term": False}
    )
    assert result["blend"]["used"]
    assert recbole_ext.load("run").evaluate()["test"] == pytest.approx(result["test"], abs=1e-3)
