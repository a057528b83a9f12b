"""Writes results to standard output or a file."""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gender_torch import files

if TYPE_CHECKING:
    from gender_torch.inference.results import AnyPrediction

logger = logging.getLogger(__name__)


def log_prediction_message(prediction: "AnyPrediction") -> None:
    """Log the message of `prediction`, if it has one."""
    if prediction.message:
        logger.warning("%s: %s", prediction.path, prediction.message)


def write_lines(lines: Iterable[str], output: str | None) -> None:
    """Write `lines` to the path `output`, or to standard output if that is None.

    A stream gets each line at once. A file is replaced after the last line, and is unchanged if `lines` raises.
    """
    if output is None:
        for line in lines:
            try:
                print(line, end="", flush=True)
            except OSError as error:
                discard_standard_output()
                error.filename = "standard output"
                raise
        return
    encoded_lines = (line.encode(errors="surrogateescape") for line in lines)
    with files.name_os_errors(output):
        if files.is_stream(output):
            with open(output, "ab") as stream:
                for encoded_line in encoded_lines:
                    stream.write(encoded_line)
                    stream.flush()
            return
        # The spool file has no name, so a killed job does not leave it behind.
        with tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(output))) as spool:
            spool.writelines(encoded_lines)
            spool.seek(0)
            with files.replace_atomically(output) as temporary_path, open(temporary_path, "wb") as file:
                shutil.copyfileobj(spool, file)


def discard_standard_output() -> None:
    """Redirect standard output to the null device, so that Python does not repeat a failed write on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
