import pytest
import torch
from torch.nn import functional as F

from gender_torch.models.config import EncoderConfig
from gender_torch.models.encoder import BandConvolution, Encoder


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def test_convolution_equals_matrix_product_on_adjacent_bands():
    layer, values = BandConvolution(2, 5, kernel_size=3), torch.randn(4, 6, 2)
    patches = F.pad(values, (0, 0, 1, 1)).unfold(1, 3, 1).transpose(2, 3).flatten(2)
    torch.testing.assert_close(layer(values), F.linear(patches, layer.weight, layer.bias).relu())


@pytest.mark.parametrize(("dim", "stride"), [(64, 1), (26, 1), (26, 2)])
@torch.no_grad()
def test_a_clip_does_not_depend_on_the_batch(dim, stride):
    encoder, lengths = Encoder(dim, EncoderConfig(outputs=3, stride=stride)), torch.tensor([2100, 0, 1, 7, 40])
    values = torch.randn(2148, dim)
    separate_outputs = [encoder(clip, torch.tensor([len(clip)])) for clip in values.split(lengths.tolist())]
    torch.testing.assert_close(encoder(values, lengths), torch.cat(separate_outputs))


def test_receptive_field_is_context_frame_count():
    encoder, values = Encoder(64, EncoderConfig(outputs=1)), torch.randn(101, 64, requires_grad=True)
    encoder(values, torch.tensor([101]))[50].sum().backward()
    used_frames = values.grad.any(1).nonzero()
    assert (used_frames.min(), used_frames.max()) == (
        50 - encoder.context_frame_count,
        50 + encoder.context_frame_count,
    )
