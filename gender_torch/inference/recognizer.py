"""The object that `gender_torch.load` returns."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gender_torch import audio, corpora
from gender_torch.errors import InputError
from gender_torch.files import Location
from gender_torch.inference.pipeline import Pipeline
from gender_torch.inference.results import AnyPrediction, AnyTurn, Result, TurnBatch
from gender_torch.inference.segmentation import DEFAULT_MIN_PAUSE_SECONDS, DEFAULT_MIN_TURN_SECONDS
from gender_torch.inference.sources import (
    EACH_CHANNEL,
    ChannelSelection,
    convert_to_array,
    is_single_source,
    resolve_sources,
)
from gender_torch.models.classifier import SequenceClassifier
from gender_torch.models.serialization import load_classifier
from gender_torch.tensors.device import select_device
from gender_torch.tensors.packing import remove_padding


class Recognizer(nn.Module):
    """Applies `classifier` to audio sources. A label says how a voice sounds relative to the training labels.

    With `is_device_automatic`, `classifier` stays on the CPU until the module is called or moved, and a job on
    sources starts CUDA only if it is long enough to gain by that.
    """

    def __init__(self, classifier: SequenceClassifier, is_device_automatic: bool = False) -> None:
        super().__init__()
        self.classifier, self._is_device_automatic = classifier, is_device_automatic
        self._open_jobs: list[object] = []  # a token for each iterator that is using `classifier`

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """`to`, `cpu` and `cuda` call this, and select the device explicitly."""
        self._is_device_automatic = False
        return super()._apply(*arguments, **options)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.classifier.labels

    @property
    def sample_rate(self) -> int:
        return self.classifier.sample_rate

    @property
    def device(self) -> torch.device:
        """The device of the scores that calling the module returns."""
        return select_device(None) if self._is_device_automatic else self.classifier.device

    def forward(self, samples: Tensor, lengths: Tensor | None = None, sample_rate: int | None = None) -> Tensor:
        """Map padded `samples` (batch, sample_count), with `lengths` (batch,), to log scores (batch, class_count).

        `sample_rate` is that of `samples`, and is required. Unless they are floats at the model's rate, they are
        converted on the CPU, which has no gradient. The speech detector is not applied.
        """
        if sample_rate is None:
            raise InputError("sample_rate is required: call model(samples, lengths, sample_rate)")
        device = self.device
        if self._is_device_automatic and not self._open_jobs:
            self.to(device)
        if sample_rate == self.sample_rate and samples.is_floating_point():
            return self.classifier(samples.to(self.classifier.device, torch.float32), lengths).to(device)
        if samples.requires_grad:
            raise InputError(f"samples that require a gradient must be at {self.sample_rate} Hz, got {sample_rate} Hz")
        clips = [
            torch.from_numpy(audio.from_array(convert_to_array(clip), sample_rate, self.sample_rate).samples)
            for clip in remove_padding(samples.cpu(), lengths)
        ]
        resampled = nn.utils.rnn.pad_sequence(clips, batch_first=True).to(self.classifier.device)
        return self.classifier(resampled, torch.tensor([len(clip) for clip in clips])).to(device)

    def stream_results(
        self,
        sources: Iterable[Any],
        sample_rate: int | None = None,
        *,
        channel: ChannelSelection = None,
        track: int | None = None,
        jobs: int | None = None,
        min_turn: float = DEFAULT_MIN_TURN_SECONDS,
        min_pause: float = DEFAULT_MIN_PAUSE_SECONDS,
        number_clips: bool = False,
    ) -> Iterator[TurnBatch | Result]:
        """Lazily yield for each recording of `sources`, in order, its turns as they become final, then its result.

        `sample_rate` is that of the sources that are arrays. `channel` and `track` select the audio, counting from 0;
        `channel="each"` makes every channel a recording. `jobs` is the number of threads. `min_turn` and `min_pause`
        are the shortest turn and pause, in seconds. `number_clips` adds its index to the name of a source in memory.
        """
        recordings = resolve_sources(sources, sample_rate, self.sample_rate, channel, track, number_clips)
        self._open_jobs.append(token := object())
        try:
            pipeline = Pipeline(self.classifier, min_turn, min_pause, jobs, self._is_device_automatic)
            yield from pipeline.process_recordings(recordings)
        finally:
            self._open_jobs.remove(token)

    def run_inference(self, sources: Iterable[Any], sample_rate: int | None = None, **options: Any) -> Iterator[Result]:
        """Lazily yield the `Result` of each recording. The arguments are those of `stream_results`."""
        return (item for item in self.stream_results(sources, sample_rate, **options) if isinstance(item, Result))

    def predict(self, source: Any, sample_rate: int | None = None, **options: Any) -> Any:
        """Return the `Prediction` for `source`: a path, a file's bytes, a binary file, or samples at `sample_rate`.

        Samples may also be given as `{"array": ..., "sampling_rate": ...}`. A directory, corpus, manifest or list of
        sources gives a list, as does `channel="each"`, and any other iterable a lazy iterator. An unreadable
        recording has the label `error`. `options` are those of `stream_results`.
        """
        is_single = is_single_source(source)
        results = self.run_inference([source] if is_single else source, sample_rate, **options)
        predictions: Iterable[AnyPrediction] = (result.prediction for result in results)
        if not is_single:
            return list(predictions) if isinstance(source, Sequence) else predictions
        is_collection = isinstance(source, str | os.PathLike) and corpora.is_collection(source)
        return list(predictions) if is_collection or options.get("channel") == EACH_CHANNEL else next(iter(predictions))

    def predict_batch(
        self, samples: Tensor, lengths: Tensor | None, sample_rate: int | Tensor, **options: Any
    ) -> list[AnyPrediction]:
        """Return what `predict` returns for each row of the padded `samples`, which may be on any device.

        `samples` is (batch, sample_count) or (batch, channel_count, sample_count). `lengths` (batch,) are sample
        counts, or None if no row is padded. `sample_rate` is one rate in Hz, or one for each row.
        """
        clips = remove_padding(torch.as_tensor(samples).cpu(), lengths, allow_channels=True)
        rates = np.asarray(convert_to_array(sample_rate))
        if rates.shape not in ((), (len(clips),)) or rates.dtype.kind not in "iuf":
            raise InputError(f"sample_rate must be one rate or {len(clips)} rates, got {sample_rate}")
        rates = np.broadcast_to(rates, len(clips))
        return self.predict(
            [{"array": clip, "sampling_rate": rate} for clip, rate in zip(clips, rates, strict=True)], **options
        )

    def iter_turns(self, source: Any, sample_rate: int | None = None, **options: Any) -> Iterator[AnyTurn]:
        """Lazily yield the turns of `segment`, which has the same arguments. Those of a pipe come before its end."""
        is_single = is_single_source(source)
        for item in self.stream_results(
            [source] if is_single else source, sample_rate, number_clips=not is_single, **options
        ):
            if isinstance(item, TurnBatch):
                yield from item.turns
            elif item.scores.failed:
                raise InputError(f"{item.prediction.path}: {item.prediction.message}")

    def segment(self, source: Any, sample_rate: int | None = None, **options: Any) -> list[AnyTurn]:
        """Return the turns that partition each recording of `source`. The arguments are those of `predict`.

        The `path` of a clip in memory has its index in `source`, as in `<samples 2>`. Raises `InputError` if a
        recording is unreadable.
        """
        return list(self.iter_turns(source, sample_rate, **options))


def load_recognizer(location: Location | None = None, device: str | torch.device | None = None) -> Recognizer:
    """Return the recognizer for `load_classifier(location)` on `device`. With None or `auto`, each job selects one."""
    if device is None or device == "auto":
        return Recognizer(load_classifier(location), is_device_automatic=True).eval()
    return Recognizer(load_classifier(location)).to(select_device(device)).eval()
