"""What the writers receive for each recording, whether it was just computed or read from a journal."""

from typing import Any, NamedTuple, Self

from gender_torch.corpora import Utterance
from gender_torch.inference.results import AnyPrediction, Result, ResultTypes, TurnBatch


class Record(NamedTuple):
    utterance: Utterance
    prediction: AnyPrediction
    timelines: list[TurnBatch]  # all turns of the recording, or of each channel that has its own talker

    @classmethod
    def from_result(cls, result: Result, utterance: Utterance, *, keep_turns: bool) -> Self:
        """Build the record of `utterance` from its `result`. It has no timelines unless `keep_turns`."""
        parts = result.parts if keep_turns else ()
        timelines = [TurnBatch(part.scores.utterance, part.turns) for part in parts if part.turns]
        return cls(utterance, result.prediction, timelines)

    @classmethod
    def from_values(cls, values: list[Any], utterance: Utterance, types: ResultTypes) -> Self:
        """Invert `to_values`, taking the names from `utterance`. `types` are those of the model's results."""
        prediction_values, timeline_values = values
        timelines = []
        for channel, turn_values in timeline_values:
            name = (channel_utterance := utterance._replace(channel=channel)).name
            timelines.append(TurnBatch(channel_utterance, [types.turn(name, *each) for each in turn_values]))
        return cls(utterance, types.prediction(utterance.name, *prediction_values), timelines)

    def to_values(self) -> list[Any]:
        """Return, for JSON, the results without the names, which depend on how the path is spelled."""
        timelines = [(utterance.channel, [(*x[1:], x.kind) for x in turns]) for utterance, turns in self.timelines]
        return [self.prediction[1:], timelines]

    @property
    def failed(self) -> bool:
        return self.prediction.failed
