"""Writes small .xlsx files, in the form that Excel gives them."""

import zipfile
from datetime import datetime, timedelta
from pathlib import Path
from xml.sax.saxutils import escape

_MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
_OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_PACKAGE = "http://schemas.openxmlformats.org/package/2006"
_LINKS = f'<Relationships xmlns="{_PACKAGE}/relationships">{{}}</Relationships>'


class Padded(int):
    """A number in the format 000."""


def _cell(place, value):
    if isinstance(value, datetime):
        return f'<c r="{place}" s="1"><v>{(value - datetime(1899, 12, 30)) / timedelta(days=1)}</v></c>'
    if isinstance(value, Padded):
        return f'<c r="{place}" s="2"><v>{value}</v></c>'
    if value == "#N/A":
        return f'<c r="{place}" t="e"><v>#N/A</v></c>'
    if isinstance(value, str):
        return f'<c r="{place}" t="inlineStr"><is><t xml:space="preserve">{escape(value)}</t></is></c>'
    return "" if value is None else f'<c r="{place}"><v>{value}</v></c>'


def _sheet(rows):
    if isinstance(rows, str):
        return rows
    cells = ("".join(_cell(f"{chr(65 + i)}{n}", value) for i, value in enumerate(row)) for n, row in enumerate(rows, 1))
    return "".join(f'<row r="{n}">{row}</row>' for n, row in enumerate(cells, 1))


def workbook(name, hidden=(), **sheets):
    """Each sheet is a list of rows, or XML."""
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as book:
        listed = links = ""
        for n, (title, rows) in enumerate(sheets.items(), 1):
            state = "hidden" if title in hidden else "visible"
            listed += f'<sheet name="{title}" sheetId="{n}" state="{state}" r:id="rId{n}"/>'
            links += f'<Relationship Id="rId{n}" Type="{_OFFICE}/worksheet" Target="worksheets/sheet{n}.xml"/>'
            content = f"<worksheet {_MAIN}><sheetData>{_sheet(rows)}</sheetData></worksheet>"
            book.writestr(f"xl/worksheets/sheet{n}.xml", content)
        root = f'<Relationship Id="rId1" Type="{_OFFICE}/officeDocument" Target="xl/workbook.xml"/>'
        kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet.main+xml"
        types = f'<Override PartName="/xl/workbook.xml" ContentType="{kind}"/>'
        book.writestr("[Content_Types].xml", f'<Types xmlns="{_PACKAGE}/content-types">{types}</Types>')
        book.writestr("_rels/.rels", _LINKS.format(root))
        book.writestr("xl/_rels/workbook.xml.rels", _LINKS.format(links))
        book.writestr("xl/workbook.xml", f'<workbook {_MAIN} xmlns:r="{_OFFICE}"><sheets>{listed}</sheets></workbook>')
        formats = '<numFmts><numFmt numFmtId="164" formatCode="000"/></numFmts>'
        styles = '<cellXfs><xf numFmtId="0"/><xf numFmtId="22"/><xf numFmtId="164"/></cellXfs>'
        book.writestr("xl/styles.xml", f"<styleSheet {_MAIN}>{formats}{styles}</styleSheet>")
    return Path(name)
