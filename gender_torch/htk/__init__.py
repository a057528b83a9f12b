"""HTK's parameter files, text model definitions and HCopy configurations."""

from gender_torch.htk.model_definitions import read_hmm, write_hmm
from gender_torch.htk.parameter_files import Parameters, read_features, write_features
from gender_torch.htk.recognizer_conversion import export_models, import_models

__all__ = ["Parameters", "export_models", "import_models", "read_features", "read_hmm", "write_features", "write_hmm"]
