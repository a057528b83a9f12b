"""The lattice's peers on given emission scores. Each gives, for each task, one call for each of its modes."""

import os
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

Calls = dict[str, list[Callable[[], object]]]

MAX_POMEGRANATE_FRAME_COUNT = 10_000  # it loops over frames in Python, so a longer sequence takes minutes
MAX_GPU_SEQUENTIAL_FRAME_COUNT = 100_000  # a sequential JAX scan launches kernels for each frame


def build_hmmlearn_calls(emissions: Tensor, transitions: Tensor, initial: Tensor) -> Calls:
    from hmmlearn.base import BaseHMM

    class GivenScores(BaseHMM):
        def _compute_log_likelihood(self, scores: np.ndarray) -> np.ndarray:
            return scores

    models = [GivenScores(len(initial), implementation=mode) for mode in ("scaling", "log")]
    for model in models:
        model.transmat_, model.startprob_ = (x.double().softmax(-1).numpy() for x in (transitions, initial))
    data = emissions.flatten(0, 1).double().numpy(), [emissions.shape[1]] * len(emissions)
    return {
        "likelihood": [partial(model.score, *data) for model in models],
        "posteriors": [partial(model.predict_proba, *data) for model in models],
        "Viterbi": [partial(models[0].decode, *data)],  # the same in both modes
    }


def build_pomegranate_calls(emissions: Tensor, transitions: Tensor, initial: Tensor) -> Calls:
    from pomegranate.distributions import Normal
    from pomegranate.hmm import DenseHMM

    if emissions.shape[1] > MAX_POMEGRANATE_FRAME_COUNT:
        return {}
    unused = [Normal([0.0], [1.0], covariance_type="diag") for _ in initial]
    graph = {"edges": transitions.exp().cpu(), "starts": initial.softmax(0).cpu(), "ends": torch.ones(len(initial))}
    model = DenseHMM(unused, **graph).to(emissions.device)
    return {
        "likelihood": [lambda: model.forward(emissions=emissions)[:, -1].logsumexp(1)],
        "posteriors": [lambda: model.forward_backward(emissions=emissions)[1].exp()],
        "Viterbi": [lambda: model.viterbi(emissions=emissions)],
    }


@cache
def _build_dynamax_functions(is_batched: bool) -> dict[str, dict[str, Callable]]:
    """Return the jitted functions by task and mode. Each returns only what the task needs, so XLA drops the rest."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # The subpackage's __init__ imports TensorFlow Probability for its models, which these functions do not need.
    name = "dynamax.hidden_markov_model"
    package = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    package.__path__ = [str(Path(find_spec("dynamax").origin).with_name("hidden_markov_model"))]
    sequential, parallel = import_module(f"{name}.inference"), import_module(f"{name}.parallel_inference")

    def compile_function(function: Callable, field: str = "") -> Callable:
        def select_output(*arguments: object) -> object:
            return getattr(function(*arguments), field) if field else function(*arguments)

        return jax.jit(jax.vmap(select_output, (None, None, 0)) if is_batched else select_output)

    def sample_path(*arguments: object) -> object:
        """The key depends on the scores, so that XLA draws numbers for each sequence, and at run time."""
        key = jax.random.fold_in(jax.random.key(0), arguments[2][0, 0].view("uint32"))
        return sequential.hmm_posterior_sample(key, *arguments)[1]

    smoothers = {"sequential": sequential.hmm_smoother, "two filters": sequential.hmm_two_filter_smoother}
    filters = {"sequential": sequential.hmm_filter, "parallel": parallel.hmm_filter}
    return {
        "likelihood": {mode: compile_function(f, "marginal_loglik") for mode, f in filters.items()},
        "posteriors": {
            mode: compile_function(f, "smoothed_probs")
            for mode, f in (smoothers | {"parallel": parallel.hmm_smoother}).items()
        },
        "Viterbi": {"sequential": compile_function(sequential.hmm_posterior_mode)},
        "sampled paths": {"sequential": compile_function(sample_path)},
    }


def build_dynamax_calls(emissions: Tensor, transitions: Tensor, initial: Tensor) -> Calls:
    functions = _build_dynamax_functions(len(emissions) > 1)
    import jax

    device = jax.devices("gpu" if emissions.is_cuda else "cpu")[0]
    arguments = [
        jax.device_put(x.cpu().numpy(), device) for x in (initial.exp(), transitions.exp(), emissions.squeeze(0))
    ]
    if emissions.is_cuda:
        is_long = emissions.shape[1] > MAX_GPU_SEQUENTIAL_FRAME_COUNT
        modes = {"parallel"} if is_long else {"parallel", "sequential"}
    else:  # the parallel scan multiplies the work by the state count
        modes = {"sequential", "two filters"} | ({"parallel"} if len(initial) <= 8 else set())
    return {
        task: [lambda f=f: f(*arguments).block_until_ready() for mode, f in by_mode.items() if mode in modes]
        for task, by_mode in functions.items()
    }
