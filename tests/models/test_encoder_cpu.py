"""The encoder's CPU kernel, against its torch code."""

import pytest
import torch

from gender_torch.models.config import EncoderConfig
from gender_torch.models.encoder import Encoder
from gender_torch.models.encoder_cpu import run_encoder

LENGTHS = torch.tensor([1, 0, 290, 2, 31])


@pytest.mark.parametrize(
    ("dim", "config"),
    [
        (96, EncoderConfig()),
        (128, EncoderConfig((8, 24), 40, (1, 9), 4, stride=2)),
        (13, EncoderConfig((5, 3, 7), 11, (400,), 1, stride=3)),
        (1, EncoderConfig((1,), 1, (1,), 9)),
    ],
)
def test_the_kernel_equals_the_torch_code(dim, config, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    encoder, values = Encoder(dim, config), torch.randn(int(LENGTHS.sum()), dim + 1)
    expected = encoder(values, LENGTHS)
    with torch.inference_mode():
        actual, alone = run_encoder(encoder, values, LENGTHS), run_encoder(encoder, values[-31:], LENGTHS[-1:])
    assert expected.requires_grad
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    assert torch.equal(alone, actual[-31:])


@torch.inference_mode()
def test_inputs_that_the_kernel_cannot_read_are_left_to_torch():
    encoder, values = Encoder(8, EncoderConfig()), torch.randn(int(LENGTHS.sum()), 8)
    for unreadable in (values.double(), values[:-1], values[:, :4].contiguous(), values.T.contiguous().T):
        assert run_encoder(encoder, unreadable, LENGTHS) is None
    assert run_encoder(encoder.double(), values, LENGTHS) is None
