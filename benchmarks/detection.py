"""Measure how a model tells speech from other sound, on scenes that are built from held-out recordings.

The frame references are TIMIT's phone labels. The scenes stand in for web audio and meetings, which they only resemble.
"""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

import gender_torch
from benchmarks.accuracy import FRAME_RATE, FRAME_SIZE, read_test_utterances
from benchmarks.conditions import add_reverberation, generate_noise
from benchmarks.harness import SAMPLE_RATE, print_table, read_samples
from gender_torch import LABELS, audio
from gender_torch.inference.recognizer import Recognizer
from gender_torch.inference.results import NO_SPEECH
from gender_torch.reports.report import format_percent
from gender_torch.training import silero

CLIP_SIZE, SCENE_COUNT, UTTERANCES_PER_SCENE = 5 * SAMPLE_RATE, 40, 8
NON_SPEECH_PHONES = {"h#", "pau"}
Scene = tuple[np.ndarray, np.ndarray]  # samples, and whether each frame is speech


def read_sounds(paths: Iterable[str]) -> list[np.ndarray]:
    """Return the samples of the files and directories in `paths`."""
    files = [file for path in paths for file in (audio.find(path) if Path(path).is_dir() else [path])]
    return [audio.read(file, SAMPLE_RATE).samples for file in files]


def read_timit(directory: Path) -> list[Scene]:
    """Return the utterances under `directory`, with their speech at unit power."""
    scenes = []
    for path in sorted(directory.rglob("*.phn")):
        samples = audio.read(path.with_suffix(".wav"), SAMPLE_RATE).samples
        is_speech = np.zeros(len(samples) // FRAME_SIZE, bool)
        for start, end, phone in map(str.split, path.read_text().splitlines()):
            is_speech[int(start) // FRAME_SIZE : int(end) // FRAME_SIZE] = phone not in NON_SPEECH_PHONES
        samples = samples[: len(is_speech) * FRAME_SIZE]
        scenes.append((samples / samples[is_speech.repeat(FRAME_SIZE)].std(), is_speech))
    return scenes


def build_background(sounds: list[np.ndarray], sample_count: int, generator: np.random.Generator) -> np.ndarray:
    """Return `sample_count` samples of random `sounds`, one after another, each at unit power."""
    parts: list[np.ndarray] = []
    while sum(map(len, parts)) < sample_count:
        sound = sounds[generator.integers(len(sounds))]
        parts.append(sound / sound.std())
    return np.concatenate(parts)[:sample_count]


def build_scenes(utterances: list[Scene], sounds: list[np.ndarray], is_meeting: bool) -> Iterator[Scene]:
    """A meeting has reverberation, overlaps and levels within 12 dB. Web audio has `sounds` at an SNR of 0 to 25 dB."""
    generator = np.random.default_rng(0)
    for _ in range(SCENE_COUNT):
        samples, is_speech, end = np.zeros(90 * SAMPLE_RATE), np.zeros(90 * FRAME_RATE, bool), FRAME_RATE
        for index in generator.integers(len(utterances), size=UTTERANCES_PER_SCENE):
            clip, reference = utterances[index]
            if is_meeting:
                clip = add_reverberation(clip, generator) / 3**0.5 * 10 ** (generator.uniform(-12, 0) / 20)
            samples[end * FRAME_SIZE :][: len(clip)] += clip
            is_speech[end:][: len(reference)] |= reference
            end += len(reference) + round(FRAME_RATE * generator.uniform(*((-0.8, 4) if is_meeting else (0, 2))))
        samples, is_speech = samples[: (end + FRAME_RATE) * FRAME_SIZE], is_speech[: end + FRAME_RATE]
        snr = generator.uniform(20, 35) if is_meeting else generator.uniform(0, 25)
        samples += build_background(sounds, len(samples), generator) * 10 ** (-snr / 20)
        yield 0.03 * (samples + 0.03 * is_meeting * generate_noise(len(samples), generator)), is_speech


def fill_pauses(is_speech: np.ndarray, min_pause: float) -> np.ndarray:
    filled, frames = is_speech.copy(), np.flatnonzero(is_speech)
    for index in np.flatnonzero((np.diff(frames) > 1) & (np.diff(frames) <= min_pause * FRAME_RATE)):
        filled[frames[index] : frames[index + 1]] = True
    return filled


def detect_with_model(model: Recognizer, samples: np.ndarray, min_pause: float) -> np.ndarray:
    is_speech = np.zeros(len(samples) // FRAME_SIZE, bool)
    for turn in model.segment(samples, SAMPLE_RATE, min_pause=min_pause):
        is_speech[round(turn.start * FRAME_RATE) : round(turn.end * FRAME_RATE)] = turn.label != NO_SPEECH
    return is_speech


def detect_with_silero(detector: silero.SileroDetector, samples: np.ndarray, min_pause: float) -> np.ndarray:
    """Its default thresholds: speech starts above 0.5, and ends below 0.35."""
    states = [False]
    for probability in detector(torch.from_numpy(samples).float()).tolist():
        states.append(probability >= (0.35 if states[-1] else 0.5))
    indices = (np.arange(len(samples) // FRAME_SIZE) * FRAME_SIZE + FRAME_SIZE // 2) // silero.HOP
    return fill_pauses(np.array(states[1:])[indices], min_pause)


def measure_frames(model: Recognizer, options: argparse.Namespace, sounds: dict[str, list[np.ndarray]]) -> None:
    utterances, detector, rows = read_timit(options.timit), silero.SileroDetector(options.silero), []
    for name, min_pause, backgrounds in (
        ("web audio", 0.1, sounds["music"] + sounds["noise"]),
        ("meetings", 1.0, sounds["noise"]),
    ):
        scenes = list(build_scenes(utterances, backgrounds, name == "meetings"))
        reference = np.concatenate([fill_pauses(is_speech, min_pause) for _, is_speech in scenes])
        rows.append([name, min_pause])
        for detect, network in ((detect_with_model, model), (detect_with_silero, detector)):
            detected = np.concatenate([detect(network, samples, min_pause) for samples, _ in scenes])
            rates = (detected != reference).mean(), (~detected & reference).mean()
            rows[-1].append("{} ({})".format(*map(format_percent, rates)))
    print_table("Frame error % (missed speech)", ["scenes", "--min-pause", "this model", "silero-vad"], rows)


def measure_clips(model: Recognizer, sounds: dict[str, list[np.ndarray]]) -> None:
    rows = []
    for name, tracks in sounds.items():
        starts = [range(0, max(1, len(track) - CLIP_SIZE + 1), CLIP_SIZE) for track in tracks]
        clips = [track[start:][:CLIP_SIZE] for track, x in zip(tracks, starts, strict=True) for start in x]
        rows.append([name])
        for items in (clips, tracks):
            has_gender = [prediction.label != NO_SPEECH for prediction in model.predict(items, SAMPLE_RATE)]
            rows[-1] += [len(items), format_percent(np.mean(has_gender))]
        seconds = Counter[str]()
        for turn in model.segment(tracks, SAMPLE_RATE):
            seconds[turn.kind] += turn.end - turn.start
        rows[-1] += [format_percent(seconds[kind] / seconds.total()) for kind in ("music", "noise")]
    heading = [
        "sound",
        "clips of 5 s",
        "given a gender %",
        "files",
        "given a gender %",
        "time as music %",
        "as noise %",
    ]
    print_table("Other sound", heading, rows)


def measure_shows(model: Recognizer, corpus_path: str, music: list[np.ndarray]) -> None:
    """An hour of random test utterances, with pauses of 0.3 to 3 s."""
    generator, clips = np.random.default_rng(0), [read_samples(x) for x in read_test_utterances(corpus_path)]
    parts, sample_count = [], 0
    while sample_count < 3600 * SAMPLE_RATE:
        clip = clips[generator.integers(len(clips))]
        parts += [clip / clip.std(), np.zeros(round(SAMPLE_RATE * generator.uniform(0.3, 3)), np.float32)]
        sample_count += len(parts[-2]) + len(parts[-1])
    speech = np.concatenate(parts) + np.resize(0.003 * generate_noise(60 * SAMPLE_RATE, generator), sample_count)
    rows, background = [], build_background(music, sample_count, generator)
    for name, gain in (("none", 0), ("10 dB under the speech", 10**-0.5), ("as loud as the speech", 1)):
        prediction = model.predict(0.03 * (speech + gain * background), SAMPLE_RATE)
        seconds = prediction.female_seconds + prediction.male_seconds
        rows.append([name, round(seconds), format_percent(prediction.female_seconds / seconds)])
    print_table("A spliced hour", ["music", "speech seconds", "female share %"], rows)

    rows = []
    for decibels in (10, 15, 20, 30):
        turn_count = 0
        for _ in range(200):
            first, second, third = (clips[index] for index in generator.integers(len(clips), size=3))
            pause, gain = np.zeros(3 * SAMPLE_RATE // 2), 10 ** (-decibels / 20) / second.std()
            samples = np.concatenate([first / first.std(), pause, gain * second, pause, third / third.std()])
            samples = 0.03 * (samples + 1e-3 * generator.normal(size=len(samples)))
            start = len(first) + len(pause)
            is_speech = detect_with_model(model, samples, 1.0)
            turn_count += is_speech[start // FRAME_SIZE : (start + len(second)) // FRAME_SIZE].any()
        rows.append([decibels, format_percent(turn_count / 200)])
    print_table("A quieter voice between two talkers", ["dB under them", "becomes a turn %"], rows)

    changes = []
    for clip in clips:
        tone = 2**0.5 * np.sin(2 * np.pi * generator.uniform(100, 2000) * np.arange(len(clip)) / SAMPLE_RATE)
        samples = 0.03 * (clip / clip.std() + tone)
        labels = [x.label for x in model.predict([samples, samples[FRAME_SIZE:]], SAMPLE_RATE)]
        changes.append((labels[0] in LABELS) != (labels[1] in LABELS))
    print(f"Over a tone as loud as the speech, a shift of 10 ms changes no_speech in {sum(changes)} of {len(clips)}.\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.detection", description=__doc__)
    parser.add_argument("corpus", help="its test rows are spliced into shows")
    for name in ("music", "noise", "songs"):
        parser.add_argument(f"--{name}", nargs="+", required=True, metavar="PATH", help="files or directories")
    parser.add_argument("--timit", type=Path, required=True, help="a directory with .wav and .phn files")
    parser.add_argument("--silero", required=True, help="silero_vad_16k.safetensors")
    parser.add_argument("--model", help="default: the packaged model")
    options = parser.parse_args()
    model = gender_torch.load(options.model)
    sounds = {name: read_sounds(getattr(options, name)) for name in ("music", "noise", "songs")}
    measure_frames(model, options, sounds)
    measure_clips(model, sounds)
    measure_shows(model, options.corpus, sounds["music"])


if __name__ == "__main__":
    main()
