"""Tell female-sounding from male-sounding voices, and learn the basis functions of speech."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from gender_torch.ica import Infomax
    from gender_torch.inference.recognizer import Recognizer

__all__ = ["LABELS", "load", "load_bases"]
__version__ = "0.1.0"

LABELS = ("female", "male")


def load(
    model: "str | os.PathLike[str] | None" = None, device: "str | torch.device | None" = None
) -> "Recognizer | Any":
    """Return the recognizer in `model`, a run directory or model file (default: the packaged model).

    If `model` holds ICA bases, return `load_bases(model, device)`, which is also the typed way to load them.
    `device` defaults to CUDA if it is available. Raises `InputError` if either cannot be used.
    """
    from gender_torch.inference.recognizer import load_recognizer  # so that importing the package does not import torch
    from gender_torch.models.serialization import NotAClassifierError

    try:
        return load_recognizer(model, device)
    except NotAClassifierError:
        assert model is not None
        return load_bases(model, device)


def load_bases(model: "str | os.PathLike[str]", device: "str | torch.device | None" = None) -> "dict[str, Infomax]":
    """Return the ICA bases in `model`, a run directory or model file of `model=ica`, by label.

    `device` defaults to CUDA if it is available. Raises `InputError` if either cannot be used.
    """
    from gender_torch.models.serialization import load_basis_set

    return load_basis_set(model, device).get_bases()
