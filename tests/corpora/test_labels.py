import pytest

from gender_torch import LABELS
from gender_torch.corpora import Corpus, Utterance, list_labels, read_corpus, select, split
from gender_torch.corpora.labels import match_labels
from gender_torch.diagnostics import DiagnosticCode
from gender_torch.errors import InputError


@pytest.fixture
def read_manifest(tmp_path):
    def write_and_read(content, label):
        (tmp_path / "list.csv").write_text(content)
        return read_corpus(tmp_path / "list.csv", label=label)

    return write_and_read


def get_labels(utterances):
    return [utterance.reference_label for utterance in utterances]


def get_speakers(utterances):
    return {utterance.speaker for utterance in utterances}


def get_codes(notes):
    return {note.code for note in notes}


def build_corpus(pairs):
    """`pairs` are (speaker, label)."""
    utterances = [Utterance(f"{n}.wav", speaker=speaker, label=label) for n, (speaker, label) in enumerate(pairs)]
    return Corpus("corpus", "manifest", utterances)


def test_labels_keep_their_text(read_manifest):
    cells = ["007", "7", '"a, b"', "no_speech", "error", "None", "Yes", "yes", "", "e\u0301", "é", "10", "10\0"]
    corpus = read_manifest("path,The Word\n" + "".join(f"{n}.wav,{x}\n" for n, x in enumerate(cells)), "the word")
    assert list_labels(corpus.utterances) == ("007", "7", "10", "None", "Yes", "a, b", "error", "no_speech", "yes", "é")
    assert corpus.excluded_row_counts == {"no the_word": 1}
    assert get_codes(corpus.notes) == {DiagnosticCode.ROWS_EXCLUDED, DiagnosticCode.LABEL_CASE_VARIANTS}


@pytest.mark.parametrize(
    ("column", "values"),
    [("category", ["train", "test"]), ("set", ["train", "dev"]), ("channel", ["left", "right"]), ("end", ["1", "2"])],
)
def test_label_column_is_not_a_split_channel_or_span(read_manifest, column, values):
    utterances = read_manifest(f"path,{column}\na.wav,{values[0]}\nb.wav,{values[1]}\n", column).utterances
    assert get_labels(utterances) == values
    assert {(utterance.split, utterance.channel, utterance.end) for utterance in utterances} == {(None, None, None)}


@pytest.mark.parametrize(("heading", "label"), [("Speaker ID", "speaker"), ("spk", "spk"), ("talker", "speaker")])
def test_speaker_column_is_found_under_its_synonyms(read_manifest, heading, label):
    assert get_labels(read_manifest(f"path,{heading}\na.wav,01\nb.wav,1\n", label).utterances) == ["01", "1"]


def test_other_genders_are_classes_only_on_request(read_manifest):
    content = "path,Sex\na.wav,F\nb.wav,M\nc.wav,Child\nd.wav,unknown\n"
    assert get_labels(read_manifest(content, None).utterances) == ["female", "male"]
    assert get_labels(read_manifest(content, "gender").utterances) == ["female", "male", "child"]
    content = content.replace("Child", "male")
    assert read_manifest(content, "sex").utterances == read_manifest(content, None).utterances
    assert list_labels(read_manifest("path,gender\na.wav,male\n", "gender").utterances) == LABELS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path,text\na.wav,one\n", "`word` column among path, text"),
        ("path,word\na.wav,\n", "no word: 1"),
        ("path,word\na.wav,one\na.wav,two\n", "a.wav"),
        ("path,word,split\na.wav,one,fold1\n", "fold1"),
    ],
)
def test_invalid_manifest_is_rejected(read_manifest, content, cause):
    with pytest.raises(InputError, match=cause):
        read_manifest(content, "word")


def test_directory_uses_its_manifest_and_not_the_predictions(tmp_path):
    (tmp_path / "words.csv").write_text("path,word\na.wav,one\n")
    (tmp_path / "scored.csv").write_text("path,label,probability,word\na.wav,two,0.9,one\n")
    assert read_corpus(tmp_path, label="word").path == str(tmp_path / "words.csv")


@pytest.mark.parametrize(("label", "expected"), [("speaker", "s1"), ("text", "turn left"), ("lang", "fi")])
def test_kaldi_labels_need_no_genders(tmp_path, label, expected):
    for name, value in {"wav.scp": "a.wav", "utt2spk": "s1", "text": "turn left", "utt2lang": "fi"}.items():
        (tmp_path / name).write_text(f"u1 {value}\n")
    assert get_labels(read_corpus(tmp_path, label=label).utterances) == [expected]


@pytest.mark.parametrize("seed", range(5))
def test_word_split_holds_out_speakers_but_not_the_last_of_a_class(seed):
    pairs = [(f"s{n}", word) for n in range(20) for word in "abc"] + [(f"s{n}", f"rare{n}") for n in range(10)]
    corpus = build_corpus(pairs)
    train, dev, test, notes = split(corpus, seed=seed)
    assert [len(get_speakers(part)) for part in (train, dev, test, corpus.utterances)] == [14, 2, 4, 20]
    assert list_labels(train) == list_labels(corpus.utterances)
    assert get_codes(notes) == {DiagnosticCode.LABEL_NOT_TESTED}


def test_split_is_stratified_if_each_speaker_has_one_class():
    corpus = build_corpus([(f"{accent}{n}", accent) for accent in "abc" for n in range(10) for _ in range(2)])
    train, dev, test, _ = split(corpus, seed=0)
    assert (sorted(get_labels(dev)), sorted(get_labels(test))) == (list("aabbcc"), list("aaaabbbbcccc"))
    assert get_speakers(train).isdisjoint(get_speakers(dev + test))


def test_utterances_are_held_out_if_the_classes_are_speakers():
    corpus = build_corpus([(speaker, speaker.upper()) for speaker in "a" * 10 + "b" * 10 + "c"])
    train, dev, test, notes = split(corpus, seed=0)
    assert (sorted(get_labels(dev)), sorted(get_labels(test)), list_labels(train)) == ([*"AB"], [*"AABB"], (*"ABC",))
    assert get_codes(notes) == {DiagnosticCode.UTTERANCES_HELD_OUT, DiagnosticCode.LABEL_NOT_TESTED}
    folds = [split(corpus, seed=0, fold=(index, 5)).test for index in range(5)]
    assert all(sorted(get_labels(fold)) == [*"AABB"] for fold in folds)
    assert len({utterance.path for fold in folds for utterance in fold}) == 20
    assert get_labels(select(corpus, speakers=2, per_speaker=1).utterances) == ["A", "B"]


def test_predefined_split_reports_shared_speakers_and_untrained_classes(read_manifest):
    content = "path,speaker,word,split\n1.wav,s,a,train\n2.wav,t,b,train\n3.wav,s,b,test\n4.wav,u,c,test\n"
    _, _, test, notes = split(read_manifest(content, "word"), seed=0)
    assert get_labels(test) == ["b", "c"]
    assert {DiagnosticCode.SPEAKER_OVERLAP, DiagnosticCode.LABEL_NOT_TRAINED} <= get_codes(notes)


def test_reference_labels_take_the_model_spelling_if_it_is_unambiguous():
    utterances = build_corpus([("s", label) for label in ("YES", "no", "NO", "maybe")]).utterances
    assert get_labels(match_labels(utterances, ["Yes", "No", "no"])) == ["Yes", "no", "NO", "maybe"]
