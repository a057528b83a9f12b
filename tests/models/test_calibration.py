import numpy as np
import pytest
from scipy.special import softmax

from gender_torch.models.calibration import Calibration, CalibrationClip, CalibrationObjective, fit_calibration
from gender_torch.models.migration import minimize_on_format_1_grid

FRAME_RATE = 100


def build_clips(class_index, frame_scores):
    """Return a clip of three seconds for each of `frame_scores`, with those class scores in every frame."""
    return [
        CalibrationClip(class_index, np.tile(10 * np.array(row), (30, 1)), np.full(30, 10.0)) for row in frame_scores
    ]


def build_binary_clips(class_index, margins):
    return build_clips(class_index, [[margin, 0] for margin in margins])


def compute_probabilities(calibration, frame_scores):
    return calibration.compute_probabilities(300 * np.array(frame_scores), 300)


def test_true_odds_are_recovered_from_unbalanced_classes():
    generator = np.random.default_rng(0)  # between Gaussians at ±3 of variance 9, the log odds are 2x/3
    clips = build_binary_clips(0, generator.normal(3, 3, 600)) + build_binary_clips(1, generator.normal(-3, 3, 3000))
    calibration = fit_calibration(clips, FRAME_RATE)
    for margin in (-4, 0, 1):
        expected = 1 / (1 + np.exp(-2 * margin / 3))
        assert compute_probabilities(calibration, [margin, 0])[0] == pytest.approx(expected, abs=0.02)


def test_true_posteriors_are_recovered_for_three_classes():
    generator = np.random.default_rng(0)  # with means 3·eᵢ and variance 9, the posteriors are softmax(x / 3)
    clips = [
        clip for index in range(3) for clip in build_clips(index, generator.normal(3 * np.eye(3)[index], 3, (1000, 3)))
    ]
    scores = np.array([4.0, 1.0, -2.0])
    assert compute_probabilities(fit_calibration(clips, FRAME_RATE), scores) == pytest.approx(
        softmax(scores / 3), abs=0.02
    )


def test_confidence_on_separable_clips_grows_with_their_count():
    calibrations = (
        fit_calibration(build_binary_clips(0, [5] * count) + build_binary_clips(1, [-5] * count), FRAME_RATE)
        for count in (3, 300)
    )
    from_few, from_many = (compute_probabilities(calibration, [5, 0])[0] for calibration in calibrations)
    assert 0.8 < from_few < 0.95 < from_many < 1


@pytest.mark.parametrize("margin", [0, -5, 1e9])
def test_degenerate_scores_give_a_valid_calibration(margin):
    calibration = fit_calibration(
        build_binary_clips(0, [margin] * 3) + build_binary_clips(1, [-margin] * 3), FRAME_RATE
    )
    assert Calibration.from_dict(calibration.to_dict()) == calibration


def test_single_class_gives_the_default():
    assert fit_calibration(build_binary_clips(0, [5, 6]), FRAME_RATE) == Calibration()


@pytest.mark.parametrize("seed", range(8))
def test_lbfgs_loss_is_no_higher_than_a_grid_search(seed):
    generator = np.random.default_rng(seed)
    speaker_deviation, step_deviation = generator.uniform(0.1, 4), generator.uniform(0, 15)
    clips = []
    for index in range(generator.integers(4, 100)):
        step_count, speaker_margin = generator.integers(3, 60), generator.normal(3 - 6 * (index % 2), speaker_deviation)
        log_scores = 10 * generator.normal(speaker_margin, step_deviation, (step_count, 1)) * [1, 0]
        clips.append(CalibrationClip(index % 2, log_scores, np.full(step_count, 10.0)))
    objective = CalibrationObjective(clips, FRAME_RATE)
    lbfgs_loss, grid_loss = (
        objective.compute_loss(**vars(calibration))
        for calibration in (fit_calibration(clips, FRAME_RATE), minimize_on_format_1_grid(objective))
    )
    assert lbfgs_loss <= grid_loss + 1e-6
