"""The CPU kernel of `QuantizedLinear`, against its torch code."""

import pytest
import torch
from torch import nn

from gender_torch.models.quantization import QuantizedLinear, quantize_weights


def build_layer(*arguments):
    torch.manual_seed(0)
    layer = QuantizedLinear(*arguments)
    layer.load_state_dict(quantize_weights(nn.Linear(*arguments).state_dict()))
    return layer


@pytest.mark.parametrize(
    ("shape", "output_count", "has_bias"), [((1, 5), 32, True), ((67, 3, 300), 96, True), ((9, 128), 64, False)]
)
def test_kernel_matches_torch_and_does_not_depend_on_batch(shape, output_count, has_bias, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    layer, values = build_layer(shape[-1], output_count, has_bias), torch.randn(shape)
    with torch.inference_mode():
        actual, last_row = layer.run_kernel(values), layer.run_kernel(values[-1:])
    torch.testing.assert_close(actual, layer(values))
    assert torch.equal(last_row, actual[-1:])


@torch.inference_mode()
def test_operands_that_the_kernel_cannot_read_are_left_to_torch():
    layer = build_layer(8, 32)
    for values in (torch.randn(3, 8).double(), torch.randn(3, 7), torch.randn(0, 8)):
        assert layer.run_kernel(values) is None
    assert build_layer(8, 33).run_kernel(torch.randn(3, 8)) is None
    layer.weight = layer.weight.contiguous()
    assert layer.run_kernel(torch.randn(3, 8)) is None
