"""Directories named by gender: `[split/]gender/[split/][speaker/]...`."""

import os
from collections import Counter

from gender_torch import LABELS
from gender_torch.corpora.record import Utterance, parse_gender, parse_split

NAME = "directories named by gender"


def label_files(root: str, paths: list[str]) -> list[Utterance]:
    """Return an utterance for each of `paths` below `root`. A file outside any gender directory has no gender."""
    partitions = {directory: _partition_at_gender(root, directory) for directory in set(map(os.path.dirname, paths))}
    # Val and Dev are also personal names, so they denote splits only if a training directory exists too.
    has_splits = any(
        parse_split(name) == "train" for parents, _, children in partitions.values() for name in parents + children[:1]
    )
    metadata = {}
    for directory, (parents, gender, children) in partitions.items():
        split = next(filter(None, map(parse_split, parents)), None)
        if has_splits and not split and children and (split := parse_split(children[0])):
            children = children[1:]
        metadata[directory] = gender, children[0] if children else None, split
    # female/01 and male/01 are different speakers.
    gender_counts = Counter(speaker for _, speaker in {fields[:2] for fields in metadata.values()})
    for directory, (gender, speaker, split) in metadata.items():
        if speaker and gender_counts[speaker] > 1:
            metadata[directory] = gender, f"{gender}/{speaker}", split
    return [Utterance(path, *metadata[os.path.dirname(path)]) for path in paths]


def _partition_at_gender(root: str, directory: str) -> tuple[list[str], str | None, list[str]]:
    """Return the path components before the first that names a gender, that gender, and the components after it."""
    names = [name for name in os.path.relpath(directory or os.curdir, root).split(os.sep) if name != os.curdir]
    for index, name in enumerate(names):
        if parse_gender(name) in LABELS:
            return names[:index], parse_gender(name), names[index + 1 :]
    root_gender = parse_gender(os.path.basename(os.path.abspath(root)))
    return ([], root_gender, names) if root_gender in LABELS else ([], None, [])
