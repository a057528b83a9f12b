"""Converts the exceptions that end a command to a message and an exit status."""

import contextvars
import functools
import logging
from collections.abc import Callable, Sequence

from gender_torch import __version__
from gender_torch.cli.outputs import discard_standard_output
from gender_torch.errors import InputError, OverwriteError
from gender_torch.logs import configure_logging

Command = Callable[[Sequence[str]], int]

INTERRUPTED_STATUS, BROKEN_PIPE_STATUS = 130, 141  # what a POSIX shell reports for SIGINT and SIGPIPE

logger = logging.getLogger(__name__)


def handle_cli_errors(command: Command) -> Command:
    """Wrap `command` so that bad input, a full disk, Ctrl-C and a closed pipe give a status, not a traceback."""

    @functools.wraps(command)
    def run_command(arguments: Sequence[str]) -> int:
        if "--version" in arguments:
            print(f"gender-torch {__version__}")
            return 0
        configure_logging()
        try:
            return contextvars.copy_context().run(command, arguments)  # limits `files.declare_outputs` to this call
        except BrokenPipeError:
            discard_standard_output()
            return BROKEN_PIPE_STATUS
        except KeyboardInterrupt:
            return INTERRUPTED_STATUS
        except (InputError, OverwriteError, OSError, MemoryError) as error:
            if isinstance(error, OSError) and error.filename:
                logger.error("%s: %s", error.filename, error.strerror)
            else:
                logger.error(str(error) or "out of memory")
            return 1

    return run_command
