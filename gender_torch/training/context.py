"""The resources that the stages of a run share."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from gender_torch.logs import is_progress_visible
from gender_torch.training.checkpoints import CheckpointStore
from gender_torch.training.distributed import ProcessGroup
from gender_torch.training.utf8_paths import open_utf8_path


class RunContext(NamedTuple):
    seed: int
    group: ProcessGroup
    checkpoints: CheckpointStore
    writer: SummaryWriter
    scratch_directory: Path  # for temporary files, on the run directory's disk

    def create_progress_bar(self, description: str, total: int, unit: str) -> tqdm:
        """Return a bar that counts to `total`, and is drawn only by the primary rank on a terminal."""
        is_visible = self.group.is_primary and is_progress_visible()
        return tqdm(desc=description, total=total, unit=unit, disable=not is_visible)


class NullSummaryWriter(SummaryWriter):
    """Discards every call, on the ranks that do not write event files."""

    def __init__(self) -> None:
        pass

    def __getattribute__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


@contextlib.contextmanager
def open_summary_writer(directory: Path, filename_suffix: str) -> Iterator[SummaryWriter]:
    """Yield a writer of a new event file in `directory`, whose name ends with `filename_suffix`."""
    # On a full disk, TensorBoard's thread prints a traceback although the next write raises the same error.
    default_hook = threading.excepthook
    threading.excepthook = lambda failure: None if isinstance(failure.exc_value, OSError) else default_hook(failure)
    try:
        with open_utf8_path(directory) as name:
            writer = SummaryWriter(name, filename_suffix=filename_suffix)
            try:
                yield writer
            except BaseException:
                with contextlib.suppress(OSError):  # it would hide the original exception
                    writer.close()
                raise
            writer.close()
    finally:
        threading.excepthook = default_hook
