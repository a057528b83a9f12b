"""Gaussian mixture emissions: their parameters, M step and initialization."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gender_torch.hmm.clustering import cluster_point_sets
from gender_torch.hmm.densities import MixtureDensities, compute_precisions, get_product_indices
from gender_torch.hmm.parameters import ArrayLike, convert_parameter, convert_probabilities, make_read_only
from gender_torch.hmm.sampling import draw_categories, draw_random_values
from gender_torch.tensors.packing import get_sequence_indices
from gender_torch.tensors.precision import full_precision

COVARIANCES = ("diagonal", "full", "codebook")
MIN_OCCUPANCY = 1.0  # frames
MIN_MIXTURE_WEIGHT = 1e-5
MAX_SAMPLED_FACTOR_SIZE = 1 << 22  # values of the Cholesky factors that are gathered for one block of samples


class GaussianMixture(nn.Module):
    """Frames (..., dim) to log densities (..., states), each a mixture of `mixtures` Gaussians.

    `covariance` is "diagonal", "full" or "codebook". A codebook is vector quantization: equal weights, unit variances,
    and only the nearest mean. `weights`, `means` and `covariances` can be assigned; if `mixtures` is 1, the last two
    also without the mixture axis.
    """

    variance_floor: Tensor

    def __init__(self, states: int, mixtures: int, dim: int, covariance: str = "diagonal") -> None:
        super().__init__()
        if covariance not in COVARIANCES:
            raise ValueError(f"covariance must be one of {', '.join(COVARIANCES)}, got {covariance!r}")
        if min(states, mixtures, dim) < 1:
            raise ValueError(f"states, mixtures and dim must be at least 1, got {states}, {mixtures} and {dim}")
        self.states, self.mixtures, self.dim, self.covariance = states, mixtures, dim, covariance
        is_trainable = covariance != "codebook"
        self.logits = nn.Parameter(torch.zeros(states, mixtures), is_trainable)
        self.means = nn.Parameter(torch.randn(states, mixtures, dim))
        # The precision is Vᵀ diag(exp(−log_variances)) V, with V = I + the part of `shear` below its diagonal.
        self.log_variances = nn.Parameter(torch.zeros(states, mixtures, dim), is_trainable)
        self.shear = nn.Parameter(torch.zeros(states, mixtures, dim, dim)) if covariance == "full" else None
        self.register_buffer("variance_floor", torch.full((dim,), 1e-6))

    def __setattr__(self, name: str, value: Any) -> None:
        """Copy assigned `means` into the parameter, which an optimizer may hold. An `nn.Parameter` replaces it."""
        if name in ("weights", "covariances") and self.covariance == "codebook":
            raise ValueError(f"the {name} of a codebook are fixed; use covariance='diagonal' to assign them")
        if (
            name == "means"
            and isinstance(value, nn.Parameter)
            and value.shape != (self.states, self.mixtures, self.dim)
        ):
            raise ValueError(
                f"means must have shape {(self.states, self.mixtures, self.dim)}, got {tuple(value.shape)}"
            )
        if name != "means" or isinstance(value, nn.Parameter):
            super().__setattr__(name, value)
            return
        with torch.no_grad():
            self.means.copy_(self._convert_parameter(name, value, self.dim))

    def _convert_parameter(self, name: str, values: ArrayLike, *shape: int) -> Tensor:
        shapes = [(self.states, self.mixtures, *shape), *[(self.states, *shape)] * (self.mixtures == 1)]
        return convert_parameter(name, values, *shapes)

    @property
    def weights(self) -> Tensor:
        """The mixture weights (states, mixtures)."""
        return make_read_only(self.logits.softmax(1))

    @weights.setter
    def weights(self, values: ArrayLike) -> None:
        with torch.no_grad():
            self.logits.copy_(convert_probabilities("weights", values, (self.states, self.mixtures)).log())

    @property
    def covariances(self) -> Tensor:
        """The covariances: (states, mixtures, dim, dim) if full, else their diagonals."""
        precisions = self.precisions
        return make_read_only((1 / precisions if self.shear is None else precisions.inverse()).to(self.means.dtype))

    @covariances.setter
    def covariances(self, values: ArrayLike) -> None:
        covariances = self._convert_parameter("covariances", values, *[self.dim] * (1 if self.shear is None else 2))
        if self.shear is None:
            is_invalid, requirement = (covariances <= 0).any(2), "positive"
        else:
            deviations = covariances.diagonal(dim1=2, dim2=3).abs().sqrt()
            is_asymmetric = (covariances - covariances.mT).abs() > 1e-4 * deviations[..., None] * deviations[:, :, None]
            is_invalid = is_asymmetric.any((2, 3)) | (torch.linalg.cholesky_ex(covariances).info != 0)
            requirement = "symmetric and positive definite"
        if is_invalid.any():
            raise ValueError(f"covariances{is_invalid.nonzero()[0].tolist()} must be {requirement}")
        self._store_covariances(covariances)

    @property
    def precisions(self) -> Tensor:
        """The inverses of `covariances`, in `get_accumulator_dtype`."""
        with full_precision():
            return make_read_only(compute_precisions(self.log_variances, self.shear))

    def _build_densities(self) -> MixtureDensities:
        return MixtureDensities(self.logits, self.means, self.log_variances, self.shear, self.covariance == "codebook")

    def forward(self, frames: Tensor) -> Tensor:
        if frames.shape[-1] != self.dim:
            raise ValueError(f"frames must have dim={self.dim} values, got {frames.shape[-1]}")
        scores = self._build_densities().compute_scores(frames.reshape(-1, self.dim))[0]
        return scores.reshape(*frames.shape[:-1], self.states)

    @staticmethod
    def stack(mixtures: Sequence["GaussianMixture"]) -> Callable[[Tensor], Tensor]:
        """Return a thread-safe function from frames (frame_count, dim) to the log densities (len(mixtures),
        frame_count, states) of `mixtures`, which have one shape.

        It holds a copy of their current parameters, which is differentiable if gradients are enabled now.
        """
        logits, means, log_variances = (
            torch.cat([getattr(mixture, name) for mixture in mixtures]) for name in ("logits", "means", "log_variances")
        )
        shears: list[Tensor] = [mixture.shear for mixture in mixtures if mixture.shear is not None]
        shear, is_codebook = torch.cat(shears) if shears else None, mixtures[0].covariance == "codebook"
        densities = MixtureDensities(logits, means, log_variances, shear, is_codebook)
        return partial(densities.compute_scores, class_count=len(mixtures))

    @torch.no_grad()
    @full_precision()
    def sample(self, states: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return a random frame (..., dim) from the mixture of each of `states` (...)."""
        rows = states.flatten()
        rows = rows * self.mixtures + draw_categories(self.logits.softmax(1), rows, generator)
        noise = draw_random_values(torch.randn, (len(rows), self.dim), self.means, generator)
        if self.shear is None:
            noise *= (self.log_variances / 2).exp().flatten(0, 1).index_select(0, rows)
        else:
            factors = torch.linalg.cholesky(self.precisions.inverse()).to(noise).flatten(0, 1)
            block_size = max(1, MAX_SAMPLED_FACTOR_SIZE // self.dim**2)
            for block, block_rows in zip(noise.split(block_size), rows.split(block_size), strict=True):
                block.copy_((factors.index_select(0, block_rows) @ block[..., None])[..., 0])
        return noise.add_(self.means.flatten(0, 1).index_select(0, rows)).view(*states.shape, self.dim)

    def prepare_statistics(self, frames: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the scores (frame_count, states) of `frames` (frame_count, dim), and a function, to be called once,
        that maps the states' occupancy, of the same shape, to the argument of `update_parameters`."""
        return self._build_densities().prepare_statistics(frames)

    def compute_statistics(self, frames: Tensor, occupancy: Tensor) -> Tensor:
        """Return the argument of `update_parameters` for `frames` (frame_count, dim), weighted by the states'
        `occupancy` (frame_count, states)."""
        return self.prepare_statistics(frames)[1](occupancy)

    @torch.no_grad()
    def update_parameters(self, statistics: Tensor) -> None:
        """The M step under the variance floor, from `statistics` (states, mixtures, term_count).

        A component with occupancy below `MIN_OCCUPANCY` keeps its mean and covariance. Weights are clamped to
        `MIN_MIXTURE_WEIGHT`.
        """
        occupancy = statistics[..., :1]
        has_min_occupancy = occupancy >= MIN_OCCUPANCY * (1 - 1e-4)
        shift, products = (statistics[..., 1:] / occupancy.clamp(min=0.5)).tensor_split([self.dim], 2)
        self.means.copy_(torch.where(has_min_occupancy, self._build_densities().center + shift, self.means))
        if self.covariance == "codebook":
            return
        total = occupancy.sum(1)
        weights = torch.where(total > 0, occupancy[..., 0] / total, self.logits.softmax(1))
        self.logits.copy_(weights.clamp(min=MIN_MIXTURE_WEIGHT).log())
        floor = self.variance_floor.to(shift.dtype)
        if self.shear is None:
            self._store_covariances(torch.maximum(products - shift.square(), floor), has_min_occupancy)
            return
        rows, columns = get_product_indices(self.means)
        covariance = shift.new_empty(self.shear.shape)
        covariance[..., rows, columns] = covariance[..., columns, rows] = products
        units = floor.outer(floor).sqrt()
        values, axes = torch.linalg.eigh((covariance - shift[..., None] * shift[..., None, :]) / units)
        self._store_covariances(axes * values.clamp(min=1)[..., None, :] @ axes.mT * units, has_min_occupancy)

    @torch.no_grad()
    def _store_covariances(self, covariances: Tensor, mask: Tensor | None = None) -> None:
        """Set valid `covariances` in the components that `mask` (states, mixtures, 1) selects, by default in all."""
        if self.shear is not None:  # the variants with `_ex` do not wait for the device to report an error
            lower = torch.linalg.cholesky_ex(covariances).L
            deviations = lower.diagonal(dim1=2, dim2=3)
            shear = deviations[..., None] * torch.linalg.inv_ex(lower).inverse
            self.shear.copy_(shear if mask is None else torch.where(mask[..., None], shear, self.shear))
            covariances = deviations.square()
        log_variances = covariances.log()
        self.log_variances.copy_(log_variances if mask is None else log_variances.where(mask, self.log_variances))

    @torch.no_grad()
    def initialize(self, frames: Tensor, states: Tensor, variance_floor: float, generator: torch.Generator) -> None:
        """Start from k-means on the `frames` (frame_count, dim) that `states` (frame_count,) assigns to each state.
        `variance_floor` is a fraction of the variance of all frames."""
        variance = frames.var(0, correction=0).clamp(min=1e-6)
        self.variance_floor.copy_(variance * variance_floor)
        units = variance.sqrt() if self.covariance != "codebook" else 1
        state_rows = states.argsort(stable=True).split(states.bincount(minlength=self.states).tolist())
        state_rows = [rows if len(rows) else torch.arange(len(frames), device=frames.device) for rows in state_rows]
        rows, sizes = torch.cat(state_rows), [len(rows) for rows in state_rows]
        centers, nearest = cluster_point_sets(
            (frames.index_select(0, rows) / units).split(sizes), self.mixtures, generator
        )
        self.means.copy_(centers * units)
        responsibilities = frames.new_zeros(self.mixtures, self.states, len(frames))
        responsibilities[nearest, get_sequence_indices(torch.tensor(sizes), frames.device), rows] = 1
        if self.covariance != "codebook":
            self.log_variances.copy_(variance.log())
        densities = self._build_densities()
        self.update_parameters(densities.compute_moments(frames, responsibilities.split(densities.get_block_size(), 2)))
