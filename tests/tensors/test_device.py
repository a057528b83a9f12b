import pytest
import torch

from gender_torch.models.serialization import load_classifier
from gender_torch.tensors import device
from tests.support.paths import FORMAT_1_DIRECTORY


@pytest.mark.parametrize("name", ["packaged", "chmm_ica", "chmm_mfcc"])
@torch.no_grad()
def test_accelerator_policy_gives_the_scores_of_the_cpu_policy(name, monkeypatch):
    classifier = load_classifier(FORMAT_1_DIRECTORY / f"golden/{name}.safetensors")
    samples = 0.1 * torch.randn(2, 50_000, generator=torch.Generator().manual_seed(0))
    expected = classifier(samples)
    monkeypatch.setattr(device, "CPU_POLICY", device.ACCELERATOR_POLICY)
    torch.testing.assert_close(classifier(samples), expected, rtol=1e-4, atol=1e-3)
