"""Does the printed Recall@10 say how the lists will do? This check uses none of recx's evaluation code.

It cuts a log at each date, trains on the past with no settings, writes every customer's list, and scores the lists in
pandas against each customer's next order. Arguments after `--` go to `recx train`.

python scripts/next_orders.py online-retail.parquet 2011-07-01 2011-09-01 2011-11-01 \\
    --columns CustomerID StockCode InvoiceDate --query 'Quantity > 0'
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import duckdb
import pandas as pd

K = 10


def recx(folder: str, *arguments: str) -> str:
    command = [sys.executable, "-m", "recbole_ext", *arguments]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def recall(lists: pd.DataFrame, orders: pd.DataFrame) -> float:
    """The share of an order's items that its customer's list holds, as a mean over the orders."""
    joined = orders.merge(lists[["user", "item"]], how="left", indicator=True)
    return (joined["_merge"] == "both").groupby(joined["user"]).mean().mean()


def check(log: pd.DataFrame, cut: pd.Timestamp, days: int, train_flags: Sequence[str] = ()) -> dict[str, float]:
    """`log` has the columns user, item and time. An order is a customer's lines at one time."""
    log = log.astype({"user": str, "item": str}).drop_duplicates()
    past = log[log["time"] < cut]
    later = log[log["time"].between(cut, cut + pd.Timedelta(days=days)) & log["user"].isin(past["user"])]
    orders = later[later["time"] == later.groupby("user")["time"].transform("min")]
    with tempfile.TemporaryDirectory() as folder:
        past.to_csv(Path(folder, "past.csv"), index=False)
        recx(folder, "convert", "table", "past.csv", "--name", "past", "--data-path", ".")
        train = "train", "--dataset", "past", "--data-path", ".", "--output", "run", "--json", *train_flags
        printed = json.loads(recx(folder, *train))["test"][f"recall@{K}"]
        recx(folder, "recommend", "run", "--all-users", "-k", str(K), "--output", "lists.csv")
        lists = pd.read_csv(Path(folder, "lists.csv"), dtype=str)
    most_bought = past.value_counts(["user", "item"]).groupby("user").head(K).reset_index()
    found = {"orders": orders["user"].nunique(), "printed": printed, "lists": recall(lists, orders)}
    return found | {"most_bought": recall(most_bought, orders)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path, help="A CSV or Parquet file.")
    parser.add_argument("dates", nargs="+", type=pd.Timestamp)
    parser.add_argument("--columns", nargs=3, default=["user", "item", "time"], metavar=("USER", "ITEM", "TIME"))
    parser.add_argument("--query", help="A pandas query for the rows to keep.")
    parser.add_argument("--days", type=int, default=28, help="How long to wait for the next order.")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    given = parser.parse_args(sys.argv[1:end])
    log = duckdb.execute("FROM query_table(?)", [str(given.log)]).df()
    log = (log.query(given.query) if given.query else log)[given.columns].dropna().convert_dtypes()
    log = log.set_axis(["user", "item", "time"], axis=1)
    print("| Cut | Next orders | Printed | The lists | Printed / lists | Most bought, in pandas |\n" + "|---" * 6 + "|")
    for date in given.dates:
        row = check(log, date, given.days, sys.argv[end + 1 :])
        figures = f"{row['printed']:.3f} | {row['lists']:.3f} | {row['printed'] / row['lists']:.2f}"
        print(f"| {date:%Y-%m-%d} | {row['orders']:,} | {figures} | {row['most_bought']:.3f} |", flush=True)


if __name__ == "__main__":
    main()
