"""Updates of an index: incremental encoding, ids, unreadable files, routing, model copies and a damaged manifest."""

import json

import pytest
import tiny

import embedfit
from embedfit import EmbedfitError, InputError
from embedfit.config.options import IndexOptions
from embedfit.data.types import Document, FileCorpus
from embedfit.indexes.reader import CorruptIndexError, read_index, read_manifest
from embedfit.indexes.updating import merge_entries
from embedfit.indexes.writer import Entry

DOCUMENTS = {f"d{n}": tiny.text(6, n) for n in range(5)}
PAGES = {"page.md": "bala", "a/page.md": "bamo", "a/notes.txt": "bari\nbasu", "b/other.md": "dala"}
EXAMPLES = [{"text": tiny.text(5, n), "intent": ["Refund", "Delivery"][n % 2]} for n in range(6)]


def read_texts(directory):
    index = read_index(directory)
    return dict(zip(index.haystack.ids, index.texts, strict=True))


def write_files(directory, texts):
    for name, text in texts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def test_update_encodes_only_new_texts_and_equals_new_index(bert, tmp_path):
    corpus = {f"d{n}": tiny.text(5 + 7 * (n % 12), n % 37) for n in range(45)}
    embedfit.index(corpus, tmp_path / "updated", bert, long="chunks")
    corpus |= {"d3": tiny.text(70, 99), "new": tiny.text(4, 98), "copy": corpus["d5"]}
    del corpus["d7"]
    changes = embedfit.index(corpus, tmp_path / "updated")
    assert (changes.added, changes.changed, changes.removed, changes.encoded) == (2, 1, 1, 2)
    embedfit.index(corpus, tmp_path / "new", bert, long="chunks")
    queries = {f"q{n}": tiny.text(4, n) for n in range(9)}
    ranks = [row[:3] for row in embedfit.Index(tmp_path / "updated").rank(queries)]
    assert ranks == [row[:3] for row in embedfit.Index(tmp_path / "new").rank(queries)]
    assert embedfit.index({"more": "bala"}, tmp_path / "updated", add=True).documents == len(corpus) + 1
    assert len(list((tmp_path / "updated").glob("data-*"))) == 1


def test_add_of_texts_without_ids_replaces_no_document(bert, tmp_path):
    directory = tmp_path / "index"
    write_files(tmp_path, {"a.txt": "bala\nbamo\nbari\n", "b.txt": "dala\n\ndamo\nbala\n"})
    embedfit.index(tmp_path / "a.txt", directory, bert)
    for _ in range(2):
        embedfit.index(tmp_path / "b.txt", directory, add=True)
        assert read_texts(directory) == {"1": "bala", "2": "bamo", "3": "bari", "4": "dala", "5": "damo"}
    with pytest.raises(InputError) as error:
        embedfit.index({"2": "fala"}, directory, add=True)
    assert error.value.options == ("replace",)


@pytest.mark.parametrize(
    ("old_documents", "new_documents"),
    [(DOCUMENTS, {"d1": "bala"}), (DOCUMENTS, ["bala"]), (tiny.WORDS[:20], tiny.WORDS[20:40])],
    ids=["one row", "no ids", "equal number of other texts"],
)
def test_removal_of_most_documents_requires_replace(bert, tmp_path, old_documents, new_documents):
    embedfit.index(old_documents, tmp_path, bert)
    expected_texts = read_texts(tmp_path)
    with pytest.raises(InputError) as error:
        embedfit.index(new_documents, tmp_path)
    assert set(error.value.options) == {"add", "replace"}
    assert read_texts(tmp_path) == expected_texts
    assert embedfit.index(new_documents, tmp_path, replace=True).documents == len(new_documents)


@pytest.mark.parametrize("name", ["documents.txt", "collection.md", "corpus.txt", "queries.txt"])
def test_file_with_dataset_file_name_is_indexed_as_document(bert, tmp_path, name):
    write_files(tmp_path, dict.fromkeys(["a.md", "train.txt", name], "bala\nbamo\n"))
    for _ in range(2):  # the second time, the directory also contains the index
        embedfit.index(tmp_path, tmp_path / "index", bert)
        assert read_texts(tmp_path / "index").keys() == {"a.md", "train.txt", name}


def test_directory_with_table_and_documents_is_rejected_as_ambiguous(bert, tmp_path):
    tiny.write_csv(tmp_path / "documents.csv", [{"id": "a", "text": "bala"}])
    (tmp_path / "README.md").write_text("About the table.")
    assert len(embedfit.encode(tmp_path, bert)) == 1
    (tmp_path / "a.md").write_text("bamo")
    with pytest.raises(InputError, match=r"documents\.csv.*a\.md"):
        embedfit.index(tmp_path, tmp_path / "index", bert)


@pytest.mark.parametrize("has_recorded_root", [True, False])
def test_add_uses_ids_relative_to_indexed_directory(bert, tmp_path, has_recorded_root):
    site = write_files(tmp_path / "site", PAGES)
    directory = tmp_path / "index"
    embedfit.index(site, directory, bert)
    expected_texts = dict(PAGES)
    for source, texts in [
        ("a/page.md", {"a/page.md": "damo"}),
        ("a/notes.txt", {"a/notes.txt": "dari\ndasu"}),
        ("c/page.md", {"c/page.md": "fala"}),
        ("b", {"b/other.md": "famo", "b/page.md": "fari"}),
    ]:
        if not has_recorded_root:  # as in an index of release 0.2.0
            tiny.edit_json(directory / "index.json", source_roots=[])
        write_files(site, texts)
        embedfit.index(site / source, directory, add=True)
        expected_texts |= texts
        assert read_texts(directory) == expected_texts
    assert "site" not in (directory / "index.json").read_text()


def test_add_of_parent_directory_neither_duplicates_nor_overwrites(bert, tmp_path):
    site = write_files(tmp_path / "site", PAGES)
    embedfit.index(site / "b", tmp_path / "b", bert)
    embedfit.index(site, tmp_path / "b", add=True)
    assert sorted(read_texts(tmp_path / "b").values()) == sorted(PAGES.values())
    embedfit.index(site / "a", tmp_path / "a", bert)
    with pytest.raises(InputError, match=r"two files would have the id page\.md"):
        embedfit.index(site, tmp_path / "a", add=True)


def test_unreadable_file_keeps_its_indexed_version(bert, tmp_path, capsys):
    embedfit.index({**PAGES, "report.docx": "fala", "deleted.md": "famo"}, tmp_path / "index", bert)
    site = write_files(tmp_path / "site", {**PAGES, "report.docx": "This is not a ZIP archive."})
    assert embedfit.index(site, tmp_path / "index").removed == 1
    assert read_texts(tmp_path / "index") == {**PAGES, "report.docx": "fala"}
    assert "Kept the indexed version of 1 file" in capsys.readouterr().err


def test_merge_keeps_partly_read_files_and_unlistable_directories():
    previous = {name: Entry("old") for name in ("partial.pdf", "locked/a.md", "locked-not.md", "edited.md")}
    corpus = FileCorpus({name: Document("new") for name in ("partial.pdf", "new-partial.pdf", "edited.md")})
    corpus.unreadable = frozenset({"partial.pdf", "new-partial.pdf", "locked/", "new-damaged.pdf"})
    entries = merge_entries(previous, corpus, None, IndexOptions("site", "index", replace=True))
    assert {name: entry.text for name, entry in entries.items()} == {
        "partial.pdf": "old",
        "locked/a.md": "old",
        "new-partial.pdf": "new",
        "edited.md": "new",
    }


def test_add_merges_class_spellings_like_new_index(bert, tmp_path):
    added = [{"text": "bala bamo", "intent": "refund"}, {"text": "bari basu", "intent": "delivery."}]
    embedfit.index(EXAMPLES, tmp_path / "updated", bert, task="route")
    for _ in range(2):
        embedfit.index(added, tmp_path / "updated", add=True)
    embedfit.index(EXAMPLES + added, tmp_path / "new", bert, task="route")
    assert list(read_index(tmp_path / "updated").metadata) == list(read_index(tmp_path / "new").metadata)
    assert {hit.id for hit in embedfit.search(tmp_path / "updated", "bala bamo")} == {"Refund", "Delivery"}


def test_query_model_upgrade_replaces_threshold_and_deletes_old_copy(bert, tmp_path):
    rows = [
        {"text": f"{tiny.WORDS[n % 4]} {tiny.WORDS[n % 4]} {tiny.text(4, n)}", "intent": f"intent {n % 4}"}
        for n in range(80)
    ]
    run = tmp_path / "run"
    embedfit.fit(rows, run, model=bert, method="query", lr=5e-3, epochs=3)
    directory = tmp_path / "index"
    embedfit.index(rows, directory, bert)
    base_copies = set(directory.glob("model-*"))
    for threshold in (0.25, 0.75):
        tiny.edit_json(run / "model" / "embedfit.json", routes={"threshold": threshold})
        assert embedfit.index(rows, directory, run).encoded == 0
        assert embedfit.Index(directory).threshold == threshold
        assert set(directory.glob("model-*")) == {*base_copies, directory / read_manifest(directory).query_model.name}
    embedfit.index(rows, directory)
    assert embedfit.Index(directory).threshold == 0.75
    embedfit.index(rows, directory, bert)
    assert embedfit.Index(directory).threshold is None
    assert set(directory.glob("model-*")) == base_copies


def test_replace_resets_invalid_manifest_field_and_keeps_others(bert, tmp_path):
    embedfit.index(DOCUMENTS, tmp_path, bert, long="chunks", chunk_tokens=4)
    expected_hits = embedfit.search(tmp_path, "bala")
    tiny.edit_json(tmp_path / "index.json", storage="float16")
    with pytest.raises(CorruptIndexError):
        embedfit.index(DOCUMENTS, tmp_path)
    embedfit.index(DOCUMENTS, tmp_path, replace=True)
    assert embedfit.search(tmp_path, "bala") == expected_hits


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"{}", b'{"format": 2, "generation"'])
def test_replace_rebuilds_index_with_unparsable_manifest(bert, tmp_path, content):
    embedfit.index(DOCUMENTS, tmp_path, bert)
    expected_hits = embedfit.search(tmp_path, "bala")
    (tmp_path / "index.json").write_bytes(content)
    with pytest.raises(CorruptIndexError):
        embedfit.Index(tmp_path)
    with pytest.raises(InputError) as error:
        embedfit.index(DOCUMENTS, tmp_path, replace=True)
    assert error.value.options == ("model",)
    embedfit.index(DOCUMENTS, tmp_path, bert, replace=True)
    assert embedfit.search(tmp_path, "bala") == expected_hits
    assert [path.name for path in tmp_path.glob("data-*")] == ["data-2"]


def test_replace_never_overwrites_foreign_or_newer_manifest(bert, tmp_path):
    embedfit.index(DOCUMENTS, tmp_path / "newer", bert)
    tiny.edit_json(tmp_path / "newer" / "index.json", format=99)
    write_files(tmp_path / "foreign", {"index.json": json.dumps({"pages": []}), "data-1/notes.txt": "bala"})
    for directory in (tmp_path / "newer", tmp_path / "foreign"):
        content = (directory / "index.json").read_bytes()
        with pytest.raises(EmbedfitError):
            embedfit.index(DOCUMENTS, directory, bert, replace=True)
        assert (directory / "index.json").read_bytes() == content
