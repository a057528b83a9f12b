"""Time gender_torch and its peers side by side, on one CPU thread unless a table says otherwise."""

import argparse
import importlib
import warnings
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

PARTS = ("commands", "training", "jobs", "gaussians", "lattice", "hmm_models", "ica", "scale")

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("corpus", help="a manifest or folder of labelled speech")
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--ina", metavar="PYTHON", help="the Python of an environment with inaSpeechSegmenter")
parser.add_argument("--baseline", type=Path, metavar="DIRECTORY", help="another checkout, to time side by side")
options = parser.parse_args()
warnings.simplefilter("ignore")  # the peers', such as of iterations that are capped on purpose
for part in options.only:
    module = importlib.import_module(f"benchmarks.{part}")
    with threadpool_limits(1):
        torch.set_num_threads(1)
        module.main(options)
