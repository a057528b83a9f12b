"""Limiting the influence of gross outliers, which would otherwise dominate the mean, the covariance and the priors."""

import torch
from torch import Tensor

from gender_torch.tensors.precision import full_precision

MIN_ROWS_PER_DIMENSION = 16  # fewer rows give no usable scatter estimate
SUBSAMPLE_ROW_COUNT = 2048
INLIER_FRACTION = 0.9  # of the rows, at least
TAIL_EXPONENT = 3
THRESHOLD_FACTOR_RANGE = (2.0, 30.0)
MAX_INLIER_MAGNITUDE = 4  # of a source, in standard deviations
MAX_EVENT_CROSSTALK = 0.1  # gain from an event to the other sources, whose filters were learned without it
MIN_EVENT_COUNT, MIN_EVENT_FRACTION = 10, 0.8
CHUNK_VALUE_COUNT = 1 << 17


@full_precision()
def shrink_outliers(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` (row_count, dim) with each outlying row moved toward the median, and those rows' indices.

    Distances are Mahalanobis distances under a trimmed covariance. With their median r₅₀ and 90th percentile r₉₀,
    an outlier is beyond r₉₀·(r₉₀/r₅₀)³, so heavy-tailed data keep their tails. It is moved to the distance r₅₀ and
    not removed, because its direction may be that of a source that is rarely active. Without outliers, `x` is
    not copied.
    """
    row_count, dim = x.shape
    if row_count < MIN_ROWS_PER_DIMENSION * dim:
        return x, x.new_zeros(0, dtype=torch.long)
    subsample_row_count = min(row_count, max(SUBSAMPLE_ROW_COUNT, MIN_ROWS_PER_DIMENSION * dim))
    indices = torch.randint(row_count, (subsample_row_count,), generator=torch.Generator().manual_seed(0))
    subsample = (x if subsample_row_count == row_count else x[indices.to(x.device)]).double()
    center = subsample.median(0).values
    whitening, subsample_distances = _estimate_whitening(subsample - center)
    median, upper = subsample_distances.median(), subsample_distances.quantile(INLIER_FRACTION)
    threshold = upper * ((upper / median) ** TAIL_EXPONENT).clamp(*THRESHOLD_FACTOR_RANGE)

    center, whitening = center.to(x), whitening.to(x)
    chunks = x.split(max(1, CHUNK_VALUE_COUNT // dim))
    distances = torch.cat([((chunk - center) @ whitening.T).square_().sum(1) for chunk in chunks]).sqrt_()
    outlier_indices = ((distances > threshold) & (median > 0)).nonzero()[:, 0]
    if not len(outlier_indices):
        return x, outlier_indices
    factors = median.to(x) / distances[outlier_indices, None]
    if _adds_dimension((subsample - center) @ whitening.double().T, upper):
        # As with a source that is exactly zero between events: the median is off the inliers' subspace, and
        # Mahalanobis distances out of it are meaningless. Each column's standard deviation is used instead.
        scales, center = torch.std_mean(subsample[subsample_distances <= upper].to(x), 0)
        standardized = (x[outlier_indices] - center) / scales.where(scales > 0, 1)
        factors = (dim**0.5 / standardized.norm(dim=1, keepdim=True)).clamp(max=1)
    return x.index_copy(0, outlier_indices, center + factors * (x[outlier_indices] - center)), outlier_indices


def find_source_events(sources: Tensor, row_count: int) -> Tensor:
    """Return which outliers (outlier_count,) are events of a rare source, given their `sources` (outlier_count, dim).

    An event is large in one source only. A source has events if most of the outliers that are largest in it qualify,
    so that outliers of random direction, of which a few qualify by chance, do not count. The events must also have more
    energy than all `row_count` rows at unit variance, which the tail of an ordinary sparse source does not.
    """
    if sources.shape[1] < 2:
        return sources.new_zeros(len(sources), dtype=torch.bool)
    magnitudes, source_indices = sources.abs().topk(2)
    is_single = magnitudes[:, 1] < MAX_INLIER_MAGNITUDE + MAX_EVENT_CROSSTALK * magnitudes[:, 0]
    outlier_counts = source_indices[:, 0].bincount()
    event_counts = source_indices[is_single, 0].bincount(minlength=len(outlier_counts))
    has_events = (event_counts >= MIN_EVENT_COUNT) & (event_counts > MIN_EVENT_FRACTION * outlier_counts)
    has_events &= source_indices[:, 0].bincount(magnitudes[:, 0].square()) > row_count
    return is_single & has_events[source_indices[:, 0]]


def compute_event_correction(sources: Tensor) -> Tensor:
    """Return the matrix (dim, dim) that removes the crosstalk of events from their `sources` (event_count, dim).

    Each source is regressed on each rare source, over the events of the latter, which show their direction far more
    precisely than the shrunk rows do.
    """
    magnitudes = sources.abs()
    events = sources.where(magnitudes == magnitudes.amax(1, keepdim=True), 0)
    crosstalk = (sources - events).T @ events / events.square().sum(0).clamp(min=torch.finfo(sources.dtype).tiny)
    return torch.linalg.inv(crosstalk.fill_diagonal_(1))


def _adds_dimension(whitened: Tensor, radius: Tensor) -> bool:
    """Return whether the rows of `whitened` (row_count, dim) beyond `radius` leave the affine span of the others."""
    norms = whitened.norm(dim=1, keepdim=True)
    is_inlier = norms[:, 0] <= radius
    offsets = (whitened - whitened[is_inlier].mean(0)) * (radius / norms).clamp(max=1)
    inlier_rank, rank = (torch.linalg.matrix_rank(rows, rtol=1e-4) for rows in (offsets[is_inlier], offsets))
    return bool(inlier_rank < rank)


def _estimate_whitening(centered: Tensor) -> tuple[Tensor, Tensor]:
    """Return a matrix (dim, dim) that whitens the innermost rows of `centered`, and each row's whitened norm."""
    inlier_count = int(INLIER_FRACTION * len(centered))
    magnitudes = centered.abs()
    scales = magnitudes.kthvalue(inlier_count, 0).values
    scales = scales.where(scales > 0, magnitudes.amax(0))
    standardized = centered / (scales := scales.where(scales > 0, 1))
    distances, identity = standardized.norm(dim=1), torch.eye(centered.shape[1]).to(centered)
    for _ in range(2):
        inliers = standardized[distances.topk(inlier_count, largest=False).indices]
        cholesky_factor = torch.linalg.cholesky_ex(inliers.T @ inliers / inlier_count + 1e-8 * identity).L
        whitening = torch.linalg.solve_triangular(cholesky_factor, identity, upper=False)
        distances = (standardized @ whitening.T).norm(dim=1)
    return whitening / scales, distances
