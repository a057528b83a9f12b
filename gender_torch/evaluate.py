"""Measure a model's errors on a labelled corpus: `python -m gender_torch.evaluate MANIFEST_OR_DIRECTORY`."""

import argparse
import json
import logging
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gender_torch import LABELS, files
from gender_torch.cli.exit_status import handle_cli_errors
from gender_torch.cli.inputs import load_model
from gender_torch.cli.options import build_parser, parse_options
from gender_torch.cli.outputs import log_prediction_message, write_lines
from gender_torch.cli.protection import check_outputs
from gender_torch.cli.startup import import_torch
from gender_torch.diagnostics import Diagnostic, DiagnosticCode
from gender_torch.errors import InputError
from gender_torch.logs import show_progress

if TYPE_CHECKING:
    from gender_torch.corpora import Corpus, Utterance
    from gender_torch.evaluation.metrics import Trial
    from gender_torch.evaluation.overlap import Evaluation, Overlap
    from gender_torch.inference.recognizer import Recognizer

logger = logging.getLogger("gender_torch.evaluate")


@handle_cli_errors
def main(arguments: Sequence[str]) -> int:
    """Run `evaluate` with the command-line `arguments`, and return the exit status."""
    options = parse_options(_build_parser(), arguments)
    output_paths = [options.output, options.predictions, options.report, options.confusion]
    check_outputs(output_paths, [options.corpus, options.model])
    import_torch()

    from gender_torch.corpora.record import normalize_column_name

    model = load_model(options) if options.model else None  # the packaged model is loaded after the corpus's checks
    corpus, columns = _read_corpus(options, model), list(map(normalize_column_name, options.by))
    utterances, notes = _select_split(corpus, options.split)
    _check_columns(corpus.path, utterances, columns)
    for utterance in corpus.utterances:
        files.check_input(utterance.path)

    from gender_torch.evaluation.metrics import Trial
    from gender_torch.evaluation.overlap import evaluate_trials
    from gender_torch.reports.markdown import render_markdown
    from gender_torch.reports.recognition import build_evaluation_report

    model, trials = model or load_model(options), []
    notes += _check_labels(corpus.path, utterances, model.labels)
    overlap, overlap_notes = _find_overlap(model.classifier.training_digests, corpus, utterances, options)
    results = model.run_inference(utterances, channel=options.channel, track=options.track)
    for result in show_progress(results, len(utterances)):
        trials.append(Trial.from_result(result))
        log_prediction_message(trials[-1].prediction)
    evaluation = evaluate_trials(trials, overlap, columns, model.labels)
    if not evaluation.headline.count and any(output_paths):
        raise InputError(f"{options.corpus}: no recording could be scored, so no file was written")

    messages = [note.message for note in corpus.notes + notes + overlap_notes]
    if options.predictions:
        write_lines(_format_trials(trials, overlap, options.predictions), options.predictions)
    if options.report or options.confusion:
        _save_report_and_picture(evaluation, messages, options.report, options.confusion)
    if options.format == "json":
        codes = [note.code for note in corpus.notes + notes + overlap_notes]
        content = evaluation.to_dict() | {"notes": messages, "note_codes": codes}
        write_lines([json.dumps(content, indent=2), "\n"], options.output)
    else:
        write_lines([render_markdown(build_evaluation_report(evaluation, messages)._replace(title=""))], options.output)
    return int(bool(evaluation.headline.skipped))


def _build_parser() -> argparse.ArgumentParser:
    parser = build_parser("evaluate", ["table", "json"])
    parser.add_argument("corpus", metavar="MANIFEST_OR_DIRECTORY", help="recordings with their labels")
    parser.add_argument(
        "--label", metavar="COLUMN", help="column of the labels; default: the one the model was trained on"
    )
    parser.add_argument(
        "--split", choices=["train", "dev", "test", "all"], help="default: test if the corpus has that split, else all"
    )
    parser.add_argument(
        "--by", action="append", default=[], metavar="COLUMN", help="also report the error for each value of COLUMN"
    )
    parser.add_argument("--predictions", metavar="CSV", help="also write each prediction, reference label and speaker")
    parser.add_argument("--report", metavar="HTML", help="also write a self-contained HTML report")
    parser.add_argument("--confusion", metavar="PNG", help="also write a picture of the confusion matrix")
    parser.add_argument(
        "--speaker-ids",
        choices=["auto", "shared", "distinct"],
        default="auto",
        help="whether a speaker ID that is in the training data denotes the same speaker; default: auto",
    )
    return parser


def _read_corpus(options: argparse.Namespace, model: "Recognizer | None") -> "Corpus":
    """Read the labels that `model`, or the packaged model if that is None, predicts."""
    from gender_torch.corpora import read_corpus
    from gender_torch.corpora.labels import match_labels
    from gender_torch.corpora.record import GENDER_COLUMN

    labels, column = (model.labels, model.classifier.config.label_column) if model else (LABELS, GENDER_COLUMN)
    is_default = options.label is None and column == GENDER_COLUMN and set(labels) == set(LABELS)
    corpus = read_corpus(options.corpus, label=None if is_default else options.label or column)
    return replace(corpus, utterances=match_labels(corpus.utterances, labels))


def _check_labels(corpus_path: str, utterances: Iterable["Utterance"], labels: Sequence[str]) -> list[Diagnostic]:
    from gender_torch.corpora.record import format_names

    references = {utterance.reference_label for utterance in utterances}
    if not (unknown := references.difference(labels)):
        return []
    if unknown == references:
        raise InputError(
            f"{corpus_path}: has the labels {format_names(references)}, but the model has {format_names(labels)}"
        )
    message = f"The model does not have these labels, so they count as errors: {format_names(unknown)}."
    logger.warning("%s: %s", corpus_path, message)
    return [Diagnostic(DiagnosticCode.LABEL_NOT_TRAINED, corpus_path, message)]


def _save_report_and_picture(
    evaluation: "Evaluation", notes: Sequence[str], report_path: str | None, picture_path: str | None
) -> None:
    """An HTML report embeds the picture, unless the confusion matrix is the small table of the two genders."""
    from gender_torch.reports.recognition import build_evaluation_report
    from gender_torch.reports.rendering import save_report

    is_html = report_path is not None and not report_path.lower().endswith(".md")
    is_embedded = is_html and not evaluation.headline.has_gender_labels
    with tempfile.TemporaryDirectory() as directory:
        temporary_path = Path(directory, "confusion.png")
        if picture_path or is_embedded:
            from gender_torch.reports import canvas, confusion

            canvas.save_figure(confusion.plot_confusion(evaluation.headline.confusion), temporary_path)
        if picture_path:
            files.write(picture_path, temporary_path.read_bytes())
        if report_path:
            save_report(
                build_evaluation_report(evaluation, notes, temporary_path if is_embedded else None), report_path
            )


def _select_split(corpus: "Corpus", split: str | None) -> tuple[list["Utterance"], list[Diagnostic]]:
    split = split or ("test" if any(utterance.split == "test" for utterance in corpus.utterances) else "all")
    utterances = [utterance for utterance in corpus.utterances if split in ("all", utterance.split)]
    if not utterances:
        raise InputError(f"{corpus.path}: has no {split} split")
    if len(utterances) == len(corpus.utterances):
        return utterances, []
    message = f"Only the {split} split is scored: {len(utterances)} of {len(corpus.utterances)} recordings."
    return utterances, [Diagnostic(DiagnosticCode.SPLIT_SELECTED, corpus.path, message)]


def _check_columns(corpus_path: str, utterances: Iterable["Utterance"], columns: Iterable[str]) -> None:
    from gender_torch.corpora.record import format_names

    known = {"speaker", "gender", "duration"}.union(*(utterance.columns for utterance in utterances))
    if unknown := set(columns) - known:
        raise InputError(f"{corpus_path}: has no column {format_names(unknown)}; there are {format_names(known)}")


def _find_overlap(
    training_digests: bytes | None, corpus: "Corpus", utterances: Sequence["Utterance"], options: argparse.Namespace
) -> tuple["Overlap | None", list[Diagnostic]]:
    """Return the seen speakers of `utterances`, or None if the training data is unknown, and the result's caveats."""
    from gender_torch.evaluation.format1_runs import reconstruct_training_digests
    from gender_torch.evaluation.overlap import find_overlap

    if training_digests is None and options.model:
        training_digests = reconstruct_training_digests(options.model, corpus)
    if training_digests is None:
        message = "The model does not record its training data, so any speakers that it was trained on are included."
        return None, [Diagnostic(DiagnosticCode.TRAINING_DATA_UNKNOWN, corpus.path, message)]
    overlap, notes = find_overlap(training_digests, utterances, corpus.utterances, options.speaker_ids), []
    if overlap.ambiguous_speakers:
        message = (
            f"{len(overlap.ambiguous_speakers)} speaker IDs also occur in the training data, but no recording does, "
            "so they count as unseen. If they are the same speakers, add --speaker-ids shared."
        )
        notes.append(Diagnostic(DiagnosticCode.AMBIGUOUS_SPEAKER_IDS, corpus.path, message))
        logger.warning("%s: %s", corpus.path, message)
    if unnamed_count := sum(not utterance.speaker for utterance in utterances):
        message = (
            f"{unnamed_count} recordings have no speaker ID, so each file counts as one speaker, "
            "and a new file of a training speaker counts as unseen."
        )
        notes.append(Diagnostic(DiagnosticCode.NO_SPEAKER_IDS, corpus.path, message))
    return overlap, notes


def _format_trials(trials: Sequence["Trial"], overlap: "Overlap | None", path: str) -> Iterator[str]:
    """Yield the lines of `path`. No column is named `gender`, so that no reader takes the file for a manifest."""
    from gender_torch.formats.tables import TableFormatter

    extension = Path(path).suffix.lower().removeprefix(".")
    output_format = extension if extension in ("tsv", "json") else "csv"
    rows = []
    for trial in trials:
        is_seen = overlap.is_seen(trial.utterance) if overlap else None
        cell = is_seen if is_seen is None or output_format == "json" else str(is_seen).lower()
        rows.append([*trial.prediction, trial.reference_label, trial.utterance.speaker, cell])
    headings = [*trials[0].prediction._fields, "reference_label", "speaker", "seen"]
    return TableFormatter(output_format, headings).format_rows(rows)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
