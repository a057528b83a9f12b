"""One decision per speaker, as an aligned table, CSV, TSV, JSON or Kaldi's spk2gender."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gender_torch import LABELS
from gender_torch.escaping import escape_token, escape_unprintable
from gender_torch.formats.predictions import format_probability, get_label_width
from gender_torch.formats.records import Record
from gender_torch.formats.tables import TableFormatter
from gender_torch.inference.results import ERROR, NO_SPEECH, PROBABILITY_DECIMALS, AnyPrediction, Prediction

PROBABILITY_RESOLUTION = 10**-PROBABILITY_DECIMALS  # keeps the log odds of 0 and 1 finite
PATH_SEPARATOR = "; "

logger = logging.getLogger(__name__)


class SpeakerPrediction(NamedTuple):
    speaker: str
    label: str
    probability: float | None  # of `female` if the model's labels are the two genders, and otherwise of `label`
    count: int  # type: ignore[assignment]  # recordings with speech
    disagreeing: list[str]  # the recordings with another label


def pool_by_speaker(records: Iterable[Record]) -> list[SpeakerPrediction]:
    """Return one prediction per speaker of `records`, sorted by name. A recording without a speaker is its own."""
    predictions_by_speaker: dict[str, list[AnyPrediction]] = {}
    for record in records:
        speaker = record.utterance.speaker or record.prediction.path
        predictions_by_speaker.setdefault(speaker, []).append(record.prediction)
    return [_pool_predictions(speaker, predictions_by_speaker[speaker]) for speaker in sorted(predictions_by_speaker)]


def _pool_predictions(speaker: str, predictions: Sequence[AnyPrediction]) -> SpeakerPrediction:
    votes = [(each.label, probability) for each in predictions if (probability := each[2]) is not None]
    if not votes:
        return SpeakerPrediction(speaker, ERROR if all(each.failed for each in predictions) else NO_SPEECH, None, 0, [])
    label, probability = (_average_log_odds if isinstance(predictions[0], Prediction) else _sum_votes)(votes)
    disagreeing = [each.path for each in predictions if each[2] is not None and each.label != label]
    return SpeakerPrediction(speaker, label, round(probability, PROBABILITY_DECIMALS), len(votes), disagreeing)


def _average_log_odds(votes: Sequence[tuple[str, float]]) -> tuple[str, float]:
    """Return the gender and `p_female` at the mean log odds of `votes`, each a label and its `p_female`."""
    odds = ((p_female + PROBABILITY_RESOLUTION) / (1 - p_female + PROBABILITY_RESOLUTION) for _, p_female in votes)
    mean_log_odds = math.fsum(map(math.log, odds)) / len(votes)
    return LABELS[mean_log_odds < 0], 1 / (1 + math.exp(-mean_log_odds))


def _sum_votes(votes: Sequence[tuple[str, float]]) -> tuple[str, float]:
    """Return the label of `votes` with the largest sum of probabilities, and that sum divided by the vote count."""
    sums: defaultdict[str, float] = defaultdict(float)
    for label, probability in sorted(votes):  # so that the order of the recordings does not break ties
        sums[label] += probability
    label = max(sums, key=sums.__getitem__)
    return label, sums[label] / len(votes)


def format_speakers(
    output_format: str, speakers: Sequence[SpeakerPrediction], prediction_type: type[AnyPrediction]
) -> Iterator[str]:
    """Yield the lines of `speakers` as a `table`, `csv`, `tsv`, `json` or `spk2gender`.

    `prediction_type` is that of the pooled predictions, and names the probability column.
    """
    probability_heading = prediction_type._fields[2]
    if output_format == "spk2gender":
        for token, label in sorted((escape_token(speaker.speaker), speaker.label) for speaker in speakers):
            if label in LABELS:
                yield f"{token} {label[0]}\n"
            else:
                logger.warning("%s: omitted, because no speech was detected", token)
    elif output_format == "table":
        label_width = get_label_width(speaker.label for speaker in speakers)
        yield f"{'label':{label_width}}  {probability_heading}  count  speaker\n"
        for name, label, probability, count, disagreeing in speakers:
            description = f"{name}  (disagreeing: {PATH_SEPARATOR.join(disagreeing)})" if disagreeing else name
            numbers = f"{format_probability(probability):>{len(probability_heading)}}  {count:5}"
            yield f"{escape_unprintable(label):{label_width}}  {numbers}  {escape_unprintable(description)}\n"
    else:
        headings = ["speaker", "label", probability_heading, "count", "disagreeing"]
        rows = (x if output_format == "json" else [*x[:-1], PATH_SEPARATOR.join(x.disagreeing)] for x in speakers)
        yield from TableFormatter(output_format, headings, starts_with_path=False).format_rows(rows)
