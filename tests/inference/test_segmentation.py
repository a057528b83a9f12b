"""Turns from synthetic scores, written as text in which each character is one step of 0.1 s."""

import math
import random
from itertools import pairwise

import numpy as np
import pytest
import torch

from gender_torch import LABELS
from gender_torch.corpora import Utterance
from gender_torch.diagnostics import Diagnostic, DiagnosticCode
from gender_torch.hmm import viterbi
from gender_torch.inference.outputs import build_result
from gender_torch.inference.results import RecordingScores
from gender_torch.inference.segmentation import decode_class_indices, decode_turns, merge_short_turns
from gender_torch.models.calibration import Calibration
from gender_torch.models.config import SegmentationConfig

RATIOS = {"F": 8, "M": -8, "f": 0.5, "m": -0.5, "!": -1000, ".": 0}  # per frame, of which a step has ten


def build_scores(text, **fields):
    steps = np.array([[10.0 * RATIOS[step], 0, 10.0 * (step != ".")] for step in text])
    return RecordingScores(Utterance("a.wav", **fields), 0.1, steps[:, :2], steps[:, 2], len(text) / 10)


def decode_recordings(recordings, min_turn=1.0, min_pause=1.0):
    all_spans = decode_turns(recordings, SegmentationConfig(), 1 / 100, min_turn, min_pause)
    return [build_result(*pair, LABELS, Calibration()) for pair in zip(recordings, all_spans, strict=True)]


def compute_result(text, min_turn=1.0, min_pause=1.0, **fields):
    return decode_recordings([build_scores(text, **fields)], min_turn, min_pause)[0]


def compute_turns(text, **options):
    return [(turn.start, turn.end, turn.label) for turn in compute_result(text, **options).turns]


def test_turns_fall_where_the_voices_change():
    assert compute_turns("." * 15 + "F" * 20 + "M" * 30 + "." * 12 + "F" * 10) == [
        (0, 1.5, "no_speech"),
        (1.5, 3.5, "female"),
        (3.5, 6.5, "male"),
        (6.5, 7.7, "no_speech"),
        (7.7, 8.7, "female"),
    ]


@pytest.mark.parametrize(("pause", "min_pause", "count"), [(9, 1, 1), (10, 1, 3), (3, 0.3, 3), (1, 0, 3), (25, 3, 1)])
def test_a_pause_under_min_pause_stays_in_its_turn(pause, min_pause, count):
    assert len(compute_turns("F" * 20 + "." * pause + "F" * 20, min_pause=min_pause)) == count


def test_a_short_pause_between_voices_is_shared():
    assert compute_turns("F" * 20 + "." * 6 + "M" * 20) == [(0, 2.3, "female"), (2.3, 4.6, "male")]


@pytest.mark.parametrize(("min_turn", "count"), [(0, 3), (1.5, 3), (1.6, 1)])
def test_a_turn_under_min_turn_joins_its_neighbours(min_turn, count):
    turns = compute_turns("F" * 30 + "M" * 15 + "F" * 30, min_turn=min_turn)
    assert (len(turns), turns[0][2]) == (count, "female")


def test_an_isolated_word_is_a_turn_however_short():
    assert compute_turns("." * 20 + "MMM" + "." * 20)[1] == (2, 2.3, "male")


@pytest.mark.parametrize("middle", ["m" * 20, "!"], ids=["weak", "outlier"])
def test_weak_or_brief_scores_do_not_change_the_voice(middle):
    assert [label for *_, label in compute_turns("F" * 100 + middle + "F" * 100, min_turn=0)] == ["female"]


def test_after_a_long_pause_weak_scores_are_decoded_independently():
    assert [label for *_, label in compute_turns("F" * 50 + "." * 10 + "m" * 10)] == ["female", "no_speech", "male"]


def test_the_prediction_sums_the_turns_and_pools_the_scores():
    _, turns, prediction, _ = compute_result("F" * 30 + "." * 20 + "M" * 10)
    assert prediction[1:5] == ("female", pytest.approx(1 / (1 + math.exp(-4)), abs=1e-6), 3, 1)
    assert [turn.p_female for turn in turns] == [0.999665, None, 0.000335]


def test_silence_is_no_speech_with_no_probability():
    assert compute_result("." * 30).prediction[1:5] == ("no_speech", None, 0, 0)
    assert compute_turns("." * 30) == [(0, 3, "no_speech")]


def test_a_span_keeps_the_times_of_its_file():
    assert compute_turns("F" * 20 + "M" * 20, start=60, end=64) == [(60, 62, "female"), (62, 64, "male")]


def test_turns_partition_each_recording_independently_of_the_batch():
    generator = random.Random(0)
    texts = [
        "".join(generator.choice("FMfm..") * generator.randint(1, 25) for _ in range(size)) for size in range(1, 40)
    ]
    diagnostic = Diagnostic(DiagnosticCode.UNREADABLE, "b.wav", "not audio")
    failed = RecordingScores(Utterance("b.wav"), 0.1, np.zeros((0, 2)), np.zeros(0), diagnostic=diagnostic)
    failed_result, *results = decode_recordings([failed, *map(build_scores, texts)])
    assert (failed_result.turns, failed_result.prediction.label) == ([], "error")
    for text, (_, turns, prediction, _) in zip(texts, results, strict=True):
        assert (turns, prediction) == compute_result(text)[1:3]
        assert (turns[0].start, turns[-1].end) == (0, len(text) / 10)
        for before, after in pairwise(turns):
            assert before.start < before.end == after.start
            assert before.label != after.label
            if "no_speech" not in (before.label, after.label):
                assert min(before.end - before.start, after.end - after.start) > 0.999
        assert all(turn.end - turn.start > 0.999 for turn in turns[1:-1] if turn.label == "no_speech")


@pytest.mark.parametrize(
    ("boundaries", "class_indices", "expected"),
    [
        ([0, 30, 33, 50], [0, 1, 0], [0, 50]),
        ([0, 30, 33, 50], [0, 1, 2], [0, 33, 50]),
        ([0, 20, 23, 50], [0, 1, 2], [0, 20, 50]),
        ([0, 20, 22, 26, 50], [0, 1, 2, 0], [0, 50]),
    ],
)
def test_short_turn_between_different_classes_joins_the_longer(boundaries, class_indices, expected):
    assert merge_short_turns(boundaries, class_indices, 10) == expected


@pytest.mark.parametrize("class_count", [2, 5, 130])
def test_class_indices_are_the_best_path_of_the_full_lattice(class_count):
    generator, config = np.random.default_rng(0), SegmentationConfig(max_logit_per_second=1000)
    all_logits = [scale * generator.standard_normal((40, class_count)) for scale in (0.02, 0.3, 1, 3)]
    recordings = [RecordingScores(Utterance("a.wav"), 0.1, logits, np.ones(40)) for logits in all_logits]
    transitions = config.switch_penalty_nats * (torch.eye(class_count, dtype=torch.float64) - 1)
    _, expected = viterbi(torch.from_numpy(np.stack(all_logits)), transitions, torch.zeros(class_count).double())
    assert np.array_equal(decode_class_indices(recordings, config, 1), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("u" * 20 + "F" * 20 + "n" * 15 + "s" * 15, [(2, "music"), (4, "speech"), (5.5, "noise"), (7, "silence")]),
        ("u" * 20 + "n" * 3 + "u" * 20 + "." * 12, [(4.3, "music"), (5.5, "silence")]),
        ("F" * 20 + "u" * 5 + "F" * 20 + "n" * 2, [(4.5, "speech"), (4.7, "noise")]),
    ],
)
def test_pauses_are_divided_by_kind(text, expected):
    """`u` is music, `n` noise, `s` silence, and `.` digital silence, which has no frames."""
    kind_counts = np.array([[10.0 * (step == kind) for kind in "Funs"] for step in text])
    scores = build_scores(text.translate(str.maketrans("uns", "...")))._replace(kind_counts=kind_counts)
    assert [(turn.end, turn.kind) for turn in decode_recordings([scores])[0].turns] == expected
