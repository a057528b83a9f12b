"""Maximum mutual information (MMI) training of the Gaussians and transitions."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gender_torch.models.classifier import SequenceClassifier
from gender_torch.tensors.packing import PackedSequences
from gender_torch.training.config import MMIConfig
from gender_torch.training.context import RunContext
from gender_torch.training.dataset import LabelledClips
from gender_torch.training.trainers.gradient_descent import GradientDescentStage

MAX_CROP_FRAME_COUNT = 600


def train_mmi(
    model: SequenceClassifier, clips: LabelledClips, config: MMIConfig, context: RunContext, stage: str
) -> None:
    """Train `model` on crops of `clips`, minimizing the cross-entropy of the classes' log-likelihoods per frame.

    Log-likelihoods of whole clips would saturate the softmax from the first step. With more classes than crops in a
    batch, each step samples that many classes, which compete only with each other.
    """
    generator, device = torch.Generator(), context.group.device
    class_clips = [list(clips[label].values()) for label in model.labels]
    mixtures = [hmm.mixture for hmm in model.hmms]
    floors = [torch.minimum(mixture.variance_floor.log(), mixture.log_variances.detach()) for mixture in mixtures]
    deviations = [mixture.log_variances.detach().mean((0, 1)).div(2).exp() for mixture in mixtures]
    previous_means = [mixture.means.detach().clone() for mixture in mixtures]

    def compute_loss() -> Tensor:
        crops, class_indices = [], []
        classifier, selected = model, list(range(len(class_clips)))
        if len(selected) > config.batch:
            selected = torch.randperm(len(selected), generator=generator)[: config.batch].tolist()
            classifier = SequenceClassifier(model.config, model.features, [model.hmms[index] for index in selected])
        for class_index, candidates in enumerate(class_clips[index] for index in selected):
            crop_count = max(1, config.batch // len(class_clips)) if candidates else 0
            for clip_fraction, start_fraction in torch.rand(crop_count, 2, generator=generator).tolist():
                clip = candidates[int(clip_fraction * len(candidates))]
                start = int(start_fraction * max(0, len(clip) - MAX_CROP_FRAME_COUNT))
                crops.append(clip[start : start + MAX_CROP_FRAME_COUNT])
                class_indices.append(class_index)
        for mixture, means in zip(mixtures, previous_means, strict=True):
            means.copy_(mixture.means.detach())
        if not crops:  # this rank's shard is empty
            return mixtures[0].means.sum() * 0
        values, lengths = PackedSequences.from_list(crops)
        emissions = classifier.compute_emissions(values.to(device), lengths)
        scores = classifier.score_sequences(emissions, lengths, "forward")
        return cross_entropy(scores / lengths.to(device)[:, None], torch.tensor(class_indices, device=device))

    @torch.no_grad()
    def constrain_update() -> None:
        """Scale each mean's update, which Adam normalizes, by its standard deviation. Apply the variance floor."""
        for mixture, floor, deviation, means in zip(mixtures, floors, deviations, previous_means, strict=True):
            mixture.means.copy_(means.lerp(mixture.means, deviation))
            mixture.log_variances.clamp_(min=floor)

    # The off-diagonal factors of full covariances keep their Baum-Welch estimates.
    weights = [value for name, value in model.hmms.named_parameters() if value.requires_grad and "shear" not in name]
    optimizers = [torch.optim.Adam(weights, config.rate)]
    GradientDescentStage(
        model.hmms, compute_loss, generator, optimizers, config.steps, context, stage, constrain_update
    ).run_stage()
