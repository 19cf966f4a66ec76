"""The embedding model, which maps a packed batch of tokens to pooled spans, for both encoding and training.

A packed batch concatenates its sequences into one row without padding. `compute_packed_attention` keeps the sequences
separate, and is installed in unmodified transformers models through their `AttentionInterface`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, linear, scaled_dot_product_attention
from transformers import AttentionInterface

from embedfit.text.spans import PackedBatch, Span, count_tokens, pack_spans, round_up_to_power_of_two
from embedfit.text.tokens import pack_token_ids
from embedfit.utils.arrays import IntArray, compute_offsets, concatenate_ranges
from embedfit.utils.console import logger

AttentionMode = Literal["fused", "grouped", "padded"]
"""`fused` is CUDA's variable-length kernel, `grouped` batches sequences by length, and `padded` is the model's own."""
Forward = Callable[[PackedBatch], Tensor]
"""A function from a batch to its token states."""
LinearForwardFactory = Callable[[nn.Linear], Callable[[Tensor], Tensor]]
"""A function that builds a replacement `forward` for a linear layer."""

_PACKED_ATTENTION_NAME = "embedfit_packed"
_QUERY_BLOCK_SIZE = 512
_MIN_BUCKET_LENGTH = 16


class VarlenBounds(NamedTuple):
    """The sequence bounds of a packed row, for the fused CUDA kernel. A CUDA graph fixes only `max_length`."""

    offsets: Tensor
    max_length: int


class LengthBucket(NamedTuple):
    """Sequences of similar length as a padded matrix, whose row and column counts are powers of two."""

    token_indices: Tensor
    """For each element of the matrix, its index in the packed row. Padding repeats a real token."""
    key_mask: Tensor
    """The elements that can be attended to. A padding row has one, so that its softmax is defined."""
    unpad_indices: Tensor
    """The indices of the real tokens in the flattened matrix."""


class SequenceGroups:
    """The sequences of a packed row, in groups that each take one attention call. All layers use the same groups."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.device = device
        self.shapes = [(len(list(group)), length) for length, group in groupby(lengths)]
        """The sequence count and the length of each group of consecutive sequences with equal lengths."""

    @cached_property
    def buckets(self) -> list[LengthBucket] | None:
        """The padded groups to use instead of `shapes` on a device with a cost for each new shape."""
        return _build_length_buckets(self.lengths, self.device) if has_per_shape_overhead(self.device) else None


def has_per_shape_overhead(device: torch.device) -> bool:
    """Return whether new tensor shapes are expensive: cuDNN builds a plan for each, and MPS a graph."""
    return device.type != "cpu"


def _build_length_buckets(lengths: list[int], device: torch.device) -> list[LengthBucket]:
    buckets = []
    start = 0
    for width, group in groupby(lengths, lambda length: max(round_up_to_power_of_two(length), _MIN_BUCKET_LENGTH)):
        group_lengths = list(group)
        padding_row_count = round_up_to_power_of_two(len(group_lengths)) - len(group_lengths)
        row_lengths = np.array(group_lengths + [0] * padding_row_count)
        columns = np.arange(width)
        is_token = columns < row_lengths[:, None]
        token_indices = np.where(is_token, compute_offsets(row_lengths)[:-1, None] + columns, 0) + start
        buckets.append(
            LengthBucket(
                token_indices=torch.from_numpy(token_indices).to(device),
                key_mask=torch.from_numpy(is_token | (columns == 0)).to(device),
                unpad_indices=torch.from_numpy(np.flatnonzero(is_token)).to(device),
            )
        )
        start += sum(group_lengths)
    return buckets


def compute_packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    groups: SequenceGroups | None = None,
    bounds: VarlenBounds | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    slopes: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Compute attention within each sequence of a packed row.

    The inputs have the shape (1, heads, tokens, head size), and the output has (1, tokens, heads, head size). `slopes`
    are ALiBi slopes. With `bounds`, the fused kernel runs if it supports the arguments. Otherwise `groups` is required.
    """
    if any(kwargs.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("packed attention does not support soft capping, learned sinks or a position bias")
    causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    max_distance = None
    if sliding_window is not None:  # In transformers, a bidirectional window includes its edge and a causal one not.
        max_distance = sliding_window - 1 if causal else getattr(module.config, "sliding_window", sliding_window)
    if (heads_per_key := query.shape[1] // key.shape[1]) > 1:
        key = key.repeat_interleave(heads_per_key, 1)
        value = value.repeat_interleave(heads_per_key, 1)

    # The fused kernel supports neither dropout nor a bias, and would silently omit them.
    if bounds and not dropout and slopes is None:
        return _compute_fused_attention(query, key, value, bounds, scaling, causal, max_distance), None
    if groups is None:
        raise NotImplementedError("the fused kernel does not support dropout or a bias")

    def compute_attention(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None = None) -> Tensor:
        if slopes is None and (max_distance is None or max_distance >= q.shape[2] - 1):
            return scaled_dot_product_attention(q, k, v, key_mask, dropout, is_causal=causal, scale=scaling)
        return _compute_blockwise_attention(
            q, k, v, key_mask, dropout=dropout, scaling=scaling, causal=causal, max_distance=max_distance, slopes=slopes
        )

    outputs = []
    if groups.buckets is not None:
        for bucket in groups.buckets:
            q, k, v = (
                tensor[0].transpose(0, 1)[bucket.token_indices].transpose(1, 2) for tensor in (query, key, value)
            )
            key_mask = None if causal else bucket.key_mask[:, None, None]  # A causal mask already hides right padding.
            outputs.append(compute_attention(q, k, v, key_mask).transpose(1, 2).flatten(0, 1)[bucket.unpad_indices])
        return torch.cat(outputs)[None], None
    if groups.shapes == [(1, query.shape[2])]:
        return compute_attention(query, key, value).transpose(1, 2), None
    token_counts = [sequence_count * length for sequence_count, length in groups.shapes]
    split_inputs = [tensor.squeeze(0).transpose(0, 1).split(token_counts) for tensor in (query, key, value)]
    for shape, *group_inputs in zip(groups.shapes, *split_inputs, strict=True):
        q, k, v = (tensor.unflatten(0, shape).transpose(1, 2) for tensor in group_inputs)
        outputs.append(compute_attention(q, k, v).transpose(1, 2).flatten(0, 1))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None], None


def _compute_fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: VarlenBounds,
    scaling: float | None,
    causal: bool,
    max_distance: int | None,
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    offsets, max_length = bounds
    q, k, v = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    left_window = -1 if max_distance is None else max_distance  # -1 is unlimited.
    window_size = (left_window, 0 if causal else left_window)
    output = varlen_attn(q, k, v, offsets, offsets, max_length, max_length, scale=scaling, window_size=window_size)
    assert isinstance(output, Tensor)
    return output[None]


def _compute_blockwise_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_mask: Tensor | None,
    *,
    dropout: float,
    scaling: float | None,
    causal: bool,
    max_distance: int | None,
    slopes: Tensor | None,
) -> Tensor:
    """Compute sliding-window or ALiBi attention for one block of queries at a time, to avoid a quadratic mask."""
    length = query.shape[2]
    max_distance = length if max_distance is None else max_distance
    positions = torch.arange(length, device=query.device)
    outputs = []
    for start in range(0, length, _QUERY_BLOCK_SIZE):
        query_range = slice(start, start + _QUERY_BLOCK_SIZE)
        key_range = slice(max(start - max_distance, 0), query_range.stop + (0 if causal else max_distance))
        distance = positions[query_range, None] - positions[key_range]
        mask = (distance <= max_distance) & (distance >= (0 if causal else -max_distance))
        if key_mask is not None:  # A padding token attends to itself, so that its softmax is defined.
            mask = (mask & key_mask[..., key_range]) | (distance == 0)
        if slopes is not None:
            penalty = distance.abs().float().masked_fill(~mask, torch.inf)
            mask = (-slopes[None, :, None, None] * penalty).to(query.dtype)
        output = scaled_dot_product_attention(
            query[:, :, query_range],
            key[:, :, key_range],
            value[:, :, key_range],
            mask,
            dropout_p=dropout,
            scale=scaling,
        )
        outputs.append(output)
    return torch.cat(outputs, 2)


class Dense(nn.Module):
    """The Dense module of sentence-transformers, with the same state-dict keys."""

    def __init__(self, config: dict[str, Any], activation: nn.Module) -> None:
        super().__init__()
        self.config = config
        self.activation_function = activation
        in_features = config["in_features"]
        out_features = config["out_features"]
        self.linear = nn.Linear(in_features, out_features, bias=config.get("bias", True))
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            is_square = in_features == out_features
            self.residual = nn.Identity() if is_square else nn.Linear(in_features, out_features, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        """Compute in float32, even if DeepSpeed has cast the weights to half precision."""
        bias = None if self.linear.bias is None else self.linear.bias.float()
        output: Tensor = self.activation_function(linear(vectors, self.linear.weight.float(), bias))
        if isinstance(self.residual, nn.Linear):
            return output + linear(vectors, self.residual.weight.float())
        return output if self.residual is None else output + vectors


class EmbeddingModel(nn.Module):
    """A transformer, followed by pooling and optional dense layers."""

    def __init__(
        self,
        transformer: Any,
        pooling: tuple[str, ...],
        dense: list[Dense],
        truncate_dim: int | None,
        compute_dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.transformer = transformer
        self.pooling = pooling
        self.dense = nn.Sequential(*dense)
        self.truncate_dim = truncate_dim
        self.compute_dtype = compute_dtype
        self.state_width = 0  # `probe_state_width` sets this.
        self.attention: AttentionMode = "padded"
        self.default_attn_implementation = transformer.config._attn_implementation
        self.pad_token_id = getattr(transformer.config.get_text_config(), "pad_token_id", None) or 0
        # In RoBERTa and related models, position ids start after the padding index.
        padding_index = getattr(getattr(transformer, "embeddings", None), "padding_idx", None)
        self.position_offset: int = 0 if padding_index is None else padding_index + 1

    @property
    def text_config(self) -> Any:
        """The transformer's config, or the text config nested in it."""
        return self.transformer.config.get_text_config()

    @property
    def full_dimension(self) -> int:
        """The embedding dimension before `truncate_dim` applies."""
        if self.dense:
            return cast(Dense, self.dense[-1]).linear.out_features
        return self.state_width * len(self.pooling)

    @property
    def dimension(self) -> int:
        return min(self.truncate_dim or self.full_dimension, self.full_dimension)

    @property
    def device(self) -> torch.device:
        return cast(torch.device, self.transformer.device)

    @property
    def non_embedding_parameter_count(self) -> int:
        """The number of parameters outside the embedding tables, which determines the compute per token."""
        table_size = sum(module.weight.numel() for module in self.modules() if isinstance(module, nn.Embedding))
        return max(sum(parameter.numel() for parameter in self.parameters()) - table_size, 1)

    def forward(self, batch: PackedBatch, fast_path: Forward | None = None) -> Tensor:
        """Return one unnormalized float32 row for each span of `batch`. `fast_path` replaces `compute_states`."""
        states = (fast_path or self.compute_states)(batch).float()
        vectors: Tensor = self.dense(torch.cat([self._pool(states, batch, mode) for mode in self.pooling], 1))
        return vectors[:, : self.dimension]

    def compute_states(self, batch: PackedBatch) -> Tensor:
        """Return the last hidden state of each token. This is the eager path, which every fast path must match."""
        if self.attention == "padded":
            return self._run_padded(*self.to_device(*batch.to_padded(self.pad_token_id)))
        input_ids, position_ids, offsets = self.to_packed_tensors(batch)
        bounds = VarlenBounds(offsets, int(batch.lengths.max())) if self.attention == "fused" else None
        return self.run_packed(input_ids, position_ids, bounds, SequenceGroups(batch.lengths.tolist(), self.device))

    def run_packed(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        bounds: VarlenBounds | None,
        groups: SequenceGroups | None = None,
    ) -> Tensor:
        """Run the transformer on one packed row. CUDA graphs and `torch.compile` wrap this method."""
        with self._create_autocast_context():
            output = self.transformer(
                input_ids=input_ids[None], position_ids=position_ids[None], bounds=bounds, groups=groups
            )
        return cast(Tensor, output.last_hidden_state.squeeze(0))

    def _run_padded(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Run the transformer on padded rows, with its default attention implementation."""
        with self._create_autocast_context():
            output = self.transformer(input_ids=input_ids, attention_mask=attention_mask.long())
        return cast(Tensor, output.last_hidden_state[attention_mask])

    def _create_autocast_context(self) -> AbstractContextManager[Any]:
        if self.compute_dtype == torch.float32:
            return nullcontext()
        # With the cache enabled, a CUDA graph would keep stale copies of the cast weights.
        return torch.autocast(self.device.type, self.compute_dtype, cache_enabled=False)

    def _pool(self, states: Tensor, batch: PackedBatch, mode: str) -> Tensor:
        starts: IntArray = batch.ends - 1 if mode == "lasttoken" else batch.starts
        ends: IntArray = batch.starts + 1 if mode == "cls" else batch.ends
        token_indices = concatenate_ranges(starts, ends)
        span_lengths = ends - starts
        span_offsets = compute_offsets(span_lengths)[:-1]
        if mode == "max":
            indices, offsets = self.to_device(token_indices, span_offsets)
            return embedding_bag(indices, states, offsets, mode="max")
        weights = batch.positions[token_indices] + 1.0 if mode == "weightedmean" else np.ones(len(token_indices))
        totals = np.add.reduceat(weights, span_offsets)
        weights /= np.repeat(np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals, span_lengths)
        indices, offsets, token_weights = self.to_device(token_indices, span_offsets, weights.astype(np.float32))
        return embedding_bag(indices, states, offsets, mode="sum", per_sample_weights=token_weights)

    def to_packed_tensors(self, batch: PackedBatch) -> list[Tensor]:
        """Return the token ids, position ids and sequence offsets of `batch`, on the model's device."""
        return self.to_device(
            batch.ids, batch.positions + self.position_offset, compute_offsets(batch.lengths).astype(np.int32)
        )

    def to_device(self, *arrays: Any) -> list[Tensor]:
        """Copy NumPy arrays to the model's device. On CUDA, pinned memory makes the copies asynchronous."""
        device = self.device
        if device.type == "cuda":
            return [torch.from_numpy(array).pin_memory().to(device, non_blocking=True) for array in arrays]
        return [torch.from_numpy(array).to(device) for array in arrays]

    def replace_linear_layers(self, build_forward: LinearForwardFactory) -> list[nn.Linear]:
        """Replace the `forward` of each linear layer in the transformer, and return those layers."""
        layers = [module for module in self.transformer.modules() if isinstance(module, nn.Linear)]
        for layer in layers:
            layer.forward = build_forward(layer)  # type: ignore[method-assign, assignment]
        return layers

    @contextmanager
    def patch_linear_layers(self, build_forward: LinearForwardFactory) -> Iterator[None]:
        """Apply `replace_linear_layers` until the context exits."""
        layers = self.replace_linear_layers(build_forward)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward

    def is_close(self, actual: Tensor, expected: Tensor) -> bool:
        """Return whether the relative error of `actual` is within the rounding error of `compute_dtype`."""
        tolerance = 1e-4 if self.compute_dtype == torch.float32 else 5e-2
        return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())

    def set_attention(self, mode: AttentionMode) -> None:
        self.attention = mode
        implementation = self.default_attn_implementation if mode == "padded" else _PACKED_ATTENTION_NAME
        self.transformer.config._attn_implementation = implementation

    @torch.no_grad()
    def choose_attention(self, max_length: int) -> None:
        """Select the fastest attention mode whose states match those of the default attention on unbatched probes."""
        AttentionInterface.register(_PACKED_ATTENTION_NAME, compute_packed_attention)
        probes = self._build_probes(max_length)
        self.set_attention("padded")
        expected = torch.cat([self.compute_states(batch) for batch in pack_spans(probes, 1)])
        supports_fused = self.device.type == "cuda" and self.compute_dtype != torch.float32
        modes: list[AttentionMode] = ["fused", "grouped"] if supports_fused else ["grouped"]
        for mode in modes:
            self.set_attention(mode)
            try:
                actual = torch.cat([self.compute_states(batch) for batch in pack_spans(probes, count_tokens(probes))])
            except Exception as error:  # A model that cannot run packed batches can raise any type.
                logger.debug("The model does not support %s attention: %r", mode, error)
                continue
            # Compare each sequence separately, so that correct sequences cannot dilute the error of another.
            lengths = sorted((count_tokens([probe]) for probe in probes), reverse=True)
            if all(map(self.is_close, actual.split(lengths), expected.split(lengths))):
                return
        self.set_attention("padded")

    @torch.no_grad()
    def probe_state_width(self, max_length: int) -> None:
        """Measure the width of the token states, which a final projection can make differ from `hidden_size`."""
        [batch] = pack_spans(self._build_probes(max_length)[:1], 1)
        self.state_width = self.compute_states(batch).shape[-1]

    @torch.no_grad()
    def has_overflow(self, max_length: int) -> bool:
        """Return whether a probe gives states that are not finite."""
        batches = pack_spans(self._build_probes(max_length), 1)
        return not all(self.compute_states(batch).isfinite().all() for batch in batches)

    def _build_probes(self, max_length: int) -> list[Span]:
        """Build three short sequences of random tokens, and one that is longer than the model's sliding window."""
        lengths = [9, 9, 7]
        if sliding_window := getattr(self.text_config, "sliding_window", None):
            lengths.append(min(2 * sliding_window + 2, sliding_window + 64))
        vocabulary_size = self.transformer.get_input_embeddings().num_embeddings
        token_ids = np.setdiff1d(np.arange(min(vocabulary_size, 2000)), [self.pad_token_id])
        rng = np.random.default_rng(0)
        sequences = [rng.choice(token_ids, min(length, max_length)).tolist() for length in lengths]
        return [Span(pack_token_ids(sequence), 0, 1) for sequence in sequences]
