"""The figure of `segment --plot`: one bar of turns for each recording."""

import os
import warnings
from collections.abc import Sequence
from itertools import chain

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from gender_torch import files
from gender_torch.escaping import escape_unprintable
from gender_torch.evaluation.speaking_time import LabelTime, TurnCategory
from gender_torch.inference.results import AnyTurn, Turn
from gender_torch.reports.canvas import create_figure
from gender_torch.reports.style import assign_styles

MAX_NAME_LENGTH = 40  # characters; a longer name is truncated at its start
MAX_LEGEND_LABEL_LENGTH, MAX_LEGEND_COLUMN_COUNT = 20, 5
SECONDS_PER_UNIT = {"hours": 3600, "minutes": 60, "seconds": 1}


def plot_timeline(recordings: Sequence[Sequence[AnyTurn]]) -> Figure:
    """Plot `recordings`, each a non-empty sequence of turns, on a shared time axis."""
    figure = create_figure(11, 1.3 + 0.35 * len(recordings))
    figure.set_layout_engine("constrained")
    axes = figure.subplots()
    max_end = max(turns[-1].end for turns in recordings)
    unit = next((name for name, seconds in SECONDS_PER_UNIT.items() if max_end > 5 * seconds), "seconds")
    unit_seconds = SECONDS_PER_UNIT[unit]
    styles = assign_styles(LabelTime.from_turns(chain(*recordings)), isinstance(recordings[0][0], Turn))
    for row, turns in enumerate(recordings):
        spans = [(turn.start / unit_seconds, (turn.end - turn.start) / unit_seconds) for turn in turns]
        colors = [styles[TurnCategory(turn.label, turn.kind)].color for turn in turns]
        axes.broken_barh(spans, (row - 0.4, 0.8), facecolors=colors, linewidth=0)
    paths = [turns[0].path for turns in recordings]
    common_directory = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    names = [_shorten_text(os.path.relpath(path, common_directory), MAX_NAME_LENGTH) for path in paths]
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel=unit, ylim=(len(names) - 0.5, -0.5), xlim=(0, max_end / unit_seconds))
    entries = list(dict.fromkeys(styles.values()))
    legend = figure.legend(
        [Patch(color=entry.color) for entry in entries],
        [_shorten_text(entry.description, MAX_LEGEND_LABEL_LENGTH) for entry in entries],
        loc="outside upper right",
        ncols=MAX_LEGEND_COLUMN_COUNT,
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _shorten_text(text: str, max_length: int) -> str:
    text = escape_unprintable(text)
    return text if len(text) <= max_length else "…" + text[-max_length:]


def save_timeline(recordings: Sequence[Sequence[AnyTurn]], path: str) -> None:
    """Write `plot_timeline(recordings)` to `path`, in the format that its extension names."""
    with files.replace_atomically(path) as temporary_path, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # not in the default font
        plot_timeline(recordings).savefig(temporary_path, format=path.rpartition(".")[2].lower())
