"""Detection of damaged, truncated and concatenated streams, which FFmpeg does not report."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice

import av

from gender_torch.audio.source import TAG_SIGNATURE, DecodeContext

MAX_OGG_PAGE_BYTES = 65_307
MP3_KILOBIT_RATES = (  # by the header's bit rate index: for MPEG-2 and 2.5, then for MPEG-1
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
)


def resynchronize_packets(
    packets: Iterable[av.Packet], time_base: float, context: DecodeContext
) -> Iterator[tuple[float, av.Packet]]:
    """Yield the valid packets of a raw MP3 or AAC stream, each with the seconds lost immediately before it.

    Damaged data and tags contain false sync words, which would decode as noise; a valid packet is adjacent to one
    of the same format. The time lost is estimated from the bytes skipped and the running mean bit rate.
    """
    expected_position, size, packet_count = 0, 0, 0
    for header_format, same_format_packets in groupby(packets, _get_header_format):
        pair = list(islice(same_format_packets, 2))
        if header_format is None or len(pair) < 2:
            continue
        for packet in chain(pair, same_format_packets):
            position, lost_seconds = packet.pos or 0, 0.0
            if (
                packet_count
                and position > expected_position
                and not TAG_SIGNATURE.match(context.read_at(expected_position, 8))
            ):
                lost_seconds = (
                    round((position - expected_position) * packet_count / size) * (packet.duration or 0) * time_base
                )
            expected_position, size, packet_count = position + packet.size, size + packet.size, packet_count + 1
            yield lost_seconds, packet


def _get_header_format(packet: av.Packet) -> tuple[int, int] | None:
    """Return the header's bits for version, layer and sample rate."""
    if packet.size < 4:
        return None
    header = memoryview(packet)
    return (header[1], header[2] & 0x0C) if header[0] == 0xFF else None


def is_mp3_frame_truncated(context: DecodeContext, position: int) -> bool:
    """Return whether the file ends inside the layer III frame at byte `position`."""
    sync, header_format, rate_bits = context.read_at(position, 3).ljust(3, b"\0")
    version, rate = header_format >> 3 & 3, (44100, 48000, 32000, 0)[rate_bits >> 2 & 3]
    if sync != 0xFF or header_format & 0xE6 != 0xE2 or not rate:
        return False
    return (
        position + (288_000 if version == 0 else 144_000) * MP3_KILOBIT_RATES[version == 3][rate_bits >> 4] // rate
        > context.size
    )


def inspect_file_end(context: DecodeContext, container: str) -> tuple[bool, bool]:
    """Return whether the file ends inside a packet or chunk, and whether it is a chain of Ogg streams."""
    size, is_truncated = context.size, False
    if container == "ogg":
        return inspect_ogg_end(context)
    if container == "mpegts":  # fixed-size packets: plain, with a timecode, or with error correction
        is_truncated = all(size % packet for packet in (188, 192, 204))
    elif container == "avi":  # a writer that cannot seek stores the maximum size
        is_truncated = size < 8 + int.from_bytes(context.read_at(4, 4), "little") < 2**32
    elif container == "flv":  # each tag is followed by its length
        length = int.from_bytes(context.read_at(size - 4, 4))
        is_truncated = length + 4 > size or int.from_bytes(context.read_at(size - 3 - length, 3)) + 11 != length
    return is_truncated, False


def inspect_ogg_end(context: DecodeContext) -> tuple[bool, bool]:
    """Return whether the last page is incomplete or lacks the end-of-stream flag, and whether the file is chained."""
    tail = context.read_at(max(0, context.size - MAX_OGG_PAGE_BYTES), MAX_OGG_PAGE_BYTES)
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < 27:
        return True, False
    body_offset = 27 + page[26]
    is_complete = bool(page[5] & 4) and len(page) >= body_offset + sum(page[27:body_offset])
    return not is_complete, page[14:18] not in context.read_at(0, 4096)


def find_next_ogg_link(context: DecodeContext, position: int) -> int | None:
    """Return the offset of the next chained stream, which is within two pages of the page at `position`."""
    offset = context.read_at(position + 1, 2 * MAX_OGG_PAGE_BYTES).find(b"OggS\0\x02")
    return position + 1 + offset if position and offset >= 0 else None
