"""JinaBERT v2, which transformers lacks: BERT with ALiBi and a gated feed-forward block (GEGLU)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers import BertConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.bert.modeling_bert import BertSelfOutput

from embedfit.encoding.torch.model import SequenceGroups, compute_packed_attention
from embedfit.utils.errors import InputError


def compute_alibi_slopes(head_count: int) -> list[float]:
    """Return the slope 2^(-8h/n) for each head h from 1 to n, the largest power of two up to `head_count`.

    Any remaining heads get every second slope of a model with 2n heads.
    """
    base_count = 1 << (head_count.bit_length() - 1)
    base_slopes = [2 ** (-8 * head / base_count) for head in range(1, base_count + 1)]
    extra_slopes = [2 ** (-4 * head / base_count) for head in range(1, 2 * (head_count - base_count), 2)]
    return base_slopes + extra_slopes


class _Embeddings(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, input_ids: Tensor) -> Tensor:
        embeddings = self.word_embeddings(input_ids) + self.token_type_embeddings.weight[0]
        states: Tensor = self.dropout(self.LayerNorm(embeddings))
        return states


class _SelfAttention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)
        self.slopes = compute_alibi_slopes(config.num_attention_heads)

    def forward(self, states: Tensor, groups: SequenceGroups) -> Tensor:
        query, key, value = (
            projection(states).unflatten(2, (len(self.slopes), -1)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        slopes = torch.tensor(self.slopes, device=states.device)
        dropout = self.dropout.p if self.training else 0.0
        output, _ = compute_packed_attention(self, query, key, value, groups=groups, dropout=dropout, slopes=slopes)
        return output.flatten(2)


class _GatedFeedForward(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.gated_layers = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.wo = nn.Linear(config.intermediate_size, config.hidden_size)
        self.layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, states: Tensor) -> Tensor:
        gate, value = self.gated_layers(states).chunk(2, -1)
        output: Tensor = self.layernorm(self.wo(self.dropout(gelu(gate) * value)) + states)
        return output


class _Layer(GradientCheckpointingLayer):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.attention = nn.ModuleDict({"self": _SelfAttention(config), "output": BertSelfOutput(config)})
        self.mlp = _GatedFeedForward(config)

    def forward(self, states: Tensor, groups: SequenceGroups) -> Tensor:
        attention_output = self.attention["self"](states, groups)
        output: Tensor = self.mlp(self.attention["output"](attention_output, states))
        return output


class JinaBertModel(PreTrainedModel):
    """The attribute names match the state-dict keys of the published checkpoints."""

    config_class = BertConfig
    base_model_prefix = "bert"
    supports_gradient_checkpointing = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if getattr(config, "feed_forward_type", "geglu") != "geglu" or "qk-post-norm" in str(config.to_dict()):
            raise InputError("this variant of JinaBERT is not supported. embedfit runs only the GEGLU text models.")
        self.embeddings = _Embeddings(config)
        self.layers = [_Layer(config) for _ in range(config.num_hidden_layers)]
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList(self.layers)})
        self.post_init()  # type: ignore[no-untyped-call]

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings.word_embeddings

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, groups: SequenceGroups | None = None, **_: Any
    ) -> BaseModelOutput:
        """Run a packed row with `groups`, or right-padded rows with `attention_mask`, which are packed internally."""
        mask = None if attention_mask is None or groups else attention_mask.bool()
        if mask is not None:
            input_ids = input_ids[mask][None]
            groups = SequenceGroups(mask.sum(1).tolist(), mask.device)
        states = self.embeddings(input_ids)
        for layer in self.layers:
            states = layer(states, groups)
        if mask is not None:
            states = states.new_zeros(*mask.shape, states.shape[-1]).index_put((mask,), states[0])
        return BaseModelOutput(last_hidden_state=states)
