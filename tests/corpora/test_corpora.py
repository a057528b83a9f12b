"""Each layout on a miniature copy. The files are empty: no reader decodes audio."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import soundfile

from gender_torch import audio
from gender_torch.corpora import demo, iter_utterances, read_corpus, select, split
from gender_torch.diagnostics import DiagnosticCode
from gender_torch.errors import InputError
from tests.support.corpus_layouts import COMMON_VOICE_HEADER, LAYOUTS, summarize_utterances, write_files


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_detected(tmp_path, layout):
    files, expected = LAYOUTS[layout]
    root = write_files(tmp_path / "é [1]", files)
    corpus = read_corpus(root)
    assert corpus.layout == layout
    assert summarize_utterances(corpus.utterances) == expected


@pytest.mark.parametrize("layout", ["TI-46", "TIMIT", "LibriSpeech", "VCTK", "VoxCeleb", "AudioMNIST", "Kaldi"])
def test_unlabelled_read_deduplicates_and_sets_speakers(tmp_path, layout):
    files, expected = LAYOUTS[layout]
    assert summarize_utterances(iter_utterances(write_files(tmp_path, files))) == expected


def test_ti46_gives_the_word_and_the_subset(tmp_path):
    rows = read_corpus(write_files(tmp_path, LAYOUTS["TI-46"][0])).utterances
    assert [(row.columns["word"], row.columns["subset"]) for row in rows] == [
        ("f", "ti_alpha"),
        ("zero", "ti20"),
    ]


@pytest.mark.parametrize("template", ["TRAIN/DR{}/{}/{}.WAV", "dr{}-{}/{}.wav"])
def test_both_timit_layouts_give_the_same_selection(tmp_path, template):
    speakers = [(1, "fzzz0"), (1, "mzzz0"), (2, "faaa0"), (2, "maaa0")]
    names = [template.format(*speaker, text) for speaker in speakers for text in ("sa1", "si9", "sx116", "sx26")]
    corpus = read_corpus(write_files(tmp_path, {name.upper() if "WAV" in name else name: "" for name in names}))
    rows = select(corpus, where={"sentence_type": "SX"}, speakers=1, per_speaker=1).utterances
    assert [(row.speaker, row.columns["sentence"]) for row in rows] == [
        ("fzzz0", "sx116"),
        ("mzzz0", "sx116"),
    ]


def test_subset_uses_speaker_table_of_ancestor_directory(tmp_path, monkeypatch):
    write_files(tmp_path, LAYOUTS["LibriSpeech"][0] | {"LibriSpeech/dev-clean/7/1/7-1-0000.flac": ""})
    monkeypatch.chdir(tmp_path / "LibriSpeech/dev-clean")
    corpus = read_corpus(".")
    assert summarize_utterances(corpus.utterances) == [("60-1-0000.flac", "male", "60", "dev")]
    assert corpus.excluded_row_counts == {"no gender": 1}


def test_one_common_voice_table_is_read_alone(tmp_path):
    corpus = read_corpus(write_files(tmp_path, LAYOUTS["Common Voice"][0]) / "cv/en/train.tsv")
    assert [(row.path, row.columns) for row in corpus.utterances] == [
        (f"{tmp_path}/cv/en/clips/1.mp3", {"age": "teens"})
    ]
    assert corpus.excluded_row_counts == {"no gender": 1}


def test_every_common_voice_clip_is_a_recording(tmp_path):
    rows = iter_utterances(write_files(tmp_path, LAYOUTS["Common Voice"][0]) / "cv/en")
    assert [os.path.basename(row.path) for row in rows] == [f"{n}.mp3" for n in range(1, 6)]


def test_common_voice_speaker_with_both_genders_is_excluded(tmp_path):
    rows = "kim\t1.mp3\tA\t2\t\tmale\nkim\t2.mp3\tA\t2\t\tfemale\nann\t3.mp3\tA\t2\t\tfemale\n"
    corpus = read_corpus(write_files(tmp_path, {"other.tsv": COMMON_VOICE_HEADER + rows}))
    assert summarize_utterances(corpus.utterances) == [("3.mp3", "female", "ann", None)]
    assert corpus.excluded_row_counts == {"speaker with both genders": 2}
    assert [note.code for note in corpus.notes] == [DiagnosticCode.GENDER_CONFLICT, DiagnosticCode.ROWS_EXCLUDED]
    assert "kim" in corpus.notes[0].message


def test_unsupported_kaldi_commands_are_reported_and_not_executed(tmp_path):
    scp = f"a audio/a.wav\nb touch {tmp_path}/ran |\nc flac -cds c.flac | sox - -t wav - speed 0.9 |\n"
    write_files(tmp_path, {"data/all/wav.scp": scp, "data/all/spk2gender": "a f\nb m\nc m\n", "audio/a.wav": ""})
    corpus = read_corpus(tmp_path / "data/all")
    assert [row.path for row in corpus.utterances] == [f"{tmp_path}/audio/a.wav"]
    assert corpus.excluded_row_counts == {"unsupported command in wav.scp": 2}
    assert corpus.notes[0].code == DiagnosticCode.UNSUPPORTED_COMMAND
    assert corpus.notes[0].message.endswith(": b, c.")
    assert [bool(row.error) for row in iter_utterances(tmp_path / "data/all/wav.scp")] == [
        False,
        True,
        True,
    ]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("template", ["{split}/{gender}/{speaker}/a.wav", "{gender}/{split}/{speaker}/a.wav"])
def test_directory_names_give_splits(tmp_path, template):
    rows = [("female", "ann", "test"), ("male", "bo", "train")]
    write_files(tmp_path, {template.format(gender=g, speaker=s, split=part): "" for g, s, part in rows})
    assert [row[1:4] for row in read_corpus(tmp_path).utterances] == rows


def test_single_gender_directory_is_a_corpus(tmp_path):
    corpus = read_corpus(write_files(tmp_path / "male", {"a.wav": "", "b.wav": ""}))
    assert [row.gender for row in corpus.utterances] == ["male", "male"]
    assert split(corpus, seed=0).notes[0].code == DiagnosticCode.NO_SPEAKER_IDS


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no such file or directory"),
        ({"notes.txt": "hello"}, "no audio files"),
        ({"19/198/19-198-0001.flac": ""}, "no gender labels found.*with its speaker table"),
        (
            {"a.csv": "path,gender\na.wav,f\n", "b.csv": "path,gender\nb.wav,m\n"},
            "specify one of .*a.csv, .*b.csv",
        ),
        ({"wav.scp": "a a.wav\n"}, "spk2gender: No such file"),
        ({"audioMNIST_meta.txt": "[", "01/0_01_0.wav": ""}, "not the speaker table of AudioMNIST"),
    ],
)
def test_invalid_corpus_directory_raises_with_cause(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        read_corpus(write_files(tmp_path / "corpus", files))


def test_mixed_directory_yields_every_audio_file(tmp_path):
    names = ["a.wav", "clean/dr1-fvmh0/sa1.wav", "female/b.mp3", "female/b.wav", "noisy/dr1-fvmh0/sa1.wav"]
    write_files(tmp_path, dict.fromkeys(names, "") | {"kaldi/wav.scp": "x x.wav", "train.tsv": "\udcff"})
    assert [row.path for row in iter_utterances(tmp_path)] == [f"{tmp_path}/{name}" for name in names]


def test_plain_directory_is_walked_lazily(tmp_path, monkeypatch):
    paths = (f"{tmp_path}/{n}.wav" for n in range(10))
    monkeypatch.setattr(audio, "find", lambda directory: paths)
    assert next(iter_utterances(tmp_path)).path == f"{tmp_path}/0.wav"
    assert len(list(paths)) == 9


@pytest.mark.parametrize("name", ["a.wav", "missing.wav", "missing.csv"])
def test_audio_or_missing_path_yields_one_utterance(tmp_path, name):
    assert [row.path for row in iter_utterances(write_files(tmp_path, {"a.wav": ""}) / name)] == [f"{tmp_path}/{name}"]


def corrupt_text(text, rng):
    fragments = [
        *"\0\t\n\r ,;|\"'{}[]:-.\\/#²",
        "\udcff",
        "\\u0000",
        "\\ud800",
        "nan",
        "1e999",
        "null",
        "9" * 30,
        "",
    ]
    for _ in range(rng.randint(1, 4)):
        index = rng.randrange(len(text) + 1)
        text = text[:index] + rng.choice(fragments) + text[index + rng.choice([0, 0, 1, 5, 30]) :]
    return text


@pytest.mark.parametrize("layout", [name for name, (files, _) in LAYOUTS.items() if any(files.values())])
def test_corrupted_table_gives_valid_utterances_or_input_error(tmp_path, layout):
    rng = random.Random(0)
    files = LAYOUTS[layout][0]
    tables = {name: text for name, text in files.items() if text}
    write_files(tmp_path, files)
    for _ in range(100):
        name = rng.choice(list(tables))
        write_files(tmp_path, tables | {name: corrupt_text(tables[name], rng)})
        try:
            rows = read_corpus(tmp_path).utterances
        except InputError as error:
            assert str(tmp_path) in str(error)
            continue
        assert len({row.name for row in rows}) == len(rows) > 0
        for row in rows:
            assert row.gender in ("female", "male") and row.split in (None, "train", "dev", "test")
            assert row.end is None or 0 <= (row.start or 0) < row.end
            assert b"\0" not in os.fsencode(row.path)


def test_the_demo_voices_are_seeded_and_differ_in_pitch(tmp_path):
    corpus, repeated, other = (demo.generate(tmp_path / str(n), seed) for n, seed in enumerate([0, 0, 1]))
    assert corpus.synthetic and len(corpus.utterances) == 192
    file_contents = [[Path(row.path).read_bytes() for row in each.utterances] for each in (corpus, repeated, other)]
    assert file_contents[0] == file_contents[1] != file_contents[2]
    pitches = {"female": [], "male": []}
    for row in corpus.utterances:
        samples, rate = soundfile.read(row.path)
        assert (len(samples), rate) == (16000, 16000)
        assert 0.1 < np.abs(samples).max() < 1 and 0 < np.abs(samples[:600]).max() < 0.01
        middle = samples[7600:8400]
        pitches[row.gender].append(rate / (50 + np.correlate(middle, middle, "full")[799 + 50 :].argmax()))
    assert np.median(pitches["female"]) == pytest.approx(210, rel=0.15)
    assert np.median(pitches["male"]) == pytest.approx(118, rel=0.15)


@pytest.mark.parametrize("path", ["", "en", "en/ss-corpus-en.tsv"])
def test_common_voice_spontaneous_speech_is_read(tmp_path, path):
    table = (
        "client_id\taudio_id\taudio_file\tduration_ms\tprompt_id\tvotes\tgender\tlanguage\tsplit\n"
        "ann\t1\t1.mp3\t800\t1\t1\tfemale_feminine\tEnglish\ttrain\n"
        "bo\t2\t2.mp3\t800\t1\t1\tmale_masculine\tEnglish\ttest\n"
        "cy\t3\t3.mp3\t800\t1\t0\tfemale_feminine\tEnglish\tunassigned\n"
        "di\t4\t\t800\t1\t0\tfemale_feminine\tEnglish\ttrain\n"
    )
    corpus = read_corpus(write_files(tmp_path, {"en/ss-corpus-en.tsv": table}) / path)
    assert [row[:4] for row in corpus.utterances] == [
        (f"{tmp_path}/en/audios/1.mp3", "female", "ann", "train"),
        (f"{tmp_path}/en/audios/2.mp3", "male", "bo", "test"),
        (f"{tmp_path}/en/audios/3.mp3", "female", "cy", None),
    ]
    assert corpus.excluded_row_counts == {"no path": 1}
