"""Converts the contents of format-1 model files and checkpoints to format 2."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from gender_torch.models.calibration import Calibration, CalibrationObjective

# Format 1 stored none of these values: they were constants in the code of release 0.1.0. They must never change.
FORMAT_1_LABELS = ("female", "male")
_SILENCE = {"min_silence_ms": None}
_CEPSTRAL = {**_SILENCE, "lifter": 22, "energy_range_db": 50, "energy_scale": 0.1, "delta_window": 2}
_PREDICTION = {"noise_floor": 1e-5, "max_reflection": 0.9999, "use_float64": False}
_VOICING = {"energy_range_db": 30, "max_log_frequency_change": 0.2, "context_seconds": 1.0}
FORMAT_1_CONSTANTS: dict[str, dict[str, Any]] = {
    "mfcc": _CEPSTRAL,
    "lpcc": {**_CEPSTRAL, "prediction": _PREDICTION},
    "f0": {
        **_SILENCE,
        "min_frequency": 60,
        "max_frequency": 400,
        "voicing_threshold": 0.5,
        "period_penalty": 0.1,
        "voicing": _VOICING,
    },
    "formants": {**_SILENCE, "preemphasis": 0.97, "prediction": _PREDICTION, "voicing": _VOICING},
    "mel": {
        **_SILENCE,
        "min_frequency": 50,
        "max_nyquist_fraction": 0.93,
        "power_floor": 1e-6,
        "peak_distances": [1, 3, 9],
        "log_offset": 9,
        "log_divisor": 3,
        "append_level": False,
    },
    "segments": _SILENCE,
    "ica": {**_SILENCE, "energy_floor": 1e-6},
    "detector": {"smoothing_pass_count": 2, "peak_distances": [1, 3, 9], "kinds": None},
    "segmentation": {
        "step_seconds": 0.1,
        "chunk_step_count": 600,
        "max_chunk_ratio": 1.5,
        "reset_pause_seconds": 1.0,
        "switch_penalty_nats": 3.0,
        "max_logit_per_second": 12.0,
    },
}
_FORMAT_1_TRAINING: dict[str, dict[str, Any]] = {  # of the networks
    "model": {"crop_frames": 16, "reuse": 1, "duration_exponent": 0, "flipped_fraction": 0.2, "raised_fraction": 0.3},
    "detector": dict.fromkeys(("noise", "songs", "speech", "teacher")),
}


def migrate_model(header: dict[str, Any], tensors: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the format-2 header and tensors for the `header` and `tensors` of a format-1 model file."""
    if header["model"]["type"] == "ica":
        labels = header["labels"]
        architecture = {key: header["model"][key] for key in ("type", "sample_rate", "preemphasis", "size", "prior")}
        renamed_tensors = {}
        for key, value in tensors.items():
            label, _, name = key.partition(".")
            renamed_tensors[f"bases.{labels.index(label)}.{name}"] = value
        return {"config": {"labels": labels, "model": architecture}}, renamed_tensors
    detector, calibration = header["detector"], header["calibration"]
    if detector is not None:
        detector = FORMAT_1_CONSTANTS["detector"] | detector | {"features": migrate_features(detector["features"])}
    config = {
        "labels": list(FORMAT_1_LABELS),
        "features": migrate_features(header["features"]),
        "model": header["model"],
        "detector": detector,
        "segmentation": FORMAT_1_CONSTANTS["segmentation"],
    }
    calibration = {"scale": calibration["scale"], "half_frame_count": calibration["half"]}
    return {"config": config, "calibration": calibration}, migrate_state_dict(tensors)


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Convert a format-1 Lightning `checkpoint` in place. The run ends with the model that 0.1.0 would have saved."""
    state = checkpoint["gender_torch"]
    checkpoint["state_dict"] = migrate_state_dict(checkpoint["state_dict"])
    state["finished"] = {stage: migrate_state_dict(result) for stage, result in state["finished"].items()}
    state["identity"]["use_format_1_calibration"] = True
    if features := state["identity"].get("features"):
        state["identity"]["features"] = migrate_features(features)
    for key in ("model", "detector"):
        if isinstance(settings := state["identity"].get(key), dict) and "network" in settings:
            settings |= _FORMAT_1_TRAINING[key] | {"network": settings["network"] | {"stride": 1}}


def minimize_on_format_1_grid(objective: CalibrationObjective) -> Calibration:
    """Return the minimum of `objective` among the calibrations that a format-1 run chose from."""
    candidates = [
        Calibration(scale, half_frame_count)
        for half_frame_count in (seconds * objective.frame_rate for seconds in (0, 0.1, 0.3, 1))
        for scale in (np.geomspace(0.01, 100, 120) / objective.compute_mean_margin(half_frame_count).item()).tolist()
    ]
    return objective.select_best(candidates)


def migrate_features(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the format-1 feature `settings` with the constants of their type added."""
    return FORMAT_1_CONSTANTS.get(settings["type"], {}) | settings


def migrate_state_dict(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state_dict` with the labels in its keys replaced by class indices. Parameter order is unchanged."""
    label_pattern = re.compile(rf"(?<=\.)({'|'.join(FORMAT_1_LABELS)})(?=\.)")
    return {
        label_pattern.sub(lambda match: str(FORMAT_1_LABELS.index(match[0])), key): value
        for key, value in state_dict.items()
    }
