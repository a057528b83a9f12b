"""Emission modules whose states are those of several others, in order."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from gender_torch.hmm.categorical import Categorical
from gender_torch.hmm.emissions import get_frame_shape, sample_frames
from gender_torch.hmm.gaussian import GaussianMixture


class ConcatenatedEmission(nn.Module):
    """Scores frames in the `state_counts[i]` states of each `members[i]`. It is trained by gradient only."""

    def __init__(self, members: Sequence[nn.Module], state_counts: Sequence[int]) -> None:
        super().__init__()
        frame_shapes = {get_frame_shape(member) for member in members} - {None}
        if len(frame_shapes) > 1:
            raise ValueError(f"the models must take frames of one shape, got {sorted(map(str, frame_shapes))}")
        self.members, self.state_counts, self.states = nn.ModuleList(members), list(state_counts), sum(state_counts)
        self.frame_shape = next(iter(frame_shapes), None)

    def forward(self, frames: Tensor) -> Tensor:
        scores = {member: member(frames) for member in dict.fromkeys(self.members)}
        return torch.cat([scores[member] for member in self.members], -1)

    def sample(self, states: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return a random frame for each of `states` (...)."""
        frames, start = None, 0
        for member, state_count in zip(self.members, self.state_counts, strict=True):
            is_member = (states >= start) & (states < start + state_count)
            values = sample_frames(member, states[is_member] - start, generator)
            frames = values.new_empty(*states.shape, *values.shape[1:]) if frames is None else frames
            frames[is_member], start = values, start + state_count
        assert frames is not None
        return frames


@torch.no_grad()
def concatenate_emissions(emissions: Sequence[nn.Module], state_counts: Sequence[int]) -> nn.Module:
    """Return a copy of `emissions`: one `GaussianMixture` or `Categorical` if they all are one, of one size."""
    first = emissions[0]
    sizes = {
        (type(x), *(value.shape[1:] for value in x.parameters()), getattr(x, "covariance", None)) for x in emissions
    }
    if len(sizes) > 1 or type(first) not in (GaussianMixture, Categorical):
        return ConcatenatedEmission(deepcopy(list(emissions)), state_counts)
    joined = deepcopy(first)
    for name, parameter in first.named_parameters():
        values = torch.cat([emission.get_parameter(name) for emission in emissions])
        joined.register_parameter(name, nn.Parameter(values, parameter.requires_grad))
    if isinstance(joined, GaussianMixture):
        joined.variance_floor = torch.stack([emission.get_buffer("variance_floor") for emission in emissions]).amin(0)
    assert isinstance(joined, GaussianMixture | Categorical)
    joined.states = sum(state_counts)
    return joined
