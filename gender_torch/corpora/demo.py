"""A small synthetic corpus of source-filter voices, so that training runs without a download."""

import io
import os
from dataclasses import replace

import numpy as np
import soundfile

from gender_torch import files
from gender_torch.corpora.reading import read_corpus
from gender_torch.corpora.record import Corpus

RATE = 16000  # Hz; each word lasts one second
SPEAKERS_PER_GENDER = 12  # of each gender
HOP_LENGTH = 250  # samples between updates of the vocal tract filter

_VOICE_PARAMETERS = {"female": (210.0, 1.16), "male": (118.0, 1.0)}  # pitch in Hz, scale of the formants
_FORMANTS = {  # Hz, for a long vocal tract
    "a": (730, 1090, 2440, 3400),
    "e": (530, 1840, 2480, 3500),
    "i": (270, 2290, 3010, 3600),
    "o": (570, 840, 2410, 3300),
    "u": (300, 870, 2240, 3300),
}
_BANDWIDTHS = (80, 100, 140, 200)
_WORDS = ("aia", "aue", "eio", "eoa", "iau", "oie", "uai", "uei")


def generate(directory: str | os.PathLike[str], seed: int = 0) -> Corpus:
    """Write WAV files and a `manifest.csv` to `directory`, and return the corpus. `seed` determines every byte."""
    rng = np.random.default_rng(seed % 2**64)
    lines = ["path,gender,speaker,word"]
    for gender, (typical_pitch, typical_scale) in _VOICE_PARAMETERS.items():
        for speaker_number in range(1, SPEAKERS_PER_GENDER + 1):
            speaker = f"{gender[0]}{speaker_number:02}"
            pitch, scale = typical_pitch * rng.lognormal(0, 0.1), typical_scale * rng.lognormal(0, 0.03)
            os.makedirs(os.path.join(directory, speaker), exist_ok=True)
            for word in _WORDS:
                voiced = _apply_formant_filter(
                    _synthesize_glottal_source(pitch, rng), scale * np.array([_FORMANTS[v] for v in word])
                )
                wav = io.BytesIO()
                soundfile.write(wav, _apply_envelope_and_noise(voiced, rng), RATE, "PCM_16", format="WAV")
                files.write(os.path.join(directory, speaker, f"{word}.wav"), wav.getvalue())
                lines.append(f"{speaker}/{word}.wav,{gender},{speaker},{word}")
    manifest = os.path.join(directory, "manifest.csv")
    files.write(manifest, "\n".join(lines) + "\n")
    return replace(read_corpus(manifest), layout="demo", synthetic=True)


def _synthesize_glottal_source(pitch: float, rng: np.random.Generator) -> np.ndarray:
    """Return the derivative of the glottal flow x²(1 − x), with falling pitch, 1 % jitter and aspiration noise."""
    cycle_count = int(1.5 * pitch)
    periods = np.linspace(0.92, 1.2, cycle_count) * rng.normal(1, 0.01, cycle_count) * rng.lognormal(0, 0.04) / pitch
    phase = np.interp(np.arange(RATE) / RATE, np.cumsum(periods) - periods[0], np.arange(cycle_count))
    opening = (phase - np.floor(phase)) / 0.6  # the glottis is open for 60 % of a cycle
    return np.where(opening < 1, opening * (2 - 3 * opening), 0) + 0.03 * (rng.random(RATE) - 0.5)


def _apply_formant_filter(source: np.ndarray, vowels: np.ndarray) -> np.ndarray:
    """Filter `source` by overlap-add with resonators interpolated between `vowels` (vowel_count, formant_count)."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(source, HOP_LENGTH), 2 * HOP_LENGTH)[::HOP_LENGTH]
    spectra = np.fft.rfft((frames * np.hanning(2 * HOP_LENGTH + 1)[:-1]).astype(np.float32), 4 * HOP_LENGTH)
    s = 1j * np.fft.rfftfreq(4 * HOP_LENGTH, 1 / RATE).astype(np.float32)
    time = np.linspace(0, 1, len(frames))
    for targets, bandwidth in zip(vowels.T, _BANDWIDTHS, strict=True):
        center_frequency = np.interp(time, np.linspace(0.2, 0.8, len(targets)), targets).astype(np.float32)[:, None]
        spectra /= 1 + (s * s + bandwidth * s) * center_frequency**-2
    blocks = np.fft.irfft(spectra).reshape(len(frames), 4, HOP_LENGTH)
    output = np.zeros((len(frames) + 3, HOP_LENGTH))
    for shift in range(4):
        output[shift : shift + len(frames)] += blocks[:, shift]
    return output.ravel()[HOP_LENGTH : HOP_LENGTH + RATE]


def _apply_envelope_and_noise(voiced: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply an amplitude envelope with a short silence at each end, and add a noise floor."""
    onset, offset = rng.uniform(0.05, 0.12), rng.uniform(0.88, 0.95)
    envelope = np.interp(np.arange(RATE) / RATE, [onset, onset + 0.04, offset - 0.08, offset], [0, 1, 0.7, 0])
    return rng.uniform(0.2, 0.6) * envelope * voiced / np.abs(voiced).max() + 1e-3 * (rng.random(RATE) - 0.5)
