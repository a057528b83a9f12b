"""The options that several commands share."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from gender_torch import files

COMMANDS = {
    "predict": "label recordings as sounding female or male",
    "segment": "divide recordings into female, male and no-speech turns",
    "evaluate": "score a model on a labelled corpus",
    "train": "train a recogniser, or learn ICA bases",
    "convert": "exchange models and features with HTK",
}
MAX_CHANNEL_INDEX = 63


def build_number_parser(number_type: type, minimum: float, maximum: float) -> Callable[[str], Any]:
    """Return an argparse `type` that accepts a `number_type` from `minimum` to `maximum`."""

    def parse_number(text: str) -> Any:
        try:
            if minimum <= (value := number_type(text)) <= maximum:
                return value
        except ValueError:
            pass
        kind = "an integer" if number_type is int else "a number"
        raise argparse.ArgumentTypeError(f"must be {kind} from {minimum} to {maximum}, got {text!r}")

    return parse_number


def build_parser(command: str, formats: Sequence[str], *, allow_each_channel: bool = False) -> argparse.ArgumentParser:
    """Return the parser of a `command` that runs a model. The first of `formats` is the default."""
    parse_channel_index = build_number_parser(int, 0, MAX_CHANNEL_INDEX)

    def parse_channel(text: str) -> int | str:
        return "each" if allow_each_channel and text.lower() == "each" else parse_channel_index(text)

    parser = argparse.ArgumentParser(
        f"gender-torch {command}",
        description=f"{COMMANDS[command].capitalize()}. A label says how a voice sounds, not who someone is.",
    )
    parser.add_argument("--model", metavar="RUN_OR_FILE", help="default: the packaged model")
    parser.add_argument(
        "--format", choices=formats, type=str.lower, help=f"default: the extension of --output, else {formats[0]}"
    )
    parser.add_argument("--output", "-o", metavar="PATH", help="default: standard output")
    parser.add_argument("--device", help="such as cpu or cuda:1; default: CUDA if it is available and the job is long")
    parser.add_argument(
        "--jobs", type=build_number_parser(int, 1, 256), metavar="N", help="thread count; default: one per CPU core"
    )
    parser.add_argument(
        "--channel",
        type=parse_channel,
        metavar="N",
        help="score only this channel, counted from 0"
        + ("; `each` scores every channel separately" if allow_each_channel else ""),
    )
    parser.add_argument(
        "--track",
        type=build_number_parser(int, 0, 999),
        metavar="N",
        help="a video's audio track, counted from 0; default: the container's default track",
    )
    parser.set_defaults(command=command, formats=formats)
    return parser


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the sources and the options of a resumable job to `parser`."""
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="PATH",
        help="audio files, pipes, directories, corpora or manifests; - reads paths from standard input",
    )
    parser.add_argument(
        "--shard",
        type=_parse_shard,
        metavar="I/N",
        help="process every Nth recording, starting at index I (0 to N - 1)",
    )
    parser.add_argument(
        "--shard-directory",
        metavar="DIRECTORY",
        help="with --shard, save the results there and write no other output; without it, merge the saved shards",
    )
    parser.add_argument("--resume", action="store_true", help="reuse the results of an earlier run to this --output")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="where the command chooses a file name, replace even a file that it did not write; never an input",
    )


def parse_options(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    """Parse `arguments`, and resolve the defaults of the sources, the output and the format."""
    options = parser.parse_args(arguments) if "--" in arguments else parser.parse_intermixed_args(arguments)
    if getattr(options, "sources", None) == []:
        if sys.stdin is None or sys.stdin.isatty():
            parser.error("expected at least one PATH")
        options.sources = ["-"]
    if options.output == "":
        parser.error("--output is empty")
    options.output = None if options.output == "-" else options.output
    if "shard" in options:
        _resolve_job_options(parser, options)
    extension = os.path.basename(options.output or "").rpartition(".")[2].lower()
    options.requested_format = options.format
    options.is_default_format = not options.format and extension not in options.formats
    options.format = options.format or (extension if extension in options.formats else options.formats[0])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")
    return options


def _resolve_job_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    options.saves_shard = options.shard_directory is not None and options.shard is not None
    options.merges_shards = options.shard_directory is not None and options.shard is None
    options.shard = options.shard or (0, 1)
    if options.shard_directory == "":
        parser.error("--shard-directory is empty")
    if options.merges_shards and (not options.output or files.is_stream(options.output)):
        parser.error("merging --shard-directory needs a file or directory as --output")
    if options.resume and not (options.output or options.saves_shard):
        parser.error("--resume needs --output")


def _parse_shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise argparse.ArgumentTypeError(f"must be I/N with I from 0 to N - 1, such as 0/4, got {text!r}")
    return int(index), int(count)
