import base64
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from gender_torch.reports.html import GENERATOR_TAG, render_html
from gender_torch.reports.markdown import render_markdown
from gender_torch.reports.rendering import save_report
from gender_torch.reports.report import BulletList, Figure, KeyFigures, Number, Paragraph, Report, Section, Table

MARKUP_NAME = '</td><b id="x">a|b* & `c` [d](e).wav'


class DocumentParser(HTMLParser):
    def __init__(self, document):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(document)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


def convert_markdown_to_html(report):
    return MarkdownIt().enable("table").render(render_markdown(report))


@pytest.mark.parametrize("render", [render_html, convert_markdown_to_html])
def test_every_block_keeps_markup_as_text(render):
    blocks = [Paragraph(MARKUP_NAME), BulletList([MARKUP_NAME]), Table([MARKUP_NAME], [[MARKUP_NAME]])]
    document = DocumentParser(render(Report("title", [Section(MARKUP_NAME, [*blocks, KeyFigures([("<b>", "<b>")])])])))
    assert document.texts.count(MARKUP_NAME) == 5
    assert not document.tags & {"b", "a", "code"}


@pytest.mark.parametrize("file_name", ["report.html", "report.md"])
def test_undecodable_name_is_written_as_valid_utf8(tmp_path, file_name):
    save_report(Report("title", [Section("", [Table(["name"], [["a\udcff\n.wav"]])])]), tmp_path / file_name)
    assert "udcff" in (tmp_path / file_name).read_text("utf-8")


def test_html_embeds_figures_and_markdown_links_them(tmp_path):
    (tmp_path / "figure.png").write_bytes(b"\x89PNG content")
    report = Report("title", [Section("", [Figure(tmp_path / "figure.png", "a figure")])])
    document = render_html(report)
    (source,) = re.findall(r'(?:src|href)="([^"]*)"', document)
    assert base64.b64decode(source.removeprefix("data:image/png;base64,")) == b"\x89PNG content"
    assert GENERATOR_TAG in document[:300] and str(tmp_path) not in document
    assert "(figure.png)" in render_markdown(report)


@pytest.mark.parametrize("seconds, expected", [(0, "0:00:00"), (59.6, "0:01:00"), (360_061, "100:01:01")])
def test_duration_format(seconds, expected):
    assert Number.from_seconds(seconds) == (seconds, expected)
