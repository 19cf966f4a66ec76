"""Time and memory at ten times the usual size. Each job runs in a new process."""

import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np

import embedfit
from benchmarks.harness import load_scifact, load_splits, measure_seconds, run_isolated, run_timed
from embedfit.retrieval.pipeline import read_run_config, save_run_config
from embedfit.retrieval.query_knn import TrainingQueryIndex
from tests import tiny


def _measure_audit(size):
    """Audit 100-word texts with a 40-word footer. 10% of the test texts are training texts with one word changed."""
    rng = np.random.default_rng(0)
    vocabulary = np.array([f"w{n}" for n in range(30_000)], object)
    footer = " ".join(vocabulary[:40])
    texts = [f"{' '.join(vocabulary[(30_000 ** rng.random(60)).astype(int)])} {footer}" for _ in range(size)]
    train = texts[: size * 9 // 10]
    test = texts[size * 9 // 10 :]
    leak_rows = rng.choice(len(train), len(test) // 10, replace=False)
    for index, source in enumerate(leak_rows):
        words = train[source].split()
        words[rng.integers(60)] = "changed"
        test[index] = " ".join(words)
    data = {"train": [(text, "an answer") for text in train], "test": [(text, "an answer") for text in test]}
    start = time.perf_counter()
    removals = embedfit.audit(data).splits["train"].removals
    elapsed = time.perf_counter() - start
    assert {int(removal.where.split()[-1]) - 1 for removal in removals} == set(leak_rows)
    return elapsed, len(leak_rows)


def benchmark_audit(options):
    times = []
    for size in (int(100_000 * options.scale), int(1_000_000 * options.scale)):
        (elapsed, leak_rows), peak = run_isolated(_measure_audit, size)
        times.append(elapsed)
        print(
            f"Audit of {size:,} texts: {elapsed:.1f} s, {peak:.2f} GiB; all {leak_rows:,} planted leaks and no others"
        )
    print(f"  ten times the texts: {times[1] / times[0]:.1f} times the time")


def _fit_and_search(model, size):
    import embedfit.training.stages  # imports are not timed

    rows = tiny.task_rows(80, 8)
    corpus = [*dict.fromkeys(row["document"] for row in rows), *(tiny.text(8, n) for n in range(size - 80))]
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        directory = Path(scratch, "index")
        fit = measure_seconds(lambda: embedfit.fit(rows, run, corpus=corpus, model=model, method="query", lr=3e-3))
        weights = {"model": 0.4, "bm25": 0.2, "characters": 0.2, "memory": 0.2}  # all signals
        training_queries = TrainingQueryIndex.from_datasets(
            [load_splits(rows)["train"]], embedfit.Encoder(run / "model")
        )
        save_run_config(run, msgspec.structs.replace(read_run_config(run), weights=weights), training_queries)
        embedfit.index(corpus, directory, model=run)
        index = embedfit.Index(directory)
        queries = [row["query"] for row in rows[::10]]
        index.search(queries[0])
        return fit, measure_seconds(lambda: [index.search(query) for query in queries]) / len(queries)


def benchmark_corpus(options):
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.make_model(Path(scratch) / "model", "bert")
        times = []
        for size in (int(100_000 * options.scale), int(1_000_000 * options.scale)):
            (fit, search), peak = run_isolated(_fit_and_search, model, size)
            times.append(np.array([fit, search]))
            print(
                f"{size:,} documents: fit {fit:.1f} s, hybrid search {1000 * search:.1f} ms, {peak:.2f} GiB",
                flush=True,
            )
    print(
        "  ten times the documents: {:.1f} times the fit's time, {:.1f} times the search's".format(*times[1] / times[0])
    )


def _run_fit(model, rows, size):
    with tempfile.TemporaryDirectory() as run:
        data = {"train": rows[:1024], "validation": rows[1024:1034], "test": rows[1034:1044]}
        embedfit.fit(data, run, model=model, batch_size=size, epochs=max(size, 96) / 1024, negatives=0, blend=[])


def benchmark_batch(options):
    abstracts, claims = load_scifact(options)
    rows = [(query, abstract[:120]) for query, abstract in zip(claims, abstracts, strict=False)]
    small, large = (run_isolated(_run_fit, options.model, rows, size)[1] for size in (32, 1024))
    print(f"Peak memory of a fit: {small:.2f} GiB at batch 32, {large:.2f} GiB at batch 1,024 ({large / small:.2f}x)")


def _encode(model, text, long):
    encoder = embedfit.Encoder(model, long=long)
    chunks, seconds = run_timed(lambda: encoder.encode_chunks([text]))
    return seconds, int(chunks.tokens[0])


def benchmark_document(options):
    """Encode long documents with randomly initialized models and MiniLM's tokenizer."""
    import transformers

    from embedfit.encoding.torch.jina import JinaBertModel

    text = " ".join(load_scifact(options)[0] * 2)[:10_000_000]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, model_max_length=8192)
    sizes = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "intermediate_size": 2048}
    jina = transformers.BertConfig(max_position_embeddings=8192, position_embedding_type="alibi", **sizes)
    one_layer_config = transformers.BertConfig(hidden_size=384, num_hidden_layers=1, intermediate_size=64)
    jobs = {
        "One pass of the Jina architecture": (JinaBertModel(jina), "the " * 8190),
        "A 10 MB document, late chunks, one layer of MiniLM's width": (transformers.BertModel(one_layer_config), text),
    }
    for title, (model, job_text) in jobs.items():
        with tempfile.TemporaryDirectory() as directory:
            model.save_pretrained(directory)
            tokenizer.save_pretrained(directory)
            (elapsed, tokens), peak = run_isolated(_encode, directory, job_text, "late")
        print(f"{title}: {tokens:,} content tokens, {elapsed:.1f} s, {peak:.2f} GiB")
