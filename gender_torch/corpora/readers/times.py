"""Parse times and spans. Errors name the value; the caller adds the file and line."""

import math
import re

from gender_torch.errors import InputError

UNITS_PER_SECOND = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["cs", "centiseconds"], 1e2),
    **dict.fromkeys(["ms", "msec", "msecs", "millis", "millisec", "millisecond", "milliseconds"], 1e3),
    **dict.fromkeys(["us", "µs", "μs", "usec", "micros", "microsecond", "microseconds"], 1e6),
    **dict.fromkeys(["ns", "nsec", "nanos", "nanosecond", "nanoseconds"], 1e9),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], 1 / 60),
    **dict.fromkeys(["h", "hr", "hrs", "hours"], 1 / 3600),
}

_CLOCK_TIME = re.compile(r"(?:(\d{1,4}):)?(\d{1,6}):(\d\d(?:[.,]\d+)?)")
_NUMBER_WITH_UNIT = re.compile(rf"(\d{{1,15}}(?:\.\d*)?) ?({'|'.join(UNITS_PER_SECOND)})")


def parse_time(text: str, units_per_second: float = 1.0) -> float | None:
    """Convert `text` to seconds, or to None if it is blank.

    A plain number is divided by `units_per_second`. `1:02.5`, `0:01:02.5` and `500 ms` state their unit.
    """
    if not text:
        return None
    if ":" not in text:
        try:
            if 0 <= (value := float(text)) < math.inf:
                return value / units_per_second
        except ValueError:
            if match := _NUMBER_WITH_UNIT.fullmatch(text):
                return float(match[1]) / UNITS_PER_SECOND[match[2]]
    elif match := _CLOCK_TIME.fullmatch(text):
        hours, minutes, seconds = match.groups("0")
        return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))
    raise InputError(f"'{text}' is not a time; expected a non-negative number such as 62.5, or 1:02.5")


def check_span(start: float | None, end: float | None) -> None:
    """Raise `InputError` unless `end` is after `start`. None denotes the boundary of the recording."""
    if end is not None and end <= (start or 0):
        raise InputError(f"the end, {end:.15g}, is not after the start, {start or 0:.15g}")
