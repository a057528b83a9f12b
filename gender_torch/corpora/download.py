"""Download LibriSpeech, with timeouts, retries and resumption."""

__lazy_modules__ = ["filelock", "hashlib", "http.client", "tarfile", "tqdm", "urllib.error", "urllib.request"]

import hashlib
import os
import tarfile
import tempfile
import time
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock
from tqdm import tqdm

from gender_torch.errors import InputError

BASE_URL = "https://www.openslr.org/resources/12"
ARCHIVE_SHA256 = {
    "dev-clean": "76f87d090650617fca0cac8f88b9416e0ebf80350acb97b343a85fa903728ab3",
    "dev-other": "12661c48e8c3fe1de2c1caa4c3e135193bfb1811584f11f569dd12645aa84365",
    "test-clean": "39fde525e59672dc6d1551919b1478f724438a95aa55f874b576be21967e6c23",
    "test-other": "d09c181bba5cf717b3dee7d4d592af11a3ee3a09e08ae025c5506f6ebe961c29",
    "train-clean-100": "d4ddd1d5a6ab303066f14971d768ee43278a5f2a0aa43dc716b0e64ecbbbf6e2",
    "train-clean-360": "146a56496217e96c14334a160df97fffedd6e0a04e66b9c5af0d40be3c792ecf",
    "train-other-500": "ddb22f27f96ec163645d53215559df6aa36515f26e01dd70798188350adcb6d2",
}
TIMEOUT_SECONDS = 30.0  # for connecting, and for each read
RETRY_DELAYS_SECONDS: tuple[float, ...] = (1, 2, 4, 8)  # between consecutive attempts that receive no new data
BLOCK_BYTES = 1 << 20


def download_librispeech(root: str | os.PathLike[str], subset: str = "dev-clean") -> str:
    """Return the directory `root/LibriSpeech/subset`, after downloading it if it does not exist.

    An incomplete archive stays in `root`, and the next call resumes it. The subset's directory is created only
    after the archive has been verified and fully extracted.
    """
    corpus_directory = os.path.join(root, "LibriSpeech")
    subset_directory = os.path.join(corpus_directory, subset)
    if os.path.isdir(subset_directory):
        return subset_directory
    if subset not in ARCHIVE_SHA256:
        raise InputError(f"LibriSpeech has no subset '{subset}'; expected one of {', '.join(ARCHIVE_SHA256)}")
    archive_path = Path(root, f".{subset}.tar.gz.partial")
    try:
        os.makedirs(corpus_directory, exist_ok=True)
        with FileLock(Path(root, f".{subset}.lock")):
            if not os.path.isdir(subset_directory):  # a concurrent run may have completed it
                _download_archive(f"{BASE_URL}/{subset}.tar.gz", archive_path, ARCHIVE_SHA256[subset])
                _extract_archive(archive_path, corpus_directory, subset)
                archive_path.unlink()
    except (OSError, EOFError, HTTPException, tarfile.TarError) as error:
        raise InputError(f"{root}: could not download LibriSpeech's {subset}: {error}") from None
    return subset_directory


def _download_archive(url: str, archive_path: Path, expected_sha256: str) -> None:
    """Complete the file at `archive_path`, retrying until it has the expected digest."""
    archive_path.touch()
    max_size, failure_count = archive_path.stat().st_size, 0
    while True:
        try:
            _download_remaining_bytes(url, archive_path)
            with archive_path.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            if sha256 == expected_sha256:
                return
            archive_path.write_bytes(b"")
            raise OSError(f"{url} has SHA-256 {sha256}, expected {expected_sha256}")
        except (OSError, HTTPException) as error:
            if (size := archive_path.stat().st_size) > max_size:
                max_size, failure_count = size, 0
            is_permanent = isinstance(error, HTTPError) and error.code < 500 and error.code not in (408, 429)
            if is_permanent or failure_count == len(RETRY_DELAYS_SECONDS):
                raise
        time.sleep(RETRY_DELAYS_SECONDS[failure_count])
        failure_count += 1


def _download_remaining_bytes(url: str, archive_path: Path) -> None:
    offset = archive_path.stat().st_size
    try:
        response = urlopen(Request(url, headers={"Range": f"bytes={offset}-"}), timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        error.close()
        if error.code == 416:  # Range Not Satisfiable: no bytes remain
            return
        raise
    if response.status != 206:  # the server ignored the range, and sends the entire file
        offset = 0
    total_bytes = response.length and offset + response.length
    with (
        response,
        archive_path.open("ab" if offset else "wb") as file,
        tqdm(total=total_bytes, initial=offset, unit="B", unit_scale=True, leave=False, disable=None) as progress,
    ):
        while block := response.read1(BLOCK_BYTES):
            progress.update(file.write(block))
        if response.length:
            raise ConnectionError(f"{url}: the connection closed with {response.length} bytes remaining")


def _extract_archive(archive_path: Path, corpus_directory: str, subset: str) -> None:
    """Extract to a temporary directory, then move the entries into `corpus_directory`, the subset last."""
    with tempfile.TemporaryDirectory(prefix=".download-", dir=archive_path.parent) as temporary_directory:
        with tarfile.open(archive_path) as archive:
            archive.extractall(temporary_directory, filter="data")
        for path in sorted(Path(temporary_directory, "LibriSpeech").iterdir(), key=lambda path: path.name == subset):
            path.replace(os.path.join(corpus_directory, path.name))
