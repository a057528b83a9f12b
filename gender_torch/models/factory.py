"""Builds modules from their configs, for training and for loading alike."""

from collections.abc import Callable

import torch
from torch import nn

from gender_torch.errors import InputError
from gender_torch.features.cepstra import LPCC, MFCC
from gender_torch.features.config import FeatureConfig, FeaturePluginConfig
from gender_torch.features.framing import Features
from gender_torch.features.ica import FilterEnergies, Segments
from gender_torch.features.mel import LogMel
from gender_torch.features.voice import Formants, Pitch
from gender_torch.features.whisper import Whisper
from gender_torch.hmm import HMM, GaussianMixture
from gender_torch.hmm.emissions import require_trainable
from gender_torch.ica import Infomax
from gender_torch.models.bases import BasisSet, ICAEmission
from gender_torch.models.classifier import SequenceClassifier
from gender_torch.models.config import (
    ArchitectureConfig,
    BasisSetConfig,
    ClassifierConfig,
    DetectorConfig,
    EmissionPluginConfig,
    EncoderConfig,
    GaussianHMMConfig,
    HybridConfig,
    ICAClassifierConfig,
)
from gender_torch.models.detector import KindDetector, SpeechDetector
from gender_torch.models.encoder import Encoder
from gender_torch.models.refiner import Refiner

FEATURE_CLASSES: dict[str, Callable[..., Features]] = {
    "mfcc": MFCC,
    "lpcc": LPCC,
    "f0": Pitch,
    "formants": Formants,
    "mel": LogMel,
    "segments": Segments,
    "ica": FilterEnergies,
    "whisper": Whisper,
}
MAX_GAUSSIAN_PARAMETER_COUNT = 1 << 24  # in one class's HMM


def build_classifier(config: ClassifierConfig, seed: int = 0) -> SequenceClassifier:
    """Return an untrained classifier, with initial weights drawn from `seed`.

    Raises `InputError` if settings of `config` contradict each other.
    """
    architecture = config.model
    if len(config.labels) < 2 or len(set(config.labels)) < len(config.labels):
        raise InputError(f"labels={list(config.labels)}: must be two or more distinct names")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        features = build_features(config.features)
        encoder = _build_encoder(features, architecture.network) if isinstance(architecture, HybridConfig) else None
        emissions = [_build_emission(architecture, features.dim) for _ in config.labels]
        detector = None if config.detector is None else _build_detector(config.detector)
        refiner = None if config.refiner is None else Refiner(config.refiner, features.hop)
    hmms = [HMM(emission, architecture.states, architecture.graph) for emission in emissions]
    return SequenceClassifier(config, features, hmms, encoder, detector, refiner)


def build_basis_set(config: BasisSetConfig) -> BasisSet:
    """Return an untrained ICA basis for each of `config.labels`."""
    return BasisSet(config, (Infomax(config.model.size, config.model.prior) for _ in config.labels))


def build_features(config: FeatureConfig) -> Features:
    """Return the feature set for `config`. Raises `InputError` if its settings contradict each other."""
    try:
        if not isinstance(config, FeaturePluginConfig):
            return FEATURE_CLASSES[config.type](**vars(config))
        features = config.build_features()
        if not isinstance(features, Features) or features.config != config:  # the feature cache is keyed by it
            raise ValueError(f"the plug-in {config.type} must build a Features module whose config is its own")
        return features
    except ValueError as error:
        raise InputError(f"features: {error}") from error


def _build_detector(config: DetectorConfig) -> SpeechDetector:
    features = build_features(config.features)
    network = _build_encoder(features, config.network)
    if config.kinds is None:
        return SpeechDetector(config, features, network)
    if not (isinstance(features, LogMel) and features.config.append_level and config.network.outputs == 3):
        raise InputError("a detector of kinds needs features=mel with append_level, and detector.network.outputs=3")
    return KindDetector(config, features, network)


def _build_encoder(features: Features, config: EncoderConfig) -> Encoder:
    return Encoder(features.config.bands if isinstance(features, LogMel) else features.dim, config)


def _build_emission(config: ArchitectureConfig, dim: int) -> nn.Module:
    match config:
        case GaussianHMMConfig(states=states, mixtures=mixtures, covariance=covariance):
            parameter_count = states * mixtures * dim * (dim if covariance == "full" else 1)
            if parameter_count > MAX_GAUSSIAN_PARAMETER_COUNT:
                raise InputError(
                    f"model.states={states} and model.mixtures={mixtures} give {parameter_count} parameters, "
                    f"which exceeds the limit of {MAX_GAUSSIAN_PARAMETER_COUNT}"
                )
            return GaussianMixture(states, mixtures, dim, covariance)
        case HybridConfig():
            return nn.Linear(config.network.outputs, config.states)
        case ICAClassifierConfig():
            return ICAEmission(Infomax(dim, config.prior))
        case EmissionPluginConfig():
            try:
                emission = config.build_emission(dim)
            except ValueError as error:
                raise InputError(f"model: {error}") from error
            try:
                require_trainable(emission)
            except TypeError as error:
                raise InputError(f"the plug-in {config.type}: {error}") from error
            return emission
