"""A report as one page that needs no other file and runs no script, and its charts as files."""

import base64
import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from recbole_ext.display import printable
from recbole_ext.errors import InputError
from recbole_ext.files import write_atomically

if TYPE_CHECKING:
    from recbole_ext.studies.charts import Chart

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1140px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h2 { margin: 1.6em 0 .5em; font-size: 1.2em } h3 { margin-bottom: .3em; font-size: 1em }
p, figcaption { color: #525c6b; margin: .5em 0 } .wide { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .25em .6em; text-align: left; border-bottom: 1px solid #e2e6ec } th { border-color: #1c2430 }
.group { text-align: center; border: 0 } .advice { font-size: 1.15em; color: inherit; font-weight: 600 }
.number { text-align: right; white-space: nowrap }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 460px), 1fr)); gap: .5em 2em }
figure { margin: 0 } img { width: 100% } pre { overflow-x: auto }
</style>"""


def text(value: object) -> str:
    return escape(printable(str(value)))


def figures(charts: Iterable["Chart"]) -> str:
    found = [
        f'<figure><figcaption>{text(chart.title)}</figcaption><img alt="{text(chart.title)}" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(chart.picture("svg")).decode()}"></figure>'
        for chart in charts
    ]
    return f'<div class="charts">{"".join(found)}</div>' if found else ""


def whole(title: str, warnings: Sequence[str], parts: Iterable[str]) -> str:
    start = f"{_HEAD}<title>{text(title)}</title></head><body><h1>{text(title)}</h1>"
    return "\n".join([start, *(f"<p>Warning: {text(warning)}</p>" for warning in warnings), *parts, "</body></html>\n"])


def write_figures(sections: dict[str, list["Chart"]], folder: Path) -> list[Path]:
    """Each chart as PDF and PNG, named by its section and its title."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    written: list[Path] = []
    for section, charts in sections.items():
        for chart in charts:
            words = f"{section} {re.sub(r', with 95% intervals( and each seed)?|[.] A dot.*', '', chart.title)}"
            name = stem = re.sub(r"[^a-z0-9]+", "-", words.lower()).strip("-")[:120]
            if folder / f"{stem}.pdf" in written:
                name = f"{stem}--{len(written) // 2}"
            for form in ("pdf", "png"):
                write_atomically(path := folder / f"{name}.{form}", chart.picture(form))
                written.append(path)
    return written
