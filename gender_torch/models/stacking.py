"""The emissions of all classes as one function, so that scoring has no Python loop over the classes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

EmissionFunction = Callable[[Tensor], Tensor]  # (frame_count, dim) to (class_count, frame_count, state_count)
MAX_ELEMENTWISE_SCORE_COUNT = 16  # classes × states


def stack_emissions(emissions: Sequence[nn.Module]) -> EmissionFunction:
    """Return the function that applies all `emissions`, which have one type and shape. It is differentiable.

    A type can provide it as the static method `stack(emissions)`. Otherwise the modules are called one by one.
    """
    if "stack" in vars(emission_type := type(emissions[0])):  # a subclass may have changed `forward`
        return emission_type.stack(emissions)  # type: ignore[attr-defined]
    if emission_type is nn.Linear:
        return _stack_linear_layers(emissions)  # type: ignore[arg-type]
    return lambda frames: torch.stack([emission(frames) for emission in emissions])


def _stack_linear_layers(layers: Sequence[nn.Linear]) -> EmissionFunction:
    weight, bias = torch.stack([layer.weight for layer in layers], 1), torch.stack([layer.bias for layer in layers], 1)

    def compute_scores(frames: Tensor) -> Tensor:
        if bias.numel() <= MAX_ELEMENTWISE_SCORE_COUNT and torch.is_inference_mode_enabled():
            # The rounding of BLAS would depend on the frame count.
            return ((frames[:, None, None] * weight).sum(3) + bias).permute(2, 0, 1)
        scores = torch.addmm(bias.view(-1, 1), weight.flatten(0, 1), frames.T)
        return scores.view(*bias.shape, len(frames)).permute(1, 2, 0)

    return compute_scores
