"""Train a recognizer or learn ICA bases: `python -m gender_torch.train model=chmm data.path=CORPUS`."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gender_torch import files
from gender_torch.cli.exit_status import INTERRUPTED_STATUS, handle_cli_errors
from gender_torch.cli.hydra_overrides import (
    OutputGuard,
    build_overrides,
    build_run_name,
    format_hydra_error,
    is_primary_process,
    list_swept_keys,
    parse_run_overrides,
    prepare_completion,
    read_recorded_overrides,
)
from gender_torch.cli.startup import import_torch
from gender_torch.conf.plugin_choices import register_plugin_choices
from gender_torch.errors import InputError, OverwriteError
from gender_torch.features.config import FeatureConfig
from gender_torch.schema import parse_value
from gender_torch.training.config import ExperimentConfig
from gender_torch.training.run_directory import (
    CONFIG_FILE,
    OVERRIDES_FILE,
    RunDirectory,
    find_checkpoint,
    list_output_names,
)
from gender_torch.training.sweep_directory import OUTPUT_NAMES, SweepDirectory

logger = logging.getLogger("gender_torch.train")


def _run_swept_job(composed: DictConfig, sweep: SweepDirectory, arguments: Sequence[str]) -> int:
    """Run `composed`, one config of the sweep over `arguments`, and add its result or its failure to `sweep`."""
    hydra_config = HydraConfig.get()
    logger.info("Run %s: %s", hydra_config.job.num, hydra_config.job.override_dirname)
    values = parse_run_overrides(_get_task_overrides())
    sweeper_overrides = [f"{key}={value}" for key, value in (hydra_config.sweeper.get("params") or {}).items()]
    settings = {key: values[key] for key in list_swept_keys([*sweeper_overrides, *arguments]) if key in values}
    failure = "interrupted"
    try:
        files.declare_outputs(sweep.path / name for name in OUTPUT_NAMES)
        files.check_input(str(values.get("data.path", "")))
        _run_job(composed, build_run_name(settings), is_swept=True)
        failure = ""
    except Exception as error:
        failure = str(error) or type(error).__name__
        raise
    finally:
        if is_primary_process():
            sweep.add_run(_get_output_directory(), settings, failure, not failure and not composed.data.path)
    return 0


def _get_task_overrides() -> Any:
    return OmegaConf.to_container(HydraConfig.get().overrides.task)  # indexing would resolve a `${` in a path


def _get_output_directory() -> Path:
    runtime: Any = OmegaConf.to_container(HydraConfig.get().runtime)
    return Path(runtime["output_dir"])


def _run_job(composed: DictConfig, run_name: str, is_swept: bool = False) -> int:
    """Run the `composed` config, as `run_name` in TensorBoard. torch is imported only after the first checks."""
    hydra_config = HydraConfig.get()
    settings = _resolve_settings(composed)
    config = ExperimentConfig.from_settings(settings)
    settings_files = {
        OVERRIDES_FILE: OmegaConf.to_yaml(hydra_config.overrides.task),
        CONFIG_FILE: OmegaConf.to_yaml(composed),
    }
    resume_path = Path(config.resume) if config.resume else None
    directory = RunDirectory(
        _get_output_directory(),
        list_output_names(config),
        settings_files,
        resume_path,
        config.overwrite,
        run_name,
        is_swept,
    )
    with contextlib.ExitStack() as stack:
        try:
            if is_primary_process():
                stack.enter_context(directory.acquire_for_writing())
        except (InputError, OverwriteError, OSError):
            if config.trainer.strategy == "ddp":
                from gender_torch.training.distributed import connect_waiting_ranks

                connect_waiting_ranks(config.trainer)
            raise
        import_torch()
        from gender_torch.training.distributed import launch_ranks

        launch_ranks(config.trainer, functools.partial(_run_rank, config, settings, directory))
    return 0


def _resolve_settings(composed: DictConfig) -> dict[str, Any]:
    """Return `composed` as plain values, with the feature constants and any values inherited from a checkpoint."""
    try:
        if missing_keys := OmegaConf.missing_keys(composed):
            raise InputError(f"this run needs {', '.join(f'{key}=...' for key in sorted(missing_keys))}")
        settings: Any = OmegaConf.to_container(composed, resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(format_hydra_error(error)) from error
    hydra_config = HydraConfig.get()
    if (experiment := hydra_config.runtime.choices.get("experiment")) and not settings["data"]["path"]:
        raise InputError(f"experiment={experiment} needs data.path=CORPUS")
    if features := settings.get("features"):  # a checkpoint records the constants, so that a resumed run keeps them
        feature_type = {"type": parse_value(dict, features, "features")["type"]}
        settings["features"] = parse_value(FeatureConfig, feature_type, "features").to_dict() | features
    settings["use_format_1_calibration"] = ExperimentConfig.use_format_1_calibration
    if (resume := settings["resume"]) and (checkpoint_path := find_checkpoint(Path(resume))):
        from gender_torch.training.checkpoints import CheckpointStore
        from gender_torch.training.identity import inherit_settings

        new_overrides = set(hydra_config.overrides.task).difference(read_recorded_overrides(resume))
        explicit_keys = {override.partition("=")[0].lstrip("+") for override in new_overrides}
        if "experiment" not in explicit_keys:
            saved_identity = CheckpointStore(checkpoint_path, checkpoint_path).identity
            inherit_settings(settings, saved_identity, explicit_keys | {"data.path"})
    return settings


def _run_rank(config: ExperimentConfig, settings: dict[str, Any], directory: RunDirectory) -> None:
    from gender_torch.training.experiment import run_experiment  # a launcher of other ranks does not need this

    run_experiment(config, settings, directory)


@handle_cli_errors
def main(arguments: Sequence[str]) -> int:
    """Run `gender-torch train` with `arguments`, and return the highest exit status of its runs."""
    if not prepare_completion(arguments):
        return 0
    sys.argv[1:] = overrides = build_overrides(arguments)
    register_plugin_choices(overrides)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors instead of printing them
    statuses = [0]
    sweep: SweepDirectory | None = None

    def run_job(composed: DictConfig) -> int:
        nonlocal sweep
        if (hydra_config := HydraConfig.get()).mode != RunMode.MULTIRUN:
            return _run_job(composed, build_run_name(parse_run_overrides(_get_task_overrides())))
        sweep = sweep or SweepDirectory(Path(hydra_config.sweep.dir), composed.overwrite is True)
        return _run_swept_job(composed, sweep, overrides)

    @hydra.main(config_path="pkg://gender_torch.conf", config_name="train", version_base="1.3")
    def run_hydra_job(composed: DictConfig) -> int:
        """Report a run's errors here, so that the remaining runs of a sweep continue."""
        statuses.append(handle_cli_errors(lambda _: run_job(composed))([]))
        if statuses[-1] == INTERRUPTED_STATUS:
            raise KeyboardInterrupt
        return statuses[-1]

    try:
        with OutputGuard.cleanup:
            run_hydra_job()
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(format_hydra_error(error)) from error
    finally:
        if sweep:
            sweep.write_results()
    return max(statuses)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
