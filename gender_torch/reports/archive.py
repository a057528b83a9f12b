"""The report of `segment`: speaking time across an archive of recordings."""

import heapq
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import ClassVar, NamedTuple

from gender_torch.evaluation.speaking_time import LabelTime, SpeakingTime
from gender_torch.inference.results import AnyTurn
from gender_torch.models.config import SPEECH
from gender_torch.reports.report import (
    LABEL_DISCLAIMER,
    MISSING_VALUE,
    Block,
    BulletList,
    Cell,
    KeyFigures,
    Legend,
    Number,
    Paragraph,
    Report,
    Section,
    ShareBar,
    Table,
    format_duration,
    format_percent,
    format_percent_interval,
)
from gender_torch.reports.style import KIND_STYLES, assign_styles
from gender_torch.reports.timeline_image import TimelineRaster, rasterize_turns, render_timeline

MAX_UNCERTAIN_TURN_COUNT = 25
MAX_UNCERTAIN_TURNS_PER_RECORDING = 5
MIN_UNCERTAIN_TURN_SECONDS = 1.0  # a shorter turn is hard to judge by listening, and barely affects the share
BLANK_GROUP_NAME = "(blank)"

_OVERLAP_LIMIT = "Overlapping speech gets one label, unless the talkers are on separate channels."
_GENERAL_LIMITS = (
    LABEL_DISCLAIMER + " There are two labels, and a voice between them still gets one.",
    "The female share is female speaking time divided by female and male speaking time. It does not count people.",
    "The interval allows for the model's errors on these recordings. It does not cover sampling error, so it says "
    "nothing about recordings that were not analyzed.",
    _OVERLAP_LIMIT,
)
_PACKAGED_MODEL_LIMITS = (
    "The model was trained on adults, and is not meant for children's voices. It can miss speech under loud music, "
    "and it makes more errors on short turns, telephone audio and raised male voices.",
    "The interval's coverage was measured on shows spliced from speech corpora and music, not on real broadcasts.",
)
_CUSTOM_MODEL_LIMITS = (
    "These results are not from the packaged model. The interval was fitted to the packaged model, so its coverage is "
    "unknown here. The evaluate command measures this model's errors.",
)
_LABEL_LIMITS = (
    LABEL_DISCLAIMER + " Speech that fits none of the labels still gets one.",
    "A share is a label's speaking time divided by all speaking time. It has no interval, so it does not allow for "
    "the model's errors. The evaluate command measures those.",
    _OVERLAP_LIMIT,
)


class _RecordingSummary[Time](NamedTuple):
    path: str
    group: str
    time: Time
    raster: TimelineRaster


class _ReportBuilder[Time](ABC):
    """Accumulates recordings in memory that is independent of their durations and turn counts.

    `group_column` names what the recordings are grouped by, if anything. `is_packaged_model` selects the stated limits.
    """

    TITLE: ClassVar[str]
    HAS_GENDERS: ClassVar[bool]
    RECORDING_COLUMNS: ClassVar[Sequence[str]]  # the headings of `_build_recording_cells`

    def __init__(self, group_column: str | None = None, is_packaged_model: bool = True) -> None:
        self.group_column, self.is_packaged_model = group_column, is_packaged_model
        self._recordings: list[_RecordingSummary[Time]] = []
        self._total = LabelTime()
        self._uncertain_turns: list[AnyTurn] = []
        self._failures: list[tuple[str, str]] = []
        self._warnings: list[tuple[str, str]] = []

    @abstractmethod
    def _measure_time(self, turns: Sequence[AnyTurn]) -> Time: ...

    @abstractmethod
    def _build_speech_figures(self) -> list[tuple[str, str]]: ...

    @abstractmethod
    def _build_share_sections(self, prefix: str) -> list[Section]: ...

    @abstractmethod
    def _build_recording_cells(self, time: Time) -> list[Cell]: ...

    @abstractmethod
    def _get_limits(self) -> tuple[str, ...]: ...

    def add_recording(self, turns: Sequence[AnyTurn], group: str = "", message: str = "") -> None:
        """Add the `turns` that partition one recording or channel of `group`, with its warning `message`, if any."""
        if not turns:
            return
        path = turns[0].path
        self._recordings.append(_RecordingSummary(path, group, self._measure_time(turns), rasterize_turns(turns)))
        self._total += LabelTime.from_turns(turns)
        if message:
            self._warnings.append((path, message))
        speech_turns = (x for x in turns if x.kind == SPEECH and x.end - x.start >= MIN_UNCERTAIN_TURN_SECONDS)
        candidates = heapq.nsmallest(MAX_UNCERTAIN_TURNS_PER_RECORDING, speech_turns, key=attrgetter("probability"))
        self._uncertain_turns = sorted(self._uncertain_turns + candidates, key=attrgetter("probability"))
        del self._uncertain_turns[MAX_UNCERTAIN_TURN_COUNT:]

    def add_failure(self, path: str, message: str) -> None:
        """Add the recording at `path`, which has no turns for the reason `message`."""
        self._failures.append((path, message))

    def build_report(self) -> Report:
        """Return the report of everything added so far. Absolute paths lose their common directory."""
        paths = [recording.path for recording in self._recordings] + [path for path, _ in self._failures]
        prefix = _find_common_directory(paths)
        kind_limit = (
            "Speech over music or noise counts as speech, and singing as music."
            if self._total.sum_seconds(*KIND_STYLES)
            else "No speech includes music, noise and silence."
        )
        sections = [
            Section("", list(self._build_overview())),
            *self._build_share_sections(prefix),
            Section("Recordings", list(self._build_recording_table(prefix))),
            Section("Least certain turns", list(self._build_uncertain_turn_table(prefix))),
        ]
        for title, entries in (("Failed files", self._failures), ("Warnings", self._warnings)):
            rows = [(path.removeprefix(prefix), message) for path, message in entries]
            sections.append(Section(title, [Table(["recording", "message"], rows)] if rows else []))
        sections.append(Section("Limits", [BulletList([*self._get_limits(), kind_limit])]))
        return Report(self.TITLE, [section for section in sections if section.blocks])

    def _build_overview(self) -> Iterator[Block]:
        total = self._total
        if total.sum_seconds(*KIND_STYLES):
            non_speech = [(kind.capitalize(), format_duration(total.sum_seconds(kind))) for kind in KIND_STYLES]
        else:
            non_speech = [("No speech", format_duration(total.sum_seconds(None)))]
        yield KeyFigures([*self._build_speech_figures(), *non_speech, ("Recordings", f"{len(self._recordings):,}")])
        yield Paragraph(f"Measured automatically; see Limits. {LABEL_DISCLAIMER} Times are h:mm:ss.")
        if self._failures:
            text = f"Files that could not be analyzed, and are in no total: {len(self._failures):,}. See Failed files."
            yield Paragraph(text, is_warning=True)

    def _build_recording_table(self, prefix: str) -> Iterator[Block]:
        if not self._recordings:
            return
        group_prefix = _find_common_directory([recording.group for recording in self._recordings])
        styles = assign_styles(self._total, self.HAS_GENDERS)
        rows: list[list[Cell]] = [
            [
                path.removeprefix(prefix),
                *([group.removeprefix(group_prefix)] if self.group_column else []),
                render_timeline(raster, styles),
                Number.from_seconds(raster.end - raster.start),
                *self._build_recording_cells(time),
            ]
            for path, group, time, raster in self._recordings
        ]
        columns = ["recording", *([self.group_column] if self.group_column else []), "timeline", "duration"]
        yield Legend(list(dict.fromkeys(styles.values())))
        yield Table([*columns, *self.RECORDING_COLUMNS], rows)

    def _build_uncertain_turn_table(self, prefix: str) -> Iterator[Block]:
        rows: list[list[Cell]] = [
            [
                turn.path.removeprefix(prefix),
                Number.from_seconds(turn.start),
                Number.from_seconds(turn.end),
                turn.label,
                Number.from_fraction(turn.probability, 0),
            ]
            for turn in self._uncertain_turns
        ]
        if rows:
            yield Paragraph("Check these turns first: the model's probability for their label is the lowest.")
            yield Table(["recording", "start", "end", "label", "probability %"], rows)


class ArchiveReportBuilder(_ReportBuilder[SpeakingTime]):
    """The report for a model whose labels are the two genders."""

    TITLE, HAS_GENDERS, RECORDING_COLUMNS = "Female and male speaking time", True, ("female %", "95 % interval")

    def _measure_time(self, turns: Sequence[AnyTurn]) -> SpeakingTime:
        return SpeakingTime.from_turns(turns)

    def _build_speech_figures(self) -> list[tuple[str, str]]:
        total = sum((recording.time for recording in self._recordings), SpeakingTime())
        figures = [
            ("Female share of speaking time", f"{format_percent(total.female_share, 1)} %"),
            ("95 % interval", f"{format_percent_interval(total.female_share_interval, 1)} %"),
            ("Female speech", format_duration(total.female_seconds)),
            ("Male speech", format_duration(total.male_seconds)),
        ]
        return figures[2:] if total.female_share is None else figures

    def _build_share_sections(self, prefix: str) -> list[Section]:
        totals: defaultdict[str, SpeakingTime] = defaultdict(SpeakingTime)
        for recording in self._recordings:
            totals[recording.group if self.group_column else recording.path] += recording.time
        group_prefix = _find_common_directory(list(totals)) if self.group_column else prefix
        rows: list[list[Cell]] = [
            [
                name.removeprefix(group_prefix) or BLANK_GROUP_NAME,
                _build_share_bar(total),
                *self._build_recording_cells(total),
                Number.from_seconds(total.female_seconds),
                Number.from_seconds(total.male_seconds),
                *([total.recording_count] if self.group_column else []),
            ]
            for name, total in sorted(totals.items(), key=lambda item: -(item[1].female_share or 0))
        ]
        heading = self.group_column or "recording"
        columns = [heading, "share (bracket: 95 % interval)", *self.RECORDING_COLUMNS, "female", "male"]
        legend = Legend(list(assign_styles(LabelTime(), has_genders=True).values()))
        table = Table([*columns, *(["recordings"] if self.group_column else [])], rows)
        return [Section(f"Female share by {heading}", [legend, table] if rows else [])]

    def _build_recording_cells(self, time: SpeakingTime) -> list[Cell]:
        interval = time.female_share_interval
        return [Number.from_fraction(time.female_share, 1), Number(interval[0], format_percent_interval(interval, 1))]

    def _get_limits(self) -> tuple[str, ...]:
        return _GENERAL_LIMITS + (_PACKAGED_MODEL_LIMITS if self.is_packaged_model else _CUSTOM_MODEL_LIMITS)


class LabelReportBuilder(_ReportBuilder[LabelTime]):
    """The report for a model with any other labels."""

    TITLE, HAS_GENDERS, RECORDING_COLUMNS = "Speaking time by label", False, ("main label", "its share %")

    def _measure_time(self, turns: Sequence[AnyTurn]) -> LabelTime:
        return LabelTime.from_turns(turns)

    def _build_speech_figures(self) -> list[tuple[str, str]]:
        speech_seconds, label_count = self._total.sum_seconds(SPEECH), len(self._total.compute_shares())
        return [("Labels found", f"{label_count:,}"), ("Speech", format_duration(speech_seconds))]

    def _build_share_sections(self, prefix: str) -> list[Section]:
        columns, rows = ["label", "share %", "time"], _build_label_rows(self._total)
        sections = [Section("Labels", [Table(columns, rows)] if rows else [])]
        if self.group_column and rows:
            totals: defaultdict[str, LabelTime] = defaultdict(LabelTime)
            for recording in self._recordings:
                totals[recording.group] += recording.time
            group_prefix = _find_common_directory(list(totals))
            rows = [
                [name.removeprefix(group_prefix) or BLANK_GROUP_NAME, *row]
                for name, total in totals.items()
                for row in _build_label_rows(total)
            ]
            sections.append(Section(f"Labels by {self.group_column}", [Table([self.group_column, *columns], rows)]))
        return sections

    def _build_recording_cells(self, time: LabelTime) -> list[Cell]:
        for category, share in time.compute_shares().items():
            return [category.label, Number.from_fraction(share, 1)]
        return [MISSING_VALUE, Number(None, MISSING_VALUE)]

    def _get_limits(self) -> tuple[str, ...]:
        return _LABEL_LIMITS


def _build_label_rows(time: LabelTime) -> list[list[Cell]]:
    return [
        [category.label, Number.from_fraction(share, 1), Number.from_seconds(time.seconds[category])]
        for category, share in time.compute_shares().items()
    ]


def _build_share_bar(time: SpeakingTime) -> Cell:
    share, (low, high) = time.female_share, time.female_share_interval
    return Number(None, MISSING_VALUE) if share is None or low is None or high is None else ShareBar(share, low, high)


def _find_common_directory(paths: Sequence[str]) -> str:
    """Return the common directory of the absolute `paths`, with a final separator; empty if there are none."""
    directories = {os.path.dirname(path) for path in paths if os.path.isabs(path)}
    return os.path.join(os.path.commonpath(directories), "") if directories else ""
