"""A recording's turns as an image of fixed size, whose colors are chosen after all recordings are known."""

import io
import zlib
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from PIL import Image

from gender_torch.evaluation.speaking_time import TurnCategory
from gender_torch.inference.results import AnyTurn
from gender_torch.reports.report import Timeline
from gender_torch.reports.style import TurnStyle

TIMELINE_WIDTH, TIMELINE_HEIGHT = 360, 10  # pixels

_PIXEL_CENTERS = np.arange(TIMELINE_WIDTH) + (np.arange(TIMELINE_HEIGHT)[:, None] + 0.5) / TIMELINE_HEIGHT


class TimelineRaster(NamedTuple):
    categories: list[TurnCategory]
    compressed_pixels: bytes  # uint32 indices into `categories`, (TIMELINE_HEIGHT, TIMELINE_WIDTH)
    start: float  # seconds
    end: float


def rasterize_turns(turns: Sequence[AnyTurn]) -> TimelineRaster:
    """Rasterize the `turns` that partition a recording.

    Each pixel column is divided among the categories in proportion to their time, so short turns keep their area.
    """
    turn_categories = [TurnCategory(turn.label, turn.kind) for turn in turns]
    categories = sorted(set(turn_categories), key=attrgetter("sort_key"))
    index_by_category = {category: index for index, category in enumerate(categories)}
    category_indices = np.array([index_by_category[category] for category in turn_categories], np.uint32)
    start, end = turns[0].start, turns[-1].end
    turn_starts = (np.array([turn.start for turn in turns]) - start) * (TIMELINE_WIDTH / max(end - start, 1e-9))

    # In units of columns: cut the turns at the column edges, and sort each column's segments by category.
    segment_starts = np.sort(np.concatenate([turn_starts, np.arange(TIMELINE_WIDTH)]))
    segment_categories = category_indices[turn_starts.searchsorted(segment_starts, "right") - 1]
    order = np.lexsort((segment_categories, segment_starts.astype(int)))
    segment_ends = np.diff(segment_starts, append=TIMELINE_WIDTH)[order].cumsum()
    pixels = segment_categories[order][segment_ends.searchsorted(_PIXEL_CENTERS.T)].T
    return TimelineRaster(categories, zlib.compress(pixels.tobytes(), 1), start, end)


def render_timeline(raster: TimelineRaster, styles: Mapping[TurnCategory, TurnStyle]) -> Timeline:
    """Encode `raster` as a PNG image in the colors of `styles`."""
    palette: dict[str, int] = {}
    color_indices = [palette.setdefault(styles[category].color, len(palette)) for category in raster.categories]
    pixels = np.frombuffer(zlib.decompress(raster.compressed_pixels), np.uint32).reshape(TIMELINE_HEIGHT, -1)
    image, content = Image.fromarray(np.array(color_indices, np.uint8)[pixels]), io.BytesIO()
    image.putpalette(bytes.fromhex("".join(color.removeprefix("#") for color in palette)))
    image.save(content, "png")
    return Timeline(content.getvalue(), raster.start, raster.end)
