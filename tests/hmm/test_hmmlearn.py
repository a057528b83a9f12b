"""The table in docs/hmm.md: from the same parameters, hmmlearn's calls and ours give the same numbers."""

import numpy as np
import pytest
import torch
from hmmlearn.hmm import GMMHMM, CategoricalHMM, GaussianHMM

from tests.support.hmms import build_random_hmm, make_generator

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:hmmlearn")

LENGTHS = [300, 120, 80]
CASES = [("categorical", 1), ("diagonal", 1), ("full", 1), ("diagonal", 2), ("full", 2)]


def build_peer(hmm, **options):
    """Return hmmlearn's model with the parameters of `hmm`, set for one pass of maximum likelihood."""
    emission, options = hmm.emission, {"init_params": "", "n_iter": 1, **options}
    if emission.dim is None:
        peer = CategoricalHMM(hmm.states, **options)
    elif emission.mixtures == 1:
        peer = GaussianHMM(hmm.states, emission.covariance[:4], covars_prior=0, **options)
    else:
        peer = GMMHMM(hmm.states, emission.mixtures, covariance_type=emission.covariance[:4], **options)
    for name, values in get_parameters(hmm).items():
        setattr(peer, name, values)
    peer.n_features = emission.dim or emission.symbols
    return peer


def get_parameters(hmm):
    emission, parameters = hmm.emission, {"startprob_": hmm.initial, "transmat_": hmm.transitions}
    if emission.dim is None:
        parameters["emissionprob_"] = emission.probabilities
    else:
        parameters |= {"means_": emission.means.detach().squeeze(1), "covars_": emission.covariances.squeeze(1)}
        parameters |= {"weights_": emission.weights} if emission.mixtures > 1 else {}
    return {name: values.numpy().copy() for name, values in parameters.items()}


def compute_path_score(peer, path, symbols):
    factors = peer.startprob_[path[0]], *peer.transmat_[path[:-1], path[1:]], *peer.emissionprob_[path, symbols]
    return np.log(factors).sum()


def sample_frames(kind, mixture_size):
    source = build_random_hmm(kind, mixture_size=mixture_size).double()
    return source, source.sample(sum(LENGTHS), generator=make_generator()).frames.view(sum(LENGTHS), -1).numpy()


@pytest.mark.parametrize(("kind", "mixture_size"), CASES)
def test_inference_equals_hmmlearn(kind, mixture_size):
    source, frames = sample_frames(kind, mixture_size)
    peer = build_peer(source)
    hmm = build_random_hmm(kind, mixture_size=mixture_size, seed=1).double().requires_grad_(False)
    hmm.initial, hmm.transitions = peer.startprob_, peer.transmat_
    if kind == "categorical":
        hmm.emission.probabilities = peer.emissionprob_
    else:
        is_expanded = (kind, mixture_size) == ("diagonal", 1)  # GaussianHMM returns full matrices
        hmm.emission.means = peer.means_
        hmm.emission.covariances = peer.covars_.diagonal(0, 1, 2) if is_expanded else peer.covars_
        hmm.emission.weights = getattr(peer, "weights_", np.ones((3, 1)))
    np.testing.assert_allclose(hmm.log_likelihood(frames, LENGTHS).sum(), peer.score(frames, LENGTHS))
    np.testing.assert_allclose(hmm.posteriors(frames, LENGTHS), peer.predict_proba(frames, LENGTHS), atol=1e-9)
    (scores, path), (expected_score, expected_path) = hmm.viterbi(frames, LENGTHS), peer.decode(frames, LENGTHS)
    np.testing.assert_allclose(scores.sum(), expected_score)
    if kind == "categorical":  # repeated symbols make several paths equally likely
        sequences = zip(path.split(LENGTHS), torch.from_numpy(frames[:, 0]).split(LENGTHS), strict=True)
        np.testing.assert_allclose(sum(compute_path_score(peer, *pair) for pair in sequences), expected_score)
    else:
        np.testing.assert_array_equal(path, expected_path)
    np.testing.assert_array_equal(hmm.posteriors(frames).argmax(-1), peer.decode(frames, algorithm="map")[1])


@pytest.mark.parametrize(("kind", "mixture_size"), CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-7), (torch.float32, 1e-4)])
def test_a_baum_welch_pass_equals_hmmlearn(kind, mixture_size, dtype, tolerance):
    hmm, frames = sample_frames(kind, mixture_size)
    peer, old_parameters = build_peer(hmm).fit(frames, LENGTHS), get_parameters(hmm)
    history = hmm.to(dtype).fit(frames, LENGTHS, passes=1, initialize=False)
    np.testing.assert_allclose(np.multiply(history, len(frames)), peer.monitor_.history, rtol=tolerance)
    for name, actual in get_parameters(hmm).items():
        expected = peer._covars_ if (name, mixture_size) == ("covars_", 1) else getattr(peer, name)
        if name == "covars_" and mixture_size > 1:  # GMMHMM measures them from the previous means
            shifts = peer.means_ - old_parameters["means_"]
            expected = expected - (shifts**2 if kind == "diagonal" else shifts[..., None] * shifts[..., None, :])
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=name)
