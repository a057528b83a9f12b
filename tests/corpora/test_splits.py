import random
from collections import Counter

import pytest

from gender_torch.corpora import Corpus, Utterance, exclude_speakers, select, split
from gender_torch.corpora.record import parse_split
from gender_torch.diagnostics import DiagnosticCode
from gender_torch.errors import InputError


def build_corpus(female=10, male=20, get_split=lambda speaker, take: None):
    rows = [
        Utterance(
            f"{gender}{n:02}/{take}.wav",
            gender,
            f"{gender}{n:02}",
            get_split(n, take),
            columns={"take": str(take)},
        )
        for gender, count in [("female", female), ("male", male)]
        for n in range(count)
        for take in range(3)
    ]
    return Corpus("voices", "manifest", rows)


def get_speakers(rows):
    return {row.speaker for row in rows}


def count_speakers(splits):
    """Speakers of (female, male) in train, dev and test."""
    counters = [Counter(gender for gender, _ in {(row.gender, row.speaker) for row in rows}) for rows in splits[:3]]
    return [(counter["female"], counter["male"]) for counter in counters]


@pytest.mark.parametrize(
    ("female", "male", "expected"),
    [
        (10, 20, [(7, 14), (1, 2), (2, 4)]),
        (5, 20, [(4, 16), (0, 0), (1, 4)]),
        (2, 2, [(1, 1), (0, 0), (1, 1)]),
        (0, 10, [(0, 7), (0, 1), (0, 2)]),
    ],
)
def test_speakers_are_held_out_stratified_by_gender(female, male, expected):
    corpus = build_corpus(female, male)
    splits = split(corpus, seed=0)
    assert count_speakers(splits) == expected
    assert sorted(splits.train + splits.dev + splits.test) == corpus.utterances
    assert not splits.notes


def test_split_depends_on_seed_and_not_on_row_order():
    shuffled = build_corpus()
    random.Random(0).shuffle(shuffled.utterances)
    assert split(shuffled, seed=1) == split(build_corpus(), seed=1)
    assert split(build_corpus(), seed=2).test != split(build_corpus(), seed=1).test


def test_the_only_speaker_of_a_gender_is_trained_on():
    for fold in (None, (0, 5)):
        splits = split(build_corpus(1, 5), seed=0, fold=fold)
        assert count_speakers(splits) == [(1, 4), (0, 0), (0, 1)]
        assert [note.code for note in splits.notes] == [DiagnosticCode.GENDER_NOT_TESTED]
        assert "female" in str(splits.notes[0])


@pytest.mark.parametrize(
    ("split_names", "expected", "code"),
    [
        (["train"] * 5 + ["dev"] * 2 + ["test"] * 3, (5, 2, 3), None),
        (["train"] * 7 + ["test"] * 3, (6, 1, 3), None),
        ([None] * 7 + ["test"] * 3, (6, 1, 3), DiagnosticCode.UNASSIGNED_ROWS_TRAINED),
        (["train"] * 10, (7, 1, 2), DiagnosticCode.NO_TEST_SPLIT),
        (["train"] * 7 + ["dev"] * 3, (6, 3, 1), DiagnosticCode.NO_TEST_SPLIT),
        (["test"] * 10, (7, 1, 2), DiagnosticCode.NO_TRAIN_SPLIT),
        (["dev"] * 7 + ["test"] * 3, (6, 1, 3), DiagnosticCode.NO_TRAIN_SPLIT),
    ],
)
def test_predefined_split_is_retained_and_completed(split_names, expected, code):
    splits = split(build_corpus(10, 10, lambda n, take: split_names[n]), seed=0)
    assert count_speakers(splits) == [(count, count) for count in expected]
    assert (splits.notes[0].code if splits.notes else None) == code
    if len(set(split_names)) > 1 and "test" in split_names:
        assert {row.split for row in splits.test} == {"test"}


def test_blank_rows_of_a_test_speaker_do_not_train():
    splits = split(build_corpus(4, 4, lambda n, take: "test" if n == take == 0 else None), seed=0)
    assert get_speakers(splits.test) == {"female00", "male00"}
    assert get_speakers(splits.train).isdisjoint(get_speakers(splits.test))
    assert splits.notes[0][:2] == (DiagnosticCode.UNASSIGNED_ROWS_UNUSED, "voices")
    assert "4 rows" in splits.notes[0].message


def test_speaker_overlap_in_predefined_split_is_reported():
    splits = split(build_corpus(8, 8, lambda n, take: "test" if take else "train"), seed=0, dev_fraction=0)
    assert count_speakers(splits) == [(8, 8), (0, 0), (8, 8)]
    assert splits.notes[0].code == DiagnosticCode.SPEAKER_OVERLAP
    assert "16 of the 16" in splits.notes[0].message


def test_without_speakers_the_spans_of_a_file_stay_together():
    rows = [Utterance(f"{n}.wav", "male", start=t, end=t + 1) for n in range(10) for t in range(3)]
    splits = split(Corpus("voices", "manifest", rows), seed=0)
    assert [len({row.path for row in part}) for part in splits[:3]] == [7, 1, 2]
    assert splits.notes[0].code == DiagnosticCode.NO_SPEAKER_IDS


def test_folds_test_every_speaker_once():
    corpus = build_corpus(10, 20)
    folds = [split(corpus, seed=0, fold=(i, 5)) for i in range(5)]
    assert sorted(row for fold in folds for row in fold.test) == corpus.utterances
    assert all(count_speakers(fold) == [(7, 14), (1, 2), (2, 4)] for fold in folds)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fold": (0, 1)}, "at least 2"),
        ({"fold": (0, 31)}, "only 30 speakers"),
        ({"test_fraction": 1}, "test_fraction and dev_fraction must"),
    ],
)
def test_invalid_split_options_raise(options, cause):
    with pytest.raises(InputError, match=cause):
        split(build_corpus(), seed=0, **options)


def test_select_filters_before_it_takes_the_first_speakers_and_utterances():
    corpus = build_corpus(get_split=lambda n, take: "train" if n else "test")
    corpus.utterances.reverse()
    selected = select(corpus, where={"Split": "TRAIN", "take": ["1", "2"]}, speakers=2, per_speaker=1)
    assert [row.path for row in selected.utterances] == [f"{g}0{n}/1.wav" for g in ("female", "male") for n in (1, 2)]
    assert len(corpus.utterances) == 90


def test_select_error_lists_actual_values():
    with pytest.raises(InputError, match="no row has take = 9; its values are 0, 1, 2"):
        select(build_corpus(), where={"take": "9"})


def test_exclude_speakers_accepts_a_speaker_that_select_removed():
    corpus = build_corpus(4, 4, lambda n, take: "train" if n else "test")
    corpus = select(corpus, where={"speaker": ["female00", "female01", "female02", "male00", "male01", "male02"]})
    corpus = select(corpus, per_speaker=1)
    splits = exclude_speakers(split(corpus, seed=0), ["female03", "female01", "male00"], corpus)
    assert get_speakers(splits.train) == {"female02", "male01", "male02"}
    assert get_speakers(splits.test) == {"female00", "male00"}
    with pytest.raises(InputError, match="has no speaker female04"):
        exclude_speakers(splits, ["female04"], corpus)


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("train", "TRAIN train-clean-100 train_nodev train_no_dev train_plus_dev train_tr90 valid_train train_si284"),
        ("dev", "train_dev train-dev train_cv10 train_valid train_heldout test_dev93 valid dev-other"),
        ("test", "Testing eval2000 test_eval92 valid_test train_test"),
        (None, "trainer devon contest not_train all"),
    ],
)
def test_parse_split_resolves_compound_names(expected, names):
    assert {name: parse_split(name) for name in names.split()} == dict.fromkeys(names.split(), expected)
