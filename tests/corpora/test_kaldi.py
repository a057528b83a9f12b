import pytest

from gender_torch.corpora import iter_utterances, read_corpus, split
from tests.support.corpus_layouts import summarize_utterances, write_files


def write_data_directory(directory, genders, *, has_spk2gender=True):
    """Write one utterance for each speaker in `genders`."""
    files = {
        "wav.scp": "".join(f"{speaker}-0000 /audio/{speaker}.wav\n" for speaker in genders),
        "utt2spk": "".join(f"{speaker}-0000 {speaker}\n" for speaker in genders),
    }
    if has_spk2gender:
        files["spk2gender"] = "".join(f"{speaker} {gender}\n" for speaker, gender in genders.items())
    return write_files(directory, files)


@pytest.mark.parametrize(
    ("command", "expected_name"),
    [
        ("sox /a.wav -t wav -r 16000 -c 1 -", "/a.wav"),
        ("/usr/bin/sox -q -t flac '/a (1)|.flac' -b16 -e signed-integer --type=wav - rate -v 16k", "/a (1)|.flac"),
        ("sox /a.wav -t wav - remix 2", "/a.wav#channel=1"),
        ("sox /a.wav -t wav - trim 2 3", "/a.wav#t=2,5"),
        ("sox /a.wav -t wav - trim 0:02 =5 remix 1", "/a.wav#t=2,5&channel=0"),
        ("sph2pipe -f wav -c 2 -t 1:9 /a.sph| sox -t wav - -r 8000 -t wav - trim 1", "/a.sph#t=2,9&channel=1"),
        ("cat /a.wav", "/a.wav"),
        ("ffmpeg -v 8 -i /a.m4a -f wav -acodec pcm_s16le -", "/a.m4a"),
        ('ffmpeg -nostdin -i "/a b.mp3" -ar 16000 -ac 1 -f wav pipe:1 2>/dev/null', "/a b.mp3"),
        ("ffmpeg -ss 2 -t 3 -i /a.mp4 -vn -f wav -", "/a.mp4#t=2,5"),
        ("ffmpeg -i /a.mp4 -ss 00:00:02 -to 5 -f wav -", "/a.mp4#t=2,5"),
        ("ffmpeg -ss 2 -i /a.mp4 -to 3 -f wav -", "/a.mp4#t=2,5"),
        ("ffmpeg -i /a.wav -map_channel 0.0.1 -f wav -", "/a.wav#channel=1"),
        ("ffmpeg -i /a.wav -af 'pan=mono|c0=FR' -f wav -", "/a.wav#channel=1"),
        ("sox /a.wav -t wav - speed 0.9", None),
        ("sox /a.wav -t wav - rate 8000 pitch 300", None),
        ("sox /a.wav -t wav - trim 8000s", None),
        ("sox /a.wav -t wav - trim 1 2 3", None),
        ("sox /a.wav /b.wav -t wav -", None),
        ("sox -m /a.wav -t wav -", None),
        ("sox -r 8000 /a.wav -t wav -", None),
        ("sox $DATA/a.wav -t wav -", None),
        ("sox /a.wav -t wav - ; cat /b.wav", None),
        ("cat /a.wav | cat /b.wav", None),
        ("sox '/a.wav -t wav -", None),
        ("ffmpeg -i /a.wav -af asetrate=20000 -f wav -", None),
        ("ffmpeg -i /a.wav -i /b.wav -f wav -", None),
        ("ffmpeg -i /a.mkv -map 0:a:1 -f wav -", None),
        ("ffmpeg -f s16le -i /a.pcm -f wav -", None),
        ("", None),
    ],
)
def test_command_gives_its_file_span_and_channel_or_an_error(tmp_path, command, expected_name):
    (utterance,) = iter_utterances(write_files(tmp_path, {"wav.scp": f"a {command} |\n"}))
    assert (None if utterance.error else utterance.name) == expected_name


def test_segment_does_not_extend_beyond_the_trimmed_recording(tmp_path):
    write_files(tmp_path, {"wav.scp": "a sox /a.wav -t wav - trim 2 3 |\n", "segments": "u a 1 9\n"})
    assert [row.name for row in iter_utterances(tmp_path)] == ["/a.wav#t=3,5"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("train_dev", "dev"),
        ("train_nodev", "train"),
        ("tr_no_dev", "train"),
        ("tr05_real", "train"),
        ("dt05_real", "dev"),
        ("et05_real", "test"),
        ("cv", "dev"),
        ("cv_train", "train"),
        ("cv_en", None),
        ("voxceleb1_test", "test"),
        ("local", None),
    ],
)
def test_directory_name_gives_split(tmp_path, name, expected):
    write_data_directory(tmp_path / name, {"ann": "f"})
    assert [row.split for row in read_corpus(tmp_path).utterances] == [expected]


def test_held_out_subset_takes_precedence_over_its_supersets(tmp_path):
    write_data_directory(tmp_path / "all", {"ann": "f", "bo": "m", "cy": "m"})
    write_data_directory(tmp_path / "train", {"ann": "f", "bo": "m"})
    write_data_directory(tmp_path / "train_dev", {"bo": "m"})
    write_data_directory(tmp_path / "test", {"cy": "m"})
    splits = split(read_corpus(tmp_path), seed=0)
    assert [[row.speaker for row in part] for part in splits[:3]] == [["ann"], ["bo"], ["cy"]]


def test_child_without_spk2gender_uses_its_siblings(tmp_path):
    write_data_directory(tmp_path / "all", {"ann": "f", "bo": "m"})
    write_data_directory(tmp_path / "test", {"bo": "m", "cy": "m"}, has_spk2gender=False)
    corpus = read_corpus(tmp_path)
    assert summarize_utterances(corpus.utterances) == [
        ("bo.wav", "male", "bo", "test"),
        ("ann.wav", "female", "ann", None),
    ]
    assert corpus.excluded_row_counts == {"no gender": 1, "duplicate": 1}


@pytest.mark.parametrize("prefix", ["", "lbi-"])
def test_librispeech_chapters_of_one_reader_stay_in_one_split(tmp_path, prefix):
    genders = {f"{prefix}{reader}-{chapter}": "fm"[reader % 2] for reader in range(20) for chapter in (198, 227, 301)}
    splits = split(read_corpus(write_data_directory(tmp_path, genders)), seed=0)
    readers = [{row.path.rpartition("-")[0] for row in part} for part in splits[:3]]
    assert [len(part) for part in readers] == [14, 2, 4]
    assert {row.speaker for row in iter_utterances(tmp_path)} == set(genders)


def test_numeric_ids_with_conflicting_genders_are_not_chapters(tmp_path):
    corpus = read_corpus(write_data_directory(tmp_path, {"2001-1": "f", "2001-2": "m"}))
    assert [row.speaker for row in corpus.utterances] == ["2001-1", "2001-2"]
