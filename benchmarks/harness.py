"""Workload sizes, interleaved timing, and peak memory measured in a separate process."""

import logging
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.data.types import DOCUMENTS, QUERIES
from embedfit.data_audit.cleaning import run_audit
from embedfit.models.files import open_model
from embedfit.utils.serialization import read_config


def has_gpu():
    import torch

    return torch.cuda.is_available()


def has_bfloat16_cpu():
    """Without native instructions, bfloat16 is many times slower than float32, so it is not a useful baseline."""
    import torch

    return not has_gpu() and torch.cpu.get_capabilities().get("avx512_bf16", False)


def scale_workload(options, size):
    """Scale a size that suits MiniLM on a CPU, so that another model or a GPU takes about as long."""
    config = read_config(open_model(options.model).config.transformer / "config.json")
    relative_cost = config["num_hidden_layers"] * config["hidden_size"] ** 2 / (6 * 384**2)
    return max(round(size * options.scale * (30 if has_gpu() else 1) / relative_cost), 1)


def load_scifact(options):
    """Return SciFact's long texts (abstracts) and its short texts (claims)."""
    reader = DataReader(DataArguments())

    def read_unique_texts(selection):
        documents = reader.read_texts(options.data / "scifact.zip", selection)
        return list(dict.fromkeys(document.text for document in documents.values()))

    return read_unique_texts(DOCUMENTS), read_unique_texts(QUERIES)


def load_splits(data, **audit_options):
    return run_audit(DataReader(DataArguments()).read(data), DataArguments(), **audit_options).splits


def run_python(*arguments):
    """Run Python in a new process, and return its standard output."""
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr)
    return process.stdout


def run_embedfit(*arguments):
    return run_python("-m", "embedfit", *arguments)


def run_timed(function):
    """Return the result of `function()`, and its duration in seconds, including queued GPU work."""
    start_time = time.perf_counter()
    result = function()
    if "torch" in sys.modules and has_gpu():
        sys.modules["torch"].cuda.synchronize()
    return result, time.perf_counter() - start_time


def measure_seconds(function):
    return run_timed(function)[1]


def report_ratios(title, embedfit_times, baseline_times):
    """Print each baseline's time divided by embedfit's: the median of the rounds, with the minimum and maximum."""
    print(f"{title}: embedfit {median(embedfit_times):.4g} s")
    for name, times in baseline_times.items():
        ratios = [seconds / embedfit_seconds for seconds, embedfit_seconds in zip(times, embedfit_times, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "one round"
        print(f"  {median(ratios):.2f}x ({spread})  {name}, {median(times):.4g} s", flush=True)


def compare_times(title, function, baselines, round_count):
    """Time `function` and each baseline in every round. Return their last results, starting with `function`'s."""
    functions = [function, *baselines.values()]
    times = [[] for _ in functions]
    results = [None] * len(functions)
    for _ in range(round_count):
        for index, timed_function in enumerate(functions):
            results[index], seconds = run_timed(timed_function)
            times[index].append(seconds)
    report_ratios(title, times[0], dict(zip(baselines, times[1:], strict=True)))
    return results


def run_isolated(function, *arguments):
    """Call `function` in a new process. Return its result and its peak GiB of GPU memory, or else of RAM (Linux)."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_peak_memory, function, arguments).result()


def _measure_peak_memory(function, arguments):
    logging.getLogger("embedfit").setLevel(logging.ERROR)
    result = function(*arguments)
    if "torch" in sys.modules and has_gpu():
        return result, sys.modules["torch"].cuda.max_memory_allocated() / 2**30
    return result, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
