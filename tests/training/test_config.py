import dataclasses
import re
import runpy

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

from gender_torch.cli.hydra_overrides import CONF_DIRECTORY
from gender_torch.errors import InputError
from gender_torch.training.config import ExperimentConfig, HybridTrainerConfig
from tests.support.paths import REPOSITORY_ROOT


def compose_config(*overrides):
    with initialize_config_module("gender_torch.conf", version_base="1.3"):
        return ExperimentConfig.from_settings(OmegaConf.to_container(compose("train", overrides), resolve=True))


def test_model_settings_are_divided_between_architecture_and_trainer():
    config = compose_config("model=hybrid", "model.network.dilations=[1,5]", "model.steps=7")
    assert config.model.network.dilations == (1, 5)
    assert config.optimization == HybridTrainerConfig(steps=7)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.model.states = 3


def test_null_sample_rate_selects_the_corpus_rate():
    assert compose_config().use_corpus_sample_rate
    assert not compose_config("features.sample_rate=16000").use_corpus_sample_rate


@pytest.mark.parametrize(
    "overrides",
    [
        ["features.channels=[26]"],
        ["model=hybrid", "model.network.channels=16"],
        ["model=hybrid", "model.network.channels=[16,0]"],
        ["model.mmi.rate=true"],
        ["model.tolerance=nan"],
        ["cache.enabled=1"],
    ],
)
def test_invalid_value_is_reported_with_its_key(overrides):
    with pytest.raises(InputError, match=f"^{overrides[-1].partition('=')[0]}="):
        compose_config(*overrides)


def test_settings_page_is_current_and_complete():
    """To update the page, run `python docs/generate_settings.py`."""
    page = runpy.run_path(REPOSITORY_ROOT / "docs/generate_settings.py")["build_page"]()
    assert (REPOSITORY_ROOT / "docs/settings.md").read_text(encoding="utf-8") == page
    choices = [f"{path.parent.name}={path.stem}" for path in CONF_DIRECTORY.glob("*/*.yaml")]
    assert [choice for choice in choices if f"`{choice}`" not in page] == []
    rows = [line[2:-2].split(" | ") for line in page.splitlines() if line.startswith("| `")]
    assert all(all(row) and re.fullmatch(r"[A-Z].*\.", row[-1]) for row in rows)
    assert ["`model.size`", "`64` (ica)", "4 to 512"] in [row[:3] for row in rows]
