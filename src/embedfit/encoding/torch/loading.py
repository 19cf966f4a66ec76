"""Load a model's weights and tokenizer. Pickles, remote code and checkpoints with missing weights are rejected."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import normalizers
from torch import nn

from embedfit.encoding.torch.model import Dense
from embedfit.models.config import find_unused_weights
from embedfit.models.files import ModelFiles
from embedfit.text.tokens import Tokenizer
from embedfit.utils.errors import InputError, summarize_error
from embedfit.utils.process import call_libc
from embedfit.utils.serialization import read_config

_transformers_lock = threading.RLock()


def _reset_lock() -> None:
    """Replace the lock in a forked child, where the thread that held it does not exist."""
    global _transformers_lock
    _transformers_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # GNU OpenMP's threads do not survive a fork, and the child would wait for them forever. Stop them before the
    # fork. Both processes start new threads on demand.
    os.register_at_fork(before=partial(call_libc, "omp_pause_resource_all", 1), after_in_child=_reset_lock)


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Suppress transformers' progress bars and load reports. `load_transformer` checks what those would report.

    The context holds a lock, because these settings are process-wide, as are transformers' patches during loading.
    """
    logging = transformers.utils.logging
    with _transformers_lock:
        previous_verbosity = logging.get_verbosity()
        had_progress_bar = logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(previous_verbosity)
            if had_progress_bar:
                logging.enable_progress_bar()


def load_transformer(model_files: ModelFiles, dtype: torch.dtype, model_class: Any = None) -> Any:
    """Load the checkpoint into `model_class`. The default is the architecture's class without a task head."""
    directory = model_files.config.transformer
    if not any(directory.glob("*.safetensors")):
        raise _create_pickle_error(model_files)
    try:
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        model, loading_info = (model_class or _choose_model_class(config)).from_pretrained(
            directory,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # Otherwise, on CUDA, transformers downloads kernels from the hub and runs them.
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, KeyError, SafetensorError) as error:
        raise InputError(f"Cannot load {model_files.name}: {summarize_error(error)}") from None
    missing_keys = sorted(loading_info["missing_keys"])
    if required_keys := [key for key in missing_keys if not key.startswith("pooler.")]:
        raise InputError(
            f"The checkpoint of {model_files.name} lacks {len(required_keys)} weights, such as {required_keys[0]}, "
            "which would be randomly initialized. It is corrupted, or needs remote code, which embedfit does not run."
        )
    if not model_files.skip_usage_checks and (unused_keys := find_unused_weights(loading_info["unexpected_keys"])):
        raise InputError(
            f"The checkpoint of {model_files.name} has weights that {type(model).__name__} does not use, such as "
            f"{unused_keys[0]}, so its outputs would be wrong. Choose another model. "
            "For --model, --plain-usage runs it without those weights."
        )
    if missing_keys:
        model.pooler = None
    if getattr(model, "pooler", None) is not None:
        model.pooler.requires_grad_(False)  # embedfit does not use it, but other libraries expect it in a saved model.
    model.config.use_cache = False
    model.config.get_text_config().use_cache = False
    return model


def _choose_model_class(config: Any) -> Any:
    if getattr(config, "position_embedding_type", None) == "alibi":
        from embedfit.encoding.torch.jina import JinaBertModel

        return JinaBertModel
    if config.model_type in ("t5", "mt5", "umt5"):
        return transformers.AutoModelForTextEncoding
    return transformers.AutoModel


def detach_from_files(model: nn.Module) -> None:
    """Copy the weights to RAM. On a CPU they are memory-mapped, and would change if their file were overwritten."""
    for tensor in [*model.parameters(), *model.buffers()]:
        tensor.data = tensor.data.clone()


def _create_pickle_error(model_files: ModelFiles) -> InputError:
    # The advice names sentence-transformers because transformers would drop the pooling, dense layers and prompts.
    return InputError(
        f"{model_files.name} has weights that are not in safetensors format, and embedfit never loads pickles. "
        "If you trust the model, convert it with sentence-transformers: "
        f"SentenceTransformer({model_files.name!r}).save('converted')"
    )


def load_dense(model_files: ModelFiles, directory: Path) -> Dense:
    """Load the sentence-transformers Dense module in `directory`."""
    if not (directory / "model.safetensors").exists():
        raise _create_pickle_error(model_files)
    config = read_config(directory / "config.json")
    class_path = config.get("activation_function", "torch.nn.Tanh")
    activation_class = getattr(nn, class_path.rpartition(".")[2], None) if class_path.startswith("torch.") else None
    if activation_class is None:
        raise InputError(f"The dense layer in {directory} has the activation {class_path}, which is not in torch.nn.")
    layer = Dense(config, activation_class())
    try:
        layer.load_state_dict(load_file(directory / "model.safetensors"))
    except (RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load the dense layer in {directory}: {summarize_error(error)}") from None
    return layer


def load_tokenizer(model_files: ModelFiles) -> tuple[Any, Tokenizer]:
    """Return the transformers tokenizer, which is saved with the model, and a `Tokenizer` that shares its backend."""
    config = model_files.config
    try:
        hf_tokenizer: Any = transformers.AutoTokenizer.from_pretrained(config.transformer, trust_remote_code=False)
        backend = hf_tokenizer.backend_tokenizer
    except (OSError, ValueError, AttributeError, ImportError) as error:
        raise InputError(f"Cannot load a fast tokenizer for {model_files.name}: {summarize_error(error)}") from None
    if backend.get_vocab_size() <= len(hf_tokenizer.all_special_ids):
        raise InputError(f"{model_files.name} has no tokenizer. Save the model's tokenizer to its directory.")
    if config.do_lower_case:
        existing_normalizers = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing_normalizers])
    candidate_ids = (hf_tokenizer.eos_token_id, hf_tokenizer.pad_token_id)
    filler_token_id = next((token_id for token_id in candidate_ids if token_id is not None), 0)
    return hf_tokenizer, Tokenizer(backend, filler=filler_token_id, pool_prompt=config.pool_prompt)
