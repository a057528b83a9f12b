"""The starting point of Baum-Welch: a sample of frames, an assignment of them to states, and an M step on it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gender_torch.hmm import packed
from gender_torch.hmm.clustering import run_kmeans
from gender_torch.hmm.emissions import TrainableEmission
from gender_torch.hmm.gaussian import GaussianMixture
from gender_torch.hmm.sampling import draw_categories
from gender_torch.tensors.packing import concatenate_ranges, get_start_rows

MIN_SAMPLES_PER_STATE, MIN_SAMPLES_PER_GAUSSIAN = 2000, 50  # frames, if there are so many

type Batches = Sequence[tuple[Tensor, Tensor]]  # from `HMM.build_batches`, with no empty sequence


@torch.no_grad()
def initialize_emission(
    emission: TrainableEmission, batches: Batches, graph: Sequence[Tensor] | None, variance_floor: float, seed: int
) -> None:
    """Initialize `emission` from a sample of the frames of `batches`.

    `graph` holds the log weights of a left-to-right graph, whose states get a uniform segmentation of each sequence.
    With None, the states get clusters of frames, or random shares of each symbol.
    """
    generator, mixture_size = torch.Generator().manual_seed(seed), getattr(emission, "mixtures", 1)
    lengths, state_count = torch.cat([batch_lengths for _, batch_lengths in batches]), emission.states
    sequences, times = _select_frames(
        lengths, max(MIN_SAMPLES_PER_STATE, MIN_SAMPLES_PER_GAUSSIAN * mixture_size) * state_count
    )
    rows = get_start_rows(lengths)[sequences] + times
    frames = _gather_rows([values for values, _ in batches], rows)
    if graph is not None:
        states = (times * state_count // lengths[sequences]).to(frames.device)
        if isinstance(emission, GaussianMixture) and min(state_count, mixture_size) > 1:
            # A cluster of a neighboring state's frames would get no occupancy, so single Gaussians align first.
            aligner = GaussianMixture(state_count, 1, emission.dim).to(frames)
            aligner.initialize(frames, states, variance_floor, torch.Generator())
            lattices = (packed.build_lattice(aligner(values), counts, graph) for values, counts in batches)
            states = _gather_rows([packed.decode_paths(lattice) for lattice in lattices], rows).clamp(min=0)
    elif emission.dim is None:
        symbols, indices = frames.unique(return_inverse=True)
        shares = torch.randn(len(symbols), state_count, generator=generator, device="cpu").softmax(1)
        states = draw_categories(shares.to(frames.device), indices, generator)
    else:
        states = run_kmeans(frames / frames.std(0, correction=0).clamp(min=1e-3), state_count, generator)[1]
    if hasattr(emission, "initialize"):
        emission.initialize(frames, states, variance_floor, generator)
    else:
        occupancy = torch.nn.functional.one_hot(states, state_count).to(
            torch.promote_types(frames.dtype, torch.float32)
        )
        emission.update_parameters(emission.compute_statistics(frames, occupancy))


def _select_frames(lengths: Tensor, sample_count: int) -> tuple[Tensor, Tensor]:
    """Return the sequence and the time of about `sample_count` evenly spaced frames, from a varying first one."""
    stride = max(1, int(lengths.sum()) // sample_count)
    first_times = torch.arange(len(lengths), device="cpu") % stride % lengths
    counts = (lengths - first_times + stride - 1) // stride
    sequences = torch.repeat_interleave(counts)
    return sequences, first_times[sequences] + stride * concatenate_ranges(torch.zeros_like(counts), counts)


def _gather_rows(tables: Sequence[Tensor], rows: Tensor) -> Tensor:
    """Return the sorted `rows` of the concatenation of `tables`, without building it."""
    starts = get_start_rows(torch.tensor([len(table) for table in tables], device="cpu"))
    parts = zip(tables, rows.tensor_split(torch.searchsorted(rows, starts[1:])), starts.tolist(), strict=True)
    return torch.cat([table.index_select(0, (part - start).to(table.device)) for table, part, start in parts])
