"""Common Voice: a locale directory with tab-separated tables whose cells are never quoted.

Scripted Speech has `clips/` and one table per split. Spontaneous Speech has `audios/` and one table,
`ss-corpus-LOCALE.tsv`, with a `split` column.
"""

import glob
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from operator import itemgetter

from gender_torch import LABELS
from gender_torch.corpora.readers.tables import deduplicate_headings
from gender_torch.corpora.readers.text import open_text
from gender_torch.corpora.record import (
    Corpus,
    Utterance,
    format_names,
    normalize_column_name,
    parse_gender,
    parse_split,
)
from gender_torch.diagnostics import DiagnosticCode
from gender_torch.errors import InputError

NAME = "Common Voice"

_SPLIT_TABLES = ("train", "dev", "test")
_VALIDATED_TABLES = (*_SPLIT_TABLES, "validated")  # the last is a superset of the others
_UNVALIDATED_TABLES = ("other", "invalidated")
_METADATA_COLUMNS = ("age", "accents", "accent", "variant", "locale", "language")


def matches_layout(path: str) -> bool:
    """Return whether `path` is a locale directory or one of its tables."""
    if os.path.isdir(path):
        tables = _find_validated_tables(path) | _find_tables(path, _UNVALIDATED_TABLES)
        return any(map(matches_layout, tables))
    if not path.lower().endswith(".tsv"):
        return False
    header: set[str] = set()
    with suppress(InputError), open_text(path) as file:
        header.update(_parse_header(file.readline()))
    directory = os.path.dirname(path)
    if "path" in header:
        return "client_id" in header and ("up_votes" in header or os.path.isdir(os.path.join(directory, "clips")))
    has_audios = os.path.isdir(os.path.join(directory, "audios"))
    return {"client_id", "audio_file"} <= header and (has_audios or {"prompt_id", "votes"} <= header)


def read_utterances(path: str, corpus: Corpus, *, labelled: bool) -> list[Utterance]:
    """Read the locale directory or table at `path`, and record exclusions in `corpus`.

    If `labelled`, unvalidated tables are read only when no validated clip has a gender, and speakers with both
    genders are excluded.
    """
    if corpus.keep_rows and not os.path.isdir(path):
        return list(_read_table(path, None, keep_rows=True))
    utterances: dict[str, Utterance] = {}
    _merge_tables(utterances, _find_validated_tables(path) if os.path.isdir(path) else {path: None}, corpus.keep_rows)
    unvalidated_tables = _find_tables(path, _UNVALIDATED_TABLES)
    is_gender_required = labelled and corpus.is_labelled_by_gender
    if not labelled or not any(not is_gender_required or x.gender in LABELS for x in utterances.values()):
        _merge_tables(utterances, unvalidated_tables, corpus.keep_rows)
    elif unvalidated_tables:
        corpus.add_note(
            DiagnosticCode.UNVALIDATED_CLIPS, f"Unvalidated clips are not used: {format_names(unvalidated_tables)}."
        )
    # An account can be shared or its profile edited. Users cannot correct a published corpus, so this is no error.
    female_speakers, male_speakers = (
        {utterance.speaker for utterance in utterances.values() if utterance.gender == label} for label in LABELS
    )
    if not is_gender_required or not (conflicts := female_speakers & male_speakers - {None}):
        return list(utterances.values())
    retained = [utterance for utterance in utterances.values() if utterance.speaker not in conflicts]
    corpus.excluded_row_counts["speaker with both genders"] += len(utterances) - len(retained)
    corpus.add_note(
        DiagnosticCode.GENDER_CONFLICT,
        f"Excluded as labelled both female and male: {format_names(map(str, conflicts), 3)}.",
    )
    return retained


def read_directories(directories: list[str], corpus: Corpus, *, labelled: bool) -> Iterator[Utterance]:
    """Read the locale `directories` of one release, each as `read_utterances` does."""
    for directory in directories:
        yield from read_utterances(directory, corpus, labelled=labelled)


def _find_tables(directory: str, names: tuple[str, ...]) -> dict[str, str | None]:
    """Map the path of each existing table to the split that its name denotes."""
    paths = {os.path.join(directory, f"{name}.tsv"): name for name in names}
    return {path: name if name in _SPLIT_TABLES else None for path, name in paths.items() if os.path.isfile(path)}


def _find_validated_tables(directory: str) -> dict[str, str | None]:
    spontaneous_names = sorted(name.removesuffix(".tsv") for name in glob.glob("ss-corpus*.tsv", root_dir=directory))
    return _find_tables(directory, (*_VALIDATED_TABLES, *spontaneous_names))


def _parse_header(line: str) -> list[str]:
    return list(map(normalize_column_name, line.split("\t")))


def _merge_tables(utterances: dict[str, Utterance], tables: dict[str, str | None], keep_rows: bool) -> None:
    for table_path, split in tables.items():
        for utterance in _read_table(table_path, split, keep_rows):
            utterances.setdefault(utterance.path, utterance)


def _read_table(table_path: str, table_split: str | None, keep_rows: bool) -> Iterator[Utterance]:
    """Tables have millions of rows, so equal speaker IDs and column mappings are stored once."""
    directory = os.path.join(os.path.dirname(table_path), "")

    @cache
    def parse_metadata(gender: str, split: str, *values: str) -> tuple[str | None, str | None, dict[str, str]]:
        columns = {name: value for name, value in zip(_METADATA_COLUMNS, values, strict=True) if value}
        return parse_gender(gender), table_split or parse_split(split), columns

    with open_text(table_path) as file:
        header = _parse_header(header_line := file.readline())
        headings = deduplicate_headings(header_line.split("\t"))
        path_column, audio_directory = ("path", "clips") if "path" in header else ("audio_file", "audios")
        audio_directory = os.path.join(directory, audio_directory, "")
        padding = [""] * len(header)  # completes a short row; index -1 is the value of an absent column
        names = (path_column, "client_id", "gender", "split", *_METADATA_COLUMNS)
        get_cells = itemgetter(*(header.index(name) if name in header else -1 for name in names))
        for line_number, line in enumerate(file, 2):
            cells = get_cells(all_cells := line.rstrip("\r\n").split("\t") + padding)
            row = dict(zip(headings, all_cells, strict=False)) if keep_rows else None
            if file_name := cells[0]:
                file_name += "" if "." in file_name else ".mp3"  # the first releases omit the extension
                path = (directory if "/" in file_name else audio_directory) + file_name
                gender, split, columns = parse_metadata(*cells[2:])
                yield Utterance(path, gender, sys.intern(cells[1]) or None, split, None, None, None, columns, None, row)
            elif line.strip():
                yield Utterance.from_error(f"{table_path}, line {line_number}", "no path")._replace(row=row)
