"""The single checkpoint of a run, which holds the current stage's state and the results of the finished stages."""

import io
import time
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from gender_torch import files
from gender_torch.errors import InputError
from gender_torch.models.migration import migrate_checkpoint

CHECKPOINT_FORMAT = 2
STATE_KEY = "gender_torch"
# A run with a stage for each of many classes has large checkpoints and short epochs, so it skips some checkpoints.
MAX_UNTHROTTLED_BYTES = 4 << 20
MAX_BYTES_PER_SECOND = 1 << 20


class CheckpointStore(TorchCheckpointIO):
    """Writes checkpoints to `path`, starting from the checkpoint at `resume_path` if there is one.

    Attributes:
        identity: Everything that determines the run's result; see `identity.py`.
        resumed_stage: The name of the stage that wrote `resume_path`.
        finished_states: The final state dict of each finished stage, by name.
        format_1_stages: The names of those stages that a format-1 run finished.
    """

    def __init__(self, path: Path, resume_path: Path | None = None) -> None:
        self.path, self.resume_path = path, resume_path
        state = read_checkpoint(resume_path)[STATE_KEY] if resume_path else {}
        self.identity: dict[str, Any] = state.get("identity", {})
        self.resumed_stage: str | None = state.get("stage")
        self.finished_states: dict[str, dict[str, Tensor]] = state.get("finished", {})
        self.format_1_stages: list[str] = state.get("format_1_stages", [])
        self._next_save_time = 0.0

    @property
    def is_save_due(self) -> bool:
        """Whether another checkpoint would stay within `MAX_BYTES_PER_SECOND`. Only the primary rank's value counts."""
        return time.monotonic() >= self._next_save_time

    def add_run_state(self, checkpoint: dict[str, Any], stage: str) -> None:
        """Add the run's state to the Lightning `checkpoint` of `stage`."""
        checkpoint[STATE_KEY] = {
            "format": CHECKPOINT_FORMAT,
            "identity": self.identity,
            "stage": stage,
            "finished": self.finished_states,
            "format_1_stages": self.format_1_stages,
        }

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path))

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Write atomically. Lightning's writer moves a file from the temporary directory, which is not atomic."""
        content = io.BytesIO()
        torch.save(checkpoint, content)
        files.write(path, content.getvalue())
        if content.getbuffer().nbytes > MAX_UNTHROTTLED_BYTES:
            self._next_save_time = time.monotonic() + content.getbuffer().nbytes / MAX_BYTES_PER_SECOND


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the Lightning checkpoint at `path`, migrated to the current format. Nothing in it is executed."""
    try:
        content = path.read_bytes()
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if archive.testzip():  # torch does not verify the checksums
                raise zipfile.BadZipFile
        checkpoint = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        state = checkpoint[STATE_KEY]
        if (version := int(state["format"])) <= CHECKPOINT_FORMAT:
            state.update(identity=dict(state["identity"]), stage=state["stage"], finished=dict(state["finished"]))
            if version == 1:
                migrate_checkpoint(checkpoint)
                state["format_1_stages"] = list(state["finished"])
            return checkpoint
    except Exception as error:  # unpickling raises many exception types
        raise InputError(f"{path}: damaged, or not a gender_torch checkpoint") from error
    raise InputError(f"{path}: checkpoint format {version} needs a newer gender_torch")
