"""Corpora whose file names give the speaker: TI-46, TIMIT, LibriSpeech, VCTK, VoxCeleb, AudioMNIST.

Each file is identified independently, with the speaker table in its nearest ancestor directory. Any subdirectory
of a corpus can therefore be read, at any depth.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import groupby
from typing import NamedTuple

from gender_torch.corpora.readers.text import open_text
from gender_torch.corpora.record import Utterance, normalize_column_name, parse_gender, parse_split
from gender_torch.errors import InputError

Metadata = Mapping[str, str]  # `speaker`, `gender`, `split` and any other columns

_TI20_WORDS = {
    "00": "zero", "01": "one", "02": "two", "03": "three", "04": "four",
    "05": "five", "06": "six", "07": "seven", "08": "eight", "09": "nine",
    "en": "enter", "er": "erase", "go": "go", "hp": "help", "no": "no",
    "rb": "rubout", "rp": "repeat", "sp": "stop", "st": "start", "ys": "yes",
}  # fmt: skip


class Layout(NamedTuple):
    name: str
    pattern: re.Pattern[str]  # matches the end of the lower-case absolute path; named groups are metadata
    derive_metadata: Callable[[Metadata], Metadata] = dict  # computes further fields
    table_names: tuple[str, ...] = ()
    parse_table: Callable[[str], dict[str, Metadata]] | None = None  # text -> metadata by speaker


def _derive_ti46_metadata(metadata: Metadata) -> Metadata:
    """`00f1set0` is word 00, speaker f1, session e, token 0. Session e is the train split, 1 to 8 the test split."""
    code = metadata["word"]
    return {
        "word": _TI20_WORDS.get(code, code[1]),
        "subset": "ti20" if code in _TI20_WORDS else "ti_alpha",
        "split": "train" if metadata["session"] == "e" else "test",
    }


def _parse_librispeech_table(text: str) -> dict[str, Metadata]:
    """ID | SEX | SUBSET | MINUTES | NAME, where the name may contain the delimiter."""
    rows = ([cell.strip() for cell in line.split("|")] for line in text.splitlines())
    return {row[0]: {"gender": row[1], "split": row[2], "subset": row[2]} for row in rows if len(row) > 2}


def _parse_vctk_table(text: str) -> dict[str, Metadata]:
    """ID AGE GENDER ACCENTS REGION. Before release 0.92, speaker p225 is listed as 225."""
    rows = (line.split() for line in text.splitlines())
    return {
        f"p{row[0]}" if row[0].isdigit() else row[0]: {
            "age": row[1],
            "gender": row[2],
            "accent": "".join(row[3:4]),
        }
        for row in rows
        if len(row) > 2
    }


def _parse_voxceleb_table(text: str) -> dict[str, Metadata]:
    """Tabs in VoxCeleb1, padded commas in VoxCeleb2. Their `dev` set is the train split."""
    header, *rows = (re.split(r"\t" if "\t" in text else ",", line) for line in text.split("\n"))
    speakers: dict[str, Metadata] = {}
    for row in rows:
        metadata = dict(zip(map(normalize_column_name, header), map(str.strip, row), strict=False))
        speaker = metadata.pop("voxceleb1_id", "") or metadata.pop("voxceleb2_id", "")
        speakers[speaker] = metadata | {"split": metadata.pop("set", "").lower().replace("dev", "train")}
    return speakers


def _parse_audiomnist_table(text: str) -> dict[str, Metadata]:
    """One JSON object of speakers, although the extension is `.txt`."""
    speakers = json.loads(text).items()
    return {
        name: {normalize_column_name(key): str(value) for key, value in metadata.items()} for name, metadata in speakers
    }


LAYOUTS = (
    Layout(
        "TI-46",
        re.compile(
            rf"/(?P<word>0[a-z]|{'|'.join(_TI20_WORDS)})(?P<speaker>(?P<gender>[fm])[1-8])"
            r"s(?P<session>[e1-8])t\d\.[^/]+$"
        ),
        _derive_ti46_metadata,
    ),
    Layout(
        "TIMIT",
        re.compile(
            r"/(?:(?P<split>train|test)/)?(?P<dialect>dr[1-8])[/-](?P<speaker>(?P<gender>[fm])[a-z]{3}\d)"
            r"/(?P<sentence>(?P<sentence_type>s[aix])\d+)[^/]+$"
        ),
    ),
    Layout(
        "LibriSpeech",
        re.compile(r"/(?P<speaker>\d+)[-_](?P<chapter>\d+)[-_]\d[^/]+$"),
        table_names=("SPEAKERS.TXT", "SPEAKERS.txt", "speakers.txt"),
        parse_table=_parse_librispeech_table,
    ),
    Layout(
        "VCTK",
        re.compile(r"/(?P<speaker>[ps]\d+)_(?P<sentence>\d+)[^/]+$"),
        table_names=("speaker-info.txt",),
        parse_table=_parse_vctk_table,
    ),
    Layout(
        "VoxCeleb",
        re.compile(r"/(?P<speaker>id\d{5})/[^/]+/[^/]+$"),
        table_names=("vox1_meta.csv", "vox2_meta.csv"),
        parse_table=_parse_voxceleb_table,
    ),
    Layout(
        "AudioMNIST",
        re.compile(r"/(?P<word>\d)_(?P<speaker>\d\d)_\d[^/]+$"),
        table_names=("audioMNIST_meta.txt",),
        parse_table=_parse_audiomnist_table,
    ),
)

# The suffix in which copies of one recording differ: VCTK's microphone, and extensions as in SA1.WAV.wav.
_COPY_SUFFIX = re.compile(r"(_mic\d)?(\.[a-z]\w+)+$")
_READER_CHAPTER_ID = re.compile(r"(?P<reader>(?:(?:lbi|libri\w*|sp[\d.]+)[-_])*\d{1,4})[-_]\d{1,6}")
_LIBRISPEECH_UTTERANCE_SUFFIX = re.compile(r"[-_](\d{4}|\d{6}_\d{6})(\.\w+)?")  # the second form is LibriTTS's


def identify_files(paths: Iterable[str]) -> Iterator[tuple[str | None, Utterance | None]]:
    """Lazily yield the layout name (or None) and the utterance (or None for a second copy) of each of `paths`."""

    @cache
    def find_speaker_table(layout: Layout, directory: str) -> dict[str, Metadata] | None:
        table_paths = [path for name in layout.table_names if os.path.isfile(path := os.path.join(directory, name))]
        if table_paths:
            return {speaker: row for path in table_paths for speaker, row in _read_table(layout, path).items()}
        parent = os.path.dirname(directory)
        return None if parent == directory else find_speaker_table(layout, parent)

    for directory, sibling_paths in groupby(paths, os.path.dirname):
        directory = os.path.abspath(directory)
        prefix, seen_stems = directory.replace(os.sep, "/").lower() + "/", set()
        for path in sibling_paths:
            file_name = os.path.basename(path).lower()
            for layout in LAYOUTS:
                match = layout.pattern.search(prefix + file_name)
                if match and (table := find_speaker_table(layout, directory) if layout.table_names else {}) is not None:
                    metadata = match.groupdict("") | dict(table.get(match["speaker"], {}))
                    metadata |= layout.derive_metadata(metadata)
                    stem = _COPY_SUFFIX.sub("", file_name)
                    yield layout.name, None if stem in seen_stems else _build_utterance(path, metadata)
                    seen_stems.add(stem)
                    break
            else:
                yield None, Utterance(path)


def parse_librispeech_reader(speaker: str, utterance_name: str) -> str | None:
    """Return the reader if `speaker` is a LibriSpeech `reader-chapter` ID, as in Kaldi's and SpeechBrain's recipes.

    `utterance_name`, an utterance ID or a file name, must confirm it by being `reader-chapter-NNNN`.
    """
    if utterance_name.startswith(speaker) and _LIBRISPEECH_UTTERANCE_SUFFIX.fullmatch(utterance_name, len(speaker)):
        match = _READER_CHAPTER_ID.fullmatch(speaker)
        return match and match["reader"]
    return None


def _build_utterance(path: str, metadata: dict[str, str]) -> Utterance:
    gender, speaker, split = (metadata.pop(name, "") for name in ("gender", "speaker", "split"))
    return Utterance(path, parse_gender(gender), speaker, parse_split(split), columns=metadata)


def _read_table(layout: Layout, path: str) -> dict[str, Metadata]:
    assert layout.parse_table
    with open_text(path) as file:
        text = file.read()
    try:
        return layout.parse_table(text)
    except (ValueError, AttributeError, RecursionError):
        raise InputError(f"{path}: not the speaker table of {layout.name}") from None
