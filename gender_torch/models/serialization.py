"""Model files: safetensors weights, with the config and calibration in the metadata.

The metadata is a single JSON value, because safetensors writes several in no fixed order. Nothing in it is executed.
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from gender_torch import files
from gender_torch.errors import InputError
from gender_torch.files import Location
from gender_torch.models.bases import BasisSet
from gender_torch.models.calibration import Calibration
from gender_torch.models.classifier import SequenceClassifier
from gender_torch.models.config import BasisSetConfig, ClassifierConfig, ICABasisConfig
from gender_torch.models.factory import build_basis_set, build_classifier
from gender_torch.models.migration import migrate_model
from gender_torch.tensors.device import select_device

FORMAT_VERSION = 2
MODEL_FILE_NAME = "model.safetensors"
PACKAGED_MODEL_PATH = Path(__file__).parent / "hybrid.safetensors"
METADATA_KEY = "gender_torch"
DIGESTS_KEY = "training_digests"  # a tensor, since it can be too large for the metadata
MAX_HEADER_BYTES = 1 << 24
_PARSE_ERRORS = (
    safetensors.SafetensorError,
    LookupError,
    TypeError,
    ValueError,
    RuntimeError,
    AttributeError,
    ArithmeticError,
)

Model = SequenceClassifier | BasisSet


class NotAClassifierError(InputError):
    """A valid model file holds ICA bases."""


def compute_model_checksum(model: Model) -> int:
    """Return a CRC-32 of everything that determines `model`'s outputs."""
    return _compute_checksum(_build_header(model), model.state_dict())


def save_model(model: Model, path: Location) -> None:
    """Write `model` to `path` atomically. Raises `InputError` if a weight is not finite."""
    tensors = {name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()}
    if not all(value.isfinite().all() for value in tensors.values()):
        raise InputError(f"{path}: not written, because training diverged; try a lower rate")
    if isinstance(model, SequenceClassifier) and model.training_digests is not None:
        tensors[DIGESTS_KEY] = torch.tensor(np.frombuffer(model.training_digests, np.uint8))
    header = _build_header(model)
    header["checksum"] = _compute_checksum(header, tensors)
    files.write(path, safetensors.torch.save(tensors, {METADATA_KEY: json.dumps(header, sort_keys=True)}))


def load_model(location: Location | None = None) -> Model:
    """Return the model at `location`, on the CPU: a model file, a run directory, or None for the packaged model."""
    path = PACKAGED_MODEL_PATH if location is None else Path(location)
    path = path / MODEL_FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path}: no such model file")
    try:
        return _read_model(path).eval()
    except (InputError, OSError) as error:
        raise InputError(f"{path}: {error}") from error
    except _PARSE_ERRORS as error:
        raise InputError(f"{path}: damaged, or not a gender_torch model") from error


def load_classifier(location: Location | None = None) -> SequenceClassifier:
    """Return `load_model(location)`, or raise `InputError` if that is not a classifier."""
    model = load_model(location)
    if not isinstance(model, SequenceClassifier):
        raise NotAClassifierError(f"{location}: holds ICA bases, not a recogniser; train one with model=ica_classifier")
    return model


def load_basis_set(location: Location, device: str | torch.device | None = None) -> BasisSet:
    """Return `load_model(location)` on `select_device(device)`, or raise `InputError` if it is a classifier."""
    model = load_model(location)
    if not isinstance(model, BasisSet):
        raise InputError(f"{location}: holds a recognizer, not ICA bases; learn them with model=ica")
    return model.to(select_device(device))


def _read_model(path: Path) -> Model:
    with path.open("rb") as file:  # safetensors opens only UTF-8 paths, and returns no metadata from bytes
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(json.loads(file.read(min(header_size, MAX_HEADER_BYTES)))["__metadata__"][METADATA_KEY])
        if (version := header["format_version"]) > FORMAT_VERSION:
            raise InputError(f"model format {version} needs a newer gender_torch")
    tensors = safetensors.torch.load(path.read_bytes())
    is_intact = "checksum" not in header or header.pop("checksum") == _compute_checksum(header, tensors)
    if version == 1:
        header, tensors = migrate_model(header, tensors)
    model: Model
    if header["config"]["model"]["type"] == ICABasisConfig.type:
        model = build_basis_set(BasisSetConfig.from_dict(header["config"]))
    else:
        model = build_classifier(ClassifierConfig.from_dict(header["config"]))
        model.calibration = Calibration.from_dict(header["calibration"], "calibration.")
        if DIGESTS_KEY in tensors:
            model.training_digests = tensors.pop(DIGESTS_KEY).numpy().tobytes()
    _copy_weights(tensors, model)
    if not is_intact:  # reported after the errors above, which name a more specific cause
        raise InputError("damaged: its checksum does not match")
    if not all(value.isfinite().all() for value in tensors.values()):
        raise InputError("damaged: its weights contain NaN or infinity")
    return model


def _copy_weights(tensors: Mapping[str, Tensor], model: Model) -> None:
    """Like `load_state_dict`, whose time is quadratic in the number of classes."""
    targets = model.state_dict()
    if tensors.keys() != targets.keys() or any(tensors[name].shape != targets[name].shape for name in targets):
        raise ValueError("the tensors do not match the config")
    for name, target in targets.items():
        target.copy_(tensors[name])


def _build_header(model: Model) -> dict[str, Any]:
    header = {"format_version": FORMAT_VERSION, "config": model.config.to_dict()}
    if isinstance(model, SequenceClassifier):
        header["calibration"] = model.calibration.to_dict()
    return header


def _compute_checksum(header: object, tensors: Mapping[str, Tensor]) -> int:
    checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].cpu().numpy().tobytes(), checksum)
    return checksum
