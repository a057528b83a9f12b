"""Reading and assigning the probabilities and covariances that modules store in another form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

type ArrayLike = Any  # a tensor, a NumPy array or nested lists

PROBABILITY_TOLERANCE = 1e-4  # of a sum of probabilities


class ReadOnlyTensor(Tensor):
    """A value computed from parameters. Modifying it or a view of it raises an error, as the edit would be lost."""

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, arguments: tuple = (), options: Any = None) -> Any:
        name, options = getattr(function, "__name__", ""), options or {}
        is_in_place = name.endswith("_") and (name == "__setitem__" or not name.endswith("__"))
        is_in_place = is_in_place or options.get("inplace", False)
        if isinstance(options.get("out"), cls) or (is_in_place and arguments and isinstance(arguments[0], cls)):
            raise RuntimeError(
                "this tensor is computed from the model's parameters and is read-only; "
                "edit a clone() of it, and assign that to the attribute"
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **options)
            if not (arguments and isinstance(source := arguments[0], cls)):
                return result
            return _protect_views(result, source)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __format__(self, format_spec: str) -> str:
        return format(self.as_subclass(Tensor), format_spec)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _protect_views(result: Any, source: Tensor) -> Any:
    """Return `result`, read-only wherever it shares the storage of `source`."""
    if type(result) in (tuple, list):
        return type(result)(_protect_views(member, source) for member in result)
    if hasattr(result, "__array_interface__") and not result.flags.owndata:
        result.flags.writeable = False
    elif type(result) is Tensor and torch._C._is_alias_of(result, source):  # type: ignore[attr-defined]
        return result.as_subclass(ReadOnlyTensor)
    return result


def make_read_only(values: Tensor) -> Tensor:
    """Return `values`, which share no memory with a parameter, as a `ReadOnlyTensor` without a gradient."""
    return values.detach().as_subclass(ReadOnlyTensor)


def convert_to_tensor(values: ArrayLike) -> Tensor:
    """Return `values` as a tensor, which may share their memory. Python's floats keep their precision."""
    if isinstance(values, Tensor):
        return values
    if hasattr(values, "__array__"):
        array = values.__array__()
        is_shareable = array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
        return torch.from_numpy(array if is_shareable else array.astype(array.dtype.newbyteorder("="), order="C"))
    if isinstance(values, list | tuple) and values and getattr(values[0], "ndim", 0) > 0:
        return torch.stack([convert_to_tensor(member) for member in values])
    converted = torch.tensor(values, device="cpu")
    return torch.tensor(values, dtype=torch.float64, device="cpu") if converted.is_floating_point() else converted


def convert_parameter(name: str, values: ArrayLike, *shapes: tuple[int, ...]) -> Tensor:
    """Return a float64 CPU copy of `values`, in the first of `shapes`.

    Raises `ValueError`, naming the parameter `name`, unless `values` are finite and have one of `shapes`.
    """
    converted = convert_to_tensor(values).detach().cpu().double().clone(memory_format=torch.contiguous_format)
    if converted.shape not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, got {tuple(converted.shape)}")
    if not converted.isfinite().all():
        raise ValueError(f"{name} must be finite, got NaN or infinity")
    return converted.view(shapes[0])


def convert_probabilities(
    name: str, values: ArrayLike, shape: tuple[int, ...], may_exit: Tensor | None = None
) -> Tensor:
    """Return `values` as `convert_parameter` does, if they are probabilities that sum to 1 along their last axis.

    The rows that the boolean `may_exit` selects can also sum to less.
    """
    probabilities = convert_parameter(name, values, shape)
    if (probabilities < 0).any():
        raise ValueError(f"{name} must be probabilities, not logarithms, got {float(probabilities.min()):g}")
    totals = probabilities.sum(-1).flatten()
    errors = (totals - 1).abs() if may_exit is None else torch.where(may_exit, totals - 1, (totals - 1).abs())
    if errors[row := int(errors.argmax())] > PROBABILITY_TOLERANCE:
        subject = f"{name}[{row}]" if len(shape) > 1 else name
        raise ValueError(f"{subject} must sum to 1, got {float(totals[row]):g}")
    return probabilities
