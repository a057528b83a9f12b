"""The report of a run that learns ICA bases, with Lee and Jang's results for comparison."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from gender_torch.evaluation import papers
from gender_torch.evaluation.bases import BasisComparison
from gender_torch.ica.infomax import CONVERGENCE_TOLERANCE
from gender_torch.reports.recognition import build_skipped_sections
from gender_torch.reports.report import Block, BulletList, Cell, Figure, Number, Paragraph, Report, Section, Table

SYNTHETIC_WARNING = (
    "Learned from synthetic demo voices, which say nothing about speech. "
    "For real speech: python -m gender_torch.train model=ica data.path=MANIFEST_OR_FOLDER"
)
_SPAN_DEFINITIONS = (
    "Time span is the shortest window with 95 % of a function's power. Frequency span is the width of its largest "
    "spectral peak at 5 % of that peak's power; the next column is the same at half power. Kurtosis is the geometric "
    "mean over the sources. Log-likelihood is in nats per sample, with each recording at unit power and the prior "
    "fitted to each basis. Fourier is the DCT, measured on this run's genders together. The paper used TIMIT at "
    "8 kHz, in segments of 64 samples."
)
_PAPER_CAVEAT = (
    "The paper's frequency spans are inconsistent with its definition. It gives 62.5 Hz for Fourier, which is the "
    "spacing of the DCT's frequencies, but an 8 ms cosine is about 200 Hz wide at 5 % power and 110 Hz at half power."
)
_CONVERGENCE_DEFINITIONS = (
    f"A basis has converged when its relative gradient on a large sample is below {CONVERGENCE_TOLERANCE}. "
    "Log-likelihoods are in nats per sample. Held-out speech is the test split or, without one, the recordings that "
    "were not trained on; – means that there is none of that gender."
)


def build_bases_report(
    comparisons: Mapping[str, BasisComparison],
    notes: Iterable[str],
    skipped: Mapping[str, str],
    figure_directory: Path,
    *,
    is_synthetic: bool = False,
) -> Report:
    """Build the report of a run that learned bases.

    Args:
        comparisons: The metrics of each gender.
        notes: Sentences that describe the data and settings.
        skipped: The cause for each recording that was not used.
        figure_directory: The report's directory, where `save_figures` has written.
        is_synthetic: Whether the corpus is the demo voices.
    """
    introduction: list[Block] = [Paragraph(SYNTHETIC_WARNING, is_warning=True)] if is_synthetic else []
    introduction.append(Figure(figure_directory / "bases.png", "basis functions"))
    span_blocks: list[Block] = [
        _build_span_table(comparisons),
        Paragraph(_SPAN_DEFINITIONS),
        Paragraph(_PAPER_CAVEAT),
        Figure(figure_directory / "tilings.png", "Fourier and wavelet tilings"),
        Figure(figure_directory / "ellipses.png", "time and frequency spans"),
    ]
    findings = [
        [finding.claim, finding.measurement, _format_boolean(finding.holds)]
        for finding in papers.check_basis_findings(comparisons)
    ]
    sections = [
        Section("", introduction),
        Section("Spans and sparseness", span_blocks),
        Section("The paper's findings", [Table(["finding", "measured", "holds"], findings)]),
        Section("Convergence", [_build_convergence_table(comparisons), Paragraph(_CONVERGENCE_DEFINITIONS)]),
        Section("Data", [BulletList(list(notes))]),
        *build_skipped_sections(skipped),
    ]
    return Report(f"ICA bases of {' and '.join(comparisons)} {'demo voices' if is_synthetic else 'speech'}", sections)


def _build_span_table(comparisons: Mapping[str, BasisComparison]) -> Table:
    bases = {"Fourier": next(iter(comparisons.values())).fourier}
    bases |= {f"PCA {gender}": comparison.pca for gender, comparison in comparisons.items()}
    bases |= {f"ICA {gender}": comparison.ica for gender, comparison in comparisons.items()}
    columns = "basis|time span (ms)|paper|frequency span (Hz)|at half power|paper|kurtosis|paper|log-likelihood"
    rows: list[list[Cell]] = [
        [
            name,
            Number.from_float(metrics.time_span_ms, 1),
            papers.BASIS_RESULTS[name].time_span_ms,
            Number.from_float(metrics.frequency_span_hz, 0),
            Number.from_float(metrics.half_power_hz, 0),
            papers.BASIS_RESULTS[name].frequency_span_hz,
            Number.from_float(metrics.kurtosis, 1),
            papers.BASIS_RESULTS[name].kurtosis,
            Number.from_float(metrics.log_likelihood, 3),
        ]
        for name, metrics in bases.items()
    ]
    return Table(columns.split("|"), rows)


def _build_convergence_table(comparisons: Mapping[str, BasisComparison]) -> Table:
    columns = "gender|converged|relative gradient|median exponent|gain over PCA|held-out ICA|held-out PCA"
    rows: list[list[Cell]] = [
        [
            gender,
            _format_boolean(comparison.converged),
            Number.from_float(comparison.gradient_norm, 4),
            Number.from_float(comparison.ica.median_exponent, 2),
            Number.from_float(comparison.ica.log_likelihood - comparison.pca.log_likelihood, 3),
            Number.from_float(comparison.ica_held_out_log_likelihood, 3),
            Number.from_float(comparison.pca_held_out_log_likelihood, 3),
        ]
        for gender, comparison in comparisons.items()
    ]
    return Table(columns.split("|"), rows)


def _format_boolean(value: bool) -> str:
    return "yes" if value else "NO"
