"""Machine code for the numba kernels: compiled once, cached on disk, and run on torch's threads.

Importing numba and loading from its own cache takes about a second. So numba is imported only to compile; the result is
stored as an object file, which llvmlite links in milliseconds.
"""

import ctypes
import hashlib
import importlib
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from gender_torch.tensors.kernels import Kernel

ENTRY_NAME = "run_tasks"
DIGEST_SIZE = hashlib.sha256().digest_size
SOURCE_DIRECTORY = Path(__file__).parent
SHARED_MODULE_NAMES = "kernels", "matrix_kernels", "native_code", "simd"  # on which any kernel's code may depend
IMPORT_ROOT = SOURCE_DIRECTORY.parents[1]

KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_lock = threading.Lock()
_kernels: dict[Kernel, Callable[[Any], None]] = {}
_engines: list[Any] = []  # own the memory of the kernels


@cache
def _describe_target() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _create_target_machine() -> Any:
    triple, cpu_name, features = _describe_target()
    relocation = "static" if triple.startswith("x86") else "default"
    return llvm.Target.from_triple(triple).create_target_machine(cpu_name, features, 3, relocation, jit=True)


def get_cache_directories() -> list[Path]:
    """Return the directories in which kernels are looked up. They are stored in the first writable one."""
    directories = [SOURCE_DIRECTORY / "__pycache__"]
    with suppress(ImportError, RuntimeError):  # no platformdirs, or no home directory
        from platformdirs import user_cache_path

        directories.append(user_cache_path("gender_torch") / "kernels")
    return [directory for directory in directories if directory.is_absolute()]


@cache
def _get_cache_name(kernel: Kernel) -> str:
    digest = hashlib.sha256(repr((tuple(kernel), _describe_target(), llvmlite.__version__)).encode())
    path = IMPORT_ROOT.joinpath(*kernel.module.split(".")).with_suffix(".py")
    shared_paths = (SOURCE_DIRECTORY / f"{name}.py" for name in SHARED_MODULE_NAMES)
    for source in (*shared_paths, path, *map(path.with_stem, kernel.dependencies)):
        digest.update(source.read_bytes())
    return f"{path.stem}-{digest.hexdigest()[:32]}.bin"


def _read_cache(name: str) -> bytes | None:
    for directory in get_cache_directories():
        with suppress(OSError):
            content = (directory / name).read_bytes()
            if hashlib.sha256(content[DIGEST_SIZE:]).digest() == content[:DIGEST_SIZE]:
                return content[DIGEST_SIZE:]
    return None


def _write_cache(name: str, object_code: bytes) -> None:
    for directory in get_cache_directories():
        temporary_path = directory / f"{name}.{os.urandom(8).hex()}"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(hashlib.sha256(object_code).digest() + object_code)
            temporary_path.replace(directory / name)
            return
        except OSError:
            with suppress(OSError):
                temporary_path.unlink()


def _compile_object_code(kernel: Kernel) -> bytes:
    compiled = importlib.import_module(kernel.module).compile_kernel(*kernel.specialization)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = ENTRY_NAME
        elif not value.is_declaration:
            value.linkage = "internal"
    target_machine = _create_target_machine()
    pass_manager = llvm.create_new_module_pass_manager()
    pass_manager.add_ipsccp_pass()  # proves that no function raises an exception
    pass_manager.add_simplify_cfg_pass()
    pass_manager.add_global_dead_code_eliminate_pass()
    pass_manager.run(module, llvm.create_pass_builder(target_machine, llvm.create_pipeline_tuning_options()))
    # Linking a symbol of numba's runtime would abort a process that has not imported numba.
    external_names = {function.name for function in module.functions if function.is_declaration}
    if unexpected_names := [name for name in external_names if not name.startswith("llvm.")]:
        raise RuntimeError(f"the kernel calls external functions: {unexpected_names}")
    return target_machine.emit_object(module)


def is_compiled(kernel: Kernel) -> bool:
    """Whether `load_kernel(kernel)` would return without compiling."""
    return kernel in _kernels or _read_cache(_get_cache_name(kernel)) is not None


def load_kernel(kernel: Kernel) -> None:
    """Make `kernel` available to `run_kernel`."""
    with _lock:
        if kernel in _kernels:
            return
        name = _get_cache_name(kernel)
        if (object_code := _read_cache(name)) is None:
            _write_cache(name, object_code := _compile_object_code(kernel))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
        _engines.append(engine)
        _kernels[kernel] = KERNEL_TYPE(engine.get_function_address(ENTRY_NAME))


@cache
def _find_openmp_launcher() -> Any:
    """Return `GOMP_parallel` of the OpenMP runtime that torch has loaded, or None."""
    launcher = None if sys.platform == "win32" else getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    if launcher is not None:
        launcher.argtypes, launcher.restype = [KERNEL_TYPE, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return launcher


def run_kernel(kernel: Kernel, arguments: int, thread_count: int) -> None:
    """Call the loaded `kernel` with the address `arguments` on up to `thread_count` threads, without the GIL.

    torch's OpenMP threads spin for milliseconds after each operation, and would compete with a pool of our own.
    """
    function = _kernels[kernel]
    if thread_count == 1:
        function(arguments)
    elif launcher := _find_openmp_launcher():
        launcher(function, arguments, thread_count, 0)
    else:
        with ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(function, [arguments] * thread_count))
