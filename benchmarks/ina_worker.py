"""inaSpeechSegmenter on one thread, run by the Python of its own environment.

Reads paths from standard input. Prints a line of JSON for each: its CPU seconds and its turns.
"""

import json
import os
import sys
import warnings

os.environ.update(CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="3", TF_NUM_INTRAOP_THREADS="1", OMP_NUM_THREADS="1")
os.environ.update(TF_NUM_INTEROP_THREADS="1")
warnings.simplefilter("ignore")
output_stream, sys.stdout = sys.stdout, sys.stderr  # Keras prints its progress

from inaSpeechSegmenter import Segmenter  # noqa: E402

segmenter = Segmenter()
for path in sys.stdin.read().splitlines():
    start_time = sum(os.times()[:4])
    turns = segmenter(path)
    print(json.dumps({"seconds": sum(os.times()[:4]) - start_time, "turns": turns}), file=output_stream, flush=True)
