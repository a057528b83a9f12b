import numpy as np
import pytest

from gender_torch.evaluation.speaking_time import IntervalParameters, SpeakingTime
from gender_torch.inference.results import Turn

TURNS = [
    Turn("a.wav", 10, 40, "female", 0.9),
    Turn("a.wav", 40, 45, "no_speech", None),
    Turn("a.wav", 45, 55, "male", 0.2),
]


def test_statistics_and_interval_follow_the_documented_formula():
    time = SpeakingTime.from_turns(TURNS)
    assert (time.female_seconds, time.male_seconds, time.no_speech_seconds, time.female_share) == (30, 10, 5, 0.75)
    random_error = 1.96 * (0.5 * (900 * 0.09 + 100 * 0.16) * 0.1 + 2 * 0.25) ** 0.5
    expected = (30 - np.hypot(2 * 3 + 3, random_error)) / 40, (30 + np.hypot(2 * 2 + 1, random_error)) / 40
    assert time.compute_interval(IntervalParameters(2, 0.1, 0.05, 0.5)) == pytest.approx(expected)


def test_no_speech_has_no_share_or_interval():
    time = SpeakingTime.from_turns(TURNS[1:2])
    assert (time.female_share, time.female_share_interval) == (None, (None, None))


def test_interval_narrows_with_more_recordings_but_does_not_vanish():
    time = SpeakingTime.from_turns(TURNS)
    widths = [np.ptp(sum([time] * count, SpeakingTime()).female_share_interval) for count in (1, 10, 10_000)]
    assert widths[0] > widths[1] > widths[2] > 0.05


def test_interval_widens_with_the_models_uncertainty():
    confident_turns = [turn._replace(p_female=turn.p_female and round(turn.p_female)) for turn in TURNS]
    uncertain, confident = (SpeakingTime.from_turns(turns).female_share_interval for turns in (TURNS, confident_turns))
    assert uncertain[0] < confident[0] < 0.75 < confident[1] < uncertain[1]


@pytest.mark.parametrize("seed", range(20))
def test_interval_contains_the_share_and_is_independent_of_grouping(seed):
    generator = np.random.default_rng(seed)
    turns = [
        Turn("a.wav", 0, duration, "female" if p_female > 0.5 else "male", p_female)
        for duration, p_female in generator.random((seed + 1, 2)) * [60, 1]
    ]
    whole = SpeakingTime.from_turns(turns)
    low, high = whole.female_share_interval
    assert 0 <= low <= whole.female_share <= high <= 1
    parts = SpeakingTime.from_turns(turns[::2]) + SpeakingTime.from_turns(turns[1::2])
    assert parts.female_share_interval == pytest.approx((low, high))
