"""Losses, example sampling and batch construction."""

from random import Random

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from training.support import (
    PAIRS,
    build_dataset,
    build_first_batch,
    compute_loss_and_gradients,
    create_contrastive_objective,
)

from embedfit import Encoder
from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.data_audit.cleaning import prepare_for_training
from embedfit.evaluation.evaluator import get_documents
from embedfit.retrieval.base import Documents
from embedfit.retrieval.dense import encode_corpus
from embedfit.training import objectives
from embedfit.training.objectives import CosineScorer, ExampleSampler, QueryEncoderObjective, freeze_corpus
from embedfit.utils.console import discard_progress


@given(st.integers(0, 1000), st.integers(2, 12))
def test_pairwise_losses_match_sentence_transformers(seed, pair_count):
    from sentence_transformers.sentence_transformer import losses

    generator = torch.Generator().manual_seed(seed)
    left, right = torch.randn(2, pair_count, 4, generator=generator)
    scores = torch.cosine_similarity(left, right)
    grades = torch.randint(4, (pair_count,), generator=generator).float()
    expected = losses.CoSENTLoss(None).compute_loss_from_embeddings([left, right], grades)
    assert_close(objectives.compute_cosent_loss(scores, grades, 0.05), expected, atol=1e-4, rtol=1e-5)
    labels = (grades > 1).float()
    expected = losses.OnlineContrastiveLoss(None).compute_loss_from_embeddings([left, right], labels)
    assert_close(objectives.compute_online_contrastive_loss(scores, labels, 0.5), expected)


@pytest.mark.parametrize(
    ("rows", "symmetric"),
    [
        ([("bala", "dala"), ("bamo", "DALA")], False),
        ([{"query": query, "document": text} for query in ("bala", "bamo") for text in ("dala", "damo")], False),
        ([("bala", "bamo"), ("bamo", "bari"), ("bari", "basu")], True),
        ([{"text": word, "intent": "x"} for word in tiny.WORDS[:6]], False),
    ],
    ids=["duplicate-documents", "shared-positives", "transitive-paraphrases", "same-class"],
)
def test_known_positive_is_never_an_in_batch_negative(bert, rows, symmetric):
    encoder = Encoder(bert)
    batch = build_first_batch(encoder, build_dataset(rows, symmetric=symmetric))
    loss, _ = compute_loss_and_gradients(encoder, batch)
    assert loss == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("long", ["mean", "chunks", "late", "whole"])
def test_training_scores_match_retrieval_scores(bert, long):
    encoder = Encoder(bert, long=long, chunk_tokens=7, query_prompt="query: ")
    dataset = build_dataset(PAIRS)
    spans, compute_scores = CosineScorer(encoder).prepare(dataset.query_texts, dataset.document_texts)
    scores = compute_scores(torch.tensor(encoder.backend.pool(spans, discard_progress)))
    documents = Documents(dataset.document_ids, dataset.document_texts)
    retriever = encode_corpus(encoder, documents, dataset.query_texts, None)
    expected = retriever.score_pairs(np.repeat(dataset.query_texts, 8).tolist(), np.tile(np.arange(8), 8))
    assert_close(scores.flatten().numpy(), np.float32(expected), atol=1e-5, rtol=0)


def test_stand_in_title_uses_document_words_at_given_probability():
    dataset = build_dataset(PAIRS)
    sampler = ExampleSampler(dataset, None, tiny.example_settings(stand_in_titles=0.5))
    rng = Random(0)
    body = dataset.document_texts[3]
    texts = [sampler.sample_document_text(3, rng) for _ in range(200)]
    [titled_text] = set(texts) - {body}
    assert 70 < texts.count(titled_text) < 130
    assert titled_text.endswith(f" {body}")
    assert set(titled_text.split()) == set(body.split())


def test_epoch_subsamples_many_positives_and_is_reshuffled(bert):
    dataset = build_dataset([("many", f"d {n}") for n in range(400)] + [(f"q {n}", "d 0") for n in range(30)])
    sampler = ExampleSampler(dataset, None, tiny.example_settings())
    examples = [example for example in sampler.list_examples() if example.query_index == 0]
    assert sum(len(sampler.sample_positives(example, Random(0))) for example in examples) == 40
    assert len(ExampleSampler(dataset, None, tiny.example_settings(answers=0)).list_examples()) == 430

    objective = create_contrastive_objective(Encoder(bert), dataset, batch_size=8)
    first_spans = objective.get_batch(0).spans
    assert objective.get_batch(objective.steps_per_epoch).spans != first_spans
    assert objective.get_batch(0).spans == first_spans


@pytest.mark.parametrize("long", ["mean", "chunks"])
def test_query_encoder_loss_is_full_or_sampled_softmax_over_corpus(beir_data, bert, long, monkeypatch):
    raw_splits = DataReader(DataArguments()).read(beir_data.directory)
    dataset = prepare_for_training(raw_splits, DataArguments(), trial=False).splits["train"]
    encoder = Encoder(bert, long=long)

    def compute_loss():
        corpus = freeze_corpus(encode_corpus(encoder, get_documents(dataset)), dataset, max_drift_documents=10, seed=0)
        objective = QueryEncoderObjective(dataset, encoder, corpus, tiny.loop_settings(batch_size=4))
        batch = objective.build_batch([0, 1, 2, 3], Random(0))
        return float(batch.compute_loss(torch.tensor(encoder.backend.pool(batch.spans, discard_progress))))

    [documents] = encoder.embed(dataset.document_texts, "document", [encoder.strategy])
    vector_scores = encoder.encode(dataset.query_texts[:4], "query") @ documents.vectors.T
    scores = [[row[documents.owners == index].max() for index in range(len(dataset.corpus))] for row in vector_scores]
    expected = float(torch.nn.functional.cross_entropy(torch.tensor(scores) / 0.05, torch.arange(4)))
    assert compute_loss() == pytest.approx(expected, abs=1e-4)

    monkeypatch.setattr(objectives, "MAX_FULL_SOFTMAX_VECTORS", 10)
    monkeypatch.setattr(objectives, "_TOP_CANDIDATE_COUNT", 5)
    monkeypatch.setattr(objectives, "_SAMPLED_DOCUMENT_COUNT", 60)
    assert compute_loss() == pytest.approx(expected, abs=0.1)
