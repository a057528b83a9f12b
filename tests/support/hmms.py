"""HMMs with random parameters."""

import torch

from gender_torch.hmm import HMM, Categorical, GaussianMixture


def build_random_hmm(kind="diagonal", graph="ergodic", state_count=3, mixture_size=2, dim=2, seed=0):
    """`kind` is a covariance, or "categorical" for 5 symbols."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        is_categorical = kind == "categorical"
        emission = (
            Categorical(state_count, 5) if is_categorical else GaussianMixture(state_count, mixture_size, dim, kind)
        )
        hmm = HMM(emission, graph=graph)
        for name, parameter in hmm.named_parameters():
            if parameter.requires_grad:
                parameter.normal_(0, 3 if name == "emission.means" else 0.5)
    return hmm


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)
