"""Model definitions, and agreement with HRest and HVite within three times the tolerances in data/htk/README.md."""

import random

import pytest
import torch

from gender_torch import htk
from gender_torch.errors import InputError
from tests.support.htk import (
    FEMALE_DEFINITION,
    HTK_DATA_DIRECTORY,
    HTK_LABELS,
    read_hcopy_features,
    read_hvite_alignments,
)

SMALL_DEFINITION = """~o <VecSize> 2 <USER>
~v "wide" <Variance> 2 4 4
~s "shared" <Mean> 2 0 1 ~v "wide"
~t "skip" <TransP> 5  0 1 0 0 0  0 .5 .25 .25 0  0 0 .5 .5 0  0 0 0 .5 .5  0 0 0 0 0
~h "a" <BeginHMM> <NumStates> 5
<State> 2 ~s "shared"
<State> 3 <NumMixes> 3 <Mixture> 1 .25 <Mean> 2 1 1 ~v "wide" <Mixture> 3 .75 <Mean> 2 2 2 <InvCovar> 2 2 1 3
<State> 4 ~s "shared" ~t "skip" <EndHMM>
"""


@pytest.mark.parametrize(("label", "likelihood"), [("female", -4871.2256), ("male", -4014.0671)])
def test_baum_welch_pass_matches_hrest(label, likelihood):
    actual_model, reference = (
        htk.read_hmm(HTK_DATA_DIRECTORY / "models" / stage / label) for stage in ("start", "one_pass")
    )
    sequences = [read_hcopy_features(path.stem) for path in sorted(HTK_DATA_DIRECTORY.glob(f"mfc/{label}_*.mfc"))]
    (before,) = actual_model.fit(sequences, passes=1, initialize=False)
    assert before * sum(map(len, sequences)) / len(sequences) == pytest.approx(likelihood, rel=3e-6)
    for actual, expected in zip(actual_model.get_log_weights(), reference.get_log_weights(), strict=True):
        torch.testing.assert_close(actual.exp(), expected.exp(), rtol=6e-4, atol=0)
    actual_model, reference = actual_model.mixture, reference.mixture
    torch.testing.assert_close(actual_model.weights, reference.weights, rtol=6e-4, atol=0)
    torch.testing.assert_close(actual_model.precisions, reference.precisions, rtol=6e-4, atol=0)
    scale = torch.maximum(reference.means.abs(), reference.precisions.rsqrt())  # a mean may be near zero
    assert ((actual_model.means - reference.means).abs() / scale).max() < 6e-4


@pytest.mark.parametrize("label", HTK_LABELS)
@torch.no_grad()
def test_viterbi_matches_hvite(label):
    hmm, expected = htk.read_hmm(HTK_DATA_DIRECTORY / "models/one_pass" / label), list(read_hvite_alignments(label))
    assert len(expected) == 20
    for name, score, path in expected:
        actual = hmm.viterbi(read_hcopy_features(name))
        assert float(actual.score) == pytest.approx(score, rel=3e-6)
        assert actual.path.tolist() == path


def test_definition_round_trip_matches_htk_output(tmp_path):
    htk.write_hmm(tmp_path / "female", htk.read_hmm(FEMALE_DEFINITION), "female")
    actual_model, reference = (path.read_text().split() for path in (tmp_path / "female", FEMALE_DEFINITION))
    for actual, expected in zip(actual_model, reference, strict=True):
        assert actual == expected or float(actual) == pytest.approx(float(expected), rel=1e-5)


@torch.no_grad()
def test_macros_skips_and_uneven_mixtures_are_parsed(tmp_path):
    (tmp_path / "a").write_text(SMALL_DEFINITION)
    hmm, frame = htk.read_hmm(tmp_path / "a"), torch.tensor([0.5, 1.5])

    def compute_density(mean, precision):
        normal = torch.distributions.MultivariateNormal(torch.tensor(mean), precision_matrix=torch.tensor(precision))
        return normal.log_prob(frame).exp()

    wide = [[0.25, 0], [0, 0.25]]
    shared, mixed = (
        compute_density([0.0, 1], wide),
        compute_density([1.0, 1], wide) / 4 + compute_density([2.0, 2], [[2.0, 1], [1, 3]]) * 0.75,
    )
    torch.testing.assert_close(hmm.emission(frame).exp(), torch.stack([shared, mixed, shared]))
    assert hmm.get_min_frame_count() == 2
    torch.testing.assert_close(hmm(frame.expand(2, 2)).exp(), shared * 0.25 * shared * 0.5)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("<Variance> 2 4 4", "<Variance> 2 4 -4", "variances must be positive"),
        ("<Variance> 2 4 4", "<Variance> 1 4", "differ in size"),
        ("<Mean> 2 0 1", "<Mean> 2 0 nan", "NaN"),
        ("<Mean> 2 0 1", "<Mean> 2000000000 0 1", "float"),
        ("<Mixture> 1 .25", "<Mixture> 1 -.25", "negative"),
        ("<VecSize> 2", "<StreamInfo> 2 1 1", "several streams"),
        ("<NumStates> 5", "<NumStates> 999999999", "<NUMSTATES> is 999999999"),
        ("<EndHMM>", "", "truncated"),
        ("0 0 .5 .5 0", "0 0 0 0 0", "state 3 has no outgoing transition"),
        ("2 2 1 3", "2 1 2 1", "not positive definite"),
        ('<State> 2 ~s "shared"', '<State> 2 ~s "other"', "'other' is not defined"),
        ('<State> 2 ~s "shared"', "", "state 2 is not defined"),
    ],
)
def test_invalid_definition_is_rejected_with_its_cause(tmp_path, old, new, cause):
    (tmp_path / "bad").write_text(SMALL_DEFINITION.replace(old, new))
    with pytest.raises(InputError, match=f"bad: .*{cause}"):
        htk.read_hmm(tmp_path / "bad")


@pytest.mark.filterwarnings("error")
def test_corrupted_file_gives_valid_result_or_input_error(tmp_path, iteration_count=300):
    rng, path, outcomes = random.Random(0), tmp_path / "damaged", set()
    replacements = [
        *SMALL_DEFINITION.split(),
        "",
        "-1",
        "0",
        "1e999",
        "nan",
        "9" * 30,
        "<",
        '"',
        "~",
        "~x",
        "\0",
        "<DProb>",
    ]
    content = (HTK_DATA_DIRECTORY / "mfc/rate_8000.mfc").read_bytes()
    for _ in range(iteration_count):
        tokens, header = SMALL_DEFINITION.split(), bytearray(content[:12])
        for _ in range(rng.randint(1, 2)):
            tokens[rng.randrange(len(tokens))] = rng.choice(replacements)
            header[rng.randrange(12)] = rng.choice([0, 255, rng.randrange(256)])
        try:
            path.write_text(" ".join(tokens))
            assert all(value.isfinite().all() for value in htk.read_hmm(path).parameters())
            outcomes.add("model")
        except InputError as error:
            outcomes.add(str(error).split(":")[0])
        try:
            path.write_bytes((header + content[12:])[: rng.choice([None, None, rng.randrange(99)])])
            assert htk.read_features(path).values.dim() == 2
            outcomes.add("features")
        except InputError as error:
            outcomes.add(str(error).split(":")[0])
    assert outcomes == {"model", "features", str(path)}
