"""The `convert` command, and conversion between a recognizer and HTK's files."""

import pytest
import torch

import gender_torch
from gender_torch import audio, cli, htk
from gender_torch.errors import InputError
from gender_torch.models.config import ClassifierConfig
from gender_torch.models.factory import build_classifier
from gender_torch.models.serialization import save_model
from tests.support.htk import (
    FEMALE_DEFINITION,
    HCOPY_CONFIG,
    HTK_DATA_DIRECTORY,
    HTK_LABELS,
    MALE_DEFINITION,
    read_hcopy_features,
    read_hvite_alignments,
)


def run_convert(*arguments):
    return cli.main(["convert", *map(str, arguments)])


def test_imported_model_scores_match_hvite(tmp_path):
    output = tmp_path / "model.safetensors"
    assert (
        run_convert(
            "from-htk",
            FEMALE_DEFINITION,
            MALE_DEFINITION,
            "--sample-rate",
            12500,
            "--config",
            HCOPY_CONFIG,
            "-o",
            output,
        )
        == 0
    )
    model = gender_torch.load(output, "cpu")
    for (name, female, _), (_, male, _) in zip(*map(read_hvite_alignments, HTK_LABELS), strict=True):
        path = HTK_DATA_DIRECTORY / f"wav/{name}.wav"
        scores = model(torch.from_numpy(audio.read(path).samples)[None], None, 12500)
        assert scores[0].tolist() == pytest.approx([female, male], rel=1e-4)
        assert model.predict(path).label == ("female" if female > male else "male")


def test_convert_writes_features_but_never_overwrites_its_input(tmp_path, capsys):
    (wav := tmp_path / "a.wav").write_bytes(content := (HTK_DATA_DIRECTORY / "wav/rate_8000.wav").read_bytes())
    assert run_convert("features", wav, "-o", tmp_path / "a.mfc") == 0
    torch.testing.assert_close(
        htk.read_features(tmp_path / "a.mfc").values, read_hcopy_features("rate_8000"), atol=9e-4, rtol=0
    )
    assert run_convert("features", wav, "-o", wav) == 1
    assert str(wav) in capsys.readouterr().err
    assert wav.read_bytes() == content


@pytest.mark.parametrize("kind", ["mfcc", "lpcc"])
def test_model_round_trip_through_htk(tmp_path, kind, capsys):
    settings = {"type": kind, "sample_rate": 12500, "window_ms": 25, "hop_ms": 8, "preemphasis": 0.9, "cepstra": 6}
    settings |= {"channels": 18} if kind == "mfcc" else {"order": 9}
    shape = {"type": "chmm", "states": 3, "mixtures": 2, "covariance": "full", "graph": "left_to_right"}
    model = build_classifier(
        ClassifierConfig.from_dict({"labels": list(HTK_LABELS), "features": settings, "model": shape})
    )
    clips = [torch.from_numpy(audio.read(HTK_DATA_DIRECTORY / f"wav/{label}_one.wav").samples) for label in HTK_LABELS]
    for hmm, clip in zip(model.hmms, clips, strict=True):
        hmm.fit(model.features.packed([clip])[0], passes=2)
    save_model(model, tmp_path / "before")
    assert run_convert("to-htk", tmp_path / "before", "-o", tmp_path) == 0
    import_arguments = ["from-htk", tmp_path / "female", tmp_path / "male", "--sample-rate=12500", "--config"]
    assert run_convert(*import_arguments, tmp_path / "hcopy.cfg", "-o", tmp_path / "after") == 0
    after = gender_torch.load(tmp_path / "after", "cpu")
    assert after.classifier.config == model.config
    torch.testing.assert_close(after(clips[0][None], None, 12500), model(clips[0][None]), rtol=1e-3, atol=0)
    assert run_convert("to-htk", tmp_path / "before", "-o", tmp_path) == 1
    assert run_convert(*import_arguments, HCOPY_CONFIG, "-o", tmp_path / "after") == 1
    assert capsys.readouterr().err.count("exists already") == 2


@pytest.mark.parametrize("line", ["HPARM: USEPOWER = TRUE", "ceplifter = 0", "LOFREQ=300", "ENORMALISE = F"])
def test_unsupported_hcopy_setting_is_rejected(tmp_path, line):
    (tmp_path / "cfg").write_text(f"{HCOPY_CONFIG.read_text()}\n{line}\n")
    with pytest.raises(InputError, match=r"cfg: .* is not supported"):
        htk.import_models(FEMALE_DEFINITION, MALE_DEFINITION, 12500, tmp_path / "cfg")


def test_unsupported_parameter_kind_is_rejected(tmp_path):
    (tmp_path / "male").write_text(MALE_DEFINITION.read_text().replace("MFCC_E_D", "MFCC_0_D"))
    with pytest.raises(InputError, match="MFCC_0_D"):
        htk.import_models(FEMALE_DEFINITION, tmp_path / "male", 12500, HCOPY_CONFIG)
