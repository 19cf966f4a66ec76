"""Directory traversal, and the listing of entries that are not read."""

import html
import io
import json
import os
import sys
import zipfile
from pathlib import Path

import pytest
from data_samples import ANSWERS
from document_files import SCANNED_PAGE, draw_lines, write_pdf

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.utils.errors import InputError

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs FIFOs, symlinks and arbitrary file names")


@pytest.fixture
def root(tmp_path):
    write_files(tmp_path / "docs", {"a.txt": "Alpha", "guides/b.md": "Beta"})
    return tmp_path / "docs"


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def read_directory(directory, **options):
    """Return the corpus, and the ids that its summary lists as not read."""
    reader = DataReader(DataArguments(**options))
    corpus = reader.read_texts(directory)
    return corpus, [entry.split(" (")[0] for entry in reader.summaries[0].unread]


def test_unreadable_files_are_listed_first_and_recorded(root):
    failures = {
        "binary.txt": b"\x7fELF\2\1\1" + bytes(200),
        "cut.pdf": b"%PDF-1.4",
        "legacy.doc": b"\xd0\xcf",
        "zip.docx": b"PK",
    }
    write_files(root, {**failures, "blank.txt": " \n", "a.png": b"\x89PNG", "page.mdx": "<Tip>Gamma</Tip>"})
    write_pdf(root / "partial.pdf", draw_lines("Cover"), SCANNED_PAGE)
    corpus, skipped = read_directory(root)
    assert list(corpus) == ["a.txt", "guides/b.md", "page.mdx", "partial.pdf"]
    assert corpus.unreadable == {*failures, "partial.pdf"}
    assert skipped == [*sorted(corpus.unreadable), "a.png", "blank.txt"]


@requires_linux
def test_fifo_dangling_link_and_undecodable_name_are_listed(root):
    os.mkfifo(root / "pipe.txt")
    (root / "gone.md").symlink_to("missing.md")
    (root / "self.md").symlink_to("self.md")
    (root / os.fsdecode(b"caf\xe9.txt")).write_text("Gamma")
    corpus, skipped = read_directory(root)
    assert list(corpus) == ["a.txt", "guides/b.md"]
    assert skipped == ["gone.md", "pipe.txt", "self.md", r"caf\xe9.txt"]
    assert {"gone.md", "gone.md/", "pipe.txt"} <= corpus.unreadable


@requires_linux
def test_each_directory_is_read_once_under_its_real_path(root):
    write_files(root.parent, {"external/c.md": "Gamma", "outside.md": "Delta"})
    for name, target in {"alias": "guides", "guides/loop": "..", "linked": "../external", "up": ".."}.items():
        (root / name).symlink_to(target)
    corpus, skipped = read_directory(root)
    assert list(corpus) == ["a.txt", "guides/b.md", "linked/c.md"]
    assert skipped == ["alias/", "guides/loop/", "up/"]
    assert not corpus.unreadable


@pytest.mark.parametrize(("method", "denied_id"), [("iterdir", "guides/"), ("open", "guides/b.md")])
def test_permission_error_marks_entry_unreadable(root, monkeypatch, method, denied_id):
    original = getattr(Path, method)

    def deny_access(path, *args, **kwargs):
        if path == root / denied_id:
            raise PermissionError(13, "Permission denied")
        return original(path, *args, **kwargs)

    monkeypatch.setattr(Path, method, deny_access)
    corpus, skipped = read_directory(root)
    assert list(corpus) == ["a.txt"]
    assert corpus.unreadable == {denied_id}
    assert skipped == [denied_id]


def test_dependencies_are_skipped_and_lookalike_directories_are_read(root):
    lookalikes = {"api/index.json": '{"format": 1}', "api/data-model.md": "Gamma", "api/receipt.json": "[]"}
    damaged_index = {"old/index.json": "{", "old/data-1/ids-bounds.npy": "", "old/model/README.md": "Card"}
    paused_run = {"paused/checkpoint/run.json": json.dumps({"identity": {}, "started": ""}), "paused/a.md": "Card"}
    write_files(root, {**lookalikes, **damaged_index, **paused_run, "node_modules/pad/README.md": "Pads"})
    corpus, skipped = read_directory(root)
    assert list(corpus) == ["a.txt", "api/data-model.md", "guides/b.md"]
    assert skipped == ["api/index.json", "api/receipt.json", "node_modules/", "old/", "paused/"]


@pytest.mark.parametrize(
    "release", sorted((Path(__file__).parents[1] / "releases").glob("*.zip")), ids=lambda p: p.stem
)
def test_stored_runs_and_indexes_are_skipped(root, release):
    with zipfile.ZipFile(release) as archive:
        manifests = [name for name in archive.namelist() if name.endswith(("/receipt.json", "/index.json"))]
        for number, name in enumerate(manifests):
            write_files(root / f"output-{number:02}", {Path(name).name: archive.read(name), "report.html": "Report"})
    corpus, skipped = read_directory(root)
    assert list(corpus) == ["a.txt", "guides/b.md"]
    assert len(skipped) == len(manifests) > 1


def test_unknown_encoding_stops_the_command(root):
    write_pdf(root / "c.pdf", draw_lines("Gamma"))
    with pytest.raises(InputError, match="--encoding"):
        read_directory(root, encoding="no-such-codec")


def test_directory_of_mixed_formats(tmp_path):
    import docx

    (tmp_path / "kettle.HTML").write_bytes(
        "<html><head><title>Kettles</title><meta name='author' content='x'><script>var hidden;</script></head>"
        f"<body><h2>Leaks at the café</h2><p><a href='/seals'>{ANSWERS[0]}</a></p></body></html>".encode("cp1252")
    )
    write_pdf(tmp_path / "toaster.pdf", draw_lines(ANSWERS[1]))
    word_document = docx.Document()
    word_document.add_heading("Blenders")
    word_document.add_paragraph(ANSWERS[2])
    word_document.save(tmp_path / "blender.docx")
    (tmp_path / "fridge.rst").write_text(f"Fridges\n=======\n\n{ANSWERS[3]}\n")
    (tmp_path / "logo.png").write_bytes(b"\x89PNG")
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    reader = DataReader(DataArguments())
    texts = {name: document.text for name, document in reader.read_texts(tmp_path).items()}
    assert texts == {
        "kettle.HTML": f"# Kettles\n\n## Leaks at the café\n\n{ANSWERS[0]}",
        "toaster.pdf": ANSWERS[1],
        "blender.docx": f"# Blenders\n\n{ANSWERS[2]}",
        "fridge.rst": f"# Fridges\n\n{ANSWERS[3]}",
    }
    assert [name.split()[0] for name in reader.summaries[0].unread] == ["broken.pdf", "logo.png"]


def test_special_characters_survive_every_format(tmp_path):
    import docx
    from PIL import Image

    line = "R&D needs C# and wifi if 2*3 < 7 > x. Thank you!"
    (tmp_path / "a.html").write_text(f"<p>{html.escape(line)}</p>")
    write_pdf(tmp_path / "a.pdf", draw_lines(line))
    (tmp_path / "a.rst").write_text(line)
    word_document = docx.Document()
    picture = io.BytesIO()
    word_document.add_paragraph(line)
    Image.new("RGB", (4, 4)).save(picture, "png")
    word_document.add_picture(picture)
    word_document.save(tmp_path / "a.docx")
    with zipfile.ZipFile(tmp_path / "a.odt", "w") as archive:
        namespaces = " ".join(
            f'xmlns:{namespace}="urn:oasis:names:tc:opendocument:xmlns:{namespace}:1.0"'
            for namespace in ("office", "text")
        )
        body = f"<office:body><office:text><text:p>{html.escape(line)}</text:p></office:text></office:body>"
        archive.writestr("content.xml", f"<office:document-content {namespaces}>{body}</office:document-content>")
    with zipfile.ZipFile(tmp_path / "hollow.docx", "w") as archive:
        archive.writestr("other.xml", "<a/>")
    reader = DataReader(DataArguments())
    texts = {name: document.text for name, document in reader.read_texts(tmp_path).items()}
    assert texts == {f"a.{suffix}": line for suffix in ("html", "pdf", "rst", "docx", "odt")}
    assert [name.split()[0] for name in reader.summaries[0].unread] == ["hollow.docx"]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("---\ntags: tea\ntitle: 'Kettles: care'\n---\n\nDescale it.\n", "# Kettles: care\n\ntags: tea\n\nDescale it."),
        ('+++ \r\ntitle = "Kettles" \r+++\r\nDescale it.', "# Kettles\n\nDescale it."),
        ("---\nweight: 2\n---\n# Kettles\nDescale it.", "# Kettles\n\nweight: 2\n\nDescale it."),
        ("---\nA rule above\n---\nand below.", "## A rule above\n\nand below."),
    ],
)
def test_front_matter_title_becomes_the_first_heading(tmp_path, page, expected):
    for name in ("one.md", "other.md"):
        (tmp_path / name).write_bytes(page.encode())
    assert DataReader(DataArguments()).read_texts(tmp_path)["one.md"].text == expected
