"""Conversion between a `SequenceClassifier` and HTK's model definitions with their HCopy configuration."""

from pathlib import Path

from torch import nn

from gender_torch import LABELS
from gender_torch.errors import InputError
from gender_torch.files import Location
from gender_torch.htk.hcopy_config import PARAMETER_KINDS, read_hcopy_config, read_min_silence_ms, write_hcopy_config
from gender_torch.htk.model_definitions import read_definition, write_hmm
from gender_torch.models.classifier import SequenceClassifier
from gender_torch.models.config import ClassifierConfig, GaussianHMMConfig
from gender_torch.models.factory import build_classifier


def import_models(female: Location, male: Location, sample_rate: int, config: Location) -> SequenceClassifier:
    """Build a classifier, without a speech detector, from two definition files or one that contains both models.

    `sample_rate` is that of their training audio in Hz, and `config` is the path of the HCopy configuration.
    """
    definitions = [read_definition(path, label) for path, label in zip((female, male), LABELS, strict=True)]
    hmms, kinds = zip(*definitions, strict=True)
    shapes = {(hmm.states, hmm.mixture.mixtures, hmm.mixture.covariance, hmm.mixture.dim) for hmm in hmms}
    feature_types = [
        feature_type
        for feature_type, supported_kind in PARAMETER_KINDS.items()
        if all(sorted(kind.split("_")) == sorted(supported_kind.split("_")) for kind in kinds)
    ]
    if not feature_types:
        supported_kinds = " or both ".join(PARAMETER_KINDS.values())
        raise InputError(f"{female}, {male}: the parameter kinds must be both {supported_kinds}, got {kinds}")
    if len(shapes) > 1:
        raise InputError(f"{female}, {male}: (states, mixtures, covariance, vector size) differ: {shapes}")
    state_count, mixture_size, covariance, dim = shapes.pop()
    if dim % 2:
        raise InputError(f"{female}, {male}: the vector size of {kinds[0]} must be even, got {dim}")
    feature_type, cepstrum_count = feature_types[0], dim // 2 - 1
    features = read_hcopy_config(config, feature_type, sample_rate, cepstrum_count)
    features["min_silence_ms"] = read_min_silence_ms(config)
    shape = {"states": state_count, "mixtures": mixture_size, "covariance": covariance}
    settings = {
        "labels": list(LABELS),
        "features": {"type": feature_type, "sample_rate": sample_rate, "cepstra": cepstrum_count, **features},
        "model": {"type": "chmm", "graph": "left_to_right", "scoring": "viterbi", **shape},
    }
    model = build_classifier(ClassifierConfig.from_dict(settings))
    for hmm in hmms:  # model.init needs a variance floor, which a definition does not store
        hmm.mixture.variance_floor.copy_(0.01 * hmm.mixture.log_variances.detach().exp().mean((0, 1)))
    model.hmms = nn.ModuleList(hmms)
    return model.eval()


def export_models(model: SequenceClassifier, output_directory: Location) -> None:
    """Write one definition file per label of `model`, and their `hcopy.cfg`, to `output_directory`."""
    features, architecture = model.config.features.to_dict(), model.config.model
    is_gaussian = isinstance(architecture, GaussianHMMConfig) and architecture.covariance != "codebook"
    if features["type"] not in PARAMETER_KINDS or not is_gaussian:
        raise InputError("only Gaussian mixtures on MFCCs or LPC cepstra can be written for HTK")
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    for label, hmm in zip(model.labels, model.hmms, strict=True):
        write_hmm(Path(output_directory, label), hmm, label, PARAMETER_KINDS[features["type"]])
    write_hcopy_config(Path(output_directory, "hcopy.cfg"), features, model.features.dim // 2 - 1)
