import os

import pytest

from gender_torch.models.serialization import compute_model_checksum, load_classifier, save_model


@pytest.mark.parametrize("digests", [None, b"", bytes(range(256))])
def test_training_digests_round_trip_and_do_not_change_the_checksum(tmp_path, digests):
    model = load_classifier()
    checksum, model.training_digests = compute_model_checksum(model), digests
    save_model(model, tmp_path / "model.safetensors")
    reloaded = load_classifier(tmp_path)
    assert (reloaded.training_digests, compute_model_checksum(reloaded)) == (digests, checksum)


def test_model_loads_from_a_non_utf8_path(tmp_path):
    directory, model = tmp_path / os.fsdecode(b"mod\xe8le"), load_classifier()
    directory.mkdir()
    save_model(model, directory / "model.safetensors")
    assert compute_model_checksum(load_classifier(directory)) == compute_model_checksum(model)
