"""One row for each recording or speaker: `python -m gender_torch.predict PATH...`."""

import argparse
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from gender_torch import files
from gender_torch.cli.exit_status import handle_cli_errors
from gender_torch.cli.inputs import ListingOptions
from gender_torch.cli.options import add_job_arguments, build_parser, parse_options
from gender_torch.cli.outputs import log_prediction_message, write_lines
from gender_torch.cli.protection import check_outputs
from gender_torch.cli.startup import import_torch
from gender_torch.errors import InputError
from gender_torch.logs import show_progress

if TYPE_CHECKING:
    from gender_torch.cli.job import Job
    from gender_torch.formats.records import Record


@handle_cli_errors
def main(arguments: Sequence[str]) -> int:
    options = _parse_arguments(arguments)
    check_outputs([options.output], [*options.sources, options.model])
    import_torch()

    from gender_torch.cli.job import open_job, save_shard
    from gender_torch.formats.records import Record

    is_by_speaker = bool(options.by)
    listing = ListingOptions(options.keep_columns, group_column=options.by, shard_by_speaker=is_by_speaker)
    if options.saves_shard:
        return save_shard(options, listing)
    is_buffered = bool(options.output) or is_by_speaker or options.keep_columns

    def log_messages(records: Iterable[Record]) -> Iterator[Record]:
        are_rows_visible = not is_buffered and sys.stdout.isatty()  # each row includes its message
        for record in show_progress(records) if is_buffered else records:
            if not are_rows_visible:
                log_prediction_message(record.prediction)
            yield record

    with open_job(options) as job:
        records = (event for event in job.process_sources(listing) if isinstance(event, Record))
        write_lines(_format_records(log_messages(records), options, job), options.output)
    return int(job.failure_count > 0)


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = build_parser("predict", ["table", "csv", "tsv", "json", "spk2gender"], allow_each_channel=True)
    add_job_arguments(parser)
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--by", choices=["speaker"], type=str.lower, help="write one row per speaker")
    group.add_argument(
        "--keep-columns",
        action="store_true",
        help="write one row per manifest row, with the manifest's columns; default format: csv",
    )
    options = parse_options(parser, arguments)
    if options.keep_columns:
        options.format = "csv" if options.is_default_format else options.format
        if options.format not in ("csv", "tsv", "json"):
            parser.error(f"--keep-columns needs the format csv, tsv or json, got {options.format}")
    if options.format == "spk2gender":
        options.by = "speaker"
    return options


def _format_records(records: Iterable["Record"], options: argparse.Namespace, job: "Job") -> Iterator[str]:
    from gender_torch.corpora.record import format_names
    from gender_torch.formats import predictions, speakers
    from gender_torch.inference.results import has_gender_labels

    prediction_type = job.result_types.prediction
    if options.format == "spk2gender" and not has_gender_labels(job.labels):
        raise InputError(
            f"the format spk2gender needs a model with the labels female and male, got {format_names(job.labels)}; "
            "use --by speaker"
        )
    if options.by:
        return speakers.format_speakers(options.format, speakers.pool_by_speaker(records), prediction_type)
    if options.keep_columns:
        directory = os.path.dirname(options.output) if options.output and not files.is_stream(options.output) else ""
        return predictions.format_predictions_with_columns(options.format, records, prediction_type, directory)
    return predictions.format_predictions(options.format, (x.prediction for x in records), prediction_type, job.labels)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
