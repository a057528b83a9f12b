"""The LibriSpeech download, against a server on the loopback interface."""

import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gender_torch.corpora import download, download_librispeech, read_corpus
from gender_torch.errors import InputError
from tests.support.corpus_layouts import LIBRISPEECH_SPEAKERS, summarize_utterances

PARTIAL_BYTES = 20


def build_archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in {"dev-clean/60/1/60-1-0000.flac": "", "SPEAKERS.TXT": LIBRISPEECH_SPEAKERS}.items():
            member = tarfile.TarInfo(f"LibriSpeech/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


ARCHIVE = build_archive()


class ArchiveHandler(BaseHTTPRequestHandler):
    """Applies the next of `server.faults` to each request."""

    def do_GET(self):
        offset = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        self.server.offsets.append(offset)
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int) or offset >= len(ARCHIVE):
            self.send_error(fault or 416)
            return
        body = {"ignore_range": ARCHIVE, "corrupt": ARCHIVE[offset:][::-1]}.get(fault, ARCHIVE[offset:])
        self.send_response(200 if fault == "ignore_range" else 206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:PARTIAL_BYTES] if fault in ("disconnect", "stall") else body)
        if fault == "stall":
            self.server.shutdown_event.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.faults, server.offsets, server.shutdown_event = [], [], threading.Event()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(download, "BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(download, "ARCHIVE_SHA256", {"dev-clean": hashlib.sha256(ARCHIVE).hexdigest()})
        monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0))
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 1)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown_event.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("faults", "expected_offsets"),
    [
        ([], [0]),
        ([503, 429], [0, 0, 0]),
        (["disconnect"] * 4, [0, 20, 40, 60, 80]),
        (["stall"], [0, 20]),
        (["disconnect", "ignore_range"], [0, 20]),
        (["corrupt"], [0, 0]),
    ],
)
def test_download_recovers_from_transient_faults_and_runs_once(server, tmp_path, faults, expected_offsets):
    server.faults = list(faults)
    directory = download_librispeech(tmp_path)
    assert download_librispeech(tmp_path) == directory
    assert server.offsets == expected_offsets
    assert summarize_utterances(read_corpus(directory).utterances) == [("60-1-0000.flac", "male", "60", "dev")]
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize(
    ("faults", "cause", "resume_offset"),
    [([404], "404", 0), (["disconnect", 503, 503], "503", PARTIAL_BYTES), (["corrupt"] * 3, "SHA-256", 0)],
)
def test_failed_download_creates_no_corpus_and_is_resumed(server, tmp_path, faults, cause, resume_offset):
    server.faults = list(faults)
    with pytest.raises(InputError, match=f"could not download.*{cause}"):
        download_librispeech(tmp_path)
    assert not (tmp_path / "LibriSpeech/dev-clean").exists()
    download_librispeech(tmp_path)
    assert server.offsets[len(faults) :] == [resume_offset]


def test_complete_archive_is_not_downloaded_again(server, tmp_path):
    (tmp_path / ".dev-clean.tar.gz.partial").write_bytes(ARCHIVE)
    assert len(read_corpus(download_librispeech(tmp_path)).utterances) == 1
    assert server.offsets == [len(ARCHIVE)]


def test_unknown_subset_raises_without_a_request(server, tmp_path):
    with pytest.raises(InputError, match="no subset 'dev'"):
        download_librispeech(tmp_path, "dev")
    assert server.offsets == []
