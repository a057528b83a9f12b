"""The first stage: paths, bytes, files and arrays become `Recording`s."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Number
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch

from gender_torch import audio, corpora
from gender_torch.corpora import Utterance
from gender_torch.corpora.record import format_names
from gender_torch.diagnostics import Diagnostic, DiagnosticCode
from gender_torch.errors import InputError

BYTES_PER_SECOND = 32000  # of 16-bit audio at 16 kHz, to estimate the size of a span
EACH_CHANNEL: Literal["each"] = "each"
_BYTES_TYPES = (bytes, bytearray, memoryview)

ChannelSelection = int | Literal["each"] | None


class Recording(NamedTuple):
    """One input of the classifier. The audio is `content` if that is given, and otherwise the utterance's file."""

    utterance: Utterance
    content: bytes | audio.Pipe | np.ndarray | None = None  # an encoded file, or mono samples at the model's rate
    channel: int | audio.TalkerChannel | None = None  # applies if the utterance has none, or if it is a talker's
    track: int | None = None
    error: Diagnostic | None = None  # why the source could not be resolved; then there is no audio
    talker_samples: Mapping[audio.TalkerChannel, np.ndarray] = {}  # if `content` is a downmix of different talkers

    @property
    def is_pipe(self) -> bool:
        return isinstance(self.content, audio.Pipe)

    def estimate_byte_count(self) -> int:
        """Return the approximate size of the audio, for dividing work between threads."""
        return estimate_byte_count(self.utterance) if self.content is None else memoryview(self.content).nbytes  # type: ignore[arg-type]

    def get_selected_channel(self) -> int | audio.TalkerChannel | None:
        """Return the channel to decode, or None for the downmix."""
        is_overridden = self.utterance.channel is not None and not isinstance(self.channel, audio.TalkerChannel)
        return self.utterance.channel if is_overridden else self.channel

    def select_talker(self, talker: audio.TalkerChannel) -> Self:
        """Return the recording of the channel of `talker`, whom a `TalkerDetector` found in this one."""
        return self._replace(
            utterance=self.utterance._replace(channel=talker.channel_index),
            content=self.talker_samples.get(talker, self.content),
            channel=talker,
            talker_samples={},
        )

    def open_stream(
        self, sample_rate: int | None, talker_detector: audio.TalkerDetector | None = None, may_use_thread: bool = False
    ) -> audio.Stream:
        """Start decoding the file. The arguments are those of `audio.Stream`."""
        assert not isinstance(self.content, np.ndarray)
        return audio.Stream(
            self.utterance.path if self.content is None else self.content,
            sample_rate,
            start=self.utterance.start,
            end=self.utterance.end,
            channel=self.get_selected_channel(),
            track=self.track,
            talker_detector=talker_detector,
            may_use_thread=may_use_thread,
        )


def estimate_byte_count(utterance: Utterance) -> int:
    """Return the approximate size of `utterance`'s audio, or 0 if its file does not exist."""
    if utterance.end is not None:
        return int(BYTES_PER_SECOND * (utterance.end - (utterance.start or 0)))
    try:
        return os.path.getsize(utterance.path)
    except (OSError, ValueError):
        return 0


def is_single_source(source: Any) -> bool:
    """Return whether `source` is one path, file, mapping or array of samples, as opposed to an iterable of sources."""
    if isinstance(source, (str, os.PathLike, torch.Tensor, Utterance, Mapping, audio.Pipe, *_BYTES_TYPES)):
        return True
    if isinstance(source, np.ndarray):
        return source.dtype.kind not in "OU"
    if hasattr(source, "columns"):  # iterating a data frame gives the column names
        raise InputError("a data frame is not a source; pass its column of paths")
    return _is_binary_file(source) or (
        isinstance(source, Sequence) and len(source) > 0 and isinstance(source[0], Number)
    )


def resolve_sources(
    sources: Iterable[Any],
    sample_rate: int | None,
    target_rate: int,
    channel: ChannelSelection,
    track: int | None,
    number_clips: bool = False,
) -> Iterator[Recording]:
    """Lazily yield the recordings of `sources`: paths, utterances, recordings, bytes, files, mappings or samples.

    Samples are at `sample_rate`, and are resampled to `target_rate`. `channel` and `track` select from each source.
    A source without a path is named `<bytes>` or `<samples>`, or with `number_clips` by its index, as `<samples 2>`.
    """
    if isinstance(channel, bool) or not (channel is None or isinstance(channel, Integral) or channel == EACH_CHANNEL):
        raise InputError(f"channel must be a zero-based index or {EACH_CHANNEL!r}, got {channel!r}")
    for index, item in enumerate(sources):
        source, source_rate = _unpack_mapping(item) if isinstance(item, Mapping) else (item, sample_rate)
        suffix = f" {index}" if number_clips else ""
        if isinstance(source, Recording):
            yield source
        elif isinstance(source, Utterance):
            yield from _resolve_file(source, None, channel, track)
        elif isinstance(source, str | os.PathLike):
            yield from resolve_path(os.fspath(source), channel, track)
        elif isinstance(source, audio.Pipe):
            yield from _resolve_file(Utterance(source.name), source, channel, track)
        elif isinstance(source, _BYTES_TYPES):
            yield from _resolve_file(Utterance(f"<bytes{suffix}>"), bytes(source), channel, track)
        elif _is_binary_file(source):
            content = audio.read_file_object(source) if source.seekable() else audio.Pipe(source)
            yield from _resolve_file(Utterance(f"<bytes{suffix}>"), content, channel, track)
        elif source_rate is None:
            raise InputError("sample_rate is required when the source is an array of samples")
        else:
            yield from _resolve_samples(f"<samples{suffix}>", source, source_rate, target_rate, channel)


def resolve_path(
    path: str, channel: ChannelSelection, track: int | None, find_speakers: bool = False, keep_rows: bool = False
) -> Iterator[Recording]:
    """Yield the recordings of the file, pipe, directory, corpus or manifest at `path`, with `channel` and `track`.

    If the listing fails, the last recording carries the error. `find_speakers` also looks up each one's speaker.
    `keep_rows` is as in `corpora.iter_utterances`.
    """
    if audio.is_pipe(path):  # only one that is named directly: a pipe in a listing could block forever
        yield from _resolve_file(Utterance(path), audio.Pipe(path), channel, track)
        return
    utterance = None
    try:
        for utterance in corpora.iter_utterances(path, speakers=find_speakers, keep_rows=keep_rows):
            yield from _resolve_file(utterance, None, channel, track)
        if utterance is None:
            raise InputError("no audio files in this directory")
    except InputError as error:
        yield _build_failed_recording(Utterance(path), str(error).removeprefix(f"{path}: ").removeprefix(f"{path}, "))


def convert_to_array(samples: Any) -> Any:
    """Return a tensor's `samples` as a NumPy array, and anything else unchanged."""
    if isinstance(samples, torch.Tensor):
        return (samples.float() if samples.is_floating_point() else samples).numpy(force=True)
    return samples


def _is_binary_file(source: Any) -> bool:
    """Temporary files and HTTP responses do not all derive from the binary classes of `io`."""
    return hasattr(source, "read") and isinstance(source.read(0), bytes)


def _unpack_mapping(item: Mapping[str, Any]) -> tuple[Any, int | None]:
    """Return the source and sample rate in a value of a Hugging Face `Audio` column, decoded or not."""
    if item.get("array") is not None and item.get("sampling_rate") is not None:
        return item["array"], int(item["sampling_rate"])
    if "array" not in item and {"bytes", "path"} <= item.keys() and (source := item["bytes"] or item["path"]):
        return source, None
    raise InputError(
        "a mapping as a source needs values for `array` and `sampling_rate`, or the keys `bytes` and `path`; "
        f"its keys are {format_names(map(repr, item))}"
    )


def _resolve_file(
    utterance: Utterance, content: bytes | audio.Pipe | None, channel: ChannelSelection, track: int | None
) -> Iterator[Recording]:
    recording = Recording(utterance, content, None if isinstance(channel, str) else channel, track)
    if utterance.error:
        yield _build_failed_recording(utterance, utterance.error)
    elif channel != EACH_CHANNEL or utterance.channel is not None:
        yield recording
    else:
        try:
            if isinstance(content, audio.Pipe):
                content.read_to_end()
            with recording.open_stream(None) as stream:
                channel_count = stream.channel_count
        except audio.AudioError as error:
            yield _build_failed_recording(utterance, error.cause)
        else:
            yield from (
                recording._replace(utterance=utterance._replace(channel=index)) for index in range(channel_count)
            )


def _resolve_samples(
    name: str, samples: Any, sample_rate: int, target_rate: int, channel: ChannelSelection
) -> list[Recording]:
    samples, utterance, detector = convert_to_array(samples), Utterance(name), audio.TalkerDetector(may_be_batch=True)

    def convert_channel(selection: int | audio.TalkerChannel | None) -> np.ndarray:
        talker_detector = detector if selection is None else None
        converted = audio.from_array(
            samples, sample_rate, target_rate, channel=selection, talker_detector=talker_detector
        )
        return converted.samples.copy()  # the caller may reuse its buffer before scoring

    try:
        if isinstance(channel, str):
            first_channel = convert_channel(0)  # validates the shape
            channel_count = min(np.shape(samples)) if np.ndim(samples) == 2 else 1
            channels = [first_channel, *map(convert_channel, range(1, channel_count))]
            return [Recording(utterance._replace(channel=index), content) for index, content in enumerate(channels)]
        content = convert_channel(channel)
        talker_samples = {talker: convert_channel(talker) for talker in detector.get_talker_channels()}
    except audio.AudioError as error:
        return [_build_failed_recording(utterance, error.cause)]
    return [Recording(utterance, content, talker_samples=talker_samples)]


def _build_failed_recording(utterance: Utterance, message: str) -> Recording:
    return Recording(utterance, error=Diagnostic(DiagnosticCode.UNREADABLE, utterance.name, message))
