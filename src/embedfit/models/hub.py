"""Download a model from the Hugging Face Hub. A complete snapshot in the local cache is used without a request."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from embedfit.utils.errors import EmbedfitError, InputError, ResourceError, summarize_error
from embedfit.utils.network import clip_hub_timeout
from embedfit.utils.serialization import Json, read_config, read_json

ALLOW_PATTERNS = ["*.json", "*.txt", "*.model", "*.safetensors"]
_DOWNLOAD_PATTERNS = [*ALLOW_PATTERNS, "chat_template.jinja"]
_IGNORE_PATTERNS = ["onnx/*", "openvino/*", "original/*", "consolidated*", "checkpoint-*"]
# A cached snapshot is unusable while it lacks a file that the repository has and that matches one of these.
_REQUIRED_PATTERNS = [
    *("config.json", "[0-9]_*/config.json", "tokenizer.json", "tokenizer_config.json", "embedfit.json"),
    *("modules.json", "config_sentence_transformers.json", "*sentence_*_config.json"),
    *("model.safetensors*", "[0-9]_*/model.safetensors", "adapter_config.json", "adapter_model.safetensors"),
]
_SHORT_TIMEOUT_SECONDS = 2
_MAX_TIMEOUT_SECONDS = 60


def download_model(name: str, revision: str | None, *, optional: bool = False) -> Path:
    """Return the directory of the model's snapshot. A `revision` that is a branch or tag is resolved on each call.

    The timeout is short if a cached snapshot can be used instead, or if the model is `optional`.
    """
    from huggingface_hub import HfApi, constants, snapshot_download

    download = partial(
        snapshot_download, name, revision=revision, allow_patterns=_DOWNLOAD_PATTERNS, ignore_patterns=_IGNORE_PATTERNS
    )
    snapshot = _find_cached_snapshot(download)
    # A snapshot without modules.json may be incomplete: the program that downloaded it may not have needed that file.
    if snapshot and (snapshot / "modules.json").exists() and revision in (None, snapshot.name):
        return snapshot

    clip_hub_timeout()
    default_timeout = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    timeout = _SHORT_TIMEOUT_SECONDS if snapshot or optional else default_timeout
    try:
        # This request tests the connection first, because a download has no timeout.
        model_info = HfApi().model_info(name, revision=revision, timeout=timeout)
        file_names = [file.rfilename for file in model_info.siblings or ()]
        if snapshot and snapshot.name == model_info.sha and _has_all_files(snapshot, file_names):
            return snapshot
        return Path(str(download()))
    except Exception as error:  # The hub client raises errors of many unrelated types.
        if snapshot:
            return snapshot
        raise _convert_download_error(name, error) from None


def _convert_download_error(name: str, error: Exception) -> EmbedfitError:
    """Return an `InputError` if the hub or its client rejected the name, and otherwise a `ResourceError`."""
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

    causes = (error, error.__cause__)
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return InputError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then log in with `hf auth login`, or set HF_TOKEN."
        )
    name_errors = (HFValidationError, RepositoryNotFoundError, RevisionNotFoundError)
    error_type = InputError if any(isinstance(cause, name_errors) for cause in causes) else ResourceError
    return error_type(
        f"No model {name}: it is not a directory, and the download from the hub failed ({summarize_error(error)}). "
        "Check --model. If a download was interrupted, run the command again to resume it."
    )


def _find_cached_snapshot(download: Callable[..., object]) -> Path | None:
    """Return the cached snapshot if it is usable. The hub client compares it with the repository's cached file list."""
    try:
        snapshot = Path(str(download(local_files_only=True, allow_patterns=_REQUIRED_PATTERNS)))
        if not (snapshot / "tokenizer.json").exists():  # The tokenizer is then built from files of any name.
            download(local_files_only=True, allow_patterns=ALLOW_PATTERNS)
    except Exception:  # The hub client raises errors of many unrelated types.
        return None
    return snapshot if _can_load(snapshot) else None


def _has_all_files(snapshot: Path, repository_files: list[str]) -> bool:
    from huggingface_hub.utils._paths import filter_repo_objects

    names = filter_repo_objects(repository_files, allow_patterns=_DOWNLOAD_PATTERNS, ignore_patterns=_IGNORE_PATTERNS)
    return all((snapshot / name).exists() for name in names)


def _can_load(snapshot: Path) -> bool:
    """Check the files that the snapshot itself refers to, because the cache may have no file list."""
    required_files = list(read_config(snapshot / "model.safetensors.index.json").get("weight_map", {}).values())
    if (snapshot / "modules.json").exists():
        for module in read_json(snapshot / "modules.json", list[Json]):
            if "Normalize" in module["type"]:
                continue
            if module["path"]:
                required_files.append(f"{module['path']}/config.json")
            if module["type"].endswith(".Dense"):
                required_files.append(f"{module['path']}/model.safetensors")
    is_adapter = (snapshot / "adapter_config.json").exists() or (snapshot / "affine.safetensors").exists()
    required_patterns = ["*.safetensors"] if is_adapter else ["*.safetensors", "config.json", "tokenizer*"]
    if not all(any(snapshot.rglob(pattern)) for pattern in required_patterns):
        return False
    return all((snapshot / name).exists() for name in required_files)
