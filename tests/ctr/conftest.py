from pathlib import Path

import pytest

from scripts.benchmarks.synthetic import planted_groups, write_log
from tests.support import write_file


@pytest.fixture(autouse=True)
def clicks():
    """The data set `clicks`: 24 users with 7 to 30 events, item features and a user feature."""
    rows = [row for row in planted_groups(24, groups=2, events=30, items=12) if row[2] < 7 + row[0]]
    write_log(Path("dataset_atomic/clicks"), rows, "label")
    write_file(
        "clicks",
        "item_id:token\tkind:token\ttags:token_seq\n" + "".join(f"{i}\tk{i}\tt{i % 3} x\n" for i in range(12)),
        "item",
    )
    write_file("clicks", "user_id:token\tage:token\n" + "".join(f"{u}\t{u % 5}\n" for u in range(24)), "user")
