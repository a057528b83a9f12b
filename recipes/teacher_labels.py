"""Teachers that are linear in Whisper's first encoder layers: labels for telephone calls, and soft labels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from gender_torch import LABELS, audio
from gender_torch.features.config import WhisperLayersConfig
from gender_torch.features.whisper import WhisperLayers
from gender_torch.features.whisper_encoder import HOP, MAX_FRAME_COUNT, SAMPLE_RATE
from gender_torch.training.augmentation.environment import apply_gsm_codec
from gender_torch.training.whisper_checkpoints import load_whisper_encoder
from recipes.pruning import fit_discriminant

SPEAKERS_PER_LABEL, MAX_SECONDS, WEIGHT_DECAY = 350, 4, 0.003
MIN_PROBABILITY, MIN_AGREEMENT = 0.85, 0.8  # of a speaker's label: its mean probability, and the clips that have it
LOGIT_SCALE = 0.3  # of the discriminant analysis, whose own logits are overconfident
Row = dict[str, str]  # of a manifest


def label_speakers(labelled_rows: Sequence[Row], unlabelled_rows: Sequence[Row]) -> dict[str, str]:
    """Return the label of each speaker of `unlabelled_rows` about whom the teacher is confident."""
    layers = WhisperLayers(WhisperLayersConfig())
    layers.encoder = load_whisper_encoder()
    rows = []
    for label in LABELS:
        candidates = list({row["speaker"]: row for row in labelled_rows if row["gender"] == label}.values())
        order = torch.randperm(len(candidates), generator=torch.Generator().manual_seed(0))
        rows += [candidates[index] for index in order[:SPEAKERS_PER_LABEL]]
    inputs = torch.stack([_embed_clip(layers, row["path"], is_coded=True) for row in rows])
    mean, deviation = inputs.mean(0), inputs.std(0)
    probe = _fit_probe((inputs - mean) / deviation, torch.tensor([float(LABELS.index(row["gender"])) for row in rows]))

    labels = {}
    for speaker in sorted({row["speaker"] for row in unlabelled_rows}):
        paths = [row["path"] for row in unlabelled_rows if row["speaker"] == speaker]
        inputs = torch.stack([_embed_clip(layers, path, is_coded=False) for path in paths])
        second_probabilities = probe((inputs - mean) / deviation)[:, 0].sigmoid()
        for label, probabilities in zip(LABELS, (1 - second_probabilities, second_probabilities), strict=True):
            if probabilities.mean() >= MIN_PROBABILITY and (probabilities > 0.5).float().mean() >= MIN_AGREEMENT:
                labels[speaker] = label
    return labels


@torch.no_grad()
def compute_soft_labels(rows: Sequence[Row]) -> list[float]:
    """Return each row's probability of female, by discriminant analysis of the second layer's output on `rows`."""
    encoder, embeddings = load_whisper_encoder(), []
    for row in rows:
        clip = torch.from_numpy(audio.read(row["path"], SAMPLE_RATE).samples)[: MAX_FRAME_COUNT * HOP]
        outputs = encoder(0.5 * clip[None] / clip.abs().max())[0][0, :, 1]
        powers = clip[: len(outputs) * HOP].view(-1, HOP).square().mean(1)
        embeddings.append(_average_loud_frames(outputs - encoder.embed_positions.weight[: len(outputs)], powers))
    inputs, is_female = torch.stack(embeddings), torch.tensor([row["gender"] == LABELS[0] for row in rows])
    weight, bias = fit_discriminant(inputs, is_female)
    return (LOGIT_SCALE * (inputs @ weight + bias)).sigmoid().tolist()


def _average_loud_frames(values: Tensor, powers: Tensor) -> Tensor:
    return values[powers >= powers.median()].mean(0)


@torch.no_grad()
def _embed_clip(layers: WhisperLayers, path: str, is_coded: bool) -> Tensor:
    clip = torch.from_numpy(audio.read(path, layers.sample_rate).samples)[: MAX_SECONDS * layers.sample_rate]
    values = layers.packed([apply_gsm_codec(clip, layers.sample_rate) if is_coded else clip]).values
    return _average_loud_frames(values[:, :-1], values[:, -1])


def _fit_probe(inputs: Tensor, targets: Tensor) -> torch.nn.Linear:
    probe = torch.nn.Linear(inputs.shape[1], 1)
    optimizer = torch.optim.LBFGS(probe.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(probe(inputs)[:, 0], targets)
        loss = loss + WEIGHT_DECAY * probe.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return probe.requires_grad_(False)
