"""The paper's recogniser on real speech: MFCC, Baum-Welch, Viterbi and the whole command, against their peers."""

import argparse
import csv
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import kaldi_native_fbank
import soundfile
import torch
from hmmlearn.hmm import GMMHMM
from pomegranate.distributions import Normal
from pomegranate.gmm import GeneralMixtureModel
from pomegranate.hmm import DenseHMM
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchaudio.compliance import kaldi

from benchmarks.harness import (
    SAMPLE_RATE,
    format_ms,
    format_ratio,
    load_speech,
    measure_in_turn,
    measure_seconds,
    measure_with_threads,
    prepare_em_pass,
    print_table,
    run_python,
)
from gender_torch.features.cepstra import MFCC
from gender_torch.hmm import HMM, GaussianMixture

FRAME_COUNT = 450_000
WORD_FRAME_COUNT = 150  # frames: the paper's utterances are single words
IMPORTS = "import gender_torch.train, gender_torch.training.experiment"


def benchmark_mfcc(clips: list[Tensor]) -> None:
    options = kaldi_native_fbank.MfccOptions()
    options.frame_opts.dither, options.frame_opts.frame_length_ms, options.mel_opts.num_bins = 0, 32, 26

    def compute_kaldi_mfcc(clip: list[float]) -> list:
        online = kaldi_native_fbank.OnlineMfcc(options)
        online.accept_waveform(SAMPLE_RATE, clip)
        return [online.get_frame(t) for t in range(online.num_frames_ready)]

    lists = (clip.tolist() for clip in clips)  # what it takes; making them is not timed
    times = {
        "gender_torch, with deltas": measure_seconds(partial(MFCC().packed, clips), 3, 2),
        "kaldi-native-fbank": sum(measure_seconds(partial(compute_kaldi_mfcc, clip), 1) for clip in lists),
        "torchaudio": measure_seconds(
            lambda: [kaldi.mfcc(clip[None], frame_length=32, num_mel_bins=26) for clip in clips], 2, 4
        ),
    }
    our_seconds = next(iter(times.values()))
    print_table(
        f"MFCC of {len(clips):,} clips",
        ["library", "ms", "time relative to gender_torch"],
        [(k, format_ms(t), format_ratio(t, our_seconds)) for k, t in times.items()],
    )


def get_parameters(model: HMM) -> list[Tensor]:
    """Transitions, initial probabilities, mixture weights, means and covariances, in float64."""
    mixture = model.mixture
    probabilities = (
        x.double() / x.double().sum(-1, keepdim=True) for x in (model.transitions, model.initial, mixture.weights)
    )
    return [*probabilities, mixture.means.detach().double(), mixture.covariances.double()]


def measure_hmmlearn(model: HMM, sequences: list[Tensor], task: str) -> float:
    """Return the seconds of the faster implementation that can do `task`: "EM pass" or "Viterbi"."""
    mixture, times = model.mixture, []
    data = torch.cat(sequences).double().numpy(), [len(sequence) for sequence in sequences]
    for mode in ("scaling", "log"):
        peer = GMMHMM(model.states, mixture.mixtures, covariance_type=mixture.covariance[:4], implementation=mode)
        parameters = (x.numpy() for x in get_parameters(model))
        peer.transmat_, peer.startprob_, peer.weights_, peer.means_, peer.covars_ = parameters
        peer._check()

        def run_pass(peer: GMMHMM = peer) -> None:  # `fit` would run k-means first, even with given parameters
            peer._do_mstep(peer._do_estep(*data)[0])

        with suppress(ValueError):  # `scaling` raises it on underflow
            times.append(measure_seconds(partial(peer.decode, *data) if task == "Viterbi" else run_pass, 1))
    return min(times)


def build_pomegranate_pass(model: HMM, sequences: list[Tensor]) -> Callable:
    transitions, initial, weights, means, covariances = (x.float() for x in get_parameters(model))
    kind = model.mixture.covariance[:4]
    states = [
        GeneralMixtureModel([Normal(*pair, kind, min_cov=1e-3) for pair in zip(*parameters, strict=True)], prior)
        for prior, *parameters in zip(weights, means, covariances, strict=True)
    ]
    by_length = [torch.stack([x for x in sequences if len(x) == n]) for n in set(map(len, sequences))]
    peer = states[0] if len(states) == 1 else DenseHMM(states, transitions, initial, torch.ones(len(states)))
    batches = [torch.cat(sequences)] if len(states) == 1 else by_length
    # Its M step is left out, because it raises an error on a Gaussian with no occupancy.
    return lambda: [peer.summarize(batch) for batch in batches]


def benchmark_baum_welch(words: list[Tensor], whole: list[Tensor]) -> float:
    """Print the table, and return the seconds of hmmlearn's pass on the paper's model."""
    uneven = [*words[:500], torch.cat(words[500:700])]
    cases = [(5, 2, "diagonal", words), (1, 256, "diagonal", words[::10]), (16, 8, "diagonal", words[::10])]
    cases += [(5, 2, "full", words[::10]), (5, 2, "diagonal", whole[::10]), (5, 2, "diagonal", uneven)]
    rows, passes = [], []
    for states, mixtures, covariance, sequences in cases:
        model = HMM(GaussianMixture(states, mixtures, 26, covariance)).requires_grad_(False)
        model.fit(sequences, passes=1)
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        size = (
            f"{states} × {mixtures} {covariance}",
            f"{lengths.sum():,} in sequences of {lengths.min()} to {lengths.max():,}",
        )
        calls = {"EM pass": prepare_em_pass(model, sequences)}
        if sequences is words:
            calls["Viterbi"] = partial(model.viterbi, pad_sequence(words, True), lengths)
        for task, call in calls.items():
            peers = [measure_hmmlearn(model, sequences, task), None]
            if task == "EM pass":
                peers[1] = measure_seconds(build_pomegranate_pass(model, sequences), 1)
                passes.append(peers[0])
            seconds = measure_seconds(call)
            speedup = format_ratio(*measure_in_turn([partial(measure_with_threads, call, n) for n in (1, 2)], 15))
            ratios = [format_ratio(peer, seconds) for peer in peers]
            rows.append([task, *size, *map(format_ms, (seconds, *peers)), *ratios, speedup])
    heading = ["task", "states × Gaussians", "frames", "ms", "hmmlearn ms", "pomegranate ms"]
    heading += ["vs hmmlearn", "vs pomegranate", "2 threads vs 1"]
    print_table("Gaussian-mixture HMMs on MFCCs", heading, rows)
    return passes[0]


def benchmark_command(clips: list, hmmlearn_pass: float) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        with open(directory / "corpus.csv", "w", newline="") as file:
            manifest = csv.writer(file)
            manifest.writerow(["path", "gender", "speaker"])
            for number, (utterance, clip) in enumerate(clips):
                soundfile.write(directory / f"{number}.flac", clip, SAMPLE_RATE)
                manifest.writerow([f"{number}.flac", utterance.gender, utterance.speaker])
        settings = [f"data.path={directory}/corpus.csv", "model.passes=10", "model.tolerance=0", "overwrite=true"]
        train = partial(run_python, "-m", "gender_torch.train", *settings, f"hydra.run.dir={directory}/run")
        bare = min(run_python("-c", IMPORTS) for _ in range(3))
        costs = {
            "first run": min(train(f"cache.dir={directory}/cache{n}") for n in range(3)),
            "features cached": min(train(f"cache.dir={directory}/cache0") for _ in range(3)),
        }
    rows = [(name, f"{s - bare.seconds:.1f}", f"{mb - bare.megabytes:.0f}") for name, (s, mb) in costs.items()]
    rows += [("(the imports)", f"{bare.seconds:.1f}", f"{bare.megabytes:.0f}")]
    rows += [("(one hmmlearn pass)", f"{hmmlearn_pass:.1f}", "")]
    print_table(
        "train model=chmm on that audio, 10 passes, beyond the imports", ["run", "seconds", "peak private MB"], rows
    )


def main(options: argparse.Namespace) -> None:
    clips = load_speech(options.corpus, FRAME_COUNT / 100)
    waveforms = [torch.from_numpy(clip) for _, clip in clips]
    benchmark_mfcc(waveforms)
    values, lengths = MFCC().packed(waveforms)
    whole = list(values.split(lengths.tolist()))
    words = [word for clip in whole for word in clip.tensor_split(max(1, round(len(clip) / WORD_FRAME_COUNT)))]
    benchmark_command(clips, benchmark_baum_welch(words, whole))
