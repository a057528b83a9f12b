"""The import of torch, which is most of a short command's time."""

import gc
import importlib
import sys


def import_torch() -> None:
    """Import torch, and exclude its objects from garbage collections, including those at exit.

    Later imports must not be frozen too: Triton's bindings would then report leaks at exit.
    """
    if "torch" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        importlib.import_module("torch")
        gc.freeze()
    finally:
        gc.enable()
