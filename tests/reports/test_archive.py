import io
import pickle

import numpy as np
import pytest
from PIL import Image

from gender_torch.evaluation.speaking_time import LabelTime, SpeakingTime
from gender_torch.inference.results import LabelTurn, Turn
from gender_torch.reports import archive
from gender_torch.reports.html import render_html
from gender_torch.reports.report import KeyFigures, Legend, Table
from gender_torch.reports.style import CLASS_COLORS, assign_styles
from gender_torch.reports.timeline_image import TIMELINE_WIDTH, rasterize_turns, render_timeline


def build_turns(path, *spans, start=0):
    """Return consecutive turns from `spans`, each (seconds, p_female)."""
    turns = []
    for seconds, p_female in spans:
        label = "no_speech" if p_female is None else "female" if p_female > 0.5 else "male"
        turns.append(Turn(path, start, start := start + seconds, label, p_female))
    return turns


def get_blocks(report, block_type):
    return [block for section in report.sections for block in section.blocks if isinstance(block, block_type)]


def get_tables(report):
    return get_blocks(report, Table)


def decode_timeline(timeline, styles):
    """Return, for each pixel of `timeline`, the description that `styles` give its color."""
    pixels = np.array(Image.open(io.BytesIO(timeline.image)).convert("RGB"))
    descriptions = {color: description for description, color in styles}
    return np.array([[descriptions["#" + pixel.tobytes().hex()] for pixel in row] for row in pixels])


def render_turns(turns):
    styles = assign_styles(LabelTime.from_turns(turns), has_genders=True)
    timeline = render_timeline(rasterize_turns(turns), styles)
    return timeline, decode_timeline(timeline, styles.values())


def test_groups_are_weighted_by_time_and_failures_are_listed():
    builder = archive.ArchiveReportBuilder("programme")
    news = [build_turns("/data/x/1.wav", (30, 0.99)), build_turns("/data/x/2.wav", (10, 0.01), (5, None))]
    for turns in news:
        builder.add_recording(turns, "news")
    builder.add_recording(build_turns("/data/y/3.wav", (8, None)), "music", "truncated")
    builder.add_failure("/data/y/4.wav", "not audio")
    groups, recordings, _, failures, warnings = get_tables(builder.build_report())
    interval = SpeakingTime.from_turns(news[0] + news[1]).female_share_interval
    assert [row[0] for row in groups.rows] == ["news", "music"]
    assert groups.rows[0][1] == pytest.approx((0.75, *interval))
    assert groups.rows[1][2].value is None
    assert [row[:2] for row in recordings.rows] == [["x/1.wav", "news"], ["x/2.wav", "news"], ["y/3.wav", "music"]]
    assert (failures.rows, warnings.rows) == ([("y/4.wav", "not audio")], [("y/3.wav", "truncated")])
    assert "/data" not in render_html(builder.build_report())


def test_report_without_recordings_lists_only_failures():
    builder = archive.ArchiveReportBuilder()
    builder.add_failure("a.wav", "not audio")
    assert [table.rows for table in get_tables(builder.build_report())] == [[("a.wav", "not audio")]]


def test_least_certain_turns_are_selected_across_recordings():
    builder = archive.ArchiveReportBuilder()
    for index in range(40):
        builder.add_recording(build_turns(f"{index}.wav", (5, 0.99), (5, index / 100), (0.2, 0.51)))
    rows = get_tables(builder.build_report())[2].rows
    assert [(row[0], row[1].value, row[3]) for row in rows] == [
        (f"{index}.wav", 5, "male") for index in range(39, 14, -1)
    ]


def test_timeline_columns_follow_turn_times():
    timeline, pixels = render_turns(build_turns("a.wav", (10, 0.9), (10, None), (20, 0.1), start=100))
    quarter = TIMELINE_WIDTH // 4
    expected = np.repeat(["sounds female", "no speech", "sounds male", "sounds male"], quarter)
    assert (pixels == expected).all()
    assert (timeline.start, timeline.end) == (100, 140)


def test_long_recording_keeps_its_proportions_in_bounded_memory():
    turns, builder = build_turns("a.wav", *[(2, 0.9), (7, 0.1), (1, None)] * 10_000), archive.ArchiveReportBuilder()
    builder.add_recording(turns)
    assert len(pickle.dumps(builder)) < 3000
    _, pixels = render_turns(turns)
    fractions = [(pixels == name).mean() for name in ("sounds female", "sounds male", "no speech")]
    assert fractions == pytest.approx([0.2, 0.7, 0.1], abs=0.01)


def test_kinds_have_their_own_colors_legend_entries_and_totals():
    builder, kinds = archive.ArchiveReportBuilder(), ["music", "noise", "silence"]
    turns = [Turn("a.wav", 60 * index, 60 * index + 60, "no_speech", None, kind) for index, kind in enumerate(kinds)]
    builder.add_recording([*turns, Turn("a.wav", 180, 240, "male", 0.1)])
    report = builder.build_report()
    legend = get_blocks(report, Legend)[1].items
    assert [description for description, _ in legend] == ["sounds female", "sounds male", *kinds]
    pixels = decode_timeline(get_tables(report)[1].rows[0][1], legend)
    assert (pixels == np.repeat([*kinds, "sounds male"], TIMELINE_WIDTH // 4)).all()
    assert get_blocks(report, KeyFigures)[0].items[4:7] == [(kind.capitalize(), "0:01:00") for kind in kinds]


def test_labels_with_the_most_time_get_colors_and_the_others_share_one():
    builder, labels = archive.LabelReportBuilder("show"), [f"<i>{index:04}" for index in range(1000)]
    builder.add_recording([LabelTurn("a.wav", index, index + 1, label, 0.5) for index, label in enumerate(labels)], "x")
    builder.add_recording([LabelTurn("b.wav", 0, 999, labels[-1], 0.9)], "y")
    report = builder.build_report()
    totals, groups, recordings, _ = get_tables(report)
    assert (len(totals.rows), totals.rows[0][0], totals.rows[0][1].value) == (1000, labels[-1], 1000 / 1999)
    assert (len(groups.rows), groups.rows[-1][:2], groups.rows[-1][2].value) == (1001, ["y", labels[-1]], 1)
    (legend,) = (block.items for block in get_blocks(report, Legend))
    assert [name for name, _ in legend] == [*labels[: len(CLASS_COLORS) - 1], labels[-1], "other labels"]
    assert (decode_timeline(recordings.rows[0][2], legend) == "other labels").mean() == pytest.approx(0.994, abs=0.002)
    assert (decode_timeline(recordings.rows[1][2], legend) == labels[-1]).all()
    assert "<i>" not in render_html(report)
