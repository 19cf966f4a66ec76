"""Prepacked weights give the results of the eager path, or are not used."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
from numpy.testing import assert_allclose

from embedfit import Encoder
from embedfit.encoding.torch import matmul, prepacked

QUERIES = [tiny.text(word_count, seed) for seed, word_count in enumerate([3, 5, 4, 3, 20, 19, 21, 0])]


def is_prepacked(encoder):
    return encoder.backend._fast_path.forward not in (None, encoder.backend.model.compute_states)


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "modernbert", "llama", "mistral"])
def test_single_short_texts_match_sentence_transformers(models, model_type, onednn):
    model = models(model_type, pooling="weightedmean")
    encoder = Encoder(model, device="cpu")
    with ThreadPoolExecutor(3) as executor:
        actual = np.array(list(executor.map(encoder.encode, QUERIES)))
    assert_allclose(actual, tiny.stock_vectors(model, QUERIES), atol=1e-5)
    assert is_prepacked(encoder) == torch.backends.mkl.is_available()
    assert_allclose(copy.deepcopy(encoder).encode(QUERIES[0]), actual[0], atol=1e-6)


def test_short_text_has_a_bitwise_reproducible_embedding(bert, onednn):
    encoder = Encoder(bert, device="cpu")
    assert len({encoder.encode(QUERIES[4]).tobytes() for _ in range(8)}) == 1


def test_incorrect_prepacked_layer_is_not_used(bert, monkeypatch):
    monkeypatch.setattr(matmul, "is_onednn_faster", lambda: False)
    monkeypatch.setattr(
        prepacked, "_compute_panel_linear", lambda _panels, _count, bias, states: bias.expand(*states.shape[:-1], -1)
    )
    encoder = Encoder(bert, device="cpu")
    assert_allclose([encoder.encode(query) for query in QUERIES], tiny.stock_vectors(bert, QUERIES), atol=1e-5)
    assert not is_prepacked(encoder)
