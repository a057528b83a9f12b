"""What the trainers return. `outputs.py` turns it into files."""

from dataclasses import dataclass, field

from torch import Tensor

from gender_torch.corpora import Splits
from gender_torch.diagnostics import Diagnostic
from gender_torch.evaluation.bases import BasisComparison


@dataclass
class TrainingResult[Model]:
    """A trained `model`, with the `splits` that it used and the `diagnostics` of its training."""

    model: Model
    splits: Splits
    diagnostics: list[Diagnostic]
    log_likelihoods: list[float] = field(default_factory=list)  # per frame, before each Baum-Welch pass
    comparisons: dict[str, BasisComparison] = field(default_factory=dict)  # by label, for `model=ica`
    pca_bases: dict[str, Tensor] = field(default_factory=dict)  # (size, size) by label, for `model=ica`

    @property
    def skipped(self) -> dict[str, str]:
        """Why each unusable recording was skipped, by name."""
        return {diagnostic.path: diagnostic.message for diagnostic in self.diagnostics if diagnostic.is_error}
