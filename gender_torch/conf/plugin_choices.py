"""Makes installed plug-ins choices of Hydra's groups `features` and `model`."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from gender_torch import plugins
from gender_torch.errors import InputError
from gender_torch.features.config import FeaturePluginConfig
from gender_torch.models.config import EmissionPluginConfig
from gender_torch.schema import Config
from gender_torch.training.config import BaumWelchConfig, ExperimentConfig

BASE_CLASSES: dict[str, type[Config]] = {"features": FeaturePluginConfig, "model": EmissionPluginConfig}

logger = logging.getLogger(__name__)


def list_built_in_choices(group: str) -> list[str]:
    """Return the names of the YAML files of `group`."""
    return sorted(path.stem for path in Path(__file__).with_name(group).glob("*.yaml"))


def list_plugin_choices(group: str) -> list[str]:
    """Return the names that installed packages register for `group`."""
    return sorted(plugins.find_entry_points(BASE_CLASSES[group].entry_point_group)) if group in BASE_CLASSES else []


def register_plugin_choices(overrides: Sequence[str]) -> None:
    """Store a choice for each installed plug-in. Only those that `overrides` name are imported, for their settings.

    The others have only a `type`, and take their defaults if something else, such as `glob(*)`, selects them.
    """
    for group, base_class in BASE_CLASSES.items():
        values = [override.partition("=")[2] for override in overrides if override.startswith(f"{group}=")]
        selected_names = re.findall(r"[\w.-]+", " ".join(values))
        for name, entry_points in plugins.find_entry_points(base_class.entry_point_group).items():
            if name in list_built_in_choices(group):
                packages = plugins.format_packages(entry_points)
                logger.warning(
                    "The plug-in %s of %s is ignored, because %s=%s is built in", name, packages, group, name
                )
                continue
            settings = {"type": name}
            try:
                if name in selected_names:
                    settings = plugins.load_config_class(base_class, name, entry_points)().to_dict(False)
            except InputError:
                if len(selected_names) == 1:  # in a sweep over `group`, only the plug-in's own runs report this
                    raise
            if group == "model" and (keys := settings.keys() & BaumWelchConfig().to_dict().keys()):
                raise InputError(f"the plug-in {name} must rename its setting {min(keys)}, which the trainer has")
            ConfigStore.instance().store(name, _build_node(group, settings), group, package="_global_")


def _build_node(group: str, settings: dict[str, Any]) -> dict[str, Any]:
    if group == "features":
        return {"features": settings}
    model = BaumWelchConfig().to_dict() | settings
    return {"defaults": [{"/features": "mfcc"}, "_self_"], "detector": ExperimentConfig.detector, "model": model}
