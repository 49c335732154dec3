"""Writes docs/reference/ from the commands, the property files and the docstrings. A test keeps it current."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from recbole_ext.cli.formats import DESCRIPTIONS
from recbole_ext.cli.main import main as recx

import recbole_ext
from recbole_ext import models, registry
from recbole_ext.config.properties import files_in
from recbole_ext.data import catalogue

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs" / "reference"
SETTINGS = {
    "overall": "All models",
    "packed": "Next-item networks",
    "served": "A log that will be served",
    "warm_start": "A warm start",
    "federated": "Federated models",
    "ctr": "Click models",
    "sensing": "Sensing models",
    "network": "Sensing networks",
}
FAMILIES = {
    "Next-item models": registry.MODELS,
    "Counting models": registry.COUNTING_MODELS,
    "Click models": registry.CLICK_MODELS,
    "Sensing models": registry.SENSING_MODELS,
}
_LISTS = ("recommend", "recommend_users", "recommend_histories", "similar", "audience")
# The other members of these classes are internal.
MEMBERS = {
    "Recommender": (*_LISTS, "evaluate", "export", "set_item_table", "items", "users"),
    "ClickPredictor": ("predict", "recommend_users", "evaluate", "export"),
    "Classifier": ("predict", "predict_file", "personalize", "evaluate", "export"),
    "Progress": ("note", "warn", "step", "task"),
}
_SETTING = re.compile(r"( *)(\w+):( +[^#\s].*?)?(?: +# (.*))?")


def prose(text: str | None) -> str:
    """As Markdown, in which a page of the manual is a link."""
    parts = re.split(r"(`[^`]*`)", inspect.cleandoc(text or ""))
    parts[::2] = (re.sub(r"[*<\[]", lambda x: "&lt;" if x[0] == "<" else f"\\{x[0]}", part) for part in parts[::2])
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](../\1)", "".join(parts))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(' '.join(x.replace('|', ', ').split()) for x in line)} |" for line in lines)


def settings_of(path: Path) -> Iterator[str]:
    """A file's comment lines become paragraphs, and its settings become tables with their own comments."""
    for block in re.split(r"\n\n(?=#)", path.read_text(encoding="utf-8")):
        notes, rows, parent = [], list[list[str]](), ""
        for line in block.splitlines():
            if line.startswith("#"):
                notes.append(line[2:])
            elif found := _SETTING.fullmatch(line):
                indent, key, default, meaning = found.groups("")
                parent = parent if indent else "" if default else f"{key}."
                rows += [[f"`{parent}{key}`", f"`{default.strip()}`", meaning]] if default else []
            elif line:
                rows[-1][-1] += line.strip().removeprefix("#")
        yield prose("\n".join(notes))
        yield table(("Setting", "Default", "Meaning"), ([*x, prose(own)] for *x, own in rows)) if rows else ""


def settings_page() -> Iterator[str]:
    yield "# Settings\n\nSee [how the layers of settings combine](../runs.md#settings). `~` is YAML's null."
    for name, title in SETTINGS.items():
        yield f"## {title}"
        yield from settings_of(ROOT / "properties" / f"{name}.yaml")
    for name, path in files_in("preset").items():
        yield "## The preset `{}`, for {}".format(*name.replace("_", "-").split("."))
        yield from settings_of(path)
    yield f"## Search spaces\n\n```yaml\n{(ROOT / 'properties' / 'search.yaml').read_text(encoding='utf-8')}```"


def models_page() -> Iterator[str]:
    yield "# Models\n\nNames may be in any letter case. Each model also has [the general settings](settings.md)."
    yield "They were written from the papers and from the behaviour of the authors' code. None of that code is used."
    for family, entries in FAMILIES.items():
        yield f"## {family}"
        for entry in entries:
            yield f"### {entry.name}\n\n{entry.summary}."
            yield from settings_of(files_in("model")[entry.name])
    names = ", ".join(entry.name for entry in registry.RECBOLE_MODELS)
    yield f"## RecBole's models\n\nThese train [as any class that was written for RecBole](../own-model.md): {names}."


def command_sections(command: click.Command, name: str) -> Iterator[str]:
    context = click.Context(command, info_name=name)
    usage = "" if isinstance(command, click.Group) else " ".join([name, *command.collect_usage_pieces(context)])
    yield from (f"## {name}", usage and f"```\n{usage}\n```", prose(command.help))
    records = (own.get_help_record(context) for own in command.params if isinstance(own, click.Option))
    rows = [(f"`{flags}`", prose(text)) for flags, text in filter(None, records)]
    yield table(("Option", "Meaning"), rows) if rows else ""
    for format_name, text in DESCRIPTIONS.items() if command.name == "convert" else ():
        yield f"### {name} {format_name}\n\n{prose(text)}"
    for own_name, own in getattr(command, "commands", {}).items():
        yield from command_sections(own, f"{name} {own_name}")


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield from command_sections(recx, "recx")


def data_page() -> Iterator[str]:
    yield "# Public data sets\n\nSee [how they are downloaded](../data.md#the-catalogue)."
    rows = (
        (f"`{x.name}`", *map(prose, (x.summary, x.credit, x.terms)), "MD5" * bool(x.md5), "Yes" * bool(x.counts))
        for x in catalogue.entries().values()
    )
    yield table(("Name", "Content", "By", "Terms", "Checksum", "Counts checked"), rows)


def call(name: str, function: Any) -> str:
    """Without annotations, and without any default that is an object."""
    signature, plain = inspect.signature(function), (str, int, float, tuple, type(None), type)
    own = [
        x.replace(annotation=x.empty, default=x.default if isinstance(x.default, plain) else ...)
        for x in signature.parameters.values()
        if x.name != "self"
    ]
    text = f"{name}{signature.replace(parameters=own, return_annotation=signature.empty)}".replace("Ellipsis", "...")
    return f"```text\n{textwrap.fill(text, 100, subsequent_indent='    ')}\n```"


def python_page() -> Iterator[str]:
    yield "# Python API\n\nThese names of `recbole_ext` keep working from release to release. All others are internal."
    for name in recbole_ext.__all__:
        yield f"## {name}"
        if inspect.isfunction(own := getattr(recbole_ext, name)) or name == "ALP":
            yield call(name, own)
        yield prose(own.__doc__)
        yield f"Its fields are {', '.join(f'`{field}`' for field in own._fields)}." if hasattr(own, "_fields") else ""
        for member in MEMBERS.get(name, ()):
            value = getattr(own, member)
            yield from (f"### {name}.{member}", call(member, value) if callable(value) else "")
            yield prose(inspect.getdoc(value))
    yield f"## recbole_ext.models\n\n{prose(models.__doc__)}\n\n{', '.join(f'`{x}`' for x in sorted(models.__all__))}"


def pages() -> dict[str, str]:
    parts = {"commands": commands_page, "settings": settings_page, "models": models_page}
    parts |= {"data-sets": data_page, "python": python_page}
    notice = "<!-- scripts/write_reference.py writes this page. Edit its sources. -->"
    return {f"{name}.md": "\n\n".join([notice, *filter(None, page())]) + "\n" for name, page in parts.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file_name, content in pages().items():
        (FOLDER / file_name).write_text(content, encoding="utf-8")
