"""Everything that determines a model's outputs, apart from its weights. This module does not import torch."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from gender_torch.errors import InputError
from gender_torch.features.config import (
    SEGMENT_SIZE_LIMITS,
    SIZE_LIMITS,
    FeatureConfig,
    LogMelConfig,
    WaveformSegmentConfig,
    define_preemphasis,
    define_sample_rate,
)
from gender_torch.schema import Config, define_constant, define_setting

if TYPE_CHECKING:
    from torch import nn

Graph = Literal["left_to_right", "ergodic"]
Scoring = Literal["viterbi", "forward"]
Prior = Literal["generalized_gaussian", "laplace"]
KINDS = SPEECH, MUSIC, NOISE, SILENCE = "speech", "music", "noise", "silence"  # the detector's outputs, in order


def define_states(default: int) -> Any:
    return define_setting(default, "Emitting states in each class's HMM.", (1, 256))


def define_graph(default: Graph) -> Any:
    return define_setting(default, "Transitions that the HMMs allow.")


def define_scoring(default: Scoring) -> Any:
    return define_setting(default, "Score the best path (viterbi), or the sum over all paths (forward).")


def define_prior() -> Any:
    return define_setting("generalized_gaussian", "Density of the ICA sources.")


class EncoderConfig(Config):
    channels: tuple[int, ...] = define_setting((16, 16, 16), "Channels of each spectral convolution.", SIZE_LIMITS)
    width: int = define_setting(64, "Channels of the temporal layers.", SIZE_LIMITS)
    dilations: tuple[int, ...] = define_setting((1, 2, 4), "Dilation of each temporal layer, in frames.", SIZE_LIMITS)
    outputs: int = define_setting(16, "Output values per frame.", SIZE_LIMITS)
    stride: int = define_setting(1, "The network is evaluated once in this many frames.", (1, 3))


class GaussianHMMConfig(Config):
    """HMMs with Gaussian mixture emissions."""

    type: ClassVar[str] = "chmm"
    states: int = define_states(5)
    mixtures: int = define_setting(2, "Gaussians in each state.", (1, 4096))
    covariance: Literal["diagonal", "full", "codebook"] = define_setting(
        "diagonal", "Form of the covariances; codebook is vector quantization."
    )
    graph: Graph = define_graph("left_to_right")
    scoring: Scoring = define_scoring("viterbi")


class HybridConfig(Config):
    """HMMs whose emission scores are linear in the outputs of a shared encoder."""

    type: ClassVar[str] = "hybrid"
    states: int = define_states(2)
    graph: Graph = define_graph("ergodic")
    scoring: Scoring = define_scoring("forward")
    network: EncoderConfig = define_setting(EncoderConfig(), "The encoder.")


class ICAClassifierConfig(Config):
    """One ICA density for each class."""

    type: ClassVar[str] = "ica_classifier"
    states: int = define_states(1)
    graph: Graph = define_graph("ergodic")
    scoring: Scoring = define_scoring("viterbi")
    prior: Prior = define_prior()


class ICABasisConfig(Config):
    """An ICA basis of waveform segments."""

    type: ClassVar[str] = "ica"
    sample_rate: int = define_sample_rate(WaveformSegmentConfig.sample_rate)
    preemphasis: float = define_preemphasis(WaveformSegmentConfig.preemphasis)
    size: int = define_setting(WaveformSegmentConfig.size, "Samples in a basis function.", SEGMENT_SIZE_LIMITS)
    prior: Prior = define_prior()


class EmissionPluginConfig(Config):
    """The base class of the config of HMMs with a plug-in's emissions. A subclass sets `type`, and adds settings."""

    entry_point_group: ClassVar[str] = "gender_torch.emissions"
    states: int = define_states(5)
    graph: Graph = define_graph("left_to_right")
    scoring: Scoring = define_scoring("viterbi")

    def build_emission(self, dim: int) -> "nn.Module":
        """Return one class's module from frames (..., `dim`) to log scores (..., `states`), trainable by EM.

        Raise `ValueError` if the settings conflict.
        """
        raise InputError(f"the plug-in {self.type} must define {type(self).__name__}.build_emission")


ArchitectureConfig = GaussianHMMConfig | HybridConfig | ICAClassifierConfig | EmissionPluginConfig


class KindDecodingConfig(Config):
    """How a detector decides among `KINDS`."""

    contrast: float = define_constant(0.15, "Threshold of speech, as a fraction of the largest logit nearby.", (0, 1))
    level_exponent: float = define_constant(0.75, "Mean levels weight a frame by its power to this.", (0, 1))
    background_range_db: float = define_constant(19, "Speech this far below the clip's speech is ignored.", (0, 200))
    silence_range_db: float = define_constant(25, "Sound this far below the clip's level is silence.", (0, 200))
    min_level_db: float = define_constant(-60, "Non-speech below this level, in dBFS, is silence.", (-200, 0))
    min_probability: float = define_constant(0.001, "Floor of a frame's probabilities.", (1e-9, 1))
    scale: float = define_constant(15, "Independent observations in a second of frames.", (0, 1000))
    pause_penalty_nats: float = define_constant(2, "Cost of a change among speech, noise and silence.", (0, 1e6))
    music_penalty_nats: float = define_constant(5, "Cost of a change to or from music.", (0, 1e6))


class DetectorConfig(Config):
    features: FeatureConfig
    network: EncoderConfig
    smoothing_pass_count: int = define_constant(2, "Passes of a three-frame mean over the logits.", (0, 100))
    peak_distances: tuple[int, ...] = define_constant((1, 3, 9), "Steps of the sliding maximum.", SIZE_LIMITS)
    kinds: KindDecodingConfig | None = define_constant(None, "Decoding of the kinds; None for a binary detector.")


class RefinerConfig(Config):
    """A transformer that rescores uncertain speech. A margin is a frame's logit of the first of two classes."""

    features: LogMelConfig = define_constant(
        LogMelConfig(16000, 25, 10, 80, power_floor=1e-7, peak_distances=(1, 3, 9, 27, 81)), "Its input."
    )
    step_frame_count: int = define_constant(8, "Frames of its input for each of its outputs.", (1, 100))
    window_step_count: int = define_constant(32, "Most outputs that attend to each other.", (1, 1000))
    width: int = define_constant(512, "Values per step.", SIZE_LIMITS)
    head_count: int = define_constant(4, "Attention heads.", (1, 32))
    head_width: int = define_constant(64, "Values per head.", (1, 128))
    feed_forward_widths: tuple[int, ...] = define_constant((768, 512), "Hidden values of each layer.", (1, 5120))
    weight: float = define_constant(0.5, "Largest share of its logits in the result.", (0, 1))
    max_margin: float = define_constant(1.5, "A window with at least this mean margin is not rescored.", (0, 1e6))
    fade_margin: float = define_constant(0.5, "Range below that in which the share rises from zero.", (1e-6, 1e6))


class SegmentationConfig(Config):
    """How a recording is divided into chunks, and how its scores are decoded into turns."""

    step_seconds: float = define_constant(0.1, "Time over which scores are summed: the resolution of turns.", (0, 10))
    chunk_step_count: int = define_constant(600, "Steps that are scored as one utterance.", (1, 100_000))
    max_chunk_ratio: float = define_constant(1.5, "Bound on the last chunk's length, in chunks.", (1.1, 10))
    reset_pause_seconds: float = define_constant(1.0, "Pause after which decoding restarts at no penalty.", (0, 3600))
    switch_penalty_nats: float = define_constant(3.0, "Cost of a change of class.", (0, 1e6))
    max_logit_per_second: float = define_constant(12.0, "Clips outliers among the steps' scores.", (0, 1e6))


class ClassifierConfig(Config):
    labels: tuple[str, ...]  # by class index
    features: FeatureConfig
    model: ArchitectureConfig
    detector: DetectorConfig | None = None
    segmentation: SegmentationConfig = define_constant(SegmentationConfig(), "Chunking and turn decoding.")
    label_column: str = define_constant("gender", "The corpus column whose values are `labels`, for `evaluate`.")
    refiner: RefinerConfig | None = None


class BasisSetConfig(Config):
    labels: tuple[str, ...]  # by basis index
    model: ICABasisConfig
