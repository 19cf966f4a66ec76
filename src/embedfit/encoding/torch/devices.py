"""The compute environment: device and precision, out-of-memory retries, worker threads, and distributed processes."""

import gc
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import torch

from embedfit.config.arguments import EncoderArguments, Precision
from embedfit.models.files import ModelFiles
from embedfit.utils.arrays import FloatArray
from embedfit.utils.errors import InputError, ResourceError
from embedfit.utils.process import ProcessGroup
from embedfit.utils.serialization import read_config

_LARGE_CHECKPOINT_BYTES = 2 * 2**30  # A larger half-precision checkpoint is not converted to float32 by default.
_MAX_WORKER_THREADS = 8  # More workers would contend for the global interpreter lock.


class ModelDtypes(NamedTuple):
    weights: torch.dtype
    compute: torch.dtype
    """The dtype of the matrix multiplications."""


def choose_device(name: str | None) -> torch.device:
    """Return the device `name`. The default is the accelerator if there is one, and otherwise the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"--device cannot be {name!r}. Use cpu, mps, cuda or cuda:N.") from None
    is_available = (
        accelerator is not None
        and accelerator.type == device.type
        and (device.index or 0) < torch.accelerator.device_count()
    )
    if device.type != "cpu" and not is_available:
        raise InputError(f"torch finds no device {name} on this machine. Omit --device, or set it to cpu.")
    return device


def choose_dtypes(
    model_files: ModelFiles, device: torch.device, precision: Precision | None, training: bool
) -> ModelDtypes:
    """Choose the dtypes for `device`. Training uses float32 weights, except for a large half-precision checkpoint."""
    directory = model_files.config.transformer
    config = read_config(directory / "config.json")
    checkpoint_precision = config.get("dtype") or config.get("torch_dtype")
    checkpoint_bytes = sum(path.stat().st_size for path in directory.glob("*.safetensors"))
    keep_half_precision = checkpoint_bytes > _LARGE_CHECKPOINT_BYTES and checkpoint_precision in ("bfloat16", "float16")
    if device.type == "cuda":
        # Some models overflow in float16, so bfloat16 is preferred. Older GPUs, such as the T4, only emulate it.
        supports_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
        if precision == "bfloat16" and not supports_bfloat16:
            raise InputError("This GPU does not support bfloat16. Omit --precision, or set it to float16 or float32.")
        precision = precision or ("bfloat16" if supports_bfloat16 else "float16")
    elif keep_half_precision:
        precision = precision or checkpoint_precision
    compute_dtype: torch.dtype = getattr(torch, precision or "float32")
    weight_dtype = torch.float32 if training and not keep_half_precision else compute_dtype
    return ModelDtypes(weight_dtype, compute_dtype)


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on a CUDA device, which other programs may be using."""
    unused_cache_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused_cache_bytes


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation. MPS and the CUDA libraries raise a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in ("out of memory", "ALLOC_FAILED"))
    )


def retry_on_oom[T](function: Callable[[], T], reduce_memory: Callable[[], bool], advice: str) -> T:
    """Call `function`. After each out-of-memory error, call `reduce_memory` and retry.

    If `reduce_memory` returns False, raise `ResourceError` with `advice`.
    """
    while True:
        try:
            return function()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        gc.collect()  # Until the `except` block ends, the traceback references the failed attempt's tensors.
        if not reduce_memory():
            raise ResourceError(f"The device is out of memory. {advice}")


def count_worker_threads(device: torch.device) -> int:
    """Return how many batches to run concurrently: the largest count among those that leave the fewest threads idle.

    On a CPU, threads that split each small operation often wait for each other. Workers that each run a whole batch
    do not, and their batches stay in the processor's cache.
    """
    thread_count = torch.get_num_threads() if device.type == "cpu" else 1
    candidates = range(1, min(thread_count, _MAX_WORKER_THREADS) + 1)
    return max(candidates, key=lambda count: (thread_count // count * count, count))


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T], worker_count: int) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, with at most `worker_count + 1` results pending.

    Gradient mode is thread-local, so `function` must set it.
    """
    if worker_count == 1 or len(items) < worker_count:
        yield from map(function, items)
        return
    executor = _get_executor(worker_count, torch.get_num_threads(), os.getpid())
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@cache
def _get_executor(worker_count: int, thread_count: int, _process_id: int) -> ThreadPoolExecutor:
    """Return a pool whose workers divide torch's `thread_count` threads among them.

    The process id is part of the cache key, because a forked process does not inherit the worker threads.
    """
    barrier = threading.Barrier(worker_count)

    def initialize_worker(_index: int) -> None:
        torch.get_num_threads()  # A thread's first call resets its thread count, so it must come before the setting.
        torch.set_num_threads(thread_count // worker_count)
        barrier.wait()

    executor = ThreadPoolExecutor(worker_count, "embedfit-worker")
    list(executor.map(initialize_worker, range(worker_count)))
    torch.set_num_threads(thread_count)  # Restore the default for threads that start later.
    return executor


class DistributedGroup(ProcessGroup):
    """The processes of a `torchrun` or `accelerate launch` job, connected through Accelerate."""

    def __init__(self, *, cpu: bool) -> None:
        import accelerate

        group_kwargs = accelerate.InitProcessGroupKwargs(timeout=timedelta(hours=2))
        if cpu and is_deepspeed_launch():  # On CPUs, DeepSpeed joins a process group but does not create one.
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
            accelerate.PartialState(cpu=True, timeout=group_kwargs.timeout)
        self.accelerator: Any = accelerate.Accelerator(
            cpu=cpu and not is_deepspeed_launch(),
            kwargs_handlers=[group_kwargs],
            mixed_precision="no",  # Otherwise the Accelerate config could wrap the model in a second autocast.
            dynamo_backend="no",
        )
        self.rank = self.accelerator.process_index
        self.size = self.accelerator.num_processes
        self.device = "cpu" if cpu else str(self.accelerator.device)
        self.launch_type = str(self.accelerator.distributed_type.value)

    def sum(self, array: FloatArray) -> FloatArray:
        total: FloatArray = self.sum_tensor(torch.as_tensor(array, device=self.device)).cpu().numpy()
        return total

    def sum_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        total: torch.Tensor = self.accelerator.reduce(tensor, "sum")
        return total

    def all_gather[T](self, value: T) -> list[T]:
        from accelerate.utils import gather_object

        values: list[T] = gather_object([value])
        return values


def is_deepspeed_launch() -> bool:
    return _is_environment_flag_set("ACCELERATE_USE_DEEPSPEED")


def _is_environment_flag_set(name: str) -> bool:
    return os.environ.get(name, "").lower() == "true"


def join_distributed_job(arguments: EncoderArguments) -> ProcessGroup:
    """Join the distributed job that started this process, if any. Fewer processes than requested are an error."""
    requested_size = max(int(os.environ.get("WORLD_SIZE", "1")), _read_accelerate_process_count())
    if _is_environment_flag_set("ACCELERATE_USE_FSDP"):
        raise InputError("embedfit runs under DDP or DeepSpeed ZeRO-2, not FSDP. Change the Accelerate config.")
    if requested_size == 1 and not is_deepspeed_launch():
        return ProcessGroup()
    has_rendezvous = {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    use_cpu = choose_device(arguments.device).type == "cpu" or _is_environment_flag_set("ACCELERATE_USE_CPU")
    processes = DistributedGroup(cpu=use_cpu) if has_rendezvous else ProcessGroup()
    if processes.size != requested_size or not has_rendezvous:
        raise InputError(
            f"The launcher asked for {requested_size} processes, but only {processes.size} joined. "
            f"On CPUs, start the job with: torchrun --nproc-per-node {requested_size} -m embedfit ..."
        )
    return processes


def _read_accelerate_process_count() -> int:
    """Read N from the parent's command line. On CPUs, `accelerate launch --num_processes N` starts only one process."""
    if "WORLD_SIZE" in os.environ or "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return 1
    import psutil

    command_line = " ".join(psutil.Process(os.getppid()).cmdline())
    words = command_line.replace("=", " ").replace("-", "_").split()
    return int(words[words.index("__num_processes") + 1]) if "__num_processes" in words else 1


@contextmanager
def set_deterministic(deterministic: bool) -> Iterator[None]:
    """If `deterministic` is true, allow only deterministic kernels and disable TF32 until the context exits."""
    if not deterministic:
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    previous_precision = torch.get_float32_matmul_precision()
    torch.use_deterministic_algorithms(True)
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
        torch.set_float32_matmul_precision(previous_precision)
