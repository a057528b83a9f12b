"""The conversion of NumPy arrays and of either float width at the methods of `Infomax`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from gender_torch.errors import InputError
from gender_torch.tensors.precision import full_precision


def convert_to_tensor(values: Any, min_dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the real tensor, array or nested list `values` as a float tensor at least as wide as `min_dtype`."""
    if not isinstance(values, Tensor):
        import numpy as np  # tensors need only torch

        try:
            array = np.asarray(values)
            values = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        except (TypeError, ValueError) as error:
            raise InputError(f"expected a tensor or a rectangular array of numbers: {error}") from error
    if values.is_complex():
        raise InputError(f"expected real numbers, got {values.dtype}")
    return values.to(torch.promote_types(values.dtype, min_dtype))


def accept_arrays(method: Callable[[Any, Tensor], Tensor]) -> Callable[..., Any]:
    """Run `method` on its module's device in the wider dtype, and return its argument's array type and float width."""

    @wraps(method)
    def convert_argument(module: Any, x: Any) -> Any:
        tensor = convert_to_tensor(x)
        with full_precision(), torch.set_grad_enabled(torch.is_grad_enabled() and isinstance(x, Tensor)):
            result = method(module, convert_to_tensor(tensor, module.filters.dtype).to(module.filters.device))
        return result.to(tensor.dtype) if isinstance(x, Tensor) else result.to(tensor.dtype).numpy(force=True)

    return convert_argument
