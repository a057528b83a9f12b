"""One rank's part in a run: validate the inputs, train, score the test split, and publish the outputs."""

__lazy_modules__ = ["gender_torch.training.bases", "gender_torch.training.trainers.hybrid"]

import contextlib
import logging
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from gender_torch import files, plugins
from gender_torch.corpora import Corpus, Splits
from gender_torch.diagnostics import Diagnostic, DiagnosticCode
from gender_torch.errors import InputError
from gender_torch.evaluation.metrics import Trial
from gender_torch.evaluation.overlap import compute_training_digests
from gender_torch.features.config import WhisperConfig
from gender_torch.models.config import ICABasisConfig
from gender_torch.training import dataset, identity, outputs
from gender_torch.training.bases import run_basis_experiment
from gender_torch.training.checkpoints import CheckpointStore
from gender_torch.training.config import DetectorTrainerConfig, ExperimentConfig
from gender_torch.training.context import NullSummaryWriter, RunContext, open_summary_writer
from gender_torch.training.distributed import ProcessGroup
from gender_torch.training.hparams import write_hparams
from gender_torch.training.recognizers import resolve_model_path, score_utterances, train_classifier
from gender_torch.training.run_directory import RunDirectory
from gender_torch.training.trainers.detector import list_detector_files
from gender_torch.training.whisper_checkpoints import fetch_checkpoint_files

logger = logging.getLogger(__name__)


def run_experiment(config: ExperimentConfig, settings: Mapping[str, Any], directory: RunDirectory) -> None:
    """Run `config`, which was built from the composed `settings`, in the `directory` that rank 0 has acquired."""
    group = ProcessGroup(config.trainer)
    directory = group.run_on_primary(lambda: directory)  # under torchrun, each rank has named its own
    with files.name_os_errors(directory.path):
        checkpoints = CheckpointStore(directory.checkpoint_path, directory.resume_checkpoint)
        corpus = dataset.select_utterances(config, _load_inputs(config, directory, group))
        all_splits = _build_splits(config, corpus)
        _verify_identity(config, settings, corpus, all_splits, checkpoints, group)
        group.run_on_primary(directory.prepare_checkpoint)
        with (
            open_summary_writer(directory.event_directory, directory.event_suffix)
            if group.is_primary
            else contextlib.nullcontext(NullSummaryWriter())
        ) as writer:
            context = RunContext(config.seed, group, checkpoints, writer, directory.staging_directory)
            if isinstance(config.model, ICABasisConfig):
                run_basis_experiment(config, corpus, all_splits[0], context, directory.staging_directory)
            else:
                _run_classifier_experiment(config, corpus, all_splits, context, directory)
            if group.is_primary:
                write_hparams(writer, config, directory)
        if group.is_primary:
            directory.publish_outputs()
            logger.info("Wrote %s", directory.path)


def _load_inputs(config: ExperimentConfig, directory: RunDirectory, group: ProcessGroup) -> Corpus:
    """Return the corpus. Raise `OverwriteError` if the run would replace one of its files or another input."""
    files.declare_outputs(directory.list_replaced_paths())
    corpus = dataset.load_corpus(config, directory, group)
    model_paths = [resolve_model_path(name) for name in (config.initial_model, config.detector_source_model) if name]
    for path in (corpus.path, *map(str, model_paths), *(utterance.path for utterance in corpus.utterances)):
        files.check_input(path)
    return corpus


def _build_splits(config: ExperimentConfig, corpus: Corpus) -> list[Splits]:
    """Return the splits of each cross-validation fold, if any, followed by those of the saved model."""
    if isinstance(config.model, ICABasisConfig):
        return [dataset.split_basis_corpus(config, corpus)]
    if fold_count := config.data.folds:
        folds = [dataset.split_corpus(config, corpus, (index, fold_count)) for index in range(fold_count)]
        return [*folds, dataset.split_without_test(config, corpus)]
    return [dataset.split_corpus(config, corpus)]


def _verify_identity(
    config: ExperimentConfig,
    settings: Mapping[str, Any],
    corpus: Corpus,
    all_splits: Sequence[Splits],
    checkpoints: CheckpointStore,
    group: ProcessGroup,
) -> None:
    """Store the run's identity in `checkpoints`. Raise `InputError` if it differs from that of the resumed run."""
    current = identity.select_identity_settings(settings)
    source_paths = {}
    if config.initial_model:
        source_paths["model.init"] = [str(resolve_model_path(config.initial_model))]
    elif isinstance(config.features, WhisperConfig):
        source_paths["features.checkpoint"] = list(map(str, fetch_checkpoint_files(config.features.checkpoint)))
    for part in (config.features, config.model):
        if part and (version := plugins.compute_plugin_version(part)):
            current[f"the plug-in {part.type}"] = version
    if isinstance(config.detector, DetectorTrainerConfig):
        source_paths |= list_detector_files(config.detector)
    # Dev and test recordings do not affect the checkpoint: a resumed run scores them again.
    training_paths = {utterance.path for splits in all_splits for utterance in splits.train}
    checksums = identity.compute_file_checksums(training_paths.union(*source_paths.values()), group)
    current["fingerprint"] = identity.build_corpus_fingerprint(corpus.utterances, checksums)
    if column := getattr(config.optimization, "soft_labels", None):
        cells = [utterance.get_column(column) for splits in all_splits for utterance in splits.train]
        current["the checksum of model.soft_labels"] = f"{zlib.crc32(ascii(cells).encode()):08x}"
    for key, paths in source_paths.items():
        current[f"the checksum of {key}"] = f"{zlib.crc32(ascii([checksums[path] for path in paths]).encode()):08x}"
    if config.uses_random_batches:  # which depend on the rank count, and on the device's random number generator
        current |= {"the number of processes": group.size, "trainer.accelerator": group.device.type}
    if differences := identity.list_differences(checkpoints.identity, current, corpus.utterances):
        raise InputError(f"{checkpoints.resume_path}: cannot resume after a change of {'; '.join(differences)}")
    checkpoints.identity = current


def _run_classifier_experiment(
    config: ExperimentConfig, corpus: Corpus, all_splits: Sequence[Splits], context: RunContext, directory: RunDirectory
) -> None:
    *folds, splits = all_splits
    trials: list[Trial] = []
    for number, fold in enumerate(folds, 1):
        model = train_classifier(config, fold, context, f"fold {number}/").model
        trials += map(Trial.from_result, score_utterances(model, fold.test, context, f"fold {number}/test"))
    result = train_classifier(config, splits, context)
    if folds:
        message = (
            f"Errors are pooled over {len(folds)} folds of speakers. The saved model is retrained on all speakers."
        )
        result.diagnostics += [note for fold in folds for note in fold.notes]
        result.diagnostics.append(Diagnostic(DiagnosticCode.POOLED_FOLDS, corpus.path, message))
    model = result.model
    if splits.test:
        trials += map(Trial.from_result, score_utterances(model, splits.test, context, "test"))
    if context.group.is_primary:
        model.training_digests = compute_training_digests(
            splits.train + splits.dev, splits.test, inherited=model.training_digests
        )
        outputs.write_classifier_outputs(result, trials, corpus, directory.staging_directory, context.writer)
