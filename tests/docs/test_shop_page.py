import re
import subprocess
import sys
from contextlib import ExitStack

import duckdb
import httpx
import numpy as np
import pandas as pd
import pytest

from tests.docs.pages import commands
from tests.serving.servers import until
from tests.support import recx


def write_invoices():
    """In the layout of Online Retail, with returns, postage and customers who are not known."""
    generator, codes = np.random.default_rng(0), ["85123A", "22423", "POST", *(str(20_000 + n) for n in range(27))]
    rows, starts = [], {}
    for invoice, when in enumerate(pd.date_range("2011-10-20", "2011-12-09", periods=600, unit="s")):
        customer, quantity = 12_340.0 + invoice % 20 if invoice % 9 else None, 2 if invoice % 17 else -1
        starts[customer] = starts.get(customer, generator.integers(30)) + 4 * (quantity > 0)  # No simple rule sees it.
        for item in (starts[customer] + np.arange(4)) % 30:
            rows.append((str(invoice), codes[item], f"Thing {item}", quantity, when, item, customer))
    columns = ["InvoiceNo", "StockCode", "Description", "Quantity", "InvoiceDate", "UnitPrice", "CustomerID"]
    duckdb.from_df(pd.DataFrame(rows, columns=columns)).write_parquet("online-retail.parquet")


def start_server(words, stack):
    command = [sys.executable, "-m", "recbole_ext", *words, "--port", "0"]
    server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(server.terminate)
    return next(filter(None, (re.search(r"on http://127.0.0.1:(\d+)", line) for line in server.stderr)))[1]


@pytest.mark.slow
def test_the_page_leads_from_a_raw_log_to_the_nightly_job():
    write_invoices()
    printed = {}
    with ExitStack() as stack:
        for program, *words in commands("shop.md"):
            if program == "python":
                subprocess.run([sys.executable, *words], check=True)
            elif program == "curl":
                url, kind = words[-1].replace("8000", printed["port"]), dict([words[1].split(": ")])
                answer = httpx.post(url, content=words[3], headers=kind, trust_env=False).json()
            elif words[0] == "serve":
                printed["port"] = start_server(words, stack)
            else:
                printed[words[0]] = recx(*words).stdout
        health = f"http://127.0.0.1:{printed['port']}/health"
        until(lambda: httpx.get(health, trust_env=False).json()["run"].startswith("2011-12-02@"))
    assert "the best simple rule" in printed["train"] and "The rest of a cart" in printed["train"]
    lists, prices = duckdb.read_parquet("lists.parquet").df(), pd.read_csv("prices.csv", index_col=0)["price"]
    assert set(lists.groupby("user").size()) == {10}
    assert "POST" not in set(lists["item"]) and prices[lists["item"]].max() < 20
    assert len(answer["items"]) == 3 and answer["unknown"] == ["no-such-item"] and not answer["fallback"]
    assert "week-2 after" in printed["evaluate"] and "neither was fitted on" in printed["promote"]
