"""The configuration of each feature set. This module does not import torch."""

from typing import TYPE_CHECKING, Any, ClassVar

from gender_torch.errors import InputError
from gender_torch.schema import Config, define_constant, define_setting

if TYPE_CHECKING:
    from gender_torch.features.framing import Features

SIZE_LIMITS = (1, 512)
SEGMENT_SIZE_LIMITS = (4, 512)
FRACTION_LIMITS = (0, 1)
FREQUENCY_LIMITS = (1, 96_000)
DECIBEL_LIMITS = (0, 300)


def define_sample_rate(default: int) -> Any:
    return define_setting(default, "Sample rate in Hz to which audio is resampled.", (1000, 192_000))


def define_window_ms(default: float) -> Any:
    return define_setting(default, "Frame length in milliseconds; at most 32,768 samples.", (1, 200))


def define_hop_ms(default: float) -> Any:
    return define_setting(default, "Frame period in milliseconds; at most the frame length.", (1, 200))


def define_preemphasis(default: float) -> Any:
    return define_setting(default, "Coefficient k of the pre-emphasis x[t] − k·x[t − 1].", FRACTION_LIMITS)


def define_order(default: int) -> Any:
    return define_setting(default, "Order of the linear prediction.", SIZE_LIMITS)


def define_min_silence_ms() -> Any:
    return define_constant(10, "Shortest digital silence that a model ignores; null ignores none.", (1, 1000))


class LinearPredictionConfig(Config):
    """Regularization of the Levinson-Durbin recursion."""

    noise_floor: float = define_constant(1e-5, "White noise added, relative to the frame's power.", FRACTION_LIMITS)
    max_reflection: float = define_constant(0.9999, "Bound on the reflection coefficients.", FRACTION_LIMITS)
    use_float64: bool = define_constant(False, "Compute in float64, whose rounding adds no noise floor.")


class CepstralConfig(Config):
    sample_rate: int = define_sample_rate(16000)
    window_ms: float = define_window_ms(32)
    hop_ms: float = define_hop_ms(10)
    cepstra: int = define_setting(12, "Cepstral coefficients; below `channels`, or at most `order`.", SIZE_LIMITS)
    preemphasis: float = define_preemphasis(0.97)
    lifter: int = define_constant(22, "Length of the sinusoidal lifter: HTK's CEPLIFTER.", SIZE_LIMITS)
    energy_range_db: float = define_constant(50, "Floor of the energy below its peak: SILFLOOR.", DECIBEL_LIMITS)
    energy_scale: float = define_constant(0.1, "Scale of the normalized log energy: ESCALE.", (0, 100))
    delta_window: int = define_constant(2, "Frames on each side in the delta regression: DELTAWINDOW.", (1, 16))
    min_silence_ms: float | None = define_min_silence_ms()


class MFCCConfig(CepstralConfig):
    type: ClassVar[str] = "mfcc"
    channels: int = define_setting(26, "Number of mel filters.", SIZE_LIMITS)


class LPCCConfig(CepstralConfig):
    type: ClassVar[str] = "lpcc"
    order: int = define_order(14)
    # HCopy adds no noise, and the empty band of upsampled audio is about 100 dB below the speech.
    prediction: LinearPredictionConfig = define_constant(
        LinearPredictionConfig(noise_floor=1e-12, use_float64=True), "Regularization of the fit."
    )


class VoicingConfig(Config):
    """Which frames count as voiced, and over what time their frequencies are averaged."""

    energy_range_db: float = define_constant(30, "Range of voiced frames below the clip's peak.", DECIBEL_LIMITS)
    max_log_frequency_change: float = define_constant(0.2, "Bound on the change over two frames.", (0, 100))
    context_seconds: float = define_constant(1.0, "Time on each side of a frame that is averaged.", (0, 3600))


class PitchConfig(Config):
    type: ClassVar[str] = "f0"
    sample_rate: int = define_sample_rate(8000)
    window_ms: float = define_window_ms(45)
    hop_ms: float = define_hop_ms(10)
    min_frequency: int = define_constant(60, "Lowest F0 in Hz.", FREQUENCY_LIMITS)
    max_frequency: int = define_constant(400, "Highest F0 in Hz.", FREQUENCY_LIMITS)
    voicing_threshold: float = define_constant(0.5, "Least normalized autocorrelation if voiced.", FRACTION_LIMITS)
    period_penalty: float = define_constant(0.1, "Autocorrelation subtracted per unit of log period.", FRACTION_LIMITS)
    voicing: VoicingConfig = define_constant(VoicingConfig(), "Selection and averaging of voiced frames.")
    min_silence_ms: float | None = define_min_silence_ms()


class FormantsConfig(Config):
    type: ClassVar[str] = "formants"
    sample_rate: int = define_sample_rate(8000)
    window_ms: float = define_window_ms(25)
    hop_ms: float = define_hop_ms(10)
    order: int = define_order(10)
    preemphasis: float = define_constant(0.97, "Pre-emphasis coefficient.", FRACTION_LIMITS)
    prediction: LinearPredictionConfig = define_constant(LinearPredictionConfig(), "Regularization of the fit.")
    voicing: VoicingConfig = define_constant(VoicingConfig(), "Selection and averaging of voiced frames.")
    min_silence_ms: float | None = define_min_silence_ms()


class LogMelConfig(Config):
    type: ClassVar[str] = "mel"
    sample_rate: int = define_sample_rate(8000)
    window_ms: float = define_window_ms(56)
    hop_ms: float = define_hop_ms(40)
    bands: int = define_setting(96, "Number of mel bands.", SIZE_LIMITS)
    min_frequency: float = define_constant(50, "Lower edge of the first band in Hz.", FREQUENCY_LIMITS)
    # Resamplers differ above this fraction.
    max_nyquist_fraction: float = define_constant(0.93, "Upper edge of the last band.", FRACTION_LIMITS)
    power_floor: float = define_constant(1e-6, "Power added, relative to the local maximum.", FRACTION_LIMITS)
    peak_distances: tuple[int, ...] = define_constant((1, 3, 9), "Steps of the sliding maximum.", SIZE_LIMITS)
    log_offset: float = define_constant(9, "Added to the log power.", (-100, 100))
    log_divisor: float = define_constant(3, "Divides the log power after the offset.", (0.01, 100))
    append_level: bool = define_constant(False, "Append the frame power in dBFS, which an encoder ignores.")
    min_silence_ms: float | None = define_min_silence_ms()


class WaveformSegmentConfig(Config):
    sample_rate: int = define_sample_rate(8000)
    size: int = define_setting(64, "Samples in a segment or an ICA filter.", SEGMENT_SIZE_LIMITS)
    preemphasis: float = define_preemphasis(0.95)
    min_silence_ms: float | None = define_min_silence_ms()


class SegmentsConfig(WaveformSegmentConfig):
    type: ClassVar[str] = "segments"
    hop: int = define_setting(WaveformSegmentConfig.size, "Samples between segments.", SIZE_LIMITS)


class FilterEnergiesConfig(WaveformSegmentConfig):
    type: ClassVar[str] = "ica"
    window_ms: float = define_window_ms(25)
    hop_ms: float = define_hop_ms(10)
    energy_floor: float = define_constant(1e-6, "Energy added, relative to the clip's mean.", FRACTION_LIMITS)


class WhisperEncoderConfig(Config):
    """The shape of a checkpoint's encoder. The defaults are those of whisper-base."""

    band_count: int = define_constant(80, "Mel bands.", SIZE_LIMITS)
    width: int = define_constant(512, "Values per frame in each layer's output.", (1, 1280))
    head_count: int = define_constant(8, "Attention heads.", (1, 1280))
    feed_forward_width: int = define_constant(2048, "Hidden values of each feed-forward network.", (1, 5120))


class WhisperLayersConfig(Config):
    """Everything before the projection. Runs that differ only after it share their cached layer outputs."""

    sample_rate: int = define_constant(16000, "The only rate that Whisper takes.", (1000, 192_000))
    checkpoint: str = define_setting(
        "openai/whisper-base", "Pretrained model: a Hugging Face hub name with an optional `@REVISION`, or a directory."
    )
    layers: int = define_setting(2, "Encoder layers that are run, and whose outputs are used.", (1, 12))
    hop_ms: float = define_setting(40, "Frame period in milliseconds; a multiple of 20.", (20, 200))
    context_seconds: float = define_constant(5, "Longest window that is encoded at once.", (1, 30))
    level_db: float = define_constant(-23, "RMS level of each window, relative to full scale.", (-100, 0))
    encoder: WhisperEncoderConfig = define_constant(WhisperEncoderConfig(), "Training sets it from the checkpoint.")
    min_silence_ms: float | None = define_min_silence_ms()


class WhisperConfig(WhisperLayersConfig):
    type: ClassVar[str] = "whisper"
    regularization: float = define_setting(
        400, "Weight of a diagonal covariance in the discriminant analysis, in one-second examples.", (1, 10**9)
    )
    smoothing_seconds: float = define_setting(1.0, "Time on each side of a frame that is averaged.", (0, 60))
    quiet_frame_weight: float = define_constant(0.01, "Weight in that average of the quieter half.", (1e-6, 1))
    dim: int = define_constant(1, "Discriminant directions; training sets it from the class count.", SIZE_LIMITS)


class WaveformConfig(Config):
    """Unprocessed samples, for the feature cache. No model has these features."""

    type: ClassVar[str] = "waveform"
    sample_rate: int
    min_silence_ms: float | None = None


class FeaturePluginConfig(Config):
    """The base class of a plug-in's feature config. A subclass sets `type`, and adds its settings as fields."""

    entry_point_group: ClassVar[str] = "gender_torch.features"
    sample_rate: int = define_sample_rate(16000)
    min_silence_ms: float | None = define_min_silence_ms()

    def build_features(self) -> "Features":
        """Return the feature set, whose `config` is this one. Raise `ValueError` if the settings conflict."""
        raise InputError(f"the plug-in {self.type} must define {type(self).__name__}.build_features")


FeatureConfig = (
    MFCCConfig
    | LPCCConfig
    | PitchConfig
    | FormantsConfig
    | LogMelConfig
    | SegmentsConfig
    | FilterEnergiesConfig
    | WhisperConfig
    | FeaturePluginConfig
)
