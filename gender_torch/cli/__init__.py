"""`gender-torch COMMAND`, and the code that the commands share. `--help` must not import torch."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from gender_torch import __version__
from gender_torch.cli.options import COMMANDS

SHELL_COMPLETION_OPTIONS = ("-sc", "--shell-completion")  # Hydra's completion script passes one without a command


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` (default: those of the process) name, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in SHELL_COMPLETION_OPTIONS:
        arguments = ["train", *arguments]
    parser = argparse.ArgumentParser(
        "gender-torch",
        description="Tell female-sounding from male-sounding voices.",
        epilog="\n".join(f"  {command:10}{description}" for command, description in COMMANDS.items())
        + "\n\ngender-torch COMMAND --help lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"gender-torch {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    return importlib.import_module(f"gender_torch.{command}").main(arguments[1:])
