"""Export a model as one ONNX graph from token ids to embeddings, and verify the export against the model."""

import logging
import warnings
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import AttentionInterface

from embedfit.config.arguments import EncoderArguments
from embedfit.encoding.encoder import Encoder
from embedfit.encoding.torch.backend import TorchBackend, build_saved_settings, save_modules
from embedfit.encoding.torch.loading import suppress_transformers_logging
from embedfit.encoding.torch.model import EmbeddingModel
from embedfit.models.config import write_legacy_config_keys
from embedfit.models.files import ONNX_FILE, ExportConfig, SavedSettings
from embedfit.utils.arrays import FloatArray
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError, summarize_error
from embedfit.utils.files import remove_path
from embedfit.utils.serialization import read_config, write_json

_FUSED_ATTENTION_NAME = "embedfit_onnx"
_MAX_SINGLE_FILE_BYTES = 1_800_000_000
_FLOAT32_TOLERANCE = 1e-5
_MIN_INT8_COSINE = 0.95
_MAX_PROBE_WORDS = 600
_PROBE_TEXTS = [
    "",
    "Where is my card?",
    "The trial found no effect of vitamin D on fractures in adults over seventy.",
    "Please send the invoice again, as the first one went to an address that we no longer use.",
    "東京から大阪までの行き方",
]


class ExportAccuracy(NamedTuple):
    """How close an export's embeddings of the probe texts are to the model's."""

    max_difference: float
    min_cosine: float


def write_onnx(
    backend: TorchBackend, directory: Path, saved_settings: SavedSettings | None, *, int8: bool
) -> ExportAccuracy:
    """Export and verify the model. `saved_settings` becomes `embedfit.json`, and defaults to the model's settings."""
    original = Encoder.from_backend(backend, EncoderArguments())
    saved_settings = saved_settings or build_saved_settings(backend, original.strategy)
    _write_export_directory(backend, original, directory, saved_settings, int8=int8)
    accuracy = verify_export(original, directory)
    return _quantize_export(original, directory) if int8 else accuracy


def verify_export(original: Encoder, directory: Path) -> ExportAccuracy:
    """Raise `InputError` unless the float32 export in `directory` gives the embeddings of `original`."""
    accuracy = _measure_accuracy(original, directory)
    if not accuracy.max_difference <= _FLOAT32_TOLERANCE:  # The negation also rejects NaN.
        raise InputError(
            f"The export's embeddings differ from the model's by {accuracy.max_difference:.2g}, which exceeds the "
            f"tolerance of {_FLOAT32_TOLERANCE:g}. The export was discarded."
        )
    return accuracy


def can_fuse_attention(backend: TorchBackend) -> bool:
    """Return whether the attention has no sliding window, bias, causal mask or grouped queries."""
    config = backend.model.text_config
    if backend.model.attention == "padded":
        return False
    if getattr(config, "sliding_window", None) or hasattr(config, "num_key_value_heads"):
        return False
    return not any(getattr(module, "is_causal", False) is True for module in backend.model.modules())


def _measure_accuracy(original: Encoder, directory: Path) -> ExportAccuracy:
    """Compare the embeddings of empty, short and long texts, as queries and as documents."""
    words = " ".join(_PROBE_TEXTS).split()
    word_count = min(original.backend.max_seq_length, _MAX_PROBE_WORDS) + 20
    texts = [*_PROBE_TEXTS, " ".join(Random(0).choices(words, k=word_count))]

    def encode_texts(encoder: Encoder) -> FloatArray:
        strategies = [encoder.strategy.to_single_vector()]
        return np.concatenate([encoder.embed(texts, role, strategies)[0].vectors for role in original.prompts])

    expected = encode_texts(original)
    actual = encode_texts(Encoder(directory, device="cpu"))
    return ExportAccuracy(
        max_difference=float(abs(actual - expected).max()), min_cosine=float((actual * expected).sum(1).min())
    )


def _write_export_directory(
    backend: TorchBackend, encoder: Encoder, directory: Path, saved_settings: SavedSettings, *, int8: bool
) -> None:
    """Write the float32 graph, the tokenizer and the sentence-transformers config."""
    export_config = ExportConfig(
        max_position_embeddings=backend.max_position_embeddings,
        dimension=backend.dimension,
        pad_token_id=backend.model.pad_token_id,
        filler_token_id=backend.tokenizer.filler_token_id,
        int8=int8,
        graph_file=ONNX_FILE,
    )
    save_modules(backend, directory, encoder.prompts, msgspec.structs.replace(saved_settings, export=export_config))
    with suppress_transformers_logging():
        backend.model.transformer.config.save_pretrained(directory)
        backend.hf_tokenizer.save_pretrained(directory)
    write_legacy_config_keys(directory)
    backend.tokenizer.backend.save(str(directory / "tokenizer.json"))
    # transformers.js reads the maximum length only from here, and the graph expects right padding.
    overrides = {"model_max_length": backend.max_seq_length, "padding_side": "right"}
    write_json(directory / "tokenizer_config.json", read_config(directory / "tokenizer_config.json") | overrides)
    _export_graph(backend, directory, fuse_attention=can_fuse_attention(backend))


def _export_graph(backend: TorchBackend, directory: Path, *, fuse_attention: bool) -> None:
    model = backend.model
    input_names = ["input_ids", "attention_mask"]
    if not backend.tokenizer.pool_prompt:
        input_names.append("pooling_mask")
    # Optimum takes the first output for the token states. The feature-extraction pipeline of transformers.js pools
    # `logits` in preference to `token_embeddings`, and never reads `sentence_embedding`. So where mean pooling would
    # not give the embedding, `logits` repeats it for every token, and any pooling returns it.
    output_names = ["token_embeddings", "sentence_embedding"]
    repeat_embedding = model.pooling != ("mean",) or bool(model.dense) or model.dimension != model.state_width
    if repeat_embedding:
        output_names.append("logits")
    example_inputs = tuple(torch.full((2, 7), 5 if name == "input_ids" else 1) for name in input_names)

    previous_attention = model.attention
    AttentionInterface.register(_FUSED_ATTENTION_NAME, _emit_fused_attention)
    model.transformer.config._attn_implementation = _FUSED_ATTENTION_NAME if fuse_attention else "eager"
    exporter_logger = logging.getLogger("torch.onnx")
    previous_level = exporter_logger.level
    exporter_logger.setLevel(logging.ERROR)
    try:
        with suppress_transformers_logging(), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _ExportModule(model, fuse_attention, repeat_embedding).eval(),
                example_inputs,
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=[{0: "texts", 1: "tokens"}] * len(input_names),
                opset_version=20,
                verbose=False,
            )
        assert program is not None
        for node in program.model.graph:  # The metadata holds stack traces, which reveal local paths.
            node.metadata_props.clear()
        _save_graph(program.model, directory)
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"{backend.model_files.name} cannot be exported to ONNX: {summarize_error(error.__cause__ or error)}"
        ) from None
    finally:
        exporter_logger.setLevel(previous_level)
        model.set_attention(previous_attention)


def _save_graph(onnx_model: Any, directory: Path) -> None:
    """Save the graph where Optimum and transformers.js expect it. Weights too large for one file are external data."""
    import onnx_ir

    path = directory / ONNX_FILE
    path.parent.mkdir(exist_ok=True)
    weight_bytes = sum(weight.const_value.nbytes for weight in onnx_model.graph.initializers.values())
    use_external_data = weight_bytes > _MAX_SINGLE_FILE_BYTES
    onnx_ir.save(onnx_model, path, external_data=f"{path.name}_data" if use_external_data else None)
    # In transformers.js, "fp32" selects the file name `model.onnx`, so it is also right for int8 weights.
    js_config = {"dtype": "fp32", "use_external_data_format": use_external_data}
    config_path = directory / "config.json"
    write_json(config_path, {**read_config(config_path), "transformers.js_config": js_config})


class _ExportModule(nn.Module):
    """The embedding model with padded inputs, which is what other runtimes provide."""

    def __init__(self, model: EmbeddingModel, fuse_attention: bool, repeat_embedding: bool) -> None:
        super().__init__()
        self.network = model  # The attribute's name is the prefix of the weights' names in the graph.
        self.fuse_attention = fuse_attention
        self.repeat_embedding = repeat_embedding

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, pooling_mask: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        model = self.network
        masks = (
            {"key_padding_mask": attention_mask.int()} if self.fuse_attention else {"attention_mask": attention_mask}
        )
        states = model.transformer(input_ids=input_ids, **masks).last_hidden_state
        mask = (attention_mask if pooling_mask is None else pooling_mask).float()
        pooled = torch.cat([_pool_padded(states, mask, attention_mask.cumsum(1), mode) for mode in model.pooling], 1)
        embeddings = normalize(model.dense(pooled)[:, : model.dimension])
        if self.repeat_embedding:
            return states, embeddings, embeddings[:, None].expand(-1, states.shape[1], -1)
        return states, embeddings


def _pool_padded(states: Tensor, mask: Tensor, positions: Tensor, mode: str) -> Tensor:
    """Pool the `states` that `mask` selects. `positions` start at 1."""
    if mode == "max":
        return states.masked_fill(mask[:, :, None] == 0, -1e30).amax(1)
    counts = mask.cumsum(1)
    weights_by_mode = {"cls": counts == 1, "lasttoken": counts == counts[:, -1:], "weightedmean": positions}
    weights = mask * weights_by_mode.get(mode, 1)
    total = weights.sum(1, keepdim=True)
    return (weights[:, None] @ states)[:, 0] / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _emit_fused_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _attention_mask: Any = None,
    *,
    key_padding_mask: Tensor,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Emit ONNX Runtime's `MultiHeadAttention` operator, which does not materialize the matrix of attention scores."""
    head_count = query.shape[1]
    head_size = query.shape[3]
    query, key, value = (tensor.transpose(1, 2).flatten(2) for tensor in (query, key, value))
    output = torch.onnx.ops.symbolic(
        "com.microsoft::MultiHeadAttention",
        (query, key, value, None, key_padding_mask),
        {"num_heads": head_count, "scale": float(kwargs.get("scaling") or head_size**-0.5)},
        dtype=query.dtype,
        shape=query.shape,
        version=1,
    )
    return output.unflatten(2, (head_count, head_size)), None


def _quantize_export(original: Encoder, directory: Path) -> ExportAccuracy:
    """Replace the float32 graph with an int8 graph. If that is inaccurate, retry with fewer quantized layers."""
    graph_path = directory / ONNX_FILE
    float32_directory = graph_path.parent.rename(directory / "float32")
    for skip_down_projections in (False, True):
        if skip_down_projections:
            logger.info("The int8 model is too inaccurate. Keeping the feed-forward down-projections in float32.")
        else:
            logger.info("Quantizing.")
        _quantize_graph(float32_directory / graph_path.name, directory, skip_down_projections=skip_down_projections)
        accuracy = _measure_accuracy(original, directory)
        if accuracy.min_cosine >= _MIN_INT8_COSINE:
            remove_path(float32_directory)
            return accuracy
    raise InputError(
        f"This model is too inaccurate in int8: an embedding has a cosine similarity of {accuracy.min_cosine:.3f} to "
        f"the original, and the minimum is {_MIN_INT8_COSINE}. Omit --int8."
    )


def _quantize_graph(source_path: Path, directory: Path, *, skip_down_projections: bool) -> None:
    """Apply dynamic int8 quantization to the linear layers. Weights get per-channel scales, for accuracy.

    Activations have one scale per tensor, which a few outliers can dominate. Those arise inside feed-forward blocks,
    so `skip_down_projections` leaves the second matrix multiplication of each block in float32.
    """
    import onnx
    import onnx_ir
    from onnxruntime.quantization import quantize_dynamic

    onnx_model = onnx.load(source_path)
    graph = onnx_model.graph
    del graph.value_info[:]
    excluded_nodes = []
    if skip_down_projections:
        down_projections = {
            weight.name for weight in graph.initializer if len(weight.dims) == 2 and weight.dims[0] > weight.dims[1]
        }
        excluded_nodes = [node.name for node in graph.node if down_projections & set(node.input)]
    quantized_path = source_path.with_name(f"int8-{skip_down_projections}.onnx")

    # The quantizer logs advice to the root logger, which would install a default handler if it had none.
    null_handler = logging.NullHandler()
    logging.root.addFilter(_filter_onnxruntime_record)
    logging.root.addHandler(null_handler)
    try:
        quantize_dynamic(
            onnx_model,
            quantized_path,
            op_types_to_quantize=["MatMul"],
            nodes_to_exclude=excluded_nodes,
            per_channel=True,
            use_external_data_format=True,
            reduce_range=True,  # CPUs without VNNI overflow on full-range weights.
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
    finally:
        logging.root.removeFilter(_filter_onnxruntime_record)
        logging.root.removeHandler(null_handler)
    remove_path((directory / ONNX_FILE).parent)
    _save_graph(onnx_ir.external_data.load_to_model(onnx_ir.load(quantized_path)), directory)


def _filter_onnxruntime_record(record: logging.LogRecord) -> bool:
    """Drop the log records that come from ONNX Runtime."""
    return "onnxruntime" not in record.pathname
