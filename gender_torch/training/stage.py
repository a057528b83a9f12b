"""The Lightning module from which every trainer derives."""

import logging
import signal
import threading
import time
from typing import Any

from lightning import LightningModule, Trainer

from gender_torch.training.context import RunContext

LOG_INTERVAL_SECONDS = 30  # between progress lines, when stderr is not a terminal

logger = logging.getLogger(__name__)


class StageModule(LightningModule):
    """One resumable stage of a run, named `stage`, with at most `epoch_count` epochs and `step_count` of `step_unit`.

    An epoch is a single Lightning step, which avoids Lightning's overhead per step and tolerates uneven shards. A
    checkpoint follows each epoch. On resumption a finished stage only restores its state dict, and the interrupted
    stage continues from its last epoch. Stage names and the attribute names of submodules are checkpoint keys.
    """

    def __init__(self, context: RunContext, stage: str, epoch_count: int, step_count: int, step_unit: str) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.context, self.stage = context, stage
        self.epoch_count, self.step_count, self.step_unit = epoch_count, step_count, step_unit
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)

    def run_epoch(self, epoch: int) -> None:
        """Update the parameters for the zero-based `epoch`. Set `trainer.should_stop` to finish the stage early."""
        raise NotImplementedError

    def run_stage(self) -> None:
        """Train, resume or restore the stage, and leave its modules on the rank's device."""
        checkpoints, group = self.context.checkpoints, self.context.group
        if self.stage in checkpoints.finished_states:
            self.load_state_dict(checkpoints.finished_states[self.stage])
        else:
            trainer = Trainer(
                **group.lightning_arguments,
                max_epochs=self.epoch_count,
                plugins=[checkpoints],
                default_root_dir=self.context.scratch_directory,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                use_distributed_sampler=False,
            )
            resume_path = checkpoints.resume_path if self.stage == checkpoints.resumed_stage else None
            self._last_log_time = time.monotonic()
            with self.context.create_progress_bar(self.stage, self.step_count, self.step_unit) as self._progress_bar:
                try:
                    trainer.fit(self, [0], ckpt_path=resume_path, weights_only=True)
                except SystemExit as error:  # Lightning converts KeyboardInterrupt to this
                    raise error.__context__ or error from None
        self.to(group.device)  # Lightning moves the module to the CPU

    def report_progress(self, step: int, status: str = "") -> None:
        """Show that `step` steps are complete. `status`, such as the current loss, replaces the previous one."""
        if not self._progress_bar.disable:
            if status:
                self._progress_bar.set_postfix_str(status, refresh=False)
            self._progress_bar.update(step - self._progress_bar.n)
        elif self.context.group.is_primary and time.monotonic() - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            logger.info("%s: %s %d of %d %s", self.stage, self.step_unit, step, self.step_count, status)

    def configure_optimizers(self) -> Any:
        """Return no optimizer. A subclass overrides this to have its optimizers' state checkpointed."""

    def on_train_start(self) -> None:
        """Make SIGTERM end the process at once. Lightning's handler would finish the epoch and exit with status 0."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm_handler)

    def training_step(self, batch: int) -> None:
        self.run_epoch(self.current_epoch)

    def on_train_epoch_end(self) -> None:
        checkpoints = self.context.checkpoints
        if self.trainer.should_stop or self.current_epoch + 1 == self.epoch_count:
            checkpoints.finished_states[self.stage] = {k: v.cpu().clone() for k, v in self.state_dict().items()}
        if self.context.group.run_on_primary(lambda: checkpoints.is_save_due):
            self.trainer.save_checkpoint(checkpoints.path, weights_only=False)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.context.checkpoints.add_run_state(checkpoint, self.stage)
