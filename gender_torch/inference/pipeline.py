"""Connects the stages, from `Recording`s to `Result`s."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby, islice
from operator import attrgetter

import numpy as np

from gender_torch.concurrency import ordered_map
from gender_torch.inference.batching import build_batches, build_scores, build_tasks, collect_scores
from gender_torch.inference.chunking import ChunkLayout, RecordingEnd, read_chunks
from gender_torch.inference.outputs import build_result, build_turns, merge_channel_results
from gender_torch.inference.results import RecordingScores, Result, TurnBatch
from gender_torch.inference.scheduling import BatchScheduler
from gender_torch.inference.segmentation import TurnSpan, count_final_steps, decode_turns
from gender_torch.inference.sources import Recording
from gender_torch.models.classifier import SequenceClassifier


class Pipeline:
    """One job of `classifier` on `worker_count` threads, by default torch's number.

    `min_turn` and `min_pause` are the shortest turn and pause, in seconds. `may_use_cuda` is as in `BatchScheduler`.
    """

    def __init__(
        self,
        classifier: SequenceClassifier,
        min_turn: float,
        min_pause: float,
        worker_count: int | None = None,
        may_use_cuda: bool = False,
    ) -> None:
        self.classifier, self.min_turn, self.min_pause = classifier, min_turn, min_pause
        self.layout = ChunkLayout.from_classifier(classifier)
        self.scheduler = BatchScheduler(classifier, self.layout, worker_count, may_use_cuda)

    def process_recordings(self, recordings: Iterable[Recording]) -> Iterator[TurnBatch | Result]:
        """Lazily yield the turns and then the result of each of `recordings`."""
        with closing(self.scheduler) as scheduler:
            for is_pipe, group in groupby(recordings, attrgetter("is_pipe")):
                if is_pipe:
                    for recording in group:
                        yield from self._process_pipe(recording)
                    continue
                tasks = build_tasks(group, Recording.estimate_byte_count, scheduler.get_task_size_multiplier)
                for results in ordered_map(self._process_task, tasks, scheduler.worker_count):
                    for result in results:
                        yield from _build_turn_batches(result)
                        yield result

    def _process_task(self, recordings: Sequence[Recording]) -> list[Result]:
        return self._separate_talkers(recordings, self._build_results(self._score_recordings(recordings)))

    def _process_pipe(self, recording: Recording) -> Iterator[TurnBatch | Result]:
        """Score one chunk at a time, and yield the turns before each pause at which decoding restarts."""
        classifier, utterance = self.classifier, recording.utterance
        min_pause = max(self.min_pause, classifier.config.segmentation.reset_pause_seconds)
        all_sums, pending_sums, final_step_count, final_seconds = [], [], 0, 0.0
        batches = ([chunk] for chunk in read_chunks([recording], self.layout))
        for chunk, step_sums in self.scheduler.score_batches(batches, may_read_ahead=False):
            all_sums.append(step_sums)
            pending_sums.append(step_sums)
            if chunk.end is None and not chunk.is_provisional:
                scores = build_scores(pending_sums, RecordingEnd(utterance, 0, None), self.layout)
                if step_count := count_final_steps(scores, min_pause):
                    spans = [span for span in self._decode_turns([scores])[0] if span.end <= step_count]
                    turns = build_turns(scores, spans, classifier.labels, classifier.calibration, final_step_count)
                    yield TurnBatch(utterance, turns)
                    pending_sums = [np.concatenate(pending_sums, 1)[:, step_count:]]
                    final_step_count, final_seconds = final_step_count + step_count, turns[-1].end
        assert chunk.end is not None
        scores = build_scores(all_sums, chunk.end, self.layout)
        (result,) = self._separate_talkers([recording], self._build_results([scores]))
        yield from _build_turn_batches(result, final_seconds)
        yield result

    def _separate_talkers(self, recordings: Sequence[Recording], results: list[Result]) -> list[Result]:
        """Replace the `results` of downmixed `recordings` whose channels carry different talkers."""
        channel_recordings = [
            recording.select_talker(talker)
            for recording, result in zip(recordings, results, strict=True)
            for talker in result.scores.talker_channels
        ]
        if not channel_recordings:
            return results
        channel_results = iter(self._build_results(self._score_recordings(channel_recordings)))
        labels, calibration = self.classifier.labels, self.classifier.calibration
        return [
            merge_channel_results(
                result, islice(channel_results, len(result.scores.talker_channels)), labels, calibration
            )
            for result in results
        ]

    def _score_recordings(self, recordings: Sequence[Recording]) -> list[RecordingScores]:
        chunks = read_chunks(recordings, self.layout, self.scheduler.has_idle_worker)
        batches = build_batches(chunks, self.scheduler.batch_sample_count)
        return list(collect_scores(self.scheduler.score_batches(batches), self.layout))

    def _decode_turns(self, all_scores: Sequence[RecordingScores]) -> list[list[TurnSpan]]:
        classifier = self.classifier
        logit_scale = classifier.calibration.scale / classifier.features.frame_rate
        return decode_turns(all_scores, classifier.config.segmentation, logit_scale, self.min_turn, self.min_pause)

    def _build_results(self, all_scores: Sequence[RecordingScores]) -> list[Result]:
        return [
            build_result(scores, spans, self.classifier.labels, self.classifier.calibration)
            for scores, spans in zip(all_scores, self._decode_turns(all_scores), strict=True)
        ]


def _build_turn_batches(result: Result, start_seconds: float = 0) -> Iterator[TurnBatch]:
    """Yield the turns of each part of `result`, cropped to begin at `start_seconds`."""
    for part in result.parts:
        turns = part.turns
        if start_seconds:
            turns = [turn._replace(start=max(turn.start, start_seconds)) for turn in turns if turn.end > start_seconds]
        if turns:
            yield TurnBatch(part.scores.utterance, turns)
