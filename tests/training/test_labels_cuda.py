from unittest import mock

import pytest

from gender_torch.hmm import HMM
from gender_torch.training.trainers import baum_welch
from tests.support.commands import read_metrics

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("byte_limit", "is_resident"), [(1 << 30, True), (0, False)])
def test_baum_welch_copies_features_once_and_matches_the_cpu(run, train, tmp_path, byte_limit, is_resident):
    settings = [f"data.path={run}/demo", "data.label=word", "detector=none", "cache.enabled=false", "model.tolerance=0"]
    settings += ["model.passes=3", "model.mixtures=1"]
    expected = read_metrics(train(tmp_path / "cpu", *settings, "trainer.accelerator=cpu"))
    with (
        mock.patch.object(baum_welch, "get_resident_byte_limit", return_value=byte_limit),
        mock.patch.object(HMM, "compute_statistics", autospec=True, side_effect=HMM.compute_statistics) as spy,
    ):
        actual = read_metrics(train(tmp_path / "cuda", *settings, "trainer.accelerator=cuda"))
    frames = [call.args[1] for call in spy.call_args_list]
    assert all(values.is_cuda for values in frames)
    assert len(set(map(id, frames))) == len(actual["labels"]) * (1 if is_resident else 3)
    assert actual["log_likelihood"] == pytest.approx(expected["log_likelihood"], rel=1e-3)
    assert actual["confusion"] == expected["confusion"]
