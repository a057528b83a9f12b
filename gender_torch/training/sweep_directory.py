"""The files that compare the runs of a sweep, in `hydra.sweep.dir`. This module does not import torch."""

import io
import json
import logging
from collections.abc import Mapping
from pathlib import Path

from gender_torch.errors import OverwriteError
from gender_torch.evaluation.sweeps import SettingValue, SweepRun, select_metrics
from gender_torch.ownership import OutputDirectory

OUTPUT_NAMES = CSV_FILE, HTML_FILE, HEAT_MAP_FILE = "results.csv", "results.html", "results.png"
SYNTHETIC_WARNING = "These runs used synthetic demo voices, so their results say nothing about real speech."

logger = logging.getLogger(__name__)


class SweepDirectory:
    """Collects the runs of the sweep at `path`. `overwrite` allows replacing files that no sweep wrote."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.runs, self.has_synthetic_runs = path, list[SweepRun](), False
        self._outputs = OutputDirectory(path, overwrite, "overwrite=true")

    def check_conflicts(self) -> None:
        """Raise `OverwriteError` if `write_results` could not replace a file."""
        for name in OUTPUT_NAMES:
            if (self.path / name).is_dir():
                raise OverwriteError(f"{self.path / name}: is a directory, but the sweep writes a file of that name")
            self._outputs.check_replaceable(name)

    def add_run(self, run_path: Path, settings: Mapping[str, SettingValue], failure: str, is_synthetic: bool) -> None:
        """Record the run in `run_path`, with its swept `settings`. `failure` is its cause, or "" after success."""
        metrics = {} if failure else select_metrics(json.loads((run_path / "metrics.json").read_bytes()))
        self.runs.append(SweepRun(run_path.name, settings, metrics, failure))
        self.has_synthetic_runs |= is_synthetic

    def write_results(self) -> None:
        """Write and log the table of `runs`, unless all of them failed."""
        if all(run.failure for run in self.runs):
            return
        from gender_torch.reports import sweep
        from gender_torch.reports.html import render_html

        for line in sweep.format_results_text(self.runs).splitlines():
            logger.info("%s", line)
        self._outputs.write_file(CSV_FILE, sweep.format_results_csv(self.runs))
        heat_map_path = self.path / HEAT_MAP_FILE
        if figure := sweep.plot_heat_map(self.runs):
            figure.savefig(content := io.BytesIO(), format="png")
            self._outputs.write_file(HEAT_MAP_FILE, content.getvalue())
        elif self._outputs.is_owned(HEAT_MAP_FILE):  # of an earlier sweep
            heat_map_path.unlink()
        warning = SYNTHETIC_WARNING if self.has_synthetic_runs else ""
        report = sweep.build_sweep_report(self.runs, heat_map_path if figure else None, warning)
        self._outputs.write_file(HTML_FILE, render_html(report))
        logger.info("Wrote %s and %s", self.path / CSV_FILE, HTML_FILE)
