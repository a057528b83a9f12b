"""Converts Whisper's first encoder layers to a `RefinerNetwork`, by removing heads and neurons."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gender_torch.features.mel import LogMel
from gender_torch.features.whisper_encoder import FFT_SIZE, MEL_HOP, WhisperEncoder
from gender_torch.models.config import RefinerConfig
from gender_torch.models.refiner import RefinerNetwork

WHISPER_RMS = 0.05
SHRINKAGE, LOGIT_SCALE = 0.05, 0.7  # of the discriminant analysis that initializes the head


class PatchBatch(NamedTuple):
    patches: Tensor  # (crop_count, step_count, PATCH_FRAME_COUNT, band_count)
    weights: Tensor  # (crop_count, step_count), which sum to 1 over a crop's speech
    class_indices: Tensor  # (crop_count,)

    def compute_embeddings(self, network: RefinerNetwork) -> Tensor:
        """Return the weighted mean (crop_count, width) of each crop's last hidden vectors."""
        crop_count, step_count = self.weights.shape
        hidden = network.embed_patches(self.patches.flatten(0, 1), torch.full((crop_count,), step_count))
        return (hidden.unflatten(0, self.weights.shape) * self.weights[..., None]).sum(1)


def fit_linear_map(inputs: Tensor, targets: Tensor, regularization: float) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of the ridge regression of `targets` on `inputs`, both (row_count, any)."""
    centered = inputs - inputs.mean(0)
    products = centered.T @ centered
    products += regularization * products.diag().mean() * torch.eye(len(products))
    weight = torch.linalg.solve(products, centered.T @ targets).T
    return weight, targets.mean(0) - weight @ inputs.mean(0)


@torch.no_grad()
def convert_encoder(encoder: WhisperEncoder, config: RefinerConfig, clips: Sequence[Tensor]) -> RefinerNetwork:
    """Return `encoder`, unpruned. Its input is regressed on `config.features` of `clips`, each (sample_count,)."""
    features, inputs, targets = LogMel(**vars(config.features)), [], []
    for clip in clips:
        samples, is_frame = WHISPER_RMS * clip / clip.square().mean().sqrt(), torch.ones(1, len(clip) // MEL_HOP, 1)
        targets.append(encoder.compute_log_mel(samples[None], is_frame)[0])
        inputs.append(features.packed([F.pad(samples, (FFT_SIZE // 2,) * 2)]).values[: is_frame.shape[1]])
    weight, bias = fit_linear_map(torch.cat(inputs), torch.cat(targets), 1e-3)
    widths = (encoder.config.feed_forward_width,) * len(encoder.layers)
    config = replace(config, head_count=encoder.config.head_count, feed_forward_widths=widths)
    network = RefinerNetwork(config, nn.Linear)
    state = network.state_dict() | encoder.layers.state_dict(prefix="layers.")
    state |= {
        "conv1.weight": torch.einsum("oik,ij->okj", encoder.conv1.weight, weight).flatten(1),
        "conv1.bias": encoder.conv1.bias + encoder.conv1.weight.sum(2) @ bias,
        "conv2.weight": encoder.conv2.weight.mT.flatten(1),
        "conv2.bias": encoder.conv2.bias,
        "positions": encoder.embed_positions.weight[:: config.step_frame_count // 2][: config.window_step_count],
    }
    network.load_state_dict(state)
    return network


def fit_discriminant(inputs: Tensor, is_first: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight (dim,) and bias of the logit of `is_first` (row_count,), given `inputs` (row_count, dim)."""
    deviations = inputs.std(0)
    first, second = inputs[is_first] / deviations, inputs[~is_first] / deviations
    covariance = (first.T.cov() + second.T.cov()) / 2 + SHRINKAGE * torch.eye(len(deviations))
    weight = torch.linalg.solve(covariance, first.mean(0) - second.mean(0))
    return weight / deviations, -(first.mean(0) + second.mean(0)) / 2 @ weight


@torch.no_grad()
def fit_head(network: RefinerNetwork, batches: Sequence[PatchBatch]) -> None:
    """Set `network.head` by discriminant analysis of `batches`."""
    inputs = torch.cat([batch.compute_embeddings(network) for batch in batches])
    weight, bias = fit_discriminant(inputs, torch.cat([batch.class_indices for batch in batches]) == 0)
    network.head.load_state_dict({"weight": LOGIT_SCALE * weight[None], "bias": LOGIT_SCALE * bias[None]})


def prune_network(network: RefinerNetwork, config: RefinerConfig, batches: Sequence[PatchBatch]) -> RefinerNetwork:
    """Return `network` with the shape of `config`.

    It keeps the heads and neurons whose replacement by their mean would change the logits of `batches` most, to first
    order. The layer that reads them is refitted to its previous outputs.
    """
    blocks = []  # the layers that write a block's units, the one that reads them, their count and their width
    for index, neuron_count in enumerate(config.feed_forward_widths):
        attention = f"layers.{index}.self_attn"
        writers = [f"{attention}.{name}_proj" for name in "qkv"]
        blocks.append((writers, f"{attention}.out_proj", config.head_count, config.head_width))
        blocks.append(([f"layers.{index}.fc1"], f"layers.{index}.fc2", neuron_count, 1))
    state = network.state_dict()
    for (writers, reader, count, width), (values, gradients) in zip(
        blocks, _record_inputs(network, [block[1] for block in blocks], batches), strict=True
    ):
        rows = torch.cat([table.flatten(0, 1) for table in values])
        mean = rows.mean(0)
        changes = torch.cat([((x - mean) * gradient).sum(1) for x, gradient in zip(values, gradients, strict=True)])
        units = changes.unflatten(1, (-1, width)).sum(2).square().mean(0).topk(count).indices
        columns = (units[:, None] * width + torch.arange(width)).flatten()
        state |= {name: value[columns] for name, value in state.items() if name.rpartition(".")[0] in writers}
        outputs = F.linear(rows, state[f"{reader}.weight"], state[f"{reader}.bias"])
        state[f"{reader}.weight"], state[f"{reader}.bias"] = fit_linear_map(rows[:, columns], outputs, 1e-2)
    pruned = RefinerNetwork(config, nn.Linear)
    pruned.load_state_dict(state)
    return pruned


def _record_inputs(
    network: RefinerNetwork, names: Sequence[str], batches: Sequence[PatchBatch]
) -> list[tuple[list[Tensor], list[Tensor]]]:
    """Return for each of the layers `names` its input in each of `batches`, and the logits' gradient there."""
    inputs: list[Tensor] = []
    records: list[tuple[list[Tensor], list[Tensor]]] = [([], []) for _ in names]
    hooks = [network.get_submodule(x).register_forward_pre_hook(lambda _, args: inputs.extend(args)) for x in names]
    for batch in batches:
        gradients = torch.autograd.grad(network.head(batch.compute_embeddings(network)).sum(), inputs)
        for record, values, gradient in zip(records, inputs, gradients, strict=True):
            record[0].append(values.detach().unflatten(0, batch.weights.shape))
            record[1].append(gradient.unflatten(0, batch.weights.shape))
        inputs.clear()
    for hook in hooks:
        hook.remove()
    return records
