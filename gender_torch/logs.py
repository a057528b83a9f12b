"""Messages and progress bars on standard error."""

import logging
import sys
from collections.abc import Iterable

from gender_torch.escaping import escape_unprintable

ERASE_LINE = "\r\x1b[K"  # removes a progress bar


class _StandardErrorHandler(logging.Handler):
    """Escapes control characters in a record's arguments, and prefixes warnings and errors with the program name."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is None:
            return
        message = str(record.msg)
        if record.args:
            message %= tuple(x if isinstance(x, int | float) else escape_unprintable(str(x)) for x in record.args)
        prefix = "gender-torch: " if record.levelno >= logging.WARNING else ""
        print(f"{ERASE_LINE if is_progress_visible() else ''}{prefix}{message}", file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Send the package's log records, from level INFO, to standard error. Call it in each process of a command."""
    logger = logging.getLogger("gender_torch")
    logger.handlers, logger.propagate = [_StandardErrorHandler()], False
    logger.setLevel(logging.INFO)


def is_progress_visible() -> bool:
    """Return whether standard error is a terminal. A log file gets no progress bars."""
    return sys.stderr is not None and sys.stderr.isatty()


def show_progress[T](results: Iterable[T], total: int | None = None) -> Iterable[T]:
    """Count `results`, of which there are `total`, in a progress bar that appears after one second."""
    if not is_progress_visible():
        return results
    from tqdm import tqdm

    return tqdm(results, total=total, unit=" recordings", delay=1, leave=False)
