import pytest
import torch

from gender_torch.features.whisper import Whisper
from gender_torch.training.whisper_checkpoints import load_whisper_encoder
from tests.support.whisper import ENCODER_CONFIG, HUB_CONFIG, write_checkpoint


def generate_noise(sample_count):
    return 0.1 * torch.randn(sample_count, generator=torch.Generator().manual_seed(sample_count))


@pytest.fixture(scope="module")
def features():
    torch.manual_seed(0)
    return Whisper(encoder=ENCODER_CONFIG, dim=3, context_seconds=1)


@torch.no_grad()
def test_encoder_equals_that_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    encoder = load_whisper_encoder(str(write_checkpoint(tmp_path)), 3)
    reference = WhisperEncoder(transformers.WhisperConfig(**HUB_CONFIG)).eval()
    assert not reference.load_state_dict(encoder.state_dict(), strict=False).unexpected_keys
    samples = generate_noise(480_000) * torch.linspace(1, 0, 480_000) ** 8  # reaches the floor, and ends in silence
    mel = transformers.WhisperFeatureExtractor()(samples.numpy(), sampling_rate=16000, return_tensors="pt")
    hidden_states = reference(mel.input_features, output_hidden_states=True).hidden_states
    outputs = encoder(samples[None])[0]
    torch.testing.assert_close(outputs[:, :, :2], torch.stack(hidden_states[1:3], 2), atol=1e-4, rtol=1e-4)


def test_encoder_ignores_padding(features):
    encoder, clip = features.layers.encoder, generate_noise(3300)
    batch = torch.stack([torch.cat([clip, torch.full((4700,), torch.nan)]), 9 * generate_noise(8000), torch.ones(8000)])
    outputs, frame_counts = encoder(batch, torch.tensor([3300, 8000, 5]))
    assert frame_counts.tolist() == [10, 25, 0] and outputs.shape == (3, 25, 2, 32)
    torch.testing.assert_close(outputs[0, :10], encoder(clip[None])[0][0])
    assert not outputs[0, 10:].any() and not outputs[2].any()


def test_features_depend_on_neither_batch_nor_gain(features):
    clips = [generate_noise(count) for count in (7000, 0, 200_000, 639, 640, 16_001)]
    together = features.packed(clips)
    assert together.lengths.tolist() == [10, 0, 312, 0, 1, 25]
    for clip, values in zip(clips, together.to_list(), strict=True):
        torch.testing.assert_close(features.packed([0.01 * clip]).values, values, atol=1e-4, rtol=0)


def test_long_clip_is_encoded_in_equal_windows(features):
    clip = generate_noise(60 * 640)
    torch.testing.assert_close(features.layers.packed([clip]).values, features.layers.packed(clip.chunk(3)).values)


def test_average_is_over_the_nearby_loud_frames():
    features = Whisper(encoder=ENCODER_CONFIG, smoothing_seconds=0.04, quiet_frame_weight=0.5)
    features.projection.load_state_dict({"weight": torch.eye(1, 64), "bias": torch.zeros(1)})
    values = torch.zeros(3, 65)
    values[:, 0], values[:, -1] = torch.tensor([3.0, 6, 12]), torch.tensor([1.0, 2, 3])
    assert features.project_layers(values)[:, 0].tolist() == pytest.approx([7.5 / 1.5, 19.5 / 2.5, 9])


@pytest.mark.parametrize("settings", [{"hop_ms": 30}, {"sample_rate": 8000}])
def test_unsupported_framing_is_refused(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))}="):
        Whisper(encoder=ENCODER_CONFIG, **settings)
