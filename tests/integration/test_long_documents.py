"""The long-text strategies in `Encoder`, `evaluate` and `fit`."""

import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose

import embedfit
from embedfit import Encoder, InputError
from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.text.spans import build_span_layout

STRATEGY_NAMES = ["chunks", "late", "whole", "mean", "truncate"]


def normalize(vector):
    return vector / np.linalg.norm(vector)


def compute_reference_vectors(model_name, text, max_seq_length, max_position_embeddings, chunk_tokens):
    """Compute each strategy's vectors from its definition, with transformers and one sequence at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model = transformers.AutoModel.from_pretrained(model_name, dtype=torch.float32)
    cls_id, *ids, sep_id = tokenizer(text)["input_ids"]

    def compute_states(content_ids):
        with torch.no_grad():
            return model(torch.tensor([[cls_id, *content_ids, sep_id]])).last_hidden_state[0].numpy()

    def embed(content_ids):
        return normalize(compute_states(content_ids).mean(0))

    def split_chunks(size):
        return [ids[start : start + size] for start in range(0, len(ids), size)]

    window_size = max_position_embeddings - 2
    overlap = window_size // 4
    stride = window_size - overlap
    skipped_count = overlap - overlap // 2  # these leading tokens take their states from the previous window
    states = compute_states(ids[:window_size])
    for start in range(stride, len(ids) - overlap, stride):
        window_states = compute_states(ids[start : start + window_size])
        states = np.concatenate([states[: 1 + start + skipped_count], window_states[1 + skipped_count :]])
    assert len(states) == len(ids) + 2
    late_chunks = np.split(states, range(1 + chunk_tokens, 1 + len(ids), chunk_tokens))
    return {
        "truncate": [embed(ids[: max_seq_length - 2])],
        "mean": [normalize(sum(len(chunk) * embed(chunk) for chunk in split_chunks(max_seq_length - 2)))],
        "chunks": [embed(chunk) for chunk in split_chunks(chunk_tokens)],
        "late": [normalize(chunk_states.mean(0)) for chunk_states in late_chunks],
        "whole": [normalize(states.mean(0))],
    }


@pytest.fixture
def forwarded_sequences(monkeypatch):
    """The list of token sequences that have been passed to a model."""
    sequences = []
    original_pool = TorchBackend.pool

    def record_and_pool(self, spans, advance):
        sequences.extend({span.sequence for span in spans})
        return original_pool(self, spans, advance)

    monkeypatch.setattr(TorchBackend, "pool", record_and_pool)
    return sequences


@pytest.mark.parametrize(
    ("model_name", "word_count", "chunk_tokens"),
    [
        ("bert", 5, 10),
        ("bert", 60, 10),
        ("bert", 200, 17),
        ("modernbert", 110, 25),
        (tiny.MINILM, 330, 200),
        pytest.param("nomic-ai/modernbert-embed-base", 500, 256, marks=pytest.mark.slow),
    ],
)
def test_each_strategy_matches_reference_implementation(models, model_name, word_count, chunk_tokens):
    model = model_name if "/" in model_name else models(model_name)
    text = tiny.text(word_count)
    encoder = Encoder(model, chunk_tokens=chunk_tokens, document_prompt="")
    expected = compute_reference_vectors(
        model, text, encoder.backend.max_seq_length, encoder.backend.max_position_embeddings, chunk_tokens
    )
    results = encoder.embed(["bala", text], "document", [encoder.get_strategy(name) for name in STRATEGY_NAMES])
    for name, embeddings in zip(STRATEGY_NAMES, results, strict=True):
        assert_allclose(embeddings.vectors[embeddings.owners == 1], expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("strategy_name", ["chunks", "late"])
def test_chunks_end_at_sentence_boundaries_and_have_character_offsets(bert, strategy_name):
    text = "Bala bamo. Bari basu bane? 東京。大阪 dala damo dari dasu dane fala"
    encoder = Encoder(bert, long=strategy_name, chunk_tokens=5, boundaries="sentences", document_prompt="passage: ")
    embeddings = encoder.encode_chunks(["", text, ""])
    assert embeddings.owners.tolist() == [0, 1, 1, 1, 1, 1, 2]
    expected = ["Bala bamo.", "Bari basu bane?", "東京。", "大阪 dala damo dari", "dasu dane fala"]
    assert [text[start:end] for start, end in embeddings.spans[1:-1]] == expected


def test_late_chunking_requires_mean_pooling(models):
    with pytest.raises(InputError, match=r"\bcls\b"):
        Encoder(models("bert", pooling="cls"), long="late")


def test_chunk_tokens_must_fit_max_position_embeddings(bert):
    with pytest.raises(InputError, match="at most 62") as error:
        Encoder(bert, long="chunks", chunk_tokens=63)
    assert error.value.options == ("chunk_tokens",)


def test_strategies_reuse_forward_passes(bert, forwarded_sequences):
    data = [(tiny.text(3, 1), tiny.text(8)), (tiny.text(3, 2), tiny.text(50))]
    results = embedfit.evaluate(data, bert, long=STRATEGY_NAMES)
    # Two queries; the short document; and the long document, both whole and as two chunks.
    assert len(forwarded_sequences) == 2 + 1 + 3
    assert [system.name for system in results.systems] == STRATEGY_NAMES
    assert [system.lengths.vectors for system in results.systems] == [3, 3, 2, 2, 2]
    assert {comparison.baseline for comparison in results.comparisons} == {"chunks"}


def test_second_evaluation_uses_cache(bert, models, task, forwarded_sequences, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDFIT_CACHE_GB", "1")
    monkeypatch.setenv("EMBEDFIT_CACHE", str(tmp_path))
    first_results = embedfit.evaluate(task, bert)
    forwarded_sequences.clear()
    assert embedfit.evaluate(task, bert) == first_results
    assert not forwarded_sequences
    for changes in ({"model": models("bert", pooling="cls")}, {"query_prompt": "query: "}, {"precision": "bfloat16"}):
        forwarded_sequences.clear()
        assert embedfit.evaluate(task, **{"model": bert, **changes}) != first_results
        assert forwarded_sequences, changes


def test_scifact_chunk_statistics_match_published_values(public):
    corpus = DataReader(DataArguments()).read_texts(public / "scifact.zip")
    texts = [document.text for document in corpus.values()]
    encoder = Encoder(long="late", chunk_tokens=256)
    tokenized = encoder.tokenize(texts, "document", characters=True)
    lengths = np.array([tokens.length for tokens in tokenized])
    assert (lengths.min(), round(lengths.mean(), 2), lengths.max()) == (68, 335.19, 1937)
    assert len(build_span_layout(texts, tokenized, encoder.strategy).text_indices) == 9356


@pytest.mark.parametrize("strategy_name", ["chunks", "late", "whole"])
def test_fit_trains_with_strategy_and_saves_it_with_model(bert, tmp_path, strategy_name):
    rows = [{**row, "document": row["document"] + " " + tiny.text(60)} for row in tiny.task_rows(8, 6)]
    results = embedfit.fit(rows, tmp_path, model=bert, long=strategy_name, chunk_tokens=12, lr=3e-3, epochs=3)
    losses = [json.loads(line)["loss"] for line in (tmp_path / "history.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0]
    assert results["fitted"].lengths.long == Encoder(tmp_path / "model").strategy.long == strategy_name


def test_late_chunking_recipe_accepts_another_model(models, task, tmp_path):
    results = embedfit.evaluate(task, models("modernbert"), recipe="late-chunking", chunk_tokens=4, out=tmp_path)
    assert [system.name for system in results.systems] == ["chunks", "late", "whole"]
    assert (results.protocol.ties, results.protocol.gain, results.protocol.seed) == ("corpus", "exponential", 20260717)
