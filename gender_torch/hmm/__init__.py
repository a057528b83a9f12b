"""Hidden Markov models in log space: batched, differentiable, on any device. Needs only torch."""

from gender_torch.hmm.alignment import ForcedAlignment, force_align
from gender_torch.hmm.categorical import Categorical
from gender_torch.hmm.emissions import TrainableEmission
from gender_torch.hmm.gaussian import GaussianMixture
from gender_torch.hmm.lattice import Alignment, log_likelihood, posteriors, sample_paths, viterbi
from gender_torch.hmm.model import HMM, Sample

__all__ = [
    "HMM",
    "Alignment",
    "Categorical",
    "ForcedAlignment",
    "GaussianMixture",
    "Sample",
    "TrainableEmission",
    "force_align",
    "log_likelihood",
    "posteriors",
    "sample_paths",
    "viterbi",
]
