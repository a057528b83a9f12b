"""Models made of ICA bases."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from gender_torch.ica import Infomax, prior
from gender_torch.models.config import BasisSetConfig
from gender_torch.tensors.device import get_device_policy
from gender_torch.tensors.precision import full_precision

CLASSES_PER_BLOCK = 4  # whose filters are applied in one matrix product
MAX_BLOCK_FRAME_COUNT = 1 << 18


class BasisSet(nn.Module):
    """The result of `model=ica`: `bases[i]` is learned from the speech labelled `config.labels[i]`."""

    def __init__(self, config: BasisSetConfig, bases: Iterable[Infomax]) -> None:
        super().__init__()
        self.config, self.bases = config, nn.ModuleList(bases)

    def get_bases(self) -> dict[str, Infomax]:
        """Return the bases by label."""
        return {label: cast(Infomax, model) for label, model in zip(self.config.labels, self.bases, strict=True)}


class ICAEmission(nn.Module):
    """An ICA density as the emission of a single state."""

    def __init__(self, ica: Infomax) -> None:
        super().__init__()
        self.ica = ica

    def forward(self, frames: Tensor) -> Tensor:
        """Map `frames` (..., dim) to log densities (..., 1)."""
        return self.ica.log_prob(frames)[..., None]

    @staticmethod
    def stack(emissions: Sequence["ICAEmission"]) -> Callable[[Tensor], Tensor]:
        """Return a function from frames (frame_count, dim) to the log densities (class_count, frame_count, 1).

        What depends only on the parameters of `emissions` is computed once, here.
        """
        models = [emission.ica for emission in emissions]
        filters, exponents = torch.stack([m.filters for m in models]), torch.stack([m.exponents for m in models])
        offsets = -(filters * torch.stack([model.mean for model in models])[:, None]).sum(2, keepdim=True)
        steepness, log_normalizers = prior.compute_density_terms(exponents)
        constants = torch.stack([model.compute_log_determinant() for model in models]).to(filters) - log_normalizers
        parameters = filters, offsets, exponents, steepness[:, None], constants[:, None, None]
        class_blocks = list(zip(*(values.split(CLASSES_PER_BLOCK) for values in parameters), strict=True))

        def score_block(frames: Tensor, *block: Tensor) -> Tensor:
            filters, offsets, exponents, steepness, constants = block
            sources = torch.addmm(offsets.flatten(0, 1), filters.flatten(0, 1), frames.T)
            powers = prior.compute_smoothed_power(sources, exponents.flatten()).unflatten(0, exponents.shape)
            return (constants - steepness @ powers).mT

        def score_frames(frames: Tensor) -> Tensor:
            segment_count = get_device_policy(frames.device).filter_segment_count
            parts = frames.split(min(segment_count // min(len(models), CLASSES_PER_BLOCK), MAX_BLOCK_FRAME_COUNT))
            with full_precision():
                return torch.cat([torch.cat([score_block(x, *block) for x in parts], 1) for block in class_blocks])

        return score_frames
