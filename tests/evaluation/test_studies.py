import math

import pytest
import torch

from gender_torch.evaluation import coding, identification


def test_gains_are_paired_by_speaker_and_missing_above_the_measured_rates():
    speakers = [
        {
            "dct": coding.Curve([1, 2], [snr, snr + 6]),
            "ica_pooled": coding.Curve([0.5, 2.5], [snr - 3 + gain, snr + 9 + gain]),
        }
        for snr, gain in ((10, 1), (20, 3))
    ]
    metrics = coding.build_metrics(coding.compare_transforms(speakers), {})
    ica, index = metrics["transforms"]["ica_pooled"], coding.BIT_RATES.index(1.5)
    assert [ica[key][index] for key in ("snr_db", "gain_db", "gain_standard_error_db")] == pytest.approx([20, 2, 1])
    assert metrics["gain_db"] == pytest.approx(2) and ica["gain_db"][-1] is None


def test_excerpts_are_decided_by_their_total_score():
    scores = torch.tensor([[1.0, 0], [0, 3], [2, 0], [0, 1], [0, 9]])
    assert [identification.count_errors(scores, 0, count) for count in (1, 2, 5, 6)] == [(3, 5), (1, 2), (1, 1), (0, 0)]


def test_standard_error_is_that_of_the_speakers_mean():
    result = identification.summarize_errors(1, [(0, 10), (2, 10), (7, 10), (0, 0)])
    assert result == pytest.approx((1, 30, 0.3, torch.tensor([0, 0.2, 0.7]).std().item() / math.sqrt(3)))
    assert identification.summarize_errors(1, [(0, 0)]) == (1, 0, None, None)
