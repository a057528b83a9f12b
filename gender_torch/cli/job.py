"""The loop of `predict` and `segment`: list the recordings, reuse or compute their results, and keep their order."""

import argparse
import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from gender_torch import __version__, files
from gender_torch.cli.inputs import ListingOptions, RecordingLister, load_model, read_path_batches
from gender_torch.cli.journal import Journal, Lookup, build_shard_path, open_journal
from gender_torch.cli.outputs import log_prediction_message
from gender_torch.cli.protection import protect_inputs
from gender_torch.corpora import Utterance
from gender_torch.errors import InputError
from gender_torch.formats.records import Record
from gender_torch.inference.recognizer import Recognizer
from gender_torch.inference.results import TurnBatch, get_result_types
from gender_torch.inference.sources import Recording
from gender_torch.logs import show_progress
from gender_torch.models.serialization import compute_model_checksum

logger = logging.getLogger(__name__)


class Job:
    """Applies `model` to this shard of `options.sources`, through `journal` if there is one.

    `turn_options` are `min_turn` and `min_pause`. If there are none, turns are not kept.
    """

    def __init__(
        self, model: Recognizer, options: argparse.Namespace, journal: Journal | None, turn_options: dict[str, float]
    ) -> None:
        self._model, self._options, self._journal, self._turn_options = model, options, journal, turn_options
        self.success_count = self.failure_count = 0
        self.labels, self.result_types = model.labels, get_result_types(model.labels)
        self.has_detector, self.has_kinds = model.classifier.detector is not None, model.classifier.kind_count > 0
        self._expects_saved_results = options.merges_shards

    def process_sources(
        self, listing: ListingOptions, on_listed: Callable[[Utterance], object] | None = None
    ) -> Iterator[TurnBatch | Record]:
        """Yield, for each recording in source order, its turns as they become final and then its record.

        `on_listed` receives the utterances of all shards. The iterator ends with `InputError` if the output file
        must stay unchanged: no recording succeeded, or results of the resumed job would be lost.
        """
        options = self._options
        lister = RecordingLister(options, listing)
        for batch_index, paths in enumerate(read_path_batches(options.sources)):
            if self._journal and os.path.isfile(options.output):
                if batch_index:  # from standard input, so `check_outputs` has not seen them
                    protect_inputs([options.output], paths)
                if not self._journal.has_predecessor:  # if the output is a listed file, fail before the work
                    preview = RecordingLister(options, listing._replace(is_preview=True, is_column_required=False))
                    deque(preview.list_recordings(paths), maxlen=0)
            for event in self._process_recordings(lister.list_recordings(paths), on_listed):
                if isinstance(event, Record):
                    self.failure_count += event.failed
                    self.success_count += not event.failed
                yield event
        if not lister.recording_count:
            raise InputError("standard input: no paths")
        if self._journal:
            # Failures do not withhold a saved shard, because merging needs every shard.
            has_only_failures = self.failure_count and not options.saves_shard
            if not self.success_count and (has_only_failures or not lister.has_existing_path):
                raise InputError(f"{options.output}: not written, because no recording could be processed")
            self._journal.check_all_listed()

    def _process_recordings(
        self, recordings: Iterable[tuple[Recording, bool]], on_listed: Callable[[Utterance], object] | None
    ) -> Iterator[TurnBatch | Record]:
        journal = self._journal
        queue: deque[tuple[Utterance, Lookup]] = deque()  # listed, and not yet yielded

        def select_unfinished() -> Iterator[Recording]:
            for recording, is_in_shard in recordings:
                utterance = recording.utterance
                if on_listed and recording.error is None:
                    on_listed(utterance)
                if is_in_shard:
                    lookup = journal.find_entry(utterance) if journal and recording.error is None else Lookup()
                    queue.append((utterance, lookup))
                    if lookup.offset is None:
                        yield recording
                elif journal:
                    journal.mark_listed(utterance)

        def replay_finished() -> Iterator[TurnBatch | Record]:
            while journal and queue and (offset := queue[0][1].offset) is not None:
                record = journal.read_record(offset, queue.popleft()[0], self.result_types)
                yield from record.timelines
                yield record

        inference_options: dict[str, Any] = self._turn_options
        for event in self._model.stream_results(select_unfinished(), **inference_options):
            yield from replay_finished()
            if isinstance(event, TurnBatch):
                yield event
                continue
            utterance, lookup = queue.popleft()
            record = Record.from_result(event, utterance, keep_turns=bool(self._turn_options))
            if journal:
                journal.append_record(lookup, record)
            if self._expects_saved_results and not record.failed:
                self._expects_saved_results = False
                logger.warning(
                    "%s: is in no shard or has changed, so it is scored now, as are any others", utterance.name
                )
            yield record
        yield from replay_finished()


@contextmanager
def open_job(options: argparse.Namespace, turn_option_names: Sequence[str] = ()) -> Iterator[Job]:
    """Load the model, and open the journal of `options.output` unless that is a stream. Write outputs in the block.

    `turn_option_names` are the attributes of `options` that inference receives.
    """
    model, turn_options = load_model(options), {name: getattr(options, name) for name in turn_option_names}
    with ExitStack() as stack:
        journal = None
        if options.output and not files.is_stream(options.output):
            settings = {
                "command": options.command,
                "version": __version__,
                "--model": f"checksum {compute_model_checksum(model.classifier):08x}",
                "--channel": options.channel,
                "--track": options.track,
                "--shard": "{}/{}".format(*options.shard),
                **{f"--{name.replace('_', '-')}": value for name, value in turn_options.items()},
            }
            journal = stack.enter_context(open_journal(options, settings))
        yield Job(model, options, journal, turn_options)


def save_shard(options: argparse.Namespace, listing: ListingOptions, turn_option_names: Sequence[str] = ()) -> int:
    """Save the results of `options.shard` in `options.shard_directory`, and return the exit status.

    `listing` and `turn_option_names` must be those of the job that merges the shards.
    """
    options.output = build_shard_path(options)
    os.makedirs(options.shard_directory, exist_ok=True)
    files.check_writable(options.output)
    with open_job(options, turn_option_names) as job:
        for record in show_progress(event for event in job.process_sources(listing) if isinstance(event, Record)):
            log_prediction_message(record.prediction)
    return int(job.failure_count > 0)
