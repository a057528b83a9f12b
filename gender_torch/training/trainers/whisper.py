"""Fits the projection of `features=whisper` by regularized linear discriminant analysis."""

from dataclasses import replace

import torch
from torch import Tensor

from gender_torch.features.config import WhisperConfig
from gender_torch.features.whisper import Whisper, find_loud_frames
from gender_torch.models.classifier import SequenceClassifier
from gender_torch.tensors.packing import batch_by_size
from gender_torch.training.dataset import LabelledClips, TrainingSet
from gender_torch.training.distributed import ProcessGroup
from gender_torch.training.whisper_checkpoints import load_whisper_encoder, read_encoder_config

MAX_DIM = 64
SEGMENT_SECONDS = 0.5  # of loud frames, whose mean is one example
BATCH_ROW_COUNT = 1024
MIN_RELATIVE_VARIANCE = 1e-4  # within a class, of the total; a class may have a single example


def complete_config(config: WhisperConfig, class_count: int) -> WhisperConfig:
    """Return `config` with the shape of its checkpoint, and one direction fewer than `class_count`, up to `MAX_DIM`."""
    encoder = read_encoder_config(config.checkpoint, config.layers)
    return replace(config, encoder=encoder, dim=min(class_count - 1, MAX_DIM, config.layers * encoder.width))


@torch.no_grad()
def fit_features(model: SequenceClassifier, dataset: TrainingSet, group: ProcessGroup) -> LabelledClips:
    """Set the weights of `model.features`, and return the features (frame_count, dim) of this rank's recordings."""
    features = model.features
    assert isinstance(features, Whisper)
    config = features.config
    features.layers.encoder.load_state_dict(load_whisper_encoder(config.checkpoint, config.layers).state_dict())
    clips = dataset.load_features(model, features.layers)
    moments = map(group.reduce_sum, _accumulate_moments(features, clips))
    weight, bias = compute_discriminants(*moments, dim=config.dim, regularization=config.regularization)
    features.projection.load_state_dict({"weight": weight, "bias": bias})
    return {
        label: {index: features.project_layers(values.to(group.device)).cpu() for index, values in class_clips.items()}
        for label, class_clips in clips.items()
    }


def compute_discriminants(
    counts: Tensor, sums: Tensor, products: Tensor, *, dim: int, regularization: float
) -> tuple[Tensor, Tensor]:
    """Return the weight (dim, input_dim) and bias (dim,) of the directions that best separate the class means.

    Args:
        counts: (class_count,) the number of examples in each class.
        sums: (class_count, input_dim) their sums.
        products: (input_dim, input_dim) the sum of the outer products of all examples.
        dim: The number of directions. Each has unit variance under the regularized within-class covariance.
        regularization: The weight of that covariance's diagonal, as a number of examples.
    """
    count, means = counts.sum(), sums / counts[:, None]
    covariance = (products - sums.T @ means) / count
    total_variances = products.diagonal() / count - (sums.sum(0) / count).square()
    variances = covariance.diagonal().maximum(MIN_RELATIVE_VARIANCE * total_variances).clamp(min=1e-12)
    factor = torch.linalg.cholesky(covariance.lerp(variances.diag(), regularization / (regularization + count)))
    center = means.mean(0)
    whitened_means = torch.linalg.solve_triangular(factor, (means - center).T, upper=False)
    axes = torch.linalg.svd(whitened_means, full_matrices=False).U[:, :dim]
    weight = torch.linalg.solve_triangular(factor.T, axes, upper=True).T
    # The signs of singular vectors depend on rounding, and a resumed run must find the same ones.
    weight = weight * weight.gather(1, weight.abs().argmax(1, keepdim=True)).sign()
    return weight, -weight @ center


def _accumulate_moments(features: Whisper, clips: LabelledClips) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first three arguments of `compute_discriminants` for the segments of `clips`, in float64."""
    input_dim, frames_per_segment = features.projection.in_features, SEGMENT_SECONDS * features.frame_rate
    counts = features.projection.weight.new_zeros(len(clips), dtype=torch.float64)
    sums, products = counts.new_zeros(len(clips), input_dim), counts.new_zeros(input_dim, input_dim)
    examples = (
        (class_index, segment.mean(0))
        for class_index, class_clips in enumerate(clips.values())
        for frames in (values[find_loud_frames(values), :-1] for values in class_clips.values())
        for segment in frames.tensor_split(max(1, round(len(frames) / frames_per_segment)))
    )
    for batch in batch_by_size(examples, lambda _: 1, BATCH_ROW_COUNT):
        class_indices = torch.tensor([class_index for class_index, _ in batch], device=counts.device)
        rows = torch.stack([row for _, row in batch]).to(counts)
        counts += torch.bincount(class_indices, minlength=len(clips))
        sums.index_add_(0, class_indices, rows)
        products.addmm_(rows.T, rows)
    return counts, sums, products
