"""Adapts Hydra to `train`: its overrides, error messages, shell completion and the files that it writes."""

import contextlib
import difflib
import logging
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from gender_torch import conf, files
from gender_torch.cli import SHELL_COMPLETION_OPTIONS
from gender_torch.cli.options import COMMANDS
from gender_torch.conf.plugin_choices import list_built_in_choices, list_plugin_choices
from gender_torch.errors import InputError, OverwriteError
from gender_torch.evaluation.sweeps import SettingValue
from gender_torch.training.config import FORMAT_1_PACKAGED_MODEL
from gender_torch.training.run_directory import OVERRIDES_FILE, find_state_directory
from gender_torch.training.sweep_directory import SweepDirectory

PATH_KEYS = (
    "data.path",
    "model.init",
    "detector",
    "detector.music",
    "detector.noise",
    "detector.songs",
    "detector.speech",
    "detector.teacher",
    "cache.dir",
    "resume",
    "hydra.run.dir",
    "hydra.sweep.dir",
)
SWEEP_FLAGS = {"-m", "--multirun"}
SWEEP_FILE = "multirun.yaml"
CONF_DIRECTORY = Path(conf.__file__).parent

logger = logging.getLogger(__name__)


class OutputGuard(Callback):
    """Hydra creates directories and `SWEEP_FILE` before any run. Closing `cleanup` undoes both if no run succeeded."""

    cleanup = contextlib.ExitStack()  # shared, because Hydra creates the instance and skips its hooks after an error

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._schedule_removal(Path(config.hydra.run.dir))

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        path, self.has_output = Path(config.hydra.sweep.dir, SWEEP_FILE), False
        content = path.read_bytes() if path.is_file() else None
        if content and conf.__name__.encode() not in content and config.overwrite is not True:
            logger.error("%s: exists, and was not written by gender-torch; overwrite=true replaces it", path)
            sys.exit(1)  # Hydra converts any other exception in a callback to a warning
        try:
            SweepDirectory(path.parent, config.overwrite is True).check_conflicts()
        except OverwriteError as error:
            logger.error("%s", error)
            sys.exit(1)
        self._schedule_removal(path.parent)
        if is_primary_process():
            self.cleanup.callback(self._restore_sweep_directory, path, content, set(path.parent.glob("*")))

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        if job_return.status == JobStatus.COMPLETED and job_return.return_value == 0:
            self.has_output = True

    def _schedule_removal(self, path: Path) -> None:
        new_directories = [directory for directory in (path, *path.parents) if not os.path.exists(directory)]
        self.cleanup.callback(_remove_empty_directories, new_directories)

    def _restore_sweep_directory(self, path: Path, content: bytes | None, entries: set[Path]) -> None:
        _remove_empty_directories(set(path.parent.glob("*")) - entries)
        if not self.has_output and path.is_file():
            path.unlink() if content is None else files.write(path, content)


def _remove_empty_directories(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.rmdir()


def is_primary_process() -> bool:
    """Return whether this process is rank 0 under torchrun, SLURM or Lightning, or was started without a launcher."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "SLURM_PROCID", "NODE_RANK", "LOCAL_RANK"))


def prepare_completion(arguments: Sequence[str]) -> bool:
    """Adapt Hydra's shell completion to a program with subcommands. Return whether Hydra must handle `arguments`."""
    if {*SHELL_COMPLETION_OPTIONS, "--hydra-help"}.intersection(arguments):
        sys.argv[0] = "gender-torch"  # the command that Hydra's instructions and scripts name
    if not (set(SHELL_COMPLETION_OPTIONS).intersection(arguments) and arguments[-1].startswith("query=")):
        return True
    program, _, line = os.environ.get("COMP_LINE", "").lstrip().partition(" ")
    command, separator, overrides = line.lstrip().partition(" ")
    if not separator:
        print(*(name for name in COMMANDS if name.startswith(command)))
    os.environ["COMP_LINE"] = f"{program} {overrides}"
    return command == "train" and bool(separator)


def _parse_paths(argument: str, is_sweep: bool) -> list[str] | None:
    """Return the unquoted paths that the override `argument` sets, or None if its key is not in `PATH_KEYS`."""
    key, _, value = argument.partition("=")
    if key not in PATH_KEYS:
        return None
    if not value:
        raise InputError(f"{key}= needs a path")
    if os.path.exists(value):
        return [value]
    if re.fullmatch(r"'.*'|\".*\"", value, re.DOTALL):  # quoted for Hydra already
        return [value[1:-1].replace(f"\\{value[0]}", value[0])]
    return value.split(",") if is_sweep and not key.startswith("hydra.") else [value]


def _quote_path(path: str, is_pattern: bool = False) -> str:
    """Return `path`, absolute and quoted for Hydra's grammar. `${` is escaped unless `is_pattern`."""
    if path in ("null", "none", "packaged", FORMAT_1_PACKAGED_MODEL):
        return path
    text = os.path.expanduser(path)
    text = text if is_pattern and "${" in text else re.sub(r"(\\*)\$\{", r"\1\1\\${", os.path.abspath(text))
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: 2 * m[1] + (m[2] and "\\'"), text) + "'"


def build_overrides(arguments: Sequence[str]) -> list[str]:
    """Return `arguments` with their paths quoted, preceded by the recorded overrides of a run that they resume."""
    is_sweep = bool(SWEEP_FLAGS & set(arguments))
    overrides, recorded_overrides = [], []
    for argument in (item for item in arguments if item not in SWEEP_FLAGS):  # the flag must be first
        if argument.startswith("~"):
            raise InputError(f"{argument}: settings cannot be removed")
        if not argument.lstrip("+").startswith("hydra"):  # only `data.where` accepts new keys
            argument = "++" * argument.lstrip("+").startswith("data.where.") + argument.lstrip("+")
        key, paths = argument.partition("=")[0], _parse_paths(argument, is_sweep)
        quoted = ",".join(_quote_path(path, is_pattern=key.startswith("hydra.")) for path in paths or [])
        overrides.append(f"{key}={quoted}" if paths else argument)
        if key == "resume" and paths and paths != ["null"]:
            recorded_overrides = [f"hydra.run.dir={_quote_path(paths[0])}", *read_recorded_overrides(paths[0])]
    keys = {argument.partition("=")[0] for argument in overrides} | {"overwrite"}
    return (
        ["--multirun"] * is_sweep
        + [item for item in recorded_overrides if item.partition("=")[0] not in keys]
        + overrides
    )


def list_swept_keys(arguments: Sequence[str]) -> list[str]:
    """Return the keys to which `arguments`, which Hydra has accepted, give several values."""
    overrides = [argument for argument in arguments if re.match(r"\+*\w[^=]*=", argument)]
    parsed_overrides = OverridesParser.create().parse_overrides(overrides)
    return [override.key_or_group for override in parsed_overrides if override.is_sweep_override()]


def parse_run_overrides(overrides: Sequence[str]) -> dict[str, SettingValue]:
    """Return the values that the `overrides` of one run set: numbers and strings as such, and others as written."""
    values: dict[str, SettingValue] = {}
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        value: Any = override.value()
        values[override.key_or_group] = (
            value if type(value) in (str, int, float) else override.get_value_element_as_str()
        )
    return values


def build_run_name(settings: Mapping[str, SettingValue]) -> str:
    """Return `settings` as a portable file name, such as `model.states=3,seed=1`. A path gives its last component."""
    pairs = (
        f"{key}={os.path.basename(str(value)) if key in PATH_KEYS else value}"
        for key, value in settings.items()
        if key not in ("resume", "overwrite")
    )
    return files.build_file_name(re.sub(r"[^\w.,=+-]", "_", ",".join(pairs)).rstrip("."), "")


def read_recorded_overrides(run: str) -> list[str]:
    """Return the overrides with which the run in the directory `run` was started."""
    if not (record := find_state_directory(Path(run).expanduser()) / OVERRIDES_FILE).is_file():
        raise InputError(f"resume={run}: no run was started in that directory")
    try:
        overrides = OmegaConf.to_container(OmegaConf.load(record))
    except Exception as error:  # the YAML parser raises many exception types
        raise InputError(f"{record}: damaged") from error
    # Hydra's own settings can name code to import, and are never recorded.
    if not isinstance(overrides, list) or not all(re.match(r"\+*(?!hydra)\w[\w.]*=", str(item)) for item in overrides):
        raise InputError(f"{record}: damaged")
    return overrides


def format_hydra_error(error: Exception) -> str:
    """Return the message for Hydra's `error`. For an unknown name it suggests the most similar valid one."""
    if option := re.search(r"Could not find '(\w+)/(.*)'", str(error)):
        group, name = option.groups()
        known_names = sorted({*list_built_in_choices(group), *list_plugin_choices(group)})
        suggestion = _find_nearest_name(name, known_names)
        return f"{group}={name}: did you mean {suggestion}? The choices are {', '.join(known_names)}"
    if setting := re.search(r"Could not override '(.*?)'", str(error)):
        names = {path.name for path in CONF_DIRECTORY.iterdir() if path.is_dir() and path.name != "__pycache__"}
        names = names.union(*(_list_setting_names(node, "") for node in conf.build_default_nodes().values()))
        for path in CONF_DIRECTORY.rglob("*.yaml"):
            prefix = "" if path.parent == CONF_DIRECTORY or b"_global_" in path.read_bytes() else f"{path.parent.name}."
            names |= _list_setting_names(OmegaConf.to_container(OmegaConf.load(path)), prefix)
        if setting[1] in names:
            return f"{setting[1]} is not a setting of this model; --cfg job lists those that are"
        return f"there is no setting {setting[1]}; did you mean {_find_nearest_name(setting[1], sorted(names))}?"
    return str(error).split("\nSee http")[0]


def _list_setting_names(tree: Any, prefix: str) -> set[str]:
    if not isinstance(tree, dict):
        return {prefix[:-1]}
    return {
        name
        for key, value in tree.items()
        if key != "defaults"
        for name in _list_setting_names(value, f"{prefix}{key}.")
    }


def _find_nearest_name(name: str, known_names: list[str]) -> str:
    suffix_matches = [item for item in known_names if item.endswith(f".{name}")]
    known_names = [item for item in known_names if "." in item or "." not in name]
    return (suffix_matches or difflib.get_close_matches(name, known_names, 1, 0) or ["another"])[0]
