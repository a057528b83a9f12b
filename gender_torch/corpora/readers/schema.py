"""Infer which columns of a manifest give each field, from their names and their first values.

A column has one of three outcomes: it gives a field; it is descriptive; or its name and values resemble a span, a
channel or a split without being understood, which is an error because ignoring it would select the wrong audio.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from gender_torch import LABELS
from gender_torch.corpora.readers import headings
from gender_torch.corpora.readers.headings import TimeColumn
from gender_torch.corpora.readers.times import UNITS_PER_SECOND
from gender_torch.corpora.record import format_names, parse_gender, parse_split
from gender_torch.errors import InputError

SAMPLE_ROW_COUNT = 100  # rows whose values classify a column
MAX_LOOKAHEAD_ROW_COUNT = 100_000  # rows searched for the 0 that shows that channels are zero-based

CHANNEL_INDICES = {
    **{text: index for index in range(32) for text in (f"{index}", f"{index}.0", f"{index:02}")},
    **dict.fromkeys(["a", "l", "left"], 0),
    **dict.fromkeys(["b", "r", "right"], 1),
}
UNASSIGNED_SPLITS = ("", "unassigned")

_MISSING_VALUES = {"", "-", "na", "n/a", "nan", "none", "null"}
_DOWNMIX_VALUES = {"all", "both", "mix", "mixed", "-1"}
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./-]\d\d?[./-]\d{4}|\d\d?/\d\d?/\d\d|\d\d?:\d\d(:\d\d)? ?[ap]m")
_TIME = r"[-+]?[.,]?\d[\d.,:;]*(e[-+]\d+)?( ?[a-zµμ]{1,12}[\d.]*){0,3}"
_TIME_VALUE = re.compile(_TIME)
_SPAN_VALUE = re.compile(rf"[\[(]*'?{_TIME}'? ?(-+>?|–|to|,|;| ) ?'?{_TIME}'?[\])]*|[\[{{].*'(start|begin|onset).*")
_CHANNEL_VALUE = re.compile(r"(ch|chan|channel|c)?[ _]?(\d|[12]\d)(\.0)?|[ablr]|left|right|\[.{1,12}\]")
_SPLIT_VALUE = re.compile(
    r"(train|trn|dev|val|test|tst|eval)\w*([^a-z].*)?|.*[^a-z](train|dev|test)|tr|te|tt|va|cv|dt|et|h[eo]ld.?out"
)
_CODE_VALUE = re.compile(r"[0-3](\.0)?|true|false|yes|no|[yn]")

_SPAN_NAME = re.compile(
    r"(^|_)(start|begin|onset|offset|stop)|(^|_)(beg|end|ends|ending|finish)(_|\d|$|time|frame|pos)|(start|onset)$"
    r"|^(from|to|in|out|st|et|ed|t_?[012]|time_?[012]|(first|last)_(sample|frame))(_?(time|point|tc|frames?|m?s|sec))?$"
    r"|(^|_)(tc|time_?code|time|mark|clip|cue|src|source)_?(in|out)$|^(in|out)_?time_?code$"
)
_DURATION_NAME = re.compile(r"^(duration|dur|length|len)|^(n|num)_?(samples|frames)$|^(samples|frames)$")
_RANGE_NAME = re.compile(r"(time_?)?(span|range|interval|segment|region|timestamp|timecode|time|window)s?(_m?s|_sec)?")
_DESCRIPTIVE_NAME = re.compile(
    r"(^|_)(is|has|(n|num)(?!_(samples|frames)$)|count|date|datetime|year|month|week|day|hour|age|utc|gmt|tz|timezone|broadcast|air|tv|radio"
    r"|word|char|token|page|line|byte|f[0-4]|pitch|freq|hz|db|dc|vot|consonant|front|back)s?(_|$)"
)
_CHANNEL_LIKE_NAME = re.compile(r"(^|_)(channel|chan|ch|side|leg)(_|$)")
_TRACK_NAME = re.compile(r"audio_?(track|stream)(_?(index|idx|no|number))?|stream_?(index|idx)")
_SPLIT_LIKE_NAME = re.compile(r"split|partition|(^|_)(sub)?set(_|$)|fold(_|\d|$)")
_SPLIT_FLAG_NAME = re.compile(
    r"((is|in|for|use_for)_?)?(train|training|dev|val|valid|validation|test|eval|h[eo]ld_?out)(_?set)?"
    r"|(data_?)?(split|partition)(_?(id|no|index))?"
)
_GENERIC_NAME = re.compile(r"(data_?)?(group|part|phase|stage|mode|type|category|purpose|role|use|section|division)")

_SPAN_HINT = "name it start, end or duration, with a unit such as _ms or _sample unless it is in seconds"
_CHANNEL_HINT = "name it channel, with zero-based indices or left and right"
_TRACK_HINT = "remove it and pass --track, which applies to every row"
_SPLIT_HINT = "name it split, with the values train, dev and test"

RowPeeker = Callable[[], Iterator[dict[str, str]]]  # iterates over upcoming rows without consuming them


class Guard(NamedTuple):
    """A column that is not understood, and must not contain a value that matches `pattern`."""

    name: str
    pattern: re.Pattern[str]
    hint: str

    def check_value(self, value: str) -> None:
        if self.pattern.fullmatch(value.lower()) and not _DATE.match(value.lower()):
            raise InputError(
                f"the column `{self.name}`, with the value '{value}', is not understood; {self.hint}, "
                "or rename it if it is only descriptive"
            )


class Schema(NamedTuple):
    """The column that gives each field. An absent column is an empty name or None."""

    path: str
    gender: str
    speaker: str
    split: str
    channel: str
    start: TimeColumn | None
    end: TimeColumn | None
    duration: TimeColumn | None
    guards: list[Guard]


class ColumnSample:
    """The values of each column in the first rows, in lower case and without missing values."""

    def __init__(self, rows: Iterable[dict[str, str]]) -> None:
        self.rows = list(islice(rows, SAMPLE_ROW_COUNT))
        self.values: dict[str, list[str]] = defaultdict(list)
        for cells in self.rows:
            for name, value in cells.items():
                if value.lower() not in _MISSING_VALUES:
                    self.values[name].append(value.lower())
        self.names = {name for cells in self.rows for name in cells}

    def may_match(self, name: str, pattern: re.Pattern[str]) -> bool:
        """Return whether all sampled values of the column, of which there may be none, match `pattern`."""
        return all(pattern.fullmatch(value) and not _DATE.match(value) for value in self.values[name])


def infer_schema(names: tuple[str, ...], sample: ColumnSample, peek_rows: RowPeeker, *, labelled: bool) -> Schema:
    """Assign the columns `names` to fields. Splits are ignored by unlabelled reads, so only `labelled` guards them."""
    path, gender, speaker, split = (
        next((name for name in aliases if name in names), "") for aliases in headings.PRIMARY_NAMES.values()
    )
    speaker = speaker or _infer_speaker_column(names, sample, gender)
    split = split or _infer_split_column(names, sample)
    channel = _infer_channel_column(names, peek_rows)
    start, end, duration = _infer_span_columns(names, sample)

    patterns = []
    used_names = {path, gender, speaker, split, channel, *(column.name for column in (start, end, duration) if column)}
    for name in names:
        if name in used_names:
            continue
        if labelled and not split:
            if _SPLIT_LIKE_NAME.search(name) or _GENERIC_NAME.fullmatch(name):
                patterns.append((name, _SPLIT_VALUE, _SPLIT_HINT))
            if _SPLIT_FLAG_NAME.fullmatch(name):
                patterns.append((name, _CODE_VALUE, _SPLIT_HINT))
        if _DESCRIPTIVE_NAME.search(name):
            continue
        is_classified = headings.CHANNEL_NAME.fullmatch(name) and CHANNEL_INDICES.keys() >= set(sample.values[name])
        if not channel and not is_classified and _CHANNEL_LIKE_NAME.search(name):
            patterns.append((name, _CHANNEL_VALUE, _CHANNEL_HINT))
        if _TRACK_NAME.fullmatch(name):
            patterns.append((name, _CODE_VALUE, _TRACK_HINT))
        if not (start and (end or duration)):
            if _SPAN_NAME.search(name) or (start and _DURATION_NAME.search(name)):
                patterns.append((name, _TIME_VALUE, _SPAN_HINT))
            if _SPAN_NAME.search(name) or _RANGE_NAME.fullmatch(name):
                patterns.append((name, _SPAN_VALUE, _SPAN_HINT))
    guards = [Guard(name, pattern, hint) for name, pattern, hint in patterns if sample.may_match(name, pattern)]
    return Schema(path, gender, speaker, split, channel, start, end, duration, guards)


def _infer_speaker_column(names: tuple[str, ...], sample: ColumnSample, gender_column: str) -> str:
    if name := next(filter(headings.SPEAKER_NAME.fullmatch, names), ""):
        return name
    for name in filter(headings.AMBIGUOUS_SPEAKER_NAME.fullmatch, names):
        pairs = {(cells.get(name), parse_gender(cells.get(gender_column, ""))) for cells in sample.rows}
        values = [value for value, gender in pairs if value and gender in LABELS]
        if len(values) == len(set(values)):  # a value with both genders is not a speaker
            return name
    return ""


def _infer_split_column(names: tuple[str, ...], sample: ColumnSample) -> str:
    candidates = [
        name
        for name in filter(headings.SPLIT_NAME.fullmatch, names)
        if any(map(parse_split, sample.values[name])) or (name == "partition" and not sample.values[name])
    ]
    assignments = {tuple(parse_split(cells.get(name, "")) for cells in sample.rows) for name in candidates}
    if len(assignments) > 1:
        raise InputError(f"the columns {format_names(candidates)} give different splits; name one of them split")
    return candidates[0] if candidates else ""


def _infer_channel_column(names: tuple[str, ...], peek_rows: RowPeeker) -> str:
    candidates = [name for name in filter(headings.CHANNEL_NAME.fullmatch, names) if _is_channel(name, peek_rows)]
    if len(candidates) > 1:
        raise InputError(f"the columns {format_names(candidates)} each give an audio channel; rename all but one")
    return candidates[0] if candidates else ""


def _is_channel(name: str, peek_rows: RowPeeker) -> bool:
    """Return whether the column contains audio channels, as opposed to broadcasters or transmission types."""
    values: list[str] = []
    is_decided = False
    for row_count, cells in enumerate(islice(peek_rows(), MAX_LOOKAHEAD_ROW_COUNT), 1):
        if (value := cells.get(name, "").lower()) not in _MISSING_VALUES:
            values.append(value)
            is_decided = is_decided or CHANNEL_INDICES.get(value) == 0 or value not in CHANNEL_INDICES
        if is_decided and row_count >= SAMPLE_ROW_COUNT:
            break
    if other_values := set(values) - CHANNEL_INDICES.keys():
        # If most values are channels, the others are errors, which are reported with their line numbers.
        stereo_count = sum(value in ("0", "1", "left", "right") for value in values)
        is_mostly_stereo = 2 * stereo_count >= len(values) and not {"0", "left", "right"}.isdisjoint(values)
        return is_mostly_stereo or (other_values <= _DOWNMIX_VALUES and other_values != set(values))
    if not is_decided and "ind" not in name and "idx" not in name and any(CHANNEL_INDICES[text] > 1 for text in values):
        raise InputError(
            f"the column `{name}` has the values {format_names(set(values))} and no 0, so it may be one-based; name it "
            "channel_index and count from 0, or rename it if it is only descriptive"
        )
    return True


def _infer_span_columns(
    names: tuple[str, ...], sample: ColumnSample
) -> tuple[TimeColumn | None, TimeColumn | None, TimeColumn | None]:
    """Return the start, end and duration columns. A duration alone describes the file, and selects no span."""
    # JSON objects may omit keys, so the keys of the other sampled objects count as context.
    columns = filter(None, map(headings.parse_time_name, dict.fromkeys([*names, *sample.names])))
    time_columns = [column for column in columns if _has_time_values(column, sample.values[column.name])]
    keywords = {column.keyword for column in time_columns}
    roles = {column.role for column in time_columns}
    candidates = defaultdict(list)
    for column in time_columns:
        if column.name in ("from", "to") and not {"start", "end"} <= roles:
            continue
        if column.name in names:
            offset_role = "end" if "onset" in keywords else "start"
            candidates[offset_role if column.role == "offset" else column.role].append(column)
    start, end = _select_time_column(candidates["start"]), _select_time_column(candidates["end"])
    duration = None
    if bool(start) != bool(end) or (start and start.keyword == "offset"):
        durations = candidates["duration"]
        duration = _select_time_column([column for column in durations if column.keyword[0] == "d"] or durations)
    is_start_scaled = start and start.unit != "clock" and UNITS_PER_SECOND.get(start.unit or "s") != 1
    if start and is_start_scaled and (other := end or duration) and not other.unit:
        raise InputError(f"the column `{other.name}` states no unit, unlike `{start.name}`; add it to the name")
    return start, end, duration


def _has_time_values(column: TimeColumn, values: list[str]) -> bool:
    if any(_DATE.match(value) for value in values):
        return False
    # Some keywords have other meanings: a stop consonant, a syllable's onset, a place of origin.
    is_unambiguous = column.keyword in ("start", "end", "offset") or column.unit is not None
    matches = _TIME_VALUE.search if column.keyword in ("begin", "onset") else _TIME_VALUE.fullmatch
    return is_unambiguous or not values or any(map(matches, values))


def _select_time_column(columns: list[TimeColumn]) -> TimeColumn | None:
    """Choose among the columns of one role, if one has the canonical name or they differ only in unit."""
    if len(columns) < 2:
        return columns[0] if columns else None
    for name in ("start", "end", "duration", "start_time", "end_time"):
        if column := next((column for column in columns if column.name == name), None):
            return column
    rates = [UNITS_PER_SECOND.get(column.unit or "s", 2) for column in columns]
    # A column in minutes or hours may be one component of the time, next to a column in seconds.
    if len({column.keyword for column in columns}) == 1 and min(rates) == 1 and rates.count(1) == 1:
        return columns[rates.index(1)]
    raise InputError(
        f"the columns {format_names(column.name for column in columns)} give the same time; rename all but one"
    )
