"""Writes the formats that hold one recording per file, to one file or to a directory."""

import argparse
import logging
import os
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

from gender_torch import files
from gender_torch.cli.inputs import ListingOptions, RecordingLister, has_existing_path, read_path_batches
from gender_torch.cli.outputs import write_lines
from gender_torch.cli.protection import check_file_type, protect_inputs
from gender_torch.corpora import Utterance, is_collection
from gender_torch.errors import InputError
from gender_torch.formats.annotations import OutputNames, format_recording
from gender_torch.formats.records import Record
from gender_torch.inference.sources import Recording
from gender_torch.ownership import OutputDirectory

FILE_EXTENSIONS = {"textgrid": ".TextGrid", "audacity": ".txt", "ina": ".csv"}
CALL_CHANNELS = (0, 1)  # whether these get their own files is known only after decoding

logger = logging.getLogger(__name__)


class AnnotationFile:
    """The one file, or standard output, of `options`. The constructor rejects sources with several recordings."""

    def __init__(self, options: argparse.Namespace, listing: ListingOptions) -> None:
        self._options = options
        names = set()
        for recording, is_in_shard in _list_in_advance(options, listing):
            if is_in_shard and has_existing_path(recording):
                names.add(recording.utterance._replace(channel=None).name)
            if len(names) > 1:
                raise InputError(
                    f"the {options.format} format holds one recording; for several, pass a directory as --output"
                )

    def reserve_name(self, utterance: Utterance) -> None:
        """Do nothing: the user named the file."""

    def write_records(self, records: Iterable[Record], has_kinds: bool) -> None:
        """Write the timelines of `records`, which are the channels of the recording, as `format_recording` does."""
        if timelines := {each.utterance.channel: each for record in records for each in record.timelines}:
            write_lines(format_recording(self._options.format, [*timelines.values()], has_kinds), self._options.output)


class AnnotationDirectory:
    """The directory `options.output`, with a file per timeline, laid out like the source directories.

    The constructor raises `OverwriteError` if any of these files exists and may not be replaced.
    """

    def __init__(self, options: argparse.Namespace, listing: ListingOptions) -> None:
        self._format, self._directory = options.format, OutputDirectory(options.output, options.overwrite)
        collections = filter(is_collection, options.sources)
        self._names = OutputNames([path if os.path.isdir(path) else os.path.dirname(path) for path in collections])
        if os.listdir(options.output):
            self._check_existing_files(options, listing)

    def reserve_name(self, utterance: Utterance) -> None:
        """Reserve the file name of `utterance`, which may belong to another shard."""
        self._names.reserve_name(utterance)

    def write_records(self, records: Iterable[Record], has_kinds: bool) -> None:
        """Write each timeline of `records` as it arrives, as `format_recording` does."""
        for record in records:
            for timeline in record.timelines:
                utterance = timeline.utterance
                name = self._build_file_name(utterance)
                if self._names.reserve_name(utterance) is None:
                    logger.warning("%s: written as %s, because another file has its name", utterance.name, name)
                self._directory.write_file(name, "".join(format_recording(self._format, [timeline], has_kinds)))

    def _build_file_name(self, utterance: Utterance) -> str:
        if (name := self._names.reserve_name(utterance)) is None:
            name = f"{os.path.basename(utterance.path)}-{zlib.crc32(os.fsencode(utterance.path)):08x}"
        directory, stem = os.path.split(name + utterance.name.removeprefix(utterance.path))
        return os.path.join(directory, files.build_file_name(stem, FILE_EXTENSIONS[self._format]))

    def _check_existing_files(self, options: argparse.Namespace, listing: ListingOptions) -> None:
        input_paths, existing_paths = list(options.sources), []
        for recording, is_in_shard in _list_in_advance(options, listing):
            utterance = recording.utterance
            if recording.error is None:
                self.reserve_name(utterance)
            if is_in_shard and has_existing_path(recording):
                is_automatic = options.channel is None and utterance.channel is None
                for channel in (utterance.channel, *(CALL_CHANNELS if is_automatic else ())):
                    name = self._build_file_name(utterance._replace(channel=channel))
                    if os.path.lexists(path := os.path.join(options.output, name)):
                        self._directory.check_replaceable(name)
                        existing_paths.append(path)
        if options.overwrite and existing_paths:  # otherwise all are annotations that this command wrote
            for path in existing_paths:
                check_file_type(path)
                files.check_writable(path)
            protect_inputs(existing_paths, [*input_paths, *options.sources, *filter(None, [options.model])])
            for _ in _list_in_advance(options, listing):  # checks each table and recording against the outputs
                pass


def _list_in_advance(options: argparse.Namespace, listing: ListingOptions) -> Iterator[tuple[Recording, bool]]:
    """List the recordings before the job does. Standard input can be read only once, so its paths replace `-`."""
    options.sources = list(chain.from_iterable(read_path_batches(options.sources)))
    return RecordingLister(options, listing._replace(is_preview=True)).list_recordings(options.sources)
