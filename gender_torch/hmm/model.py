"""A transition graph with an emission module, and Baum-Welch on them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from gender_torch.hmm import graphs, lattice, packed
from gender_torch.hmm.concatenation import concatenate_emissions
from gender_torch.hmm.emissions import get_frame_shape, prepare_statistics, require_trainable, sample_frames
from gender_torch.hmm.gaussian import GaussianMixture
from gender_torch.hmm.initialization import Batches, initialize_emission
from gender_torch.hmm.inputs import Batch, read_batch, read_sequences
from gender_torch.hmm.parameters import ArrayLike, convert_probabilities, make_read_only

MIN_TRANSITION_PROBABILITY = 1e-8  # of a transition that the graph allows
MIN_EXIT_PROBABILITY = 1e-6  # what a row of assigned transitions lacks to 1 is otherwise a rounding error
MAX_BATCH_SCORE_COUNT = 1 << 23  # frames × Gaussians held between the two halves of an E step
MAX_BATCH_FRAME_COUNT = 1 << 19


class Statistics(NamedTuple):
    """The sufficient statistics of an E step. Each field adds over batches and over processes."""

    log_likelihood: Tensor
    frame_count: Tensor
    transition_counts: Tensor  # laid out like `HMM.logits`
    emission: Tensor


class Sample(NamedTuple):
    frames: Tensor  # (..., frame_count, dim), or (..., frame_count) symbols
    states: Tensor  # (..., frame_count)


class HMM(nn.Module):
    """A hidden Markov model.

    Its methods take `frames` as a tensor, a NumPy array or a list: one sequence (frame_count, dim); concatenated
    sequences with their `lengths` (sequence_count,); a padded batch (..., frame_count, dim) with `lengths` (...); or a
    list of sequences, whose outputs are those of the padded batch. Symbols have no axis `dim`, or one of size 1.

    Args:
        emission: any module from frames (..., dim) to log scores (..., states).
        states: the state count; by default `emission.states`.
        graph: "left_to_right" starts in the first state, and stays or advances until it exits from the last.
            "ergodic" starts, moves and ends anywhere. A boolean mask (states, states) allows i → j at [i, j].
            If it allows no backward transition, paths start in the states with no predecessor and exit from those with
            no successor; otherwise they start and end anywhere. A mask with one more row and column gives the entry
            states in its last row, and the exit states in its last column.
    """

    allowed: Tensor
    may_exit: Tensor

    def __init__(
        self, emission: nn.Module, states: int | None = None, graph: str | ArrayLike = "left_to_right"
    ) -> None:
        super().__init__()
        self.emission = emission
        self.states: int = states or getattr(emission, "states", 0)
        if self.states < 1:
            raise ValueError(f"states must be a positive state count, got {states}")
        allowed = graphs.build_transition_mask(graph, self.states)  # `graphs` describes this layout
        self.register_buffer("allowed", allowed)
        self.register_buffer("may_exit", allowed[:-1, -1].clone(), persistent=False)
        self.logits = nn.Parameter(torch.zeros(allowed.shape, device=allowed.device))

    @classmethod
    @torch.no_grad()
    def concatenate(cls, models: Iterable["HMM"]) -> Self:
        """Return an HMM that passes through copies of `models` in order, with their states numbered consecutively.

        A model with no exit, such as an ergodic one, is left from any state with `ERGODIC_EXIT_PROBABILITY`.
        """
        if not (models := list(models)):
            raise ValueError("models must hold at least one HMM")
        table = graphs.concatenate_tables([model.get_exiting_table() for model in models])
        emission = concatenate_emissions([model.emission for model in models], [model.states for model in models])
        joined = cls(emission, len(table) - 1, table.isfinite())
        joined.logits = nn.Parameter(table.where(joined.allowed, 0))
        return joined

    @property
    def transitions(self) -> Tensor:
        """The probabilities (states, states) of i → j. What a row lacks to 1 is that state's exit probability.

        Assigned zeros become forbidden transitions. Each assigned row must sum to 1, or to less in a state from which
        the graph exits. If all sum to 1, the model has no exit, and a sequence may end in any state.
        """
        return make_read_only(self.get_log_weights()[0].exp())

    @transitions.setter
    def transitions(self, values: ArrayLike) -> None:
        may_exit = (self.may_exit | self.allowed[:-1, -1]).cpu()
        probabilities = convert_probabilities("transitions", values, (self.states, self.states), may_exit)
        exits = 1 - probabilities.sum(1)
        exits = exits.where(may_exit & (exits > MIN_EXIT_PROBABILITY), 0)
        self.may_exit.copy_(may_exit)
        self._store_probabilities(slice(-1), torch.cat([probabilities, exits[:, None]], 1))

    @property
    def initial(self) -> Tensor:
        """The probabilities (states,) of the first state. Assigned zeros become forbidden."""
        return make_read_only(self.get_log_weights()[1].exp())

    @initial.setter
    def initial(self, values: ArrayLike) -> None:
        self._store_probabilities(
            -1, nn.functional.pad(convert_probabilities("initial", values, (self.states,)), (0, 1))
        )

    @torch.no_grad()
    def _store_probabilities(self, rows: int | slice, probabilities: Tensor) -> None:
        self.allowed[rows].copy_(probabilities > 0)
        self.logits[rows].copy_(probabilities.where(probabilities > 0, 1).log())

    @property
    def mixture(self) -> GaussianMixture:
        """The emission module, for callers that need it to be a `GaussianMixture`."""
        if not isinstance(self.emission, GaussianMixture):
            raise TypeError(f"the emission must be a GaussianMixture, got {type(self.emission).__name__}")
        return self.emission

    def get_log_weights(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log transitions (states, states), and the initial and final log weights (states,)."""
        return graphs.compute_log_weights(self.logits, self.allowed)

    def get_exiting_table(self) -> Tensor:
        """Return the log probabilities in the layout of `logits`, with an exit added if the graph has none."""
        return graphs.ensure_exit(graphs.compute_log_table(self.logits, self.allowed))

    def get_min_frame_count(self) -> int:
        """Return the length of the shortest legal path."""
        return graphs.compute_min_frame_count(self.allowed.cpu())

    def forward(self, frames: ArrayLike, lengths: ArrayLike = None) -> Tensor:
        """Return each sequence's log-likelihood (...)."""
        return self._run_lattice(lattice.log_likelihood, frames, lengths)[0]

    log_likelihood = forward

    def posteriors(self, frames: ArrayLike, lengths: ArrayLike = None) -> Tensor:
        """Return the probability of each state at each frame (..., frame_count, states)."""
        posteriors, batch = self._run_lattice(lattice.posteriors, frames, lengths)
        return batch.pad_outputs(posteriors, 0)

    def viterbi(self, frames: ArrayLike, lengths: ArrayLike = None) -> lattice.Alignment:
        """Return each sequence's best score (...) and path (..., frame_count)."""
        (score, path), batch = self._run_lattice(lattice.viterbi, frames, lengths)
        return lattice.Alignment(score, batch.pad_outputs(path, -1))

    @torch.no_grad()
    def sample_paths(
        self,
        frames: ArrayLike,
        lengths: ArrayLike = None,
        *,
        sample_count: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return a path (..., frame_count) from each sequence's posterior, or `sample_count` along a first axis."""
        options = {"sample_count": sample_count, "generator": generator}
        paths, batch = self._run_lattice(lattice.sample_paths, frames, lengths, **options)
        return batch.pad_outputs(paths, -1, int(sample_count is not None))

    @torch.no_grad()
    def sample(
        self, frame_count: int, *, sample_count: int | None = None, generator: torch.Generator | None = None
    ) -> Sample:
        """Return a random sequence of `frame_count` frames and its states, or `sample_count` along a first axis.

        If the graph has an exit, the draw is conditioned on taking it after exactly `frame_count` frames.
        """
        if frame_count < (min_frame_count := self.get_min_frame_count()):
            raise ValueError(f"frame_count must be at least {min_frame_count} for this graph, got {frame_count}")
        transitions, initial, final = self.get_log_weights()
        emissions = initial.new_zeros(frame_count, self.states)
        options: dict[str, Any] = {"final": final, "sample_count": sample_count, "generator": generator}
        states = lattice.sample_paths(emissions, transitions, initial, **options)
        if (states[..., 0] < 0).any():
            raise ValueError(f"the graph has no path of frame_count={frame_count} frames")
        return Sample(sample_frames(self.emission, states, generator), states)

    def _run_lattice(
        self, function: Callable, frames: ArrayLike, lengths: ArrayLike, **options: Any
    ) -> tuple[Any, Batch]:
        batch = read_batch(frames, lengths, get_frame_shape(self.emission), self.logits)
        transitions, initial, final = self.get_log_weights()
        emissions = self.emission(batch.mask_padding())
        return function(emissions, transitions, initial, final=final, lengths=batch.lengths, **options), batch

    def initialize(self, sequences: ArrayLike, variance_floor: float = 0.01, seed: int = 0) -> None:
        """Set the starting point of Baum-Welch from `sequences`, in any form that needs no lengths.

        Frames are assigned to states by a uniform segmentation, or by clustering if the graph is not left-to-right.
        A `GaussianMixture` then runs k-means on each state's.
        `variance_floor` is a fraction of the variance of all frames.
        """
        self._initialize_parameters(self._build_training_batches(sequences, None, 1), variance_floor, seed)

    @torch.no_grad()
    def _initialize_parameters(self, batches: Batches, variance_floor: float, seed: int) -> None:
        self.logits.zero_()
        if is_left_to_right := graphs.is_left_to_right(self.allowed):
            mean_length = float(torch.cat([lengths for _, lengths in batches]).double().mean())
            self.logits.fill_diagonal_(math.log(max(mean_length / self.states - 1, 0.1)))
        graph = self.get_log_weights() if is_left_to_right else None
        initialize_emission(require_trainable(self.emission), batches, graph, variance_floor, seed)

    def build_batches(self, sequences: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `sequences`, each (frame_count, dim), as arguments of `compute_statistics` of bounded size."""
        dtype = torch.long if require_trainable(self.emission).dim is None else self.logits.dtype
        score_count = self.states * getattr(self.emission, "mixtures", 1)
        max_frame_count = min(MAX_BATCH_SCORE_COUNT // score_count, MAX_BATCH_FRAME_COUNT)
        max_frame_count *= 1 if self.logits.is_cpu else 16
        batch: list[Tensor] = []
        lengths: list[int] = []
        frame_count = 0
        for sequence in [*sorted(sequences, key=lambda sequence: sequence.shape[0]), None]:
            if batch and (sequence is None or frame_count + sequence.shape[0] > max_frame_count):
                values = torch.cat(batch).detach().to(self.logits.device, dtype, non_blocking=self.logits.is_cuda)
                yield values, torch.tensor(lengths, device="cpu")
                batch, lengths, frame_count = [], [], 0
            if sequence is not None:
                batch.append(sequence)
                lengths.append(sequence.shape[0])
                frame_count += lengths[-1]

    def _build_training_batches(self, frames: ArrayLike, lengths: ArrayLike, min_frame_count: int) -> Batches:
        sequences = read_sequences(frames, lengths, get_frame_shape(require_trainable(self.emission)), self.logits)
        batches = list(self.build_batches(sequence for sequence in sequences if sequence.shape[0] >= min_frame_count))
        if not batches:
            raise ValueError(f"no sequence has the {min_frame_count} frames that the graph needs")
        return batches

    @torch.no_grad()
    def compute_statistics(self, frames: Tensor, lengths: Tensor) -> Statistics:
        """The E step on concatenated `frames` (frame_count, dim), with `lengths` (sequence_count,) on the CPU."""
        emissions, compute_emission_statistics = prepare_statistics(require_trainable(self.emission), frames)
        scores, counts = packed.compute_expected_counts(
            packed.build_lattice(emissions, lengths, self.get_log_weights())
        )
        transition_counts = scores.new_zeros(self.logits.shape)
        transition_counts[:-1, :-1] = counts.transitions[0]
        transition_counts[-1, :-1], transition_counts[:-1, -1] = counts.initial[0], counts.final[0]
        is_impossible = scores.isneginf()
        return Statistics(
            scores.masked_fill(is_impossible, 0).sum(),
            lengths.to(scores.device, non_blocking=scores.is_cuda).masked_fill(is_impossible, 0).sum(),
            transition_counts,
            compute_emission_statistics(counts.emissions),
        )

    def accumulate_statistics(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Statistics:
        """Return the summed statistics of `batches` from `build_batches`; zeros if there are none."""
        total = None
        for batch in batches:
            statistics = self.compute_statistics(*batch)
            total = statistics if total is None else Statistics(*map(torch.add, total, statistics))
        if total is not None:
            return total
        dim, no_lengths = require_trainable(self.emission).dim, torch.zeros(0, dtype=torch.long, device="cpu")
        return self.compute_statistics(
            no_lengths.to(self.logits.device) if dim is None else self.logits.new_zeros(0, dim), no_lengths
        )

    @torch.no_grad()
    def update_parameters(self, statistics: Statistics) -> None:
        """The M step. A state with no occupancy keeps its transitions."""
        counts = statistics.transition_counts * self.allowed
        totals = counts.sum(1, keepdim=True)
        logits = (counts / totals).clamp(min=MIN_TRANSITION_PROBABILITY).log()
        self.logits.copy_(torch.where(totals > 0, logits, self.logits))
        require_trainable(self.emission).update_parameters(statistics.emission)

    def fit(
        self,
        frames: ArrayLike,
        lengths: ArrayLike = None,
        *,
        passes: int = 20,
        tolerance: float = 1e-3,
        initialize: bool = True,
        variance_floor: float = 0.01,
        seed: int = 0,
    ) -> list[float]:
        """Run Baum-Welch, and return the log-likelihood per frame before each pass. Sequences with no path are skipped.

        Args:
            frames: one sequence or concatenated ones (frame_count, dim), a padded batch, or a list of sequences.
            lengths: (sequence_count,) frame counts, for concatenated or padded sequences.
            passes: the maximum number of passes.
            tolerance: stop once a pass gains less than this many nats per frame.
            initialize: whether to start from `initialize`, with `variance_floor` and `seed`, or the current parameters.
        """
        batches = self._build_training_batches(frames, lengths, self.get_min_frame_count())
        if not all(values.sum().isfinite() for values, _ in batches):
            raise ValueError("frames must be finite, got NaN or infinity")
        if initialize:
            self._initialize_parameters(batches, variance_floor, seed)
        history: list[float] = []
        while len(history) < passes and not has_converged(history, tolerance):
            statistics = self.accumulate_statistics(batches)
            mean = float(statistics.log_likelihood / statistics.frame_count)  # the only value read from the device
            if math.isnan(mean):
                cause = "the emission's scores hold NaN" if statistics.frame_count else "no sequence has a legal path"
                raise ValueError(f"Baum-Welch cannot run pass {len(history) + 1}: {cause}")
            history.append(mean)
            self.update_parameters(statistics)
        return history


def stack_log_weights(hmms: Iterable[HMM]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `get_log_weights` of `hmms`, which have one state count, each stacked along a first axis."""
    logits, allowed = zip(*((hmm.logits, hmm.allowed) for hmm in hmms), strict=True)
    return graphs.compute_log_weights(torch.stack(logits), torch.stack(allowed))


def has_converged(history: Sequence[float], tolerance: float) -> bool:
    """Whether the last two log-likelihoods in `history` differ by less than `tolerance`."""
    return len(history) > 1 and abs(history[-1] - history[-2]) < tolerance
