import pytest
import torch

import gender_torch
from tests.support.commands import read_metrics
from tests.support.whisper import write_checkpoint

pytestmark = pytest.mark.cuda


def test_whisper_trains_on_cuda_and_scores_as_on_the_cpu(train, tmp_path):
    checkpoint = write_checkpoint(tmp_path / "checkpoint")
    run = train(tmp_path / "run", "features=whisper", f"features.checkpoint={checkpoint}", "trainer.accelerator=cuda")
    assert read_metrics(run)["error"] < 0.15
    features = gender_torch.load(run, "cpu").classifier.features
    clips = [0.1 * torch.randn(count, generator=torch.Generator().manual_seed(0)) for count in (700, 0, 200_000)]
    expected = features.packed(clips).values
    actual = features.cuda().packed([clip.cuda() for clip in clips]).values
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-2, rtol=1e-3)
