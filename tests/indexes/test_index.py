"""Searching an index, and the models and caches that building one uses."""

import json
import shutil

import pytest
import tiny

import embedfit
from embedfit import InputError

CORPUS = {f"d{number}": tiny.text(5 + 7 * (number % 12), number % 37) for number in range(45)}
QUERIES = {f"q{number}": tiny.text(4, number) for number in range(9)}


def read_ranks(path):
    return [line.split()[:4] for line in path.read_text().splitlines()]


@pytest.mark.parametrize("long", ["mean", "late"])
@pytest.mark.parametrize("fuse_flags", [[], ["--fuse"]])
def test_search_ranking_equals_evaluate_ranking(cli, bert, tmp_path, long, fuse_flags):
    data = tiny.write_beir(tmp_path / "data", CORPUS, QUERIES, test=[(query_id, "d1", 1) for query_id in QUERIES])
    assert cli("index", data, "--model", bert, "--long", long, "--out", tmp_path / "index")[0] == 0
    assert cli("search", tmp_path / "index", "--queries", data, "--out", tmp_path / "search.trec", *fuse_flags)[0] == 0
    assert cli("evaluate", data, "--model", bert, "--long", long, "--out", tmp_path / "run", *fuse_flags)[0] == 0
    expected_path = sorted((tmp_path / "run" / "rankings").glob("*.trec"))[-1]
    assert read_ranks(tmp_path / "search.trec") == read_ranks(expected_path)
    assert embedfit.verify(tmp_path / "run", rerun=True).ok


def test_hit_contains_best_matching_chunk(cli, bert, tmp_path):
    (tmp_path / "notes" / "sub").mkdir(parents=True)
    (tmp_path / "notes" / "a.txt").write_text(tiny.text(20, 1))
    (tmp_path / "notes" / "sub" / "b.md").write_text(f"{tiny.text(6, 2)} {tiny.text(6, 3)} {tiny.text(6, 4)}")
    embedfit.index(tmp_path / "notes", tmp_path / "index", bert, long="chunks", chunk_tokens=6)
    [hit] = json.loads(cli("search", tmp_path / "index", tiny.text(6, 3), "-k", 1, "--json")[1])
    assert (hit["id"], hit["passage"], round(hit["score"], 4)) == ("sub/b.md", tiny.text(6, 3), 1)


@pytest.mark.parametrize("fuse", [False, True])
def test_query_with_lone_surrogate_is_rejected(bert, tmp_path, fuse):
    embedfit.index(["bala", "bamo"], tmp_path, bert)
    index = embedfit.Index(tmp_path)
    query = "bala \ud83d"
    with pytest.raises(InputError, match=r"U\+D83D"):
        index.search(query, fuse=fuse)
    with pytest.raises(InputError, match=r"U\+D83D"):
        index.search(["bala", query], fuse=fuse)
    with pytest.raises(InputError, match=r"U\+D83D"):
        index.rank({"q1": query}, fuse=fuse)


@pytest.mark.parametrize(("query", "top", "expected_message"), [(" ", 10, "empty"), ("bala", 0, "`top`")])
def test_empty_query_or_invalid_top_is_rejected(bert, tmp_path, query, top, expected_message):
    embedfit.index(["bala", "bamo"], tmp_path, bert)
    with pytest.raises(InputError, match=expected_message):
        embedfit.Index(tmp_path).search(query, top)


@pytest.mark.parametrize("use_adapter", [False, True])
def test_index_works_after_model_is_deleted_and_index_is_moved(bert, task, tmp_path, use_adapter):
    models_directory = tmp_path / "models"
    model = shutil.copytree(bert, models_directory / "base")
    if use_adapter:
        embedfit.fit(task, models_directory / "run", model=model, method="affine", trial=True)
        model = models_directory / "run" / "adapter"
    (tmp_path / "disk" / "deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "disk" / "deep")
    directory = tmp_path / "link" / "c++"
    embedfit.index(CORPUS, directory, model)
    expected_hits = embedfit.search(directory, "bala")
    shutil.rmtree(models_directory)
    assert embedfit.search(directory, "bala") == expected_hits
    assert embedfit.search(directory.rename(tmp_path / "moved"), "bala") == expected_hits
    assert "models" not in (tmp_path / "moved" / "index.json").read_text()


def test_hub_model_is_referenced_and_not_copied(tmp_path):
    embedfit.index(["Where is my card?"], tmp_path, tiny.MINILM)
    assert not list(tmp_path.glob("model*"))
    assert embedfit.search(tmp_path, "Where is my card?")[0].score == pytest.approx(1)


def test_different_model_or_chunking_is_rejected(bert, models, tmp_path):
    embedfit.index(CORPUS, tmp_path, bert)
    with pytest.raises(InputError, match="differs from") as error:
        embedfit.search(tmp_path, "bala", model=models("roberta"))
    assert error.value.options == ("model",)
    with pytest.raises(InputError, match="mean") as error:
        embedfit.index(CORPUS, tmp_path, long="late")
    assert error.value.options == ("long",)


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_index_does_not_use_shared_cache(bert, tmp_path, monkeypatch, deterministic):
    monkeypatch.setenv("EMBEDFIT_CACHE_GB", "1")
    monkeypatch.setenv("EMBEDFIT_CACHE", str(tmp_path / "cache"))
    embedfit.index(["bala", "demo"], tmp_path / "index", bert, deterministic=deterministic)
    assert (tmp_path / "cache").exists() != deterministic


@pytest.mark.parametrize("method", ["full", "lora", "affine"])
def test_index_reuses_embeddings_cached_by_fit(bert, tmp_path, monkeypatch, method):
    from embedfit.encoding.torch.backend import TorchBackend

    rows = tiny.task_rows()
    documents = sorted({row["document"] for row in rows})
    monkeypatch.setenv("EMBEDFIT_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        patch.setenv("EMBEDFIT_CACHE_GB", "1")
        assert embedfit.fit(rows, tmp_path / "run", model=bert, method=method, lr=5e-3, epochs=3).choice.step
        patch.setattr(TorchBackend, "pool", lambda *_: pytest.fail("The corpus was encoded again."))
        patch.setattr("embedfit.pipelines.index.cache_onnx_export", lambda *_: None)
        embedfit.index(documents, tmp_path / "cached", tmp_path / "run" / "model")
    embedfit.index(documents, tmp_path / "encoded", tmp_path / "run" / "model")
    hits = embedfit.search(tmp_path / "cached", rows[0]["query"])
    expected_hits = embedfit.search(tmp_path / "encoded", rows[0]["query"])
    assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in expected_hits], abs=1e-5)
