"""Transition graphs as tables (state_count + 1, state_count + 1), with [i, j] for i → j.

The last state does not emit: its row holds the entry transitions, and its column the exit transitions. In a graph with
no exit transition, a sequence may end in any state.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gender_torch.hmm.parameters import ArrayLike, convert_to_tensor

GRAPHS = ("left_to_right", "ergodic")
ERGODIC_EXIT_PROBABILITY = 0.01  # from each state of a graph with no exit, where one is required


def build_transition_mask(graph: str | ArrayLike, state_count: int) -> Tensor:
    """Return the boolean table of the transitions that `graph`, an argument of `HMM`, allows."""
    expectation = (
        f"graph must be {', '.join(GRAPHS)}, or a boolean mask ({state_count}, {state_count}), or one with an entry "
        f"row and an exit column ({state_count + 1}, {state_count + 1})"
    )
    if isinstance(graph, str):
        if graph not in GRAPHS:
            raise ValueError(f"{expectation}, got {graph!r}")
        mask = torch.ones(state_count, state_count, dtype=torch.bool)
        return _add_boundaries(mask.triu().tril(1) if graph == "left_to_right" else mask, graph == "left_to_right")
    mask = convert_to_tensor(graph).clone()
    if mask.dtype != torch.bool or mask.shape not in ((state_count,) * 2, (state_count + 1,) * 2):
        raise ValueError(f"{expectation}, got {mask.dtype} of shape {tuple(mask.shape)}")
    if len(mask) == state_count:
        mask = _add_boundaries(mask, not mask.tril(-1).any())
    if mask[-1, -1] or not mask[-1].any():
        raise ValueError("the last row of graph must allow an entry state, and no transition from entry to exit")
    if dead_end_indices := (~mask.any(1)).nonzero().flatten().tolist():
        raise ValueError(f"graph allows no transition out of state {dead_end_indices[0]}")
    return mask


def _add_boundaries(mask: Tensor, is_left_to_right: bool) -> Tensor:
    """Enter at the states with no predecessor and exit from those with no successor, or else start and end anywhere."""
    table = torch.nn.functional.pad(mask, (0, 1, 0, 1))
    if is_left_to_right:
        table[-1, :-1], table[:-1, -1] = ~mask.triu(1).any(0), ~mask.triu(1).any(1)
    else:
        table[-1, :-1] = True
    return table


def is_left_to_right(allowed: Tensor) -> bool:
    """Whether the boolean table `allowed` orders its states in time. One state with no exit counts as ergodic."""
    return not allowed[:-1, :-1].tril(-1).any() and (len(allowed) > 2 or bool(allowed[:, -1].any()))


def compute_min_frame_count(allowed: Tensor) -> int:
    """Return the length of the shortest path through the boolean table `allowed`."""
    is_reached, is_exit = allowed[-1, :-1], allowed[:-1, -1] | ~allowed[:, -1].any()
    for frame_count in range(1, len(is_exit)):
        if (is_reached & is_exit).any():
            return frame_count
        is_reached = allowed[:-1, :-1][is_reached].any(0)
    return len(is_exit)


def compute_log_table(logits: Tensor, allowed: Tensor) -> Tensor:
    """Return the log probabilities of tables (..., state_count + 1, state_count + 1)."""
    return logits.where(allowed, -math.inf).log_softmax(-1)


def compute_log_weights(logits: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log transitions (..., state_count, state_count), initial and final weights (..., state_count)."""
    table = compute_log_table(logits, allowed)
    final = table[..., :-1, -1].where(allowed[..., -1].any(-1, keepdim=True), 0)
    return table[..., :-1, :-1], table[..., -1, :-1], final


def ensure_exit(table: Tensor) -> Tensor:
    """Return the log probabilities `table`, with `ERGODIC_EXIT_PROBABILITY` in every state if it has no exit."""
    if table[:, -1].isfinite().any():
        return table
    table = table.clone()
    table[:-1, :-1] += math.log1p(-ERGODIC_EXIT_PROBABILITY)
    table[:-1, -1] = math.log(ERGODIC_EXIT_PROBABILITY)
    return table


def concatenate_tables(tables: Sequence[Tensor]) -> Tensor:
    """Return the log probabilities of the graph that passes through `tables`, each with an exit, in order."""
    size = sum(len(table) - 1 for table in tables) + 1
    joined = tables[0].new_full((size, size), -math.inf)
    sources, exits, start = slice(-1, None), tables[0].new_zeros(1, 1), 0
    for table in tables:
        states = slice(start, start + len(table) - 1)
        joined[sources, states], joined[states, states] = exits + table[-1, :-1], table[:-1, :-1]
        sources, exits, start = states, table[:-1, -1:], states.stop
    joined[sources, -1:] = exits
    return joined
