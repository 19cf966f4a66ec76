"""Process-level utilities: memory allocator settings, signal handling, process groups and prefetching."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from embedfit.utils.arrays import FloatArray

# The parameters of mallopt(), from malloc.h.
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3

_PAUSE_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def tune_process(*, training: bool = True) -> None:
    """Apply the process-wide memory settings of the `embedfit` command. The library never calls this itself.

    glibc then reuses blocks of up to 32 MB and each thread's 64 MB heaps, instead of page-faulting them in again.

    With `training`, oneDNN caches kernels for 16 shapes instead of 1,024. Cached kernels fragment the heap that
    activations would reuse, and packed batches rarely repeat a shape. This setting has no effect after torch's first
    use.
    """
    call_libc("mallopt", _M_MMAP_THRESHOLD, 32 * 2**20)
    call_libc("mallopt", _M_TOP_PAD, 64 * 2**20)
    if training:
        for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(variable, "16")


def get_total_ram() -> int:
    """Return the machine's RAM in bytes, or the container's limit if that is lower."""
    import psutil

    limit_paths = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    limits = [path.read_text().strip() for path in limit_paths if path.exists()]
    return min([int(psutil.virtual_memory().total), *(int(limit) for limit in limits if limit.isdecimal())])


def trim_heap() -> None:
    """Return freed memory to the operating system.

    glibc keeps freed memory in per-thread arenas, so the peaks of successive phases would otherwise add up.
    """
    call_libc("malloc_trim", 0)


def call_libc(name: str, *arguments: int) -> None:
    """Call a function of an already loaded C library on Linux. Do nothing if the function is unavailable."""
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


class RunPaused(BaseException):
    """The run stopped in a resumable state. `signal` is the signal's number, or 0 for a planned pause."""

    def __init__(self, when: str, signal: int) -> None:
        super().__init__(f"Paused {when}. Run the same command again to resume.")
        self.signal = signal


@contextmanager
def pause_on_signal() -> Iterator[None]:
    """Raise `RunPaused` immediately on SIGINT or SIGTERM. Use this for work that saves its results incrementally."""

    def pause(signal_number: int) -> None:
        raise RunPaused("with all finished work saved", signal_number)

    with _install_signal_handler(pause):
        yield


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that collects SIGINT and SIGTERM, so that the caller can finish a step and save a checkpoint.

    A second SIGINT raises `RunPaused` immediately.
    """
    received_signals: list[int] = []

    def record_signal(signal_number: int) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise RunPaused("at the last checkpoint", signal_number)
        received_signals.append(signal_number)

    with _install_signal_handler(record_signal):
        yield received_signals


@contextmanager
def _install_signal_handler(handler: Callable[[int], None]) -> Iterator[None]:
    """Handle SIGINT and SIGTERM within the context. Only the main thread can install handlers."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in _PAUSE_SIGNALS:
            previous_handlers[signal_number] = signal.signal(signal_number, lambda received, _: handler(received))
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


class ProcessGroup:
    """The processes of a job. This base class is a single process; a distributed launch uses a subclass."""

    rank = 0
    size = 1
    device: str | None = None
    """The device that the launcher assigned to this process."""
    launch_type = "single"
    """The type of launch, which the receipt records."""

    @property
    def is_main(self) -> bool:
        """Whether this is the only process that writes files."""
        return self.rank == 0

    def sum(self, array: FloatArray) -> FloatArray:
        """Return the elementwise sum of `array` over all processes."""
        return array

    def all_gather[T](self, value: T) -> list[T]:
        """Return the `value` of every process, ordered by rank. Blocks until all processes have called it."""
        return [value]

    def barrier(self) -> None:
        """Block until all processes have called it."""
        self.all_gather(None)


def prefetch[T, R](function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Map `function` over `items`, computing the next result in a background thread.

    A single item starts no thread. An item's exception is raised only when its result is requested.
    """
    iterator = iter(items)
    with ThreadPoolExecutor(1, "embedfit-prefetch") as executor:
        for first_item in islice(iterator, 1):
            result = function(first_item)
            for item in iterator:
                future = executor.submit(function, item)
                yield result
                result = future.result()
            yield result
