"""`Encoder`: deduplication, edge cases and invalid input."""

import threading

import numpy as np
import pytest
import tiny
import torch
from numpy.testing import assert_allclose, assert_array_equal

from embedfit import Encoder, InputError
from embedfit.retrieval.dense import CorpusEmbeddings
from embedfit.text.spans import count_tokens
from embedfit.utils.arrays import normalize_rows
from embedfit.utils.process import prefetch


def test_each_distinct_text_runs_once_within_the_token_budget(bert):
    encoder = Encoder(bert)
    encoder.backend.batch_tokens = 50
    token_counts = []
    encoder.backend.model.transformer.register_forward_pre_hook(
        lambda _module, _args, kwargs: token_counts.append(kwargs["input_ids"].numel()), with_kwargs=True
    )
    texts = [tiny.text(word_count, word_count) for word_count in range(1, 21)]
    embeddings = encoder.encode([*texts, *texts, texts[3].upper()])
    assert sum(token_counts) == sum(range(3, 23))
    assert max(token_counts) <= 50
    assert_array_equal(embeddings[:20], embeddings[20:40])
    assert_array_equal(embeddings[3], embeddings[40])


def test_empty_text_without_special_tokens_has_a_normalized_embedding(models):
    encoder = Encoder(models("gpt2", template="$A"))
    assert_allclose(np.linalg.norm(encoder.encode(["", " "]), axis=1), 1, atol=1e-6)


def test_empty_list_gives_an_empty_array(models):
    assert count_tokens([]) == 0
    assert Encoder(models("gpt2", template="$A")).encode([]).shape == (0, 32)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_pools_in_float32(bert, precision):
    embeddings = Encoder(bert, precision=precision).encode(tiny.TEXTS)
    assert embeddings.dtype == np.float32
    assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-6)
    assert_allclose(embeddings, Encoder(bert).encode(tiny.TEXTS), atol=0.05)
    assert (torch.tensor(embeddings).bfloat16().float().numpy() != embeddings).any()


def test_scores_of_half_precision_embeddings_keep_small_differences():
    query, *documents = normalize_rows(torch.tensor([[1, 1], [1, 0.001], [1, 0.002]]).bfloat16().float().numpy())
    hits, _ = CorpusEmbeddings.from_chunks(["z", "a"], np.array(documents), np.arange(2)).search(query[None], 1)
    assert hits.documents.tolist() == [1]


@pytest.mark.parametrize(("name", "value"), [("long", "avg"), ("device", "cuda:99")])
def test_invalid_option_value_is_rejected(bert, name, value):
    with pytest.raises(InputError, match=value) as error:
        Encoder(bert, **{name: value})
    assert error.value.options == (name,)


def test_misspelled_option_gets_a_suggestion(bert):
    with pytest.raises(InputError, match=r"devise.*Did you mean .?device"):
        Encoder(bert, devise="cpu")


def test_lone_surrogate_is_reported_with_its_position(bert):
    with pytest.raises(InputError, match=r"Text 1 .* U\+DCFF at index 2"):
        Encoder(bert).encode(["bala", "a \udcff"])
    with pytest.raises(InputError, match=r"query.prompt.* is not valid UTF-8"):
        Encoder(bert, query_prompt="\ud83d")


def test_prefetch_prepares_the_next_block_and_defers_its_error():
    second_item_started = threading.Event()

    def prepare_item(item):
        if item == 1:
            second_item_started.set()
        return 1 / (2 - item)

    results = prefetch(prepare_item, range(5))
    assert next(results) == 0.5
    assert second_item_started.wait(10)
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert list(prefetch(prepare_item, [])) == []
