"""A run's entry in TensorBoard's HParams tab."""

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter

from gender_torch.escaping import escape_unprintable
from gender_torch.evaluation.sweeps import select_metrics
from gender_torch.training.config import ExperimentConfig
from gender_torch.training.run_directory import RunDirectory

SETTING_KEYS = ("seed", "data", "features", "model", "detector", "gender", "study")
METRIC_PREFIX = "Result/"  # the tab shows only the first few scalars, and capitals sort first


def write_hparams(writer: SummaryWriter, config: ExperimentConfig, directory: RunDirectory) -> None:
    """Write the settings of `config` to `writer`, with the main metrics of the run that is staged in `directory`."""
    values = config.to_dict(include_constants=False)
    values["model"] |= values["optimization"]
    hparams = dict(_flatten_settings({key: values[key] for key in SETTING_KEYS}))
    # TensorBoard averages the runs that have one trial ID, so it must differ if any setting does.
    trial_id = f"{directory.run_name or 'defaults'} ({zlib.crc32(ascii(hparams).encode()):08x})"
    writer._get_file_writer().add_summary(hparams_pb(hparams, trial_id))  # `add_hparams` would start a second run
    metrics = select_metrics(json.loads((directory.staging_directory / "metrics.json").read_bytes()))
    for name, value in metrics.items():
        writer.add_scalar(METRIC_PREFIX + name, value)


def _flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, bool | float | str]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        elif value is not None:
            yield (
                escape_unprintable(f"{prefix}{name}"),
                (value if isinstance(value, int | float) else escape_unprintable(str(value))),
            )
