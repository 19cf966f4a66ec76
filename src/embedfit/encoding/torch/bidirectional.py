"""Enable bidirectional attention in a decoder of any architecture, and verify that it takes effect."""

import numpy as np
import torch
from numpy.linalg import norm

from embedfit.encoding.torch import sink_token
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.encoding.torch.loading import suppress_transformers_logging
from embedfit.text.spans import Span
from embedfit.text.tokens import pack_token_ids, unpack_token_ids
from embedfit.utils.console import discard_progress
from embedfit.utils.errors import InputError


def is_bidirectional(backend: TorchBackend) -> bool:
    """Return whether the first state depends on the last token, both unbatched and in a batch with a longer text."""
    probes = [Span(pack_token_ids(token_ids), 0, 1) for token_ids in ([13, 14, 15], [13, 14, 16])]
    longer_probe = Span(pack_token_ids([13, 14, 17, 18]), 0, 1)
    unbatched = np.concatenate([backend.pool([probe], discard_progress) for probe in probes])
    batched = backend.pool([*probes, longer_probe], discard_progress)
    tolerance = 4 * torch.finfo(torch.float32).eps
    return all(norm(states[0] - states[1]) > tolerance * norm(states[0]) for states in (unbatched, batched))


def find_required_sink_token(backend: TorchBackend, text: str) -> int | None:
    """Return a sink token if the model has an attention sink on `text` when causal, and none when bidirectional.

    This leaves the model bidirectional.
    """
    [tokens] = backend.tokenizer([text])
    token_ids = unpack_token_ids(tokens.build_sequence(0, 32)).tolist()

    def has_sink(*, causal: bool) -> bool:
        backend.model.transformer.config.is_causal = causal
        return len(token_ids) > 1 and sink_token.has_sink(backend.model, token_ids)

    has_causal_sink = has_sink(causal=True)
    has_bidirectional_sink = has_sink(causal=False)
    if has_causal_sink and not has_bidirectional_sink:
        return sink_token.choose_sink_token(backend.hf_tokenizer, backend.tokenizer)
    return None


def set_causal(backend: TorchBackend, causal: bool) -> None:
    """Set `is_causal` in the config. Unlike the attention modules' flags, it is saved, and transformers applies it."""
    backend.model.transformer.config.is_causal = causal
    with suppress_transformers_logging():
        backend.model.choose_attention(backend.max_position_embeddings)
    if not causal and not is_bidirectional(backend):
        raise InputError(
            f"{backend.model_files.name} stays causal with is_causal=False, so it cannot be converted to an encoder. "
            "Recurrent and state-space models cannot attend to later tokens."
        )
