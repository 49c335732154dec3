"""The manual's Python programs run as they are printed, and each call that its tables show is possible."""

import ast
import inspect
import re
from pathlib import Path

import pandas as pd
import pytest
import torch

import recbole_ext
from recbole_ext import models
from tests.docs.pages import blocks
from tests.support import HEADER, ROOT, cycles, recx, recx_json, write_file

ITEMS = ["50", "172", "181", *map(str, range(18))]
EVENTS = [(str(u), ITEMS[i - 1], 10**9 + t) for u, own in enumerate(cycles()) for t, i in enumerate(own)]


def programs(page):
    return [text for language, text in blocks(page) if language == "python"]


def run(program, **given):
    exec(program, names := {"recbole_ext": recbole_ext} | given)
    return names


@pytest.fixture
def log():
    rows = (f"{user}\t{item}\t{time}\t{time % 2}" for user, item, time in EVENTS)
    write_file("ml-100k", "\n".join([HEADER + "\tevent:token", *rows]))
    write_file("ml-100k", "item_id:token\tbrand:token\n" + "".join(f"{item}\t{len(item)}\n" for item in ITEMS), "item")


def test_training_and_recommending(log, capsys):
    run(programs("python.md")[0])
    scores, *entries = capsys.readouterr().out.splitlines()
    assert "ndcg@10" in scores and len(entries) == 5


def test_dataframes():
    orders, products = pd.DataFrame(EVENTS, columns=["buyer", "item", "time"]), pd.DataFrame({"item_id": ITEMS})
    stock, recalled = products.assign(in_stock=products["item_id"] != "50"), pd.DataFrame({"item_id": ["172"]})
    lists = run(programs("python.md")[1], orders=orders, products=products, stock=stock, recalled=recalled)["lists"]
    assert lists["user"].nunique() == 60 and {*lists["item"]} == {*ITEMS[2:20]}


@pytest.mark.slow
def test_a_recbole_script(capsys):
    run(programs("python.md")[2].replace('"epochs": 1', '"epochs": 1, "val_interval": {"rating": "[1,1]"}'))
    assert "ndcg@10" in capsys.readouterr().out


def test_the_alp_layer():
    [program] = programs("sensing.md")
    x = torch.randn(2, 5, 256)
    assert not torch.equal(run(program, x=x, attention=torch.tanh, norm=torch.nn.LayerNorm(256))["x"], x)


@pytest.mark.parametrize("program", programs("own-model.md"), ids=lambda text: re.search(r"class (\w+)", text)[1])
def test_a_class_trains_resumes_and_recommends(program, log, module):
    module(program)
    name = "mine:" + re.search(r"class (\w+)", program)[1]
    recx("train", "--model", name, "--dataset", "ml-100k", "--set", "epochs=1", "--output", "run")
    first, second = recx_json("train", "--resume", "run", "--set", "epochs=2")["history"]
    assert second["loss"] < first["loss"] and len(recx_json("recommend", "run", "--user", "1", "-k", 3)) == 3


def calls_shown(page):
    """The owner and the parameters of each call in the first column of a table."""
    for cell in re.findall(r"^\| (`.*?`) \|", Path(ROOT, "docs", page).read_text(), re.MULTILINE):
        for name, parameters in re.findall(r"`([\w.]+)\((.*?)\)`", cell):
            yield name, ast.parse(f"def shown({parameters.removesuffix(', ...')}): pass").body[0].args


def test_the_tables_show_real_signatures():
    for name, shown in calls_shown("own-model.md"):
        first, *rest = name.removeprefix("recbole_ext.").split(".")
        [owner, *_] = (home for home in (recbole_ext, models, recbole_ext.PackedRecommender) if hasattr(home, first))
        function = getattr(getattr(owner, first), rest[0]) if rest else getattr(owner, first)
        own = [None] * (bool(rest) or owner is recbole_ext.PackedRecommender)
        keywords = {argument.arg: None for argument in shown.kwonlyargs}
        inspect.signature(function).bind(*own, *[None] * len(shown.args), **keywords)
