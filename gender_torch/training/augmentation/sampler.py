"""Random augmentation parameters."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


class BatchRandomSampler:
    """Samples tensors (batch_size, size) from `generator`, on its device. `size` defaults to 1."""

    def __init__(self, generator: torch.Generator, batch_size: int) -> None:
        self.generator, self.device, self.batch_size = generator, generator.device, batch_size

    def sample_uniform(self, low: float = 0, high: float = 1, size: int = 1) -> Tensor:
        return torch.empty(self.batch_size, size, device=self.device).uniform_(low, high, generator=self.generator)

    def sample_normal(self, size: int = 1) -> Tensor:
        return torch.randn(self.batch_size, size, device=self.device, generator=self.generator)

    def sample_log_uniform(self, low: float, high: float, size: int = 1) -> Tensor:
        """Sample values between `low` and `high` whose logarithm is uniform."""
        return self.sample_uniform(math.log(low), math.log(high), size).exp()

    def sample_power_ratio(self, low: float, high: float) -> Tensor:
        """Sample power ratios that are uniform between `low` and `high` in decibels."""
        return 10 ** (self.sample_uniform(low, high) / 10)

    def sample_bernoulli(self, probability: float, size: int = 1) -> Tensor:
        return self.sample_uniform(size=size) < probability

    def sample_curve(self, knot_count: int, size: int) -> Tensor:
        """Sample curves of `size` points that linearly interpolate `knot_count` standard normal values."""
        return F.interpolate(self.sample_normal(knot_count)[None], size, mode="linear", align_corners=True)[0]

    def sample_indices(self, weights: Tensor) -> Tensor:
        """Sample indices (batch_size,) of `weights` (item_count,), with replacement and in proportion to them."""
        return torch.multinomial(weights, self.batch_size, replacement=True, generator=self.generator)
