"""Hydra's config tree. The defaults come from the config dataclasses; the YAML files select and override them."""

from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from gender_torch.features.config import FeatureConfig
from gender_torch.models.config import ICABasisConfig
from gender_torch.schema import get_config_classes
from gender_torch.training.config import TRAINER_CONFIG_CLASSES, DetectorTrainerConfig, ExperimentConfig, RunConfig
from gender_torch.training.studies.config import StudyConfig


def build_default_nodes() -> dict[str, dict[str, Any]]:
    """Return each tree of defaults, by the name under which the YAML files include it."""
    nodes = {
        "run_defaults": RunConfig().to_dict(),
        "detector_trainer_defaults": {
            "detector": DetectorTrainerConfig().to_dict(include_constants=False) | {"music": MISSING}
        },
    }
    for name, feature_class in get_config_classes(FeatureConfig).items():
        nodes[f"{name}_feature_defaults"] = {"features": feature_class().to_dict(include_constants=False)}
    for model_class, trainer_class in TRAINER_CONFIG_CLASSES.items():
        key = "gender" if model_class is ICABasisConfig else "detector"
        model = model_class().to_dict(include_constants=False) | trainer_class().to_dict()
        nodes[f"{model_class.type}_model_defaults"] = {key: getattr(ExperimentConfig, key), "model": model}
    for name, study_class in get_config_classes(StudyConfig).items():
        nodes[f"{name}_study_defaults"] = {"study": study_class().to_dict()}
    return nodes


for _name, _node in build_default_nodes().items():
    ConfigStore.instance().store(_name, _node, package="_global_")
