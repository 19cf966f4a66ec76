"""Packed attention and pooling give the same embeddings as sentence-transformers."""

import shutil

import pytest
import tiny
from numpy.testing import assert_allclose
from tiny import TEXTS, stock_vectors

from embedfit import Encoder
from embedfit.encoding.torch import model as model_module

PROMPTS = {"query": "query: ", "document": "passage: "}
NATURAL_TEXTS = [
    "",
    "Hello world.",
    " Where is my card? ",
    "東京です。大阪です",
    "The cell divides again and again. " * 90,
]


@pytest.mark.parametrize(
    "model_type", ["bert", "distilbert", "roberta", "xlm-roberta", "modernbert", "mpnet", *tiny.DECODERS]
)
def test_embeddings_match_sentence_transformers(models, model_type):
    model = models(model_type, pooling="lasttoken") if model_type in tiny.DECODERS else models(model_type)
    encoder = Encoder(model, long="truncate")
    assert encoder.backend.model.attention == ("padded" if model_type == "mpnet" else "grouped")
    assert_allclose(encoder.encode(TEXTS), stock_vectors(model, TEXTS), atol=1e-5)


@pytest.mark.parametrize("pooling", ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", ("max", "cls")])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_dense_layers_and_prompts_are_applied(models, pooling, include_prompt):
    model = models("bert", pooling=pooling, dense=True, prompts=PROMPTS, include_prompt=include_prompt)
    encoder = Encoder(model, long="truncate")
    for role in PROMPTS:
        assert_allclose(encoder.encode(TEXTS, role), stock_vectors(model, TEXTS, role), atol=1e-5)


@pytest.mark.parametrize("tokenizer_type", ["bpe", "unigram"])
def test_prompt_is_tokenized_together_with_its_text(models, tokenizer_type):
    model = models("bert", prompts=PROMPTS, style=tokenizer_type)
    actual = Encoder(model, long="truncate").encode(TEXTS, "query")
    assert_allclose(actual, stock_vectors(model, TEXTS, "query"), atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        tiny.MINILM,
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "sentence-transformers/all-mpnet-base-v2",
                "intfloat/e5-small-v2",
                "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
                "ibm-granite/granite-embedding-small-english-r2",
                "nomic-ai/modernbert-embed-base",
            )
        ),
    ],
)
def test_pretrained_models_match_sentence_transformers(model):
    encoder = Encoder(model, long="truncate")
    assert any(encoder.prompts.values()) == model.startswith(("intfloat", "nomic"))
    prompted_texts = [encoder.prompts["document"] + text for text in NATURAL_TEXTS]
    assert_allclose(encoder.encode(NATURAL_TEXTS), stock_vectors(model, prompted_texts), atol=1e-5)


@pytest.mark.parametrize("pooling", ["cls", "weightedmean", "lasttoken", "max"])
def test_embedding_does_not_depend_on_batch_or_padding_side(models, pooling):
    encoder = Encoder(models("llama", pooling=pooling, padding_side="left"))
    assert_allclose(encoder.encode(["hi", tiny.text(40)])[0], encoder.encode("hi"), atol=1e-6)


def test_wrong_sliding_window_falls_back_to_padded_attention(models, tmp_path, monkeypatch):
    model = shutil.copytree(models("mistral"), tmp_path / "model")
    tiny.edit_json(model / "config.json", sliding_window=20)
    assert Encoder(model).backend.model.attention == "grouped"

    compute_attention = model_module._compute_blockwise_attention
    calls = []

    def compute_with_wider_window(*args, max_distance, **kwargs):
        output = compute_attention(*args, max_distance=max_distance + 1, **kwargs)
        calls.append(max_distance)
        return output

    monkeypatch.setattr(model_module, "_compute_blockwise_attention", compute_with_wider_window)
    assert Encoder(model).backend.model.attention == "padded"
    assert calls  # The fallback came from the comparison, and not from an exception in the patched function.
