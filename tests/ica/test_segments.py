import weakref

import pytest
import torch

from gender_torch.ica import SegmentPool
from gender_torch.ica.segments import EXCERPT_SEGMENT_COUNT, sample_stratified_rows, split_on_silence
from tests.support.ica import generate_noise


def test_pool_below_its_limit_has_the_rows_of_an_unlimited_pool():
    clips = [generate_noise(count, seed=count) for count in (5000, 17, EXCERPT_SEGMENT_COUNT + 16, 300)]
    limited, unlimited = (SegmentPool(clips, 16, 0.95, max_segment_count=count) for count in (1 << 14, None))
    assert torch.equal(sample_stratified_rows(limited), sample_stratified_rows(unlimited))


def test_full_pool_is_a_seeded_uniform_sample_and_keeps_no_clip():
    clip_count, length, references = 200, 4 * EXCERPT_SEGMENT_COUNT + 4, []

    def iter_clips():
        for index in range(clip_count):
            assert sum(reference() is not None for reference in references) <= 1
            clip = torch.arange(length) % 2 + 0.0
            references.append(weakref.ref(clip := clip + (index + 1) * (1 - clip) / 1000))
            yield clip

    pool, repeated, other = (SegmentPool(iter_clips(), 4, 0, "cpu", 200 * EXCERPT_SEGMENT_COUNT, s) for s in (1, 1, 2))
    assert pool.shape[0] * 4 == pool.total_segment_count == clip_count * (length - 4)
    assert torch.equal(pool.samples, repeated.samples) and not torch.equal(pool.samples, other.samples)
    rows = sample_stratified_rows(pool)
    assert torch.equal(rows[:, :2], rows[:, 2:])  # no segment spans two excerpts
    clip_indices = (1000 * rows.amin(1) / rows.amax(1)).round() - 1
    assert (clip_indices.histc(4, 0, clip_count) / len(rows)).tolist() == pytest.approx([0.25] * 4, abs=0.08)


@pytest.mark.parametrize("size", [4, 5, 6, 9, 16, 23])
def test_shortest_silence_is_found_at_every_offset(size):
    for start in range(3 * size + 1):
        clip = generate_noise(4 * size)
        clip[start : start + size] = 0
        expected = [count for count in (start, 3 * size - start) if count > size]
        assert list(map(len, split_on_silence(clip, size))) == expected
