"""The tutorial runs, and every page names only commands, flags, settings and links that exist."""

import itertools
import re
import shlex
from pathlib import Path

import click
import pytest
from recbole_ext.cli.main import main

from recbole_ext.config.properties import all_keys, files_in, read
from scripts import write_reference
from tests.docs.pages import blocks, commands
from tests.support import HEADER, ROOT, cycles, recx, write_file

MANUAL = ["../README.md", *sorted(path.name for path in (ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, "../CONTRIBUTING.md", "../CHANGELOG.md"]


def test_the_reference_is_current():
    """If this fails, run scripts/write_reference.py."""
    written = {path.name: path.read_text(encoding="utf-8") for path in write_reference.FOLDER.iterdir()}
    assert written == write_reference.pages()


def test_the_reference_has_every_setting():
    shown = re.findall(r"^\| `(\w+)", "".join(write_reference.pages().values()), re.MULTILINE)
    assert {key for name in write_reference.SETTINGS for key in read(name)} <= {*shown}
    assert {key for name in files_in("model") for key in read(f"model/{name}")} <= {*shown}


def test_the_manual_is_short():
    assert sum(len((ROOT / "docs" / page).read_text(encoding="utf-8").split()) for page in MANUAL) <= 25_000


@pytest.mark.slow
def test_the_tutorial_runs():
    items = ["50", "172", "181", *map(str, range(18))]
    rows = [
        (str(190 + user), items[item - 1], str(10**9 + time))
        for user, own in enumerate(cycles())
        for time, item in enumerate(own)
    ]
    write_file("ml-100k", "\n".join([HEADER, *map("\t".join, rows)]))
    Path("clicks.csv").write_text("\n".join(["user,item,time", *map(",".join, rows)]))
    printed = [recx(*words).stdout for _, *words in commands("tutorial.md")]
    assert any("Differences in ndcg@10" in text for text in printed)
    assert Path("lists.csv").exists() and Path("runs/mine/result.json").exists()


def recx_commands(page):
    """Those in code blocks, and those in the text."""
    lines = [line for _, text in blocks(page) for line in text.replace("\\\n", "").splitlines()]
    lines += re.findall(r"(?<!`)`(recx [^`]+)`", (ROOT / "docs" / page).read_text())
    found = (re.match(r"(?:\$ )?recx (.*)", line.replace("\n", " ")) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.mark.parametrize("page", PAGES)
def test_commands_flags_and_settings_exist(page):
    for words in recx_commands(page):
        command, rest = main, words
        while isinstance(command, click.Group) and rest and not rest[0].startswith("-"):
            command, rest = command.commands[rest[0]], rest[1:]
        flags = {flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts}
        assert {word.partition("=")[0] for word in rest if re.match(r"--?[a-z]", word)} <= flags | {"--help"}, words
        keys = {re.split(r"[.=]", value)[0].lower() for flag, value in itertools.pairwise(rest) if flag == "--set"}
        assert keys <= all_keys() or ("--model" in rest and ":" in rest[rest.index("--model") + 1]), words
        if words[0] == "study" and rest and re.fullmatch(r"[a-z0-9-]+", rest[0]):
            assert rest[0] in {*files_in("study"), "shortlist"}, words


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    source = ROOT / "docs" / page
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", source.read_text()):
        target = source.parent / file if file else source
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                file,
                anchor,
            )
