"""The unsupervised objectives that convert a decoder into an encoder: masked next-token prediction and SimCSE."""

from collections.abc import Sequence
from random import Random

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from torch.utils.checkpoint import checkpoint

from embedfit.config.arguments import ConversionArguments, ConversionStageConfig
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.text.spans import Span
from embedfit.text.tokens import BYTES_PER_TOKEN, Tokens, pack_token_ids, unpack_token_ids
from embedfit.training.objectives import Batch, Objective, compute_contrastive_loss
from embedfit.training.step import set_dropout
from embedfit.utils.arrays import deduplicate
from embedfit.utils.errors import InputError

_MAX_LOGITS_PER_BLOCK = 16_000_000
# BERT's scheme, as cumulative probabilities: a selected token is masked, randomized or left unchanged.
_MASK_PROBABILITY = 0.8
_MASK_OR_RANDOM_PROBABILITY = 0.9


class MaskedNextToken(Objective[str]):
    """Mask some tokens, and predict token i from the hidden state at i - 1, as the language head was trained to do.

    Each of those hidden states is a span of one token, so logits are computed only for the masked positions.
    """

    def __init__(
        self,
        texts: Sequence[str],
        backend: TorchBackend,
        settings: ConversionArguments,
        stage_config: ConversionStageConfig,
        seed: int,
    ) -> None:
        super().__init__(texts, stage_config.batch_size, seed)
        self.backend = backend
        self.settings = settings
        self.max_length = min(stage_config.tokens, backend.max_position_embeddings)
        tokenizer = backend.hf_tokenizer
        self.vocab_size: int = tokenizer.vocab_size
        self.mask_token_id: int | None = tokenizer.mask_token_id
        if self.mask_token_id is None:
            encoded_underscore = unpack_token_ids(backend.tokenizer(["_"])[0].content)
            self.mask_token_id = tokenizer.get_vocab().get("_", encoded_underscore[-1])

    def build_batch(self, examples: list[str], rng: Random) -> Batch:
        spans = []
        labels = []
        for tokens in self.backend.tokenizer(examples):
            content_length = max(self.max_length - tokens.overhead, 2)
            start = rng.randrange(max(tokens.length - content_length, 0) + 1)
            token_ids = unpack_token_ids(tokens.build_sequence(start, start + content_length)).tolist()
            first_position = max(len(tokens.head) // BYTES_PER_TOKEN, 1)
            positions = range(first_position, len(token_ids) - len(tokens.tail) // BYTES_PER_TOKEN)
            masked_positions = [position for position in positions if rng.random() < self.settings.mask_share]
            if not masked_positions:
                masked_positions = rng.sample(positions, min(len(positions), 1))
            labels += [token_ids[position] for position in masked_positions]
            for position in masked_positions:
                random_value = 0 if self.settings.mask_all else rng.random()
                if random_value < _MASK_PROBABILITY:
                    token_ids[position] = self.mask_token_id
                elif random_value < _MASK_OR_RANDOM_PROBABILITY:
                    token_ids[position] = rng.randrange(self.vocab_size)
            spans += build_prediction_spans(pack_token_ids(token_ids), masked_positions)
        if not spans:
            raise InputError("The texts of a batch are too short to mask. Increase --least-characters.")
        return Batch(spans, lambda states: self.compute_loss(states, torch.tensor(labels, device=states.device)))

    def compute_loss(self, hidden_states: Tensor, labels: Tensor) -> Tensor:
        """Compute the mean cross-entropy in blocks. With several blocks, the backward pass recomputes their logits."""
        head = self.backend.language_head
        softcap = getattr(self.backend.model.transformer.config, "final_logit_softcapping", None)

        def compute_block_loss(block_states: Tensor, block_labels: Tensor) -> Tensor:
            logits = head(block_states.to(head.weight.dtype)).float()
            if self.backend.anchor is not None:  # a tied head contains the sink token's very large embedding
                logits = logits.index_fill(1, block_labels.new_tensor([self.backend.anchor]), -1e4)
            if softcap:
                logits = torch.tanh(logits / softcap) * softcap
            return cross_entropy(logits, block_labels, reduction="sum")

        block_size = max(_MAX_LOGITS_PER_BLOCK // len(head.weight), 1)
        if len(labels) <= block_size:
            return compute_block_loss(hidden_states, labels) / len(labels)
        blocks = zip(hidden_states.split(block_size), labels.split(block_size), strict=True)
        block_losses = [checkpoint(compute_block_loss, *block, use_reentrant=False) for block in blocks]
        return torch.stack(block_losses).sum() / len(labels)


def build_prediction_spans(sequence: bytes, masked_positions: Sequence[int]) -> list[Span]:
    """Return a span for the hidden state before each masked position."""
    return [Span(sequence, position - 1, position) for position in masked_positions]


class SimCse(Objective[str]):
    """Encode each sentence twice with dropout. The two views are a positive pair, with in-batch negatives."""

    def __init__(
        self,
        texts: Sequence[str],
        backend: TorchBackend,
        stage_config: ConversionStageConfig,
        temperature: float,
        seed: int,
    ) -> None:
        super().__init__(texts, stage_config.batch_size, seed)
        self.backend = backend
        self.temperature = temperature
        self.max_length = min(stage_config.tokens, backend.max_position_embeddings)

    def build_spans(self, sentences: Sequence[str], views: Sequence[int] = (0,)) -> list[Span]:
        """Return a span for each view of each distinct truncated sentence."""
        sequences, _ = deduplicate([self._truncate(tokens) for tokens in self.backend.tokenizer(sentences)])
        return [Span(sequence, 0, len(sequence) // BYTES_PER_TOKEN, view) for view in views for sequence in sequences]

    def build_batch(self, examples: list[str], rng: Random) -> Batch:
        def compute_loss(pooled: Tensor) -> Tensor:
            first_view, second_view = normalize(pooled).chunk(2)
            if torch.allclose(first_view, second_view, atol=1e-6, rtol=0):
                raise InputError("The two views of each sentence are equal: this model ignores attention dropout.")
            is_positive = torch.eye(len(first_view), dtype=torch.bool, device=first_view.device)
            return compute_contrastive_loss(first_view @ second_view.T, is_positive, is_positive, self.temperature)

        return Batch(self.build_spans(examples, views=(0, 1)), compute_loss)

    @torch.no_grad()
    def check_views_differ(self, dropout: float, attention_dropout: float) -> None:
        """Compute the loss of two sentences, so that a model that ignores dropout fails before training starts."""
        model = self.backend.model
        batch = self.build_batch(list(self.examples[:2]), Random(0))
        set_dropout(model.train(), dropout, attention_dropout)
        packed_batches = self.backend.build_batches(batch.spans)
        order = np.argsort(np.concatenate([packed.span_indices for packed in packed_batches]))
        batch.compute_loss(torch.cat([model(packed) for packed in packed_batches])[order])

    def _truncate(self, tokens: Tokens) -> bytes:
        return tokens.build_sequence(0, max(self.max_length - tokens.overhead, 1))
