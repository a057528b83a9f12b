"""Concatenated models and forced alignment."""

import numpy as np
import pytest
import torch

from gender_torch import htk
from gender_torch.hmm import HMM, Categorical, GaussianMixture, alignment, force_align
from gender_torch.hmm.concatenation import ConcatenatedEmission
from tests.support.hmms import build_random_hmm, make_generator
from tests.support.lattices import assert_close


@pytest.mark.parametrize(
    ("kinds", "emission_type"),
    [
        (("full", "full"), GaussianMixture),
        (("categorical", "categorical"), Categorical),
        (("diagonal", "full"), ConcatenatedEmission),
        (("diagonal", "codebook"), ConcatenatedEmission),
    ],
)
def test_a_concatenation_sums_over_every_boundary(kinds, emission_type):
    first, second = (build_random_hmm(kind, "left_to_right", 2 + index, seed=index) for index, kind in enumerate(kinds))
    joined = HMM.concatenate([first, second])
    frames, states = joined.sample(12, generator=make_generator())
    expected = torch.stack([first(frames[:time]) + second(frames[time:]) for time in range(1, 12)]).logsumexp(0)
    assert_close(joined(frames), expected)
    assert type(joined.emission) is emission_type and states.unique_consecutive().tolist() == [0, 1, 2, 3, 4]
    assert not {x.data_ptr() for x in joined.parameters()} & {x.data_ptr() for x in first.parameters()}


def test_a_concatenation_is_trained_and_written_like_any_model(tmp_path):
    joined = HMM.concatenate(build_random_hmm(graph=graph) for graph in ("ergodic", "left_to_right", "ergodic"))
    frames, states = joined.sample(30, sample_count=20, generator=make_generator())
    assert (states[:, 0] < 3).all() and (states[:, -1] >= 6).all()
    assert (np.diff(joined.fit(frames, passes=3, tolerance=0, initialize=False)) > 0).all()
    htk.write_hmm(tmp_path / "joined", joined, "joined")
    assert_close(htk.read_hmm(tmp_path / "joined")(frames), joined(frames), rtol=1e-4, atol=0)


def test_models_of_different_frames_are_not_concatenated():
    for models in (
        [],
        [build_random_hmm(), build_random_hmm(dim=3)],
        [build_random_hmm(), build_random_hmm("categorical")],
    ):
        with pytest.raises(ValueError, match="models must"):
            HMM.concatenate(models)


def test_forced_alignment_finds_the_true_boundaries():
    models = {label: HMM(GaussianMixture(2 + label, 1, 1)).double() for label in range(3)}
    for label, model in models.items():
        model.emission.means = 100 * label + 20 * torch.arange(model.states)[:, None]
    labels, lengths = np.array([2, 0, 0, 1]), [9, 2, 7, 5]
    samples = [
        models[label].sample(length, generator=make_generator()) for label, length in zip(labels, lengths, strict=True)
    ]
    frames, states = map(torch.cat, zip(*samples, strict=True))
    actual = force_align(models, frames, labels)
    assert actual.boundaries.tolist() == [0, 9, 11, 18, 23] and torch.equal(actual.states, states)
    assert actual.label_indices.bincount().tolist() == lengths
    assert_close(actual.score, HMM.concatenate(models[label] for label in labels).viterbi(frames).score)


def test_a_sequence_too_short_for_its_labels_costs_no_other_its_alignment():
    models = {"a": build_random_hmm(graph="left_to_right")}
    short, long = force_align(models, [torch.zeros(5, 2), torch.zeros(6, 2)], [["a", "a"]] * 2)
    assert short.score.isneginf() and all((indices == -1).all() for indices in short[1:])
    assert long.boundaries.tolist() == [0, 3, 6]


@pytest.mark.parametrize(
    ("shape", "labels", "message"),
    [
        ((9, 2), "ab", "no HMM for the label 'b'"),
        ((9, 2), [["a"]], "no HMM for the label"),
        ((9, 2), [], "at least one label"),
        ((2, 9, 2), ["a"], "each of the 2 sequences"),
        ((9, 2), "a" * alignment.MAX_STATE_COUNT, "limit"),
    ],
    ids=["unknown", "nested", "empty", "count", "size"],
)
def test_invalid_labels_are_refused(shape, labels, message):
    with pytest.raises(ValueError, match=message):
        force_align({"a": build_random_hmm()}, np.zeros(shape), labels)
