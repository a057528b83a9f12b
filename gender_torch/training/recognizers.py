"""Builds, trains and calibrates a classifier of any type."""

__lazy_modules__ = [f"gender_torch.training.trainers.{name}" for name in ("hybrid", "ica", "mmi", "whisper")]

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from gender_torch.corpora import Splits, Utterance
from gender_torch.corpora.labels import parse_label_column
from gender_torch.corpora.record import GENDER_COLUMN, format_names
from gender_torch.diagnostics import Diagnostic, DiagnosticCode
from gender_torch.errors import InputError
from gender_torch.features.config import FilterEnergiesConfig, LogMelConfig, WaveformSegmentConfig, WhisperConfig
from gender_torch.ica import Infomax
from gender_torch.inference.recognizer import Recognizer
from gender_torch.inference.results import RecordingScores, Result
from gender_torch.models import serialization
from gender_torch.models.calibration import (
    Calibration,
    CalibrationClip,
    CalibrationObjective,
    fit_calibration,
    minimize_by_lbfgs,
)
from gender_torch.models.classifier import SequenceClassifier
from gender_torch.models.config import (
    ClassifierConfig,
    DetectorConfig,
    ICABasisConfig,
    ICAClassifierConfig,
    KindDecodingConfig,
)
from gender_torch.models.factory import build_classifier
from gender_torch.models.migration import minimize_on_format_1_grid
from gender_torch.training.config import (
    FORMAT_1_PACKAGED_MODEL,
    BaumWelchConfig,
    DetectorTrainerConfig,
    ExperimentConfig,
    HybridTrainerConfig,
    ICATrainerConfig,
)
from gender_torch.training.context import RunContext
from gender_torch.training.dataset import TrainingSet, list_class_labels
from gender_torch.training.results import TrainingResult
from gender_torch.training.trainers.baum_welch import BaumWelchStage, initialize_hmms
from gender_torch.training.trainers.hybrid import train_hybrid
from gender_torch.training.trainers.ica import ICAStage
from gender_torch.training.trainers.mmi import train_mmi
from gender_torch.training.trainers.whisper import complete_config, fit_features

KIND_OUTPUT_COUNT = 3  # a detector network with any other number of outputs is binary
MAX_CALIBRATION_CLIP_COUNT = 2000
MAX_FALLBACK_CLIP_COUNT = 100  # training clips used for calibration if there is no dev split
MAX_DETECTOR_MISS_RATE = 0.1  # fraction of calibration clips without detected speech, above which it is removed


def train_classifier(
    config: ExperimentConfig,
    splits: Splits,
    context: RunContext,
    stage_prefix: str = "",
) -> TrainingResult[SequenceClassifier]:
    """Train a classifier on `splits.train`, and calibrate it on `splits.dev`.

    `stage_prefix` distinguishes its stage names from those of other folds.
    """
    dataset = TrainingSet(splits.train, list_class_labels(config, splits.train), config, context)
    model = _build_initial_model(config, dataset).to(context.group.device)
    model.config = replace(model.config, label_column=parse_label_column(config.data.label or GENDER_COLUMN))
    result = TrainingResult(model, splits, [])
    if init := config.initial_model:
        message = f"The features, structure and speech detector are those of {init}."
        result.diagnostics.append(Diagnostic(DiagnosticCode.INITIAL_MODEL, init, message))
    match config.optimization:
        case HybridTrainerConfig():
            train_hybrid(model, dataset.load_waveforms(model), splits.train, config, context, stage_prefix)
        case ICATrainerConfig() as schedule:
            for hmm, (label, clips) in zip(model.hmms, dataset.load_waveforms(model).items(), strict=True):
                hmm.emission.ica = _learn_basis(model, list(clips.values()), schedule, context, stage_prefix + label)
        case BaumWelchConfig() as schedule:
            result.log_likelihoods = _train_gaussian_hmms(model, dataset, schedule, context, stage_prefix)
    result.diagnostics += dataset.diagnostics + _calibrate_model(model.eval(), splits, config, context)
    return result


def score_utterances(
    model: SequenceClassifier, utterances: Sequence[Utterance], context: RunContext, description: str
) -> list[Result]:
    """Return the results of `utterances` in order, on every rank. `description` labels the progress bar."""
    indices, results = context.group.get_shard(range(len(utterances))), []
    with context.create_progress_bar(description, len(indices), "file") as progress_bar:
        for result in Recognizer(model).run_inference(utterances[index] for index in indices):
            results.append(result)
            progress_bar.update()
    results_by_index = dict(context.group.gather_lists(list(zip(indices, results, strict=True))))
    return [results_by_index[index] for index in range(len(utterances))]


def set_calibration(
    model: SequenceClassifier,
    recordings: Sequence[RecordingScores],
    minimize: Callable[[CalibrationObjective], Calibration] = minimize_by_lbfgs,
) -> None:
    """Fit `model.calibration` to its scores of labelled `recordings`. `minimize` is as in `fit_calibration`."""
    class_indices = {label: index for index, label in enumerate(model.labels)}
    clips = [
        CalibrationClip(class_indices[scores.utterance.reference_label], scores.log_scores, scores.frame_counts)
        for scores in recordings
    ]
    model.calibration = fit_calibration(clips, model.features.frame_rate, minimize)


def resolve_model_path(name: str) -> Path:
    """Return the model file for `name`: `packaged`, `packaged-0.1.0`, a run directory or a model file."""
    if name == FORMAT_1_PACKAGED_MODEL:
        return serialization.PACKAGED_MODEL_PATH.with_name("hybrid-0.1.0.safetensors")
    path = serialization.PACKAGED_MODEL_PATH if name == "packaged" else Path(name)
    return path / serialization.MODEL_FILE_NAME if path.is_dir() else path


def _build_initial_model(config: ExperimentConfig, dataset: TrainingSet) -> SequenceClassifier:
    features, architecture, detector, labels = config.features, config.model, config.detector, tuple(dataset.labels)
    assert features is not None and not isinstance(architecture, ICABasisConfig)
    corpus_sample_rate = dataset.detect_sample_rate()
    if init := config.initial_model:
        model = serialization.load_classifier(resolve_model_path(init))
        if (model_type := model.config.model.type) != architecture.type:
            raise InputError(f"model.init={init} is of type {model_type}, so it needs model={model_type}")
        if model.labels != labels:
            raise InputError(
                f"model.init={init} has the labels {format_names(model.labels)}, "
                f"but the corpus has {format_names(labels)}"
            )
        model.set_min_silence_ms(features.min_silence_ms)
        return model
    if isinstance(features, WhisperConfig):
        features = complete_config(features, len(labels))
    elif config.use_corpus_sample_rate:
        features = replace(features, sample_rate=corpus_sample_rate)
    detector_config = None
    if isinstance(detector, DetectorTrainerConfig):
        kinds = KindDecodingConfig() if detector.network.outputs == KIND_OUTPUT_COUNT else None
        if kinds and isinstance(features, LogMelConfig):
            features = replace(features, append_level=True)
        detector_config = DetectorConfig(features, detector.network, kinds=kinds) if detector.steps else None
    model = build_classifier(ClassifierConfig(labels, features, architecture, detector_config), config.seed)
    if source := config.detector_source_model:
        model.set_detector(serialization.load_classifier(resolve_model_path(source)).detector)
    return model


def _learn_basis(
    model: SequenceClassifier, clips: list[Tensor], schedule: ICATrainerConfig, context: RunContext, stage: str
) -> Infomax:
    features, architecture = model.config.features, model.config.model
    assert isinstance(features, WaveformSegmentConfig)
    config = ICABasisConfig(sample_rate=features.sample_rate, preemphasis=features.preemphasis, size=features.size)
    if isinstance(architecture, ICAClassifierConfig):
        config = replace(config, prior=architecture.prior)
    return ICAStage(clips, config, schedule, context, stage).learn_basis()


def _train_gaussian_hmms(
    model: SequenceClassifier, dataset: TrainingSet, config: BaumWelchConfig, context: RunContext, stage_prefix: str
) -> list[float]:
    """Return the log-likelihood per frame before each Baum-Welch pass."""
    if isinstance(model.config.features, FilterEnergiesConfig) and not config.init:
        waveforms = [clip for clips in dataset.load_waveforms(model).values() for clip in clips.values()]
        basis = _learn_basis(model, waveforms, ICATrainerConfig(), context, stage_prefix + "filters")
        model.features.filters = basis.filters.detach()
    needs_projection = isinstance(model.config.features, WhisperConfig) and not config.init
    clips = fit_features(model, dataset, context.group) if needs_projection else dataset.load_features(model)
    if not config.init:
        initialize_hmms(model, clips, context, config.variance_floor)
    stage = BaumWelchStage(model, clips, config, context, stage_prefix + "em")
    stage.run_stage()
    if config.training == "mmi":
        train_mmi(model, clips, config.mmi, context, stage_prefix + "mmi")
    return stage.log_likelihoods


def _calibrate_model(
    model: SequenceClassifier, splits: Splits, config: ExperimentConfig, context: RunContext
) -> list[Diagnostic]:
    """Set `model.calibration`, remove a detector that does not suit the corpus, and return the diagnostics."""
    diagnostics, corpus_path = [], config.data.path or ""
    labels = set(model.labels)
    utterances = [utterance for utterance in splits.dev if utterance.reference_label in labels]
    max_count = MAX_CALIBRATION_CLIP_COUNT
    if not utterances:
        utterances, max_count = splits.train, MAX_FALLBACK_CLIP_COUNT
        message = "There is no dev split, so calibration uses training speakers and probabilities are overconfident."
        diagnostics.append(Diagnostic(DiagnosticCode.NO_CALIBRATION_SPEAKERS, corpus_path, message))
    utterances = utterances[:: -(-len(utterances) // max_count)]
    recordings = [result.scores for result in score_utterances(model, utterances, context, "calibration")]
    diagnostics += [
        scores.diagnostic._replace(path=scores.utterance.name)
        for scores in recordings
        if scores.diagnostic and scores.failed
    ]
    miss_count = sum(not scores.frame_counts.any() for scores in recordings if not scores.failed)
    if model.detector is not None and miss_count > max(1, MAX_DETECTOR_MISS_RATE * len(recordings)):
        message = (
            f"The speech detector found no speech in {miss_count} of {len(recordings)} labelled clips, "
            "so it is removed, and the model treats every frame as speech."
        )
        diagnostics.append(Diagnostic(DiagnosticCode.DETECTOR_REMOVED, corpus_path, message))
        model.set_detector(None)
        recordings = [result.scores for result in score_utterances(model, utterances, context, "calibration")]
    minimize = minimize_on_format_1_grid if config.use_format_1_calibration else minimize_by_lbfgs
    set_calibration(model, recordings, minimize)
    return diagnostics
