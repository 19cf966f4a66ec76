"""Hub datasets, with `datasets` mocked or reading a local directory."""

import json

import pytest
from data_samples import (
    ANSWERS,
    NUMBERED_PAIRS,
    OBJECTS,
    read_pairs,
    read_relevant_pairs,
    read_rows,
    read_splits,
    read_texts,
)

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.utils.errors import InputError


def test_subset_and_split_names(monkeypatch):
    import datasets

    calls = []
    dataset = datasets.Dataset.from_list(OBJECTS)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *names: calls.append(names) or {"train": dataset, "dev": dataset}
    )
    assert list(read_splits("hf:owner/name:subset")) == ["train", "validation"]
    assert calls == [("owner/name", "subset")]


def test_dataset_without_standard_split_name(monkeypatch):
    import datasets

    splits = {name: datasets.Dataset.from_list([{"query": name, "answer": "a reply"}]) for name in ("easy", "hard")}
    monkeypatch.setattr(datasets, "load_dataset", lambda name: splits)
    for read in (read_rows, read_texts):
        with pytest.raises(InputError, match=r"easy, hard\. .* hf:owner/name::easy$"):
            read("hf:owner/name")
    assert read_pairs("hf:owner/name::hard") == [("hard", "a reply")]


@pytest.mark.parametrize("has_qrels_repository", [False, True], ids=["mteb", "BeIR"])
def test_mteb_and_beir_layouts(tmp_path, monkeypatch, has_qrels_repository):
    """`datasets` reads a local directory as it reads a repository."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    subsets = {
        ("set", "corpus", "corpus"): [
            {"_id": f"{n}", "title": "", "text": answer} for n, (_, answer) in NUMBERED_PAIRS
        ],
        ("set", "queries", "queries"): [{"_id": f"{n + 9}", "text": question} for n, (question, _) in NUMBERED_PAIRS],
        ("set-qrels" if has_qrels_repository else "set", "default", "test"): [
            {"query-id": n + 9, "corpus-id": n, "score": 1} for n, _ in NUMBERED_PAIRS
        ],
    }
    for repository in {key[0] for key in subsets}:
        (tmp_path / repository).mkdir()
        configs = []
        for (owner, subset, split), rows in subsets.items():
            if owner == repository:
                (tmp_path / owner / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
                configs.append({"config_name": subset, "data_files": [{"split": split, "path": f"{split}.jsonl"}]})
        (tmp_path / repository / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert read_relevant_pairs("hf:set") == [pair for _, pair in NUMBERED_PAIRS]
    assert [document.text for document in DataReader(DataArguments()).read_texts("hf:set").values()] == ANSWERS
