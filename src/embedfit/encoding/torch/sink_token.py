"""Preserve a decoder's attention sink when its attention becomes bidirectional.

Many decoders direct unneeded attention to the first token, whose hidden state is about 100 times larger than the
others. Some identify that token only because it has no other token to attend to. With bidirectional attention they
lose the sink or treat every token as one, and brief training does not repair this. A sink token prevents it: it is
prepended to every text, and its input embedding is already the sink's hidden state.
"""

from typing import Any

import torch
from tokenizers import processors
from torch import Tensor

from embedfit.encoding.torch.model import EmbeddingModel
from embedfit.text.tokens import Tokenizer, unpack_token_ids

_MIN_SINK_NORM_RATIO = 10


def choose_sink_token(hf_tokenizer: Any, tokenizer: Tokenizer) -> int | None:
    """Return the token that already starts every text, or else a special token that is not appended to texts."""
    prefix_ids = unpack_token_ids(tokenizer.leading_special_tokens).tolist()
    if prefix_ids:
        return int(prefix_ids[0])
    suffix_ids = unpack_token_ids(tokenizer.trailing_special_tokens).tolist()
    for token_id in (hf_tokenizer.bos_token_id, hf_tokenizer.eos_token_id, *hf_tokenizer.all_special_ids):
        if token_id is not None and token_id not in suffix_ids:
            return int(token_id)
    return None


def has_sink(model: EmbeddingModel, token_ids: list[int]) -> bool:
    """Return whether, in the middle layer, the first token's state is far larger than those of the other tokens."""
    norms = _compute_middle_layer_states(model, token_ids).float().norm(dim=1)
    return bool(norms[0] > _MIN_SINK_NORM_RATIO * norms[1:].quantile(0.75))


def install_sink_token(model: EmbeddingModel, tokenizer: Tokenizer, token_id: int) -> Tokenizer:
    """Set the token's input embedding to its own middle-layer state, and return a tokenizer that prepends it.

    Both changes are saved with the model, so other libraries need no special handling.
    """
    table = model.transformer.get_input_embeddings()
    sink_state = _compute_middle_layer_states(model, [token_id])[0]
    table.weight.data[token_id] = sink_state / float(getattr(table, "embed_scale", 1.0))
    if not tokenizer.leading_special_tokens:
        special_ids = [token_id, *unpack_token_ids(tokenizer.trailing_special_tokens).tolist()]
        names = [f"special{index}" for index in range(len(special_ids))]
        special_tokens = [
            {"id": name, "ids": [special_id], "tokens": [tokenizer.backend.id_to_token(special_id)]}
            for name, special_id in zip(names, special_ids, strict=True)
        ]
        template = [names[0], "$A", *names[1:]]
        tokenizer.backend.post_processor = processors.TemplateProcessing(template, [*template, "$B"], special_tokens)
    return Tokenizer(tokenizer.backend, filler=tokenizer.filler_token_id, pool_prompt=tokenizer.pool_prompt)


@torch.no_grad()
def _compute_middle_layer_states(model: EmbeddingModel, token_ids: list[int]) -> Tensor:
    previous_attention = model.attention
    model.set_attention("padded")
    try:
        output = model.transformer(input_ids=torch.tensor([token_ids], device=model.device), output_hidden_states=True)
    finally:
        model.set_attention(previous_attention)
    states: Tensor = output.hidden_states[len(output.hidden_states) // 2][0]
    return states
