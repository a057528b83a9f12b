"""Render a `Report` as one HTML file that loads no other resource, and is complete without JavaScript."""

import base64
import hashlib
import html
from collections.abc import Sequence
from pathlib import Path

from gender_torch import __version__
from gender_torch.escaping import escape_unprintable
from gender_torch.reports.report import (
    Block,
    BulletList,
    Cell,
    Figure,
    KeyFigures,
    Legend,
    Number,
    Paragraph,
    Report,
    ShareBar,
    Table,
    Timeline,
    format_cell,
)
from gender_torch.reports.style import COLORS

GENERATOR_TAG = '<meta name="generator" content="gender-torch">'
PAGE_ROW_COUNT = 25  # later rows start hidden, so that the browser lays out only one page
_SHARE_AXIS = '<span class="axis" aria-hidden="true"><span>0</span><span>50</span><span>100 %</span></span>'


def render_html(report: Report) -> str:
    """Return the HTML document of `report`, with its figures, style sheet and script embedded."""
    style, script = (Path(__file__).with_name(name).read_text("utf-8") for name in ("report.css", "report.js"))
    script_digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{script_digest}'"
    lines = [
        f'<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n{GENERATOR_TAG}',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{_escape_text(report.title)}</title>",
        f"<style>:root {{ --female: {COLORS['female']}; --male: {COLORS['male']}; }}\n{style}</style>",
        "<noscript><style>tr[hidden] { display: table-row; }</style></noscript>",
        f"<body>\n<h1>{_escape_text(report.title)}</h1>",
    ]
    for section in report.sections:
        heading = f"<h2>{_escape_text(section.title)}</h2>" if section.title else ""
        lines += [f"<section>{heading}", *map(_render_block, section.blocks), "</section>"]
    lines += [f"<footer>gender-torch {__version__}</footer>", f"<script>{script}</script>\n</body>\n</html>\n"]
    return "\n".join(lines)


def _escape_text(text: str) -> str:
    return html.escape(escape_unprintable(text))


def _encode_png(content: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def _render_block(block: Block) -> str:
    match block:
        case Paragraph(text, is_warning):
            return ('<p class="warning">' if is_warning else "<p>") + f"{_escape_text(text)}</p>"
        case BulletList(items):
            return "<ul>" + "".join(f"<li>{_escape_text(item)}</li>" for item in items) + "</ul>"
        case KeyFigures(pairs):
            entries = (f"<div><dt>{_escape_text(name)}</dt><dd>{_escape_text(text)}</dd></div>" for name, text in pairs)
            return f"<dl>{''.join(entries)}</dl>"
        case Legend(pairs):
            entries = (f'<span style="--color: {color}">{_escape_text(name)}</span>' for name, color in pairs)
            return f'<p class="legend">{" ".join(entries)}</p>'
        case Figure(path, description):
            return f'<figure><img alt="{_escape_text(description)}" src="{_encode_png(path.read_bytes())}"></figure>'
    return _render_table(block)


def _render_table(table: Table) -> str:
    headings = [_render_heading(name, [row[index] for row in table.rows]) for index, name in enumerate(table.columns)]
    lines = [f'<div class="table"><table data-page-size="{PAGE_ROW_COUNT}"><thead><tr>{"".join(headings)}<tbody>']
    for index, row in enumerate(table.rows):
        lines.append(("<tr>" if index < PAGE_ROW_COUNT else "<tr hidden>") + "".join(map(_render_cell, row)))
    return "\n".join([*lines, "</table></div>"])


def _render_heading(name: str, cells: Sequence[Cell]) -> str:
    cell_types = set(map(type, cells))
    if ShareBar in cell_types:
        return f'<th scope="col" class="graphic"><span>{_escape_text(name)}</span>{_SHARE_AXIS}'
    css_class = "graphic" if Timeline in cell_types else "number" if cell_types & {Number, int, float} else "text"
    return f'<th scope="col" class="{css_class}"><span>{_escape_text(name)}</span>'


def _render_cell(cell: Cell) -> str:
    """`data-value` is the cell's numeric sort key; it is empty for a missing value."""
    text = _escape_text(format_cell(cell))
    match cell:
        case str():
            return f"<td>{text}"
        case ShareBar(share, low, high):
            bar = f'<span class="share" style="--share:{share:.1%};--low:{low:.1%};--high:{high:.1%}"'
            return f'<td data-value="{share:.6g}">{bar} role="img" title="{text}"></span>'
        case Timeline(image, start, end):
            attributes = f'class="timeline" alt="{text}" data-start="{start}" data-end="{end}"'
            return f'<td data-value="{end - start:.3f}"><img {attributes} src="{_encode_png(image)}">'
    value = cell.value if isinstance(cell, Number) else cell
    return f'<td class="number" data-value="{"" if value is None else format(value, ".9g")}">{text}'
