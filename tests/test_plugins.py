"""Installs the example package of docs/extending.md, as a module and its metadata on `sys.path`."""

import importlib
import re
import shlex
import sys
import tomllib
from unittest import mock

import pytest
from hydra.core.config_store import ConfigStore

import gender_torch
from gender_torch.errors import InputError
from gender_torch.features.config import FeatureConfig
from gender_torch.schema import parse_value
from tests.support.commands import parse_csv, run_command, run_train_command
from tests.support.paths import REPOSITORY_ROOT

PAGE = (REPOSITORY_ROOT / "docs/extending.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
ENTRY_POINTS = tomllib.loads(BLOCKS["toml"])["project"]["entry-points"]
FEATURE_GROUP = "gender_torch.features"


@pytest.fixture
def install(tmp_path, monkeypatch):
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    names = set()

    def install_package(name="voice_plugins", version="1.0", source=BLOCKS["py"], entry_points=ENTRY_POINTS):
        (site / f"{name}.py").write_text(source)
        (metadata := site / f"{name}.dist-info").mkdir(exist_ok=True)
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        sections = (
            f"[{group}]\n" + "".join(f"{key} = {value}\n" for key, value in entries.items())
            for group, entries in entry_points.items()
        )
        (metadata / "entry_points.txt").write_text("".join(sections))
        names.add(name)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()

    yield install_package
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def overrides(run):
    return [f"data.path={run / 'demo'}", "data.speakers=5", "data.per_speaker=1", "detector=none", "model.states=1"]


def test_documented_package_is_swept_and_loaded(install, overrides, run, tmp_path, monkeypatch, capsys):
    install()
    monkeypatch.chdir(tmp_path)
    arguments = [item for item in shlex.split(BLOCKS["console"].splitlines()[1])[2:] if "labels.csv" not in item]
    assert run_train_command(*arguments, *overrides) == 0
    rows = parse_csv((tmp_path / "sweep/results.csv").read_text())
    assert [(row["features.count"], row["model.floor"]) for row in rows] == [
        (count, floor) for count in ("16", "64") for floor in ("0.001", "0.2")
    ]
    means = gender_torch.load("sweep/3").classifier.hmms[0].emission.means
    assert means.shape == (1, 64) and means.min().item() == pytest.approx(0.2) and means.max() > 2
    assert b"voice_plugins" not in (tmp_path / "sweep/2/model.safetensors").read_bytes()
    paths = [next((run / "demo" / speaker).glob("*.wav")) for speaker in ("f01", "m01")]
    status, output, _ = run_command(capsys, "predict", "--model", "sweep/2", "--format", "csv", *paths)
    assert status == 0 and [row["label"] for row in parse_csv(output)] == ["female", "male"]

    install(entry_points={})
    with pytest.raises(InputError, match=r"sweep/2.*features\.type=bands"):
        gender_torch.load("sweep/2")
    assert "voice_plugins" not in sys.modules


def test_new_version_or_source_misses_the_cache_and_prevents_resuming(install, overrides, train, tmp_path, capsys):
    shard_counts = []
    for index, changes in enumerate(
        [{}, {}, {"version": "1.1"}, {"source": BLOCKS["py"].replace("1e-9)", "1e-3)", 1)}]
    ):
        install(**changes)
        train(tmp_path / str(index), *overrides, "features=bands", f"cache.dir={tmp_path / 'cache'}")
        shard_counts.append(len(list((tmp_path / "cache").iterdir())))
    assert shard_counts == [1, 1, 2, 3]
    capsys.readouterr()
    assert run_train_command(f"resume={tmp_path / '0'}") == 1 and "plug-in bands" in capsys.readouterr().err


def test_unimportable_and_colliding_plugins_fail_only_their_runs(install, overrides, tmp_path, capsys):
    install()
    names = dict.fromkeys(["broken", "mfcc", "bands"], "other:Config")
    install("other", source="raise RuntimeError('no license')", entry_points={FEATURE_GROUP: names})
    assert run_train_command("-m", "features=broken,mfcc,bands", *overrides, f"hydra.sweep.dir={tmp_path / 's'}") == 1
    broken, built_in, ambiguous = (row["failure"] for row in parse_csv((tmp_path / "s/results.csv").read_text()))
    assert "no license" in broken and not built_in and "other 1.0 and voice_plugins 1.0" in ambiguous
    assert "plug-in mfcc of other 1.0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "arguments", "cause"),
    [
        ("", "", ["features=bandz"], "did you mean bands"),
        ("", "", ["features=bands", "features.count=0"], "features.count=0"),
        ("", "", ["model=exponential", "model.training=mmi"], "model.training=mmi"),
        ('= "bands"', '= "other"', ["features=bands"], "BandsConfig.type"),
        ("BandsConfig(FeaturePluginConfig)", "BandsConfig", ["features=bands"], "FeaturePluginConfig"),
        ("Bands(self,", "Bands(None,", ["features=bands"], "plug-in bands"),
        ("hop_ms=10", "hop_ms=99", ["features=bands"], "hop_ms=99"),
        ("def update_parameters", "def update", ["model=exponential"], "update_parameters"),
        ("floor: float", "passes: float", ["model=exponential"], "passes"),
    ],
)
def test_invalid_plugin_or_setting_gets_a_message(install, overrides, tmp_path, capsys, old, new, arguments, cause):
    install(source=BLOCKS["py"].replace(old, new))
    assert run_train_command(*arguments, *overrides, f"hydra.run.dir={tmp_path / 'run'}") == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_postponed_annotations_are_validated(install):
    install(source="from __future__ import annotations\n" + BLOCKS["py"])
    assert parse_value(FeatureConfig, {"type": "bands", "count": 3}, "features").count == 3
    with pytest.raises(InputError, match=r"features\.count"):
        parse_value(FeatureConfig, {"type": "bands", "count": 0.5}, "features")


def test_built_in_models_read_no_entry_points():
    with mock.patch("gender_torch.plugins.find_entry_points", side_effect=AssertionError):
        assert gender_torch.load().classifier.labels == gender_torch.LABELS
