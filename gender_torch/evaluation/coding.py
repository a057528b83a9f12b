"""Rate-distortion curves of transform codecs, and their comparison over speakers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gender_torch.ica.coding import TransformCodec

QUANTIZER_STEPS = tuple(2.0**exponent for exponent in range(2, -9, -1))  # for audio of unit power
BIT_RATES = tuple(index / 4 for index in range(1, 13))  # bits per sample at which transforms are compared
HEADLINE_BIT_RATE = 1.0
REFERENCE_TRANSFORM = "dct"


class Curve(NamedTuple):
    """One speaker's measurements at each of `QUANTIZER_STEPS`."""

    bits_per_sample: list[float]
    snr_db: list[float]

    def interpolate_snr(self) -> np.ndarray:
        """Return the SNR at each of `BIT_RATES`, or NaN above the measured rates. Zero bits give 0 dB."""
        rates = np.maximum.accumulate([0, *self.bits_per_sample])
        return np.interp(BIT_RATES, rates, [0, *self.snr_db], right=math.nan)

    def find_step(self, bits_per_sample: float) -> float:
        """Return the quantizer step that gives about `bits_per_sample`."""
        return 2 ** float(
            np.interp(bits_per_sample, np.maximum.accumulate(self.bits_per_sample), np.log2(QUANTIZER_STEPS))
        )


class TransformResult(NamedTuple):
    """Means over speakers, in dB, at each of `BIT_RATES`. NaN marks a value that could not be measured."""

    snr_db: np.ndarray
    gain_db: np.ndarray  # over `REFERENCE_TRANSFORM`
    gain_standard_error_db: np.ndarray


def measure_curve(codecs: Sequence[TransformCodec], segments: Tensor) -> Curve:
    """Code `segments` (segment_count, size) with `codecs`, which have the `QUANTIZER_STEPS`."""
    curve, energy = Curve([], []), float(segments.square().sum())
    for codec in codecs:
        reconstruction, bit_counts = codec.code_segments(segments)
        curve.bits_per_sample.append(float(bit_counts.sum()) / segments.numel())
        curve.snr_db.append(10 * math.log10(energy / float((segments - reconstruction).square().sum())))
    return curve


def compare_transforms(speaker_curves: Sequence[Mapping[str, Curve]]) -> dict[str, TransformResult]:
    """Return the result of each transform, from each speaker's curves by transform."""
    snrs = {name: np.array([curves[name].interpolate_snr() for curves in speaker_curves]) for name in speaker_curves[0]}
    results, speaker_count = {}, len(speaker_curves)
    for name, values in snrs.items():
        gains = values - snrs[REFERENCE_TRANSFORM]
        standard_errors = gains.std(0) / (math.sqrt(speaker_count - 1) or math.nan)
        results[name] = TransformResult(values.mean(0), gains.mean(0), standard_errors)
    return results


def build_metrics(results: Mapping[str, TransformResult], curves: Mapping[str, Mapping[str, Curve]]) -> dict[str, Any]:
    """Return the content of `metrics.json` for `results` by transform, and `curves` by speaker and transform."""
    transforms = {
        name: {key: [None if math.isnan(x) else x for x in values.tolist()] for key, values in result._asdict().items()}
        for name, result in results.items()
    }
    return {
        "gain_db": transforms["ica_pooled"]["gain_db"][BIT_RATES.index(HEADLINE_BIT_RATE)],
        "bits_per_sample": BIT_RATES,
        "transforms": transforms,
        "quantizer_steps": QUANTIZER_STEPS,
        "speakers": {speaker: {name: x._asdict() for name, x in items.items()} for speaker, items in curves.items()},
    }
