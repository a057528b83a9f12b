from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gender_torch.models.config import RefinerConfig
from gender_torch.models.quantization import quantize_weights
from gender_torch.models.refiner import Refiner, RefinerNetwork
from gender_torch.models.serialization import load_classifier
from recipes.pruning import PatchBatch, prune_network

HOP, WINDOW = 640, 896
CONFIG = RefinerConfig(
    window_step_count=4, width=16, head_count=2, head_width=4, feed_forward_widths=(12, 6), weight=0.5, max_margin=2
)


@pytest.fixture
def network():
    torch.manual_seed(0)
    return RefinerNetwork(CONFIG, nn.Linear)


@pytest.fixture
def refiner(network):
    refiner = Refiner(CONFIG, HOP)
    refiner.network.load_state_dict(quantize_weights(network.state_dict()))
    return refiner


def generate_clip(frame_count):
    return torch.randn((frame_count - 1) * HOP + WINDOW, generator=torch.Generator().manual_seed(frame_count))


def refine_margins(refiner, frame_counts, margins, is_speech=True):
    """Return the margins after `refiner`, for clips of `frame_counts` whose frames have `margins` before it."""
    lengths = torch.tensor(frame_counts)
    margins = torch.as_tensor(margins).expand(sum(frame_counts))
    log_emissions = torch.stack([margins, torch.zeros_like(margins)])[..., None] + torch.tensor([-3.0, -1.0])
    is_speech = torch.as_tensor(is_speech).expand(len(margins))
    return torch.sub(*refiner(log_emissions, list(map(generate_clip, frame_counts)), lengths, is_speech).amax(2))


def test_quantized_network_matches_float_network(network, refiner):
    inputs = torch.randn(12, 5, 80), torch.tensor([4, 4, 4])
    expected = network(*inputs)
    assert (refiner.network(*inputs) - expected).abs().max() < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("margin", "weight"), [(0.3, 0.5), (-1.5, 0.5), (1.75, 0.25), (-1.9, 0.1), (2.0, 0), (-5.0, 0)]
)
def test_weight_of_logits_falls_with_margin(refiner, margin, weight):
    values = refiner.features.packed([generate_clip(8)[: 8 * HOP + 240]]).values
    logits = refiner.network(values.view(4, 8, 80)[:, :5], torch.tensor([4]))
    expected = margin + weight * (logits.repeat_interleave(2) - margin)
    torch.testing.assert_close(refine_margins(refiner, [8], margin), expected)


def test_only_uncertain_windows_with_speech_are_scored(refiner):
    margins = torch.tensor([3.0, 0.5, 0.5]).repeat_interleave(8)
    with mock.patch.object(refiner.network, "forward", wraps=refiner.network.forward) as forward:
        is_changed = refine_margins(refiner, [24], margins, torch.arange(24) < 12) != margins
    assert is_changed.tolist() == [False] * 8 + [True] * 8 + [False] * 8
    assert forward.call_args.args[1].tolist() == [4]


def test_margins_do_not_depend_on_batch_or_device_path(refiner):
    frame_counts, margins = [1, 0, 9, 2, 23, 8], [0.1, 0.0, -1.7, 4.0, 1.0, -3.0]
    expected = torch.cat([refine_margins(refiner, [n], x) for n, x in zip(frame_counts, margins, strict=True)])
    all_margins = torch.tensor(margins).repeat_interleave(torch.tensor(frame_counts))
    torch.testing.assert_close(refine_margins(refiner, frame_counts, all_margins), expected)
    with mock.patch("gender_torch.models.refiner.is_accelerator", return_value=True):
        torch.testing.assert_close(refine_margins(refiner, frame_counts, all_margins), expected)


@torch.inference_mode()
def test_packaged_refiner_rounds_a_clip_identically_in_every_batch():
    refiner, frame_counts = load_classifier().refiner, [1, 7, 64, 25, 90]
    margins = torch.linspace(1, 1.4, sum(frame_counts))  # where the weight depends on a window's sum
    expected = [refine_margins(refiner, [len(part)], part) for part in margins.split(frame_counts)]
    assert torch.equal(refine_margins(refiner, frame_counts, margins), torch.cat(expected))
    assert not torch.equal(torch.cat(expected), margins)


def test_first_and_second_derivatives_are_correct(refiner):
    refiner.double()
    clip, is_speech = generate_clip(3).double(), torch.ones(3)

    def refine_emissions(log_emissions, gains):
        return refiner(log_emissions, [clip * gains.repeat_interleave(len(clip) // 4)], torch.tensor([3]), is_speech)

    log_emissions = torch.tensor([[1.6, 1.7, 1.9], [0, 0, 0]]).double()[..., None]  # where the weight is falling
    inputs = log_emissions.requires_grad_(), torch.tensor([1, 2, 3, 4.0]).double().requires_grad_()
    assert torch.autograd.gradcheck(refine_emissions, inputs) and torch.autograd.gradgradcheck(refine_emissions, inputs)


def test_pruning_removes_units_without_effect(network):
    with torch.no_grad():
        for layer in network.layers:
            layer.self_attn["out_proj"].weight[:, :4] = layer.fc2.weight[:, ::2] = 0
    batch = PatchBatch(torch.randn(200, 4, 5, 80), torch.full((200, 4), 0.25), torch.zeros(200))
    pruned = prune_network(network, replace(CONFIG, head_count=1, feed_forward_widths=(6, 3)), [batch])
    expected = batch.compute_embeddings(network)
    assert F.mse_loss(batch.compute_embeddings(pruned), expected) < 1e-3 * expected.var(0).mean()
