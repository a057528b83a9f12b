"""k-means from a k-means++ start, without reading a value back from the device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gender_torch.tensors.precision import full_precision

MAX_BATCH_POINT_COUNT = 1 << 14  # with padding. Smaller sets are clustered together, to save torch calls.
CPU_BLOCK_DISTANCE_COUNT = 1 << 17  # fits the level-2 cache
MAX_CPU_PRODUCT_COUNT = 32  # centers up to which a product with a one-hot matrix is the fastest sum


def run_kmeans(points: Tensor, count: int, generator: torch.Generator, passes: int = 8) -> tuple[Tensor, Tensor]:
    """Return `count` centers (count, dim) of `points` (point_count, dim), and the index of each point's nearest."""
    centers, nearest = cluster_point_sets([points], count, generator, passes)
    return centers[0], nearest


def cluster_point_sets(
    point_sets: Sequence[Tensor], count: int, generator: torch.Generator, passes: int = 8
) -> tuple[Tensor, Tensor]:
    """Run k-means on each of `point_sets`, which are (point_count, dim) and not empty.

    Return the centers (set_count, count, dim), and the concatenated indices of each point's nearest in its own set.
    """
    draws = torch.rand(len(point_sets), count, generator=generator, device="cpu").to(point_sets[0].device)
    origins = torch.stack([points.mean(0, keepdim=True) for points in point_sets])
    sizes = [len(points) for points in point_sets]
    if count == 1:
        return origins, draws.new_zeros(sum(sizes), dtype=torch.long)
    batch_size, centers, nearest = max(1, MAX_BATCH_POINT_COUNT // max(sizes)), [], []
    for start in range(0, len(point_sets), batch_size):
        batch = slice(start, start + batch_size)
        points = pad_sequence(list(point_sets[batch]), batch_first=True) - origins[batch]
        batch_centers, indices = _cluster_padded_sets(points, torch.tensor(sizes[batch]), draws[batch], passes)
        centers.append(batch_centers)
        nearest += [row[:size] for row, size in zip(indices, sizes[batch], strict=True)]
    return torch.cat(centers) + origins, torch.cat(nearest)


@full_precision()
def _cluster_padded_sets(points: Tensor, sizes: Tensor, draws: Tensor, passes: int) -> tuple[Tensor, Tensor]:
    """`points` (set_count, point_count, dim) have `sizes` (set_count,). Each of `draws` (set_count, count) in [0, 1)
    selects a first center."""
    (set_count, point_count, dim), count = points.shape, draws.shape[1]
    sizes = sizes.to(points.device)[:, None]
    weights = (torch.arange(point_count, device=points.device) < sizes).to(points.dtype)
    norms = points.square().sum(2)
    centers, distances = points.new_empty(set_count, count, dim), weights * 1e30 / sizes
    for index in range(count):
        cumulative = distances.cumsum(1)
        rows = torch.searchsorted(cumulative, draws[:, index, None] * cumulative[:, -1:]).minimum(sizes - 1)
        centers[:, index, None] = center = points.gather(1, rows[..., None].expand(-1, -1, dim))
        new_distances = norms - 2 * (center @ points.mT)[:, 0] + center.square().sum(2)
        distances = torch.minimum(distances, new_distances.clamp(min=0))
    members = torch.cat([points * weights[..., None], weights[..., None]], 2)
    for _ in range(passes):
        nearest = _find_nearest_centers(points, centers)
        sums, member_counts = _sum_by_cluster(members, nearest, count).split([dim, 1], 2)
        centers = torch.where(member_counts > 0, sums / member_counts, centers)
    return centers, nearest


def _find_nearest_centers(points: Tensor, centers: Tensor) -> Tensor:
    """Return the first index of each point's smallest distance. Unlike `argmin`, these operations use SIMD on a CPU."""
    count, offsets, nearest = centers.shape[1], centers.square().sum(2, keepdim=True), []
    ranks = torch.arange(count, 0, -1, dtype=centers.dtype, device=centers.device)[:, None]
    block_size = max(256, CPU_BLOCK_DISTANCE_COUNT // offsets.numel()) if points.is_cpu else points.shape[1]
    for block in points.split(block_size, 1):
        distances = torch.baddbmm(offsets, centers, block.mT, alpha=-2)
        nearest.append(distances.eq_(distances.amin(1, keepdim=True)).mul_(ranks).amax(1))
    return count - torch.cat(nearest, 1).long().clamp_(min=1)  # a NaN point equals no minimum


def _sum_by_cluster(values: Tensor, nearest: Tensor, count: int) -> Tensor:
    """Return the sums (set_count, count, dim) of `values` (set_count, point_count, dim) by their `nearest` centers."""
    if values.is_cpu and count > MAX_CPU_PRODUCT_COUNT:  # on CUDA, `scatter_add_` would add in a random order
        sums = values.new_zeros(len(values), count, values.shape[2])
        return sums.scatter_add_(1, nearest[..., None].expand_as(values), values)
    return values.new_zeros(len(values), count, values.shape[1]).scatter_(1, nearest[:, None], 1) @ values
