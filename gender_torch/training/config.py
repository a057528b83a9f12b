"""The validated configuration of `gender-torch train`. This module does not import torch."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

from gender_torch import LABELS
from gender_torch.errors import InputError
from gender_torch.features.config import FRACTION_LIMITS, FeatureConfig, FilterEnergiesConfig, WaveformSegmentConfig
from gender_torch.models.config import (
    ArchitectureConfig,
    EncoderConfig,
    GaussianHMMConfig,
    HybridConfig,
    ICABasisConfig,
    ICAClassifierConfig,
)
from gender_torch.schema import Config, define_constant, define_setting, parse_value
from gender_torch.training.studies.config import StudyConfig

ModelConfig = ArchitectureConfig | ICABasisConfig
FORMAT_1_PACKAGED_MODEL = "packaged-0.1.0"
COUNT_LIMITS = (1, 10**9)
SPLIT_FRACTION_LIMITS = (0, 0.99)


def define_steps(default: int) -> Any:
    return define_setting(default, "Number of gradient steps.", (1, 10_000_000))


def define_rate(default: float) -> Any:
    return define_setting(default, "Peak learning rate.", FRACTION_LIMITS)


def define_batch(default: int) -> Any:
    return define_setting(default, "Speech crops in each step's batch.", (2, 4096))


def define_init() -> Any:
    return define_setting(None, "Initial model, or `packaged`. Its features, structure and detector are kept.")


class MMIConfig(Config):
    steps: int = define_steps(200)
    batch: int = define_batch(32)
    rate: float = define_setting(0.1, "Peak learning rate; for means, in standard deviations.", FRACTION_LIMITS)


class BaumWelchConfig(Config):
    training: Literal["em", "mmi"] = define_setting("em", "Baum-Welch only (em), or followed by MMI training.")
    init: str | None = define_init()
    passes: int = define_setting(20, "Maximum number of Baum-Welch passes.", (1, 10_000))
    tolerance: float = define_setting(0.001, "Stop when a pass gains less than this many nats per frame.", (0, 100))
    variance_floor: float = define_setting(0.01, "Minimum variance, relative to the class's variance.", (1e-9, 1))
    mmi: MMIConfig = define_setting(MMIConfig(), "Maximum mutual information training.")


class HybridTrainerConfig(Config):
    init: str | None = define_init()
    steps: int = define_steps(3000)
    batch: int = define_batch(96)
    rate: float = define_rate(0.008)
    flipped_fraction: float = define_setting(0.2, "Voices that are shifted to the other gender.", (0, 0.5))
    raised_fraction: float = define_setting(0.3, "Voices that get the pitch and tilt of a raised voice.", (0, 0.7))
    natural_fraction: float = define_setting(0, "Unflipped voices that keep their pitch and formants.", (0, 1))
    soft_labels: str | None = define_setting(None, "Column with a teacher's probability of female, to train on.")
    crop_frames: int = define_setting(16, "Frames in each crop.", (1, 1000))
    reuse: int = define_setting(1, "Environments in which each shifted voice is used; more is faster.", (1, 100))
    duration_exponent: float = define_setting(0, "A speaker's weight is their duration to this power.", FRACTION_LIMITS)


class ICATrainerConfig(Config):
    block: int = define_setting(1000, "Segments in each step's batch.", (10, 100_000))
    steps: int = define_steps(3000)
    rate: float = define_rate(0.03)


class DetectorTrainerConfig(Config):
    music: str | None = define_setting(None, "Directory of music.")
    noise: str | None = define_setting(None, "Directory of other sounds that are not speech.")
    songs: str | None = define_setting(None, "Directory of singing.")
    speech: str | None = define_setting(None, "Directory of further speech, with a subdirectory for each source.")
    teacher: str | None = define_setting(
        None, "The file silero_vad_16k.safetensors, which labels the frames of speech."
    )
    steps: int = define_setting(
        10_000, "Number of gradient steps; with 0, there is no detector but that of `model.init`.", (0, 10**7)
    )
    network: EncoderConfig = define_setting(
        EncoderConfig((16, 16, 16), 96, (1, 2, 4, 8), 3, 2), "The detector's network."
    )


TrainerConfig = BaumWelchConfig | HybridTrainerConfig | ICATrainerConfig
# The command line has a model's architecture and its trainer's settings together under `model`.
TRAINER_CONFIG_CLASSES: dict[type[Config], type[TrainerConfig]] = {
    GaussianHMMConfig: BaumWelchConfig,
    HybridConfig: HybridTrainerConfig,
    ICAClassifierConfig: ICATrainerConfig,
    ICABasisConfig: ICATrainerConfig,
}


class DataConfig(Config):
    path: str | None = define_setting(None, "Manifest or corpus directory; null selects synthetic demo voices.")
    download: str | None = define_setting(None, "Name of a LibriSpeech subset to download into `data.path`.")
    label: str | None = define_setting(
        None, "Column whose values are the classes; null selects `gender`, and only its values female and male."
    )
    test_fraction: float = define_setting(
        0.2, "Fraction of speakers held out for testing if the corpus has no test split.", SPLIT_FRACTION_LIMITS
    )
    dev_fraction: float = define_setting(
        0.1,
        "Fraction of training speakers held out for calibration if the corpus has no dev split.",
        SPLIT_FRACTION_LIMITS,
    )
    folds: int | None = define_setting(None, "Cross-validate over this many folds of speakers.", (2, 1000))
    where: dict = dataclasses.field(
        default_factory=dict,
        metadata={"description": "Use only rows with these values, as in `data.where.word=[one,two]`."},
    )
    without: Any = define_setting(
        (), "Speakers to exclude from train and dev; the test split keeps them. Quote IDs of digits: `['007']`."
    )
    speakers: int | None = define_setting(
        None, "Use only this many speakers of each gender or class, the first in path order.", COUNT_LIMITS
    )
    per_speaker: int | None = define_setting(
        None, "Use only this many recordings of each speaker, the first in path order.", COUNT_LIMITS
    )


class CacheConfig(Config):
    enabled: bool = define_setting(True, "Store extracted features for later runs.")
    dir: str | None = define_setting(None, "Cache directory; null selects the user's cache directory.")
    gigabytes: float = define_setting(20, "Maximum size of the cache in gigabytes.", (0, 1_000_000))


class LightningConfig(Config):
    accelerator: Literal["auto", "cpu", "cuda"] = define_setting(
        "auto", "Device type; auto selects cuda if it is available, and otherwise cpu."
    )
    devices: Any = define_setting(1, "Processes on each machine. Under ddp: the launcher's count, or else every GPU.")
    num_nodes: int = define_setting(1, "Number of machines. Under ddp: the launcher's count.", (1, 10_000))
    strategy: Literal["auto", "ddp"] = define_setting("auto", "Lightning strategy, which the `trainer` choice sets.")


class RunConfig(Config):
    """The top-level settings that every model type has."""

    seed: int = define_setting(0, "Seed of the split, the initial weights and the batches.", (0, 2**32 - 1))
    resume: str | None = define_setting(None, "Run directory to resume.")
    overwrite: bool = define_setting(False, "Replace an earlier run or unrelated files in the run directory.")
    cache: CacheConfig = define_setting(CacheConfig(), "The feature cache.")
    data: DataConfig = define_setting(DataConfig(), "The corpus and its splits.")
    trainer: LightningConfig = define_setting(LightningConfig(), "Devices and processes.")


class ExperimentConfig(RunConfig):
    """A whole run. `features` and `detector` apply to classifiers, and `gender` to `model=ica`."""

    model: ModelConfig = define_setting(GaussianHMMConfig(), "The architecture.")
    optimization: TrainerConfig = define_setting(BaumWelchConfig(), "The trainer's settings under `model`.")
    features: FeatureConfig | None = define_setting(None, "The classifier's features.")
    use_corpus_sample_rate: bool = define_constant(False, "Set by `features.sample_rate=null`.")
    detector: str | DetectorTrainerConfig | None = define_setting(
        "packaged", "Model whose speech detector is copied: `packaged`, a run directory, a model file or `none`."
    )
    gender: Literal["female", "male", "both"] = define_setting("both", "Genders for which a basis is learned.")
    study: StudyConfig | None = define_setting(None, "The use of the ICA bases that is measured.")
    use_format_1_calibration: bool = define_constant(False, "Inherited from a format-1 checkpoint.")

    @property
    def initial_model(self) -> str | None:
        """The setting `model.init`, if the trainer has one."""
        return self._select_packaged_version(getattr(self.optimization, "init", None))

    @property
    def detector_source_model(self) -> str | None:
        """The model whose speech detector is copied, if any."""
        is_unused = self.initial_model or isinstance(self.model, ICABasisConfig) or self.detector == "none"
        return (
            self._select_packaged_version(self.detector) if isinstance(self.detector, str) and not is_unused else None
        )

    def _select_packaged_version(self, name: str | None) -> str | None:
        """A format-1 checkpoint resumes with the model that its release packaged."""
        return FORMAT_1_PACKAGED_MODEL if name == "packaged" and self.use_format_1_calibration else name

    @property
    def basis_labels(self) -> tuple[str, ...]:
        """The labels for which `model=ica` learns a basis."""
        return tuple(label for label in LABELS if self.gender in (label, "both"))

    @property
    def uses_random_batches(self) -> bool:
        """Whether any stage samples batches, unlike Baum-Welch, which sums statistics over the whole corpus."""
        if isinstance(schedule := self.optimization, BaumWelchConfig):
            return schedule.training == "mmi" or (isinstance(self.features, FilterEnergiesConfig) and not schedule.init)
        return True

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Validate the `settings` that Hydra composed, and return their config. Raises `InputError`."""
        values = dict(settings)
        model = parse_value(dict, values.pop("model"), "model")
        model_class = type(parse_value(ModelConfig, {"type": model.get("type")}, "model"))
        trainer_class = TRAINER_CONFIG_CLASSES.get(model_class, BaumWelchConfig)  # a plug-in's emissions use EM
        trainer_values = {key: model.pop(key) for key in trainer_class().to_dict() if key in model}
        if isinstance(features := values.get("features"), Mapping) and features.get("sample_rate") is None:
            values["features"] = {key: value for key, value in features.items() if key != "sample_rate"}
            values["use_corpus_sample_rate"] = True
        config = cls.from_dict({**values, "model": model})
        if trainer_values.get("training") == "mmi" and model_class is not GaussianHMMConfig:
            raise InputError(f"model.training=mmi needs Gaussian mixtures, but model={model_class.type} is a plug-in")
        if model_class is ICAClassifierConfig and not isinstance(config.features, WaveformSegmentConfig):
            raise InputError("model=ica_classifier needs features=segments")
        if config.study and model_class is not ICABasisConfig:
            raise InputError(f"experiment=ica_{config.study.type} needs model=ica")
        is_speaker_study = config.study is not None and config.study.type == "speakers"
        if model_class is ICABasisConfig and config.data.label not in (None, "gender") and not is_speaker_study:
            raise InputError(f"model=ica is for genders; for data.label={config.data.label}, use model=ica_classifier")
        return dataclasses.replace(config, optimization=trainer_class.from_dict(trainer_values, "model."))
