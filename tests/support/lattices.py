"""Random lattices, and the outputs that every backend must agree on."""

import itertools
import math

import torch

from gender_torch.hmm import HMM, GaussianMixture, log_likelihood, posteriors, viterbi
from gender_torch.ica import Infomax

GRAPHS = ["dense", "left_to_right", "right_to_left", "band", "sparse", "steep"]


def build_random_lattice(graph, batch_size, frame_count, state_count, is_shared=True, dtype=torch.float64):
    """Return emissions, transitions, initial and final weights."""
    generator = torch.Generator().manual_seed(0)

    def sample_normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)

    transitions = sample_normal(*([] if is_shared else [batch_size]), state_count, state_count)
    initial, final = sample_normal(batch_size, state_count), sample_normal(state_count)
    jumps = torch.arange(state_count) - torch.arange(state_count)[:, None]
    if graph == "left_to_right":
        transitions = transitions.masked_fill((jumps < 0) | (jumps > 1), -math.inf)
        initial[:, 1:] = final[:-1] = -math.inf
    elif graph == "right_to_left":
        transitions = transitions.masked_fill((jumps > 0) | (jumps < -1), -math.inf)
    elif graph == "band":
        transitions = transitions.masked_fill(jumps.abs() > 1, -math.inf)
    elif graph == "sparse":
        transitions = transitions.masked_fill((sample_normal(state_count, state_count) > 0) & (jumps != 0), -math.inf)
    elif graph == "steep":
        transitions = transitions * 80
    return 3 * sample_normal(batch_size, frame_count, state_count), transitions, initial, final


def compute_all_outputs(emissions, transitions, initial, final, lengths, backend="auto"):
    """Return the log-likelihoods, posteriors, Viterbi scores and paths, and four gradients of a weighted likelihood."""
    inputs = [x.clone().requires_grad_() for x in (emissions, transitions, initial, final)]
    totals = log_likelihood(*inputs[:3], final=inputs[3], lengths=lengths, backend=backend)
    gradients = torch.autograd.grad(totals, inputs, build_sequence_weights(totals))
    arguments, options = (emissions, transitions, initial), {"final": final, "lengths": lengths, "backend": backend}
    return totals.detach(), posteriors(*arguments, **options), *viterbi(*arguments, **options), *gradients


def build_sequence_weights(like):
    return torch.linspace(-1, 2, len(like), dtype=like.dtype, device=like.device)


def enumerate_all_outputs(emissions, transitions, initial, final, lengths):
    """Return what `compute_all_outputs` must, in float64, by scoring every path."""
    inputs = [x.double().clone().requires_grad_() for x in (emissions, transitions, initial, final)]
    batch_size, frame_count, state_count = emissions.shape
    totals, best_scores = torch.full((2, batch_size), -math.inf, dtype=torch.float64)
    occupancy, best_paths = torch.zeros_like(inputs[0]), torch.full((batch_size, frame_count), -1)
    objective = sum(x[x.isfinite()].sum() * 0 for x in inputs)
    for index, (length, weight) in enumerate(zip(lengths.tolist(), build_sequence_weights(totals), strict=True)):
        if length == 0:
            continue
        paths = torch.tensor(list(itertools.product(range(state_count), repeat=length)))
        graph = inputs[1].expand(batch_size, -1, -1)[index]
        scores = inputs[0][index, torch.arange(length), paths].sum(1) + graph[paths[:, :-1], paths[:, 1:]].sum(1)
        scores = scores + inputs[2][index, paths[:, 0]] + inputs[3][paths[:, -1]]
        paths, scores = paths[scores.isfinite()], scores[scores.isfinite()]
        if len(paths):
            objective, scores = objective + weight * scores.logsumexp(0), scores.detach()
            totals[index], best_scores[index] = scores.logsumexp(0), scores.max()
            best_paths[index, :length] = paths[scores.argmax()]
            one_hot_paths = torch.eye(state_count, dtype=torch.float64)[paths]
            occupancy[index, :length] = torch.einsum("p,ptn->tn", scores.softmax(0), one_hot_paths)
    return totals, occupancy, best_scores, best_paths, *torch.autograd.grad(objective, inputs)


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, check_device=False, check_dtype=False, **tolerances)


def compute_model_outputs(device="cpu"):
    """Return every kind of output of the HMM and ICA modules, which reduced precision would change."""
    torch.manual_seed(0)
    frames, ica, outputs = 5 + torch.randn(2, 1100, 4).to(device), Infomax(4), []
    for covariance in ("diagonal", "full"):
        model = HMM(GaussianMixture(3, 2, 4, covariance), graph="ergodic").to(device)
        outputs += [model.fit(frames, passes=2), model(frames), model.posteriors(frames), model.viterbi(frames)]
    x = frames[0] ** 3
    sources = ica.fit(x, steps=45, block=100)(x)
    return *outputs, sources, ica.log_prob(x), ica.natural_gradient(x), ica.gradient_norm(x)
