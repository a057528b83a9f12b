import pytest

from gender_torch.corpora import Utterance
from gender_torch.evaluation.metrics import Trial, compute_metrics, list_confusions
from gender_torch.inference.results import LabelPrediction
from gender_torch.reports.confusion import plot_confusion


def build_trials(rows):
    """`rows` are (speaker, reference label, predicted label, probability)."""
    return [
        Trial(Utterance(f"{n}.wav", speaker=speaker, label=reference), LabelPrediction(f"{n}.wav", *rest, 1, 1, ""), 1)
        for n, (speaker, reference, *rest) in enumerate(rows)
    ]


def test_metrics_of_any_labels():
    rows = [("s", "a", "a", 0.75)] * 3 + [("t", "a", "error", 0.75), ("t", "error", "no_speech", None)]
    metrics = compute_metrics(build_trials([*rows, ("t", "a", "error", None)]), labels=("a", "b", "error")).to_dict()
    assert (metrics["error"], metrics["balanced_error"], list(metrics["skipped"])) == (0.4, 0.625, ["5.wav"])
    assert metrics["confusion"] == {"a": {"a": 3, "error": 1}, "b": {}, "error": {"no_speech": 1}}
    assert metrics["per_class"] == {"a": {"count": 4, "error": 0.25}, "error": {"count": 1, "error": 1}}
    assert metrics["intervals"] == {"error": (0, 1), "balanced_error": (0, 1)}  # two speakers are resampled
    assert metrics["calibration_error"] == 0
    assert [(x["path"], x["probability"]) for x in metrics["suspect_recordings"]] == [("3.wav", 0.75)]


def test_intervals_resample_recordings_if_the_classes_are_speakers():
    rows = [(speaker, speaker, speaker if n % 2 else "c", 0.5) for speaker in "ab" for n in range(50)]
    assert compute_metrics(build_trials(rows), labels="abc").intervals["error"] == pytest.approx((0.4, 0.6), abs=0.011)


def test_confusion_of_many_classes_is_sparse_and_its_picture_names_the_errors():
    labels = [f"w{n}" for n in range(1000)]
    rows = [("s", label, label, 1) for label in labels] + [("s", "w10", "w900", 1)] * 2 + [("s", "w2", "w1", 1)]
    confusion = compute_metrics(build_trials(rows), labels=labels).confusion
    assert list(confusion) == labels and sum(map(len, confusion.values())) == 1002
    assert list_confusions(confusion, 5) == [("w10", "w900", 2), ("w2", "w1", 1)]
    matrix, bars = plot_confusion(confusion).axes
    assert sorted(matrix.collections[1].get_offsets().tolist()) == [[1, 2], [900, 10]]
    assert [label.get_text() for label in bars.get_yticklabels()] == ["w10 → w900", "w2 → w1"]
