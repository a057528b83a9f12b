"""The content of a report, independent of its file format. All strings are plain text, which the renderers escape."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

MISSING_VALUE = "–"
LABEL_DISCLAIMER = "A label says how a voice sounds relative to the training labels, not who someone is."


class Number(NamedTuple):
    """A table cell that is displayed as `text` and sorted by `value`."""

    value: float | None
    text: str

    @classmethod
    def from_float(cls, value: float | None, decimals: int) -> "Number":
        """Display `value` with `decimals` digits after the point."""
        return cls(value, MISSING_VALUE if value is None else f"{value:.{decimals}f}")

    @classmethod
    def from_fraction(cls, fraction: float | None, decimals: int = 2) -> "Number":
        """Display `fraction` as a percentage, without the percent sign."""
        return cls(fraction, format_percent(fraction, decimals))

    @classmethod
    def from_seconds(cls, seconds: float) -> "Number":
        """Display `seconds` as hours, minutes and seconds."""
        return cls(seconds, format_duration(seconds))


class ShareBar(NamedTuple):
    """A table cell that charts a female `share` of speaking time and its interval, all as fractions."""

    share: float
    low: float
    high: float


class Timeline(NamedTuple):
    """A table cell with a PNG `image` of a recording's turns, from `start` to `end` seconds."""

    image: bytes
    start: float
    end: float


Cell = str | int | float | Number | ShareBar | Timeline


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


class Paragraph(NamedTuple):
    text: str
    is_warning: bool = False


class BulletList(NamedTuple):
    items: Sequence[str]


class KeyFigures(NamedTuple):
    """The main results, as (description, formatted value) pairs."""

    items: Sequence[tuple[str, str]]


class Legend(NamedTuple):
    """(description, CSS color) pairs for the graphical cells of the following table."""

    items: Sequence[tuple[str, str]]


class Figure(NamedTuple):
    """A PNG file in the report's directory. Markdown links to it, and HTML embeds it."""

    path: Path
    description: str


Block = Table | Paragraph | BulletList | KeyFigures | Legend | Figure


class Section(NamedTuple):
    title: str  # empty for the introduction
    blocks: Sequence[Block]


class Report(NamedTuple):
    title: str
    sections: Sequence[Section]


def format_percent(fraction: float | None, decimals: int = 2) -> str:
    """Format `fraction` as a percentage with `decimals` digits after the point, without the percent sign."""
    return MISSING_VALUE if fraction is None else f"{100 * fraction:.{decimals}f}"


def format_percent_interval(interval: tuple[float | None, float | None], decimals: int = 2) -> str:
    """Format `interval`, a pair of fractions, in percent with `decimals` digits after the point."""
    low, high = interval
    return MISSING_VALUE if low is None else f"{format_percent(low, decimals)} to {format_percent(high, decimals)}"


def format_duration(seconds: float) -> str:
    """Format `seconds` as `H:MM:SS`."""
    minutes, whole_seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole_seconds:02}"


def format_cell(cell: object) -> str:
    """Return the text of `cell`, which for a graphical cell is its text alternative."""
    match cell:
        case Number():
            return cell.text
        case ShareBar(share, low, high):
            return f"{format_percent(share, 1)} % ({format_percent_interval((low, high), 1)})"
        case Timeline(_, start, end):
            return f"{format_duration(start)} to {format_duration(end)}"
    return str(cell)
