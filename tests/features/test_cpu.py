"""The fused CPU kernels, against the torch code that also runs on other devices."""

import pickle

import pytest
import torch

from gender_torch.features import cpu
from gender_torch.features.cepstra import LPCC, MFCC
from gender_torch.features.mel import LogMel
from gender_torch.tensors import kernels, native_code

CASES = [
    (MFCC, {}),
    (MFCC, {"sample_rate": 11025, "window_ms": 19, "cepstra": 16, "channels": 40, "delta_window": 3}),
    (MFCC, {"sample_rate": 1000, "window_ms": 10, "channels": 100}),  # more filters than bins
    (LPCC, {}),
    (LPCC, {"sample_rate": 11025, "window_ms": 19, "order": 23, "cepstra": 7}),
    (LogMel, {}),
    (LogMel, {"sample_rate": 16000, "bands": 128, "append_level": True}),
    (LogMel, {"sample_rate": 22050, "bands": 21, "peak_distances": (2, 7), "append_level": True}),
]


def generate_clips(features):
    """Return noise of varying level, in clips of no frame, one frame and many, one of them strided and one silent."""
    generator, sizes = (
        torch.Generator().manual_seed(0),
        (40 * features.hop + 3, 5, features.window, 1100 * features.hop),
    )
    clips = [torch.randn(size, generator=generator) * torch.logspace(-4, -1, size) for size in sizes]
    return [*clips, clips[0][::2], torch.zeros(2 * features.window)]


@pytest.mark.parametrize(("feature_class", "settings"), CASES)
def test_the_kernel_equals_the_torch_code(feature_class, settings, monkeypatch):
    features = feature_class(**settings)
    clips = generate_clips(features)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    actual = features.build_fused_features().compute_features(clips)
    expected = features.packed([clip.clone().requires_grad_() for clip in clips])
    assert expected.values.requires_grad
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=1e-4)


def test_a_subclass_does_not_inherit_the_kernel():
    class NegatedLogMel(LogMel):
        def finalize_features(self, values, lengths):
            return -super().finalize_features(values, lengths)

    clips = generate_clips(LogMel())
    torch.testing.assert_close(NegatedLogMel().packed(clips).values, -LogMel().packed(clips).values, atol=1e-4, rtol=0)


def test_a_module_can_be_pickled_after_use():
    features = MFCC()
    expected = features.packed(clips := generate_clips(features))
    copied = pickle.loads(pickle.dumps(features))
    del features
    torch.testing.assert_close(copied.packed(clips), expected, atol=0, rtol=0)


@torch.inference_mode()
def test_inference_waits_for_the_compiler_only_in_a_long_job(monkeypatch):
    requested_kernels, features = [], LogMel()
    monkeypatch.setattr(kernels, "_deferred_seconds", {})
    monkeypatch.setattr(kernels, "MAX_DEFERRED_SECONDS", 0.007)
    monkeypatch.setattr(native_code, "is_compiled", lambda _: False)
    monkeypatch.setattr(cpu, "find_launcher", requested_kernels.append)
    for expected_count in (0, 1):
        assert features.packed(generate_clips(features)).values.isfinite().all()
        assert len(requested_kernels) == expected_count
