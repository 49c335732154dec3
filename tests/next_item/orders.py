"""A small shop's orders, with regular customers, items that are bought together, and a new hit every ten days."""

import numpy as np
import pandas as pd

from tests.support import recx

START, DAYS = pd.Timestamp("2024-01-01"), 90
QUICK = {"hidden_size": 16, "d_state": 4, "n_experts": 2, "epochs": 1}


def orders(users=40, count=700, seed=0):
    """One row for each line of an order, in time order."""
    generator, rows = np.random.default_rng(seed), []
    favourites = generator.integers(40, size=(users, 4))
    for order, minute in enumerate(np.sort(generator.choice(DAYS * 1440, count, replace=False))):
        user, pair = generator.integers(users), 2 * generator.integers(20)
        items = {*favourites[user][generator.random(4) < 0.5], pair, pair + 1}
        items |= {100 + minute // 14_400} if generator.random() < 0.5 else set()
        when = START + pd.Timedelta(minutes=int(minute))
        rows += [(f"u{user}", f"i{item}", when, f"o{order}", 1 + item % 3) for item in generator.permutation([*items])]
    return pd.DataFrame(rows, columns=["user", "item", "time", "order", "quantity"])


def convert(frame, name="orders", *flags):
    frame.to_csv(f"{name}.csv", index=False)
    recx("convert", "table", f"{name}.csv", "--name", name, *flags)
    return name
