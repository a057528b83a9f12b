"""Lee and Jang's experiment: an ICA basis for each gender, compared with the Fourier and PCA bases."""

from pathlib import Path

import torch

from gender_torch.corpora import Corpus, Splits, Utterance
from gender_torch.diagnostics import Diagnostic, DiagnosticCode
from gender_torch.errors import InputError
from gender_torch.evaluation import bases
from gender_torch.ica import SegmentPool
from gender_torch.ica.infomax import CONVERGENCE_TOLERANCE
from gender_torch.ica.segments import sample_stratified_rows
from gender_torch.models.bases import BasisSet
from gender_torch.models.config import BasisSetConfig, ICABasisConfig
from gender_torch.reports.tensorboard import log_image
from gender_torch.training import outputs
from gender_torch.training.config import ExperimentConfig, ICATrainerConfig
from gender_torch.training.context import RunContext
from gender_torch.training.results import TrainingResult
from gender_torch.training.studies.coding import run_coding_study
from gender_torch.training.studies.config import CodingStudyConfig, SpeakerStudyConfig
from gender_torch.training.studies.run import StudyRun
from gender_torch.training.studies.speakers import run_speaker_study
from gender_torch.training.trainers.ica import MAX_POOL_SEGMENT_COUNT, ICAStage
from gender_torch.training.waveforms import WaveformReader

MAX_HELD_OUT_COUNT = 200  # recordings per gender; the likelihood is computed on a sample of their segments


def run_basis_experiment(
    config: ExperimentConfig, corpus: Corpus, splits: Splits, context: RunContext, directory: Path
) -> None:
    """Run `config`, whose model is `ica`, on the `splits` of `corpus`. The primary rank writes to `directory`."""
    match config.study:
        case CodingStudyConfig():
            run_coding_study(StudyRun(config, corpus, splits, context, directory), config.study)
        case SpeakerStudyConfig():
            run_speaker_study(StudyRun(config, corpus, splits, context, directory), config.study)
        case None:
            _run_basis_comparison(config, corpus, splits, context, directory)


def _run_basis_comparison(
    config: ExperimentConfig, corpus: Corpus, splits: Splits, context: RunContext, directory: Path
) -> None:
    result = train_basis_set(config, splits, context)
    if context.group.is_primary:
        outputs.write_basis_outputs(result, config, corpus, directory, context.writer)
        if len(config.basis_labels) > 1:
            for name in ("bases", "ellipses"):
                log_image(context.writer, f"both_genders/{name}", directory / f"{name}.png")


def train_basis_set(config: ExperimentConfig, splits: Splits, context: RunContext) -> TrainingResult[BasisSet]:
    """Learn a basis for each of `config.basis_labels` from `splits.train`. Only the primary rank gets the metrics."""
    model_config, schedule, group, labels = config.model, config.optimization, context.group, config.basis_labels
    assert isinstance(model_config, ICABasisConfig) and isinstance(schedule, ICATrainerConfig)
    train = {label: [utterance for utterance in splits.train if utterance.gender == label] for label in labels}
    for label in labels:
        if not train[label]:
            raise InputError(f"{config.data.path}: no {label} speaker to learn from (gender={config.gender})")

    # All audio is read and validated before the first stage, so that invalid data costs no training time.
    reader, stages = WaveformReader(model_config.sample_rate, context), {}
    for label in labels:
        waveforms = reader.read_waveforms(group.get_shard(train[label]), f"{label}: reading")
        stages[label] = ICAStage(waveforms, model_config, schedule, context, label)
    reader.diagnostics = group.gather_lists(reader.diagnostics)
    basis_set = BasisSet(BasisSetConfig(labels, model_config), [stage.learn_basis() for stage in stages.values()])
    result = TrainingResult(basis_set, splits, reader.diagnostics)
    if not group.is_primary:
        return result

    rate = model_config.sample_rate
    pooled_sample = torch.cat([stage.sample[:: len(stages)] for stage in stages.values()])
    fourier_basis = bases.build_fourier_basis(pooled_sample, model_config.prior)
    fourier_metrics = bases.compute_basis_metrics(fourier_basis, pooled_sample, rate)
    for label, stage in stages.items():
        held_out = [utterance for utterance in splits.test if utterance.gender == label]
        held_out = held_out[:: len(held_out) // (MAX_HELD_OUT_COUNT + 1) + 1]
        waveforms = reader.read_waveforms(held_out, f"{label}: held out")
        pool = SegmentPool(waveforms, model_config.size, model_config.preemphasis, group.device, MAX_POOL_SEGMENT_COUNT)
        held_out_sample = sample_stratified_rows(pool) if pool.shape[0] else None
        gradient_norm = stage.model.gradient_norm(stage.sample, stage.pool_segment_count)
        result.comparisons[label] = bases.compare_bases(
            fourier_metrics, stage.pca, stage.model, stage.sample, held_out_sample, rate, gradient_norm
        )
        result.pca_bases[label] = stage.pca.basis.detach().cpu()
        skipped = result.skipped
        used_utterances = ([u for u in part if u.name not in skipped] for part in (train[label], held_out))
        result.diagnostics.append(_describe_basis_data(stage, *used_utterances))
        result.diagnostics.append(_describe_convergence(label, result.comparisons[label]))
    return result


def _describe_basis_data(stage: ICAStage, train: list[Utterance], held_out: list[Utterance]) -> Diagnostic:
    speakers = {utterance.speaker_key for utterance in train}
    unseen_count = sum(utterance.speaker_key not in speakers for utterance in held_out)
    message = (
        f"{stage.stage}: {stage.segment_count:,} segments from {stage.seconds:.0f} s in {len(train)} recordings of "
        f"{len(speakers)} speakers. Held out: {len(held_out)} recordings, {unseen_count} of them by other speakers."
    )
    if stage.pool_segment_count < stage.segment_count:
        message += f" Learning drew from a random {stage.pool_segment_count:,} of the segments."
    return Diagnostic(DiagnosticCode.BASIS_DATA, "", message)


def _describe_convergence(label: str, comparison: bases.BasisComparison) -> Diagnostic:
    values = f"relative gradient {comparison.gradient_norm:.4f}, tolerance {CONVERGENCE_TOLERANCE}"
    if comparison.converged:
        return Diagnostic(DiagnosticCode.CONVERGED, "", f"{label}: converged ({values}).")
    message = f"{label}: NOT converged ({values}); increase model.steps or change model.rate."
    return Diagnostic(DiagnosticCode.NOT_CONVERGED, "", message)
