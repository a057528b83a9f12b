"""Baum-Welch on plain tensors: known parameters, and data that could break it."""

import itertools

import numpy as np
import pytest
import torch

from gender_torch import audio, corpora
from gender_torch.features.cepstra import MFCC
from gender_torch.hmm import HMM, Categorical, GaussianMixture

CENTERS = np.array([[0.0, 0], [6, 0], [0, 6]])
LEFT_TO_RIGHT = np.array([[0.9, 0.1, 0, 0], [0, 0.8, 0.2, 0], [0, 0, 0.85, 0.15]])  # the last column ends
ERGODIC = np.array([[0.8, 0.15, 0.05, 0], [0.1, 0.6, 0.3, 0], [0.25, 0.05, 0.7, 0]])


def sample_sequences(transitions, covariance, offsets=((0, 0),), weights=(1,), count=300):
    generator, sequences = np.random.default_rng(0), []
    for _ in range(count):
        states = [0]
        while states[-1] < 3 and (transitions[:, 3].any() or len(states) < 30):
            states.append(generator.choice(4, p=transitions[states[-1]]))
        means = CENTERS[states[:-1]] + generator.choice(offsets, len(states) - 1, p=weights)
        sequences.append(torch.tensor(means + generator.multivariate_normal([0, 0], covariance, len(means))).float())
    return sequences


@pytest.mark.parametrize("graph", ["left_to_right", "ergodic"])
@pytest.mark.parametrize("kind", ["diagonal", "full"])
@torch.no_grad()
def test_the_generating_model_is_recovered(graph, kind):
    transitions = LEFT_TO_RIGHT if graph == "left_to_right" else ERGODIC
    covariance = np.array([[1.0, 0.5], [0.5, 0.6]]) if kind == "full" else np.diag([1.0, 0.6])
    hmm = HMM(GaussianMixture(3, 1, 2, kind), graph=graph)
    history = hmm.fit(sample_sequences(transitions, covariance), passes=50, tolerance=1e-5)
    assert len(history) < 50
    means, precisions = hmm.mixture.means[:, 0].numpy(), hmm.mixture.precisions[:, 0]
    order = min(map(list, itertools.permutations(range(3))), key=lambda order: np.abs(means[order] - CENTERS).sum())
    moves, initial, _ = (weights.exp().numpy() for weights in hmm.get_log_weights())
    np.testing.assert_allclose(means[order], CENTERS, atol=0.1)
    np.testing.assert_allclose(moves[order][:, order], transitions[:, :3], atol=0.03)
    np.testing.assert_allclose(initial[order], [1, 0, 0], atol=0.01)
    actual = precisions.inverse() if kind == "full" else precisions.reciprocal().diag_embed()
    np.testing.assert_allclose(actual, [covariance] * 3, atol=0.1)


@torch.no_grad()
def test_the_generating_mixtures_are_recovered():
    offsets = np.array([[-1.0, -1], [1, 1]])
    hmm = HMM(GaussianMixture(3, 2, 2))
    hmm.fit(sample_sequences(LEFT_TO_RIGHT, 0.2 * np.eye(2), offsets, (0.3, 0.7)), passes=50, tolerance=1e-5)
    weights, order = hmm.mixture.weights.sort(1)
    np.testing.assert_allclose(weights, [[0.3, 0.7]] * 3, atol=0.03)
    np.testing.assert_allclose(
        hmm.mixture.means.take_along_dim(order[..., None], 1), CENTERS[:, None] + offsets, atol=0.1
    )


def test_the_likelihood_rises_on_real_speech(shared):
    rows = [row for row in corpora.read_corpus(shared / "speech/speech.csv").utterances if row.split == "train"]
    values, lengths = MFCC().packed([torch.from_numpy(audio.read(row.path).samples) for row in rows[::40]])
    history = HMM(GaussianMixture(5, 2, 26)).fit(values.split(lengths.tolist()), passes=8, tolerance=0)
    assert (np.diff(history) > 0).all()
    assert history[-1] > history[0] + 0.5


DEGENERATE = {
    "silence": torch.zeros(4000),
    "dc": torch.full((4000,), 0.5),
    "square": (torch.arange(4000) // 20 % 2) * 2.0 - 1,
    "five frames": torch.randn(580, generator=torch.Generator().manual_seed(0)) / 10,
}


@pytest.mark.parametrize("name", DEGENERATE)
@pytest.mark.parametrize("kind", ["diagonal", "full", "codebook"])
@pytest.mark.parametrize("graph", ["left_to_right", "ergodic"])
@torch.no_grad()
def test_data_that_cannot_fill_the_gaussians_gives_a_finite_model(name, kind, graph):
    frames = {key: MFCC(8000).packed([samples])[0] for key, samples in DEGENERATE.items()}
    hmm = HMM(GaussianMixture(5, 8, 26, kind), graph=graph)
    assert np.isfinite(hmm.fit([frames[name]] * 2, passes=3, tolerance=0)).all()
    assert all(value.isfinite().all() for value in hmm.parameters())
    assert all(hmm(other).isfinite() for other in frames.values())


def test_the_seed_decides_the_model():
    def fit_parameters(seed):
        hmm = HMM(GaussianMixture(3, 4, 2))
        hmm.fit(sequences, passes=2, seed=seed)
        return torch.cat([value.flatten() for value in hmm.parameters()])

    sequences = sample_sequences(LEFT_TO_RIGHT, np.eye(2), count=30)
    assert torch.equal(fit_parameters(1), fit_parameters(1))
    assert not torch.equal(fit_parameters(1), fit_parameters(2))


def test_a_padded_batch_fits_like_a_list_and_short_sequences_are_skipped():
    sequences = sample_sequences(LEFT_TO_RIGHT, np.eye(2), count=30)
    given = [*sequences, torch.zeros(2, 2)]
    padded = torch.nn.utils.rnn.pad_sequence(given, batch_first=True, padding_value=torch.nan)
    first, second = (HMM(GaussianMixture(3, 1, 2)) for _ in range(2))
    assert first.fit(padded, torch.tensor([len(x) for x in given])) == second.fit(sequences)
    with pytest.raises(ValueError, match="NaN"):
        first.fit(padded)
    with pytest.raises(ValueError, match="the 3 frames"):
        first.fit(torch.zeros(2, 2))


@pytest.mark.parametrize("graph", ["left_to_right", "ergodic"])
def test_the_generating_symbol_probabilities_are_recovered(graph):
    source, hmm = (HMM(Categorical(2, 4), graph=graph) for _ in range(2))
    source.transitions = [[0.9, 0.1], [0, 0.9] if graph == "left_to_right" else [0.2, 0.8]]
    source.emission.probabilities = [[0.6, 0.3, 0.05, 0.05], [0.05, 0.05, 0.2, 0.7]]
    symbols = source.sample(30, sample_count=400, generator=torch.Generator().manual_seed(0)).frames
    assert (np.diff(hmm.fit(symbols, passes=100, tolerance=1e-6)) > -1e-6).all()
    actual = hmm.emission.probabilities
    np.testing.assert_allclose(actual[actual[:, 3].argsort()], source.emission.probabilities, atol=0.03)
    assert not any(values.any() for values in hmm.accumulate_statistics([]))


def test_the_batch_size_does_not_change_the_model(monkeypatch):
    sequences = sample_sequences(LEFT_TO_RIGHT, np.eye(2), count=30)
    expected = HMM(GaussianMixture(3, 2, 2)).fit(sequences, passes=3)
    monkeypatch.setattr("gender_torch.hmm.model.MAX_BATCH_FRAME_COUNT", 100)
    assert HMM(GaussianMixture(3, 2, 2)).fit(sequences, passes=3) == pytest.approx(expected, abs=1e-5)
