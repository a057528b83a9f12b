"""`experiment=ica_speakers`: speaker identification by ICA likelihood, and by Gaussian mixtures on MFCCs.

Both methods adapt a background model to each speaker, and see the same samples in training and in testing.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor

from gender_torch import concurrency
from gender_torch.errors import InputError
from gender_torch.evaluation import identification
from gender_torch.features.cepstra import MFCC
from gender_torch.features.ica import Segments
from gender_torch.hmm import HMM, GaussianMixture
from gender_torch.models.bases import ICAEmission
from gender_torch.reports import studies
from gender_torch.training.studies.config import SpeakerStudyConfig
from gender_torch.training.studies.run import (
    MAX_ENROLLMENT_SECONDS,
    MAX_TEST_SECONDS,
    StudyRun,
    group_by_speaker,
    split_recordings,
)

MAX_SPEAKER_COUNT = 200  # every speaker's model scores every speaker's speech
SPEECH_RANGE_DB = 30  # a block further below a recording's loudest is a pause
PAUSE_BLOCK_SECONDS = 0.05
RELEVANCE_FRAME_COUNT = 16  # the weight of the background model in adaptation, per Gaussian

Scorer = Callable[[Tensor], Tensor]  # from a waveform to log-likelihoods (frame_count, speaker_count)


class Speaker(NamedTuple):
    name: str
    enrollment: list[Tensor]  # waveforms without pauses
    test: list[Tensor]


def remove_pauses(clip: Tensor, sample_rate: int) -> Tensor:
    """Return the blocks of `clip` (sample_count,), at `sample_rate`, within `SPEECH_RANGE_DB` of its loudest."""
    block_size = round(PAUSE_BLOCK_SECONDS * sample_rate)
    if len(clip) < block_size:
        return clip[:0]
    blocks = clip.unfold(0, block_size, block_size)
    powers = blocks.var(1)
    return blocks[powers > powers.max() * 10 ** (-SPEECH_RANGE_DB / 10)].flatten()


def run_speaker_study(run: StudyRun, study: SpeakerStudyConfig) -> None:
    """Enroll the speakers of the training split of `run`, and identify them in their held-out recordings."""
    if not study.durations:
        raise InputError("study.durations=[]: must list at least one duration")
    features, context = MFCC(run.basis_config.sample_rate), run.context
    speakers = _read_speakers(run, max(features.window, run.basis_config.size + 1))
    clips = [clip for speaker in speakers for clip in speaker.enrollment]
    background = run.build_stage(context.group.get_shard(clips), "background").learn_basis()
    if not context.group.is_primary:
        return

    bases, pools = {}, (run.build_pool(speaker.enrollment) for speaker in speakers)
    with context.create_progress_bar("enrolling", len(speakers), "speaker") as progress_bar:
        models = concurrency.ordered_map(lambda pool: run.adapt_basis(background, pool, study.adaptation_steps), pools)
        for speaker, model in zip(speakers, models, strict=True):
            bases[speaker.name] = model.requires_grad_(False)
            progress_bar.update()
    scorers = {
        "ica": _build_ica_scorer([ICAEmission(model) for model in bases.values()], features, run),
        "gmm": _train_gmm_scorer(speakers, features, study.mixtures, context.seed),
    }
    durations = sorted(set(study.durations))

    def count_speaker_errors(speaker_index: int) -> dict[str, list[tuple[int, int]]]:
        scores = {name: torch.cat(list(map(scorer, speakers[speaker_index].test))) for name, scorer in scorers.items()}
        frame_counts = [max(1, round(seconds * features.frame_rate)) for seconds in durations]
        return {
            name: [identification.count_errors(values, speaker_index, frame_count) for frame_count in frame_counts]
            for name, values in scores.items()
        }

    counts = []
    with context.create_progress_bar("identifying", len(speakers), "speaker") as progress_bar:
        for speaker_counts in concurrency.ordered_map(count_speaker_errors, range(len(speakers))):
            counts.append(speaker_counts)
            progress_bar.update()
    results = {
        name: [
            identification.summarize_errors(seconds, [speaker_counts[name][index] for speaker_counts in counts])
            for index, seconds in enumerate(durations)
        ]
        for name in scorers
    }
    test_clips = [clip for speaker in speakers for clip in speaker.test]
    seconds = [sum(map(len, part)) / features.sample_rate / len(speakers) for part in (clips, test_clips)]
    run.add_note(
        f"{len(speakers)} speakers, with a mean of {seconds[0]:.1f} s of enrollment speech and {seconds[1]:.1f} s of "
        "test speech from other recordings."
    )
    metrics, summary = identification.build_metrics(results, len(speakers)), studies.summarize_identification(results)
    run.write_outputs(bases, metrics, studies.plot_identification(results, len(speakers)), summary)


def _read_speakers(run: StudyRun, min_sample_count: int) -> list[Speaker]:
    """Return the training speakers. Each is tested on its recordings in the test split, or else on some of the rest."""
    training_groups, test_groups = group_by_speaker(run.splits.train), group_by_speaker(run.splits.test)
    recordings = {
        name: (utterances, test_groups[name]) if name in test_groups else split_recordings(utterances)
        for name, utterances in training_groups.items()
    }
    recordings = {name: parts for name, parts in recordings.items() if parts[1]}
    if len(recordings) > MAX_SPEAKER_COUNT:
        raise InputError(
            f"{run.corpus.path}: experiment=ica_speakers takes at most {MAX_SPEAKER_COUNT} speakers, got "
            f"{len(recordings)}; select some with data.speakers or data.where"
        )
    speakers = []
    with run.context.create_progress_bar("reading", len(recordings), "speaker") as progress_bar:
        for name, parts in recordings.items():
            speech = []
            for utterances, max_seconds in zip(parts, (MAX_ENROLLMENT_SECONDS, MAX_TEST_SECONDS), strict=True):
                clips = (
                    remove_pauses(x, run.basis_config.sample_rate) for x in run.read_clips(utterances, max_seconds)
                )
                speech.append([clip for clip in clips if len(clip) >= min_sample_count])
            if speech[1] and run.can_adapt(speech[0]):
                speakers.append(Speaker(name, *speech))
            progress_bar.update()
    if len(speakers) < 2:
        raise InputError(
            f"{run.corpus.path}: experiment=ica_speakers needs two or more speakers with speaker IDs and two or more "
            f"usable recordings each, got {len(speakers)}"
        )
    run.note_unused_speakers(sorted(training_groups.keys() - {speaker.name for speaker in speakers}))
    return speakers


def _build_ica_scorer(emissions: Sequence[ICAEmission], features: MFCC, run: StudyRun) -> Scorer:
    """Each segment's log-likelihood is added to the frame of `features` whose center is nearest to its own."""
    config, score_segments = run.basis_config, ICAEmission.stack(emissions)
    segments = Segments(config.sample_rate, size=config.size, hop=config.size, preemphasis=config.preemphasis)

    def score_clip(clip: Tensor) -> Tensor:
        scores, frame_count = score_segments(segments.packed([clip])[0])[..., 0].T, features.count_frames(len(clip))
        positions = ((torch.arange(len(scores)) + 0.5) * config.size - features.window / 2) / features.hop
        frame_indices = positions.round().long().clamp(0, frame_count - 1)
        return scores.new_zeros(frame_count, len(emissions)).index_add_(0, frame_indices, scores)

    return score_clip


def _train_gmm_scorer(speakers: Sequence[Speaker], features: MFCC, mixture_count: int, seed: int) -> Scorer:
    """Fit a background mixture by EM, and adapt it to each speaker by maximum a posteriori estimation."""
    sequences = [features.packed(speaker.enrollment)[0] for speaker in speakers]
    background = HMM(mixture := GaussianMixture(1, mixture_count, features.dim), graph="ergodic")
    background.fit(sequences, seed=seed)
    with torch.no_grad():
        statistics = [mixture.compute_statistics(frames, frames.new_ones(len(frames), 1)) for frames in sequences]
        prior = torch.stack(statistics).sum(0) * (RELEVANCE_FRAME_COUNT * mixture_count / sum(map(len, sequences)))
        mixtures = [deepcopy(mixture).requires_grad_(False) for _ in speakers]
        for adapted, speaker_statistics in zip(mixtures, statistics, strict=True):
            adapted.update_parameters(speaker_statistics + prior)

    def score_clip(clip: Tensor) -> Tensor:
        frames = features.packed([clip])[0]
        return torch.cat([adapted(frames) for adapted in mixtures], 1)

    return score_clip
