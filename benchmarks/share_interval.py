"""Measure how often the female share's interval covers the true share of spliced shows, or fit its parameters.

Each source corpus yields an archive of programmes. A programme has several shows with the same hosts and different
guests, so that errors are correlated within a group, as they are in a broadcast archive.
"""

import argparse
import csv
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gender_torch
from benchmarks.accuracy import FRAME_SIZE, find_speech_frames
from benchmarks.harness import SAMPLE_RATE, print_table, read_samples
from gender_torch import LABELS
from gender_torch.corpora import Utterance, read_corpus
from gender_torch.evaluation.speaking_time import INTERVAL_PARAMETERS, IntervalParameters, SpeakingTime
from gender_torch.inference.recognizer import Recognizer
from gender_torch.reports.report import format_percent

SHOWS_PER_PROGRAMME = 5
SPEECH_LEVEL = 0.05  # RMS
TARGET_COVERAGE = 0.95
PARAMETER_GRID = IntervalParameters(
    expected_error_weight=(0, 1, 2, 3, 4, 6, 8, 12),
    confusion_rate=(0.01, 0.02, 0.04, 0.06, 0.08, 0.1),
    variance_weight=(0.5, 1, 2, 4),
    boundary_seconds=(0.25, 0.5, 1, 2),
)

Speaker = Sequence[Utterance]


class Measurement(NamedTuple):
    """The true and measured speaking time of one show, or of several."""

    reference: SpeakingTime
    measured: SpeakingTime


class ShowKey(NamedTuple):
    corpus: str
    has_music: bool
    programme_index: int
    show_index: int


LEVELS = {"show": 4, "programme": 3, "archive": 2}  # the number of `ShowKey` fields that identify a unit


@cache
def read_normalized_clip(path: str) -> np.ndarray:
    """Return the audio at `path` without its leading and trailing silence, at `SPEECH_LEVEL`."""
    clip = read_samples(Utterance(path))
    frames = find_speech_frames(clip)
    clip = clip[frames.start * FRAME_SIZE : frames.stop * FRAME_SIZE]
    return clip * (SPEECH_LEVEL / clip.std())


def read_speakers(manifest_paths: Sequence[str], split: str) -> dict[str, list[Speaker]]:
    """Return the speakers of `split` in `manifest_paths`, by their `corpus` column, where it has both genders."""
    corpora = defaultdict(lambda: defaultdict(list))
    for path in manifest_paths:
        for utterance in read_corpus(path).utterances:
            if utterance.split == split:
                corpora[utterance.columns.get("corpus", path)][utterance.speaker_key].append(utterance)
    return {
        name: list(speakers.values())
        for name, speakers in corpora.items()
        if {utterances[0].gender for utterances in speakers.values()} == set(LABELS)
    }


def read_music_paths(manifest_path: Path, split: str) -> list[str]:
    """Return the paths whose `kind` is `music` in `split` of the CSV file at `manifest_path`."""
    with manifest_path.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if (row["kind"], row["split"]) == ("music", split)]
    return [str(manifest_path.parent / row["path"]) for row in rows]


def sample_speakers(speakers: Sequence[Speaker], count: int, generator: np.random.Generator) -> list[Speaker]:
    """Draw `count` of `speakers` with replacement, each gender being equally likely."""
    genders = np.array([speaker[0].gender for speaker in speakers])
    return [speakers[generator.choice(np.flatnonzero(genders == label))] for label in generator.choice(LABELS, count)]


def splice_show(
    speakers: Sequence[Speaker], music_paths: Sequence[str], seconds: float, generator: np.random.Generator
) -> tuple[np.ndarray, SpeakingTime]:
    """Return a show of at least `seconds` in which `speakers` take turns of 1 to 4 clips, and its true speaking time.

    With `music_paths`, 40 % of the turns have music 10 to 20 dB below the speech, and 20 % are followed by 3 to 15 s
    of music at the level of the speech.
    """

    def sample_silence(min_seconds: float, max_seconds: float) -> np.ndarray:
        return np.zeros(int(generator.uniform(min_seconds, max_seconds) * SAMPLE_RATE), np.float32)

    def sample_music(sample_count: int) -> np.ndarray:
        track = read_normalized_clip(music_paths[generator.integers(len(music_paths))])
        return np.resize(np.roll(track, generator.integers(len(track))), sample_count)

    parts, speech_seconds = [], dict.fromkeys(LABELS, 0.0)
    while sum(map(len, parts)) < seconds * SAMPLE_RATE:
        speaker = speakers[generator.integers(len(speakers))]
        utterances = [speaker[index] for index in generator.integers(len(speaker), size=generator.integers(1, 5))]
        pairs = [(sample_silence(0.1, 0.4), read_normalized_clip(utterance.path)) for utterance in utterances]
        turn = np.concatenate(list(itertools.chain(*pairs))[1:])
        speech_seconds[speaker[0].gender] += len(turn) / SAMPLE_RATE
        if music_paths and generator.random() < 0.4:
            turn += sample_music(len(turn)) * 10 ** (-generator.uniform(10, 20) / 20)
        parts += [turn, sample_silence(0.2, 2)]
        if music_paths and generator.random() < 0.2:
            parts.append(sample_music(int(generator.uniform(3, 15) * SAMPLE_RATE)))
    samples = np.concatenate(parts)
    noise_floor = generator.standard_normal(len(samples), np.float32) * (SPEECH_LEVEL / 100)
    return samples + noise_floor, SpeakingTime(*speech_seconds.values())


def measure_shows(
    model: Recognizer, corpora: dict[str, list[Speaker]], music_paths: Sequence[str], programme_count: int
) -> dict[ShowKey, Measurement]:
    """Segment with `model` the shows of `programme_count` programmes from each of `corpora`, with and without music."""
    generator, shows = np.random.default_rng(0), {}
    for corpus, has_music, programme_index in itertools.product(corpora, (False, True), range(programme_count)):
        hosts = sample_speakers(corpora[corpus], generator.integers(1, 3), generator)
        for show_index in range(SHOWS_PER_PROGRAMME):
            speakers = hosts + sample_speakers(corpora[corpus], generator.integers(1, 5), generator)
            seconds = 30 * 8 ** generator.random()
            samples, reference = splice_show(speakers, music_paths if has_music else [], seconds, generator)
            measured = SpeakingTime.from_turns(model.segment(samples, SAMPLE_RATE))
            shows[ShowKey(corpus, has_music, programme_index, show_index)] = Measurement(reference, measured)
    return shows


def aggregate_shows(shows: dict[ShowKey, Measurement], level: str, **selection: object) -> list[Measurement]:
    """Return the totals for each unit of `level`, over the `shows` whose keys have the field values of `selection`."""
    units = defaultdict(list)
    for key, measurement in shows.items():
        if selection.items() <= key._asdict().items():
            units[key[: LEVELS[level]]].append(measurement)
    return [Measurement(*(sum(times, SpeakingTime()) for times in zip(*unit, strict=True))) for unit in units.values()]


def compute_coverage(measurements: Sequence[Measurement], parameters: IntervalParameters) -> tuple[float, float]:
    """Return the fraction of `measurements` whose interval under `parameters` covers the truth, and the mean width."""
    lows, highs = np.array([measured.compute_interval(parameters) for _, measured in measurements]).T
    shares = np.array([reference.female_share for reference, _ in measurements])
    return ((lows <= shares) & (shares <= highs)).mean(), (highs - lows).mean()


def fit_parameters(shows: dict[ShowKey, Measurement]) -> IntervalParameters:
    """Return the grid point with the narrowest intervals that reach `TARGET_COVERAGE` on `shows` at each level."""
    subsets = [aggregate_shows(shows, level) for level in LEVELS]

    def compute_cost(parameters: IntervalParameters) -> tuple[float, float]:
        coverages, widths = zip(*(compute_coverage(subset, parameters) for subset in subsets), strict=True)
        return max(0, TARGET_COVERAGE - min(coverages)), sum(widths)

    return min(itertools.starmap(IntervalParameters, itertools.product(*PARAMETER_GRID)), key=compute_cost)


def format_coverage_rows(shows: dict[ShowKey, Measurement], parameters: IntervalParameters) -> Iterator[list[object]]:
    """Yield table rows of the coverage of `shows` under `parameters`: pooled by level and music, then by corpus."""
    selections = [(level, {"has_music": has_music}) for level in LEVELS for has_music in (False, True)]
    corpora = dict.fromkeys(key.corpus for key in shows)
    selections += [(level, {"corpus": corpus}) for level in ("show", "archive") for corpus in corpora]
    for level, selection in selections:
        measurements = aggregate_shows(shows, level, **selection)
        errors = [abs(measured.female_share - reference.female_share) for reference, measured in measurements]
        name = selection.get("corpus") or ("with music" if selection["has_music"] else "without music")
        fractions = (*compute_coverage(measurements, parameters), np.mean(errors))
        yield [level, name, len(measurements), *(format_percent(fraction, 1) for fraction in fractions)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.share_interval", description=__doc__)
    parser.add_argument("manifests", nargs="+", help="with the columns path, speaker, gender, corpus and split")
    parser.add_argument("--music", type=Path, required=True, metavar="CSV", help="with the columns path, kind, split")
    parser.add_argument("--fit", action="store_true", help="fit the parameters on the train split; default: test them")
    parser.add_argument("--programmes", type=int, default=6, metavar="N", help="per corpus and music condition")
    parser.add_argument("--exclude", nargs="+", default=[], metavar="CORPUS", help="values of the corpus column")
    parser.add_argument("--model", help="default: the packaged model")
    options = parser.parse_args()
    split = "train" if options.fit else "test"
    corpora, music_paths = read_speakers(options.manifests, split), read_music_paths(options.music, split)
    corpora = {name: speakers for name, speakers in corpora.items() if name not in options.exclude}
    shows = measure_shows(gender_torch.load(options.model), corpora, music_paths, options.programmes)
    parameters = fit_parameters(shows) if options.fit else INTERVAL_PARAMETERS
    columns = ["unit", "subset", "count", "coverage %", "mean width (points)", "mean absolute error (points)"]
    print_table(f"{parameters} on the {split} split", columns, format_coverage_rows(shows, parameters))


if __name__ == "__main__":
    main()
