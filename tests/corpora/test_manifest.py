import csv
import json
import random
import zipfile
from datetime import time, timedelta

import openpyxl
import pytest

from gender_torch.corpora import iter_utterances, read_corpus, read_utterance
from gender_torch.corpora.readers import text
from gender_torch.errors import InputError

CANONICAL_CSV = "path,gender,speaker,split\na/1.wav,female,007,train\nb/2.wav,male,7,test\n"


@pytest.fixture
def read_manifest(tmp_path):
    def write_and_read(content, name="list.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_corpus(tmp_path / name, **options)

    return write_and_read


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_CSV,
        CANONICAL_CSV.replace(",", ";"),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace(",", " , "),
        CANONICAL_CSV.replace("female", "Ｆ."),
        CANONICAL_CSV.replace("/", "\\"),
        CANONICAL_CSV.replace("\n", "\r"),
        CANONICAL_CSV.replace("\n", ",,\r\n"),
        CANONICAL_CSV.replace("\n", "\n\n,,,\n"),
        "\ufeff" + CANONICAL_CSV.rstrip(),
        "Voices, by path,,\nFile\n\n" + CANONICAL_CSV,
        "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
        CANONICAL_CSV + "path,gender,speaker,split\n",
        'Split,Sex,Speaker ID,File name\nTRAIN,F, "007" ,a/1.wav\nTesting,Male,7,"b/2.wav"\n',
        '{"path": "a/1.wav", "Gender": "F", "speaker": "007", "split": "train"}\n\n'
        '{"audio_filepath": "b/2.wav", "gender": "m", "speaker": 7, "split": "test", "end": null}\n',
        '[\n {"path": "a/1.wav", "gender": "F", "speaker": "007", "split": "train"},\n'
        ' {"path": "b/2.wav", "gender": "m", "speaker": 7, "split": "test"}\n]',
    ],
)
def test_format_variants_equal_canonical_manifest(read_manifest, tmp_path, content):
    corpus = read_manifest(content)
    assert [tuple(row) for row in corpus.utterances] == [
        (f"{tmp_path}/a/1.wav", "female", "007", "train", None, None, None, {}, None, None, None),
        (f"{tmp_path}/b/2.wav", "male", "7", "test", None, None, None, {}, None, None, None),
    ]
    assert not corpus.excluded_row_counts


def test_paths_are_relative_to_manifest_directory(tmp_path, monkeypatch):
    (tmp_path / "list.csv").write_text("path,gender\n../a.wav,f\n/data/b.wav,m\n")
    monkeypatch.chdir(tmp_path)
    assert [row.path for row in read_corpus("list.csv").utterances] == ["../a.wav", "/data/b.wav"]


def test_excluded_rows_are_counted_by_reason(read_manifest):
    corpus = read_manifest("path,gender\na.wav,f\n./a.wav,F\nb.wav,\nc.wav\nd.wav,Other\n,m\n")
    assert len(corpus.utterances) == 1
    assert corpus.excluded_row_counts == {"duplicate": 1, "no gender": 2, "gender 'other'": 1, "no path": 1}


@pytest.mark.parametrize(
    "content",
    [
        "path,gender,start,end\na.wav,f,,1.5\na.wav,m,61.5,\n",
        "path;gender;Start (s);End (s)\na.wav;f;0;1,5\na.wav;m;61,5;\n",
        "path,gender,start,end\na.wav,f,0:00,0:01.5\na.wav,m,00:01:01.500,\n",
        '{"path":"a.wav","gender":"f","offset":0,"duration":1.5}\n{"path":"a.wav","gender":"m","offset":61.5}',
    ],
)
def test_spans_of_one_file_are_separate_utterances(read_manifest, tmp_path, content):
    rows = read_manifest(content).utterances
    assert [(row.start or 0, row.end) for row in rows] == [(0, 1.5), (61.5, None)]
    assert [row.name for row in rows] == [f"{tmp_path}/a.wav#t=0,1.5", f"{tmp_path}/a.wav#t=61.5"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path,gender\na.wav,0\nb.wav,1\n", "line 2: the gender '0' is ambiguous"),
        ("path,gender,speaker\na.wav,f,kim\nb.wav,m,kim\n", "both female and male: speaker kim"),
        ("path,gender\na.wav,f\na.wav,m\n", "both female and male: .*a.wav"),
        ("path,speaker\na.wav,kim\n", "no `gender` column among path, speaker"),
        ("path,gender,Gender\na.wav,f,m\n", "two columns are named `gender`"),
        ("path,gender\na.wav,child\n", "no recording labelled female or male .*gender 'child': 1"),
        ("path,gender,split\na.wav,f,later\n", "line 2: the split 'later'"),
        ("path,gender,start,end\na.wav,f,2,1\n", "line 2: the end, 1, is not after"),
        ("path;gender;start_ms\na.wav;f;1.500\n", "line 2: the separator in '1.500'"),
        ("path,gender,start\na.wav,f,nan\n", "line 2: 'nan' is not a time"),
        ("title\npath,gender\na.wav,f\nb,c.wav,m\n", "line 4: more cells than the header"),
        ('path,gender,text\na.wav,f,"Well\nb.wav,m,so"\n', "line 2: a quote is not closed"),
        ('text,path,gender\n"Well,a.wav,f\nso",b.wav,m\n', "line 2: a quote is not closed"),
        ('path\ttext\tgender\na.wav\tYes\tm\nb.wav\t"Well\tf\n', "line 3: a quote is not closed"),
        ('{"path": "a.wav", "gender": "f"}\n[1]\n', "line 2: expected one JSON object per line"),
        ('[\n{"path": "a.wav", "gender": "f"},\n', "invalid JSON"),
        ('[{"path": "a.wav", "gender": "f"}, 1]', "item 2: expected a JSON object"),
        ('{"path": "a\\ud800.wav", "gender": "f"}', "line 1: .* unpaired surrogate"),
        ("path,gender\na\0.wav,f\n", "contains a NUL"),
        ("a.wav,female\n", "no header with a `path` column"),
        ("", "no header with a `path` column"),
        (CANONICAL_CSV.encode("utf-16"), "not UTF-8 text"),
    ],
)
def test_invalid_manifest_raises_with_cause(read_manifest, content, cause):
    with pytest.raises(InputError, match=f"list.csv.*{cause}"):
        read_manifest(content)


def test_table_above_size_limit_raises(read_manifest, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", len(CANONICAL_CSV) - 1)
    with pytest.raises(InputError, match="larger than"):
        read_manifest(CANONICAL_CSV)


def test_recordings_need_no_labels(tmp_path):
    (tmp_path / "paths.txt").write_text("path\na.wav\nb.wav\n")
    (tmp_path / "mixed.csv").write_text("path,gender,speaker\na.wav,f,kim\nb.wav,m,kim\nc.wav,1,\n")
    assert [row.path for row in iter_utterances(tmp_path / "paths.txt")] == [f"{tmp_path}/{n}.wav" for n in "ab"]
    assert [row.gender for row in iter_utterances(tmp_path / "mixed.csv")] == ["female", "male", None]


@pytest.mark.parametrize("delimiter", [",", ";", "\t", None])
def test_csv_and_json_writers_round_trip(tmp_path, delimiter):
    rng = random.Random(0)

    def generate_text():
        return "x" + "".join(rng.choices("ab0 é声,;\t|\"'=#\n", k=rng.randrange(8))) + "y"

    rows = [
        {"speaker": f"{i}{generate_text()}", "path": f"{i}{generate_text()}.wav", "gender": "male"} for i in range(300)
    ]
    rows = [row | {"note": generate_text()} for row in rows]
    with open(tmp_path / "list.txt", "w", encoding="utf-8", newline="") as file:
        if delimiter:
            csv.writer(file, delimiter=delimiter).writerows([list(rows[0]), *map(dict.values, rows)])
        else:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    utterances = read_corpus(tmp_path / "list.txt").utterances
    assert [(row.speaker, row.path, row.columns["note"]) for row in utterances] == [
        (row["speaker"], f"{tmp_path}/{row['path']}", row["note"]) for row in rows
    ]


@pytest.mark.parametrize(("listed", "stored"), [("e\u0301", "\xe9"), ("\xe9", "e\u0301"), ("a\\b", "a\\b")])
def test_path_resolves_in_either_unicode_normalization_form(tmp_path, listed, stored):
    (tmp_path / f"{stored}.wav").touch()
    (tmp_path / "list.csv").write_text(f"path,gender\n{listed}.wav,f\n", encoding="utf-8")
    assert (tmp_path / f"{stored}.wav").samefile(read_corpus(tmp_path / "list.csv").utterances[0].path)


def test_blank_path_yields_an_error_record_with_its_line(tmp_path):
    (tmp_path / "list.csv").write_text("path,speaker\n,ann\na.wav,bo\n  ,cy\n")
    utterances = list(iter_utterances(tmp_path / "list.csv"))
    assert [row.error for row in utterances] == ["no path", None, "no path"]
    with pytest.raises(InputError, match=r"list\.csv, line 4"):
        read_utterance(utterances[2])


def test_rows_before_a_syntax_error_are_yielded(tmp_path):
    (tmp_path / "list.csv").write_text("path,channel\na.wav,1\nb.wav,1,extra\n")
    utterances = iter_utterances(tmp_path / "list.csv")
    assert next(utterances).name == f"{tmp_path}/a.wav#channel=1"
    with pytest.raises(InputError, match="line 3"):
        next(utterances)


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_workbook_cells_of_every_type_are_read(tmp_path):
    rows = [
        ["Interviews"],
        [],
        [None, "File", "Sex", "Speaker", "Start", "End", "Channel"],
        [None, "a.wav", "F", "007", 0, 1.5, 0],
        [],
        [None, "a.wav", "M", 7, time(0, 1, 2, 500000), timedelta(hours=25), 1],
    ]
    path = write_workbook(tmp_path / "list.xlsx", Notes=[["Collected in May"]], Data=rows)
    expected = [("female", "007", None, 0, 1.5, 0), ("male", "7", None, 62.5, 90000, 1)]
    for utterances in (read_corpus(path).utterances, read_corpus(tmp_path).utterances, iter_utterances(path)):
        assert [row[1:7] for row in utterances] == expected


@pytest.mark.parametrize(
    ("sheets", "cause"),
    [
        ({"train": [["path"], ["a.wav"]], "test": [["path"], ["b.wav"]]}, "the sheets test, train"),
        ({"data": [["name"]]}, "no header"),
        ({"data": [[], ["path", "start"], ["a.wav", "#REF!"]]}, "row 3: '#REF!' is not a time"),
    ],
)
def test_invalid_workbook_raises_with_cause(tmp_path, sheets, cause):
    with pytest.raises(InputError, match=f"list.xlsx.*{cause}"):
        read_corpus(write_workbook(tmp_path / "list.xlsx", **sheets), labelled=False)


@pytest.mark.parametrize("name", ["list.xlsx", "list.xls", "list.ods"])
def test_corrupt_workbook_raises(read_manifest, name):
    with pytest.raises(InputError, match=f"{name}: cannot read the workbook"):
        read_manifest(CANONICAL_CSV, name)


@pytest.mark.parametrize(("name", "limit"), [("MAX_WORKBOOK_BYTES", 50_000), ("MAX_SHEET_CELL_COUNT", 1001)])
def test_workbook_over_a_limit_is_rejected(tmp_path, monkeypatch, name, limit):
    path = write_workbook(tmp_path / "list.xlsx", data=[["path", "gender"], *[["a.wav", "f"]] * 500])
    assert path.stat().st_size < 50_000 and read_corpus(path).utterances
    monkeypatch.setattr(f"gender_torch.corpora.readers.tables.{name}", limit)
    with pytest.raises(InputError, match=r"list\.xlsx.*limit"):
        read_corpus(path)


def test_merged_workbook_cell_applies_to_each_of_its_rows(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["path", "speaker"], ["a.wav", "ann"], ["b.wav"], ["c.wav"]]:
        workbook.active.append(row)
    workbook.active.merge_cells("B2:B3")
    workbook.save(tmp_path / "list.xlsx")
    assert [row.speaker for row in iter_utterances(tmp_path / "list.xlsx")] == ["ann", "ann", None]


def test_opendocument_workbook_is_read(tmp_path):
    row = '<table:table-row><table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(row.format(value) + "</table:table-row>" for value in ("path", "a.wav"))
    with zipfile.ZipFile(tmp_path / "list.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="data">{rows}</table:table>')
    assert [row.path for row in iter_utterances(tmp_path / "list.ods")] == [f"{tmp_path}/a.wav"]


def test_directory_prefers_text_manifest_to_workbook(tmp_path):
    write_workbook(tmp_path / "list.xlsx", data=[["path", "gender"], ["a.wav", "f"]])
    (tmp_path / "list.csv").write_text(CANONICAL_CSV)
    assert len(read_corpus(tmp_path).utterances) == 2


def test_invalid_manifest_in_a_directory_is_not_skipped(tmp_path):
    (tmp_path / "list.csv").write_text("path,gender,start_frame\na.wav,f,100\n")
    with pytest.raises(InputError, match="`start_frame`"):
        read_corpus(tmp_path)
