"""Model files of format 1 give the outputs that release 0.1.0 gave."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import gender_torch
from gender_torch import audio
from tests.support.processors import HAS_FIXTURE_ROUNDING

DATA_DIRECTORY = Path(__file__).parent / "data"
GOLDEN_DIRECTORY = DATA_DIRECTORY / "format1/golden"
WORD_PATHS = sorted((DATA_DIRECTORY / "htk/wav").glob("*male_*.wav"))
RECOGNIZER_NAMES = sorted(path.stem for path in GOLDEN_DIRECTORY.glob("*.safetensors") if path.stem != "ica")
PROBABILITY_TOLERANCE = 2e-4
# Each case is a recording's seed and the options of `segment`.
SEGMENT_CASES = {"default": (0, {}), "unmerged": (0, {"min_turn": 0, "min_pause": 0})}
SEGMENT_CASES |= {f"long_pause_{seed}": (seed, {"min_turn": 0, "min_pause": 3}) for seed in range(4)}


def generate_recording(seed=0):
    """Return 150 s of words and their sample rate, with changes of voice, overlapped voices, pauses and noise."""
    generator = np.random.RandomState(seed)  # the legacy generator's stream is frozen across NumPy releases
    words, sample_rates = zip(*map(soundfile.read, WORD_PATHS), strict=True)
    sample_rate, voice_index, position = sample_rates[0], 0, 0
    samples = 3e-3 * generator.standard_normal(153 * sample_rate)
    while position < 150 * sample_rate:
        voice_index ^= generator.rand() < 0.3
        word, overlapped_word = (words[10 * index + generator.randint(10)] for index in (voice_index, 1 - voice_index))
        word = word[: int(len(word) * generator.choice([0.3, 0.5, 1]))]
        overlapped_word = np.resize(overlapped_word, len(word)) * generator.choice([0, 0, 0.5, 1])
        samples[position : position + len(word)] += 0.5 * (word + overlapped_word)
        position += len(word) + int(sample_rate * generator.choice([0, 0, 0, 0.2, 0.6, 0.8, 0.9, 1.0, 1.1, 1.5]))
    return samples[: 150 * sample_rate].astype(np.float32), sample_rate


def compute_predictions(name):
    model = gender_torch.load(GOLDEN_DIRECTORY / f"{name}.safetensors", "cpu")
    predictions = [*model.predict(WORD_PATHS), model.predict(*generate_recording())]
    return [list(prediction[1:5]) for prediction in predictions]


def compute_scores(name):
    """Return each label's log score for one word of each voice. Unlike probabilities, scores do not saturate."""
    model = gender_torch.load(GOLDEN_DIRECTORY / f"{name}.safetensors", "cpu")
    clips = (torch.from_numpy(audio.read(path, model.sample_rate).samples) for path in WORD_PATHS[::10])
    return [model(clip[None], None, model.sample_rate)[0].tolist() for clip in clips]


def compute_portable_scores(name):
    """Return `compute_scores(name)` from a process in which MKL rounds alike on every processor."""
    command = [sys.executable, "-c", f"from {__name__} import compute_scores; print(compute_scores({name!r}))"]
    environment = os.environ | {"MKL_CBWR": "COMPATIBLE"}
    return json.loads(subprocess.check_output(command, cwd=DATA_DIRECTORY.parents[1], env=environment))


def compute_turns(case_name):
    model = gender_torch.load(GOLDEN_DIRECTORY / "packaged.safetensors", "cpu")
    seed, options = SEGMENT_CASES[case_name]
    return [list(turn[1:]) for turn in model.segment(*generate_recording(seed), **options)]


def load_expected_rows(file_name, key, **tolerance):
    rows = json.loads((GOLDEN_DIRECTORY / file_name).read_text())[key]
    return [pytest.approx(row, **tolerance) for row in rows]


@pytest.mark.parametrize("name", RECOGNIZER_NAMES)
def test_predictions_match_golden_outputs(name):
    assert compute_predictions(name) == load_expected_rows("predictions.json", name, abs=PROBABILITY_TOLERANCE)


@pytest.mark.parametrize("case_name", SEGMENT_CASES)
def test_turns_match_golden_outputs(case_name):
    assert compute_turns(case_name) == load_expected_rows("turns.json", case_name, abs=PROBABILITY_TOLERANCE)


@pytest.mark.parametrize("name", RECOGNIZER_NAMES)
def test_scores_match_golden_outputs(name):
    scores = compute_portable_scores(name) if "lpcc" in name and not HAS_FIXTURE_ROUNDING else compute_scores(name)
    assert scores == load_expected_rows("scores.json", name, rel=1e-4, abs=1e-3)
