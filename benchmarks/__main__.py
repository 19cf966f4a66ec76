"""python -m benchmarks NAME [NAME ...] --data DIRECTORY. Run it on an idle machine; see docs/benchmarks.md."""

import argparse
import logging
import os
from importlib import import_module
from pathlib import Path

import embedfit

DEFAULT_MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"]
PER_MODEL_BENCHMARKS = {
    "encode": "encoding",
    "query": "encoding",
    "onnx": "encoding",
    "step": "training",
    "commands": "commands",
}
"""The module of each benchmark. The benchmark NAME is that module's function `benchmark_NAME`."""
SINGLE_MODEL_BENCHMARKS = {
    "suite": "suite",
    "reach": "end_to_end",
    "unlabelled": "unlabeled",
    "strategies": "encoding",
    "unsupervised": "conversion",
    "search": "search",
    "binary": "search",
    "hybrid": "search",
    "score": "scoring",
    "serve": "serving",
    "endurance": "serving",
    "start": "commands",
    "audit": "scaling",
    "corpus": "scaling",
    "batch": "scaling",
    "document": "scaling",
}


def main() -> None:
    modules = PER_MODEL_BENCHMARKS | SINGLE_MODEL_BENCHMARKS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*modules, "all"])
    parser.add_argument("--data", type=Path, default=Path("data"), help="the directory of public datasets")
    parser.add_argument("--model", action="append", dest="models", help="repeatable; default: MiniLM and MPNet")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of the workload")
    parser.add_argument("--only", nargs="+", help="the rows to run, for suite, reach and unlabelled")
    parser.add_argument("--keep", type=Path, help="a directory in which suite and unlabelled store their runs")
    parser.add_argument("--rival", action="append", dest="servers", default=[], help="NAME=COMMAND, for serve")
    options = parser.parse_args()
    os.environ |= {"EMBEDFIT_CACHE_GB": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    logging.getLogger("embedfit").setLevel(logging.ERROR)
    # Tune the allocator as the command does, for in-process baselines too. Single queries need the full kernel cache.
    embedfit.tune_process(training=not {"query", "hybrid", "all"} & set(options.names))
    models = options.models or DEFAULT_MODELS
    for name in modules if "all" in options.names else options.names:
        is_per_model = name in PER_MODEL_BENCHMARKS
        for model in models if is_per_model else models[:1]:
            options.model = model
            print(f"\n# {name}: {model}" if is_per_model else f"\n# {name}", flush=True)
            getattr(import_module(f"benchmarks.{modules[name]}"), f"benchmark_{name}")(options)


if __name__ == "__main__":
    main()
