"""Compiling and launching kernels: damaged caches, OpenMP runtimes and processor features."""

import ctypes
import errno
import platform
import threading
from types import SimpleNamespace

import numba
import pytest
import torch
from numba.core.caching import IndexDataCacheFile

from tests.kernels.cpu.test_attention import run_python
from usd.kernels.cpu.runtime import compile_cache, launch, openmp


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def compile_constant(value):
    def return_constant(address):
        return value

    return compile_cache.compile_kernel(return_constant)


def assert_compiles_once(value):
    kernels = [compile_constant(value) for _ in range(2)]
    assert [(kernel.ctypes(0), kernel.cache_hits) for kernel in kernels] == [(value, 0), (value, 1)]


CONSTANT = 0x1234_5678
DAMAGES = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "machine code": lambda data: data.replace(CONSTANT.to_bytes(4, "little"), bytes(4)),
}


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [("nbi", "emptied"), ("nbi", "truncated"), *(("nbc", damage) for damage in DAMAGES)],
)
def test_a_damaged_cache_file_is_rewritten(suffix, damage, cache_directory):
    compile_constant(CONSTANT)
    (path,) = cache_directory.rglob(f"*.{suffix}")
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert_compiles_once(CONSTANT)


def test_a_failed_save_leaves_no_entry_for_another_kernel(cache_directory, monkeypatch):
    def fail_to_save(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    compile_constant(1)
    next(cache_directory.rglob("*.nbi")).write_bytes(b"")
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", fail_to_save)
        assert compile_constant(2).ctypes(0) == 2
    assert_compiles_once(2)


def test_a_change_to_any_kernel_module_invalidates_the_cache(cache_directory, monkeypatch):
    assert_compiles_once(CONSTANT)
    monkeypatch.setattr(compile_cache, "_compute_source_digest", lambda: "another digest")
    assert_compiles_once(CONSTANT)


def mock_windows(monkeypatch, libraries):
    def load_library(name):
        if name not in libraries:
            raise FileNotFoundError(name)
        return libraries[name]

    monkeypatch.setattr(openmp, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(openmp, "ctypes", SimpleNamespace(CDLL=load_library))


@pytest.mark.parametrize("library_name", ["libiomp5md.dll", "vcomp140.dll"])
def test_windows_launches_through_the_msvc_abi(library_name, monkeypatch):
    thread_counts, addresses = [], []
    kernel_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

    def fork(is_parallel, argument_count, function, argument):
        for _ in range(thread_counts.pop() if (is_parallel, argument_count) == (1, 1) else 0):
            kernel_type(function)(argument)

    runtime = SimpleNamespace(
        _vcomp_set_num_threads=ctypes.CFUNCTYPE(None, ctypes.c_int)(thread_counts.append),
        _vcomp_fork=ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 2, *[ctypes.c_void_p] * 2)(fork),
    )
    # Plain function pointers, as `CDLL` returns them: without a prototype.
    pointer_type = ctypes.CFUNCTYPE(None)
    library = {name: ctypes.cast(value, pointer_type) for name, value in vars(runtime).items()}
    mock_windows(monkeypatch, {library_name: SimpleNamespace(**library)})
    monkeypatch.setattr(launch, "_run_parallel", openmp.find_openmp())
    callback = kernel_type(addresses.append)
    launch.launch(wrap_as_kernel(callback), 2**40, thread_count=3)
    assert addresses == [2**40] * 3


def wrap_as_kernel(callback):
    return SimpleNamespace(address=ctypes.cast(callback, ctypes.c_void_p).value)


def test_a_kernel_runs_on_several_threads():
    thread_ids = set()
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        lambda _: thread_ids.add(threading.get_native_id())
    )
    launch.launch(wrap_as_kernel(callback), 0, thread_count=2)
    assert len(thread_ids) == 2


def test_a_missing_openmp_runtime_gets_a_warning(monkeypatch):
    mock_windows(monkeypatch, {"libiomp5md.dll": SimpleNamespace()})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    with pytest.warns(UserWarning, match="one thread instead of 8"):
        assert openmp.find_openmp() is None


GENERATE_SCRIPT = """
import torch, usd
from tests.model_factories import make_tiny_model
model = make_tiny_model(vocabulary=128, hidden_size=256, intermediate_size=256)
model = model.to("cpu", torch.bfloat16)
inputs = {"input_ids": torch.tensor([[3, 4, 5]]), "max_new_tokens": 4}
assert torch.equal(usd.generate(model, **inputs), model.generate(**inputs))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs x86")
def test_generation_without_avx():
    run_python("-c", GENERATE_SCRIPT, NUMBA_ENABLE_AVX="0")
