"""Render a `Report` as Markdown that is also readable in a terminal."""

from collections.abc import Iterable, Sequence
from urllib.parse import quote

from gender_torch.escaping import escape_markdown
from gender_torch.reports.report import Block, BulletList, Figure, KeyFigures, Legend, Paragraph, Report, format_cell

MAX_COLUMN_PADDING = 60  # characters; a longer cell does not widen the other rows


def render_markdown(report: Report) -> str:
    """Return the Markdown text of `report`."""
    parts = [f"# {escape_markdown(report.title)}"] if report.title else []
    for section in report.sections:
        if section.title:
            parts.append(f"## {escape_markdown(section.title)}")
        parts += map(_render_block, section.blocks)
    return "\n\n".join(filter(None, parts)) + "\n"


def format_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table with the headings `columns` and the cells `rows`, padded so that the columns align."""
    cells = [[escape_markdown(format_cell(cell)) for cell in row] for row in (columns, *rows)]
    widths = [min(MAX_COLUMN_PADDING, max(3, *map(len, column))) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def _render_block(block: Block) -> str:
    match block:
        case Paragraph(text, is_warning):
            return f"**{escape_markdown(text)}**" if is_warning else escape_markdown(text)
        case BulletList(items):
            return "\n".join(f"- {escape_markdown(item)}" for item in items)
        case KeyFigures(pairs):
            return _render_block(BulletList([f"{description}: {value}" for description, value in pairs]))
        case Figure(path, description):
            return f"![{escape_markdown(description)}]({quote(path.name)})"
        case Legend():  # graphical cells are rendered as text, without colors
            return ""
    return format_table(block.columns, block.rows)
