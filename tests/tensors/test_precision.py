import threading

import pytest
import torch

from gender_torch.tensors.precision import BACKENDS, full_precision
from tests.support.lattices import compute_model_outputs


def test_autocast_changes_no_likelihood():
    with torch.autocast("cpu"):
        actual = compute_model_outputs()
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.bfloat16
    torch.testing.assert_close(actual, compute_model_outputs(), atol=0, rtol=0)


@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul], ids=["general", "matmul"])
def test_tf32_is_disabled_until_the_last_thread_exits_and_then_restored(owner):
    matmul, entered, released = torch.backends.cuda.matmul, threading.Event(), threading.Event()
    other = threading.Thread(target=full_precision()(lambda: entered.set() or released.wait()), daemon=True)
    owner.fp32_precision = "tf32"
    try:
        with full_precision():
            other.start()
            entered.wait()
        assert matmul.fp32_precision == "ieee"
        released.set()
        other.join()
        assert matmul.fp32_precision == "tf32"
    finally:
        owner.fp32_precision = "none"
    assert matmul.fp32_precision == "none"


@pytest.mark.parametrize("precision", ["high", "medium", "allow_tf32"])
def test_global_settings_are_readable_inside_and_restored_afterwards(precision):
    matmul = torch.backends.cuda.matmul

    def get_settings():
        return matmul.allow_tf32, torch.get_float32_matmul_precision(), [backend.fp32_precision for backend in BACKENDS]

    try:
        if precision == "allow_tf32":
            matmul.allow_tf32 = True
        else:
            torch.set_float32_matmul_precision(precision)
        expected = get_settings()
        with full_precision():
            assert get_settings() == (False, "highest", ["ieee", "ieee"])
        assert get_settings() == expected
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend in BACKENDS:
            backend.fp32_precision = "none"
