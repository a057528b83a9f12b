"""Runs commands in the test process, and reads their outputs."""

import csv
import io
import json
import sys
from pathlib import Path
from unittest import mock

from gender_torch import cli

# Imported once by the fork server from which the tests start training processes.
PRELOADED_MODULES = ["gender_torch.train", "gender_torch.training.experiment", "torch._dynamo", "pytest"]


def run_command(capsys, *arguments):
    """Return the exit status, standard output and standard error of `gender-torch ARGUMENTS`."""
    capsys.readouterr()
    try:
        status = cli.main([*map(str, arguments)])
    except SystemExit as system_exit:
        status = system_exit.code
    return status, *capsys.readouterr()


def run_train_command(*arguments):
    """Return the exit status of `gender-torch train ARGUMENTS`."""
    with mock.patch.object(sys, "argv", ["train"]):
        return cli.main(["train", *map(str, arguments)])


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def read_metrics(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())


def read_tree(path, include_hidden=False):
    """Return {relative path: content} for the file `path` or the entries below it. A directory's content is None."""
    root = Path(path)
    entries = [root] if root.is_file() else root.rglob("*" if include_hidden else "[!.]*")
    return {str(entry.relative_to(root)): entry.read_bytes() if entry.is_file() else None for entry in entries}
