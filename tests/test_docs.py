"""Runs each page's `sh` and `python` blocks in order, in a directory of sample files, and checks its links."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import numpy as np
import pytest
import soundfile

from gender_torch import cli
from gender_torch.cli.exit_status import BROKEN_PIPE_STATUS
from gender_torch.corpora import demo, select
from tests.support.paths import REPOSITORY_ROOT

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:gender-torch |python -m gender_torch[. ])([^|&;<>$`*?{}~]*)")
MULTIPROCESS_OPTION = re.compile(r"trainer=ddp|trainer\.devices")


def extract_examples(page):
    blocks = FENCE.findall(page.read_text(encoding="utf-8"))
    return [(tag, textwrap.dedent(code)) for _, tag, code in blocks if tag in ("sh", "python")]


def extract_prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def parse_command(line):
    """Return the arguments of `line` if it is a command that can run in this process, without a shell."""
    match = COMMAND.fullmatch(line.partition(" #")[0])
    return shlex.split(match[1]) if match and not MULTIPROCESS_OPTION.search(line) else None


def run_shell(code):
    for is_in_process, lines in itertools.groupby(
        code.replace("\\\n", " ").splitlines(), lambda line: bool(parse_command(line))
    ):
        if not is_in_process:
            script = "\n".join(lines)
            status = subprocess.run(["bash", "-eo", "pipefail", "-c", script], stdin=subprocess.DEVNULL).returncode
            assert status in (0, BROKEN_PIPE_STATUS), script
            continue
        for line in lines:
            try:
                with mock.patch.object(sys, "argv", ["gender-torch"]):
                    status = cli.main(parse_command(line))
            except SystemExit as system_exit:  # --help
                status = system_exit.code
            assert not status, line


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory, rows = tmp_path_factory.mktemp("samples"), ["path,gender,speaker"]
    utterances = select(demo.generate(tmp_path_factory.mktemp("utterances")), speakers=7, per_speaker=4).utterances
    for utterance in utterances:
        path = Path("corpus", utterance.gender, utterance.speaker, Path(utterance.path).name)
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(utterance.path, directory / path)
        rows.append(f"{path.as_posix()},{utterance.gender},{utterance.speaker}")
    (directory / "labels.csv").write_text("\n".join(rows) + "\n")
    (directory / "recordings").mkdir()
    for utterance in utterances[::16]:
        shutil.copy(utterance.path, directory / "recordings" / f"{utterance.speaker}.wav")
    shutil.copy(utterances[0].path, directory / "a.wav")
    show = np.concatenate([soundfile.read(utterance.path)[0] for utterance in utterances[:4] + utterances[-4:]])
    soundfile.write(directory / "show.mp3", show, demo.RATE)
    return directory


@pytest.fixture
def working_directory(samples, tmp_path, monkeypatch):
    shutil.copytree(samples, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.name)
def test_examples_run(page, working_directory):
    namespace = {"__name__": "__main__"}
    for number, (tag, code) in enumerate(extract_examples(page), 1):
        if tag == "sh":
            run_shell(code)
        else:
            exec(compile(code, f"{page.name}, example {number}", "exec"), namespace)


@pytest.mark.parametrize("code", ["gender-torch evaluate absent.csv", "gender-torch predict --absent", "false | cat"])
def test_failing_example_is_detected(code, working_directory):
    with pytest.raises(AssertionError, match=re.escape(code)):
        run_shell(code)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", extract_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_images_resolve(page):
    broken = []
    for link in re.findall(r"(?:\]\(|src=\")(?!\w+:)([^)\s\"]+)", re.sub(r"`[^`]*`", "", extract_prose(page))):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in list_anchors(target)):
            broken.append(link)
    assert broken == []
