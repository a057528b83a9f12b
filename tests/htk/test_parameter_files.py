"""Parameter files, and agreement with HCopy within three times the tolerance in data/htk/README.md."""

import struct

import numpy as np
import pytest
import torch

from gender_torch import audio, htk
from gender_torch.features.cepstra import MFCC
from tests.support.htk import HTK_DATA_DIRECTORY, read_hcopy_features


@pytest.mark.parametrize("path", sorted(HTK_DATA_DIRECTORY.glob("wav/*.wav")), ids=lambda path: path.stem)
def test_mfcc_matches_hcopy(path):
    recording = audio.read(path)
    values, _ = MFCC(recording.sample_rate).packed([torch.from_numpy(recording.samples)])
    torch.testing.assert_close(values, read_hcopy_features(path.stem), atol=9e-4, rtol=0)


def test_parameter_file_round_trip_is_byte_identical(tmp_path):
    parameters = htk.read_features(HTK_DATA_DIRECTORY / "mfc/male_one.mfc")
    assert (parameters.period, parameters.kind) == (0.01, "MFCC_E_D")
    htk.write_features(tmp_path / "copy", *parameters)
    assert (tmp_path / "copy").read_bytes() == (HTK_DATA_DIRECTORY / "mfc/male_one.mfc").read_bytes()


def test_compressed_parameter_file_with_checksum_is_read(tmp_path):
    values = read_hcopy_features("male_one").numpy()
    high, low = values.max(0), values.min(0)
    scale, offset = 2 * 32767 / (high - low), (high + low) * 32767 / (high - low)
    body = np.array([scale, offset], ">f4").tobytes() + (values * scale - offset).round().astype(">i2").tobytes()
    (tmp_path / "c").write_bytes(struct.pack(">iihH", len(values) + 4, 100_000, 52, 0o12506) + body + b"\0\0")
    parameters = htk.read_features(tmp_path / "c")
    assert parameters.kind == "MFCC_E_D"
    np.testing.assert_allclose(parameters.values, values, atol=1e-3)
