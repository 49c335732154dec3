"""Reads the examples of the manual, so that tests can run them."""

import re
import shlex
from pathlib import Path

from tests.support import ROOT


def blocks(page):
    """The language and the text of each code block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """Yields each command's words. A block whose first line is a comment with a file's name is written to that file."""
    for language, text in blocks(page):
        if named := re.match(r"# (\S+\.\w+)\n", text):
            Path(named[1]).write_text(text)
        elif language == "sh":
            lines = text.replace("\\\n", "").splitlines()
            yield from filter(None, (shlex.split(line, comments=True) for line in lines))
