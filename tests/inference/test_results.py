import copy
import pickle

import numpy as np
import pytest

from gender_torch.corpora import Utterance
from gender_torch.inference.outputs import build_result
from gender_torch.inference.results import LabelPrediction, LabelTurn, Prediction, RecordingScores, Turn
from gender_torch.inference.segmentation import TurnSpan
from gender_torch.models.calibration import Calibration

SPANS = [TurnSpan(0, 2, 0), TurnSpan(2, 3, None, "music"), TurnSpan(3, 4, None), TurnSpan(4, 5, 1)]


def build_example(labels):
    """Return the result for `SPANS`, where the class of each speech step has 9 times the odds of each other class."""
    log_scores = np.zeros((5, len(labels)))
    log_scores[[0, 1, 4], [0, 0, 1]] = np.log(9)
    scores = RecordingScores(Utterance("a.wav"), 1.0, log_scores, np.array([1, 1, 0, 0, 1]), 5.0)
    return build_result(scores, SPANS, labels, Calibration())


@pytest.mark.parametrize("turn_type", [Turn, LabelTurn])
def test_kind_is_an_attribute_that_copies_keep_and_tuples_ignore(turn_type):
    values = ("a.wav", 0, 1, "no_speech", None)
    turn = turn_type(*values, kind="music")
    assert tuple(turn) == turn == values == turn_type(*values) and hash(turn) == hash(values)
    assert turn_type(*values).kind is None and "kind" not in turn._asdict()
    copies = [pickle.loads(pickle.dumps(turn, protocol)) for protocol in range(pickle.HIGHEST_PROTOCOL + 1)]
    for other in [*copies, copy.deepcopy(turn), turn._replace(end=1), eval(repr(turn))]:
        assert (type(other), other, other.kind) == (turn_type, values, "music")
    assert turn._replace(kind="noise").kind == "noise"
    assert turn._replace(**{turn._fields[-1]: 0.5}).kind == "speech"
    with pytest.raises(AttributeError):
        turn.kind = "noise"


@pytest.mark.parametrize(("labels", "p_female"), [(("female", "male"), 0.9), (("male", "female"), 0.1)])
def test_two_genders_give_p_female(labels, p_female):
    result = build_example(labels)
    assert type(result.prediction) is Prediction and result.turns[0] == ("a.wav", 0, 2, labels[0], p_female)
    assert [turn.probability for turn in result.turns] == [0.9, None, None, 0.9]
    assert [turn.kind for turn in result.turns] == ["speech", "music", None, "speech"]


@pytest.mark.parametrize("labels", [("female", "male", "child"), ("error", "no_speech", "x")])
def test_other_labels_give_the_probability_of_the_label(labels):
    result = build_example(labels)
    odds = 9 ** np.array([2 / 3, 1 / 3, 0])
    assert result.prediction == LabelPrediction("a.wav", labels[0], round(odds[0] / odds.sum(), 6), 2, 3, "")
    assert not result.prediction.failed
    assert [(turn.label, turn.probability, turn.kind) for turn in result.turns] == [
        (labels[0], 0.818182, "speech"),
        ("no_speech", None, "music"),
        ("no_speech", None, None),
        (labels[1], 0.818182, "speech"),
    ]
