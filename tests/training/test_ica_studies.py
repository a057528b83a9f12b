import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gender_torch
from gender_torch.training.studies.speakers import remove_pauses
from tests.support.commands import read_metrics, run_train_command
from tests.support.ica import generate_noise, synthesize_resonance, write_audio

SMALL_OVERRIDES = ["model.size=8", "model.steps=150", "model.block=300", "study.adaptation_steps=50"]
SPEAKERS = {"f1": (2.2, "train"), "m1": (0.6, "train"), "f2": (2.5, "test"), "m2": (0.9, "test")}  # frequency, split


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    directory, rows = tmp_path_factory.mktemp("corpus"), ["path,speaker,gender,split"]
    for speaker, (frequency, split) in SPEAKERS.items():
        for index in range(3):
            write_audio(directory / f"{speaker}_{index}.wav", synthesize_resonance(len(rows), 1, frequency))
            rows.append(f"{speaker}_{index}.wav,{speaker},{speaker[0]},{split}")
    (directory / "m1_3.wav").write_text("not audio")
    (directory / "labels.csv").write_text("\n".join([*rows, "m1_3.wav,m1,m,train"]))
    return directory / "labels.csv"


def test_coding_ranks_the_bases_of_sparse_resonances(train, manifest, tmp_path):
    train(tmp_path, "experiment=ica_coding", f"data.path={manifest}", *SMALL_OVERRIDES)
    metrics = read_metrics(tmp_path)
    index = metrics["bits_per_sample"].index(2)
    gains = {name: result["gain_db"][index] for name, result in metrics["transforms"].items()}
    assert gains["ica_speaker"] > gains["ica_matched"] > gains["ica_pooled"] > gains["ica_mismatched"]
    assert gains["ica_speaker"] > gains["pca_speaker"] > gains["dct"] == 0
    assert list(metrics["speakers"]) == ["f2", "m2"]
    assert list(gender_torch.load(tmp_path)) == ["female", "male", "pooled"]
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()
    assert {f"coding_male/{name}" for name in ("original", *gains)} <= set(tags["audio"])
    report = (tmp_path / "report.md").read_text()
    assert "(rate_distortion.png)" in report and (tmp_path / "rate_distortion.png").exists()
    assert report.partition("## Skipped")[2].count("3.wav") == 1


def test_speakers_are_identified_at_each_duration_and_alike_on_resuming(train, manifest, tmp_path):
    overrides = "experiment=ica_speakers", "study.durations=[0.01,0.4,60]", "study.mixtures=2"
    metrics = read_metrics(train(tmp_path, *overrides, f"data.path={manifest}", *SMALL_OVERRIDES))
    for short, long, too_long in metrics["methods"].values():
        assert long["error"] == 0 and (short["excerpt_count"], long["excerpt_count"]) == (194, 4)
        assert too_long["error"] is None
    assert list(gender_torch.load(tmp_path)) == ["f1", "m1"] and (tmp_path / "identification.png").exists()
    assert read_metrics(train(tmp_path, f"resume={tmp_path}")) == metrics


def test_identification_uses_the_test_split_and_fails_if_its_speakers_are_swapped(train, manifest, tmp_path):
    rows = [f"{manifest.parent}/{name}_0.wav,{name},train" for name in ("f1", "m1")]
    rows += [f"{manifest.parent}/{name}_1.wav,{other},test" for name, other in (("f1", "m1"), ("m1", "f1"))]
    (tmp_path / "swapped.csv").write_text("\n".join(["path,speaker,split", *rows]))
    overrides = "experiment=ica_speakers", "data.label=speaker", "study.durations=[0.4]", "study.mixtures=2"
    metrics = read_metrics(train(tmp_path / "run", *overrides, f"data.path={tmp_path}/swapped.csv", *SMALL_OVERRIDES))
    assert [results[0]["error"] for results in metrics["methods"].values()] == [1, 1]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["experiment=ica_coding", "gender=male"], "gender=male"),
        (["experiment=ica_coding", "data.where.split=train", "data.test_fraction=0"], "test split"),
        (["experiment=ica_speakers", "data.per_speaker=1"], "got 0"),
        (["experiment=ica_speakers", "study.durations=[]"], "study.durations"),
        (["experiment=ica_speakers", "model=chmm"], "model=ica"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsuitable_settings_end_with_the_cause(manifest, tmp_path, capsys, overrides, cause):
    assert run_train_command(*overrides, f"data.path={manifest}", f"hydra.run.dir={tmp_path / 'run'}") == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_pauses_are_removed():
    speech = generate_noise(800)
    np.testing.assert_array_equal(remove_pauses(torch.cat([0.01 * speech, speech, 0 * speech]), 8000), speech)
