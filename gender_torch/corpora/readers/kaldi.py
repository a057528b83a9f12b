"""A Kaldi data directory: `wav.scp`, and optionally `utt2spk`, `spk2gender` and `segments`."""

__lazy_modules__ = ["gender_torch.corpora.readers.kaldi_commands"]

import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping

from gender_torch.corpora.readers.kaldi_commands import Region, parse_command
from gender_torch.corpora.readers.published import parse_librispeech_reader
from gender_torch.corpora.readers.text import open_text
from gender_torch.corpora.readers.times import check_span, parse_time
from gender_torch.corpora.record import Corpus, Utterance, format_names, parse_gender, parse_split
from gender_torch.diagnostics import DiagnosticCode
from gender_torch.errors import InputError

NAME = "Kaldi"

# Abbreviations in the directory names of recipes: `tr05_real`, `dt05_real`, `et05_real`, `si_tr_s`.
_SPLIT_ABBREVIATIONS = {"tr": "train", "dt": "dev", "cv": "dev", "et": "test", "tt": "test"}
# A recipe's `train` or `all` often includes its held-out sets. The first occurrence of an utterance is retained.
_SPLIT_PRECEDENCE = ("test", "dev", "train", None)


def matches_layout(path: str) -> bool:
    """Return whether `path` is a data directory or its `wav.scp`."""
    return os.path.basename(path) == "wav.scp" or os.path.isfile(os.path.join(path, "wav.scp"))


def read_utterances(path: str, corpus: Corpus, *, labelled: bool) -> Iterator[Utterance]:
    """Read the data directory or `wav.scp` at `path`, and record exclusions in `corpus`.

    If `labelled`, entries with an unsupported command are excluded, and the classes come from `spk2gender`, or for
    another `corpus.label_column` from `utt2spk`, `text` or `utt2COLUMN`.
    """
    directory = path if os.path.isdir(path) else os.path.dirname(path)
    genders = _read_table(directory, "spk2gender", required=labelled and corpus.is_labelled_by_gender)
    return _read_directory(directory, None, genders, corpus, labelled)


def read_directories(directories: list[str], corpus: Corpus, *, labelled: bool) -> Iterator[Utterance]:
    """Read the sibling data `directories` of a recipe, whose names give the splits.

    A directory without `spk2gender` uses those of its siblings.
    """
    splits = {directory: _parse_directory_split(os.path.basename(directory)) for directory in directories}
    gender_tables = {directory: _read_table(directory, "spk2gender", required=False) for directory in directories}
    all_genders = ChainMap(*gender_tables.values())
    unlabelled = [directory for directory, table in gender_tables.items() if not table]
    if labelled and corpus.is_labelled_by_gender and unlabelled:
        corpus.add_note(
            DiagnosticCode.MISSING_GENDER_TABLE,
            f"No spk2gender in {format_names(unlabelled)}: only speakers listed in another one are used.",
        )
    for directory in sorted(directories, key=lambda directory: _SPLIT_PRECEDENCE.index(splits[directory])):
        genders = gender_tables[directory] or all_genders
        yield from _read_directory(directory, splits[directory], genders, corpus, labelled)


def _parse_directory_split(name: str) -> str | None:
    if split := parse_split(name, allow_prefix=True):
        return split
    expanded_name = re.sub("[a-z]+", lambda token: _SPLIT_ABBREVIATIONS.get(token[0], token[0]), name.lower())
    # As a prefix, `cv` is Common Voice and the other abbreviations are language codes.
    is_locale = re.match(r"(cv|tr|et|tt)[-_](?!no_dev|dev|cv)", name.lower())
    return None if is_locale else parse_split(expanded_name, allow_prefix=True)


def _read_directory(
    directory: str, split: str | None, genders: Mapping[str, str], corpus: Corpus, labelled: bool
) -> Iterator[Utterance]:
    scp_path = os.path.join(directory, "wav.scp")
    speakers = _read_table(directory, "utt2spk", required=False)
    entries = _read_table(directory, "wav.scp", required=True)
    sources = {recording_id: _parse_entry(entry, directory) for recording_id, entry in entries.items()}
    segments = _read_table(directory, "segments", required=False)
    # Unlabelled reads retain the IDs of utt2spk, which a predicted spk2gender has to match.
    readers = _map_chapters_to_readers(speakers, genders) if labelled else {}
    label_column, labels = corpus.label_column or "", {}
    if not corpus.is_labelled_by_gender:
        labels = _read_table(directory, "text" if label_column == "text" else f"utt2{label_column}", required=False)
    unsupported_ids = set()
    for utterance_id in segments or sources:
        recording_id, segment = utterance_id, None
        if segments:
            try:
                recording_id, segment = _parse_segment(segments[utterance_id])
            except InputError as error:
                raise InputError(f"{os.path.join(directory, 'segments')}, {utterance_id}: {error}") from None
        speaker = speakers.get(utterance_id)
        gender = parse_gender(genders.get(speaker or utterance_id, ""))
        speaker = speaker and readers.get(speaker, speaker)
        columns = {"utterance": utterance_id} | ({label_column: labels[utterance_id]} if utterance_id in labels else {})
        if source := sources.get(recording_id):
            path, region = source
            yield Utterance(path, gender, speaker, split, *(region.narrow_to(segment) if segment else region), columns)
            continue
        cause = "not in wav.scp"
        if recording_id in sources:
            cause = "unsupported command in wav.scp"
            unsupported_ids.add(recording_id)
        yield Utterance.from_error(f"{scp_path}: {utterance_id}", cause)._replace(speaker=speaker, columns=columns)
    if unsupported_ids:
        corpus.add_note(
            DiagnosticCode.UNSUPPORTED_COMMAND,
            f"Commands in {scp_path} are never executed. Unsupported: {format_names(unsupported_ids)}.",
        )


def _read_table(directory: str, file_name: str, *, required: bool) -> dict[str, str]:
    """Read lines that consist of a key, whitespace and a value."""
    path = os.path.join(directory, file_name)
    if not required and not os.path.exists(path):
        return {}
    table: dict[str, str] = {}
    with open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            if cells := line.strip().split(maxsplit=1):
                if len(cells) < 2:
                    raise InputError(f"{path}, line {line_number}: {cells[0]} has no value")
                if table.setdefault(cells[0], cells[1]) != cells[1]:
                    raise InputError(f"{path}, line {line_number}: {cells[0]} is listed with two values")
    return table


def _map_chapters_to_readers(speakers: dict[str, str], genders: Mapping[str, str]) -> dict[str, str]:
    """Map the `reader-chapter` speaker IDs of the LibriSpeech recipes to readers.

    The result is empty if a reader would have two genders: the IDs then belong to another corpus.
    """
    readers: dict[str, str] = {}
    for utterance_id, speaker in speakers.items():
        if speaker not in readers and (reader := parse_librispeech_reader(speaker, utterance_id)):
            readers[speaker] = reader
    labelled_readers = {(reader, genders[speaker]) for speaker, reader in readers.items() if speaker in genders}
    return readers if len(labelled_readers) == len(dict(labelled_readers)) else {}


def _parse_entry(entry: str, directory: str) -> tuple[str, Region] | None:
    """Return the file and region that a value of `wav.scp` denotes, or None for an unsupported command."""
    source = parse_command(entry[:-1]) if entry.endswith("|") else (entry, Region())
    return source and (_resolve_path(source[0], directory), source[1])


def _resolve_path(path: str, directory: str) -> str:
    """Relative paths start at the recipe's directory, which is typically two levels above `data/train`."""
    if os.path.isabs(path):
        return path
    candidates = [os.path.normpath(os.path.join(directory, *[os.pardir] * depth, path)) for depth in range(4)]
    return next(filter(os.path.exists, [*candidates, path]), candidates[0])


def _parse_segment(line: str) -> tuple[str, Region]:
    """Parse a recording ID, a start, an end (-1 for the end of the recording) and an optional zero-based channel."""
    recording_id, *cells = line.split()
    if len(cells) not in (2, 3) or (cells[2:] and not re.fullmatch("[0-9]", cells[2])):
        raise InputError(f"expected a recording ID, a start and an end, got '{line}'")
    start, end = parse_time(cells[0]), None if cells[1].partition(".")[0] == "-1" else parse_time(cells[1])
    check_span(start, end)
    return recording_id, Region(start, end, int(cells[2]) if cells[2:] else None)
