"""Compressed audio, the audio tracks of videos, and damaged files, through FFmpeg's libraries."""

import math
import re
from collections.abc import Generator, Iterable, Iterator
from itertools import batched, chain, groupby

import av
from av.container import InputContainer
from av.stream import Disposition

from gender_torch.audio.decoders import bitstreams
from gender_torch.audio.source import (
    BLOCK_FRAME_COUNT,
    MAX_GAP_SECONDS,
    AudioError,
    Block,
    DecodeContext,
    validate_format,
)

# Self-contained formats only: playlists, which refer to other files and URLs, are excluded.
ALLOWED_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,mxf,nistsphere,ogg,rm,shn,"
    "tta,w64,wav,wv"
)
DEMUXER_RESTRICTIONS = {"format_whitelist": ALLOWED_FORMATS, "protocol_whitelist": "none"}
UNTIMED_FORMATS = {"aac", "ac3", "amr", "eac3", "mp3", "nistsphere", "shn"}  # raw streams without timestamps
MAX_JITTER_SECONDS = 0.1  # tolerated timestamp error in a continuous stream
MAX_JITTER_SECONDS_BY_FORMAT = {"flac": 0.001, "mpegts": 0.015}
PREROLL_SECONDS = 1.0  # decoded before `start`, because a packet depends on the preceding ones
# By codec. WMA's noise substitution depends on all preceding frames: decode them while that is cheap.
MIN_SEEK_SECONDS = {"wmav1": 60.0, "wmav2": 60.0}
CALIBRATION_FRAME_COUNT = 4  # decoded before a seek, to relate timestamps to sample counts
MAX_ROUNDING_SECONDS = 0.0015  # of the difference of two millisecond timestamps
PROBE_OFFSET_RATIO, MIN_PROBE_STEP_BYTES = 1.2, 4096
MAX_DEMUX_RETRIES = 100  # consecutive failures after which the rest of the file is dropped
MP3_BATCH_SIZE = 32  # packets
UNKNOWN_FORMAT_CAUSE = "not audio in a known format, or its header is damaged"
DAMAGE_NOTE = "damaged or missing audio was replaced by silence"


def open_container(context: DecodeContext, **options: str) -> InputContainer:
    context.file.seek(0)
    try:
        return av.open(context.file, "r", container_options=options | DEMUXER_RESTRICTIONS)
    except (av.FFmpegError, OSError) as error:
        raise AudioError(context.name, UNKNOWN_FORMAT_CAUSE) from error


def decode(context: DecodeContext, **options: str) -> Generator[Block, None, None]:
    """Yield blocks from `context.start` to `context.end`. `options` are passed to FFmpeg's demuxer."""
    time, may_seek = 0.0, True
    while True:
        with open_container(context, **options) as container:
            if container.format.name == "aac" and "fflags" not in options:
                options["fflags"] = "+noparse"  # the parser hides the byte offsets that reveal damage
                continue
            track = TrackDecoder(context, container, time, may_seek)
            for block in _merge_frames(track.read_frames()):
                time = max(time, track.start_time)
                yield from context.crop_block(block, time)
                time += len(block.samples) / block.rate
                context.validate_duration(time)
        if track.end_time >= context.end:
            return
        if track.is_seeking and time <= context.start:
            time = 0.0  # concatenated recordings restart their timestamps, which invalidates a seek
        elif track.is_chained and (link_offset := bitstreams.find_next_ogg_link(context, track.position)):
            options["skip_initial_bytes"] = str(link_offset)  # FFmpeg stops where the rate or channels change
        else:
            if time and (track.is_truncated or time < track.declared_seconds - 2 * track.max_jitter):
                context.notes.add(f"truncated at {time:.2f} s")
            return
        may_seek = False


def _rank_track(stream: av.AudioStream) -> tuple[bool, bool]:
    """Prefer the track flagged as the default, then any that is not a commentary or an audio description."""
    is_auxiliary = stream.disposition & (Disposition.comment | Disposition.visual_impaired)
    return bool(stream.disposition & Disposition.default), not is_auxiliary


class TrackDecoder:
    """Decodes one audio track. Times are seconds on a player's timeline."""

    def __init__(self, context: DecodeContext, container: InputContainer, start_time: float, may_seek: bool) -> None:
        tracks = container.streams.audio
        if not tracks:
            raise AudioError(context.name, "has no audio track")
        if context.track is not None and not 0 <= context.track < len(tracks):
            cause = f"has no track {context.track}: the valid indices are 0 to {len(tracks) - 1}"
            raise AudioError(context.name, cause)
        self.context, self.container = context, container
        self.stream = max(tracks, key=_rank_track) if context.track is None else tracks[context.track]
        self.format, self.codec = container.format.name, self.stream.codec_context
        if self.codec is None or not self.codec.sample_rate or not self.stream.time_base:
            raise AudioError(context.name, UNKNOWN_FORMAT_CAUSE)
        validate_format(context.name, self.codec.sample_rate, self.codec.channels)
        self.codec.thread_count = 1
        self.time_base_seconds = float(self.stream.time_base)
        self.max_jitter = MAX_JITTER_SECONDS_BY_FORMAT.get(self.format, MAX_JITTER_SECONDS)
        self.origin = (container.start_time or 0) / av.time_base - start_time  # the timestamp that is time 0
        self.start_time = self.end_time = start_time  # of the frames yielded so far
        self.position = 0  # byte offset of the latest packet
        self.is_truncated, self.is_chained = bitstreams.inspect_file_end(context, self.format)
        self.declared_seconds = self.get_declared_duration()
        context.set_declared_duration(self.declared_seconds)
        self.frame_grid: tuple[float, float] | None = None  # after a seek: one frame's start time and duration
        is_seekable = may_seek and not (self.is_chained or self.codec.name == "shorten" or self.format == "aac")
        self.is_seeking = is_seekable and context.start > MIN_SEEK_SECONDS.get(self.codec.name, PREROLL_SECONDS)

    def get_declared_duration(self) -> float:
        """Return the track's end time according to the header, or 0 if FFmpeg only estimated it."""
        stream, container = self.stream, self.container
        if container.duration_estimation_method != "stream" or self.is_chained or self.format == "avi":
            return 0
        if stream.duration:
            return stream.duration * self.time_base_seconds
        if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", "")):
            return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3]) - self.origin
        return (container.duration or 0) / av.time_base - self.origin if len(container.streams) == 1 else 0

    def read_frames(self) -> Iterator[av.AudioFrame]:
        """Yield contiguous frames from `self.start_time`, which is at or before the requested start."""
        if not self.is_seeking:
            yield from self.align_frames(self.compute_in_batches(self.decode_packets()))
        elif self.seek_to_preroll():
            yield from self.align_frames(self.skip_preroll(self.decode_packets()))

    def compute_in_batches[T](self, items: Iterable[T]) -> Iterable[T]:
        """Return `items`. MP3 has short packets, for which a stage is faster if its code stays in the CPU's cache."""
        is_whole_mp3 = self.format == "mp3" and not self.is_seeking and self.context.end == math.inf
        return chain.from_iterable(batched(items, MP3_BATCH_SIZE)) if is_whole_mp3 else items

    def align_frames(self, frames: Iterable[tuple[float, av.AudioFrame]]) -> Iterator[av.AudioFrame]:
        """Yield the frames of `decode_packets`, with silence in the gaps that lost packets or timestamps indicate."""
        has_video, is_first = bool(self.container.streams.video), True
        for lost_seconds, frame in frames:
            if frame.pts is not None and self.format not in UNTIMED_FORMATS:
                offset_seconds = frame.pts * self.time_base_seconds - self.origin - self.end_time
                starts_video = is_first and has_video and self.frame_grid is None
                if (0 if starts_video else self.max_jitter) < offset_seconds <= MAX_GAP_SECONDS:
                    lost_seconds = offset_seconds
                elif has_video and -2 * MAX_JITTER_SECONDS < offset_seconds < -MAX_JITTER_SECONDS:
                    continue  # the audio clock runs fast and has drifted from the video
                elif abs(offset_seconds) > MAX_JITTER_SECONDS:
                    self.origin += offset_seconds  # a discontinuity between concatenated recordings
            if lost_seconds:
                if not is_first:
                    self.context.notes.add(DAMAGE_NOTE)
                sample_count = round(min(lost_seconds, MAX_GAP_SECONDS) * frame.sample_rate)
                yield from _generate_silence(sample_count, frame)
                self.end_time += sample_count / frame.sample_rate
            yield frame
            self.end_time, is_first = self.end_time + frame.samples / frame.sample_rate, False
            if self.end_time >= self.context.end:
                return

    def seek_to_preroll(self) -> bool:
        """Seek to `PREROLL_SECONDS` before the requested start. Return whether that succeeded.

        A complete decode counts samples, and a codec delay (WMA, Opus) offsets that count from the timestamps.
        The track's first frames are decoded to measure the offset, so that a span matches the complete decode.
        """
        reference, frame_count = None, 0
        for frame in self.align_frames(self.decode_packets()):
            if frame.pts is not None:
                reference, frame_count = (frame.pts, self.end_time, frame), frame_count + 1
                if frame_count == CALIBRATION_FRAME_COUNT or frame.samples > frame.sample_rate // 4:
                    break
        self.end_time = 0.0
        if reference is None:
            return False
        timestamp, time, frame = reference
        self.frame_grid = time, frame.samples / frame.sample_rate
        if self.format in ("ac3", "eac3") and frame.duration:  # the timestamps are sums of truncated durations
            self.time_base_seconds = self.frame_grid[1] / frame.duration
        self.origin = timestamp * self.time_base_seconds - time
        target_timestamp = (self.origin + self.context.start - PREROLL_SECONDS) / self.time_base_seconds
        try:
            if self.format in ("mpeg", "mpegts") and not self.has_increasing_timestamps():
                return False
            self.container.seek(round(target_timestamp), stream=self.stream)
        except av.FFmpegError:
            return False
        return True

    def has_increasing_timestamps(self) -> bool:
        """Sample the timestamps at geometrically spaced byte offsets, to detect concatenated MPEG streams.

        Their timestamps restart, so FFmpeg's binary search could find the requested time in the wrong part.
        """
        offset, previous_timestamp = self.position, -math.inf
        while (offset := round(PROBE_OFFSET_RATIO * offset) + MIN_PROBE_STEP_BYTES) < self.context.size:
            self.container.seek(offset, unsupported_byte_offset=True)
            timestamps = (packet.pts for packet in self.container.demux(self.stream) if packet.pts is not None)
            if (timestamp := next(timestamps, math.inf)) < previous_timestamp:
                return False
            previous_timestamp = timestamp
        return True

    def skip_preroll(self, frames: Iterator[tuple[float, av.AudioFrame]]) -> Iterator[tuple[float, av.AudioFrame]]:
        """Drop the `frames` that end before the requested start, and set the clock from the latest timestamp.

        The first timestamps after a seek can be off by a frame, as in MPEG program streams.
        """
        time = None
        for lost_seconds, frame in frames:
            if frame.pts is not None and (time is None or self.format not in UNTIMED_FORMATS):
                frame_time = self.snap_to_frame_grid(frame.pts * self.time_base_seconds - self.origin)
                if time is not None and frame_time < time - MAX_JITTER_SECONDS:
                    return  # a discontinuity: `decode` restarts without seeking
                time = frame_time
            elif time is not None:
                time += lost_seconds
            if time is None:
                continue
            if time + frame.samples / frame.sample_rate > self.context.start:
                self.start_time = self.end_time = min(time, self.context.start)
                yield time - self.start_time, frame
                yield from frames
                return
            time += frame.samples / frame.sample_rate

    def snap_to_frame_grid(self, time: float) -> float:
        """Undo the rounding of `time` by a container whose time base is coarser than a sample."""
        if self.frame_grid is None or self.time_base_seconds * self.codec.sample_rate <= 1:
            return time
        grid_start, frame_seconds = self.frame_grid
        error = math.remainder(time - grid_start, frame_seconds)
        return time - error if abs(error) < MAX_ROUNDING_SECONDS else time

    def decode_packets(self) -> Iterator[tuple[float, av.AudioFrame]]:
        """Yield decoded frames, each with the seconds of audio lost immediately before it."""
        if self.format in ("mp3", "aac"):
            packets = bitstreams.resynchronize_packets(self.demux_packets(), self.time_base_seconds, self.context)
        else:
            packets = ((0.0, packet) for packet in self.demux_packets())
        lost_seconds = 0.0
        for skipped_seconds, packet in self.compute_in_batches(packets):
            lost_seconds += skipped_seconds
            try:
                frames = self.codec.decode(packet)
            except av.FFmpegError:
                lost_seconds += max(packet.duration or 0, 0) * self.time_base_seconds
                continue
            for frame in frames:
                yield lost_seconds, frame
                lost_seconds = 0.0
        self.is_truncated |= lost_seconds > 0

    def demux_packets(self) -> Iterator[av.Packet]:
        failure_count = 0
        while failure_count < MAX_DEMUX_RETRIES:
            try:
                for packet in self.container.demux(self.stream):
                    failure_count, self.position = 0, packet.pos or self.position
                    self.is_truncated |= packet.is_corrupt and self.format in ("avi", "caf", "flv")  # a short read
                    yield packet
                self.is_truncated |= self.format == "mp3" and bitstreams.is_mp3_frame_truncated(
                    self.context, self.position
                )
                return
            except av.FFmpegError:
                failure_count += 1
                if self.is_chained:
                    return
        self.is_truncated = True


def _generate_silence(sample_count: int, template: av.AudioFrame) -> Iterator[av.AudioFrame]:
    for sample_offset in range(0, sample_count, BLOCK_FRAME_COUNT):
        frame = av.AudioFrame("flt", template.layout, min(BLOCK_FRAME_COUNT, sample_count - sample_offset))
        frame.sample_rate = template.sample_rate
        frame.planes[0].update(bytes(frame.planes[0].buffer_size))
        yield frame


def _merge_frames(frames: Iterable[av.AudioFrame]) -> Iterator[Block]:
    """Merge a codec's short frames into blocks, splitting where the sample format changes."""
    for _, same_format_frames in groupby(frames, lambda f: (f.sample_rate, f.format.name, f.layout.name)):
        queue = av.AudioFifo()
        for frame in same_format_frames:
            frame.pts = None  # otherwise the queue validates it
            queue.write(frame)
            if queue.samples >= BLOCK_FRAME_COUNT:
                yield from _drain_queue(queue)
        yield from _drain_queue(queue)


def _drain_queue(queue: av.AudioFifo) -> Iterator[Block]:
    if (frame := queue.read()) is not None:
        samples = frame.to_ndarray()
        samples = samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)
        yield Block(samples, frame.sample_rate)
