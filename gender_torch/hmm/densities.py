"""The scores and the re-estimation statistics of Gaussian mixtures.

A Gaussian's log density is linear in (x, its products), so all scores are two matrix products, and all
re-estimation statistics two more. Both work on cache-sized blocks of frames, centered so that float32 keeps
its precision. On a CPU, `backends/gaussian_kernels.py` computes the same for diagonal covariances in float32.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from gender_torch.hmm.backends.cpu_arguments import MAX_GAUSSIAN_DIM
from gender_torch.hmm.backends.gaussian_calls import GAUSSIAN_KERNEL, GaussianKernel
from gender_torch.hmm.backends.protocol import MIN_FRAME_WEIGHT
from gender_torch.hmm.operations import is_tracked
from gender_torch.tensors.kernels import find_launcher, should_defer
from gender_torch.tensors.precision import full_precision, get_accumulator_dtype

LOG2_E = math.log2(math.e)
CPU_BLOCK_VALUE_COUNT, DEVICE_BLOCK_VALUE_COUNT = 3 << 16, 1 << 26  # intermediate values for one block of frames
MAX_ORIGIN_DISTANCE = 6  # standard deviations from the means, within which the origin serves as the center
MIN_KERNEL_DENSITY_COUNT = 1 << 17  # frames × Gaussians. For fewer, preparing the kernel costs more than it saves.
REFERENCE_SECONDS_PER_DENSITY = 5e-9


def compute_precisions(log_variances: Tensor, shear: Tensor | None) -> Tensor:
    """Return the inverse covariances (..., dim, dim) of `GaussianMixture`'s parameters, or their diagonals."""
    inverse = log_variances.to(get_accumulator_dtype(log_variances.device)).neg().exp()
    if shear is None:
        return inverse
    factor = shear.tril(-1) + torch.diag_embed(torch.ones_like(inverse))
    return factor.mT @ (inverse[..., None] * factor)


def get_product_indices(means: Tensor) -> Tensor:
    """Return the two factors (2, product_count) of each product in the statistics of full covariances."""
    return torch.triu_indices(means.shape[-1], means.shape[-1], device=means.device)


class MixtureDensities:
    """Computations on the parameters of a `GaussianMixture`, valid until these change. Scoring is thread-safe."""

    def __init__(
        self, logits: Tensor, means: Tensor, log_variances: Tensor, shear: Tensor | None, is_codebook: bool
    ) -> None:
        self.logits, self.means, self.log_variances, self.shear = logits, means, log_variances, shear
        self.is_codebook, self.is_differentiable = is_codebook, torch.is_grad_enabled()
        self.state_count, self.mixture_size, self.dim = means.shape

    @cached_property
    def center(self) -> Tensor:
        """The vector to subtract from the frames: on a CPU zero, which saves a pass, if precision allows."""
        center = (self.logits.softmax(1)[..., None] * self.means).detach().sum(1).mean(0)
        if center.is_cpu and (center.square() < MAX_ORIGIN_DISTANCE**2 * self.log_variances.mean((0, 1)).exp()).all():
            return center.zero_()
        return center

    @cached_property
    def _coefficients(self) -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(self.is_differentiable):  # later calls may need what the first does not
            return self._compute_coefficients()

    def _compute_coefficients(self) -> tuple[Tensor, ...]:
        """Return the constant, linear and quadratic terms (mixtures × states, ...) of the base-2 log densities."""
        precisions = compute_precisions(self.log_variances, self.shear)
        means = (self.means - self.center).to(precisions.dtype)
        if self.shear is None:
            linear, quadratic = precisions * means, -precisions / 2
        else:
            rows, columns = get_product_indices(means)
            linear = (precisions @ means[..., None])[..., 0]
            quadratic = -precisions[..., rows, columns] / (1 + (rows == columns))
        normalizers = (linear * means + self.log_variances + math.log(2 * math.pi)).sum(2)
        constant = (self.logits.log_softmax(1) - normalizers / 2)[..., None]
        return tuple(
            (x * LOG2_E).to(self.means.dtype).transpose(0, 1).flatten(0, 1) for x in (constant, linear, quadratic)
        )

    @cached_property
    def _kernel(self) -> GaussianKernel | None:
        if (launch := find_launcher(GAUSSIAN_KERNEL)) is None:
            return None
        return GaussianKernel(
            launch, self.logits.detach().log_softmax(1), self.means.detach(), self.log_variances.detach()
        )

    def _suits_kernel(self, frames: Tensor) -> bool:
        if self.shear is not None or self.is_codebook or self.means.dtype != torch.float32:
            return False
        is_cpu = frames.is_cpu and self.means.is_cpu
        return (
            is_cpu
            and self.dim <= MAX_GAUSSIAN_DIM
            and not is_tracked((frames, self.logits, self.means, self.log_variances))
        )

    @full_precision()
    def compute_scores(self, frames: Tensor, class_count: int = 1) -> Tensor:
        """Map `frames` (frame_count, dim) to log densities (class_count, frame_count, states / class_count)."""
        density_count = len(frames) * self.logits.numel()
        is_suitable = density_count >= MIN_KERNEL_DENSITY_COUNT and self._suits_kernel(frames)
        reference_seconds = density_count * REFERENCE_SECONDS_PER_DENSITY
        if is_suitable and not should_defer(GAUSSIAN_KERNEL, reference_seconds) and (kernel := self._kernel):
            return kernel.compute_scores(frames.float(), class_count)[0]
        scores = torch.cat([scores for scores, _ in self._iterate_densities(frames)], 1)
        return scores.unflatten(0, (class_count, -1)).mT

    @torch.no_grad()
    @full_precision()
    def prepare_statistics(self, frames: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the scores (frame_count, states) of `frames` (frame_count, dim), and a function, to be called once,
        that maps the states' occupancy, of the same shape, to the result of `compute_moments`."""
        if self._suits_kernel(frames) and (kernel := self._kernel):  # never deferred, so that training is repeatable
            frames, center = frames.float(), self.center
            table, responsibilities = kernel.compute_scores(frames, keep_responsibilities=True)
            return table[0], lambda occupancy: kernel.compute_moments(frames, responsibilities, occupancy, center)
        scores, blocks = zip(*self._iterate_densities(frames), strict=True)

        def compute_statistics(occupancy: Tensor) -> Tensor:
            parts = occupancy.T.split(self.get_block_size(), 1)
            return self.compute_moments(
                frames, (block.mul_(part / block.sum(0)) for block, part in zip(blocks, parts, strict=True))
            )

        return torch.cat(scores, 1).T, compute_statistics

    @full_precision()
    def compute_moments(self, frames: Tensor, weights: Iterable[Tensor]) -> Tensor:
        """Return the weighted sums (states, mixtures, term_count) of 1, the centered `frames` and their products.

        `weights` has a tensor (mixtures, states, frame_count) for each block of frames, which is overwritten.
        """
        total = torch.zeros((), dtype=get_accumulator_dtype(frames.device), device=frames.device)
        for (values, products), weight in zip(self._iterate_terms(frames), weights, strict=True):
            weight = torch.threshold_(weight.flatten(0, 1), MIN_FRAME_WEIGHT, 0)
            moments = torch.cat([weight.sum(1, keepdim=True), weight @ values.T, weight @ products.T], 1)
            total = total + moments.to(total)
        return total.view(self.mixture_size, self.state_count, -1).transpose(0, 1)

    def get_block_size(self) -> int:
        """Return the number of frames that are processed at once."""
        value_count = CPU_BLOCK_VALUE_COUNT * torch.get_num_threads() if self.means.is_cpu else DEVICE_BLOCK_VALUE_COUNT
        term_count = self.dim * (2 if self.shear is None else self.dim // 2 + 2)
        return max(256, value_count // (self.logits.numel() + term_count))

    def _iterate_terms(self, frames: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield for each block of frames the centered values (dim, frames) and their products (products, frames)."""
        block_size, center = self.get_block_size(), self.center[None]
        is_centered = not center.is_cpu or bool(center.any())
        if is_centered and center.is_cpu:  # broadcasting short rows is slow
            center = center.repeat(min(block_size, len(frames)), 1)
        for block in frames.split(block_size):
            values = (block.to(center.dtype) - center[: len(block)] if is_centered else block.to(center.dtype)).T
            if self.shear is None:
                yield values, values * values
            else:
                values = values.contiguous()
                yield values, torch.cat([values[index] * values[index:] for index in range(self.dim)])

    def _iterate_densities(self, frames: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each block's scores (states, frames) and unscaled responsibilities (mixtures, states, frames)."""
        constant, linear, quadratic = self._coefficients
        for values, products in self._iterate_terms(frames):
            log2_densities = torch.addmm(constant, linear, values).addmm_(quadratic, products)
            log2_densities = log2_densities.view(self.mixture_size, self.state_count, -1)
            if self.is_codebook:
                peak = log2_densities.amax(0)
                yield peak / LOG2_E, (log2_densities == peak).to(log2_densities.dtype)
            else:
                peak = log2_densities.detach().amax(0)
                responsibilities = log2_densities.sub_(peak).exp2_()
                yield responsibilities.sum(0).log().add_(peak, alpha=1 / LOG2_E), responsibilities
