import pytest
import torch
from torch.nn import functional as F

from gender_torch.features.mel import LogMel
from gender_torch.features.spectra import convert_hertz_to_mel


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def generate_tone(hertz, seconds=1.0):
    return (2 * torch.pi * hertz * torch.arange(int(8000 * seconds)) / 8000).sin()


def compute_log_mel(samples):
    return LogMel().packed([samples])[0]


@pytest.mark.parametrize("band", [10, 40, 95])
def test_a_tone_peaks_in_its_mel_band(band):
    centers = torch.linspace(
        *convert_hertz_to_mel(torch.tensor([50, LogMel().config.max_nyquist_fraction * 4000])).tolist(), 98
    )[1:-1]
    assert (compute_log_mel(generate_tone(700 * (centers[band] / 1127).expm1())).argmax(1) == band).all()


@pytest.mark.parametrize("gain", [1e-5, 32768])
def test_gain_does_not_change_log_mel(gain):
    samples = torch.randn(8000)
    torch.testing.assert_close(compute_log_mel(gain * samples), compute_log_mel(samples), atol=1e-4, rtol=0)


def test_silence_and_a_distant_louder_sound_do_not_change_log_mel():
    word = F.pad(1e-3 * torch.randn(3200), (640, 640))
    alone = compute_log_mel(word)
    surrounded = compute_log_mel(torch.cat([generate_tone(300), torch.zeros(8000), word, torch.zeros(80000)]))
    torch.testing.assert_close(surrounded[50 : 50 + len(alone)], alone, atol=1e-4, rtol=0)


def test_digital_silence_equals_the_floor():
    floor = compute_log_mel(generate_tone(300)).min()
    torch.testing.assert_close(compute_log_mel(torch.zeros(800)), floor.expand(2, 96), atol=1e-3, rtol=0)


def test_features_of_a_clip_do_not_depend_on_the_batch():
    clips = [torch.randn(4000), 1e-3 * torch.randn(900), torch.zeros(10), generate_tone(200)]
    torch.testing.assert_close(
        LogMel().packed(clips)[0], torch.cat([compute_log_mel(x) for x in clips]), atol=1e-3, rtol=0
    )
