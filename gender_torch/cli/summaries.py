"""What `segment` derives from the turns: the speaking times, the HTML report and the plot."""

__lazy_modules__ = ["gender_torch.reports.archive"]

import argparse
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

from gender_torch.cli.outputs import log_prediction_message, write_lines
from gender_torch.cli.summary_table import SummaryFormatter
from gender_torch.corpora import Utterance
from gender_torch.evaluation.speaking_time import LabelTime, SpeakingTime
from gender_torch.formats.records import Record
from gender_torch.inference.results import AnyTurn, TurnBatch, has_gender_labels
from gender_torch.logs import show_progress
from gender_torch.reports.archive import ArchiveReportBuilder, LabelReportBuilder

MAX_PLOTTED_COUNT = 60

logger = logging.getLogger(__name__)


class Summaries:
    """Produces the outputs that `options.summary`, `.by`, `.report` and `.plot` request.

    `labels` are the model's, and `has_kinds` is whether it tells music, noise and silence apart.
    """

    def __init__(self, options: argparse.Namespace, labels: Sequence[str], has_kinds: bool) -> None:
        self._options, has_genders = options, has_gender_labels(labels)
        self._time_type: Any = SpeakingTime if has_genders else LabelTime
        self._group_totals: defaultdict[str, Any] = defaultdict(self._time_type)
        self._total = self._time_type()
        self._timeline_count = 0
        self._plotted_turns: list[list[AnyTurn]] = []
        self._report_builder: ArchiveReportBuilder | LabelReportBuilder | None = None
        if options.report:
            builder_type = ArchiveReportBuilder if has_genders else LabelReportBuilder
            self._report_builder = builder_type(group_column=options.by, is_packaged_model=options.model is None)
        summary_format = options.requested_format if options.requested_format in ("tsv", "json") else "csv"
        self._formatter = SummaryFormatter(summary_format, options.by, has_genders=has_genders, has_kinds=has_kinds)
        if options.summary and not options.by:
            write_lines([self._formatter.format_header()], None)

    def observe_events(self, events: Iterable[TurnBatch | Record]) -> Iterator[TurnBatch | Record]:
        """Yield `events` unchanged, while counting each record and logging its message."""
        options = self._options
        is_stdout_idle = options.by or (options.output and not options.summary)
        progress = iter(show_progress(repeat(None)) if is_stdout_idle else repeat(None))  # one step per record
        for event in events:
            if isinstance(event, Record):
                self._add_record(event)
                next(progress)
            yield event

    def write_outputs(self) -> None:
        """Print the totals. Write the report and the plot, unless no recording succeeded."""
        options = self._options
        if options.by:
            write_lines([self._formatter.format_header()], None)
        if options.summary:
            totals = [*self._group_totals.items(), ("overall", self._total)]
            write_lines((self._formatter.format_time(name, time) for name, time in totals), None)
            write_lines([self._formatter.format_footer()], None)
        if self._report_builder and self._timeline_count:
            from gender_torch.reports.rendering import save_report

            save_report(self._report_builder.build_report(), options.report)
        if self._plotted_turns:
            from gender_torch.reports.timeline import save_timeline

            if self._timeline_count > MAX_PLOTTED_COUNT:
                logger.warning("%s: shows only the first %d recordings", options.plot, MAX_PLOTTED_COUNT)
            save_timeline(self._plotted_turns, options.plot)

    def _add_record(self, record: Record) -> None:
        options, prediction = self._options, record.prediction
        log_prediction_message(prediction)
        if self._report_builder and record.failed:
            self._report_builder.add_failure(prediction.path, prediction.message)
        group = _get_group(record.utterance, options.by) if options.by else ""
        for utterance, turns in record.timelines:
            self._timeline_count += 1
            if options.summary:
                speaking_time = self._time_type.from_turns(turns)
                self._total += speaking_time
                if options.by:
                    self._group_totals[group] += speaking_time
                else:
                    write_lines([self._formatter.format_time(utterance.name, speaking_time)], None)
            if self._report_builder:
                self._report_builder.add_recording(turns, group=group, message=prediction.message)
            if options.plot and self._timeline_count <= MAX_PLOTTED_COUNT:
                self._plotted_turns.append(turns)


def _get_group(utterance: Utterance, column: str) -> str:
    """Return the value of `column` for `utterance`. `directory` is that of its file, unless it has such a column."""
    value = utterance.get_column(column)
    if value is None and column.lower() == "directory":
        return os.path.normpath(os.path.dirname(utterance.path))
    return value or ""
