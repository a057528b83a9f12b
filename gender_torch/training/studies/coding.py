"""`experiment=ica_coding`: the rate and distortion of transform codecs on speakers who were not trained on."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from gender_torch import LABELS, concurrency
from gender_torch.errors import InputError
from gender_torch.evaluation import coding
from gender_torch.ica import Infomax, measures
from gender_torch.ica.coding import TransformCodec
from gender_torch.ica.segments import sample_stratified_rows
from gender_torch.reports import studies
from gender_torch.reports.tensorboard import log_waveforms
from gender_torch.training.studies.config import CodingStudyConfig
from gender_torch.training.studies.run import (
    MAX_ENROLLMENT_SECONDS,
    MAX_TEST_SECONDS,
    StudyRun,
    group_by_speaker,
    split_recordings,
)
from gender_torch.training.trainers.ica import AUDIO_EXAMPLE_SECONDS

POOLED_LABEL = "pooled"
SHARED_SEGMENT_COUNT, SPEAKER_SEGMENT_COUNT = 32_768, 8192  # on which entropy models are fitted
AUDIO_BITS_PER_SAMPLE = 1


class Speaker(NamedTuple):
    name: str
    gender: str
    enrollment: list[Tensor]  # waveforms
    test: Tensor  # consecutive segments (segment_count, size)


class Transform:
    """`basis` (size, size), with a codec for each step whose entropy models are fitted to part of `sample`."""

    def __init__(self, basis: Tensor, sample: Tensor, segment_count: int) -> None:
        self.basis, self.segments = basis, sample[:: -(-len(sample) // segment_count)].cpu().contiguous()
        self.codecs = [self.fit_codec(step) for step in coding.QUANTIZER_STEPS]

    def fit_codec(self, step: float) -> TransformCodec:
        return TransformCodec(self.basis, step).fit(self.segments)


def run_coding_study(run: StudyRun, study: CodingStudyConfig) -> None:
    """Learn the bases from the training split of `run`, and code the speakers of its test split."""
    config, group = run.config, run.context.group
    if config.gender != "both":
        raise InputError(f"experiment=ica_coding compares the genders' bases, so gender={config.gender} must be both")
    speakers = _read_test_speakers(run, study.speakers)
    speaker_diagnostics, run.reader.diagnostics, stages = run.reader.diagnostics, [], {}
    for label in (*LABELS, POOLED_LABEL):
        utterances = [utterance for utterance in run.splits.train if label in (utterance.gender, POOLED_LABEL)]
        waveforms = run.reader.read_waveforms(group.get_shard(utterances), f"{label}: reading")
        stages[label] = run.build_stage(waveforms, label)
    run.reader.diagnostics = speaker_diagnostics + group.gather_lists(run.reader.diagnostics)
    bases = {label: stage.learn_basis() for label, stage in stages.items()}
    if not group.is_primary:
        return

    pooled = stages[POOLED_LABEL]
    inputs = {"dct": (measures.build_cosine_basis(pooled.model.dim), pooled), "pca": (pooled.pca.basis, pooled)}
    inputs |= {label: (stage.model.basis, stage) for label, stage in stages.items()}
    transforms = concurrency.ordered_map(
        lambda pair: Transform(pair[0], pair[1].sample, SHARED_SEGMENT_COUNT), inputs.values()
    )
    shared = dict(zip(inputs, transforms, strict=True))
    examples = {speaker.gender: speaker for speaker in reversed(speakers)}

    def code_speaker(speaker: Speaker) -> tuple[dict[str, coding.Curve], dict[str, Tensor]]:
        sample = sample_stratified_rows(pool := run.build_pool(speaker.enrollment))
        try:
            speaker_pca = Infomax(sample.shape[1]).start(sample)
        except InputError as error:
            raise InputError(f"speaker {speaker.name}: {error}") from error
        speaker_ica = run.adapt_basis(bases[speaker.gender], pool, study.adaptation_steps)
        transforms = {
            "dct": shared["dct"],
            "pca": shared["pca"],
            "ica_pooled": shared[POOLED_LABEL],
            "ica_matched": shared[speaker.gender],
            "ica_mismatched": shared[LABELS[1 - LABELS.index(speaker.gender)]],
            "pca_speaker": Transform(speaker_pca.basis, sample, SPEAKER_SEGMENT_COUNT),
            "ica_speaker": Transform(speaker_ica.basis, sample, SPEAKER_SEGMENT_COUNT),
        }
        curves = {name: coding.measure_curve(item.codecs, speaker.test) for name, item in transforms.items()}
        is_example = speaker is examples[speaker.gender]
        return curves, _code_example(speaker, transforms, curves, run.basis_config.sample_rate) if is_example else {}

    speaker_curves = []
    with run.context.create_progress_bar("coding", len(speakers), "speaker") as progress_bar:
        for curves, example in concurrency.ordered_map(code_speaker, speakers):
            speaker_curves.append(curves)
            if example:
                log_waveforms(run.context.writer, example, run.basis_config.preemphasis, run.basis_config.sample_rate)
            progress_bar.update()
    run.add_note(_describe_data(run, speakers, pooled.seconds))
    results = coding.compare_transforms(speaker_curves)
    metrics = coding.build_metrics(
        results, {s.name: curves for s, curves in zip(speakers, speaker_curves, strict=True)}
    )
    run.write_outputs(bases, metrics, studies.plot_rate_distortion(results), studies.summarize_coding(results))


def _read_test_speakers(run: StudyRun, max_count: int) -> list[Speaker]:
    """Return up to `max_count` evenly spaced speakers of each gender from the test split, who have no training data."""
    training_speakers, size = {utterance.speaker_key for utterance in run.splits.train}, run.basis_config.size
    speakers, unused_names = [], []
    for gender in LABELS:
        groups = group_by_speaker(utterance for utterance in run.splits.test if utterance.gender == gender)
        names = [name for name, utterances in groups.items() if name not in training_speakers and len(utterances) > 1]
        count = min(max_count, len(names))
        for name in (names[index * len(names) // count] for index in range(count)):
            enrollment_utterances, test_utterances = split_recordings(groups[name])
            enrollment = run.read_clips(enrollment_utterances, MAX_ENROLLMENT_SECONDS)
            samples = run.build_pool(run.read_clips(test_utterances, MAX_TEST_SECONDS)).samples
            if len(samples) >= size and run.can_adapt(enrollment):
                speakers.append(Speaker(name, gender, enrollment, samples.unfold(0, size, size)))
            else:
                unused_names.append(name)
    if not speakers:
        raise InputError(
            f"{run.corpus.path}: experiment=ica_coding needs a speaker with two or more usable recordings in the test "
            "split and none in the training split; give speaker IDs, and a test split or data.test_fraction"
        )
    run.note_unused_speakers(unused_names)
    return speakers


def _code_example(
    speaker: Speaker, transforms: dict[str, Transform], curves: dict[str, coding.Curve], sample_rate: int
) -> dict[str, Tensor]:
    """Return the start of the test speech of `speaker` by TensorBoard tag, coded by each transform at the same rate."""
    segments = speaker.test[: -(-AUDIO_EXAMPLE_SECONDS * sample_rate // speaker.test.shape[1])]
    codecs = (
        (name, item.fit_codec(curves[name].find_step(AUDIO_BITS_PER_SAMPLE))) for name, item in transforms.items()
    )
    coded = ((name, codec.code_segments(segments).reconstruction) for name, codec in codecs)
    return {f"coding_{speaker.gender}/{name}": torch.flatten(x) for name, x in chain([("original", segments)], coded)}


def _describe_data(run: StudyRun, speakers: Sequence[Speaker], training_seconds: float) -> str:
    sample_rate = run.basis_config.sample_rate
    counts = " and ".join(f"{sum(speaker.gender == label for speaker in speakers)} {label}" for label in LABELS)
    test_seconds = sum(speaker.test.numel() for speaker in speakers) / sample_rate
    enrollment_seconds = sum(len(clip) for speaker in speakers for clip in speaker.enrollment) / sample_rate
    return (
        f"Trained on {training_seconds:.0f} s of {len(group_by_speaker(run.splits.train))} speakers. Coded "
        f"{test_seconds:.0f} s of {counts} other speakers, whose own bases are from {enrollment_seconds:.0f} s of "
        "their other recordings."
    )
