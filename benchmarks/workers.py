"""Runs objects in worker processes, so that compilations run in parallel and a crash affects one measurement."""

import contextlib
import multiprocessing
import os
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self


class WorkerError(Exception):
    """A worker raised an exception, exited or timed out. The message is one line."""


def _send_result(connection: Connection, function: Callable[[], Any]) -> None:
    try:
        connection.send((None, function()))
    except Exception as error:
        traceback.print_exc()
        connection.send((" ".join(f"{type(error).__name__}: {error}".split())[:200], None))


def _serve_requests(connection: Connection, constructor: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """Constructs an object in the worker process, then runs the method calls received on `connection`."""
    target = None

    def construct_target() -> None:
        nonlocal target
        target = constructor(*arguments)

    def call_method() -> Any:
        return getattr(target, method)(*method_arguments)

    _send_result(connection, construct_target)
    while True:
        method, method_arguments = connection.recv()
        _send_result(connection, call_method)


class Worker:
    """A process that holds `constructor(*arguments)`. The first `receive` waits for the construction."""

    def __init__(self, constructor: Callable[..., Any], *arguments: Any) -> None:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])  # The other imports leave CUDA unusable after a fork.
        self.connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_requests, args=(child_connection, constructor, arguments))
        self._process.start()
        child_connection.close()

    def submit(self, method: str, *arguments: Any) -> None:
        """Starts a method call, whose result the next `receive` returns."""
        with contextlib.suppress(ConnectionError):  # `receive` reports that the process has exited.
            self.connection.send((method, arguments))

    def receive(self, timeout: float | None = None) -> Any:
        """Returns the result of the pending call, or raises `WorkerError` if it fails or exceeds `timeout` seconds."""
        try:
            if not self.connection.poll(timeout):
                raise WorkerError(f"no reply within {timeout} s")
            error, result = self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise WorkerError(f"the worker exited with code {self._process.exitcode}") from None
        if error:
            raise WorkerError(error)
        return result

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        self.submit(method, *arguments)
        return self.receive(timeout)

    def send_signal(self, signal_number: int) -> None:
        if self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal_number)

    def close(self) -> None:
        """Kills the process and waits until it has released its resources."""
        self._process.kill()
        self._process.join()
        self.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
