"""The baseline: typical sentence-transformers scripts for the jobs that embedfit does, one process for each job.

python benchmarks/baseline.py JOB MODEL ARGUMENT...
"""

import json
import sys
from pathlib import Path
from random import Random

import numpy as np
import sentence_transformers as st


def _read_lines(path):
    return Path(path).read_text("utf-8").splitlines()


def _read_beir(directory):
    corpus, queries = (
        {row["_id"]: row["text"] for row in map(json.loads, _read_lines(f"{directory}/{name}.jsonl"))}
        for name in ("corpus", "queries")
    )
    qrels = {}
    for query, document, grade in map(str.split, _read_lines(f"{directory}/qrels.txt")):
        qrels.setdefault(query, {})[document] = int(grade)
    return corpus, queries, qrels


def _compute_ndcg(model, directory):
    """Exclude the document that has the id of the query, as BEIR does."""
    import pytrec_eval

    corpus, queries, qrels = _read_beir(directory)
    vectors = (model.encode(list(texts.values()), convert_to_tensor=True) for texts in (queries, corpus))
    results = st.util.semantic_search(*vectors, top_k=100)
    document_ids = list(corpus)
    run = {
        query: {document_ids[hit["corpus_id"]]: hit["score"] for hit in hits if document_ids[hit["corpus_id"]] != query}
        for query, hits in zip(queries, results, strict=True)
    }
    scores = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10"}).evaluate(run)
    return np.mean([values["ndcg_cut_10"] for values in scores.values()])


def encode(model, texts, out):
    np.save(out, model.encode(_read_lines(texts), normalize_embeddings=True))


def evaluate(model, directory):
    print(_compute_ndcg(model, directory))


def search(model, vectors, query):
    print(json.dumps(st.util.semantic_search(model.encode(query), np.load(vectors))[0]))


def match(model, left, right):
    results = st.util.semantic_search(model.encode(_read_lines(left)), model.encode(_read_lines(right)), top_k=2)
    print(json.dumps([hits[0]["score"] for hits in results]))


def _add_negatives(model, rows, corpus, positives):
    """Yield each pair with one negative, sampled from the base model's top 30."""
    vectors = (model.encode(texts, convert_to_tensor=True) for texts in ([row["anchor"] for row in rows], corpus))
    rng = Random(0)
    for row, hits in zip(rows, st.util.semantic_search(*vectors, top_k=30), strict=True):
        negatives = [
            corpus[hit["corpus_id"]] for hit in hits if corpus[hit["corpus_id"]] not in positives[row["anchor"]]
        ]
        yield {**row, "negative": rng.choice(negatives)}


def train(model, directory, recipe):
    """Print the test score. `usual`: 3 epochs at 2e-5, in-batch negatives. `best`: 2 at 1e-4, mined ones."""
    import datasets
    import torch
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    corpus, queries, qrels = _read_beir(f"{directory}/train")
    positives = {queries[query]: [corpus[name] for name in values] for query, values in qrels.items()}
    rows = [{"anchor": query, "positive": text} for query, values in positives.items() for text in values]
    if recipe == "best":
        rows = list(_add_negatives(model, rows, list(corpus.values()), positives))
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
    arguments = st.SentenceTransformerTrainingArguments(
        f"{directory}/../scratch",
        num_train_epochs=2 if recipe == "best" else 3,
        learning_rate=1e-4 if recipe == "best" else 2e-5,
        warmup_steps=0.1,
        per_device_train_batch_size=32,
        batch_sampler="no_duplicates",
        bf16=torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    data = datasets.Dataset.from_list(rows)
    st.SentenceTransformerTrainer(model, arguments, data, loss=MultipleNegativesRankingLoss(model)).train()
    model.save(f"{directory}/../baseline", create_model_card=False)
    print(_compute_ndcg(model, f"{directory}/test"))


if __name__ == "__main__":
    job, name, *arguments = sys.argv[1:]
    jobs = {"encode": encode, "evaluate": evaluate, "search": search, "match": match, "train": train}
    jobs[job](st.SentenceTransformer(name), *arguments)
