"""Forced alignment: the best path through the models of a known sequence of labels."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gender_torch.hmm import graphs, lattice
from gender_torch.hmm.emissions import get_frame_shape
from gender_torch.hmm.inputs import read_batch
from gender_torch.hmm.model import HMM
from gender_torch.hmm.parameters import ArrayLike
from gender_torch.tensors.packing import get_start_rows

MAX_STATE_COUNT, MAX_SCORE_COUNT = 4096, 1 << 29  # in the lattice of one sequence


class ForcedAlignment(NamedTuple):
    """If the labels have no path of the sequence's length, `score` is −inf and all indices are −1."""

    score: Tensor  # ()
    label_indices: Tensor  # (frame_count,): each frame's index in the sequence of labels
    states: Tensor  # (frame_count,): each frame's state in its label's model
    boundaries: Tensor  # (label_count + 1,): label i has the frames from boundaries[i] up to boundaries[i + 1]


@torch.no_grad()
def force_align(
    models: Mapping[Any, HMM], frames: ArrayLike, labels: Sequence, lengths: ArrayLike = None
) -> ForcedAlignment | list[ForcedAlignment]:
    """Return the Viterbi alignment of `frames` to `HMM.concatenate(models[label] for label in labels)`.

    Args:
        models: the HMM of each label.
        frames: one sequence, or with `lengths` a batch in any form that `HMM`'s methods take.
        labels: the keys of `models` in their order in time; for a batch, such a sequence for each of its members.
        lengths: as in `HMM`'s methods.

    A batch gives a list, with an alignment for each sequence.
    """
    if not models:
        raise ValueError("models must hold an HMM for each label, got none")
    first_model = next(iter(models.values()))
    batch = read_batch(frames, lengths, get_frame_shape(first_model.emission), first_model.logits)
    sequences, labels = batch.to_list(), _convert_labels(labels)
    if not batch.batch_shape and batch.lengths is None:
        return _align_sequence(models, sequences[0], labels)
    if len(labels) != len(sequences) or not all(hasattr(row, "__len__") for row in labels):
        raise ValueError(f"labels must hold a sequence of labels for each of the {len(sequences)} sequences of frames")
    return [_align_sequence(models, x, _convert_labels(row)) for x, row in zip(sequences, labels, strict=True)]


def _convert_labels(labels: Any) -> Sequence:
    return labels.tolist() if hasattr(labels, "tolist") else labels


def _align_sequence(models: Mapping[Any, HMM], frames: Tensor, labels: Sequence) -> ForcedAlignment:
    if not labels:
        raise ValueError("labels must hold at least one label for each sequence")
    for label in labels:
        if not isinstance(label, Hashable) or label not in models:
            raise ValueError(f"models has no HMM for the label {label!r}")
    state_counts = torch.tensor([models[label].states for label in labels], device=frames.device)
    if (state_count := int(state_counts.sum())) > MAX_STATE_COUNT or state_count * len(frames) > MAX_SCORE_COUNT:
        raise ValueError(
            f"{state_count} states and {len(frames)} frames exceed the limit of {MAX_STATE_COUNT} states or of "
            f"{MAX_SCORE_COUNT} frames × states; align shorter segments"
        )
    used_models = {label: models[label] for label in labels}
    scores = {label: model.emission(frames) for label, model in used_models.items()}
    tables = {label: model.get_exiting_table() for label, model in used_models.items()}
    table = graphs.concatenate_tables([tables[label] for label in labels])
    emissions = torch.cat([scores[label] for label in labels], 1)
    score, path = lattice.viterbi(emissions, table[:-1, :-1], table[-1, :-1], final=table[:-1, -1])
    if not score.isfinite():
        return ForcedAlignment(score, path, path.clone(), path.new_full((len(labels) + 1,), -1))
    label_indices = torch.repeat_interleave(state_counts)[path]
    boundaries = torch.searchsorted(label_indices, torch.arange(len(labels) + 1, device=path.device))
    return ForcedAlignment(score, label_indices, path - get_start_rows(state_counts)[label_indices], boundaries)
