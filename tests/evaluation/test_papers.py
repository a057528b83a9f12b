from dataclasses import replace

from gender_torch.evaluation.bases import BasisComparison, BasisMetrics
from gender_torch.evaluation.papers import check_basis_findings

PCA = BasisMetrics(7.1, 227, 115, 23.7, 1.0, 0.3, 1.0, 0.0, 0.24, 0.0, 110, 120)
MALE_ICA = replace(PCA, time_span_ms=3.3, kurtosis=34.6, absolute_skewness=1.0, bandwidth_correlation=0.4)
FEMALE_ICA = replace(MALE_ICA, time_span_ms=5.5, envelope_peaks=1.9)


def check_findings(**ica_metrics):
    comparisons = {gender: BasisComparison(PCA, PCA, ica, None, None, 0) for gender, ica in ica_metrics.items()}
    return [finding.holds for finding in check_basis_findings(comparisons)]


def test_all_findings_hold_for_metrics_like_the_papers():
    assert check_findings(female=FEMALE_ICA, male=MALE_ICA) == [True] * 10


def test_swapped_genders_fail_the_peak_counts_and_the_comparisons():
    assert check_findings(female=MALE_ICA, male=FEMALE_ICA) == [False, True, True, True] * 2 + [False, False]


def test_one_basis_that_is_no_sparser_than_pca_fails_the_findings_on_ica():
    assert check_findings(male=replace(PCA, kurtosis=None)) == [True, False, False, False]
