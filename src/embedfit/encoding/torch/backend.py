"""`TorchBackend`, the loaded model that `Encoder` and the trainer use, and saving in sentence-transformers format."""

import hashlib
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from embedfit.config.arguments import EncoderArguments, Precision, Role
from embedfit.encoding.torch import adapters, devices, loading, matmul, sink_token
from embedfit.encoding.torch.devices import ModelDtypes, choose_device, choose_dtypes, retry_on_oom
from embedfit.encoding.torch.fast_paths import CudaGraphRunner
from embedfit.encoding.torch.loading import suppress_transformers_logging
from embedfit.encoding.torch.model import Dense, EmbeddingModel, Forward
from embedfit.encoding.torch.prepacked import PrepackedRunner
from embedfit.models.config import POOLING_FLAGS, write_legacy_config_keys
from embedfit.models.files import SETTINGS_FILE, ModelFiles, RoutingConfig, SavedSettings
from embedfit.text.spans import MIN_BATCH_TOKENS, ChunkingStrategy, PackedBatch, Span, build_span_layout, pack_spans
from embedfit.utils.arrays import FloatArray
from embedfit.utils.console import ProgressCallback, logger
from embedfit.utils.errors import InputError
from embedfit.utils.serialization import Json, write_json

# The batch size, as tokens times `hidden_size`. On a CPU, a batch should fit in the processor's cache. On a GPU, it
# should amortize the cost of launching kernels.
_BATCH_ELEMENTS = {"cpu": 400_000, "mps": 3_000_000}
_GPU_BATCH_ELEMENTS = 25_000_000
_INT8_PROBE_TEXT = "Please send the invoice again, as the first one went to an address that we no longer use."
_cuda_lock = threading.Lock()  # CUDA graphs share buffers, and no other thread may use the GPU during a capture.


class TorchBackend:
    """Runs a Hugging Face model in PyTorch.

    The weights may be modified only with `training`, which also keeps them in float32 unless the model is large.
    With `language_head`, the model's language modeling head is loaded too.
    """

    def __init__(
        self,
        model_files: ModelFiles,
        arguments: EncoderArguments,
        *,
        training: bool = False,
        language_head: bool = False,
    ) -> None:
        model_files = model_files.check_usage(arguments)
        self.model_files = model_files
        device = choose_device(arguments.device)
        self.device = str(device)

        def load_model(precision: Precision | None) -> None:
            dtypes = choose_dtypes(model_files, device, precision, training)
            advice = "The model does not fit. Free some device memory, or pass --device cpu."
            with suppress_transformers_logging():
                retry_on_oom(partial(self._load, device, dtypes, language_head), lambda: False, advice)

        load_model("float32" if arguments.precision == "int8" else arguments.precision)
        is_default_float16 = arguments.precision is None and self.precision == "float16"
        if is_default_float16 and self.model.has_overflow(self.max_position_embeddings):
            logger.info(f"{model_files.name} overflows in float16, so it runs in float32.")
            load_model("float32")
        self.hidden_size: int = getattr(self.model.text_config, "hidden_size", self.model.state_width)
        self.dimension = self.model.dimension
        self.batch_tokens = max(_BATCH_ELEMENTS.get(device.type, _GPU_BATCH_ELEMENTS) // self.hidden_size, 512)
        self._fast_path: Forward | None = None
        self._quantize_per_call = False
        if arguments.precision == "int8":
            self._enable_int8(training=training)
        elif not (training or language_head or arguments.deterministic):  # A fast path needs constant weights.
            self._fast_path = CudaGraphRunner(self.model) if device.type == "cuda" else PrepackedRunner(self.model)

    def _load(self, device: torch.device, dtypes: ModelDtypes, language_head: bool) -> None:
        model_files = self.model_files
        config = model_files.config
        self.precision = cast(Precision, str(dtypes.compute).removeprefix("torch."))
        self.hf_tokenizer, self.tokenizer = loading.load_tokenizer(model_files)
        model_class = AutoModelForCausalLM if language_head else None
        transformer = loading.load_transformer(model_files, dtypes.weights, model_class)
        if device.type == "cpu":
            loading.detach_from_files(transformer)
            if dtypes.weights == dtypes.compute == torch.float32:
                matmul.enable_onednn(transformer)
        self.language_head: Any = None
        if language_head:
            self.language_head = transformer.get_output_embeddings().requires_grad_(False).to(device)
            transformer = transformer.base_model
        dense_layers = [loading.load_dense(model_files, directory) for directory in config.dense]
        model = EmbeddingModel(transformer, config.pooling, dense_layers, config.truncate_dim, dtypes.compute)
        self.model = model.to(device).eval()

        self.anchor = model_files.saved.anchor
        for index, adapter_directory in enumerate(model_files.adapters):
            if index == model_files.sink_token_adapter_index and self.anchor is not None:
                self.install_sink_token(self.anchor)
            adapters.merge_saved_adapter(transformer, adapter_directory)
        self.model.eval()
        if model_files.saved.bidirectional:
            transformer.config.is_causal = False

        tokenizer_limit = self.hf_tokenizer.model_max_length
        position_count = getattr(model.text_config, "max_position_embeddings", None) or min(tokenizer_limit, 2**17)
        self.max_position_embeddings: int = position_count - model.position_offset
        self.max_seq_length: int = min(config.max_seq_length or tokenizer_limit, self.max_position_embeddings)
        model.probe_state_width(self.max_position_embeddings)
        self._check_state_width()
        model.choose_attention(self.max_position_embeddings)

    def _check_state_width(self) -> None:
        """Compare the probed width of the token states with the widths in the model's config files."""
        model = self.model
        config = self.model_files.config
        pooled_width = model.state_width * len(config.pooling)
        if model.dense:
            in_features = cast(Dense, model.dense[0]).linear.in_features
            if in_features != pooled_width:
                raise InputError(
                    f"The dense layer of {self.model_files.name} has in_features={in_features}, "
                    f"but pooling gives {pooled_width} values."
                )
            return
        saved_by_embedfit = any(
            (path / SETTINGS_FILE).exists() for path in (self.model_files.root, *self.model_files.adapters)
        )
        if saved_by_embedfit and config.pooling_width and config.pooling_width < model.state_width:
            # Releases up to 0.2.0 trained such a model on only the first `hidden_size` dimensions.
            model.truncate_dim = min(model.dimension, config.pooling_width * len(config.pooling))
            self.model_files = self.model_files.replace_config(truncate_dim=model.truncate_dim)

    def _enable_int8(self, *, training: bool) -> None:
        """Quantize the linear layers now or, with `training`, on each call to `pool`, because the weights change."""
        texts = [_INT8_PROBE_TEXT]
        strategy = ChunkingStrategy("truncate", self.max_seq_length, self.max_position_embeddings)
        [probe] = build_span_layout(texts, self.tokenizer(texts), strategy).spans
        matmul.check_int8(self.model, self.build_batches([probe])[0], self.model_files.name)
        self.precision = "int8"
        self._quantize_per_call = training
        if not training:
            self.model.replace_linear_layers(matmul.build_int8_forward)

    def add_projection(self, projection: FloatArray, bias: FloatArray | None = None) -> None:
        """Append a dense layer that maps each embedding `x` to `projection @ x + bias`."""
        model = self.model
        in_features = model.full_dimension
        config = {
            "in_features": in_features,
            "out_features": len(projection),
            "bias": bias is not None,
            "activation_function": "torch.nn.modules.linear.Identity",
        }
        layer = Dense(config, torch.nn.Identity())
        # The dimensions that `truncate_dim` removed get zero weights.
        layer.linear.weight.data = torch.from_numpy(np.pad(projection, ((0, 0), (0, in_features - self.dimension))))
        if bias is not None:
            layer.linear.bias.data = torch.from_numpy(bias)
        model.dense.append(layer.to(model.device))
        model.truncate_dim = None
        self.dimension = model.dimension

    def install_sink_token(self, token_id: int) -> None:
        """Make `token_id` the model's attention sink, and prepend it to every text."""
        self.tokenizer = sink_token.install_sink_token(self.model, self.tokenizer, token_id)
        self.anchor = token_id

    def build_batches(self, spans: Sequence[Span], max_tokens: int | None = None) -> list[PackedBatch]:
        """Pack `spans` into batches within `batch_tokens` and `max_tokens`, balanced across the worker threads."""
        return pack_spans(
            spans,
            min(self.batch_tokens, max_tokens or self.batch_tokens),
            worker_count=devices.count_worker_threads(self.model.device),
            padded=self.model.attention == "padded",
        )

    def pool(self, spans: Sequence[Span], advance: ProgressCallback) -> FloatArray:
        """Return one row for each span. If the device runs out of memory, retry with smaller batches."""
        if self.model.training:
            self.model.eval()
            self._fast_path = None
        advice = "The smallest batch does not fit. Free some device memory, use shorter texts, or pass --device cpu."
        with (
            _cuda_lock if self.model.device.type == "cuda" else nullcontext(),
            self.model.patch_linear_layers(matmul.build_int8_forward) if self._quantize_per_call else nullcontext(),
        ):
            pooled = retry_on_oom(partial(self._pool_batches, spans, advance), self._reduce_batch_tokens, advice)
        if not np.isfinite(pooled).all():
            advice = "Pass --precision float32." if self.precision == "float16" else "Its weights are corrupted."
            raise InputError(f"{self.model_files.name} produced embeddings that are not finite. {advice}")
        return pooled

    def _reduce_batch_tokens(self) -> bool:
        """Halve `batch_tokens`, or return False if it is already at the minimum."""
        if self.batch_tokens <= MIN_BATCH_TOKENS:
            return False
        self.batch_tokens //= 2
        self._fast_path = None  # This releases the memory of the CUDA graphs.
        return True

    def _pool_batches(self, spans: Sequence[Span], advance: ProgressCallback) -> FloatArray:
        batches = self.build_batches(spans)
        pooled = np.empty((len(spans), self.dimension), np.float32)
        if not batches:
            return pooled
        device = self.model.device
        forward = partial(self.model, fast_path=self._fast_path if len(batches) == 1 else None)
        # Use one buffer, because small outputs allocated between large temporaries would fragment the heap.
        outputs = torch.empty(sum(len(batch.span_indices) for batch in batches), self.dimension, device=device)
        offset = 0
        for output in devices.map_in_threads(torch.no_grad()(forward), batches, devices.count_worker_threads(device)):
            outputs[offset : offset + len(output)] = output
            offset += len(output)
            advance(len(output))
        pooled[np.concatenate([batch.span_indices for batch in batches])] = outputs.cpu().numpy()
        return pooled

    def compute_fingerprint(self) -> str:
        """Hash the current weights and every setting that affects a span's embedding."""
        config = self.model.transformer.config.to_dict()
        public_config = {name: value for name, value in config.items() if not name.startswith("_")}
        settings = (self.model.pooling, self.precision, self.model.device.type, self.model.dense, self.dimension)
        digest = hashlib.sha256(repr((sorted(public_config.items()), settings)).encode())
        for parameter in self.model.parameters():
            digest.update(parameter.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def build_saved_settings(
    backend: TorchBackend, strategy: ChunkingStrategy, routes: RoutingConfig | None = None
) -> SavedSettings:
    """Return the contents of `embedfit.json` for the loaded model."""
    return SavedSettings(
        long=strategy.long,
        chunk_tokens=strategy.chunk_tokens,
        boundaries=strategy.boundaries,
        bidirectional=getattr(backend.model.transformer.config, "is_causal", None) is False,
        anchor=backend.anchor,
        routes=routes,
        supervised=backend.model_files.saved.supervised,
    )


def save_model(backend: TorchBackend, directory: Path, prompts: dict[Role, str], settings: SavedSettings) -> None:
    """Save the model in sentence-transformers format. Any adapter must already be merged."""
    # The model is never wrapped here, and transformers' check for a wrapper imports DeepSpeed, which takes seconds.
    with suppress_transformers_logging(), patch("transformers.modeling_utils.unwrap_model", lambda model: model):
        backend.model.transformer.save_pretrained(directory)
        backend.hf_tokenizer.save_pretrained(directory)
    write_legacy_config_keys(directory)
    save_modules(backend, directory, prompts, settings)


def save_modules(backend: TorchBackend, directory: Path, prompts: dict[Role, str], settings: SavedSettings) -> None:
    """Save the pooling config, the dense layers, the prompts, `max_seq_length` and `embedfit.json`.

    The modules are listed under the class names that every release of sentence-transformers accepts.
    """
    write_json(directory / "1_Pooling" / "config.json", _build_pooling_config(backend))
    for index, layer in enumerate(backend.model.dense, 2):
        write_json(directory / f"{index}_Dense" / "config.json", layer.config)
        save_file(layer.state_dict(), directory / f"{index}_Dense" / "model.safetensors")
    class_names = ["Transformer", "Pooling", *["Dense"] * len(backend.model.dense), "Normalize"]
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{class_name}" if index else "",
            "type": f"sentence_transformers.models.{class_name}",
        }
        for index, class_name in enumerate(class_names)
    ]
    write_json(directory / "modules.json", modules)

    config = backend.model_files.config
    transformer_config = {"max_seq_length": backend.max_seq_length, "do_lower_case": config.do_lower_case}
    write_json(directory / "sentence_bert_config.json", transformer_config)
    # The default prompt makes `SentenceTransformer.encode` agree with `Encoder.encode`.
    default_name = "document" if prompts["document"] else None
    model_config: Json = {"prompts": prompts, "default_prompt_name": default_name, "similarity_fn_name": "cosine"}
    if config.truncate_dim:
        model_config["truncate_dim"] = backend.dimension
    write_json(directory / "config_sentence_transformers.json", model_config)
    write_json(directory / SETTINGS_FILE, settings)


def _build_pooling_config(backend: TorchBackend) -> Json:
    modes = backend.model.pooling
    config: Json = {"word_embedding_dimension": backend.model.state_width}
    if list(modes) == [mode for mode in POOLING_FLAGS if mode in modes]:
        config |= {flag: mode in modes for mode, flag in POOLING_FLAGS.items()}
    else:  # The flags cannot express this order of the modes.
        config["pooling_mode"] = modes
    config["include_prompt"] = backend.tokenizer.pool_prompt
    return config
