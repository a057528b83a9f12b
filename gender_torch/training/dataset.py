"""Reads the corpus of a run, splits it, and loads the features of its training recordings."""

import logging
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import platformdirs
from torch import Tensor

from gender_torch import audio, corpora
from gender_torch.corpora import Corpus, Splits, Utterance, demo
from gender_torch.corpora.record import format_names
from gender_torch.diagnostics import Diagnostic, DiagnosticCode
from gender_torch.errors import InputError
from gender_torch.features.framing import Features, Waveform
from gender_torch.inference.chunking import check_frame_count
from gender_torch.models.classifier import SequenceClassifier
from gender_torch.models.config import ICABasisConfig
from gender_torch.training.config import ExperimentConfig
from gender_torch.training.context import RunContext
from gender_torch.training.distributed import ProcessGroup
from gender_torch.training.feature_cache import FeatureCache
from gender_torch.training.run_directory import DEMO_DIRECTORY, RunDirectory

MAX_CLASS_COUNT = 10_000
MAX_AUTOMATIC_SAMPLE_RATE = 16000  # speech has little energy above 8 kHz
PROBED_FILE_COUNT = 32  # divided among the classes, to find the most common sample rate

LabelledClips = Mapping[str, Mapping[int, Tensor]]  # label → index in the training split → features or samples

logger = logging.getLogger(__name__)


def load_corpus(config: ExperimentConfig, directory: RunDirectory, group: ProcessGroup) -> Corpus:
    """Return the corpus of `config.data`, after downloading it or generating the demo corpus in `directory`."""
    data = config.data
    if data.path is None:
        return group.run_on_primary(lambda: _generate_demo_corpus(directory, data.label))
    if data.download:
        path, subset = data.path, data.download
        return corpora.read_corpus(
            group.run_on_primary(lambda: corpora.download_librispeech(path, subset)), label=data.label
        )
    return corpora.read_corpus(data.path, label=data.label)


def select_utterances(config: ExperimentConfig, corpus: Corpus) -> Corpus:
    """Return the subset of `corpus` that `config.data` selects."""
    data = config.data
    if isinstance(config.model, ICABasisConfig):  # `split_basis_corpus` applies the limits to the training split
        return corpora.select(corpus, where=data.where)
    return corpora.select(corpus, where=data.where, speakers=data.speakers, per_speaker=data.per_speaker)


def split_corpus(config: ExperimentConfig, corpus: Corpus, fold: tuple[int, int] | None = None) -> Splits:
    """Split `corpus`, optionally at `fold` (index, count), and remove the speakers of `data.without`."""
    data = config.data
    splits = corpora.split(
        corpus, seed=config.seed, test_fraction=data.test_fraction, dev_fraction=data.dev_fraction, fold=fold
    )
    speakers = data.without if isinstance(data.without, list | tuple) else [data.without]
    return corpora.exclude_speakers(splits, [str(speaker) for speaker in speakers if speaker is not None], corpus)


def split_without_test(config: ExperimentConfig, corpus: Corpus) -> Splits:
    """Divide all of `corpus` between train and dev, for the final model after cross-validation."""
    unsplit_corpus = replace(corpus, utterances=[utterance._replace(split=None) for utterance in corpus.utterances])
    return split_corpus(replace(config, data=replace(config.data, test_fraction=0)), unsplit_corpus)._replace(notes=[])


def list_class_labels(config: ExperimentConfig, utterances: Sequence[Utterance]) -> tuple[str, ...]:
    """Return the classes of the training `utterances`. Raise `InputError` unless there are 2 to `MAX_CLASS_COUNT`."""
    labels = corpora.list_labels(utterances)
    if not 2 <= len(labels) <= MAX_CLASS_COUNT:
        raise InputError(
            f"{config.data.path}: data.label={config.data.label} must have 2 to {MAX_CLASS_COUNT} values in the "
            f"training split, got {len(labels)}: {format_names(labels)}"
        )
    return labels


def split_basis_corpus(config: ExperimentConfig, corpus: Corpus) -> Splits:
    """Return the splits of `model=ica`: the first speakers and utterances of the training split, and the test split.

    If `corpus` has no test split, the remaining utterances are used as one.
    """
    data = config.data
    if data.folds:
        raise InputError("data.folds cross-validates a recognizer, which model=ica is not; try model=ica_classifier")
    splits = split_corpus(replace(config, data=replace(data, dev_fraction=0)), corpus)
    training_corpus = replace(corpus, utterances=splits.train)
    train = corpora.select(training_corpus, speakers=data.speakers, per_speaker=data.per_speaker).utterances
    if splits.test:
        return splits._replace(train=train)
    names = {utterance.name for utterance in train}
    return Splits(train, [], [utterance for utterance in splits.dev + splits.train if utterance.name not in names], [])


class TrainingSet:
    """The training `utterances`, of classes `labels`. Problems with them accumulate in `diagnostics` on every rank."""

    def __init__(
        self, utterances: Sequence[Utterance], labels: Sequence[str], config: ExperimentConfig, context: RunContext
    ) -> None:
        self.utterances, self.labels, self.config, self.context = utterances, labels, config, context
        self.diagnostics: list[Diagnostic] = []
        self.class_utterances: dict[str, list[Utterance]] = {label: [] for label in labels}
        for utterance in utterances:
            self.class_utterances[utterance.reference_label].append(utterance)

    def detect_sample_rate(self) -> int:
        """Return the most common sample rate. Raise `InputError` if a class has no readable recording."""
        rate_counts: Counter[int] = Counter()
        for label, utterances in self.class_utterances.items():
            paths = [utterance.path for utterance in utterances]
            rates, failures = [], []
            for path in random.Random(0).sample(paths, len(paths)):
                try:
                    with audio.Stream(path) as stream:
                        rates.append(stream.sample_rate)
                except audio.AudioError as error:
                    failures.append(str(error))
                if len(rates) * len(self.labels) >= PROBED_FILE_COUNT:
                    break
            if not rates:
                raise self._build_empty_class_error(label, failures)
            rate_counts.update(rates)
        return min(rate_counts.most_common(1)[0][0], MAX_AUTOMATIC_SAMPLE_RATE)

    def load_features(self, model: SequenceClassifier, features: Features | None = None) -> LabelledClips:
        """Return the `features` (frame_count, dim), by default `model`'s, of this rank's usable recordings."""
        return self._load_clips(
            features or model.features, lambda frame_count: frame_count, model.get_min_frame_count()
        )

    def load_waveforms(self, model: SequenceClassifier) -> LabelledClips:
        """Return the samples (sample_count,) at `model`'s rate of this rank's usable recordings."""
        waveform = Waveform(model.sample_rate, model.features.min_silence_ms)
        clips = self._load_clips(waveform, model.features.count_frames, model.get_min_frame_count())
        return {label: {index: clip[:, 0] for index, clip in clips[label].items()} for label in clips}

    def _load_clips(
        self, features: Features, count_frames: Callable[[int], int], min_frame_count: int
    ) -> LabelledClips:
        settings, group = self.config.cache, self.context.group
        directory = Path(settings.dir or platformdirs.user_cache_path("gender_torch")) if settings.enabled else None
        cache = FeatureCache(features, directory, settings.gigabytes, self.context.scratch_directory, group.size)
        indices = group.get_shard(range(len(self.utterances)))
        with self.context.create_progress_bar("features", len(indices), "file") as progress_bar:
            entries = cache.fetch_features([self.utterances[index] for index in indices], progress_bar.update)
        clips: dict[str, dict[int, Tensor]] = {label: {} for label in self.labels}
        indexed_diagnostics = []
        for index, (values, message) in zip(indices, entries, strict=True):
            utterance = self.utterances[index]
            if values is None:
                indexed_diagnostics.append((index, Diagnostic(DiagnosticCode.UNREADABLE, utterance.name, message)))
            elif error := check_frame_count(utterance.name, count_frames(len(values)), min_frame_count):
                suffix = " (digital silence is not counted)" if features.min_silence_ms else ""
                indexed_diagnostics.append((index, error._replace(message=error.message + suffix)))
            else:
                clips[utterance.reference_label][index] = values
                if message:
                    warning = Diagnostic(DiagnosticCode.DECODER_WARNING, utterance.name, f"{utterance.name}: {message}")
                    indexed_diagnostics.append((index, warning))
        self.diagnostics += [diagnostic for _, diagnostic in sorted(group.gather_lists(indexed_diagnostics))]
        causes = {diagnostic.path: diagnostic.message for diagnostic in self.diagnostics if diagnostic.is_error}
        for label, utterances in self.class_utterances.items():
            if all(utterance.name in causes for utterance in utterances):
                names = (utterance.name for utterance in utterances)
                raise self._build_empty_class_error(label, [f"{name}: {causes[name]}" for name in names])
        return clips

    def _build_empty_class_error(self, label: str, causes: Sequence[str]) -> InputError:
        reason = f"all {len(causes)} were skipped, such as {causes[0]}" if causes else "none has that label"
        return InputError(f"{self.config.data.path}: no usable {label} recording to train on: {reason}")


def _generate_demo_corpus(directory: RunDirectory, label: str | None) -> Corpus:
    logger.info("No data.path: using synthetic demo voices. For real speech, add data.path=MANIFEST_OR_DIRECTORY")
    staged_corpus = demo.generate(directory.staging_directory / DEMO_DIRECTORY)
    directory.install_demo_corpus()
    path = directory.path / Path(staged_corpus.path).relative_to(directory.staging_directory)
    corpus = corpora.read_corpus(path, label=label)
    return replace(corpus, layout=staged_corpus.layout, synthetic=True)
