import json
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import gender_torch
from gender_torch.errors import InputError
from gender_torch.features.whisper_encoder import WhisperEncoder
from gender_torch.training.trainers.whisper import compute_discriminants
from gender_torch.training.whisper_checkpoints import load_whisper_encoder
from tests.support.commands import read_metrics, run_train_command
from tests.support.whisper import HUB_CONFIG, write_checkpoint


def test_model_is_accurate_resumable_and_self_contained(run, train, tmp_path, capsys, monkeypatch):
    checkpoint = write_checkpoint(tmp_path / "checkpoint")
    overrides = ["features=whisper", f"features.checkpoint={checkpoint}", f"data.path={run / 'demo'}"]
    directory = train(tmp_path / "run", *overrides, "data.per_speaker=4")
    assert read_metrics(directory)["error"] < 0.15
    content = (directory / "model.safetensors").read_bytes()
    assert run_train_command(f"resume={directory}") == 0
    assert (directory / "model.safetensors").read_bytes() == content
    pretrained = load_whisper_encoder(str(checkpoint)).state_dict()
    write_checkpoint(checkpoint, seed=1)
    capsys.readouterr()
    assert run_train_command(f"resume={directory}") == 1 and "features.checkpoint" in capsys.readouterr().err

    shutil.rmtree(checkpoint)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    model = gender_torch.load(directory, "cpu")
    torch.testing.assert_close(model.classifier.features.layers.encoder.state_dict(), pretrained, atol=0, rtol=0)
    paths = [next((run / "demo" / speaker).glob("*.wav")) for speaker in ("f01", "m01")]
    assert [prediction.label for prediction in model.predict(paths)] == ["female", "male"]


def test_other_labels_get_a_direction_for_each_class_but_one(run, train, tmp_path):
    overrides = ["features=whisper", f"features.checkpoint={write_checkpoint(tmp_path / 'checkpoint')}"]
    overrides += [
        f"data.path={run / 'demo'}",
        "data.label=speaker",
        "data.where.speaker=[f01,f02,m01]",
        "detector=none",
    ]
    classifier = gender_torch.load(train(tmp_path / "run", *overrides, "model=gmm", "model.mixtures=1")).classifier
    assert classifier.features.dim == 2
    with mock.patch.object(WhisperEncoder, "forward", autospec=True, side_effect=WhisperEncoder.forward) as forward:
        overrides += ["features.regularization=1", "model=gmm", "model.mixtures=1"]
        train(tmp_path / "second", *overrides)
    window_count = sum(len(call.args[1]) for call in forward.call_args_list)
    split_counts = read_metrics(tmp_path / "second")["split_counts"]
    assert window_count == (split_counts["dev"] or split_counts["train"]) + split_counts["test"]  # the rest is cached


def test_discriminant_is_fishers():
    covariance = torch.tensor([[4.0, 1.8], [1.8, 1]], dtype=torch.float64)
    means, counts = torch.tensor([[5.0, 1], [7, 1]], dtype=torch.float64), torch.tensor([10.0, 30], dtype=torch.float64)
    sums = counts[:, None] * means
    weight, bias = compute_discriminants(counts, sums, 40 * covariance + sums.T @ means, dim=1, regularization=10)
    regularized = 0.8 * covariance + 0.2 * covariance.diagonal().diag()
    direction = torch.linalg.solve(regularized, means[1] - means[0])
    direction /= (direction @ regularized @ direction).sqrt() * direction[direction.abs().argmax()].sign()
    torch.testing.assert_close(weight[0], direction)
    torch.testing.assert_close(weight @ means.mean(0), -bias)


def test_one_example_per_class_gives_finite_discriminants():
    means = torch.tensor([[1.0, 2, 0], [3, 1, 0]], dtype=torch.float64)
    weight, bias = compute_discriminants(torch.ones(2).double(), means, means.T @ means, dim=1, regularization=400)
    assert (means @ weight.T + bias).prod() < 0


def test_hub_is_asked_only_for_the_config_and_weights(tmp_path, monkeypatch):
    download = mock.Mock(side_effect=lambda _, name, revision: tmp_path / name)
    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download))
    write_checkpoint(tmp_path)
    assert len(load_whisper_encoder("example/tiny@v1", 1).layers) == 1
    assert download.call_args_list == [
        mock.call("example/tiny", name, revision="v1") for name in ("config.json", "model.safetensors")
    ]


@pytest.mark.parametrize(
    ("hub", "cause"),
    [
        (None, "gender-torch[whisper]"),
        (SimpleNamespace(hf_hub_download=mock.Mock(side_effect=OSError("down"))), "down"),
    ],
)
def test_failed_download_leaves_a_message_and_no_run(hub, cause, run, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    overrides = ["features=whisper", "features.checkpoint=example/absent", f"data.path={run / 'demo'}"]
    assert run_train_command(*overrides, f"hydra.run.dir={tmp_path / 'run'}") == 1
    message = capsys.readouterr().err
    assert cause in message and "example/absent" in message and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", "[", "config.json"),
        ("config.json", json.dumps(HUB_CONFIG | {"model_type": "bert"}), "config.json"),
        ("config.json", json.dumps(HUB_CONFIG | {"d_model": 10**6}), "width"),
        ("config.json", json.dumps(HUB_CONFIG | {"d_model": 64}), "model.safetensors"),
        ("config.json", json.dumps(HUB_CONFIG | {"encoder_layers": 1}), "features.layers"),
        ("model.safetensors", "text", "model.safetensors"),
    ],
    ids=["syntax", "type", "size", "shape", "layers", "weights"],
)
def test_unusable_checkpoint_is_refused(name, content, cause, tmp_path):
    (write_checkpoint(tmp_path) / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        load_whisper_encoder(str(tmp_path))
