"""Training of the hybrid recognizer, through its lattice, and of its speech detector, on augmented batches."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gender_torch import LABELS
from gender_torch.corpora import Utterance
from gender_torch.errors import InputError
from gender_torch.features.mel import LogMel
from gender_torch.models.classifier import SequenceClassifier
from gender_torch.models.encoder import BandConvolution
from gender_torch.tensors.packing import copy_to_device
from gender_torch.training.augmentation.batches import VoiceBatches
from gender_torch.training.config import DetectorTrainerConfig, ExperimentConfig, HybridTrainerConfig
from gender_torch.training.context import RunContext
from gender_torch.training.dataset import LabelledClips
from gender_torch.training.trainers.detector import build_detector_loss, build_sound_sampler
from gender_torch.training.trainers.gradient_descent import GradientDescentStage
from gender_torch.training.trainers.muon import Muon

FINE_TUNING_RATE_FACTOR = 0.1  # applies with `model.init`
WEIGHT_DECAY = 0.1
LABEL_NOISE_RATE = 0.04  # assumed fraction of labels that are drawn at random, which bounds the loss of one crop
FLIPPED_PROBABILITY = 0.95  # the soft label of a voice that was shifted to the other gender
LABEL_SMOOTHING = 0.04  # augmentation can make a voice inconsistent with its label


def train_hybrid(
    model: SequenceClassifier,
    clips: LabelledClips,
    utterances: Sequence[Utterance],
    config: ExperimentConfig,
    context: RunContext,
    stage_prefix: str,
) -> None:
    """Train `model` on `clips`, this rank's waveforms (sample_count,), whose keys are indices of `utterances`."""
    features, schedule, generator = model.features, config.optimization, torch.Generator(context.group.device)
    assert isinstance(schedule, HybridTrainerConfig)
    if not isinstance(features, LogMel):
        raise InputError("model=hybrid needs features=mel")
    examples = [
        (waveform, class_index, utterances[index])
        for class_index, label in enumerate(model.labels)
        for index, waveform in clips[label].items()
    ]
    if not all(context.group.gather_lists([bool(examples)])):
        raise InputError(f"{config.data.path}: fewer usable recordings than processes")
    waveforms, class_indices, used_utterances = zip(*examples, strict=True)
    speakers = [utterance.speaker_key for utterance in used_utterances]
    has_genders, exponent = model.labels == LABELS, schedule.duration_exponent
    voices = VoiceBatches(
        features, waveforms, class_indices, speakers, generator.manual_seed(context.seed), has_genders, exponent
    )
    p_female = None
    if column := schedule.soft_labels:
        if not has_genders:
            raise InputError(f"model.soft_labels={column} needs the labels female and male")
        probabilities = [read_probability(used_utterances[index], column) for index in voices.source_indices]
        p_female = torch.tensor(probabilities, device=generator.device)

    def train_module(stage: str, module: nn.Module, compute_loss: Callable[[], Tensor], step_count: int) -> None:
        optimizers = build_optimizers(module, schedule.rate * (FINE_TUNING_RATE_FACTOR if schedule.init else 1))
        GradientDescentStage(
            module, compute_loss, generator, optimizers, step_count, context, stage_prefix + stage
        ).run_stage()

    sounds, detector = None, model.detector
    if isinstance(config.detector, DetectorTrainerConfig):
        sounds = build_sound_sampler(config.detector, voices)
        if detector is not None and config.detector.steps:
            train_module(
                "detector",
                detector,
                build_detector_loss(detector, config.detector, voices, sounds),
                config.detector.steps,
            )
        if detector is not None and not detector.kind_count:  # a run of format 1 had no sounds under its voices
            sounds = None
    batches = voices.generate_batches(schedule, sounds)

    def compute_loss() -> Tensor:
        values, lengths, batch = next(batches)
        logits = compute_class_logits(model, values, lengths)
        if p_female is None:
            return compute_class_loss(logits, batch.class_indices)
        is_flipped = batch.class_indices != voices.class_indices[batch.clip_indices]
        flipped_targets = torch.where(batch.class_indices == 0, FLIPPED_PROBABILITY, 1 - FLIPPED_PROBABILITY)
        targets = torch.where(is_flipped, flipped_targets, p_female[batch.clip_indices])
        return F.binary_cross_entropy_with_logits((logits[:, 0] - logits[:, 1]).float(), targets)

    trainable = nn.ModuleDict({"encoder": model.encoder, "hmms": model.hmms})  # type: ignore[dict-item]
    train_module("hybrid", trainable, compute_loss, schedule.steps)


def read_probability(utterance: Utterance, column: str) -> float:
    """Return the cell of `utterance` in `column`. Raise `InputError` unless it is a number from 0 to 1."""
    cell = utterance.get_column(column)
    with suppress(ValueError):
        if 0 <= (probability := float(cell or "")) <= 1:
            return probability
    raise InputError(f"{utterance.name}: model.soft_labels={column} must be a number from 0 to 1, got {cell!r}")


def compute_class_logits(model: SequenceClassifier, values: Tensor, lengths: Tensor) -> Tensor:
    """Return the log-likelihoods per frame (crop_count, class_count) of the packed `values` of crops with `lengths`."""
    scores = model.score_sequences(model.compute_emissions(values, lengths), lengths, "forward")
    return scores / copy_to_device(lengths, scores.device)[:, None]


def compute_class_loss(logits: Tensor, class_indices: Tensor) -> Tensor:
    """Return the cross-entropy of `logits` (crop_count, class_count), given that some `class_indices` are wrong."""
    noisy_posteriors = logits.softmax(1) * (1 - LABEL_NOISE_RATE) + LABEL_NOISE_RATE / logits.shape[1]
    return F.cross_entropy(noisy_posteriors.log(), class_indices, label_smoothing=LABEL_SMOOTHING)


def build_optimizers(module: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    """Return Muon for the hidden weight matrices of `module` and Adam for its other parameters, both with `rate`."""
    matrices = [layer.weight for layer in module.modules() if isinstance(layer, BandConvolution)]
    other_weights = [weight for weight in module.parameters() if not any(weight is matrix for matrix in matrices)]
    return [
        Muon(matrices, rate, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(other_weights, rate, fused=True),
    ]
