"""Refuses, before the work, an output that would replace an input, a recording or a model."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from gender_torch import files
from gender_torch.errors import InputError, OverwriteError

MODEL_EXTENSIONS = (".safetensors", ".ckpt")
HEADERLESS_AUDIO_EXTENSIONS = (".raw", ".pcm", ".gsm", ".ul", ".al", ".vox")
RESULT_COLUMN_SETS = ({"p_female"}, {"probability", "label_seconds"}, {"probability", "label", "start", "kind"})


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[str | None], *, is_model: bool = False) -> None:
    """Raise unless each of `outputs`, which the user named, can be written without destroying a user's file.

    `inputs` are the paths that the user named, with `-` for standard input. None is skipped in both. The outputs
    are also declared, so that a table that is opened later is checked too. Only if `is_model` may they
    have a model's extension.
    """
    output_paths = [path for path in outputs if path]
    real_paths = list(map(os.path.realpath, output_paths))
    for index, (path, real_path) in enumerate(zip(output_paths, real_paths, strict=True)):
        if real_path in real_paths[:index]:
            raise OverwriteError(f"{path}: is named for two outputs")
        if not files.is_stream(path):
            check_file_type(path, is_model=is_model)
            files.check_writable(path)
    protect_inputs(output_paths, [path for path in inputs if path])


def check_file_type(path: str, *, is_model: bool = False) -> None:
    """Raise `OverwriteError` if `path` is a recording by name or content, or names a model unless `is_model`."""
    from gender_torch.audio.directories import AUDIO_EXTENSION_PATTERN, VIDEO_EXTENSION_PATTERN, has_audio

    for name in (path, os.path.realpath(path)):
        has_media_extension = AUDIO_EXTENSION_PATTERN.search(name) or VIDEO_EXTENSION_PATTERN.search(name)
        if has_media_extension or (name.lower().endswith(MODEL_EXTENSIONS) and not is_model):
            raise OverwriteError(f"{path}: is the name of a recording or model, so results are not written to it")
    if os.path.isfile(path) and (path.lower().endswith(HEADERLESS_AUDIO_EXTENSIONS) or has_audio(path)):
        raise OverwriteError(f"{path}: is a recording, so results are not written to it")


def protect_inputs(output_paths: Sequence[str], input_paths: Sequence[str]) -> None:
    """Declare `output_paths`, and raise `OverwriteError` if one is among `input_paths` or is a table of their corpora.

    A table of a corpus directory is protected even if the command reads only the audio files beside it.
    """
    if not (existing_paths := list(filter(os.path.isfile, output_paths))):
        return
    files.declare_outputs(existing_paths)
    for path in input_paths:
        with suppress(OSError):  # standard input may have no descriptor
            files.check_input(sys.stdin.fileno() if path == "-" and sys.stdin else path)
    if not (input_directories := list(filter(os.path.isdir, input_paths))):
        return

    from gender_torch.corpora import read_corpus
    from gender_torch.corpora.readers.manifest import find_manifests

    input_ids = set(map(files.get_file_id, input_directories))
    corpus_directories: set[Path] = set()
    for path in existing_paths:
        for absolute_path in (Path(os.path.abspath(path)), Path(os.path.realpath(path))):
            if not input_ids.isdisjoint(map(files.get_file_id, absolute_path.parents)):
                if _is_manifest(path):
                    raise OverwriteError(f"{path}: is also an input")
                corpus_directories.add(absolute_path.parent)
    for directory in corpus_directories:
        with suppress(InputError):
            read_corpus(directory)  # its reader checks each table that it opens
    if any(map(_is_manifest, existing_paths)):
        for input_directory in input_directories:  # its manifest may be a link to the output
            with suppress(PermissionError):
                for manifest_path in find_manifests(input_directory):
                    files.check_input(manifest_path)


def _is_manifest(path: str) -> bool:
    """Return whether `path` is a table of recordings other than our own results."""
    from gender_torch.corpora.readers import headings, tables

    with suppress(InputError), files.suspend_input_checks(), tables.open_table(path) as table:
        for _, cells, _ in table.rows:
            is_result = any(names <= cells.keys() for names in RESULT_COLUMN_SETS)
            return not is_result and any(name in cells for name in headings.PRIMARY_NAMES["path"])
    return False
