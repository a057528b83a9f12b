"""Trains the packaged model's refiner, which begins as a pruned copy of Whisper's first two encoder layers."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import torch
from torch import nn
from tqdm import trange

from gender_torch import LABELS
from gender_torch.corpora import Utterance, read_utterance
from gender_torch.features.mel import LogMel
from gender_torch.models.config import RefinerConfig
from gender_torch.models.refiner import PATCH_FRAME_COUNT, RefinerNetwork
from gender_torch.training.augmentation.batches import VoiceBatches
from gender_torch.training.augmentation.crops import gather_frame_values
from gender_torch.training.augmentation.sampler import BatchRandomSampler
from gender_torch.training.augmentation.sounds import SoundSampler
from gender_torch.training.config import DetectorTrainerConfig, HybridTrainerConfig
from gender_torch.training.trainers.detector import build_sound_sampler
from gender_torch.training.trainers.hybrid import compute_class_loss
from gender_torch.training.whisper_checkpoints import load_whisper_encoder
from recipes.pruning import PatchBatch, convert_encoder, fit_head, prune_network

CROP_STEP_COUNTS, BATCH_STEP_COUNT = (8, 12, 20, 32), 512  # the batches take these crop lengths in turn
VOICE_SETTINGS = {"natural_fraction": 0.4, "flipped_fraction": 0.15, "raised_fraction": 0.5, "reuse": 2}
# Of the crops, whose first or last part is another voice, so that a logit describes its own step.
SPLICED_FRACTION = 0.2
HEAD_BATCH_COUNT, PRUNING_BATCH_COUNT, CONVERSION_CLIP_COUNT = 240, 60, 300
LEARNING_RATE, WARMUP_STEP_COUNT = 3e-5, 50  # a higher rate loses what Whisper knows about voices outside the corpus


def generate_patches(config: RefinerConfig, voices: VoiceBatches, sounds: SoundSampler) -> Iterator[PatchBatch]:
    """Endlessly yield augmented crops of `voices`, whose features are `config.features`."""
    frame_count = config.step_frame_count
    streams = [
        voices.generate_batches(
            HybridTrainerConfig(batch=BATCH_STEP_COUNT // count, crop_frames=frame_count * count, **VOICE_SETTINGS),
            sounds,
        )
        for count in CROP_STEP_COUNTS
    ]
    for values, lengths, batch in map(next, cycle(streams)):
        patches = values.view(len(lengths), -1, frame_count, values.shape[1])[:, :, :PATCH_FRAME_COUNT]
        is_active = gather_frame_values(voices.crops.is_active, batch.rows)[:, PATCH_FRAME_COUNT // 2 :: frame_count]
        sampler, times = BatchRandomSampler(voices.generator, len(lengths)), torch.linspace(0, 1, patches.shape[1])
        times = torch.where(sampler.sample_bernoulli(0.5), times, 1 - times)
        is_spliced = sampler.sample_bernoulli(SPLICED_FRACTION) & (times > sampler.sample_uniform(0.5, 1))
        weights = (is_active + 1e-3) * ~is_spliced
        patches = torch.where(is_spliced[..., None, None], patches.roll(1, 0), patches)
        yield PatchBatch(patches, weights / weights.sum(1, keepdim=True), batch.class_indices)


def train_refiner(
    config: RefinerConfig,
    utterances: Sequence[Utterance],
    sound_directory: Path,
    step_count: int,
    duration_exponent: float,
) -> RefinerNetwork:
    """Return a network with float weights. `sound_directory` has the subdirectories `music` and `noise`.

    `duration_exponent` is as in `HybridTrainerConfig`.
    """
    features, generator = LogMel(**vars(config.features)), torch.Generator().manual_seed(0)
    clips = [torch.from_numpy(read_utterance(utterance, features.sample_rate).samples) for utterance in utterances]
    class_indices = [LABELS.index(utterance.reference_label) for utterance in utterances]
    speakers = [utterance.speaker_key for utterance in utterances]
    voices = VoiceBatches(features, clips, class_indices, speakers, generator, duration_exponent=duration_exponent)
    sound_config = DetectorTrainerConfig(music=str(sound_directory / "music"), noise=str(sound_directory / "noise"))
    sounds = build_sound_sampler(sound_config, voices)
    batches, stride = generate_patches(config, voices, sounds), -(-len(clips) // CONVERSION_CLIP_COUNT)
    network = convert_encoder(load_whisper_encoder(), config, clips[::stride])
    head_batches = list(islice(batches, min(HEAD_BATCH_COUNT, step_count)))
    fit_head(network, head_batches)
    network = prune_network(network, config, head_batches[:PRUNING_BATCH_COUNT])
    fit_head(network, head_batches)
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.98), fused=True)
    for step, batch in zip(trange(step_count, desc="refiner", mininterval=10), batches, strict=False):
        logits = network.head(batch.compute_embeddings(network))
        compute_class_loss(torch.cat([logits, torch.zeros_like(logits)], 1), batch.class_indices).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / WARMUP_STEP_COUNT, 1 - step / step_count)
        optimizer.step()
        optimizer.zero_grad()
    return network
