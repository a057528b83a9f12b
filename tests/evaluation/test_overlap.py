import os
import shutil

import numpy as np
import pytest
import soundfile

from gender_torch.corpora import Utterance
from gender_torch.evaluation.overlap import compute_file_digest, compute_training_digests, find_overlap


@pytest.fixture
def create_utterance(tmp_path):
    """Return a function that writes a recording with unique content."""
    generator = np.random.default_rng(0)

    def write_utterance(name, speaker=None, gender="female", **fields):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, generator.uniform(-1, 1, 200), 8000)
        return Utterance(str(path), gender, speaker, **fields)

    return write_utterance


def find_seen_speakers(digests, evaluated, other_splits=(), **options):
    overlap = find_overlap(digests, evaluated, [*other_splits, *evaluated], **options)
    return {os.path.basename(key) for _, key in overlap.seen_speakers}


def test_moved_corpus_with_new_speaker_ids_is_recognized(create_utterance, tmp_path):
    trained, held_out = create_utterance("a/1.wav", "s1"), create_utterance("a/2.wav", "s2")
    digests = compute_training_digests([trained], [held_out])
    shutil.move(tmp_path / "a", tmp_path / "b")
    moved = [
        Utterance(str(tmp_path / "b" / name), "female", speaker) for name, speaker in (("1.wav", "x"), ("2.wav", "y"))
    ]
    assert find_seen_speakers(digests, moved) == {"x"}
    assert digests == compute_training_digests([moved[0]._replace(speaker="s1")], [moved[1]])


def test_new_recording_of_a_speaker_in_another_split_is_seen(create_utterance):
    trained = create_utterance("a/1.wav", "s1")
    evaluated = [create_utterance("b/2.wav", "s1"), create_utterance("b/3.wav", "s2")]
    assert find_seen_speakers(compute_training_digests([trained]), evaluated, [trained]) == {"s1"}


def test_test_manifest_that_shares_speakers_with_training_is_recognized(create_utterance):
    trained, held_out = create_utterance("a/1.wav", "s1"), create_utterance("b/2.wav", "s1")
    assert find_seen_speakers(compute_training_digests([trained], [held_out]), [held_out]) == {"s1"}


@pytest.mark.parametrize("trained_name, evaluated_name", [("a/1.wav", "a/2.wav"), ("train/1.wav", "test/2.wav")])
def test_separate_manifest_of_the_training_corpus_shares_speaker_ids(create_utterance, trained_name, evaluated_name):
    digests = compute_training_digests([create_utterance(trained_name, "s1")])
    assert find_seen_speakers(digests, [create_utterance(evaluated_name, "s1")]) == {"s1"}


def test_unrelated_corpus_that_reuses_ids_and_file_names_is_unseen(create_utterance):
    digests = compute_training_digests([create_utterance("a/s1/1.wav", "s1")])
    evaluated = [create_utterance("b/s1/1.wav", "s1")]
    assert find_overlap(digests, evaluated, evaluated)[:2] == (set(), {("female", "s1")})
    assert find_overlap(digests, evaluated, evaluated, "distinct")[:2] == (set(), set())
    assert find_seen_speakers(digests, evaluated, id_scope="shared") == {"s1"}


def test_hash_like_speaker_id_is_seen_in_any_corpus(create_utterance):
    speaker = "0123456789abcdef" * 8
    digests = compute_training_digests([create_utterance("a/1.wav", speaker)])
    assert find_seen_speakers(digests, [create_utterance("b/2.wav", speaker)]) == {speaker}


@pytest.mark.parametrize("trained_speaker", [None, "s1"])
def test_without_speaker_ids_only_trained_files_are_seen(create_utterance, trained_speaker):
    trained = create_utterance("1.wav", trained_speaker)
    evaluated = [trained._replace(speaker=None), create_utterance("2.wav")]
    assert find_seen_speakers(compute_training_digests([trained]), evaluated) == {"1.wav"}


@pytest.mark.parametrize("first, second", [({"end": 1}, {"start": 1}), ({"channel": 0}, {"channel": 1})])
def test_held_out_speaker_in_another_part_of_a_trained_file_is_unseen(create_utterance, first, second):
    whole = create_utterance("call.wav")
    parts = [whole._replace(speaker="s1", **first), whole._replace(speaker="s2", **second)]
    digests = compute_training_digests(parts[:1], parts[1:])
    assert find_seen_speakers(digests, parts) == {"s1"}
    assert find_seen_speakers(digests, [whole]) == {"call.wav"}
    assert find_seen_speakers(compute_training_digests([whole]), parts) == {"s1", "s2"}


def test_fine_tuned_model_inherits_seen_speakers(create_utterance):
    first, second = create_utterance("1.wav", "s1"), create_utterance("2.wav", "s2")
    digests = compute_training_digests([second], inherited=compute_training_digests([first]))
    assert find_seen_speakers(digests, [first, second]) == {"s1", "s2"}


def test_missing_and_empty_files_match_nothing(tmp_path):
    (tmp_path / "empty.wav").touch()
    utterances = [Utterance(str(tmp_path / name), "male", name) for name in ("missing.wav", "empty.wav")]
    assert compute_training_digests(utterances) == b""


@pytest.mark.parametrize("size", [1, 7, 9, 23, 64])
def test_file_digest_covers_every_byte_of_a_small_file(tmp_path, size):
    digests = set()
    for offset in range(size + 1):
        (tmp_path / "a").write_bytes(bytes(index == offset for index in range(size)))
        digests.add(compute_file_digest(str(tmp_path / "a")))
    assert len(digests) == size + 1


@pytest.mark.parametrize("size, offset", [(65_536, 40_000), (1_000_000, 430_000), (1_000_000, 999_999)])
def test_file_digest_distinguishes_files_with_equal_size_and_start(tmp_path, size, offset):
    content = bytearray(size)
    (tmp_path / "a").write_bytes(content)
    content[offset] = 1
    (tmp_path / "b").write_bytes(content)
    assert compute_file_digest(str(tmp_path / "a")) != compute_file_digest(str(tmp_path / "b"))
