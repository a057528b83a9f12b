"""The speaking times of `segment --summary`, as CSV, TSV or JSON."""

from collections.abc import Iterator
from operator import attrgetter

from gender_torch.evaluation.speaking_time import LabelTime, SpeakingTime
from gender_torch.formats.tables import TableFormatter, rename_colliding_headings
from gender_torch.inference.results import TIME_DECIMALS
from gender_torch.models.config import KINDS, SPEECH

GENDER_COLUMNS = (
    *("female_seconds", "male_seconds", "no_speech_seconds", "female_share", "female_share_low", "female_share_high"),
    *(f"{kind}_seconds" for kind in KINDS),
)
LABEL_COLUMNS = ("label", "seconds", "share", "kind")
SHARE_DECIMALS = 4


class SummaryFormatter(TableFormatter):
    """Formats totals whose first column is `group_column`, or `path` if that is None.

    If the model `has_genders`, a total is one row. Otherwise it has a row for each label that occurs, so that labels
    are cells and not headings. The seconds of music, noise and silence are empty unless the model `has_kinds`.
    """

    def __init__(self, output_format: str, group_column: str | None, *, has_genders: bool, has_kinds: bool) -> None:
        columns = GENDER_COLUMNS if has_genders else LABEL_COLUMNS
        headings = [*rename_colliding_headings([group_column or "path"], columns), *columns]
        super().__init__(output_format, headings, starts_with_path=not group_column)
        self._has_kinds = has_kinds

    def format_time(self, name: str, time: SpeakingTime | LabelTime) -> str:
        """Return the lines for `time`, the total of the recording or group `name`."""
        rows = [self._build_gender_cells(time)] if isinstance(time, SpeakingTime) else _build_label_rows(time)
        return "".join(self.format_row([name, *cells]) for cells in rows)

    def _build_gender_cells(self, time: SpeakingTime) -> list[object]:
        kind_seconds = (time.music_seconds, time.noise_seconds, time.silence_seconds)
        return [
            *(round(x, TIME_DECIMALS) for x in (time.female_seconds, time.male_seconds, time.no_speech_seconds)),
            *(x if x is None else round(x, SHARE_DECIMALS) for x in (time.female_share, *time.female_share_interval)),
            round(time.speech_seconds, TIME_DECIMALS),
            *(round(x, TIME_DECIMALS) if self._has_kinds else None for x in kind_seconds),
        ]


def _build_label_rows(time: LabelTime) -> Iterator[list[object]]:
    for category, share in time.compute_shares().items():
        yield [category.label, round(time.seconds[category], TIME_DECIMALS), round(share, SHARE_DECIMALS), SPEECH]
    for category in sorted((x for x in time.seconds if x.kind != SPEECH), key=attrgetter("sort_key")):
        yield [category.label, round(time.seconds[category], TIME_DECIMALS), None, category.kind]
