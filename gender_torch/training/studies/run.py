"""What the studies share: reading speech, learning and adapting bases, and writing the outputs."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from gender_torch import files
from gender_torch.corpora import Corpus, Splits, Utterance
from gender_torch.corpora.record import format_names
from gender_torch.diagnostics import Diagnostic, DiagnosticCode
from gender_torch.ica import Infomax, SegmentPool
from gender_torch.ica.segments import sample_stratified_rows
from gender_torch.models import serialization
from gender_torch.models.bases import BasisSet
from gender_torch.models.config import BasisSetConfig, ICABasisConfig
from gender_torch.reports import canvas, studies
from gender_torch.reports.markdown import format_table
from gender_torch.reports.rendering import save_report
from gender_torch.reports.tensorboard import log_image
from gender_torch.training.config import ExperimentConfig, ICATrainerConfig
from gender_torch.training.context import RunContext
from gender_torch.training.outputs import list_notes
from gender_torch.training.results import TrainingResult
from gender_torch.training.run_directory import MODEL_FILE, REPORT_FILES
from gender_torch.training.trainers.ica import ICAStage, get_min_segment_count
from gender_torch.training.waveforms import WaveformReader

TEST_INTERVAL = 3  # one of a speaker's recordings in this many is tested on
MAX_ENROLLMENT_SECONDS, MAX_TEST_SECONDS = 120, 30  # of each speaker
ADAPTATION_RATE_FACTOR = 0.5  # relative to `model.rate`

logger = logging.getLogger(__name__)


def group_by_speaker(utterances: Iterable[Utterance]) -> dict[str, list[Utterance]]:
    """Return `utterances` by their `speaker_key`, in order."""
    groups: dict[str, list[Utterance]] = {}
    for utterance in utterances:
        groups.setdefault(utterance.speaker_key, []).append(utterance)
    return groups


def split_recordings(utterances: Sequence[Utterance]) -> tuple[list[Utterance], list[Utterance]]:
    """Divide one speaker's `utterances` into enrollment and test recordings. The tests start at the second."""
    enrollment = [utterance for index, utterance in enumerate(utterances) if index % TEST_INTERVAL != 1]
    return enrollment, list(utterances[1::TEST_INTERVAL])


class StudyRun:
    """One rank's part in the study of `config` on the `splits` of `corpus`. The outputs go to `directory`."""

    def __init__(
        self, config: ExperimentConfig, corpus: Corpus, splits: Splits, context: RunContext, directory: Path
    ) -> None:
        assert isinstance(config.model, ICABasisConfig) and isinstance(config.optimization, ICATrainerConfig)
        self.config, self.corpus, self.splits, self.context, self.directory = config, corpus, splits, context, directory
        self.basis_config, self.schedule = config.model, config.optimization
        self.reader = WaveformReader(config.model.sample_rate, context)

    def read_clips(self, utterances: Sequence[Utterance], max_seconds: float) -> list[Tensor]:
        """Return the waveforms (sample_count,) of the first `max_seconds` of the usable `utterances`."""
        clips, remaining_count = [], round(max_seconds * self.basis_config.sample_rate)
        for clip in self.reader.iter_waveforms(utterances):
            clips.append(clip[:remaining_count].clone())
            if not (remaining_count := remaining_count - len(clips[-1])):
                break
        return clips

    def build_pool(self, clips: Iterable[Tensor]) -> SegmentPool:
        """Return the segments of `clips`, each (sample_count,), on the CPU."""
        return SegmentPool(clips, self.basis_config.size, self.basis_config.preemphasis)

    def can_adapt(self, clips: Iterable[Tensor]) -> bool:
        """Return whether `clips`, each (sample_count,), have enough segments for `adapt_basis`."""
        return self.build_pool(clips).shape[0] >= get_min_segment_count(self.basis_config.size)

    def build_stage(self, clips: Iterable[Tensor], name: str) -> ICAStage:
        """Return the stage `name`, which learns a basis from this rank's `clips`, each (sample_count,)."""
        return ICAStage(clips, self.basis_config, self.schedule, self.context, name)

    def adapt_basis(self, initial: Infomax, pool: SegmentPool, step_count: int) -> Infomax:
        """Return a copy of `initial` on the CPU, after `step_count` steps on one speaker's `pool`."""
        model, sample = deepcopy(initial).cpu(), sample_stratified_rows(pool)
        generator, rate = torch.Generator().manual_seed(self.context.seed), ADAPTATION_RATE_FACTOR * self.schedule.rate
        model.fit_source_priors(sample)
        model.run_gradient_steps(pool, range(step_count), step_count, self.schedule.block, rate, generator)
        return model.fit_source_priors(sample)

    def add_note(self, message: str) -> None:
        """Add the sentence `message`, which describes the data, to the report."""
        self.reader.diagnostics.append(Diagnostic(DiagnosticCode.BASIS_DATA, "", message))

    def note_unused_speakers(self, speakers: Sequence[str]) -> None:
        """Report that `speakers` have too little speech."""
        if speakers:
            self.add_note(f"Speakers without enough enrollment and test speech are not used: {format_names(speakers)}.")

    def write_outputs(
        self, bases: Mapping[str, Infomax], metrics: Mapping[str, Any], figure: Figure, summary: studies.StudySummary
    ) -> None:
        """Write the model of `bases` by label, `metrics.json`, the `figure`, and the reports of `summary`."""
        config, corpus, directory = self.config, self.corpus, self.directory
        assert config.study is not None
        basis_set = BasisSet(BasisSetConfig(tuple(bases), self.basis_config), bases.values())
        serialization.save_model(basis_set, directory / MODEL_FILE)
        files.write(directory / "metrics.json", json.dumps(metrics, indent=2, allow_nan=False) + "\n")
        canvas.save_figure(figure, figure_path := directory / config.study.figure_name)
        log_image(self.context.writer, f"{config.study.type}/{figure_path.stem}", figure_path)
        result = TrainingResult(basis_set, self.splits, self.reader.diagnostics)
        settings = self.basis_config.to_dict(include_constants=False) | self.schedule.to_dict()
        notes = list(map(str, list_notes(result, corpus)))
        lines = [
            f"Corpus: {corpus.path} ({corpus.layout}).",
            f"Settings: {json.dumps({'model': settings, 'study': config.study.to_dict()})}",
        ]
        report = studies.build_study_report(summary, figure_path, [*lines, *notes], result.skipped)
        for name in REPORT_FILES:
            save_report(report, directory / name)
        for line in (*notes, summary.caption, *format_table(*summary.table).splitlines()):
            logger.info("%s", line)
