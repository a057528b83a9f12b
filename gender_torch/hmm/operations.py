"""The backends' operations under autograd, `torch.func` and `torch.compile`.

The gradient of the log-likelihood is the expected counts, which a backend computes. Every other derivative is taken by
autograd through the reference backend, to any order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gender_torch.hmm.backends.protocol import LatticeBackend, PackedLattice
from gender_torch.hmm.backends.selection import select_backend, select_reference

LOG_LIKELIHOOD, POSTERIORS, EXPECTED_COUNTS = "log_likelihood", "posteriors", "expected_counts"
POSTERIOR_GRADIENTS = "posterior_gradients"  # its `weights` are shaped like the posteriors
VITERBI_PATHS = "viterbi_paths"  # has no gradient
GRADIENT_OPERATIONS = {LOG_LIKELIHOOD: EXPECTED_COUNTS, POSTERIORS: POSTERIOR_GRADIENTS}


def _run_on_backend(
    backend: LatticeBackend, operation: str, lattice: PackedLattice, weights: Tensor | None
) -> list[Tensor]:
    if operation == POSTERIORS:
        return [backend.compute_posteriors(lattice)]
    if operation == EXPECTED_COUNTS:
        return list(backend.compute_expected_counts(lattice, weights)[1])
    if operation == POSTERIOR_GRADIENTS:
        return list(_differentiate_reference(POSTERIORS, lattice, None, [weights])[1:])
    if operation == VITERBI_PATHS:
        scores, *paths = backend.decode_paths(lattice)
    else:
        scores, paths = backend.compute_scores(lattice, False), []
    return [scores if lattice.emissions.dtype == torch.float64 else scores.float(), *paths]


def _differentiate_reference(
    operation: str, lattice: PackedLattice, weights: Tensor | None, output_gradients: Sequence[Any]
) -> tuple[Tensor, ...]:
    """Return the gradients of `weights` and of `lattice.log_weights`."""

    def run_reference(weights: Tensor, emissions: Tensor, *graph: Tensor) -> list[Tensor]:
        inputs = PackedLattice(emissions, lattice.starts, lattice.lengths, *graph)
        return _run_on_backend(select_reference(inputs), operation, inputs, weights)

    weights = lattice.emissions.new_ones(len(lattice.starts)) if weights is None else weights
    return torch.func.vjp(run_reference, weights, *lattice.log_weights)[1](list(output_gradients))


def validate_spans(lattice: PackedLattice) -> None:
    """Raise `ValueError` unless every sequence lies within the emissions. The kernels do not check their indices."""
    starts, lengths = lattice.starts, lattice.lengths
    remaining_counts = lattice.emissions.shape[0] - starts - lengths
    if starts.shape[0] and int(torch.cat([starts, lengths, remaining_counts]).min()) < 0:
        raise ValueError("lengths must be from 0 to the frame count; those of concatenated sequences must sum to it")


def _run_untraced(operation: str, backend_name: str, weights: Tensor | None, *fields: Tensor) -> list[Tensor]:
    lattice = PackedLattice(*fields)
    validate_spans(lattice)
    backend = select_backend(lattice, operation == VITERBI_PATHS, backend_name)
    return _run_on_backend(backend, operation, lattice, weights)


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.operation, ctx.backend_name = inputs[:2]
    ctx.save_for_backward(*inputs[2:])
    if ctx.operation == VITERBI_PATHS:
        ctx.mark_non_differentiable(*output)


def _compute_gradients(ctx: Any, gradients: Sequence[Tensor], apply: Any) -> tuple[Tensor | None, ...]:
    """Return the gradients of the arguments of `_run_untraced`. `apply` runs another operation in the same way."""
    weights, *fields = ctx.saved_tensors
    if ctx.operation in GRADIENT_OPERATIONS:
        weight_gradient, others = None, apply(GRADIENT_OPERATIONS[ctx.operation], ctx.backend_name, *gradients, *fields)
    else:
        weight_gradient, *others = _differentiate_reference(ctx.operation, PackedLattice(*fields), weights, gradients)
    return None, None, weight_gradient, others[0], None, None, *others[1:]


def _run_mapped(
    apply: Any, map_size: int, in_dims: Sequence[Any], operation: str, backend_name: str, *tensors: Any
) -> Any:
    """The `vmap` rule: run the `map_size` lattices as one batch. Return the outputs, mapped along their first axis."""
    mapped: list[Any] = [
        None if x is None else x.expand(map_size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(tensors, in_dims[2:], strict=True)
    ]
    weights, emissions, starts, lengths, *graph = mapped
    (_, row_count, _), sequence_count = emissions.shape, starts.shape[1]
    starts = starts + torch.arange(map_size, device="cpu")[:, None] * row_count
    expanded_graph = (x.expand(-1, sequence_count, *x.shape[2:]) for x in graph)
    fields = (None if x is None else x.flatten(0, 1) for x in (weights, emissions, starts, lengths, *expanded_graph))
    outputs = [x.unflatten(0, (map_size, -1)) for x in apply(operation, backend_name, *fields)]
    if operation in GRADIENT_OPERATIONS.values():
        outputs[1:] = (counts.sum_to_size(x.shape) for counts, x in zip(outputs[1:], graph, strict=True))
    return outputs


class _LatticeFunction(torch.autograd.Function):
    setup_context = staticmethod(_save_inputs)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_run_untraced(*arguments))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _compute_gradients(ctx, gradients, _LatticeFunction.apply)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[tuple[Tensor, ...], int]:
        return tuple(_run_mapped(_LatticeFunction.apply, info.batch_size, in_dims, *arguments)), 0


# `torch.compile` needs an opaque operator. Eager calls avoid it: its first call imports the compiler, for seconds.
@torch.library.custom_op("gender_torch::run_lattice", mutates_args=())
def _run_operator(
    operation: str,
    backend_name: str,
    weights: Tensor | None,
    emissions: Tensor,
    starts: Tensor,
    lengths: Tensor,
    transitions: Tensor,
    initial: Tensor,
    final: Tensor,
) -> list[Tensor]:
    # The dispatcher turns autograd off inside an operator, and `_differentiate_reference` needs it.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        fields = emissions, starts, lengths, transitions, initial, final
        outputs = _run_untraced(operation, backend_name, weights, *[x.detach() for x in fields])
    return [x.clone(memory_format=torch.contiguous_format) for x in outputs]  # an operator's outputs share no memory


@_run_operator.register_fake
def _allocate_outputs(operation: str, backend_name: str, weights: Tensor | None, *fields: Tensor) -> list[Tensor]:
    lattice = PackedLattice(*fields)
    if operation in (POSTERIORS, *GRADIENT_OPERATIONS.values()):
        return [x.new_empty(x.shape) for x in lattice.log_weights[: 1 if operation == POSTERIORS else None]]
    path = lattice.emissions.new_empty(lattice.emissions.shape[0], dtype=torch.long)
    return [lattice.emissions.new_empty(lattice.starts.shape), *([path] if operation == VITERBI_PATHS else [])]


_run_operator.register_autograd(
    lambda ctx, gradients: _compute_gradients(ctx, gradients, _run_operator), setup_context=_save_inputs
)


def is_tracked(log_weights: Sequence[Tensor]) -> bool:
    """Whether autograd, a `torch.func` transform or the compiler has to see an operation on `log_weights`."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and True in [x.requires_grad for x in log_weights]


def run_operation(
    operation: str,
    lattice: PackedLattice,
    backend_name: str = "auto",
    *,
    is_valid: bool = False,
    may_defer: bool = False,
) -> Sequence[Tensor]:
    """Return the outputs of `operation`, with scores in the dtype of the emissions.

    `is_valid` skips `validate_spans`. `backend_name` and `may_defer` are arguments of `select_backend`.
    """
    if not is_tracked(lattice.log_weights):
        if not is_valid:
            validate_spans(lattice)
        backend = select_backend(lattice, operation == VITERBI_PATHS, backend_name, may_defer)
        return _run_on_backend(backend, operation, lattice, None)
    if operation == VITERBI_PATHS:
        lattice = PackedLattice(*[x.detach() for x in lattice])
    if torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active():
        return _run_operator(operation, backend_name, None, *lattice)
    if forward_ad._current_level >= 0:
        validate_spans(lattice)
        return _run_on_backend(select_reference(lattice), operation, lattice, None)
    return _LatticeFunction.apply(operation, backend_name, None, *lattice)
