"""Tests that a kernel is loaded intact or recompiled, whatever the state of the cache directory."""

import multiprocessing
import os
import pwd
import resource
import tempfile
import threading
import time
from pathlib import Path

import llvmlite
import pytest
import torch

from mpcompile.backends.llvm import jit
from tests.support.backends import Backend, assert_values

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def cache_directory(monkeypatch):
    """Yields an empty kernel cache directory outside `tmp_path`, which another user could not access."""
    with tempfile.TemporaryDirectory() as name:
        monkeypatch.setenv("MPCOMPILE_CACHE", name)
        monkeypatch.setattr(jit, "_engines", {})
        yield Path(name)


@pytest.fixture
def compiled_sources(monkeypatch):
    """Returns a list that records the LLVM text of each compilation."""
    texts, object_code = [], jit.compile_object_code
    monkeypatch.setattr(jit, "compile_object_code", lambda text, *host: texts.append(text) or object_code(text, *host))
    return texts


def assert_kernel_runs(number=7):
    """Loads a kernel that returns `number`, bypassing the in-memory cache, and asserts its result."""
    jit._engines.clear()
    assert jit.load_module(f"define i32 @entry(ptr %0) {{\n  ret i32 {number}\n}}")(b"") == number


def run_in_child_processes(run_child, count=1):
    """Calls `run_child` in `count` forked processes, and asserts that all exit with status 0."""
    children = [FORK.Process(target=run_child, daemon=True) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0] * count


def test_model_kernels_are_cached_on_disk(cache_directory):
    model = Backend("kernels").build("input x: node\noutput y = 41.5 * x")
    assert_values(model(torch.ones(1)), [41.5])
    assert [path.is_file() for path in cache_directory.iterdir() if path.suffix != ".parser"] == [True]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data, other: b"",
        lambda data, other: data[:20],
        lambda data, other: data[:-1],
        lambda data, other: data[:100] + bytes([data[100] ^ 1]) + data[101:],
        lambda data, other: bytes(len(data)),
        lambda data, other: other,
    ],
    ids=["empty", "short", "truncated", "flipped", "zeros", "another_kernel"],
)
def test_a_corrupt_file_is_replaced(cache_directory, compiled_sources, corrupt):
    assert_kernel_runs(8)
    [other] = cache_directory.iterdir()
    assert_kernel_runs()
    [path] = set(cache_directory.iterdir()) - {other}
    path.write_bytes(corrupt(path.read_bytes(), other.read_bytes()))
    assert_kernel_runs()
    assert_kernel_runs()
    assert len(compiled_sources) == 3


@pytest.mark.parametrize("change", ["cpu", "features", "llvmlite", "llvm", "passes"])
def test_each_cpu_and_version_has_a_separate_entry(cache_directory, compiled_sources, monkeypatch, change):
    triple, cpu, features = jit._initialize_host()
    changes = {
        "cpu": (jit, "_initialize_host", lambda: (triple, "", features)),
        "features": (jit, "_initialize_host", lambda: (triple, cpu, "")),
        "llvmlite": (llvmlite, "__version__", "0"),
        "llvm": (jit.llvm, "llvm_version_info", (0, 0, 0)),
        "passes": (jit, "_PASSES", ("sroa",)),
    }
    for _ in range(2):
        assert_kernel_runs()
        with monkeypatch.context() as patch:
            patch.setattr(*changes[change])
            assert_kernel_runs()
    assert len(compiled_sources) == len(list(cache_directory.iterdir())) == 2


def test_a_read_only_directory_is_still_read(cache_directory, compiled_sources):
    def run_child():
        if os.geteuid() == 0:
            os.setuid(pwd.getpwnam("nobody").pw_uid)
        assert_kernel_runs(7)
        assert_kernel_runs(8)
        assert len(compiled_sources) == 2

    assert_kernel_runs(7)
    [path] = cache_directory.iterdir()
    path.chmod(0o444)
    cache_directory.chmod(0o555)
    run_in_child_processes(run_child)
    assert list(cache_directory.iterdir()) == [path]


def test_a_failed_write_leaves_no_partial_file(cache_directory):
    def run_child():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert_kernel_runs()

    run_in_child_processes(run_child)
    assert not list(cache_directory.iterdir())


def test_kernels_load_if_the_cache_path_is_a_file(cache_directory, monkeypatch):
    (cache_directory / "cache").touch()
    monkeypatch.setenv("MPCOMPILE_CACHE", str(cache_directory / "cache"))
    assert_kernel_runs()


def test_nothing_is_cached_without_a_home_directory(cache_directory, monkeypatch):
    for name in ("MPCOMPILE_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(cache_directory)
    assert_kernel_runs()
    assert not list(cache_directory.iterdir())


def test_concurrent_processes_tolerate_deleted_files(cache_directory, compiled_sources):
    start = FORK.Barrier(8)

    def run_child():
        start.wait()
        for number in range(24):
            assert_kernel_runs(number % 6)
            if number == 6:
                for path in [x for x in cache_directory.iterdir() if x.is_file()]:
                    path.unlink(missing_ok=True)

    run_in_child_processes(run_child, start.parties)
    for number in range(6):
        assert_kernel_runs(number)
    assert not compiled_sources and len(list(cache_directory.iterdir())) == 6


def test_a_fork_during_compilation_does_not_deadlock(cache_directory, monkeypatch):
    busy, object_code = threading.Event(), jit.compile_object_code
    monkeypatch.setattr(jit, "compile_object_code", lambda *args: busy.set() or time.sleep(0.1) or object_code(*args))
    thread = threading.Thread(target=assert_kernel_runs)
    thread.start()
    busy.wait()
    run_in_child_processes(lambda: assert_kernel_runs(8))
    thread.join()
