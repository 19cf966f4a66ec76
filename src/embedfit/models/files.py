"""Locate a model and its adapters, read the settings that embedfit saved with them, and hash their files."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import msgspec

from embedfit.config.arguments import DEFAULT_MODEL, Boundaries, EncoderArguments, LongTextStrategy
from embedfit.models.config import SentenceTransformerConfig, apply_builtin_prompts, find_remote_code, read_model_config
from embedfit.models.hub import ALLOW_PATTERNS, download_model
from embedfit.utils.errors import EmbedfitError, InputError, ResourceError, summarize_error
from embedfit.utils.files import PathLike, hash_file, resolve_reference
from embedfit.utils.migrations import migrate_model_settings_1
from embedfit.utils.serialization import read_config, read_versioned_json

SETTINGS_FILE = "embedfit.json"
SETTINGS_FORMAT = 2
AFFINE_FILE = "affine.safetensors"
PEFT_CONFIG_FILE = "adapter_config.json"
ONNX_FILE = "onnx/model.onnx"
MODEL_COPY_PATTERN = re.compile(r"model-[0-9a-f]{12}")
"""The directory name of an index's copy of its model."""


class ExportConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The properties of an ONNX export that `TorchBackend` would get from the loaded model."""

    max_position_embeddings: int = msgspec.field(name="context")
    dimension: int
    pad_token_id: int = msgspec.field(name="padding")
    filler_token_id: int = msgspec.field(name="filler")
    """The token that represents an empty text, if the tokenizer adds no special tokens."""
    int8: bool
    graph_file: str = msgspec.field(name="file", default="model.onnx")
    """The path of the graph in the export. The default applies to exports that do not store this key."""


class RoutingConfig(msgspec.Struct, frozen=True, kw_only=True):
    """How a model that was fine-tuned for routing rejects out-of-scope queries."""

    threshold: float | None = None
    none: str | None = None
    """The class label of out-of-scope queries."""


class ExportSource(msgspec.Struct, frozen=True, kw_only=True):
    """A run's model or adapter that an export was created from."""

    path: str
    """The path, relative to the export."""
    sha256: str
    """The digest of its weights."""


class SavedSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `embedfit.json`, which embedfit saves next to a model's standard files."""

    format: int = SETTINGS_FORMAT
    long: LongTextStrategy = "mean"
    chunk_tokens: int | None = None
    boundaries: Boundaries = "tokens"
    base: str | None = None
    """For an adapter, its base model: a hub name, or a path relative to the adapter's directory."""
    base_revision: str | None = None
    base_sha256: str | None = None
    """The digest of a base model in a local directory, which could be overwritten."""
    bidirectional: bool = False
    anchor: int | None = None
    """The id of a converted decoder's sink token, which is prepended to every text."""
    export: ExportConfig | None = None
    routes: RoutingConfig | None = None
    supervised: bool | None = False
    """Whether `fit` trained the model or one that it derives from. None if a format 1 directory does not show it."""
    sources: tuple[ExportSource, ...] = ()
    """For an export, where to find the runs that list its training queries."""


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    """A model's location on disk, its adapters and its configuration. No weights are loaded."""

    name: str
    revision: str | None
    root: Path
    """The directory of the base model, without adapters."""
    hub_name: str | None
    """The hub name of `root`, if it was downloaded. The directory's name is then the commit hash."""
    config: SentenceTransformerConfig
    adapters: tuple[Path, ...] = ()
    sink_token_adapter_index: int | None = None
    """The index of the first adapter that was trained with a sink token, if the base model's weights lack it."""
    saved: SavedSettings = SavedSettings()  # noqa: RUF009 (immutable)
    run: Path | None = None
    """The run directory, if the user named the model by its run."""
    skip_usage_checks: bool = False
    """Whether to accept unsupported settings, as when stored data was computed with these files and must still load."""

    @property
    def exported(self) -> bool:
        """Whether the model is an ONNX export."""
        return self.saved.export is not None

    @property
    def files(self) -> dict[str, Path]:
        """The files that determine the model's embeddings. Indexes and runs store their hashes under these keys."""
        name_patterns = list(ALLOW_PATTERNS)
        path_patterns = ["*", "[0-9]_*/*"]
        if self.exported:
            name_patterns.append("model.onnx*")
            path_patterns.append("onnx/*")
        files = {}
        for index, directory in enumerate([self.root, *self.adapters]):
            prefix = f"adapter-{index}/" if index else ""
            for path in sorted(path for pattern in path_patterns for path in directory.glob(pattern)):
                if path.is_file() and any(map(path.match, name_patterns)):
                    files[prefix + path.relative_to(directory).as_posix()] = path
        return files

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {name: hash_file(path) for name, path in self.files.items()}

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.hashes).encode()).hexdigest()

    def get_reference(self, format_path: Callable[[str], str]) -> str:
        """Return the name to store for this model. Paths go through `format_path`, and hub names are unchanged."""
        components = _split_model_name(self.name)
        return "+".join(format_path(name) if Path(name).expanduser().exists() else name for name in components)

    def replace_config(self, **changes: Any) -> "ModelFiles":
        return replace(self, config=replace(self.config, **changes))

    def check_usage(self, arguments: EncoderArguments) -> "ModelFiles":
        """Return the model to load. Unless `plain_usage` is set, reject one that would not run as its authors meant."""
        if arguments.plain_usage:
            model_files = self if self.exported else self.replace_config(truncate_dim=None)
            return replace(model_files, skip_usage_checks=True)
        if self.skip_usage_checks:
            return self
        if self.config.unsupported_reasons:
            raise InputError(
                f"{self.name} {self.config.unsupported_reasons[0]}. Choose another --model, "
                "or pass --plain-usage to pool its token states and compare them by cosine similarity anyway."
            )
        if self.config.ambiguous_prompts and arguments.query_prompt is None:
            raise InputError(
                f"{self.name} has no prompt named query, but has {', '.join(self.config.ambiguous_prompts)} in "
                "config_sentence_transformers.json. Pass the text of one as --query-prompt, or pass --plain-usage."
            )
        return self


class ModelReference(msgspec.Struct, frozen=True):
    """A stored reference to an additional model that a run or an index needs, such as a reranker."""

    name: str
    """A hub name or a path. In a stored file, the path is relative to that file's directory."""
    revision: str | None
    sha256: str

    @classmethod
    def from_model_files(cls, model_files: ModelFiles, format_path: Callable[[str], str] = str) -> Self:
        return cls(model_files.get_reference(format_path), model_files.revision, model_files.digest)

    def resolve(self, base_directory: Path) -> Self:
        """Return the reference with a relative path resolved against `base_directory`."""
        return msgspec.structs.replace(self, name=resolve_reference(base_directory, self.name))

    def open(self) -> ModelFiles:
        """Locate the model, and check that its files have not changed."""
        model_files = open_model(self.name, self.revision)
        if model_files.digest != self.sha256:
            raise InputError(
                f"This search pipeline was fitted with {self.name}, which has changed since. Fit it again."
            )
        return replace(model_files, skip_usage_checks=True)


def open_model(model: PathLike, revision: str | None = None, *, optional: bool = False) -> ModelFiles:
    """Locate a model by its directory or hub name. `BASE+ADAPTER+ADAPTER` applies adapters in that order.

    With `optional`, the caller can continue without the model, so the hub gets only a short timeout.
    """
    name = os.fspath(model)
    base_name, *adapter_names = _split_model_name(name)
    root, commit = _locate_model(base_name, revision, optional)
    if (root / "receipt.json").exists() and (root / "model").is_dir() and not adapter_names:
        return replace(open_model(root / "model"), name=name, run=root)
    if _is_adapter(root) and not (root / "model.safetensors").exists():
        model_files = _add_adapter(_open_base_model(root), root)
    elif (root / "config.json").exists() or (root / "modules.json").exists():
        config = read_model_config(root, name)
        saved = read_saved_settings(root)
        if saved is None:  # A model that embedfit saved was trained with its saved prompts, and without remote code.
            reasons = (*config.unsupported_reasons, *find_remote_code(config.transformer))
            config = replace(config, unsupported_reasons=reasons)
            config = apply_builtin_prompts(config, base_name if commit else str(root.resolve()))
        model_files = ModelFiles(
            name=name,
            revision=commit,
            root=root,
            hub_name=base_name if commit else None,
            config=config,
            saved=saved or SavedSettings(),
        )
    else:
        hint = f" Did you mean {root / 'model'}?" if (root / "model").is_dir() else ""
        raise InputError(f"{base_name} is not a model: it has no config.json.{hint}")
    for adapter_name in adapter_names:
        directory, _ = _locate_model(adapter_name, None, optional)
        if not _is_adapter(directory):
            raise InputError(f"{adapter_name} is not an adapter: it has neither {PEFT_CONFIG_FILE} nor {AFFINE_FILE}.")
        model_files = _add_adapter(model_files, directory)
    return replace(model_files, name=name, revision=commit)


def read_saved_settings(directory: Path) -> SavedSettings | None:
    """Read `embedfit.json`, or return None if embedfit did not save this model or adapter."""
    if not (directory / SETTINGS_FILE).exists():
        return None
    return read_versioned_json(directory / SETTINGS_FILE, SavedSettings, [partial(migrate_model_settings_1, directory)])


def _split_model_name(name: str) -> list[str]:
    """Split `name` at each `+` that is not part of an existing path."""
    segments = name.split("+")
    for segment_count in range(len(segments), 0, -1):
        first_name = "+".join(segments[:segment_count])
        if segment_count == 1 or os.path.exists(first_name):  # noqa: PTH110 (a name may be too long for a path)
            break
    remaining = segments[segment_count:]
    return [first_name, *_split_model_name("+".join(remaining))] if remaining else [first_name]


def _locate_model(name: str, revision: str | None, optional: bool) -> tuple[Path, str | None]:
    """Return the model's directory and, for a hub model, its commit hash."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path, None
    # A name whose parent directory exists is probably a mistyped path, so it is not sent to the hub.
    has_local_parent = bool(path.parent.name) and path.parent.is_dir() and name != DEFAULT_MODEL
    if path.is_absolute() or name.startswith(".") or name.count("/") > 1 or has_local_parent:
        raise InputError(f"No model directory {name}. For --model, pass a directory or a hub name such as owner/model.")
    snapshot = download_model(name, revision, optional=optional)
    return snapshot, snapshot.name


def _is_adapter(directory: Path) -> bool:
    return (directory / PEFT_CONFIG_FILE).exists() or (directory / AFFINE_FILE).exists()


def _open_base_model(adapter_directory: Path) -> ModelFiles:
    """Locate the base model that an adapter names, and check that it has not changed."""
    saved = read_saved_settings(adapter_directory) or SavedSettings()
    peft_config = read_config(adapter_directory / PEFT_CONFIG_FILE)
    name = saved.base or peft_config.get("base_model_name_or_path") or "unnamed"
    revision = saved.base_revision or peft_config.get("revision")
    try:
        base = open_model(resolve_reference(adapter_directory, name), revision)
        if saved.base_sha256 and saved.base_sha256 != base.digest:
            raise InputError("That directory has changed since the adapter was trained.")
    except (EmbedfitError, RecursionError) as error:
        error_type = ResourceError if isinstance(error, ResourceError) else InputError
        raise error_type(
            f"The adapter {adapter_directory} needs its base model, {name}. {summarize_error(error)} "
            f"To specify the base model, use the form BASE+{adapter_directory}"
        ) from None
    return base


def _add_adapter(base: ModelFiles, directory: Path) -> ModelFiles:
    """Return `base` with the adapter in `directory`, whose saved settings and modules take precedence."""
    saved = read_saved_settings(directory)
    model_files = replace(base, adapters=(*base.adapters, directory), saved=saved or base.saved)
    if (directory / "modules.json").exists():
        config = replace(read_model_config(directory, base.name), transformer=base.config.transformer)
        inherited_reasons = [
            reason for reason in find_remote_code(config.transformer) if reason in base.config.unsupported_reasons
        ]
        config = replace(config, unsupported_reasons=(*config.unsupported_reasons, *inherited_reasons))
        model_files = replace(model_files, config=config)
    if saved:  # The adapter was trained on the base model as embedfit runs it.
        model_files = replace(model_files, skip_usage_checks=True)
    if _is_llm2vec_adapter(directory):
        bidirectional_settings = msgspec.structs.replace(model_files.saved, bidirectional=True)
        model_files = replace(model_files.replace_config(pool_prompt=False), saved=bidirectional_settings)
    if base.saved.anchor is None and model_files.saved.anchor is not None:
        model_files = replace(model_files, sink_token_adapter_index=len(base.adapters))
    return model_files


def _is_llm2vec_adapter(directory: Path) -> bool:
    """Detect a published LLM2Vec adapter by its class names, the only sign that it is bidirectional."""
    peft_classes = read_config(directory / PEFT_CONFIG_FILE).get("auto_mapping")
    model_classes = read_config(directory / "config.json").get("auto_map")
    class_names = str([peft_classes, model_classes])
    return "llm2vec" in class_names.lower() or "_encoder." in class_names
