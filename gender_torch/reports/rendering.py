"""Write a `Report` to a file."""

import os

from gender_torch import files
from gender_torch.reports.html import render_html
from gender_torch.reports.markdown import render_markdown
from gender_torch.reports.report import Report


def save_report(report: Report, path: files.Location) -> None:
    """Write `report` to `path` atomically: as Markdown if the extension is `.md`, and otherwise as HTML."""
    render = render_markdown if os.fspath(path).lower().endswith(".md") else render_html
    files.write(path, render(report))
