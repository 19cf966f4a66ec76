"""Read a model's sentence-transformers config, and find the settings that embedfit does not support.

A model with an unsupported setting is rejected, because it would give wrong embeddings. Each reason is the rest of a
sentence whose subject is the model's name, such as "wraps each text in a chat template".
"""

import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from embedfit.config.arguments import Role
from embedfit.utils.errors import InputError
from embedfit.utils.serialization import Json, read_config, read_json, write_json

POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_SUPPORTED_MODULES = ("Transformer", "Pooling", "Dense", "Normalize")
_COSINE_EQUIVALENTS = ("dot", "dot_product", "euclidean")  # On normalized vectors, these rank as cosine does.
_CROSS_ENCODER_REASON = "is a cross-encoder or classifier, which outputs scores and not embeddings"
_FULL_ATTENTION = "full_attention"
_SLIDING_ATTENTION = "sliding_attention"
_MODULE_CONFIG_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# In order of preference. Names are compared in lowercase, with `_` for any separator.
_PROMPT_NAMES: dict[Role, tuple[str, ...]] = {
    "query": ("query", "search_query", "retrieval_query", "web_search_query", "s2p_query", "question"),
    "document": ("document", "passage", "corpus", "search_document", "retrieval_document", "retrieval_passage"),
}
_RETRIEVAL_PROMPT_NAME = re.compile("quer|question|retriev|search", re.IGNORECASE)

# For each `model_type` that was ported from remote code, a pattern for the prefix of the remote class names.
_PORTED_CLASSES = {
    "eurobert": "EuroBert",
    "falcon": "Falcon",
    "gte": "New|Gte",
    "nomic_bert": "NomicBert",
    "phi": "Phi",
    "phi3": "Phi3",
}
# For each group of loading arguments in a Transformer module's config, the file whose settings it overrides.
_ARGUMENT_GROUPS = {
    "config_args": "config.json",
    "config_kwargs": "config.json",
    "model_args": "config.json",
    "model_kwargs": "config.json",
    "tokenizer_args": "tokenizer_config.json",
    "processor_kwargs": "tokenizer_config.json",
}
# These select a precision, a kernel or download options, and do not change the function that the model computes.
_NEUTRAL_ARGUMENTS = {
    "add_pooling_layer",
    "attn_implementation",
    "cache_dir",
    "device_map",
    "dtype",
    "local_files_only",
    "low_cpu_mem_usage",
    "padding_side",
    "torch_dtype",
    "trust_remote_code",
    "unpad_inputs",
    "use_cache",
    "use_fast",
    "use_memory_efficient_attention",
    "use_safetensors",
}
_UNSUPPORTED_SETTINGS = (
    "query_length",
    "document_length",
    "query_expansion",
    "processing_kwargs",
    "tokenizer_name_or_path",
)
_TASK_HEADS = (
    r"\w*lm_head|cls|(pre_|sop_)?classifier|classification_head|score|qa_outputs|pooler|(\w+_)?predictions"
    r"|vocab_(transform|layer_norm|projector)|embed_out|mtp"
)
_STALE_TENSORS = r"position_ids|token_type_ids|inv_freq|masked_bias|final_logits_bias|(attn|attention)\.bias"
_IGNORABLE_WEIGHT = re.compile(
    rf"(^|\.)({_TASK_HEADS})\.|^(head|decoder)\.|(^|\.)({_STALE_TENSORS})$"
    r"|^deberta\.embeddings\.(position_embeddings\._?weight|word_embeddings\._weight)$"  # left in DeBERTa v3
)


@dataclass(frozen=True, kw_only=True)
class SentenceTransformerConfig:
    """The modules, prompts and limits that a model's files specify. The default is mean pooling."""

    transformer: Path
    """The directory of the transformer and its tokenizer."""
    prompts: dict[Role, str]
    has_builtin_prompts: bool = False
    """Whether the prompts come from `prompts.toml`."""
    ambiguous_prompts: tuple[str, ...] = ()
    """For a model without a query prompt, the names of its prompts that may be meant for queries."""
    pooling: tuple[str, ...] = ("mean",)
    pooling_width: int | None = None
    """The width of the token states, according to the Pooling module's config."""
    pool_prompt: bool = True
    """Whether pooling includes the prompt's tokens."""
    dense: tuple[Path, ...] = ()
    """The directories of the Dense modules."""
    truncate_dim: int | None = None
    max_seq_length: int | None = None
    do_lower_case: bool = False
    unsupported_reasons: tuple[str, ...] = ()
    """Why embedfit cannot run the model as its authors intended."""


def read_model_config(directory: Path, model_name: str) -> SentenceTransformerConfig:
    """Read the config of a sentence-transformers model, or return the defaults for a plain Hugging Face model."""
    config = SentenceTransformerConfig(transformer=directory, prompts={"query": "", "document": ""})
    if (directory / "modules.json").exists():
        return _read_modules(config, model_name)
    architectures = read_config(directory / "config.json").get("architectures") or []
    if any(architecture.endswith("ForSequenceClassification") for architecture in architectures):
        return replace(config, unsupported_reasons=(_CROSS_ENCODER_REASON,))
    return config


def apply_builtin_prompts(config: SentenceTransformerConfig, model_name: str) -> SentenceTransformerConfig:
    """If `config` has no prompts, add those that `prompts.toml` lists for `model_name`, a hub name or a path."""
    if any(config.prompts.values()):
        return config
    # In the hub's cache, a model's directory is models--owner--name/snapshots/commit.
    snapshot_match = re.search(r"--([^/\\]+)[/\\]snapshots[/\\]\w+$", model_name)
    base_name = snapshot_match[1] if snapshot_match else Path(model_name).name
    short_name = re.split("--|_", base_name)[-1].lower()
    for family in tomllib.loads(Path(__file__).with_name("prompts.toml").read_text("utf-8"))["family"]:
        if short_name in family["models"]:
            prompts: dict[Role, str] = {"query": family["query"], "document": family["document"]}
            return replace(config, prompts=prompts, has_builtin_prompts=True, ambiguous_prompts=())
    return config


def _read_modules(config: SentenceTransformerConfig, model_name: str) -> SentenceTransformerConfig:
    """Update the default `config` from `modules.json` and `config_sentence_transformers.json`."""
    root = config.transformer
    settings = read_config(root / "config_sentence_transformers.json")
    model_type = settings.get("model_type", "SentenceTransformer")
    if model_type == "CrossEncoder":
        return replace(config, unsupported_reasons=(_CROSS_ENCODER_REASON,))
    reasons: list[str] = []
    if model_type != "SentenceTransformer":
        reasons.append(f"is a {model_type}, but embedfit runs only a SentenceTransformer")

    class_names: list[str] = []
    for module in read_json(root / "modules.json", list[Json]):
        class_name = module["type"].rpartition(".")[2]
        directory = root / module["path"]
        is_supported = module["type"].startswith("sentence_transformers.") and class_name in _SUPPORTED_MODULES
        if not is_supported or (class_name == "Dense" and "Normalize" in class_names):
            raise InputError(
                f"{model_name} has a module that embedfit cannot run: {module['type']}. "
                "The supported modules are Transformer, Pooling, Dense and Normalize, in that order."
            )
        if class_name == "Transformer":
            module_config = _read_transformer_module_config(directory)
            config = replace(
                config,
                transformer=directory,
                max_seq_length=module_config.get("max_seq_length"),
                do_lower_case=bool(module_config.get("do_lower_case")),
            )
            reasons += find_unsupported_settings(module_config, directory)
        elif class_name == "Pooling":
            module_config = read_json(directory / "config.json", Json)
            config = replace(
                config,
                pooling=_parse_pooling_modes(module_config),
                pool_prompt=module_config.get("include_prompt", True),
                pooling_width=module_config.get("word_embedding_dimension"),
            )
        elif class_name == "Dense":
            config = replace(config, dense=(*config.dense, directory))
            if "Pooling" not in class_names:
                reasons.append("applies a Dense module to each token, as a multi-vector model does")
        class_names.append(class_name)

    similarity = settings.get("similarity_fn_name") or "cosine"
    truncate_dim = settings.get("truncate_dim")
    is_normalized = "Normalize" in class_names and not truncate_dim
    if similarity != "cosine" and not (is_normalized and similarity in _COSINE_EQUIVALENTS):
        reasons.append(f"compares embeddings by {similarity} similarity, but embedfit uses cosine similarity")
    prompts = _select_prompts(settings)
    candidates = {} if prompts["query"] else settings.get("prompts") or {}
    ambiguous_names = tuple(name for name, text in candidates.items() if text and _RETRIEVAL_PROMPT_NAME.search(name))
    return replace(
        config,
        prompts=prompts,
        ambiguous_prompts=ambiguous_names,
        truncate_dim=truncate_dim,
        unsupported_reasons=tuple(reasons),
    )


def _read_transformer_module_config(directory: Path) -> Json:
    """Read a Transformer module's settings. Early sentence-transformers named the file after the architecture."""
    configs = (read_config(directory / f"sentence_{name}_config.json") for name in _MODULE_CONFIG_NAMES)
    return next(filter(None, configs), {})


def _parse_pooling_modes(pooling_config: Json) -> tuple[str, ...]:
    flagged_modes = [mode for mode, flag in POOLING_FLAGS.items() if pooling_config.get(flag)]
    modes = pooling_config.get("pooling_mode") or flagged_modes or "mean"
    return (modes,) if isinstance(modes, str) else tuple(modes)


def _select_prompts(settings: Json) -> dict[Role, str]:
    """Select each role's prompt by name. sentence-transformers saves an empty prompt for a role that has none."""
    prompts = settings.get("prompts") or {}
    default_prompt = prompts.get(settings.get("default_prompt_name"), "")
    by_name = {re.sub(r"\W", "_", name.lower()): text for name, text in prompts.items() if text}
    return {
        role: next((by_name[name] for name in names if name in by_name), prompts.get(role, default_prompt) or "")
        for role, names in _PROMPT_NAMES.items()
    }


def find_remote_code(directory: Path) -> Iterator[str]:
    """Find classes in `auto_map` that transformers would silently replace with its own class for the `model_type`."""
    config = read_config(directory / "config.json")
    if config.get("position_embedding_type") == "alibi":  # JinaBERT, which embedfit implements
        return
    prefix = _PORTED_CLASSES.get(config.get("model_type", ""))
    for file_name in ("config.json", "tokenizer_config.json"):
        auto_map = read_config(directory / file_name).get("auto_map") or {}
        entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
        for entry in entries:
            for reference in filter(None, [entry] if isinstance(entry, str) else entry):
                ported = prefix and re.search(rf"\.({prefix})(Config|Model|PreTrainedModel|For[A-Z]\w+)$", reference)
                if "." in reference and not ported:  # a class is referred to as `module.Class`
                    yield f"needs the remote code {reference} (auto_map in {file_name}), which embedfit does not run"


def find_unsupported_settings(config: Json, directory: Path, task: str = "feature-extraction") -> Iterator[str]:
    """Check `config`, the settings of the sentence-transformers Transformer module in `directory`."""
    modalities = config.get("modality_config") or {}
    if "message" in modalities:
        yield "wraps each text in a chat template"
    if config.get("transformer_task", task) != task:
        yield f"runs its transformer for {config['transformer_task']}"
    output_name = modalities.get("text", {}).get("method_output_name", "last_hidden_state")
    if task == "feature-extraction" and output_name != "last_hidden_state":
        yield f"reads its transformer's {output_name} instead of last_hidden_state"
    for setting in _UNSUPPORTED_SETTINGS:
        if config.get(setting):
            yield f"sets {setting}, which embedfit does not apply"
    for group, file_name in _ARGUMENT_GROUPS.items():
        for name, value in (config.get(group) or {}).items():
            if name not in _NEUTRAL_ARGUMENTS and read_config(directory / file_name).get(name) != value:
                yield f"sets {name}={value!r} in {group}, but embedfit reads that setting only from {file_name}"


def find_unused_weights(unexpected_keys: Iterable[str]) -> list[str]:
    """Return the checkpoint's unloaded tensors that are neither task heads nor buffers of older transformers."""
    return sorted(key for key in unexpected_keys if not _IGNORABLE_WEIGHT.search(key))


def find_unsupported_reranker_usage(directory: Path) -> Iterator[str]:
    """Find what a cross-encoder requires beyond a tokenized pair and a standard sequence classification head."""
    yield from find_remote_code(directory)
    yield from find_unsupported_settings(
        _read_transformer_module_config(directory), directory, "sequence-classification"
    )
    prompts = read_config(directory / "config_sentence_transformers.json").get("prompts") or {}
    for name in filter(prompts.get, prompts):
        yield f"has the prompt {name!r}, which embedfit does not apply to a cross-encoder"
    if (directory / "modules.json").exists():
        for module in read_json(directory / "modules.json", list[Json])[1:]:
            yield f"has the module {module['type']}, which embedfit does not run in a cross-encoder"
    else:  # sentence-transformers then applies any chat template that the tokenizer has
        has_template = read_config(directory / "tokenizer_config.json").get("chat_template")
        if has_template or (directory / "chat_template.jinja").exists():
            yield "wraps each pair in a chat template"


def write_legacy_config_keys(directory: Path) -> None:
    """Add the settings that transformers 5 renamed to a saved model's configs, under their earlier names.

    Without them, transformers 4.57 and text-embeddings-inference fail, or silently use different defaults.
    """
    config = read_config(directory / "config.json")
    write_json(directory / "config.json", {**config, **_build_legacy_model_keys(config)})

    tokenizer_config = read_config(directory / "tokenizer_config.json")
    if tokenizer_config.get("tokenizer_class") == "TokenizersBackend":
        tokenizer_config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(tokenizer_config.get("extra_special_tokens"), list):
        tokenizer_config["additional_special_tokens"] = tokenizer_config.pop("extra_special_tokens")
    write_json(directory / "tokenizer_config.json", tokenizer_config)


def _build_legacy_model_keys(config: Json) -> Json:
    legacy_keys = {"torch_dtype": config["dtype"]} if "dtype" in config else {}
    rope: Json = config.get("rope_parameters") or {}
    if config.get("model_type") == "modernbert":
        legacy_keys["global_rope_theta"] = rope[_FULL_ATTENTION]["rope_theta"]
        legacy_keys["local_rope_theta"] = rope[_SLIDING_ATTENTION]["rope_theta"]
        legacy_keys["global_attn_every_n_layers"] = [*config["layer_types"], _FULL_ATTENTION].index(_FULL_ATTENTION, 1)
        return legacy_keys
    if _SLIDING_ATTENTION in rope:  # Gemma 3
        legacy_keys["rope_local_base_freq"] = rope[_SLIDING_ATTENTION]["rope_theta"]
    rope = rope.get(_FULL_ATTENTION, rope)
    if "rope_theta" in rope:
        legacy_keys["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            legacy_keys["rope_scaling"] = rope
    return legacy_keys
