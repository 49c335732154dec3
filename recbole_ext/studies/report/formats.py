"""Tables as Markdown, LaTeX, HTML and CSV. Users' text stays text in each."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from recbole_ext.display import Cell, Table, csv_text, printable, shown

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
_LATEX |= {">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {mark: "\\" + mark for mark in "&%$#_{}"} | {"±": r"$\pm$", "†": r"\dag{}", "\N{MINUS SIGN}": "$-$"}
_GREEK = r"alpha|beta|gamma|delta|epsilon|z?eta|theta|iota|kappa|lambda|[mn]u|[xp]i|rho|sigma|tau|p[hs]i|chi|omega"
_ACCENTED = "[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]"


def _latex_character(mark: str) -> str:
    """pdfLaTeX stops at a character that it has no font for, so such a one is written as its code point."""
    if mark in _LATEX or mark.isascii() or mark in "ßæÆøØœŒłŁ":
        return _LATEX.get(mark, mark)
    if ord(mark) < 0x180 and re.fullmatch(_ACCENTED, unicodedata.normalize("NFD", mark)):
        return mark
    name = unicodedata.name(mark, "").lower().replace("lamda", "lambda")
    greek = re.fullmatch(f"greek small letter ({_GREEK})", name)
    return f"$\\{greek[1]}$" if greek else f"(U+{ord(mark):04X})"


def _latex_text(text: str) -> str:
    return "".join(map(_latex_character, unicodedata.normalize("NFC", text)))


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$!#]", r"\\\g<0>", text)


def _writer(safe: Callable[[str], str], bold: str, underline: str, mark: str) -> Callable[[Any], str]:
    """A function from a value to its text in one format. The last three arguments are templates."""

    def write(value: Any) -> str:
        if not isinstance(value, Cell):
            return safe(shown(value))
        styled = {"bold": bold, "underline": underline}.get(value.style, "%s") % safe(value.text)
        return styled + (mark % safe(value.mark) if value.mark else "")

    return write


def _markdown(table: Table) -> str:
    write = _writer(_markdown_text, "**%s**", "<ins>%s</ins>", "%s")
    lines = ["| " + " | ".join(map(write, row)) + " |" for row in (table.flat_header(), *table.rows)]
    lines.insert(1, "|" + "---|" * len(table.header))
    return "\n".join([f"### {write(table.title)}", "", *lines, *(["", write(table.note)] if table.note else [])]) + "\n"


def _latex(table: Table) -> str:
    """It needs no package."""
    write = _writer(_latex_text, r"\textbf{%s}", r"\underline{%s}", r"\textsuperscript{%s}")
    head, *body = (" & ".join(map(write, row)) + r" \\" for row in (table.header, *table.rows))
    spans = [rf"\multicolumn{{{count}}}{{c}}{{{write(group)}}}" for group, count in table.spans()]
    above = [" & ".join(spans) + r" \\"] if spans else []
    number = "c" if table.groups else "r"
    columns = "".join(number if is_number else "l" for is_number in table.numeric())
    start = [r"\begin{table}", r"\centering", rf"\caption{{{write(f'{table.title}. {table.note}'.strip())}}}"]
    start += [r"\footnotesize\setlength{\tabcolsep}{3pt}"] if table.groups else []
    rows = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", *above, head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join([*start, *rows, r"\end{table}"]) + "\n"


def as_html(**page: Any) -> str:
    """`page` has the values that page.html reads."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, keep_trailing_newline=True)
    environment.filters["shown"], environment.tests["cell"] = shown, lambda value: isinstance(value, Cell)
    return printable(environment.get_template("page.html").render(page))


def as_text(tables: Sequence[Table], form: str) -> str:
    """`form` is markdown, latex or csv. Several tables in CSV each have their title above them."""
    if form == "csv":
        titles = ([[table.title]] if len(tables) > 1 else [] for table in tables)
        return "\n".join(csv_text([*title, t.flat_header(), *t.rows]) for title, t in zip(titles, tables, strict=True))
    return "\n".join(map(_markdown if form == "markdown" else _latex, tables))
