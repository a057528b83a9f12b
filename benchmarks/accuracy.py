"""Measure a model's errors on clean and degraded speech and a spliced hour, and compare inaSpeechSegmenter."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile

import gender_torch
from benchmarks.conditions import CONDITIONS, generate_noise
from benchmarks.harness import SAMPLE_RATE, print_table, read_samples, run_ina_segmenter
from gender_torch import LABELS
from gender_torch.corpora import Utterance, read_corpus
from gender_torch.evaluation.metrics import Trial, compute_metrics
from gender_torch.inference.recognizer import Recognizer
from gender_torch.inference.results import NO_SPEECH
from gender_torch.reports.report import format_percent

FRAME_RATE = 100  # per second, of the grid on which turns are compared
FRAME_SIZE = SAMPLE_RATE // FRAME_RATE


def read_test_utterances(corpus_path: str) -> list[Utterance]:
    """Return the test split of the corpus at `corpus_path`, or all of its utterances if it has none."""
    utterances = read_corpus(corpus_path).utterances
    return [utterance for utterance in utterances if utterance.split == "test"] or utterances


def find_speech_frames(clip: np.ndarray) -> slice:
    """Return the frames of `clip` (sample_count,) from the first to the last that is within 20 dB of the loudest."""
    powers = clip[: len(clip) - len(clip) % FRAME_SIZE].reshape(-1, FRAME_SIZE).var(1)
    active_frames = np.flatnonzero(powers > powers.max() / 100)
    return slice(active_frames[0], active_frames[-1] + 1)


def write_degraded_copies(utterances: list[Utterance], directory: Path) -> dict[str, list[Utterance]]:
    """Write a copy of `utterances` under each condition to `directory`, and return the copies by condition."""
    generator, copies = np.random.default_rng(0), {}
    for name, degrade in CONDITIONS.items():
        copies[name] = []
        for index, utterance in enumerate(utterances):
            clip, path = degrade(read_samples(utterance), generator), f"{directory}/{degrade.__name__}{index}.wav"
            soundfile.write(path, 0.5 * clip / np.abs(clip).max(), SAMPLE_RATE)
            copies[name].append(utterance._replace(path=path))
    return copies


def compute_ina_labels(interpreter: str, paths: list[str], cache_path: Path) -> dict[str, str]:
    """Return the gender to which inaSpeechSegmenter, run by `interpreter`, gives more time in each of `paths`.

    The labels are cached in `cache_path`.
    """
    labels = json.loads(cache_path.read_text()) if cache_path.exists() else {}
    missing_paths = [path for path in paths if path not in labels]
    results = run_ina_segmenter(interpreter, missing_paths) if missing_paths else []
    for path, result in zip(missing_paths, results, strict=True):
        seconds = {
            gender: sum(end - start for label, start, end in result["turns"] if label == gender) for gender in LABELS
        }
        labels[path] = max(seconds, key=seconds.get) if any(seconds.values()) else NO_SPEECH
    cache_path.write_text(json.dumps(labels))
    return labels


def format_errors(trials: list[Trial]) -> list[str]:
    """Return the balanced, female and male error of `trials`, and the error count with its `no_speech` part."""
    metrics = compute_metrics(trials)
    rates = map(format_percent, (metrics.balanced_error, metrics.female_error, metrics.male_error))
    no_speech_count = sum(trial.prediction.label == NO_SPEECH for trial in trials)
    return [*rates, f"{sum(trial.is_incorrect for trial in trials)} ({no_speech_count})"]


def measure_clips(model: Recognizer, test_sets: dict[str, list[Utterance]], ina_labels: dict[str, str]) -> None:
    """Print the errors of `model` on each of `test_sets`, and those of `ina_labels` (by path) unless it is empty."""
    trial_sets = {
        name: list(map(Trial.from_result, model.run_inference(utterances))) for name, utterances in test_sets.items()
    }
    trial_sets["pooled"] = [trial for trials in trial_sets.values() for trial in trials]
    rows = []
    for name, trials in trial_sets.items():
        rows.append([name, len(trials), *format_errors(trials)])
        if ina_labels:
            rows[-1] += format_errors(
                [
                    trial._replace(prediction=trial.prediction._replace(label=ina_labels[trial.utterance.path]))
                    for trial in trials
                ]
            )
    columns = ["balanced error %", "female error %", "male error %", "errors (no speech)"]
    print_table("Errors", ["test set", "clips", *columns, *(f"ina's {name}" for name in columns if ina_labels)], rows)
    print(f"Expected calibration error, pooled: {compute_metrics(trial_sets['pooled']).calibration_error:.3f}\n")


def measure_spliced_hour(model: Recognizer, utterances: list[Utterance]) -> None:
    """Print how `model` segments an hour of `utterances` in random order, with 0.3 to 3 s of noise between them."""
    generator, parts, reference_parts = np.random.default_rng(0), [], []
    while sum(map(len, reference_parts)) < 3600 * FRAME_RATE:
        utterance = utterances[generator.integers(len(utterances))]
        clip, gap_frame_count = read_samples(utterance), generator.integers(0.3 * FRAME_RATE, 3 * FRAME_RATE)
        frame_count = len(clip) // FRAME_SIZE
        parts.append(0.05 * clip[: frame_count * FRAME_SIZE] / clip.std())
        parts.append(0.005 * generate_noise(gap_frame_count * FRAME_SIZE, generator))
        reference_parts.append(np.full(frame_count + gap_frame_count, -1))
        reference_parts[-1][find_speech_frames(clip)] = LABELS.index(utterance.gender)
    reference = np.concatenate(reference_parts)  # label indices, −1 outside speech
    predicted = np.full_like(reference, -1)
    for turn in model.segment(np.concatenate(parts), SAMPLE_RATE):
        if turn.label in LABELS:
            predicted[round(turn.start * FRAME_RATE) : round(turn.end * FRAME_RATE)] = LABELS.index(turn.label)
    rates = [mask[reference >= 0].mean() for mask in (predicted == reference, predicted < 0)]
    shares = [(indices == 0).sum() / (indices >= 0).sum() for indices in (reference, predicted)]
    columns = ["speech time labelled correctly %", "as no_speech %", "true female share %", "measured female share %"]
    print_table("A spliced hour", columns, [list(map(format_percent, rates + shares))])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("corpus", help="its test rows are scored clean, degraded and spliced")
    parser.add_argument("others", nargs="*", help="corpora that are scored without degradation")
    parser.add_argument("--work", type=Path, required=True, help="a directory for the degraded copies")
    parser.add_argument("--model", help="default: the packaged model")
    parser.add_argument("--by-corpus", nargs="+", default=[], metavar="CSV", help="scored by their column `corpus`")
    parser.add_argument("--ina", metavar="PYTHON", help="the interpreter of an environment with inaSpeechSegmenter")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    utterances = read_test_utterances(options.corpus)
    test_sets = {"clean": utterances, **write_degraded_copies(utterances, options.work)}
    test_sets |= {Path(path).name: read_test_utterances(path) for path in options.others}
    corpora = defaultdict(list)
    for utterance in (utterance for path in options.by_corpus for utterance in read_test_utterances(path)):
        corpora[utterance.columns["corpus"]].append(utterance)
    paths = [utterance.path for test_set in (*test_sets.values(), *corpora.values()) for utterance in test_set]
    ina_labels = compute_ina_labels(options.ina, paths, options.work / "ina_labels.json") if options.ina else {}
    model = gender_torch.load(options.model)
    measure_clips(model, test_sets, ina_labels)
    if corpora:
        measure_clips(model, corpora, ina_labels)
    measure_spliced_hour(model, utterances)


if __name__ == "__main__":
    main()
