"""Cache an ONNX export of a model, so that a search can start without importing torch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import filelock

from embedfit.config.arguments import EncoderArguments
from embedfit.encoding.encoder import Encoder, open_shared_caches
from embedfit.models.files import SETTINGS_FILE, ModelFiles, open_model
from embedfit.utils.console import logger
from embedfit.utils.errors import EmbedfitError
from embedfit.utils.files import remove_path, write_atomically

_MAX_MODEL_BYTES = 600_000_000
_MAX_CACHED_EXPORTS = 4
_prefers_accelerator = ContextVar("prefers_accelerator", default=False)


def cache_onnx_export(model_files: ModelFiles, arguments: EncoderArguments) -> None:
    """Export the model to the user's cache, unless it is already there.

    A failed export leaves an empty directory, so that it is not attempted again.
    """
    export_path = _get_export_path(model_files, arguments)
    if export_path is None or export_path.exists() or find_spec("onnxscript") is None:
        return
    from embedfit.encoding.onnx.export import write_onnx
    from embedfit.encoding.torch.backend import TorchBackend

    logger.info("Exporting the model to the cache, once, so that searches start quickly.")
    try:
        export_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(export_path.parent / "lock", timeout=0):
            _remove_oldest_exports(export_path.parent)
            try:
                with write_atomically(export_path) as temporary_path:
                    cpu_arguments = EncoderArguments(device="cpu", plain_usage=arguments.plain_usage)
                    backend = TorchBackend(model_files, cpu_arguments, training=True)
                    write_onnx(backend, temporary_path, None, int8=False)
            except EmbedfitError as error:
                logger.debug("Cannot export the model to ONNX: %s", error)
                export_path.mkdir(exist_ok=True)
    except OSError as error:  # This includes a lock that another process holds. Searches then load torch.
        logger.debug("Cannot cache the ONNX export: %s", error)


def _remove_oldest_exports(cache_directory: Path) -> None:
    """Make room for one more export."""
    export_paths = [path for path in cache_directory.iterdir() if path.is_dir()]
    export_paths.sort(key=lambda path: path.stat().st_mtime)
    for path in export_paths[: 1 - _MAX_CACHED_EXPORTS]:
        remove_path(path)


@contextmanager
def prefer_accelerator() -> Iterator[None]:
    """Make `load_low_latency_encoder` prefer the fastest device to the fastest startup, for a long-running process."""
    token = _prefers_accelerator.set(True)
    try:
        yield
    finally:
        _prefers_accelerator.reset(token)


def load_low_latency_encoder(model_files: ModelFiles, arguments: EncoderArguments) -> Encoder:
    """Load the cached ONNX export unless torch is preferable. Its embeddings are within 1e-5 of the model's."""
    model_files = model_files.check_usage(arguments)
    export_path = _get_export_path(model_files, arguments)
    if export_path and (export_path / SETTINGS_FILE).exists() and not _is_torch_preferable(arguments):
        try:
            export_files = replace(open_model(export_path), name=model_files.name)
            export_files = export_files.replace_config(prompts=model_files.config.prompts)
            return Encoder.from_model_files(export_files, replace(arguments, revision=None))
        except EmbedfitError as error:
            logger.debug("The cached ONNX export %s is corrupted: %s", export_path, error)
    return Encoder.from_model_files(model_files, arguments)


def _is_torch_preferable(arguments: EncoderArguments) -> bool:
    """Return whether torch is already imported or, under `prefer_accelerator`, whether it has an accelerator."""
    if not _prefers_accelerator.get() or arguments.device is not None:
        return sys.modules.get("torch") is not None
    from embedfit.encoding.torch.devices import choose_device

    return choose_device(None).type != "cpu"


def _get_export_path(model_files: ModelFiles, arguments: EncoderArguments) -> Path | None:
    """Return the path of the cached export, or None if an export cannot replace the model or caching is disabled."""
    config = model_files.config
    caches = open_shared_caches()
    model_bytes = sum(path.stat().st_size for path in model_files.files.values())
    if not caches or model_files.exported or model_bytes > _MAX_MODEL_BYTES:
        return None
    if arguments.precision not in (None, "float32") or arguments.deterministic:
        return None
    if arguments.device not in (None, "cpu") or find_spec("onnxruntime") is None:
        return None
    if config.dense and (arguments.long or model_files.saved.long) in ("late", "whole"):
        return None  # An export applies its dense layers only to whole sequences.
    suffix = "-plain" if arguments.plain_usage and config.truncate_dim else ""
    return caches[0].path.parent / "onnx" / f"{model_files.digest[:24]}{suffix}"
