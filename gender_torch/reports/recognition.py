"""The reports of a training run and of `evaluate`, built from a recognizer's metrics."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gender_torch import LABELS
from gender_torch.evaluation import papers
from gender_torch.evaluation.metrics import RecognitionMetrics, list_confusions
from gender_torch.evaluation.overlap import Evaluation, SpeakerSubset
from gender_torch.reports.markdown import format_table
from gender_torch.reports.report import (
    LABEL_DISCLAIMER,
    Block,
    BulletList,
    Cell,
    Figure,
    Number,
    Paragraph,
    Report,
    Section,
    Table,
    format_percent,
    format_percent_interval,
)

SYNTHETIC_WARNING = (
    "These voices are synthetic, so the error rate means nothing. "
    "For real speech: python -m gender_torch.train data.path=MANIFEST_OR_FOLDER"
)
MAX_TABULATED_CLASS_COUNT = 12  # a larger confusion matrix is reduced to its most frequent errors
MAX_CONFUSION_COUNT = 50
_RATE_NAMES = {**{f"{label}_error": label for label in LABELS}, "error": "overall", "balanced_error": "balanced"}


def format_summary(metrics: RecognitionMetrics) -> str:
    """Return one sentence with the error rates and counts of `metrics`."""
    if not metrics.count:
        return f"No recording was scored; {len(metrics.skipped)} skipped."
    return f"Error {_format_rates(metrics)}; {len(metrics.skipped)} skipped."


def format_paper_comparison(metrics: RecognitionMetrics) -> str:
    """Return a Markdown table of the per-speaker errors of `metrics`, below Tran and Sharma's for TI-46."""
    return format_table(*_build_paper_table(metrics))


def build_training_report(
    metrics: RecognitionMetrics,
    notes: Iterable[str],
    figure_paths: Iterable[Path],
    *,
    confusion_path: Path | None = None,
    is_synthetic: bool = False,
    compare_with_paper: bool = False,
) -> Report:
    """Build the report of a run that trained a recognizer.

    Args:
        metrics: The results on the test split.
        notes: Sentences that describe the data and settings.
        figure_paths: PNG files of the model, in the report's directory.
        confusion_path: The PNG file of the confusion matrix, if there is one.
        is_synthetic: Whether the corpus is the demo voices.
        compare_with_paper: Whether to include Tran and Sharma's table, which applies to TI-46 only.
    """
    introduction: list[Block] = [Paragraph(SYNTHETIC_WARNING, is_warning=True)] if is_synthetic else []
    introduction += [Paragraph(format_summary(metrics)), Paragraph(LABEL_DISCLAIMER), BulletList(list(notes))]
    sections = [
        Section("", introduction),
        *_build_metric_sections(metrics, confusion_path),
        *build_skipped_sections(metrics.skipped),
    ]
    if compare_with_paper:
        sections.append(Section("Comparison with Tran and Sharma on TI-46", [_build_paper_table(metrics)]))
    if figures := [Figure(path, path.stem.replace("_", " ")) for path in figure_paths]:
        sections.append(Section("Model", figures))
    return Report("Female and male voices" if metrics.has_gender_labels else f"{len(metrics.labels)} classes", sections)


def build_evaluation_report(evaluation: Evaluation, notes: Iterable[str], confusion_path: Path | None = None) -> Report:
    """Build the report of `evaluate`. `notes` describe the data; `confusion_path` is the headline's picture."""
    headline, seen = evaluation.headline, evaluation.seen
    units = "recordings" if evaluation.is_by_recording else "speakers"
    introduction: list[Block] = [Paragraph(format_summary(headline))]
    if evaluation.subset == SpeakerSubset.SEEN:
        warning = f"The model was trained or tuned on all these {units}, so this underestimates its error on others."
        introduction.append(Paragraph(warning, is_warning=True))
        seen = None
    elif seen:
        introduction.append(
            Paragraph(
                f"That is the error on unseen {units}. "
                f"On the {units} that the model was trained or tuned on, it is {_format_rates(seen)}."
            )
        )
    introduction += [Paragraph(LABEL_DISCLAIMER), BulletList(list(notes))]
    sections = [Section("", introduction), *_build_metric_sections(headline, confusion_path)]
    if seen:
        sections += [Section(f"Seen {units}: {title}", blocks) for title, blocks in _build_metric_sections(seen)]
    return Report("Evaluation", [*sections, *build_skipped_sections(headline.skipped)])


def build_skipped_sections(skipped: Mapping[str, str]) -> list[Section]:
    """Return a section that lists `skipped`, which maps recordings to causes, or no section if it is empty."""
    return [Section("Skipped", [Table(["recording", "cause"], list(skipped.items()))])] if skipped else []


def _format_rates(metrics: RecognitionMetrics) -> str:
    names = (*LABELS, "balanced") if metrics.has_gender_labels else ("balanced",)
    rates = (f"{name} {format_percent(getattr(metrics, f'{name}_error'))} %" for name in names)
    counts = f"{metrics.count} recordings of {len(metrics.per_speaker)} speakers"
    return f"{format_percent(metrics.error)} % ({', '.join(rates)}) on {counts}"


def _build_metric_sections(metrics: RecognitionMetrics, confusion_path: Path | None = None) -> Iterator[Section]:
    if not metrics.count:
        return
    rows: list[list[Cell]] = [
        [name, Number.from_fraction(getattr(metrics, key)), format_percent_interval(metrics.intervals[key])]
        for key, name in _RATE_NAMES.items()
        if key in metrics.intervals
    ]
    units = "speakers" if metrics.has_gender_labels else "speakers, or recordings if each class is a speaker"
    explanation = Paragraph(f"The interval resamples {units}. The prediction no_speech counts as an error.")
    yield Section("Error", [Table(["", "error %", "95 % interval"], rows), explanation])

    figures = [Figure(confusion_path, "confusion matrix")] if confusion_path else []
    yield Section("Confusion matrix", [*figures, *_build_confusion_blocks(metrics.confusion)])
    if not metrics.has_gender_labels:
        numbers = {label: number for number, label in enumerate(metrics.confusion, 1)}
        rows = [
            [numbers[label], label, x.count, Number.from_fraction(x.error)] for label, x in metrics.per_class.items()
        ]
        yield Section("By class", [Table(["class", "label", "recordings", "error %"], rows)])

    yield from _build_label_audit_sections(metrics)
    for column, groups in metrics.by.items():
        rows = [[value, group.count, Number.from_fraction(group.error)] for value, group in groups.items()]
        yield Section(f"By {column}", [Table([column, "recordings", "error %"], rows)])

    speakers = sorted(metrics.per_speaker.items(), key=lambda item: item[1].gender or "")
    rows = [[x.gender or "", name, x.count, Number.from_fraction(x.error)] for name, x in speakers]
    first_column = 0 if any(speaker.gender for _, speaker in speakers) else 1
    columns = ["gender", "speaker", "recordings", "error %"]
    yield Section("By speaker", [Table(columns[first_column:], [row[first_column:] for row in rows])])


def _build_confusion_blocks(confusion: Mapping[str, Mapping[str, int]]) -> list[Block]:
    if len(confusion) <= MAX_TABULATED_CLASS_COUNT:
        labels = dict.fromkeys([*confusion, *(label for counts in confusion.values() for label in counts)])
        rows: list[list[Cell]] = [
            [reference, *(counts.get(x, 0) for x in labels)] for reference, counts in confusion.items()
        ]
        return [Table(["reference", *(f"predicted {label}" for label in labels)], rows)]
    if errors := list_confusions(confusion, MAX_CONFUSION_COUNT):
        return [Paragraph("The most frequent errors:"), Table(["reference", "predicted", "recordings"], errors)]
    return [Paragraph("There are no errors.")]


def _build_label_audit_sections(metrics: RecognitionMetrics) -> Iterator[Section]:
    if metrics.suspect_recordings:
        explanation = (
            "The model contradicts these reference labels. The first rows combine a confident prediction with a "
            "speaker whose other recordings match the reference. Check them by listening: the model can be wrong."
        )
        probability_name = "p_female" if metrics.has_gender_labels else "probability"
        columns = [
            "recording",
            "speaker",
            "reference",
            "predicted",
            probability_name,
            "speaker's other recordings correct",
        ]
        rows: list[list[Cell]] = [
            [
                suspect.path,
                suspect.speaker or "",
                suspect.reference_label,
                suspect.label,
                Number.from_float(suspect.probability, 3),
                f"{suspect.other_correct_count} of {suspect.other_count}",
            ]
            for suspect in metrics.suspect_recordings
        ]
        yield Section("Recordings most likely mislabelled", [Paragraph(explanation), Table(columns, rows)])
    if metrics.contradicted:
        explanation = "Either the model or the corpus is wrong about these speakers."
        rows = [[name, metrics.per_speaker[name].gender or ""] for name in metrics.contradicted]
        blocks: list[Block] = [Paragraph(explanation), Table(["speaker", "reference"], rows)]
        yield Section("Speakers whose label the model confidently contradicts", blocks)


def _build_paper_table(metrics: RecognitionMetrics) -> Table:
    percentages: dict[str, tuple[float, ...]] = {}
    for label in LABELS:
        percentages[f"{label}, paper"] = papers.TI46_SPEAKER_ERROR_PERCENTAGES[label]
        percentages[f"{label}, this run"] = tuple(
            100 * speaker.error for speaker in metrics.per_speaker.values() if speaker.gender == label
        )
    speaker_count = max(map(len, percentages.values()))
    rows: list[list[Cell]] = [
        [
            name,
            *(Number.from_float(value, 1) for value in values),
            *[""] * (speaker_count - len(values)),
            Number.from_float(sum(values) / len(values), 2),
        ]
        for name, values in percentages.items()
        if values
    ]
    return Table(["error % by speaker", *map(str, range(1, speaker_count + 1)), "mean"], rows)
