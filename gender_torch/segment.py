"""Recordings as turns: `python -m gender_torch.segment PATH...`."""

import argparse
import logging
import os
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from gender_torch import files
from gender_torch.cli.exit_status import handle_cli_errors
from gender_torch.cli.inputs import ListingOptions
from gender_torch.cli.options import add_job_arguments, build_number_parser, build_parser, parse_options
from gender_torch.cli.outputs import write_lines
from gender_torch.cli.protection import check_outputs
from gender_torch.cli.startup import import_torch

SINGLE_RECORDING_FORMATS = ("textgrid", "audacity", "ina")
TURN_OPTION_NAMES = ("min_turn", "min_pause")

logger = logging.getLogger("gender_torch.segment")


@handle_cli_errors
def main(arguments: Sequence[str]) -> int:
    options = _parse_arguments(arguments)
    column = options.by if options.by and options.by.lower() != "directory" else None
    listing = ListingOptions(group_column=column, is_column_required=True)
    if options.saves_shard:
        import_torch()
        from gender_torch.cli.job import save_shard

        return save_shard(options, listing, TURN_OPTION_NAMES)
    is_directory = options.format in SINGLE_RECORDING_FORMATS and _is_directory_name(options.output)
    with files.create_directory(options.output) if is_directory else nullcontext():
        if is_directory:
            files.check_writable(os.path.join(options.output, ".gender-torch"))
        named_outputs = [None if is_directory else options.output, options.plot, options.report]
        check_outputs(named_outputs, [*options.sources, options.model])
        import_torch()
        return _run_job(options, listing, is_directory)


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    formats = ["csv", "tsv", "json", "rttm", *SINGLE_RECORDING_FORMATS]
    parser = build_parser("segment", formats, allow_each_channel=True)
    add_job_arguments(parser)
    seconds: dict[str, Any] = {"type": build_number_parser(float, 0, 3600), "metavar": "SECONDS", "default": 1.0}
    parser.add_argument("--min-turn", help="a shorter turn is merged with its neighbours; default: 1", **seconds)
    parser.add_argument("--min-pause", help="a shorter pause is part of its turn; default: 1", **seconds)
    parser.add_argument("--summary", action="store_true", help="print speaking times; turns go only to --output")
    parser.add_argument(
        "--by", metavar="COLUMN", help="total the summary by a manifest column, or by `directory`; implies --summary"
    )
    parser.add_argument("--report", metavar="HTML", help="write the speaking times and timelines to this .html file")
    parser.add_argument("--plot", metavar="IMAGE", help="draw the timelines into this .png, .svg or .pdf file")
    parser.epilog = "For several recordings in the format textgrid, audacity or ina, --output is a directory."
    options = parse_options(parser, arguments)
    if options.plot is not None and not options.plot.lower().endswith((".png", ".svg", ".pdf")):
        parser.error(f"--plot needs the extension .png, .svg or .pdf, got {options.plot!r}")
    if options.report is not None and not options.report.lower().endswith((".html", ".htm")):
        parser.error(f"--report needs the extension .html, got {options.report!r}")
    options.summary |= bool(options.by)
    return options


def _is_directory_name(output: str | None) -> bool:
    """Return whether `output` is an existing directory, or a new name without an extension."""
    if not output or files.is_stream(output):
        return False
    return os.path.isdir(output) or not (os.path.exists(output) or os.path.splitext(output)[1])


def _run_job(options: argparse.Namespace, listing: ListingOptions, is_directory: bool) -> int:
    from gender_torch.cli.annotation_files import AnnotationDirectory, AnnotationFile
    from gender_torch.cli.job import open_job
    from gender_torch.cli.summaries import Summaries
    from gender_torch.formats import annotations
    from gender_torch.formats.records import Record

    writes_turns = options.output or not options.summary
    file_writer, rttm_names = None, annotations.OutputNames()
    if writes_turns and options.format in SINGLE_RECORDING_FORMATS:
        file_writer = AnnotationDirectory(options, listing) if is_directory else AnnotationFile(options, listing)
    on_listed = (
        file_writer.reserve_name if file_writer else rttm_names.reserve_name if options.format == "rttm" else None
    )

    with open_job(options, TURN_OPTION_NAMES) as job:
        if options.format == "ina" and job.has_detector and not job.has_kinds:
            logger.warning("the model does not tell music and noise from silence, so all three are written as noEnergy")
        summaries = Summaries(options, job.labels, job.has_kinds)
        events = summaries.observe_events(job.process_sources(listing, on_listed))
        batches = (event for event in events if not isinstance(event, Record))
        if not writes_turns:
            deque(events, maxlen=0)
        elif file_writer:
            file_writer.write_records((event for event in events if isinstance(event, Record)), job.has_kinds)
        elif options.format == "rttm":
            write_lines(annotations.format_rttm(batches, rttm_names), options.output)
        else:
            write_lines(annotations.format_turns(options.format, batches, job.result_types.turn), options.output)
        summaries.write_outputs()
    return int(job.failure_count > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
