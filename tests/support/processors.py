"""The format-1 fixtures were computed on an AMD processor with AVX2, and MKL rounds differently on others.

On an Intel Xeon, release 0.1.0 itself misses its float32 LPCC scores by 3e-4 of their value, and its resumed ICA
filters, whose largest is 15, by 9e-4.
"""

from pathlib import Path

import torch

_CPU_INFO_PATH = Path("/proc/cpuinfo")
HAS_FIXTURE_ROUNDING = (
    _CPU_INFO_PATH.exists()
    and "AuthenticAMD" in _CPU_INFO_PATH.read_text()
    and torch.backends.cpu.get_cpu_capability() == "AVX2"
)
