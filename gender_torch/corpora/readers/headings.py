"""The normalized column names that denote each field of a manifest."""

import re
from typing import NamedTuple

from gender_torch.corpora.readers.times import UNITS_PER_SECOND

# In order of precedence. These names are unambiguous, so the column's values are not inspected.
PRIMARY_NAMES = {
    "path": ("path", "file_path", "filepath", "audio_path", "audio_filepath", "wav_path", "file", "filename",
             "file_name", "audio_file", "audio", "wav", "audio_filename", "wav_file", "wav_filename"),
    "gender": ("gender", "sex", "speaker_gender", "speaker_sex", "participant_gender", "participant_sex"),
    "speaker": ("speaker", "speaker_id", "speakerid", "speaker_name", "spk", "spk_id", "client_id"),
    "split": ("split",),
}  # fmt: skip

_ID_SUFFIX = r"_?(id|ids|name|code|label|key|no|nr|num|number|idx|index)"
SPEAKER_NAME = re.compile(
    r"(speaker|spkr?|talker|participant|subj|informant|respondent|interviewee|patient|reader|narrator|actor|singer)"
    rf"({_ID_SUFFIX})?|(subject|person){_ID_SUFFIX}"
)
# These may also be a topic, a grammatical category or an annotator.
AMBIGUOUS_SPEAKER_NAME = re.compile(rf"subject|person|(voice|user|author|caller|contributor)({_ID_SUFFIX})?")
SPLIT_NAME = re.compile(
    r"((data|dataset|official|train_(dev_|val_)?test)_?)?(split|partition|subset|set|fold|portion)s?(_?(name|type|id))?"
    r"|dataset|usage|train_(dev_|val_)?test"
)
CHANNEL_NAME = re.compile(r"(audio_?)?(channel|chan|ch)(_?(id|index|idx|no|nr|num|number|selector))?")

SAMPLE_UNITS = ("sample", "samples", "samp", "smp")
_TIME_ROLES = {
    **dict.fromkeys(["start", "begin", "beginning", "beg", "onset", "from", "tmin", "xmin", "stime"], "start"),
    **dict.fromkeys(["end", "stop", "finish", "until", "to", "tmax", "xmax", "etime"], "end"),
    **dict.fromkeys(["duration", "dur", "length", "len"], "duration"),
    "offset": "offset",  # the end after an onset, otherwise the start
}
_UNIT = "|".join([*UNITS_PER_SECOND, *SAMPLE_UNITS, "ss_msec"])
_TIME_NAME = re.compile(
    r"(?:(?:segment|seg|utterance|utt|clip|turn|speech|audio|span|region|chunk|interval)_?)?"
    rf"(?:(?:timestamp|time|ts|t)_?|(?P<unit_prefix>samples?|ms|sec|seconds)_)?(?P<keyword>{'|'.join(_TIME_ROLES)})"
    r"(?:_?(?:timestamp|time|ts|t|at|offset|position|pos|point))?"
    rf"(?:_?(?:in_?)?(?:(?P<unit>{_UNIT})|(?P<clock>hms|(?:hh?_)?mm?_ss(?:_\w+)?|min_sec)))?"
)


class TimeColumn(NamedTuple):
    name: str
    keyword: str
    role: str  # start, end, duration or offset
    unit: str | None  # a key of UNITS_PER_SECOND, one of SAMPLE_UNITS, `clock`, or None if the name states none


def parse_time_name(name: str) -> TimeColumn | None:
    """Parse a normalized column `name` such as `start`, `onset_ms` or `segment_end_time_sec`."""
    if not (match := _TIME_NAME.fullmatch(name)):
        return None
    unit = "clock" if match["clock"] else match["unit"] or match["unit_prefix"]
    return TimeColumn(name, match["keyword"], _TIME_ROLES[match["keyword"]], "s" if unit == "ss_msec" else unit)


def get_field(name: str) -> str | None:
    """Return the field that a normalized column `name` may denote, regardless of the column's values."""
    for field, names in PRIMARY_NAMES.items():
        if name in names:
            return field
    for field, pattern in (("speaker", SPEAKER_NAME), ("split", SPLIT_NAME), ("channel", CHANNEL_NAME)):
        if pattern.fullmatch(name):
            return field
    time_column = parse_time_name(name)
    return time_column and time_column.role
