"""Tables as Markdown, LaTeX and CSV. Users' text stays text in each."""

import re
from collections.abc import Sequence

from recbole_ext.display import Table, csv_text, shown

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
_LATEX |= {">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {mark: "\\" + mark for mark in "&%$#_{}"}


def _markdown(table: Table) -> str:
    def safe(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$!#]", r"\\\g<0>", shown(text))

    lines = ["| " + " | ".join(map(safe, row)) + " |" for row in (table.header, *table.cells())]
    lines.insert(1, "|" + "---|" * len(table.header))
    return "\n".join([f"### {safe(table.title)}", "", *lines, *(["", safe(table.note)] if table.note else [])]) + "\n"


def _latex(table: Table) -> str:
    def safe(text: str) -> str:
        return "".join(_LATEX.get(mark, mark) for mark in shown(text))

    head, *body = (" & ".join(map(safe, row)) + r" \\" for row in (table.header, *table.cells()))
    columns = "".join("r" if isinstance(value, int | float) else "l" for value in (table.rows or [table.header])[0])
    start = [r"\begin{table}", r"\centering", rf"\caption{{{safe(f'{table.title}. {table.note}'.strip())}}}"]
    rows = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join([*start, *rows, r"\end{table}"]) + "\n"


def as_text(tables: Sequence[Table], form: str) -> str:
    """`form` is markdown, latex or csv. Several tables in CSV each have their title above them."""
    if form == "csv":
        titles = ([[table.title]] if len(tables) > 1 else [] for table in tables)
        return "\n".join(csv_text([*title, t.header, *t.rows]) for title, t in zip(titles, tables, strict=True))
    return "\n".join(map(_markdown if form == "markdown" else _latex, tables))
