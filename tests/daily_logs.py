"""A small shop's log of 30 days, in which users and items keep arriving."""

import numpy as np

from tests.support import HEADER, write_file

START, DAY = 1_700_000_000, 86_400
COLUMNS = f"{HEADER}\tevent:token\tlabel:float"


def events():
    """Rows of user, item, time, event type and label, in time order."""
    generator, rows = np.random.default_rng(0), []
    for step in range(420):
        user, item = generator.integers(8 + step // 30), generator.integers(14 + step // 40)
        kind = generator.choice(["view", "buy"])
        rows.append((f"u{user}", f"i{item}", START + step * DAY // 14, str(kind), int(generator.integers(2))))
    return rows


def days(first=0, end=30):
    return events()[14 * first : 14 * end]


def write_log(name, rows, header=COLUMNS):
    write_file(name, "\n".join([header, *("\t".join(map(str, row)) for row in rows)]) + "\n")
    return name


def write_items(name, order=range(30), domains=False):
    header = "item_id:token\tbrand:token\tshelf:token\ttags:token_seq\t" + (
        "domain:token" if domains else "aisle:token"
    )
    rows = [f"i{i}\tb{i % 5}{i // 19}\ts{i % 3}\tt{i % 4} t{i % 7}\td{i % 2}" for i in order]
    write_file(name, "\n".join([header, *rows]) + "\n", "item")
