"""`keep_rows`: every row of a table, with its original headings and cells."""

import pytest

from gender_torch.corpora import iter_utterances
from tests.support.corpus_layouts import COMMON_VOICE_HEADER, write_files


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_manifest_rows_keep_their_headings_order_and_duplicates(tmp_path, delimiter):
    lines = ["Export", ",File Path,Speaker ID,notes,notes,", "0,a.wav,007,x,y,", "", "1,a.wav,007,z,,", "2,,008,,,"]
    write_files(tmp_path, {"list.csv": "\ufeff" + "\n".join(lines).replace(",", delimiter)})
    utterances = list(iter_utterances(tmp_path / "list.csv", keep_rows=True))
    assert {tuple(utterance.row) for utterance in utterances} == {("", "File Path", "Speaker ID", "notes", "notes.1")}
    rows = [["0", "a.wav", "007", "x", "y"], ["1", "a.wav", "007", "z", ""], ["2", "", "008", "", ""]]
    assert [list(utterance.row.values()) for utterance in utterances] == rows
    assert [utterances[0].get_column(name) for name in ("speaker-id", "Speaker", "age")] == ["007", "007", None]
    assert [utterance.row for utterance in iter_utterances(tmp_path / "list.csv")] == [None, None]


@pytest.mark.parametrize("template", ["{}\n", "[{}]"])
def test_json_values_keep_their_text(tmp_path, template):
    item = '{"audio_filepath": "a.wav", "Speaker": 1.10, "tags": [1, "é", {"a": null}], "ok": true, "text": null}'
    write_files(tmp_path, {"list.json": template.format(item)})
    (utterance,) = iter_utterances(tmp_path / "list.json", keep_rows=True)
    assert list(utterance.row) == ["audio_filepath", "Speaker", "tags", "ok", "text"]
    assert list(utterance.row.values()) == ["a.wav", "1.10", '[1, "é", {"a": null}]', "true", ""]


def test_common_voice_rows_have_every_column(tmp_path):
    write_files(tmp_path, {"test.tsv": COMMON_VOICE_HEADER + 2 * 'kim\t1.mp3\t"Hello\t2\t\tmale\n'})
    first, second = iter_utterances(tmp_path / "test.tsv", keep_rows=True)
    assert first == second
    assert (list(first.row), first.get_column("sentence")) == (COMMON_VOICE_HEADER.split(), '"Hello')


def test_corpus_without_a_table_has_rows_of_its_metadata(tmp_path):
    write_files(tmp_path, {"wav.scp": "a a.wav\nb a.wav\n", "utt2spk": "a kim\nb kim\n", "a.wav": ""})
    rows = [utterance.row for utterance in iter_utterances(tmp_path, keep_rows=True)]
    assert rows == [{"speaker": "kim", "utterance": "a"}, {"speaker": "kim", "utterance": "b"}]
