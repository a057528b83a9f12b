"""The runs of a sweep, and the metrics by which runs are compared."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

SettingValue = str | int | float
HELD_OUT_METRIC = "held_out_log_likelihood"


class Metric(NamedTuple):
    description: str
    is_error_rate: bool  # a fraction that is better if lower; any other metric is better if higher

    def scale_value(self, value: float) -> float:
        """Return `value` in the unit of `description`."""
        return 100 * value if self.is_error_rate else value


# By key in `metrics.json`. The first that a sweep has is the one by which it is ranked.
METRICS = {
    "error": Metric("error (%)", True),
    "balanced_error": Metric("balanced error (%)", True),
    "gain_db": Metric("coding gain over the DCT (dB)", False),
    HELD_OUT_METRIC: Metric("held-out log-likelihood (nats per sample)", False),
}


class SweepRun(NamedTuple):
    name: str  # of its directory
    settings: Mapping[str, SettingValue]  # only those that are swept
    metrics: Mapping[str, float]  # by key of `METRICS`
    failure: str  # the cause, or "" if the run succeeded


def select_metrics(values: Mapping[str, Any]) -> dict[str, float]:
    """Return those of `METRICS` that `values`, the content of a run's `metrics.json`, has.

    `HELD_OUT_METRIC` is that of the ICA bases, averaged over the genders.
    """
    likelihoods = [
        value
        for entry in values.values()
        if isinstance(entry, Mapping) and isinstance(entry.get("ica"), Mapping)
        if (value := entry["ica"].get(HELD_OUT_METRIC)) is not None
    ]
    metrics = {name: values[name] for name in METRICS if values.get(name) is not None}
    return metrics | ({HELD_OUT_METRIC: statistics.fmean(likelihoods)} if likelihoods else {})


def list_metric_names(runs: Sequence[SweepRun]) -> list[str]:
    """Return the keys of `METRICS` that any of `runs` has."""
    return [name for name in METRICS if any(name in run.metrics for run in runs)]


def find_best_run(runs: Sequence[SweepRun], metric_name: str) -> SweepRun:
    """Return the first of `runs` with the best value of `metric_name`, which at least one has."""
    select = min if METRICS[metric_name].is_error_rate else max
    return select((run for run in runs if metric_name in run.metrics), key=lambda run: run.metrics[metric_name])
