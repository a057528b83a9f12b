"""The results published by Tran and Sharma and by Lee and Jang, and checks of the latter's findings."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gender_torch.evaluation.bases import BasisComparison


class PublishedBasisResult(NamedTuple):
    time_span_ms: float
    frequency_span_hz: float
    kurtosis: float


class Finding(NamedTuple):
    """A `claim` of Lee and Jang's, a description of the corresponding `measurement`, and whether they agree."""

    claim: str
    measurement: str
    holds: bool


TI46_SPEAKER_ERROR_PERCENTAGES = {
    "female": (0.2, 0.8, 0.4, 0.6, 0.0, 0.0, 0.0, 0.4),
    "male": (0.2, 0.7, 0.0, 1.1, 1.3, 0.0, 2.6, 0.2),
}
BASIS_RESULTS = {
    "Fourier": PublishedBasisResult(8.0, 62.5, 21.5),
    "PCA male": PublishedBasisResult(7.1, 100.3, 19.4),
    "PCA female": PublishedBasisResult(7.2, 107.2, 26.2),
    "ICA male": PublishedBasisResult(3.4, 175.5, 28.8),
    "ICA female": PublishedBasisResult(5.6, 167.0, 36.6),
}
ENVELOPE_PEAK_COUNTS = {"male": 1, "female": 2}
MIN_SIGNIFICANT_CORRELATION = 0.25  # two standard errors of a correlation over 64 functions


def check_basis_findings(comparisons: Mapping[str, BasisComparison]) -> Iterator[Finding]:
    """Yield Lee and Jang's findings, checked against `comparisons`, which has the metrics of one or both genders."""
    for gender, comparison in comparisons.items():
        ica, pca = comparison.ica, comparison.pca
        yield Finding(
            f"envelope peaks of a {gender} function: about {ENVELOPE_PEAK_COUNTS[gender]}",
            f"{ica.envelope_peaks:.2f} on average",
            abs(ica.envelope_peaks - ENVELOPE_PEAK_COUNTS[gender]) < 0.5,
        )
        yield Finding(
            f"{gender} functions are asymmetric in time (over twice PCA)",
            f"skewness of power {ica.skewness:+.2f} (positive is a fast rise and slow decay), "
            f"{ica.absolute_skewness:.2f} in magnitude, against {pca.absolute_skewness:.2f} for PCA",
            ica.absolute_skewness > 2 * pca.absolute_skewness,
        )
        yield Finding(
            f"{gender} bandwidth grows with frequency",
            f"correlation {ica.bandwidth_correlation:+.2f}; {ica.half_power_hz_low:.0f} Hz at half "
            f"power in the lower half of the functions, {ica.half_power_hz_high:.0f} Hz in the upper",
            ica.bandwidth_correlation > MIN_SIGNIFICANT_CORRELATION,
        )
        kurtoses = ("none positive" if value is None else f"{value:.1f}" for value in (ica.kurtosis, pca.kurtosis))
        yield Finding(
            f"{gender} ICA sources are sparser than PCA's",
            f"kurtosis {' against '.join(kurtoses)}",
            (ica.kurtosis or 0) > (pca.kurtosis or 0),
        )
    if len(comparisons) == 2:
        female, male = comparisons["female"].ica, comparisons["male"].ica
        yield Finding(
            "female functions are longer than male",
            f"{female.time_span_ms:.2f} against {male.time_span_ms:.2f} ms",
            female.time_span_ms > male.time_span_ms,
        )
        yield Finding(
            "female functions have more peaks than male",
            f"{female.envelope_peaks:.2f} against {male.envelope_peaks:.2f}",
            female.envelope_peaks > male.envelope_peaks,
        )
