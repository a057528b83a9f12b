import logging
import sys

import pytest

from gender_torch import logs


def test_arguments_are_escaped_and_only_warnings_are_prefixed(capsys):
    logs.configure_logging()
    logger = logging.getLogger("gender_torch.example")
    logger.info("Wrote %d to %s", 3, "a\nb")
    logger.warning("%s: 100%% silent", "\x1b[2J")
    assert capsys.readouterr().err == "Wrote 3 to a\\nb\ngender-torch: \\x1b[2J: 100% silent\n"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bar_needs_a_terminal(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    items = [1, 2]
    progress = logs.show_progress(items)
    assert (progress is not items, list(progress)) == (is_terminal, items)
