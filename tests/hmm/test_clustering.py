import pytest
import torch

from gender_torch.hmm.clustering import cluster_point_sets, run_kmeans


def test_clustering_never_reads_a_value_back_from_the_device():
    centers, nearest = run_kmeans(torch.empty(50, 3, device="meta"), 4, torch.Generator())  # any read would raise
    assert centers.shape == (4, 3) and nearest.shape == (50,)


def test_sets_clustered_together_equal_sets_clustered_in_turn():
    generator = torch.Generator().manual_seed(0)
    point_sets = [5 + torch.randn(size, 3, generator=generator, dtype=torch.float64) for size in (200, 1, 6000, 30)]
    centers, nearest = cluster_point_sets(point_sets, 4, generator.manual_seed(1))
    generator.manual_seed(1)
    expected = [run_kmeans(points, 4, generator) for points in point_sets]
    torch.testing.assert_close(centers, torch.stack([result[0] for result in expected]))
    assert torch.equal(nearest, torch.cat([result[1] for result in expected]))


@pytest.mark.parametrize("count", [3, 40])
def test_centers_are_the_means_of_their_nearest_points(count):
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(4000, 2, generator=generator, dtype=torch.float64)
    previous_centers = run_kmeans(points, count, generator.manual_seed(1), passes=2)[0]
    centers, nearest = run_kmeans(points, count, generator.manual_seed(1), passes=3)
    assert torch.equal(nearest, torch.cdist(points, previous_centers).argmin(1))
    torch.testing.assert_close(centers, torch.stack([points[nearest == index].mean(0) for index in range(count)]))
