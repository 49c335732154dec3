"""Finds the cells of an .xlsx file whose number format adds leading zeros. calamine does not report formats."""

import re
import zipfile
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from recbole_ext.converters.workbook_checks import column_number


def _elements(archive: zipfile.ZipFile, member: str, path: str) -> list[ElementTree.Element]:
    return ElementTree.fromstring(archive.read(member)).findall(path) if member in archive.namelist() else []


def _padded_styles(archive: zipfile.ZipFile) -> dict[str, int]:
    """From each style with a format such as 00000 to its number of digits."""
    formats = _elements(archive, "xl/styles.xml", "{*}numFmts/{*}numFmt")
    codes = {element.get("numFmtId"): element.get("formatCode", "") for element in formats}
    styles = (codes.get(style.get("numFmtId"), "") for style in _elements(archive, "xl/styles.xml", "{*}cellXfs/{*}xf"))
    return {str(index): len(code) for index, code in enumerate(styles) if re.fullmatch("0{2,255}", code)}


def _member(archive: zipfile.ZipFile, sheet: str) -> str:
    (entry,) = (e for e in _elements(archive, "xl/workbook.xml", "{*}sheets/{*}sheet") if e.get("name") == sheet)
    links = {e.get("Id"): e.get("Target", "") for e in _elements(archive, "xl/_rels/workbook.xml.rels", "*")}
    (target,) = (links[value] for key, value in entry.items() if key.endswith("}id"))
    return target[1:] if target.startswith("/") else f"xl/{target}"


def padded_cells(path: Path, sheet: str) -> dict[int, dict[int, int]]:
    """The number of digits shown, by column and row, which count from 1."""
    found: dict[int, dict[int, int]] = defaultdict(dict)
    with zipfile.ZipFile(path) as archive:
        if not (styles := _padded_styles(archive)):
            return found
        with archive.open(_member(archive, sheet)) as member:
            for _, row in ElementTree.iterparse(member):
                if not row.tag.endswith("}row"):
                    continue
                for cell in row:
                    digits = styles.get(cell.get("s", "0")) if len(cell) and cell.get("t", "n") == "n" else None
                    if digits and (place := re.fullmatch(r"([A-Z]+)(\d+)", cell.get("r", ""))):
                        found[column_number(place[1].encode())][int(place[2])] = digits
                row.clear()
    return found
