"""Isolated digits of unseen speakers: word error, and training and scoring time beside hmmlearn.

    python -m benchmarks.digits MANIFEST

MANIFEST has the columns path and speaker, and optionally split. Its rows whose file name is like AudioMNIST's,
`DIGIT_SPEAKER_NUMBER`, are used.
"""

import argparse
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from hmmlearn.hmm import GMMHMM
from threadpoolctl import threadpool_limits
from torch import Tensor

from benchmarks.gaussians import get_parameters
from benchmarks.harness import format_ms, format_ratio, measure_seconds, print_table, read_samples, run_python
from gender_torch import corpora
from gender_torch.escaping import format_csv_row
from gender_torch.features.config import MFCCConfig
from gender_torch.hmm import HMM
from gender_torch.models.classifier import SequenceClassifier
from gender_torch.models.config import ClassifierConfig, GaussianHMMConfig
from gender_torch.models.factory import build_classifier
from gender_torch.tensors.packing import PackedSequences

PASS_COUNT = 5
HMMLEARN_MODES = ("scaling", "log")


def write_digit_manifest(corpus: str, path: Path) -> None:
    rows = [
        (os.path.abspath(utterance.path), utterance.speaker, utterance.split, match[1])
        for utterance in corpora.iter_utterances(corpus, speakers=True)
        if (match := re.fullmatch(r"(\d)_\d\d_\d+\.\w+", os.path.basename(utterance.path)))
    ]
    path.write_text("".join(map(format_csv_row, [("path", "speaker", "split", "word"), *rows])))


def benchmark_command(manifest: Path) -> None:
    directory = manifest.parent
    settings = [f"data.path={manifest}", "data.label=word", f"hydra.run.dir={directory}/run", f"cache.dir={directory}"]
    seconds = run_python("-m", "gender_torch", "train", "model=chmm", *settings).seconds
    metrics = json.loads((directory / "run" / "metrics.json").read_text())
    row = [metrics["count"], len(metrics["per_speaker"]), f"{100 * metrics['error']:.2f}", f"{seconds:.1f}"]
    heading = ["test recordings", "test speakers", "word error %", "seconds, imports included"]
    print_table("train model=chmm data.label=word", heading, [row])


def train_hmmlearn(hmm: HMM, clips: Sequence[Tensor], pass_count: int, mode: str) -> GMMHMM:
    """Run Baum-Welch from the parameters of `hmm`. `fit` would run k-means first, even with given parameters."""
    peer = GMMHMM(hmm.states, hmm.mixture.mixtures, implementation=mode)
    peer.transmat_, peer.startprob_, peer.weights_, peer.means_, peer.covars_ = (x.numpy() for x in get_parameters(hmm))
    peer._check()
    frames, lengths = torch.cat(list(clips)).double().numpy(), [len(clip) for clip in clips]
    for _ in range(pass_count):
        peer._do_mstep(peer._do_estep(frames, lengths)[0])
    return peer


def score_with_hmmlearn(peers: Sequence[GMMHMM], clips: Sequence[Tensor], mode: str) -> np.ndarray:
    peers = [deepcopy(peer).set_params(implementation=mode) for peer in peers]
    return np.array([[peer.score(frames) for peer in peers] for frames in (x.double().numpy() for x in clips)])


def train_hmms(model: SequenceClassifier, class_clips: Sequence[Sequence[Tensor]]) -> SequenceClassifier:
    model = deepcopy(model)
    for hmm, clips in zip(model.hmms, class_clips, strict=True):
        hmm.fit(clips, passes=PASS_COUNT, tolerance=0, initialize=False)
    return model


@torch.no_grad()
def score_clips(model: SequenceClassifier, clips: Sequence[Tensor]) -> np.ndarray:
    values, lengths = PackedSequences.from_list(clips)
    return model.score_sequences(model.compute_emissions(values, lengths), lengths, "forward").numpy()


def measure_fastest_mode[T](run_sample: Callable[[str], object], run: Callable[[str], T]) -> tuple[T, float, str]:
    """Return the result and seconds of `run`, in the mode of hmmlearn that is fastest on `run_sample` and succeeds."""
    sample_seconds = {}
    for mode in HMMLEARN_MODES:
        with suppress(ValueError):  # `scaling` raises it on underflow
            sample_seconds[mode] = measure_seconds(partial(run_sample, mode), 2)
    for mode in sorted(sample_seconds, key=sample_seconds.__getitem__):
        with suppress(ValueError):
            start_time = time.perf_counter()
            return run(mode), time.perf_counter() - start_time, mode
    raise RuntimeError("hmmlearn failed in every mode")


def benchmark_libraries(manifest: Path) -> None:
    train, _, test, _ = corpora.split(corpora.read_corpus(manifest, label="word"), seed=0, dev_fraction=0)
    labels = corpora.list_labels(train)
    model = build_classifier(ClassifierConfig(labels, MFCCConfig(), GaussianHMMConfig())).requires_grad_(False)

    def extract_features(utterances: Sequence[corpora.Utterance]) -> list[Tensor]:
        return model.features.packed([torch.from_numpy(read_samples(x)) for x in utterances]).to_list()

    class_clips = [extract_features([x for x in train if x.reference_label == label]) for label in labels]
    test_clips, references = extract_features(test), [labels.index(x.reference_label) for x in test]
    for hmm, clips in zip(model.hmms, class_clips, strict=True):
        hmm.initialize(clips)

    trained = train_hmms(model, class_clips)
    training_seconds = measure_seconds(partial(train_hmms, model, class_clips), 3)
    scoring_seconds = measure_seconds(partial(score_clips, trained, test_clips))
    peers, peer_training_seconds, training_mode = measure_fastest_mode(
        partial(train_hmmlearn, model.hmms[0], class_clips[0], 1),
        lambda mode: [train_hmmlearn(*pair, PASS_COUNT, mode) for pair in zip(model.hmms, class_clips, strict=True)],
    )
    peer_scores, peer_scoring_seconds, scoring_mode = measure_fastest_mode(
        partial(score_with_hmmlearn, peers, test_clips[:10]), partial(score_with_hmmlearn, peers, test_clips)
    )
    errors = [
        f"{100 * np.mean(x.argmax(1) != references):.2f}" for x in (score_clips(trained, test_clips), peer_scores)
    ]
    timings = {
        f"{PASS_COUNT} passes on {len(train):,} clips, ms": (training_seconds, peer_training_seconds, training_mode),
        f"scoring {len(test):,} clips, ms": (scoring_seconds, peer_scoring_seconds, scoring_mode),
    }
    rows = [[name, format_ms(x), format_ms(y), mode, format_ratio(y, x)] for name, (x, y, mode) in timings.items()]
    print_table(
        f"{len(labels)} HMMs of 5 states × 2 Gaussians, from the same MFCCs and initial parameters",
        ["", "gender_torch", "hmmlearn", "hmmlearn's mode", "ratio"],
        [*rows, ["word error %", *errors, "", ""]],
    )


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_digit_manifest(options.corpus, manifest := Path(scratch, "digits.csv"))
        benchmark_command(manifest)
        benchmark_libraries(manifest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.digits", description="Isolated digits, beside hmmlearn.")
    parser.add_argument("corpus", help="a manifest that lists AudioMNIST's files")
    with threadpool_limits(1):
        torch.set_num_threads(1)
        main(parser.parse_args())
