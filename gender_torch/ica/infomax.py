"""Infomax ICA by the natural gradient, with an adaptive prior (Lee and Jang)."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from gender_torch.errors import InputError
from gender_torch.ica import measures, prior
from gender_torch.ica.arrays import accept_arrays, convert_to_tensor
from gender_torch.ica.cpu import StatisticsKernel
from gender_torch.ica.outliers import compute_event_correction, find_source_events, shrink_outliers
from gender_torch.ica.prior import SMOOTHING
from gender_torch.ica.replay import can_replay, replay_cuda_graph
from gender_torch.ica.segments import Rows, compute_chunked_mean, sample_random_rows, sample_stratified_rows
from gender_torch.tensors.precision import full_precision

PRIORS = ("generalized_gaussian", "laplace")
REFIT_INTERVAL = 10  # steps
MIN_REPLAY_CYCLE_COUNT = 4  # fewer refit intervals do not amortize the capture of a CUDA graph
MIN_RELATIVE_VARIANCE = 1e-10  # a direction below this fraction of the largest variance is rounding error
MAX_SCALE_RATIO = 10.0  # between the standard deviations of columns that PCA uses unscaled
CONVERGENCE_TOLERANCE = 0.004  # a basis has converged when `gradient_norm` is below this

Reduce = Callable[[Tensor], Tensor]


def is_refit_step(step_index: int) -> bool:
    """Return whether the step with the zero-based `step_index` also refits the priors."""
    return step_index % REFIT_INTERVAL == REFIT_INTERVAL - 1


class Infomax(nn.Module):
    """x = As + mean and s = W(x − mean), with `components` independent generalized Gaussian sources of unit variance.

    `filters` is W (components, dim), one filter per row, and `basis` is its pseudoinverse A, one function per column.
    `mean` is zero unless `fit` has set it. With `prior="laplace"` every exponent stays at 1. With fewer `components`
    than `dim`, which is the default, the model describes the projection of x on its leading principal components.

    Calling the model, `inverse_transform`, `log_prob` and `natural_gradient` take a tensor or a NumPy array, and return
    the same kind, in its float width.
    """

    exponents: Tensor
    mean: Tensor

    def __init__(self, dim: int, prior: str = PRIORS[0], components: int | None = None) -> None:
        super().__init__()
        if prior not in PRIORS:
            raise InputError(f"prior={prior}: choose {' or '.join(PRIORS)}")
        self.dim, self.prior, self.components = dim, prior, dim if components is None else components
        if self.components not in range(1, dim + 1):
            raise InputError(f"components={self.components}: must be an integer from 1 to dim={dim}")
        self.filters = nn.Parameter(torch.eye(self.components, dim))
        self.register_buffer("exponents", torch.ones(self.components))
        self.register_buffer("mean", torch.zeros(dim))

    @property
    def basis(self) -> Tensor:
        return self._invert_filters().to(self.filters.dtype)

    def _invert_filters(self) -> Tensor:
        return (torch.linalg.inv if self.components == self.dim else torch.linalg.pinv)(self.filters.double())

    def compute_log_determinant(self) -> Tensor:
        """Return log|det W| in float64, or ½ log det WWᵀ with fewer components than dimensions."""
        filters = self.filters.double()
        if self.components == self.dim:
            return torch.linalg.slogdet(filters).logabsdet
        return torch.linalg.slogdet(filters @ filters.T).logabsdet / 2

    @accept_arrays
    def forward(self, x: Tensor) -> Tensor:
        """Return the sources (..., components) of the observations `x` (..., dim)."""
        return self._compute_sources(x).T.reshape(*x.shape[:-1], self.components)

    @accept_arrays
    def inverse_transform(self, x: Tensor) -> Tensor:
        """Return the observations As + mean (..., dim) of the sources `x` (..., components)."""
        if x.shape[-1:] != (self.components,):
            raise InputError(f"the sources must have the shape (..., {self.components}), got {tuple(x.shape)}")
        return x @ self._invert_filters().T.to(x.dtype) + self.mean

    def _validate_shape(self, x: Rows) -> None:
        if x.shape[-1:] != (self.dim,):
            raise InputError(f"Infomax({self.dim}) expects the shape (..., {self.dim}), got {tuple(x.shape)}")

    def _compute_sources(self, x: Tensor) -> Tensor:
        """Return (components, row_count): with one source per row, elementwise operations access contiguous memory."""
        self._validate_shape(x)
        centered = x.reshape(-1, self.dim) - self.mean
        return self.filters.to(centered.dtype) @ centered.T

    @accept_arrays
    def log_prob(self, x: Tensor) -> Tensor:
        """Return log|det W| + Σ log p(sᵢ) (...) of the observations `x` (..., dim)."""
        log_density = prior.compute_log_density(self._compute_sources(x), self.exponents.to(x.dtype))
        return (log_density + self.compute_log_determinant().to(x.dtype)).view(x.shape[:-1])

    @accept_arrays
    def natural_gradient(self, x: Tensor) -> Tensor:
        """Return (I − E[φ(s)sᵀ])W (components, dim) on `x` (..., dim): the mean `log_prob`'s gradient times WᵀW."""
        sources, q, filters = self._compute_sources(x), self.exponents.to(x.dtype), self.filters.to(x.dtype)
        scores = (prior.compute_log_steepness(q).exp() * q)[:, None] * prior.compute_score(sources, q)
        return filters - scores @ sources.T @ filters / sources.shape[1]

    @torch.no_grad()
    def fit(self, x: Any, *, steps: int = 3000, block: int = 1000, rate: float = 0.03, seed: int = 0) -> Self:
        """Fit the model to the rows of the tensor or array `x` (row_count, dim), and move it to their device and dtype.

        Each of `steps` updates uses `block` rows, sampled with `seed`. The learning rate falls linearly from `rate`
        to zero. Gross outliers are shrunk toward the median, unless they prove to be the events of a rare source.
        """
        x = convert_to_tensor(x)
        if x.ndim != 2 or x.shape[1] != self.dim or len(x) <= self.dim:
            raise InputError(f"ICA needs more than {self.dim} rows of {self.dim} values, not {tuple(x.shape)}")
        data, outlier_indices = shrink_outliers(x := x.contiguous())
        self.to(x).mean.copy_(data.mean(0))
        self.start(sample := sample_stratified_rows(data))
        self.run_gradient_steps(data, range(steps), steps, block, rate, torch.Generator(x.device).manual_seed(seed))
        if len(outlier_indices):
            event_indices = outlier_indices[find_source_events(self(x[outlier_indices]), len(x))]
            if len(event_indices):
                self.filters.copy_(compute_event_correction(self(x[event_indices].double())) @ self.filters.double())
                self.exponents.fill_(1)  # a higher power of an event could overflow
                sample = sample_stratified_rows(data.index_copy_(0, event_indices, x[event_indices]))
        return self.fit_source_priors(sample)

    @torch.no_grad()
    def start(self, sample: Any) -> Self:
        """Initialize the filters to the PCA whitening of `sample` (row_count, dim).

        If all components are kept, columns of very different scales are standardized first, so that their units do
        not affect the rank.
        """
        self._validate_shape(sample := convert_to_tensor(sample).to(self.filters))
        covariance = compute_chunked_mean(lambda x: (c := (x - self.mean).double()).T @ c / len(x), sample)
        if not covariance.isfinite().all():
            raise InputError("the data contain NaN or infinity")
        scales = covariance.diagonal().sqrt()
        if self.components < self.dim or scales.max() <= MAX_SCALE_RATIO * scales.min():
            scales = torch.ones_like(scales)
        is_constant = (sample[:: max(1, len(sample) // 64)] == sample[0]).all(0)
        if is_constant.any():  # rare, so the full comparison is usually avoided
            is_constant = (sample == sample[0]).all(0)
        scales = scales.masked_fill(is_constant, math.inf)  # the rounding error of `mean` is not variance
        variances, directions = torch.linalg.eigh(covariance / scales.outer(scales))
        rank = int((variances > MIN_RELATIVE_VARIANCE * variances[-1]).sum())
        if rank < self.components:
            raise InputError(
                f"the data are rank-deficient: they span {rank} of {self.dim} dimensions, "
                "as a pure tone or a sharply band-limited signal does"
            )
        self.filters.copy_((directions / variances.sqrt()).T[-self.components :] / scales)
        self.exponents.fill_(1)
        return self.fit_source_priors(sample)

    @torch.no_grad()
    @full_precision()
    def run_gradient_steps(
        self,
        data: Rows,
        step_range: range,
        steps: int,
        block: int,
        rate: float,
        generator: torch.Generator,
        reduce: Reduce | None = None,
    ) -> None:
        """Run the updates in `step_range` out of `steps`, each on `block` rows of `data` drawn with `generator`.

        The learning rate falls linearly from `rate` to zero over `steps`. `reduce` averages a tensor over processes.
        """
        cycle_count, remaining_steps = len(step_range) // REFIT_INTERVAL, step_range
        if cycle_count >= MIN_REPLAY_CYCLE_COUNT and can_replay(data.device):
            # Every cycle refits at the same offset. Only the rates differ, so the step index is on the device.
            first_cycle, remaining_steps = step_range[:REFIT_INTERVAL], step_range[cycle_count * REFIT_INTERVAL :]
            step_indices = torch.tensor(first_cycle, dtype=torch.float64, device=data.device)
            rows = step_indices.new_empty(REFIT_INTERVAL, block, dtype=torch.long)

            def run_cycle() -> None:
                for index, step_index, rate_factor in zip(rows, first_cycle, 1 - step_indices / steps, strict=True):
                    self.step(data.index_select(0, index), rate * rate_factor, is_refit_step(step_index), reduce)
                step_indices.add_(REFIT_INTERVAL * step_range.step)

            replay_cuda_graph(
                lambda: rows.random_(data.shape[0], generator=generator), run_cycle, cycle_count, data.device
            )
        kernel = StatisticsKernel.from_tensors(data, block, self.filters, self.mean, self.exponents)
        for step_index in remaining_steps:
            step_rate, refit = rate * (1 - step_index / steps), is_refit_step(step_index)
            if not kernel:
                self.step(sample_random_rows(data, block, generator), step_rate, refit, reduce)
                continue
            kernel.indices.random_(data.shape[0], generator=generator)
            moments = kernel.accumulate_products(refit)
            if reduce:
                self._update_filters(reduce(kernel.products.sum(0)), step_rate)
            else:
                kernel.update_filters(step_rate)
            if moments is not None:
                self._update_priors(moments, step_rate, reduce)
        if not (self.exponents.isfinite().all() and self.compute_log_determinant().isfinite()):
            raise InputError(f"ICA diverged by step {step_range.stop}: lower the rate ({rate}) or raise the block")

    @torch.no_grad()
    @full_precision()
    def step(self, x: Tensor, rate: float | Tensor, refit: bool, reduce: Reduce | None = None) -> None:
        """Update W += rate·(I − E[φsᵀ])W on `x` (row_count, dim), in place and without device synchronization.

        Each row of E[φsᵀ] is divided by its diagonal entry, which gives the gradient at the source's
        maximum-likelihood scale and bounds the step. With `refit`, the exponents are updated too. `reduce` averages
        a tensor over processes.
        """
        sources = self._compute_sources(x)
        products = prior.compute_score(sources, self.exponents, SMOOTHING) @ sources.T
        self._update_filters(reduce(products) if reduce else products, rate)
        if refit:
            self._update_priors(prior.compute_moments(sources, self.exponents), rate, reduce)

    def _update_filters(self, products: Tensor, rate: float | Tensor) -> None:
        # A source closer to Gaussian has a smaller and less noisy gradient, so its step is larger.
        rates = (4 * self.exponents).clamp_(1, 8).mul_(rate).div_(products.diagonal())
        self.filters.sub_(products.mul_(rates.unsqueeze_(1)).fill_diagonal_(0) @ self.filters)

    def _update_priors(self, moments: Tensor, rate: float | Tensor, reduce: Reduce | None) -> None:
        """The gain equals that of `REFIT_INTERVAL` steps at `rate`."""
        self._refit_priors(reduce(moments) if reduce else moments, 1 - (1 - rate) ** REFIT_INTERVAL)

    def _refit_priors(self, moments: Tensor, gain: float | Tensor) -> None:
        exponents, scales = prior.refit_prior(moments, self.exponents, 0 if self.prior == "laplace" else gain)
        self.exponents.copy_(exponents)
        self.filters.mul_(scales[:, None])

    @torch.no_grad()
    @full_precision()
    def fit_source_priors(self, sample: Tensor) -> Self:
        """Fit the exponents and scales to `sample` (row_count, dim) by maximum likelihood, and sort the components."""
        subsample = sample[:: max(1, len(sample) // 4096)]
        for rows in [subsample] * 8 + [sample]:
            self._refit_priors(self.compute_source_moments(rows), 1)
        return self.sort_components()

    @torch.no_grad()
    @full_precision()
    def compute_source_moments(self, sample: Tensor, include_raw: bool = False) -> Tensor:
        """Return the float64 moments (moment_count, components) of the sources of `sample` (row_count, dim).

        They are the three of `prior.compute_moments`, and with `include_raw` those of `measures.compute_raw_moments`.
        """
        if kernel := StatisticsKernel.from_tensors(sample, len(sample), self.filters, self.mean, self.exponents):
            return kernel.compute_moments()[: None if include_raw else 3]

        def compute_moments(x: Tensor) -> Tensor:
            moments = prior.compute_moments(sources := self._compute_sources(x), self.exponents)
            return torch.cat([moments, measures.compute_raw_moments(sources.T)]) if include_raw else moments

        return compute_chunked_mean(compute_moments, sample)

    @torch.no_grad()
    @full_precision()
    def sort_components(self) -> Self:
        """Sort the basis functions by center frequency, and make the largest sample of each positive."""
        basis = self.basis
        order = measures.compute_center_frequency(basis).argsort(stable=True)
        signs = basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()
        self.filters.copy_((self.filters * signs.T)[order])
        self.exponents.copy_(self.exponents[order])
        return self

    @torch.no_grad()
    @full_precision()
    def gradient_norm(self, data: Any, population: int | None = None) -> float:
        """Return the relative gradient on a sample of `data` (row_count, dim), independent of the learning rate.

        Each off-diagonal E[φᵢsⱼ] is divided by √E[(φᵢsⱼ)²], because the curvature of the likelihood differs greatly
        between directions. The result is their root mean square, minus the sampling noise relative to `population`
        rows (by default, those of `data`).
        """

        def compute_products(x: Tensor) -> Tensor:
            sources = self._compute_sources(x)
            scores = prior.compute_score(sources, self.exponents, SMOOTHING)
            return torch.stack([scores @ sources.T, scores.square() @ sources.square().T]) / len(x)

        self._validate_shape(data := data if hasattr(data, "index_select") else convert_to_tensor(data))
        sample = sample_stratified_rows(data).to(self.filters)
        means, squares = compute_chunked_mean(compute_products, sample)
        total = (means.square() / squares).fill_diagonal_(0).sum()
        noise = 1 / len(sample) - 1 / (population or data.shape[0])
        return float((total / max(1, self.components**2 - self.components) - noise).clamp_min(0).sqrt())
