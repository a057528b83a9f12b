"""The output of HTK 3.4.1 in tests/data/htk."""

import re
from pathlib import Path

from gender_torch.htk.parameter_files import read_features

HTK_DATA_DIRECTORY = Path(__file__).parents[1] / "data/htk"
HTK_LABELS = ("female", "male")
FEMALE_DEFINITION, MALE_DEFINITION = (HTK_DATA_DIRECTORY / "models/one_pass" / label for label in HTK_LABELS)
HCOPY_CONFIG = HTK_DATA_DIRECTORY / "hcopy.cfg"


def read_hcopy_features(name):
    return read_features(HTK_DATA_DIRECTORY / f"mfc/{name}.mfc").values


def read_hvite_alignments(label):
    """Yield each word's name, score and state path under the model of `label`."""
    text = (HTK_DATA_DIRECTORY / f"models/viterbi_{label}.mlf").read_text()
    for name, body in re.findall(r'"\*/(\w+)\.rec"\n(.*?)\n\.\n', text, re.S):
        rows = [line.split() for line in body.splitlines()]
        path = [int(row[2][-2]) - 2 for row in rows for _ in range(int(row[0]), int(row[1]), 100_000)]
        yield name, sum(float(row[3]) for row in rows), path
