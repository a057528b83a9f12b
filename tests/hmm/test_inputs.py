"""Every method of an HMM takes every form of input."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from gender_torch.hmm import HMM, force_align
from tests.support.hmms import build_random_hmm, make_generator
from tests.support.lattices import assert_close

LENGTHS = [6, 9, 4]
FORMS = {
    "list": lambda sequences: (sequences,),
    "tuple of arrays": lambda sequences: (tuple(x.numpy() for x in sequences),),
    "nested lists": lambda sequences: ([x.tolist() for x in sequences],),
    "object array": lambda sequences: (np.array([x.numpy() for x in sequences], dtype=object),),
    "reversed strides": lambda sequences: ([np.flip(x.flip(0).numpy(), 0) for x in sequences],),
    "list with lengths": lambda sequences: ([torch.cat([x, x]) for x in sequences], LENGTHS),
    "padded": lambda sequences: (pad_sequence(sequences, True, -1), torch.tensor(LENGTHS)),
    "padded array": lambda sequences: (pad_sequence(sequences, True, 99).numpy(), np.array(LENGTHS, np.int32)),
    "concatenated": lambda sequences: (torch.cat(sequences), LENGTHS),
    "concatenated columns": lambda sequences: (torch.cat(sequences).view(sum(LENGTHS), -1).numpy(), LENGTHS),
}


def build_sequences(hmm):
    return [hmm.sample(length, generator=make_generator(length)).frames for length in LENGTHS]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["diagonal", "categorical"])
def test_every_form_gives_the_outputs_of_the_single_sequences(kind, form):
    hmm = build_random_hmm(kind)
    sequences = build_sequences(hmm)
    arguments, is_concatenated = FORMS[form](sequences), form.startswith("concatenated")

    def join_outputs(outputs, padding):
        return torch.cat(outputs) if is_concatenated else pad_sequence(outputs, True, padding)

    assert_close(hmm(*arguments), torch.stack([hmm(x) for x in sequences]))
    assert_close(hmm.posteriors(*arguments), join_outputs([hmm.posteriors(x) for x in sequences], 0))
    expected_paths = join_outputs([hmm.viterbi(x).path for x in sequences], -1)
    assert torch.equal(hmm.viterbi(*arguments).path, expected_paths)
    assert torch.equal(hmm.sample_paths(*arguments) < 0, expected_paths < 0)
    assert torch.equal(
        hmm.sample_paths(*arguments, sample_count=2) < 0, expected_paths.expand(2, *expected_paths.shape) < 0
    )
    alignments = force_align({"a": hmm}, arguments[0], ["aa"] * 3, *arguments[1:])
    assert_close(alignments, [force_align({"a": hmm}, x, "aa") for x in sequences])
    assert copy.deepcopy(hmm).fit(*arguments, passes=2) == hmm.fit(sequences, passes=2)


@pytest.mark.parametrize("kind", ["diagonal", "categorical"])
def test_one_sequence_has_no_batch_axis_unless_it_is_in_a_list(kind):
    hmm = build_random_hmm(kind)
    frames = build_sequences(hmm)[0]
    expected = hmm.posteriors(frames)
    wide = frames.numpy().astype(">f8" if frames.is_floating_point() else np.uint8)
    for values in wide, frames.tolist(), frames.view(6, -1).tolist(), list(frames.numpy()):
        assert_close(hmm.posteriors(values), expected)
    assert_close(hmm.posteriors([frames]), expected[None])
    assert_close(hmm([[], frames.tolist()]), torch.stack([torch.tensor(-torch.inf), hmm(frames)]))


@pytest.mark.parametrize("method", ["log_likelihood", "posteriors", "viterbi", "sample_paths", "fit", "initialize"])
@pytest.mark.parametrize(
    ("kind", "frames"),
    [
        ("diagonal", torch.zeros(2)),
        ("diagonal", np.zeros((2, 9))),
        ("diagonal", [np.zeros((4, 2)), np.zeros((4, 3))]),
        ("diagonal", [np.zeros((1, 4, 2))]),
        ("diagonal", [[0.0, 1], [2]]),
        ("diagonal", []),
        ("diagonal", "speech.wav"),
        ("diagonal", None),
        ("categorical", np.zeros(5)),
        ("categorical", 3),
    ],
)
def test_other_inputs_get_a_message_with_the_accepted_shapes(method, kind, frames):
    with pytest.raises(ValueError, match=r"one sequence \(frame_count,.*padded batch.*list of sequences; got"):
        getattr(build_random_hmm(kind), method)(frames)


@pytest.mark.parametrize("method", ["log_likelihood", "sample_paths", "fit"])
@pytest.mark.parametrize(
    ("shape", "lengths"),
    [((9, 2), [4, 4]), ((9, 2), [10, -1]), ((2, 9, 2), [4, 4, 1]), ((2, 9, 2), [4, 10]), ((9, 2), [4.5, 4.5])],
)
def test_invalid_lengths_are_refused(method, shape, lengths):
    with pytest.raises(ValueError, match="lengths must"):
        getattr(build_random_hmm(), method)(np.zeros(shape), lengths)


@pytest.mark.parametrize("method", ["log_likelihood", "fit"])
@pytest.mark.parametrize("symbol", [-1, 5])
def test_symbols_out_of_range_are_refused(method, symbol):
    with pytest.raises(ValueError, match=f"from 0 to 4, got {symbol}"):
        getattr(build_random_hmm("categorical"), method)([0, symbol, 1])


@pytest.mark.parametrize("form", ["list", "nested lists", "padded", "padded array", "concatenated"])
@pytest.mark.parametrize("module", [nn.Embedding(5, 3), nn.Linear(2, 3), nn.LogSoftmax(dim=-1)], ids=repr)
def test_modules_outside_the_protocol_take_the_same_forms(module, form):
    kind, dim = "categorical" if isinstance(module, nn.Embedding) else "diagonal", getattr(module, "in_features", 3)
    hmm, sequences = HMM(module, 3), build_sequences(build_random_hmm(kind, dim=dim))
    assert_close(hmm(*FORMS[form](sequences)), torch.stack([hmm(x) for x in sequences]))


@pytest.mark.parametrize("kind", ["diagonal", "categorical"])
def test_padded_batches_can_be_mapped_and_compiled(kind):
    hmm = build_random_hmm(kind)
    frames, lengths = FORMS["padded"](build_sequences(hmm))
    assert_close(torch.vmap(hmm)(frames, lengths), hmm(frames, lengths))
    assert_close(torch.compile(hmm, backend="eager")(frames, lengths), hmm(frames, lengths))
