from unittest import mock

import pytest

from gender_torch.errors import OverwriteError
from gender_torch.ownership import RECORD_FILE_NAME, OutputDirectory


def test_only_recorded_names_with_recorded_content_are_owned(tmp_path):
    OutputDirectory(tmp_path).write_file("deep/a\n.txt", "ours")
    (tmp_path / "copy.txt").write_text("ours")
    (tmp_path / "figure.png").write_bytes(b"pixels")
    directory = OutputDirectory(tmp_path)
    assert not directory.is_owned("figure.png")
    directory.record_file("figure.png")
    assert list(map(directory.is_owned, ["deep/a\n.txt", "figure.png", "copy.txt"])) == [True, True, False]
    with pytest.raises(OverwriteError, match=r"copy\.txt"):
        directory.write_file("copy.txt", "new")


def test_truncated_record_entry_does_not_affect_later_entries(tmp_path):
    (tmp_path / RECORD_FILE_NAME).write_text('["a.txt", "12')
    OutputDirectory(tmp_path).write_file("b.txt", "ours")
    assert OutputDirectory(tmp_path).is_owned("b.txt")


def test_superseded_content_is_foreign_but_a_failed_write_keeps_ownership(tmp_path):
    directory = OutputDirectory(tmp_path)
    directory.write_file("a.txt", "first")
    directory.write_file("a.txt", "second")
    with mock.patch("os.replace", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        directory.write_file("a.txt", "third")
    assert OutputDirectory(tmp_path).is_owned("a.txt")
    (tmp_path / "a.txt").write_text("first")
    assert not OutputDirectory(tmp_path).is_owned("a.txt")
