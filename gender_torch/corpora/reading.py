"""Detect the layout at a path and dispatch to its reader."""

import glob
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from types import ModuleType

from gender_torch import audio
from gender_torch.corpora.labels import group_by_folded_case, parse_label_column
from gender_torch.corpora.readers import common_voice, directories, kaldi, manifest, published, tables
from gender_torch.corpora.record import GENDER_COLUMN, METADATA_FIELDS, Corpus, Utterance, format_names
from gender_torch.corpora.validation import validate_utterances
from gender_torch.diagnostics import DiagnosticCode
from gender_torch.errors import InputError

_DIRECTORY_READERS = (kaldi, common_voice)  # layouts whose directory lists its utterances in tables


def read_corpus(path: str | os.PathLike[str], *, labelled: bool = True, label: str | None = None) -> Corpus:
    """List the utterances of the manifest or corpus directory at `path`, without decoding them.

    If `labelled`, utterances without a class are excluded and counted. The classes are the values of the column
    `label`, or by default the genders female and male.
    """
    path, label_column = os.fspath(path), parse_label_column(label) if labelled and label is not None else None
    if not os.path.exists(path):
        raise InputError(f"{path}: no such file or directory")
    if reader := _select_reader(path):
        corpus = Corpus(path, reader.NAME, label_column=label_column)
        return _populate_corpus(corpus, reader.read_utterances(path, corpus, labelled=labelled), labelled)
    nested_corpus = labelled and _read_subdirectories(path, labelled=True, label_column=label_column)
    return nested_corpus or _read_audio_files(path, labelled=labelled, label_column=label_column)


def read_utterance(utterance: Utterance, sample_rate: int | None = None) -> audio.Audio:
    """Decode the span and channel of `utterance` to mono samples at `sample_rate` (default: the file's rate)."""
    if utterance.error:
        raise audio.AudioError(utterance.path, utterance.error)
    samples, rate, note = audio.read(
        utterance.path, sample_rate, start=utterance.start, end=utterance.end, channel=utterance.channel
    )
    return audio.Audio(samples, rate, note or utterance.check_span_end(len(samples) / rate))


def is_collection(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a directory or an existing table. Any other path is treated as an audio file."""
    path = os.fspath(path)
    return os.path.isdir(path) or (
        (path.lower().endswith(tables.FILE_EXTENSIONS) or kaldi.matches_layout(path)) and os.path.isfile(path)
    )


def iter_utterances(
    path: str | os.PathLike[str], *, speakers: bool = False, keep_rows: bool = False
) -> Iterator[Utterance]:
    """Lazily yield the utterances, labelled or not, of the audio file, table or directory at `path`.

    A directory yields its audio files. It is read as a corpus if it has none, or if `speakers` are required.
    `keep_rows` yields every row of a table, duplicates included, with its cells in `Utterance.row`. Where there is no
    table, `row` has the speaker, gender, split and metadata that are known.
    """
    utterances = _list_utterances(os.fspath(path), speakers, keep_rows)
    return map(_fill_row, utterances) if keep_rows else utterances


def _fill_row(utterance: Utterance) -> Utterance:
    if utterance.row is not None:
        return utterance
    fields = {name: value for name in METADATA_FIELDS if (value := getattr(utterance, name))}
    return utterance._replace(row={**fields, **utterance.columns})


def _list_utterances(path: str, speakers: bool, keep_rows: bool) -> Iterator[Utterance]:
    if not is_collection(path):
        yield Utterance(path)
    elif reader := _select_reader(path):
        corpus = Corpus(path, reader.NAME, keep_rows=keep_rows)
        yield from validate_utterances(corpus, reader.read_utterances(path, corpus, labelled=False), labelled=False)
    else:
        utterances = (utterance for _, utterance in published.identify_files(audio.find(path)) if utterance)
        if (first_utterance := next(utterances, None)) and not speakers:
            yield first_utterance
            yield from utterances
        elif nested_corpus := _read_subdirectories(path, labelled=False, keep_rows=keep_rows):
            yield from nested_corpus.utterances
        elif len(manifest_paths := manifest.find_manifests(path)) == 1:
            yield from _list_utterances(manifest_paths[0], False, keep_rows)
        elif first_utterance:
            yield from _read_audio_files(path, labelled=False).utterances


def _select_reader(path: str) -> ModuleType | None:
    """Return the reader of the tables at `path`, or None for a directory that has to be searched."""
    default = None if os.path.isdir(path) else manifest
    return next((reader for reader in _DIRECTORY_READERS if reader.matches_layout(path)), default)


def _populate_corpus(corpus: Corpus, utterances: Iterable[Utterance], labelled: bool) -> Corpus:
    corpus.utterances = list(validate_utterances(corpus, utterances, labelled=labelled))
    for reason, row_count in corpus.excluded_row_counts.items():
        corpus.add_note(DiagnosticCode.ROWS_EXCLUDED, f"Left out ({reason}): {row_count} rows.")
    labels = {utterance.label for utterance in corpus.utterances if utterance.label}
    if variants := [" and ".join(group) for group in group_by_folded_case(sorted(labels)).values() if len(group) > 1]:
        message = f"Labels that differ only in letter case are different classes: {format_names(variants)}."
        corpus.add_note(DiagnosticCode.LABEL_CASE_VARIANTS, message)
    return corpus


def _read_subdirectories(
    path: str, *, labelled: bool, keep_rows: bool = False, label_column: str | None = None
) -> Corpus | None:
    """Read the Kaldi data directories or Common Voice locales one or two levels below `path`, if there are any."""
    for pattern in ("*/", "*/*/"):
        directories_by_reader: dict[ModuleType, list[str]] = {}
        for name in sorted(glob.glob(pattern, root_dir=path)):
            if reader := _select_reader(directory := os.path.join(path, name[:-1])):
                directories_by_reader.setdefault(reader, []).append(directory)
        if directories_by_reader:
            break
    else:
        return None
    layout = format_names(reader.NAME for reader in directories_by_reader)
    corpus = Corpus(path, layout, keep_rows=keep_rows, label_column=label_column)
    corpus.add_note(DiagnosticCode.CORPUS_SOURCE, f"Read from {format_names(chain(*directories_by_reader.values()))}.")
    utterances = chain.from_iterable(
        reader.read_directories(paths, corpus, labelled=labelled) for reader, paths in directories_by_reader.items()
    )
    return _populate_corpus(corpus, utterances, labelled)


def _read_audio_files(path: str, *, labelled: bool, label_column: str | None = None) -> Corpus:
    """Label the audio files below `path` by a published naming scheme, else by a manifest, else by directory name."""
    entries = list(published.identify_files(audio.find(path)))
    layouts = {layout for layout, _ in entries if layout}
    manifest_paths = manifest.find_manifests(path, label_column or GENDER_COLUMN) if labelled and not layouts else []
    if len(manifest_paths) == 1:
        corpus = read_corpus(manifest_paths[0], label=label_column)
        corpus.add_note(DiagnosticCode.CORPUS_SOURCE, f"Read from {manifest_paths[0]}.")
        return corpus
    identified = [utterance for layout, utterance in entries if utterance and layout]
    unidentified_paths = [utterance.path for layout, utterance in entries if utterance and not layout]
    remaining = directories.label_files(path, unidentified_paths)
    if any(utterance.gender for utterance in remaining):
        layouts.add(directories.NAME)
    if labelled and not layouts:
        if manifest_paths:
            raise InputError(f"{path}: contains several manifests; specify one of {format_names(manifest_paths)}")
        if entries and label_column not in (None, GENDER_COLUMN):
            raise InputError(f"{path}: contains no manifest with the columns path and {label_column}")
        raise InputError(
            f"{path}: {'no gender labels found' if entries else 'no audio files'}. Expected directories named "
            "female and male, a manifest with the columns path and gender, a Kaldi or Common Voice directory, "
            f"or one of {format_names(layout.name for layout in published.LAYOUTS)} with its speaker table"
        )
    corpus = Corpus(path, format_names(layouts) or "directory", label_column=label_column)
    if copy_count := sum(utterance is None for _, utterance in entries):
        corpus.excluded_row_counts["second copy or microphone"] = copy_count
    return _populate_corpus(corpus, identified + remaining, labelled)
