"""The directory of a run, and the rules for replacing files in it. This module does not import torch.

Outputs are written to a staging directory and moved into the run directory when all are complete. A run that would
replace earlier files keeps its checkpoint, settings and event file there too, so its failure changes nothing.
"""

import contextlib
import filecmp
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gender_torch import LABELS, files
from gender_torch.errors import InputError, OverwriteError
from gender_torch.models.config import ICABasisConfig
from gender_torch.ownership import RECORD_FILE_NAME, OutputDirectory
from gender_torch.training.config import ExperimentConfig
from gender_torch.training.studies.config import CodingStudyConfig, SpeakerStudyConfig

MODEL_FILE = "model.safetensors"
CHECKPOINT_FILE = "checkpoints/last.ckpt"
OVERRIDES_FILE = ".hydra/overrides.yaml"
CONFIG_FILE = ".hydra/config.yaml"
LOCK_FILE = ".gender-torch-lock"
OVERWRITE_MARKER = "overwrite"  # in a staging directory: its run, when resumed, may still replace files
DEMO_DIRECTORY = "demo"
SETTINGS_FILES = (OVERRIDES_FILE, CONFIG_FILE)
STATE_FILES = (*SETTINGS_FILES, CHECKPOINT_FILE)
STATE_DIRECTORIES = (".hydra", "checkpoints")
STAGING_PREFIX = ".gender-torch-pending-"  # followed by the time, so that names sort chronologically
EVENT_FILE_PATTERN = "events.out.tfevents.*"
EVENT_DIRECTORY_PATTERN = "*=*"  # a run of a sweep; TensorBoard names a run by the directory of its event files
TEMPORARY_FILE_PATTERN = f".{'[0-9a-f]' * 12}.part*"  # left by a process killed inside `files.write`
MIN_FREE_BYTES = 1 << 20  # approximate size of the smallest run

REPORT_FILES = ("report.md", "report.html")
_COMMON_OUTPUTS = (MODEL_FILE, "metrics.json", *REPORT_FILES)
_CLASSIFIER_OUTPUTS = (
    "predictions.csv",
    "likelihood.png",
    "state_means.png",
    "transitions.png",
    "alignment.png",
    "confusion.png",
)
_BASIS_OUTPUTS = ("bases.png", "tilings.png", "ellipses.png")
_STUDY_OUTPUTS = (CodingStudyConfig.figure_name, SpeakerStudyConfig.figure_name)
_ALL_OUTPUTS = (*_COMMON_OUTPUTS, *_CLASSIFIER_OUTPUTS, *_BASIS_OUTPUTS, *(f"basis_{label}.npy" for label in LABELS))
_ALL_OUTPUTS += _STUDY_OUTPUTS


def list_output_names(config: ExperimentConfig) -> list[str]:
    """Return the names of the files that a run of `config` may publish."""
    if config.study:
        return [*_COMMON_OUTPUTS, config.study.figure_name]
    if isinstance(config.model, ICABasisConfig):
        return [*_COMMON_OUTPUTS, *_BASIS_OUTPUTS, *(f"basis_{label}.npy" for label in config.basis_labels)]
    return [*_COMMON_OUTPUTS, *_CLASSIFIER_OUTPUTS]


def find_state_directory(run_path: Path) -> Path:
    """Return the directory with the newest checkpoint of `run_path`: an interrupted replacement's, or `run_path`."""
    checkpoints = run_path.glob(f"{STAGING_PREFIX}*/{CHECKPOINT_FILE}")
    return max((checkpoint.parents[1] for checkpoint in checkpoints), default=run_path)


def find_checkpoint(run_path: Path) -> Path | None:
    """Return the newest checkpoint of the run directory `run_path`, or None if it has none."""
    path = find_state_directory(run_path) / CHECKPOINT_FILE
    return path if path.exists() else None


class RunDirectory:
    """The run directory at `path`. Only the primary process may modify it, inside `acquire_for_writing`.

    Args:
        path: An existing directory.
        output_names: The files that the run may write to `staging_directory`.
        settings_files: The text of `OVERRIDES_FILE` and `CONFIG_FILE`.
        resume_path: The run directory to resume, which may differ from `path`.
        overwrite: Whether an earlier run and unrelated files may be replaced. Inputs never are.
        run_name: The settings that describe the run in TensorBoard, as a valid file name.
        is_swept: Whether event files go to a subdirectory called `run_name`.
    """

    def __init__(
        self,
        path: Path,
        output_names: Sequence[str],
        settings_files: Mapping[str, str],
        resume_path: Path | None = None,
        overwrite: bool = False,
        run_name: str = "",
        is_swept: bool = False,
    ) -> None:
        self.path, self.output_names, self.settings_files = path, output_names, settings_files
        self.is_resumed_in_place = resume_path is not None and resume_path.samefile(path)
        self.resume_checkpoint = None if resume_path is None else find_checkpoint(resume_path)
        self.staging_directory = path / f"{STAGING_PREFIX}{time.time_ns()}"
        self.event_suffix = f".{secrets.token_hex(6)}"  # identifies this run's TensorBoard file
        if not self.is_resumed_in_place:
            has_files = any(os.path.lexists(path / name) for name in (*output_names, *STATE_DIRECTORIES))
            self.state_directory = self.staging_directory if has_files else path
        elif (state_directory := find_state_directory(path)) != path:
            self.state_directory = self.staging_directory = state_directory
            overwrite = overwrite or (state_directory / OVERWRITE_MARKER).exists()
        else:
            self.state_directory = path
            is_finished_format_1_run = (path / MODEL_FILE).exists() and not (path / RECORD_FILE_NAME).exists()
            overwrite = overwrite or (is_finished_format_1_run and self.resume_checkpoint is not None)
        self.overwrite, self.run_name = overwrite, run_name
        self.event_directory = self.state_directory / run_name if is_swept else self.state_directory
        if self.is_resumed_in_place:  # its curves continue under the same name
            self.event_directory = max(
                (path.parent for path in _find_event_files(self.state_directory)), default=self.event_directory
            )
        self._outputs = OutputDirectory(path, overwrite, "overwrite=true")

    @property
    def checkpoint_path(self) -> Path:
        return self.state_directory / CHECKPOINT_FILE

    @contextlib.contextmanager
    def acquire_for_writing(self) -> Iterator[None]:
        """Lock the directory and check that the run may write to it. Undo the run's changes if its input is invalid."""
        files.check_writable(self.path / LOCK_FILE)
        if (disk := shutil.disk_usage(self.path)).total and disk.free < MIN_FREE_BYTES:
            raise InputError(f"{self.path}: no space left on its disk, only {disk.free >> 10} kB")
        with files.lock_exclusively(self.path / LOCK_FILE, f"{self.path}: another run is using this directory"):
            self._check_conflicts()
            names = (*STATE_DIRECTORIES, DEMO_DIRECTORY, RECORD_FILE_NAME)
            new_paths = [self.path / name for name in names if not os.path.lexists(self.path / name)]
            try:
                self.staging_directory.mkdir(exist_ok=True)
                if not self.is_resumed_in_place:  # before the slow imports, so that the run is resumable at once
                    self._write_settings()
                yield
            except (InputError, OverwriteError):
                is_replacement = self.overwrite and self.state_directory != self.path
                if not self.is_resumed_in_place and (is_replacement or not self.checkpoint_path.exists()):
                    _remove_paths([self.staging_directory, *new_paths, *self._list_current_event_files()])
                    self._remove_empty_event_directories([self.event_directory])
                raise
            finally:
                if not (self.staging_directory / CHECKPOINT_FILE).exists():
                    _remove_paths([self.staging_directory])
                with contextlib.suppress(OSError):  # an unrecorded event file is merely never deleted
                    for path in self._list_current_event_files():
                        self._outputs.record_file(path.relative_to(self.path).as_posix())

    def list_replaced_paths(self) -> list[Path]:
        """Return every path that the run may replace or delete."""
        return [self.path / name for name in (*self.output_names, *STATE_FILES, *self._list_obsolete_names())]

    def install_demo_corpus(self) -> None:
        """Move `DEMO_DIRECTORY` from `staging_directory` to `path`. Identical files there are left in place."""
        sources = [path for path in (self.staging_directory / DEMO_DIRECTORY).rglob("*") if path.is_file()]
        names = [source.relative_to(self.staging_directory).as_posix() for source in sources]
        identical_names = filecmp.cmpfiles(self.staging_directory, self.path, names, shallow=False)[0]
        names = sorted({*names} - {*identical_names})
        for name in names:
            self._outputs.check_replaceable(name)
        for name in names:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging_directory / name).replace(self.path / name)

    def prepare_checkpoint(self) -> None:
        """Prepare `state_directory` for checkpoints. Call it once the inputs are validated."""
        if self.is_resumed_in_place and not self.resume_checkpoint:
            self._write_settings()  # they may differ from those of the interrupted run
        self.checkpoint_path.parent.mkdir(exist_ok=True)
        self.event_directory.mkdir(exist_ok=True)
        if self.resume_checkpoint and not self.is_resumed_in_place:
            files.write(self.checkpoint_path, self.resume_checkpoint.read_bytes())

    def publish_outputs(self) -> None:
        """Copy the staged files to `path`, and delete the unmodified files of the run that they replace."""
        names = [name for name in self.output_names if (self.staging_directory / name).exists()]
        for name in names:  # a file may have appeared during training
            self._outputs.check_replaceable(name)
        obsolete_names = set(self._list_obsolete_names()).difference(names)
        for name in names:
            self._outputs.write_file(name, (self.staging_directory / name).read_bytes())
        _remove_paths([self.path / name for name in obsolete_names])
        self._remove_empty_event_directories([(self.path / name).parent for name in obsolete_names])
        if self.state_directory != self.path:
            for path in _find_event_files(self.state_directory):
                name = path.relative_to(self.state_directory).as_posix()
                (self.path / name).parent.mkdir(exist_ok=True)
                path.replace(self.path / name)
                self._outputs.record_file(name)
            for name in STATE_FILES:
                self._outputs.write_file(name, (self.state_directory / name).read_bytes())
        for name in STATE_DIRECTORIES:
            _remove_paths(list((self.path / name).glob(TEMPORARY_FILE_PATTERN)))
        _remove_paths(sorted(self.path.glob(f"{STAGING_PREFIX}*")))

    def _check_conflicts(self) -> None:
        for name in self.output_names:
            if (self.path / name).is_dir():
                raise OverwriteError(f"{self.path / name}: is a directory, but the run writes a file of that name")
        for name in STATE_DIRECTORIES:
            if os.path.lexists(self.path / name) and not (self.path / name).is_dir():
                raise OverwriteError(f"{self.path / name}: is a file, but the run writes a directory of that name")
        has_run = (self.path / MODEL_FILE).exists() or find_checkpoint(self.path) is not None
        if has_run and not (self.overwrite or self.is_resumed_in_place):
            raise OverwriteError(
                f"{self.path}: already contains a run. Set another hydra.run.dir, "
                "resume it with resume=DIRECTORY, or replace it with overwrite=true"
            )
        for name in (*self.output_names, *(() if self.is_resumed_in_place else SETTINGS_FILES)):
            self._outputs.check_replaceable(name)

    def _list_obsolete_names(self) -> list[str]:
        """Return the unmodified outputs and event files of the run that this one replaces, if there is one."""
        if self.state_directory == self.path:
            return []
        event_names = [path.relative_to(self.path).as_posix() for path in _find_event_files(self.path)]
        return [name for name in (*_ALL_OUTPUTS, *event_names) if self._outputs.is_owned(name)]

    def _list_current_event_files(self) -> list[Path]:
        return [path for path in _find_event_files(self.path) if path.name.endswith(self.event_suffix)]

    def _remove_empty_event_directories(self, paths: Sequence[Path]) -> None:
        for path in set(paths) - {self.path}:
            with contextlib.suppress(OSError):
                path.rmdir()

    def _write_settings(self) -> None:
        directory = OutputDirectory(self.state_directory, overwrite=True)
        for name, text in self.settings_files.items():
            directory.write_file(name, text)
        if self.overwrite and self.state_directory != self.path:
            (self.state_directory / OVERWRITE_MARKER).touch()


def _find_event_files(directory: Path) -> list[Path]:
    """Return the event files of the run in `directory`. A subdirectory with its own settings is another run."""
    nested_paths = directory.glob(f"{EVENT_DIRECTORY_PATTERN}/{EVENT_FILE_PATTERN}")
    return [
        *directory.glob(EVENT_FILE_PATTERN),
        *(path for path in nested_paths if not (path.parent / OVERRIDES_FILE).exists()),
    ]


def _remove_paths(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)  # Windows cannot delete a file that is memory-mapped
        else:
            path.unlink(missing_ok=True)
