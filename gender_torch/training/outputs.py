"""Writes the model, metrics, figures and reports of a `TrainingResult`."""

import io
import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from matplotlib.figure import Figure
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from gender_torch import corpora, files
from gender_torch.corpora import Corpus
from gender_torch.diagnostics import Diagnostic
from gender_torch.evaluation.metrics import Trial, compute_metrics
from gender_torch.formats.predictions import format_predictions
from gender_torch.ica import Infomax
from gender_torch.inference.results import get_result_types
from gender_torch.models import serialization
from gender_torch.models.bases import BasisSet
from gender_torch.models.classifier import SequenceClassifier
from gender_torch.models.config import GaussianHMMConfig
from gender_torch.reports import bases_figures, bases_report, canvas, confusion, figures, recognition
from gender_torch.reports.rendering import save_report
from gender_torch.training.config import ExperimentConfig
from gender_torch.training.results import TrainingResult
from gender_torch.training.run_directory import MODEL_FILE, REPORT_FILES

ALIGNMENT_SECONDS = 8
MAX_PLOTTED_CLASS_COUNT = 3
MAX_LOGGED_SKIP_COUNT = 20  # the report lists all skipped recordings

logger = logging.getLogger(__name__)


def write_classifier_outputs(
    result: TrainingResult[SequenceClassifier],
    trials: Sequence[Trial],
    corpus: Corpus,
    directory: Path,
    writer: SummaryWriter,
) -> None:
    """Write `result`, trained on `corpus` and tested by `trials`, to `directory` and `writer`, and log a summary."""
    model, splits, notes = result.model, result.splits, list_notes(result, corpus)
    serialization.save_model(model, directory / MODEL_FILE)
    metrics = compute_metrics(trials, skipped=result.skipped, labels=model.labels)
    values = metrics.to_dict() | {
        "split_counts": {"train": len(splits.train), "dev": len(splits.dev), "test": len(splits.test)},
        "diagnostics": list(dict.fromkeys(note.code for note in notes)),
        **({"log_likelihood": result.log_likelihoods} if result.log_likelihoods else {}),
    }
    files.write(directory / "metrics.json", json.dumps(values, indent=2) + "\n")
    predictions = format_predictions(
        "csv", (trial.prediction for trial in trials), get_result_types(model.labels).prediction
    )
    files.write(directory / "predictions.csv", "".join(predictions))
    for name in ("error", "balanced_error", "female_error", "male_error"):
        if values.get(name) is not None:
            writer.add_scalar(f"test/{name}", values[name])

    figure_paths = []
    for name, figure in _plot_classifier(result, corpus.synthetic).items():
        figure_paths.append(directory / f"{name}.png")
        _save_figure(figure, figure_paths[-1], writer, f"model/{name}", len(result.log_likelihoods))
    confusion_path = directory / "confusion.png" if metrics.count and not metrics.has_gender_labels else None
    if confusion_path:
        _save_figure(confusion.plot_confusion(metrics.confusion), confusion_path, writer, "test/confusion", 0)
    split_sizes = f"{len(splits.train)} training, {len(splits.dev)} dev, {len(splits.test)} test"
    settings = model.config.to_dict(include_constants=False)
    lines = [f"Corpus: {corpus.path} ({corpus.layout}); {split_sizes} recordings."]
    lines += [f"{key}: {json.dumps(settings[key])}" for key in ("features", "model")]
    is_paper_corpus = "TI-46" in corpus.layout and metrics.has_gender_labels
    report = recognition.build_training_report(
        metrics,
        [*lines, *map(str, notes)],
        figure_paths,
        confusion_path=confusion_path,
        is_synthetic=corpus.synthetic,
        compare_with_paper=is_paper_corpus,
    )
    for name in REPORT_FILES:
        save_report(report, directory / name)

    if is_paper_corpus:
        logger.info(recognition.format_paper_comparison(metrics))
    for note in notes:
        logger.info("%s", note)
    for name, cause in list(metrics.skipped.items())[:MAX_LOGGED_SKIP_COUNT]:
        logger.info("Skipped %s: %s", name, cause)
    logger.info(recognition.format_summary(metrics))
    if corpus.synthetic:
        logger.info(recognition.SYNTHETIC_WARNING)


def write_basis_outputs(
    result: TrainingResult[BasisSet], config: ExperimentConfig, corpus: Corpus, directory: Path, writer: SummaryWriter
) -> None:
    """Write `result`, learned from `corpus` with `config`, to `directory` and `writer`, and log a summary."""
    basis_set, notes = result.model, list_notes(result, corpus)
    warning = bases_report.SYNTHETIC_WARNING if corpus.synthetic else ""
    serialization.save_model(basis_set, directory / MODEL_FILE)
    models = zip(basis_set.config.labels, basis_set.bases, strict=True)
    ica_bases = {label: cast(Infomax, model).basis.detach().cpu() for label, model in models}
    for label, basis in ica_bases.items():
        np.save(content := io.BytesIO(), basis.numpy())
        files.write(directory / f"basis_{label}.npy", content.getvalue())
    metrics = {label: comparison.to_dict() for label, comparison in result.comparisons.items()}
    files.write(directory / "metrics.json", json.dumps(metrics, indent=2, allow_nan=False) + "\n")
    bases_figures.save_figures(directory, result.pca_bases, ica_bases, basis_set.config.model.sample_rate, warning)
    settings = config.model.to_dict(include_constants=False) | config.optimization.to_dict()
    lines = [f"Corpus: {corpus.path} ({corpus.layout}).", f"Settings: {json.dumps(settings)}", *map(str, notes)]
    report = bases_report.build_bases_report(
        result.comparisons, lines, result.skipped, directory, is_synthetic=corpus.synthetic
    )
    for name in REPORT_FILES:
        save_report(report, directory / name)
    for note in notes:
        logger.info("%s", note)
    if warning:
        writer.add_text("demo voices", warning)
        logger.info(warning)


def list_notes(result: TrainingResult, corpus: Corpus) -> list[Diagnostic]:
    """Return the distinct diagnostics other than skipped recordings."""
    diagnostics = dict.fromkeys([*corpus.notes, *result.splits.notes, *result.diagnostics])
    return [diagnostic for diagnostic in diagnostics if not diagnostic.is_error]


def _save_figure(figure: Figure, path: Path, writer: SummaryWriter, tag: str, step: int) -> None:
    """Write `figure` to the PNG file `path`, and log that file, which `add_image` would encode again."""
    height, width, _ = canvas.save_figure(figure, path).shape
    image = Summary.Image(height=height, width=width, colorspace=4, encoded_image_string=path.read_bytes())
    assert writer.file_writer is not None
    writer.file_writer.add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)


@torch.no_grad()
def _plot_classifier(result: TrainingResult[SequenceClassifier], is_synthetic: bool) -> dict[str, Figure]:
    plots, labels = {}, result.model.labels[:MAX_PLOTTED_CLASS_COUNT]
    hmms = {_format_title_label(label, index): result.model.hmms[index] for index, label in enumerate(labels)}
    if result.log_likelihoods:
        plots["likelihood"] = figures.plot_log_likelihood(result.log_likelihoods)
    if isinstance(result.model.config.model, GaussianHMMConfig):
        plots["state_means"] = figures.plot_state_means(hmms)
    if result.model.config.model.states > 1:
        plots["transitions"] = figures.plot_transitions(hmms)
        plots["alignment"] = _plot_example_alignment(result, is_synthetic)
    return plots


def _format_title_label(label: str, class_index: int) -> str:
    return confusion.format_label(label, class_index).replace("$", r"\$")  # which would start a formula


def _plot_example_alignment(result: TrainingResult[SequenceClassifier], is_synthetic: bool) -> Figure:
    model, features, skipped = result.model, result.model.features, result.skipped
    example = next(utterance for utterance in result.splits.train if utterance.name not in skipped)
    excerpt = example._replace(end=min((example.start or 0) + ALIGNMENT_SECONDS, example.end or math.inf))
    for utterance in (excerpt, example):  # the excerpt may be digital silence
        decoded = torch.from_numpy(corpora.read_utterance(utterance, model.sample_rate).samples)
        samples = features.remove_silence(decoded)[: ALIGNMENT_SECONDS * model.sample_rate]
        if features.count_frames(len(samples)) >= model.get_min_frame_count():
            break
    values, lengths = features.packed([samples.to(model.device)])
    hmm = model.hmms[class_index := model.labels.index(example.reference_label)]
    label = _format_title_label(example.reference_label, class_index)
    path = hmm.viterbi(values if model.encoder is None else model.encoder(values, lengths)).path.cpu()
    times = (torch.arange(len(path)) * features.hop + features.window / 2) / model.sample_rate
    title = f"Viterbi alignment of a {'synthetic ' * is_synthetic}training clip to the {label} model"
    return figures.plot_alignment(samples, model.sample_rate, times, path, hmm.states, title)
