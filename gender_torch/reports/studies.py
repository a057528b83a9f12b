"""The figures and reports of the speech coding and speaker identification studies."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from gender_torch.evaluation.coding import BIT_RATES, REFERENCE_TRANSFORM, TransformResult
from gender_torch.evaluation.identification import DurationResult
from gender_torch.reports import report
from gender_torch.reports.canvas import create_panels
from gender_torch.reports.recognition import build_skipped_sections
from gender_torch.reports.report import MISSING_VALUE, BulletList, Cell, Number, Paragraph, Report, Section, Table
from gender_torch.reports.style import NEUTRAL_COLOR

TABLE_BIT_RATES = (0.5, 1, 2, 3)
# Each has a legend label, a color and a matplotlib format.
TRANSFORM_STYLES = {
    "dct": ("DCT", NEUTRAL_COLOR, "-"),
    "pca": ("PCA", "#999999", "-s"),
    "ica_pooled": ("ICA, both genders", "#0072b2", "-o"),
    "ica_matched": ("ICA, same gender", "#009e73", "-^"),
    "ica_mismatched": ("ICA, other gender", "#d55e00", "-v"),
    "pca_speaker": ("PCA, same speaker", "#999999", "--s"),
    "ica_speaker": ("ICA, same speaker", "#cc79a7", "--o"),
}
METHOD_STYLES = {"ica": ("ICA likelihood", "#0072b2", "-o"), "gmm": ("GMM on MFCCs", "#d55e00", "-s")}
_CODING_METHOD = (
    "Each recording is scaled to unit power and cut into consecutive segments. Every transform has the same codec: "
    "uniform scalar quantization with rate-distortion decisions, which allows for functions that are not orthogonal, "
    "and a fixed entropy model for each coefficient. Bits are code lengths under those models. Bases and entropy "
    "models come from the training speakers, or for “same speaker” from that speaker's other recordings; the cost of "
    "sending them is not counted. With model.preemphasis above 0, the SNR is that of the pre-emphasized signal."
)
_IDENTIFICATION_METHOD = (
    "Each speaker's ICA basis and Gaussian mixture are adapted from background models of all speakers' enrollment "
    "speech. Pauses are removed, and a speaker's test recordings are joined and cut into excerpts. The speaker with "
    "the highest likelihood is chosen. If a speaker's recordings share one session, its microphone and room help both "
    "methods, so the errors are optimistic."
)


class StudySummary(NamedTuple):
    title: str
    caption: str  # of the table
    table: Table
    method: str


def build_study_report(
    summary: StudySummary, figure_path: Path, notes: Sequence[str], skipped: Mapping[str, str]
) -> Report:
    """Return the report of `summary` and its figure, with `notes` on the data and the causes of `skipped` files."""
    sections = [
        Section("", [report.Figure(figure_path, summary.title), Paragraph(summary.caption), summary.table]),
        Section("Method", [Paragraph(summary.method)]),
        Section("Data", [BulletList(notes)]),
        *build_skipped_sections(skipped),
    ]
    return Report(summary.title, sections)


def _format_estimate(value: float | None, standard_error: float | None, number_format: str) -> Number:
    if value is None or math.isnan(value):
        return Number(None, MISSING_VALUE)
    has_error = standard_error is not None and not math.isnan(standard_error)
    suffix = f" ± {standard_error:{number_format.lstrip('+')}}" if has_error else ""
    return Number(float(value), f"{value:{number_format}}{suffix}")


def summarize_coding(results: Mapping[str, TransformResult]) -> StudySummary:
    """Return the summary of `results` by transform."""
    indices = [BIT_RATES.index(rate) for rate in TABLE_BIT_RATES]
    rows: list[list[Cell]] = []
    for name, result in results.items():
        if name == REFERENCE_TRANSFORM:
            cells = [_format_estimate(result.snr_db[index], None, ".2f") for index in indices]
        else:
            cells = [_format_estimate(result.gain_db[i], result.gain_standard_error_db[i], "+.2f") for i in indices]
        rows.append([TRANSFORM_STYLES[name][0], *cells])
    caption = "The DCT's SNR, and each other transform's gain over it, in dB: means over speakers ± standard errors."
    table = Table(["bits per sample", *(f"{rate:g}" for rate in TABLE_BIT_RATES)], rows)
    return StudySummary("Speech coding with ICA bases", caption, table, _CODING_METHOD)


def plot_rate_distortion(results: Mapping[str, TransformResult]) -> Figure:
    """Plot the SNR of `results` by transform, and their gains over the DCT with one standard error."""
    figure, (snr_axes, gain_axes) = create_panels(["Rate and distortion", "Gain over the DCT"], 5.5, 4.6)
    for name, (snr, gain, error) in results.items():
        label, color, line_format = TRANSFORM_STYLES[name]
        snr_axes.plot(BIT_RATES, snr, line_format, color=color, label=label, linewidth=1, markersize=3)
        gain_axes.plot(BIT_RATES, gain, line_format, color=color, linewidth=1.2, markersize=4)
        gain_axes.fill_between(BIT_RATES, gain - error, gain + error, color=color, alpha=0.12, linewidth=0)
    for axes, label in ((snr_axes, "SNR (dB)"), (gain_axes, "dB, with one standard error")):
        axes.set(xlabel="bits per sample", ylabel=label)
        axes.grid(alpha=0.25)
    snr_axes.legend(frameon=False)
    return figure


def _convert_to_percent(fraction: float | None) -> float:
    return math.nan if fraction is None else 100 * fraction


def summarize_identification(results: Mapping[str, Sequence[DurationResult]]) -> StudySummary:
    """Return the summary of `results` by method."""
    rows: list[list[Cell]] = [
        [
            Number(row[0].seconds, f"{row[0].seconds:g}"),
            row[0].excerpt_count,
            *(
                _format_estimate(_convert_to_percent(x.error), _convert_to_percent(x.standard_error), ".1f")
                for x in row
            ),
        ]
        for row in zip(*results.values(), strict=True)
    ]
    table = Table(["seconds", "excerpts", *(METHOD_STYLES[name][0] for name in results)], rows)
    caption = "Identification errors in percent ± standard errors over speakers, by the duration of the test speech."
    return StudySummary("Speaker identification with ICA bases", caption, table, _IDENTIFICATION_METHOD)


def plot_identification(results: Mapping[str, Sequence[DurationResult]], speaker_count: int) -> Figure:
    """Plot the errors of `results` by method, with one standard error, among `speaker_count` speakers."""
    figure, (axes,) = create_panels([f"Identification among {speaker_count} speakers"], 6.4, 4.4)
    for name, items in results.items():
        label, color, line_format = METHOD_STYLES[name]
        seconds = [item.seconds for item in items]
        errors, deviations = np.array([list(map(_convert_to_percent, (x.error, x.standard_error))) for x in items]).T
        axes.errorbar(seconds, errors, deviations, fmt=line_format, color=color, label=label, capsize=3, markersize=4)
    axes.set(xlim=(seconds[0] / 1.3, seconds[-1] * 1.3), xscale="log", xlabel="test speech (s)", ylabel="error (%)")
    axes.set_xticks(seconds, [f"{value:g}" for value in seconds])
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure
