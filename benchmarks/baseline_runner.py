"""Run the programs of baseline.py, and write datasets that both they and embedfit can read."""

import json
from pathlib import Path
from random import Random

from benchmarks.harness import run_python
from embedfit.utils.files import write_lines

BASELINE_NAME = "a sentence-transformers script"


def run_baseline(job, model, *arguments):
    return run_python(Path(__file__).with_name("baseline.py"), job, model, *arguments)


def write_beir(directory, dataset, query_ids, corpus_size):
    """Write the queries, their positives, and other documents up to `corpus_size`. Return the document count."""
    positives = {query_id: dataset.get_positives(query_id) for query_id in query_ids}
    # A query that is also a document takes that document's id, so that it is excluded from its results.
    document_ids = {text: document_id for document_id, text in dataset.corpus.items()}
    new_ids = {query_id: document_ids.get(dataset.queries[query_id], f"query-{query_id}") for query_id in query_ids}
    required_ids = {document_id for ids in positives.values() for document_id in ids}
    required_ids |= set(new_ids.values()) & dataset.corpus.keys()
    shuffled_ids = Random(0).sample(dataset.document_ids, len(dataset.corpus))
    distractor_ids = [document_id for document_id in shuffled_ids if document_id not in required_ids]
    corpus_ids = sorted([*required_ids, *distractor_ids[: max(corpus_size - len(required_ids), 0)]])
    corpus = {document_id: dataset.corpus[document_id] for document_id in corpus_ids}
    queries = {new_ids[query_id]: dataset.queries[query_id] for query_id in query_ids}
    for name, texts in (("corpus", corpus), ("queries", queries)):
        lines = (json.dumps({"_id": key, "text": text}) for key, text in texts.items())
        write_lines(directory / f"{name}.jsonl", lines)
    qrels = (f"{new_ids[query_id]} {document_id} 1" for query_id, ids in positives.items() for document_id in ids)
    write_lines(directory / "qrels.txt", qrels)
    return len(corpus)


def shuffle_queries_with_positives(dataset):
    shuffled_ids = Random(0).sample(dataset.query_ids, len(dataset.qrels))
    return [query_id for query_id in shuffled_ids if dataset.get_positives(query_id)]
