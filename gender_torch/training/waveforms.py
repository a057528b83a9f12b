"""Decoding the recordings from which ICA bases are learned."""

import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gender_torch import audio, concurrency, corpora
from gender_torch.corpora import Utterance
from gender_torch.diagnostics import Diagnostic, DiagnosticCode
from gender_torch.training.context import RunContext

logger = logging.getLogger(__name__)


class WaveformReader:
    """Decodes utterances at `sample_rate` on torch's threads, and collects their problems in `diagnostics`."""

    def __init__(self, sample_rate: int, context: RunContext) -> None:
        self.sample_rate, self.context = sample_rate, context
        self.diagnostics: list[Diagnostic] = []

    def read_waveforms(self, utterances: Sequence[Utterance], description: str) -> Iterator[Tensor]:
        """Yield what `iter_waveforms(utterances)` does, under a progress bar with `description`."""
        if utterances:
            with self.context.create_progress_bar(description, len(utterances), "file") as progress_bar:
                for samples in self.iter_waveforms(utterances):
                    yield samples
                    progress_bar.update()

    def iter_waveforms(self, utterances: Sequence[Utterance]) -> Iterator[Tensor]:
        """Yield the samples (sample_count,) of the usable `utterances`, in order."""
        for samples, diagnostics in concurrency.ordered_map(self._decode_utterance, utterances):
            self.diagnostics += diagnostics
            if samples is None:  # logged now, because it may explain an error before the report
                logger.info("Skipped %s: %s", diagnostics[-1].path, diagnostics[-1].message)
            else:
                yield samples

    def _decode_utterance(self, utterance: Utterance) -> tuple[Tensor | None, list[Diagnostic]]:
        name = utterance.name
        try:
            samples, _, note = corpora.read_utterance(utterance, self.sample_rate)
        except audio.AudioError as error:
            return None, [Diagnostic(DiagnosticCode.UNREADABLE, name, error.cause)]
        diagnostics = [Diagnostic(DiagnosticCode.DECODER_WARNING, name, f"{name}: {note}")] if note else []
        if (samples == samples[:1]).all():
            return None, [*diagnostics, Diagnostic(DiagnosticCode.DIGITAL_SILENCE, name, "digital silence")]
        return torch.from_numpy(samples), diagnostics
