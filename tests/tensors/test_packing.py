import itertools

import torch

from gender_torch.tensors import packing

CPU = torch.device("cpu")
LENGTHS = torch.tensor([3, 0, 1])


def test_neighbor_rows_are_clamped_to_their_sequence():
    assert packing.get_neighbor_rows(LENGTHS, [2], CPU).tolist() == [[[0, 0, 2], [0, 1, 2], [0, 2, 2], [3, 3, 3]]]


def test_packing_round_trips_with_an_empty_sequence():
    sequences = [torch.arange(3), torch.arange(0), torch.tensor([7])]
    packed = packing.PackedSequences.from_list(sequences)
    torch.testing.assert_close(packed.to_list(), sequences)
    assert packing.get_start_rows(packed.lengths).tolist() == [0, 3, 3]
    assert packing.concatenate_ranges(torch.tensor([10, 20, 30]), packed.lengths).tolist() == [10, 11, 12, 30]


def test_maxima_do_not_cross_sequences():
    values = torch.tensor([5.0, 1.0, 2.0, 9.0])
    assert packing.compute_sliding_max(values, LENGTHS, [1]).tolist() == [5, 5, 2, 9]
    assert packing.compute_distance_from_max(values, LENGTHS).tolist() == [0, 4, 3, 0]


def test_batches_end_at_the_target_size_or_the_count_limit():
    assert list(packing.batch_by_size([1, 1, 1, 9, 2, 3, 1], int, 5, [1, 2])) == [[1], [1, 1], [9], [2, 3], [1]]
    assert next(packing.batch_by_size(itertools.count(), int, 5)) == [0, 1, 2, 3]
