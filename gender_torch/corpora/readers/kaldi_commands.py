"""Parse the shell pipelines in `wav.scp`. They are never executed.

A pipeline is supported if it only decodes one file, converts its sample format or rate, and selects a span or a
channel. Each parser raises `ValueError` or `LookupError` for anything else.
"""

import getopt
import os
import re
import shlex
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from gender_torch.corpora.readers.times import check_span, parse_time

_STDERR_REDIRECTION = re.compile(r"\s2>\s*/dev/null")
_QUOTE_CHARACTER = re.compile(r"""['"\\]""")
_QUOTED_TEXT = re.compile(r"""'[^']*'|"[^"$`]*"|\\.""")
_SHELL_SYNTAX = re.compile(r"[;&<>()$`*?]|\|\|")
_STANDARD_STREAMS = {"-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout"}

_SOX_FLAG = re.compile(r"-[qDRGLBs12348]|-V\d?|--(no-dither|no-show-progress|guard|ignore-length)")
_SOX_FORMAT_OPTION = re.compile(r"(-[trcbe])(.*)|(--(?:type|rate|channels|bits|encoding|endian))(?:=(.*))?")
_SOX_RAW_TYPE = re.compile(r"raw|[suf]\d+|[su][bwl]|[au]l|l[au]")
_SOX_EFFECT_ARGUMENT = re.compile(r"[-=+\d.].*")

_FFMPEG_FLAGS = {"-nostdin", "-hide_banner", "-nostats", "-y", "-n", "-vn", "-sn", "-dn", "-bitexact"}
_FFMPEG_INPUT_OPTIONS = {"-v", "-loglevel", "-threads", "-ss", "-t", "-to", "-f"}
_FFMPEG_OUTPUT_OPTIONS = _FFMPEG_INPUT_OPTIONS | {
    "-ar", "-ac", "-ab", "-b:a", "-acodec", "-c", "-c:a", "-codec:a", "-sample_fmt", "-map_metadata",
    "-map_channel", "-af", "-filter:a",
}  # fmt: skip
_FFMPEG_RAW_FORMAT = re.compile(r"[suf]\d+([lb]e)?|alaw|mulaw|lavfi|concat")
_FFMPEG_CHANNEL_FILTER = re.compile(r"pan=(?:mono|1c)\|(?:c0|FC)=(?:c(\d+)|(FL|FR))")


class Region(NamedTuple):
    """A span in seconds and a zero-based channel. None leaves that dimension unrestricted."""

    start: float | None = None
    end: float | None = None
    channel: int | None = None

    def narrow_to(self, inner: "Region") -> "Region":
        """Apply `inner`, whose times are relative to the start of this region."""
        offset = self.start or 0
        end = self.end if inner.end is None else offset + inner.end
        if end is not None and self.end is not None and offset + (inner.start or 0) < self.end:
            end = min(end, self.end)
        start = self.start if inner.start is None else offset + inner.start
        return Region(start, end, inner.channel if self.channel is None else self.channel)


def parse_command(command: str) -> tuple[str, Region] | None:
    """Return the file and region that `command` (without its final `|`) outputs, or None if it is unsupported."""
    command = _STDERR_REDIRECTION.sub("", command)
    if _SHELL_SYNTAX.search(_QUOTED_TEXT.sub("", command)):
        return None
    try:
        stages = (list(tokens) for is_pipe, tokens in groupby(_tokenize_command(command), "|".__eq__) if not is_pipe)
        (path, region), *filters = (_PARSERS[os.path.basename(stage[0])](stage[1:]) for stage in stages)
        for input_path, inner_region in filters:
            if input_path not in _STANDARD_STREAMS:
                return None
            region = region.narrow_to(inner_region)
        check_span(region.start, region.end)
    except (ValueError, LookupError, getopt.GetoptError):
        return None
    return None if not path or path in _STANDARD_STREAMS else (path, region)


def _tokenize_command(command: str) -> list[str]:
    if not _QUOTE_CHARACTER.search(command):  # shlex processes one character at a time, and would dominate
        return command.replace("|", " | ").split()
    lexer = shlex.shlex(command, posix=True, punctuation_chars="|")
    lexer.whitespace_split, lexer.commenters = True, ""
    return list(lexer)


def _parse_cat(arguments: list[str]) -> tuple[str, Region]:
    (path,) = arguments
    return path, Region()


def _parse_flac(arguments: list[str]) -> tuple[str, Region]:
    _, (path,) = getopt.gnu_getopt(arguments, "cdsf", ["stdout", "decode", "silent", "totally-silent", "force"])
    return path, Region()


def _parse_sph2pipe(arguments: list[str]) -> tuple[str, Region]:
    option_pairs, (path,) = getopt.gnu_getopt(arguments, "f:c:t:pua")
    options = dict(option_pairs)
    start, end = options.get("-t", ":").split(":")
    return path, Region(parse_time(start), parse_time(end), {"": None, "1": 0, "2": 1}[options.get("-c", "")])


def _parse_sox(arguments: list[str]) -> tuple[str, Region]:
    """`sox [options] INPUT [options] - [effects]`."""
    tokens, paths = arguments[::-1], list[str]()
    while len(paths) < 2:
        token = tokens.pop()
        if match := _SOX_FORMAT_OPTION.fullmatch(token):
            option, value = match[1] or match[3], match[2] or match[4] or tokens.pop()
            if not paths and (option not in ("-t", "--type") or _SOX_RAW_TYPE.fullmatch(value)):
                raise ValueError(f"{option} overrides the format of the input")
        elif token == "-" or not token.startswith("-"):
            paths.append(token)
        elif not _SOX_FLAG.fullmatch(token):
            raise ValueError(f"unsupported option {token}")
    if paths[1] not in _STANDARD_STREAMS:
        raise ValueError("more than one input, or output to a file")
    region = Region()
    while tokens:
        effect, values = tokens.pop(), []
        while tokens and _SOX_EFFECT_ARGUMENT.fullmatch(tokens[-1]):
            values.append(tokens.pop())
        region = region.narrow_to(_parse_sox_effect(effect, values))
    return paths[0], region


def _parse_sox_effect(effect: str, values: list[str]) -> Region:
    match effect, values:
        case ("rate" | "dither" | "channels", _) | ("remix", ["-" | "1,2" | "1-2"]):
            return Region()
        case "remix", [channel] if int(channel) >= 1:
            return Region(channel=int(channel) - 1)
        case "trim", [start]:
            return Region(_parse_sox_position(start))
        case "trim", [start, end]:  # `=` marks an absolute position; otherwise it is a duration
            start_seconds = _parse_sox_position(start)
            return Region(start_seconds, _parse_sox_position(end) + (0 if end.startswith("=") else start_seconds))
    raise ValueError(f"unsupported effect {effect}")


def _parse_sox_position(text: str) -> float:
    if text.endswith("s"):
        raise ValueError(f"{text} is a sample count")
    return parse_time(text.removeprefix("=")) or 0.0


def _parse_ffmpeg(arguments: list[str]) -> tuple[str, Region]:
    """`ffmpeg [options] -i INPUT [options] -`."""
    *tokens, output = (token for token in arguments if token not in _FFMPEG_FLAGS)
    input_index = tokens.index("-i")
    input_options, output_options = (
        dict(zip(part[::2], part[1::2], strict=True)) for part in (tokens[:input_index], tokens[input_index + 2 :])
    )
    if (
        output not in _STANDARD_STREAMS
        or input_options.keys() - _FFMPEG_INPUT_OPTIONS
        or output_options.keys() - _FFMPEG_OUTPUT_OPTIONS
        or _FFMPEG_RAW_FORMAT.fullmatch(input_options.get("-f", ""))
    ):
        raise ValueError("unsupported option")
    return tokens[input_index + 1], _parse_ffmpeg_region(input_options).narrow_to(_parse_ffmpeg_region(output_options))


def _parse_ffmpeg_region(options: dict[str, str]) -> Region:
    start, end, duration = (parse_time(options.get(option, "")) for option in ("-ss", "-to", "-t"))
    channel = None
    if "-map_channel" in options:
        channel = {"0.0.0": 0, "0.0.1": 1}[options["-map_channel"]]
    if audio_filter := options.get("-af") or options.get("-filter:a"):
        if not (match := _FFMPEG_CHANNEL_FILTER.fullmatch(audio_filter.replace(" ", ""))):
            raise ValueError(f"unsupported filter {audio_filter}")
        channel = int(match[1]) if match[1] else ("FL", "FR").index(match[2])
    return Region(start, end if duration is None else (start or 0) + duration, channel)


_PARSERS: dict[str, Callable[[list[str]], tuple[str, Region]]] = {
    "cat": _parse_cat,
    "ffmpeg": _parse_ffmpeg,
    "flac": _parse_flac,
    "sox": _parse_sox,
    "sph2pipe": _parse_sph2pipe,
}
