"""Turns in the formats of other tools."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from gender_torch.corpora import Utterance
from gender_torch.escaping import escape_token, escape_unprintable
from gender_torch.formats.tables import TableFormatter
from gender_torch.inference.results import AnyTurn, Turn, TurnBatch
from gender_torch.models.config import MUSIC, NOISE, SILENCE

INA_NON_SPEECH_LABELS = {MUSIC: "music", NOISE: "noise", SILENCE: "noEnergy", None: "noEnergy"}


class OutputNames:
    """Names each audio file by its path, without the extension, below the common parent of `directories`.

    A file outside it is named by its stem. The first file to reserve a name keeps it, so shards agree if each
    reserves the names of all files in order.
    """

    def __init__(self, directories: Sequence[str] = ()) -> None:
        self._root = None
        with suppress(ValueError):  # no directories, or on different Windows drives
            self._root = os.path.join(os.path.commonpath(list(map(os.path.abspath, directories))), "")
        self._path_hashes: dict[int, int] = {}  # by the name's hash; hashes take far less memory than the strings

    def reserve_name(self, utterance: Utterance) -> str | None:
        """Return the name of `utterance`'s file, or None if another file has reserved it."""
        path = os.path.abspath(utterance.path)
        is_below_root = self._root and path.startswith(self._root)
        name = os.path.splitext(path.removeprefix(self._root or "") if is_below_root else os.path.basename(path))[0]
        return name if self._path_hashes.setdefault(hash(name.casefold()), hash(path)) == hash(path) else None


class Interval(NamedTuple):
    start: float
    end: float
    text: str


def format_turns(output_format: str, batches: Iterable[TurnBatch], turn_type: type[AnyTurn]) -> Iterator[str]:
    """Lazily yield the turns of `batches`, which are of `turn_type`, as `csv`, `tsv` or `json`."""
    formatter = TableFormatter(output_format, [*turn_type._fields, "kind"])
    yield formatter.format_header()
    yield from ("".join(formatter.format_row((*turn, turn.kind)) for turn in batch.turns) for batch in batches)
    yield formatter.format_footer()


def format_rttm(batches: Iterable[TurnBatch], names: OutputNames) -> Iterator[str]:
    """Yield a line per speech turn. The file ID is from `names`, or else the path. RTTM counts channels from 1."""
    for utterance, turns in batches:
        source = f"{escape_token(names.reserve_name(utterance) or utterance.path)} {(utterance.channel or 0) + 1}"
        for turn in turns:
            if (probability := turn[-1]) is not None:
                probability = max(probability, 1 - probability) if isinstance(turn, Turn) else probability
                times, label = f"{turn.start:.3f} {turn.end - turn.start:.3f}", escape_token(turn.label)
                yield f"SPEAKER {source} {times} <NA> <NA> {label} {probability:.3f} <NA>\n"


def format_audacity(timelines: Sequence[TurnBatch]) -> Iterator[str]:
    """Yield a label track for `timelines`, the channels of one recording. If there are several, labels name them."""
    for turns, suffix in _add_channel_suffixes(timelines):
        for start, end, label in _merge_turns(turns, attrgetter("label")):
            yield f"{start:.6f}\t{end:.6f}\t{escape_unprintable(label)}{suffix}\n"


def format_ina(timelines: Sequence[TurnBatch]) -> Iterator[str]:
    """Yield inaSpeechSegmenter's table for `timelines`, the channels of one recording, sorted by start time."""
    intervals = [interval for _, turns in timelines for interval in _merge_turns(turns, _get_ina_label)]
    rows = ((label, float(start), float(end)) for start, end, label in sorted(intervals))
    return TableFormatter("tsv", ["labels", "start", "stop"], starts_with_path=False).format_rows(rows)


def format_textgrid(timelines: Sequence[TurnBatch], has_kinds: bool = False) -> Iterator[str]:
    """Yield Praat's long text format, with a `voice` tier for each of `timelines`, the channels of one recording.

    If the model `has_kinds`, a `kind` tier for each follows those.
    """
    tiers = {
        name + suffix: _merge_turns(turns, attrgetter(attribute))
        for name, attribute in [("voice", "label"), *([("kind", "kind")] if has_kinds else [])]
        for turns, suffix in _add_channel_suffixes(timelines)
    }
    start, end = timelines[0].turns[0].start, max(timeline.turns[-1].end for timeline in timelines)
    yield f'File type = "ooTextFile"\nObject class = "TextGrid"\n\nxmin = {start}\nxmax = {end}\n'
    yield f"tiers? <exists>\nsize = {len(tiers)}\nitem []:\n"
    for tier_number, (name, intervals) in enumerate(tiers.items(), 1):
        yield f'    item [{tier_number}]:\n        class = "IntervalTier"\n        name = "{name}"\n'
        yield f"        xmin = {start}\n        xmax = {end}\n        intervals: size = {len(intervals)}\n"
        for number, (xmin, xmax, text) in enumerate(intervals, 1):
            yield f"        intervals [{number}]:\n            xmin = {xmin}\n            xmax = {xmax}\n"
            yield '            text = "{}"\n'.format(escape_unprintable(text).replace('"', '""'))


def format_recording(output_format: str, timelines: Sequence[TurnBatch], has_kinds: bool) -> Iterator[str]:
    """Yield `timelines` in a format that holds one recording: `textgrid`, `audacity` or `ina`.

    `has_kinds` is whether the model tells music, noise and silence apart.
    """
    if output_format == "textgrid":
        return format_textgrid(timelines, has_kinds)
    return format_ina(timelines) if output_format == "ina" else format_audacity(timelines)


def _get_ina_label(turn: AnyTurn) -> str:
    return INA_NON_SPEECH_LABELS.get(turn.kind, turn.label)


def _merge_turns(turns: Iterable[AnyTurn], get_text: Callable[[AnyTurn], str | None]) -> list[Interval]:
    """Return an interval for each run of `turns` for which `get_text` is equal."""
    runs = ((text, list(run)) for text, run in groupby(turns, get_text))
    return [Interval(run[0].start, run[-1].end, text or "") for text, run in runs]


def _add_channel_suffixes(timelines: Sequence[TurnBatch]) -> list[tuple[list[AnyTurn], str]]:
    return [(turns, f"#channel={utterance.channel}" if len(timelines) > 1 else "") for utterance, turns in timelines]
