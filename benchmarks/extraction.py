"""Measure the fraction of an independent extractor's words that embedfit keeps, by document format.

Usage: python -m benchmarks.extraction DIRECTORY. Needs `pdftotext` and `pandoc`.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
import unicodedata
from collections import Counter
from pathlib import Path

from embedfit.data.documents import UnreadableDocument, extract_document
from embedfit.data.sources import walk_directory

TARGET_RECALL = 0.995
PANDOC_READERS = {"html": "html", "rst": "rst", "md": "gfm+yaml_metadata_block", "mdx": "gfm+yaml_metadata_block"}
PANDOC_READERS |= {"docx": "docx", "odt": "odt"}
SUFFIXES = ("pdf", *PANDOC_READERS)
_INLINE_NODES = ("Emph", "Strong", "Underline", "Strikeout", "SmallCaps", "Subscript", "Superscript", "Span", "Link")
_ROLE_TARGET = re.compile(r"\s+<[^<>]*>$")
_CJK = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_CJK}]|[^\W_{_CJK}]+")


def count_words(text: str) -> Counter[str]:
    """Count case-sensitive runs of letters and digits. Each Chinese or Japanese character is a word."""
    return Counter(_WORD.findall(unicodedata.normalize("NFKC", text).replace("\u00ad", "")))


def flatten_pandoc_node(node: object) -> str:
    """Return the text in pandoc's JSON tree. Its plain writer would add list numbers and wrap table cells."""
    match node:
        case {"t": "Code", "c": [[_, ["interpreted-text"], _], str(text)]}:
            return _ROLE_TARGET.sub("", text)
        case {"t": "Str", "c": str(text)} | {"t": "Code", "c": [_, str(text)]}:
            return text
        case {"t": "CodeBlock" | "Math", "c": [_, str(text)]}:
            return f" {text} "
        case {"t": "RawInline"}:
            return ""
        case {"t": node_type, "c": content}:
            return flatten_pandoc_node(content) if node_type in _INLINE_NODES else f" {flatten_pandoc_node(content)} "
        case list():
            return "".join(map(flatten_pandoc_node, node))
        case dict():
            return " "
    return ""


def find_main_content(node: object) -> object:
    """Return the element with `role="main"` in pandoc's tree, or None."""
    match node:
        case {"t": "Div", "c": [[_, _, attributes], blocks]}:
            return node if ["role", "main"] in attributes else find_main_content(blocks)
        case list():
            return next(filter(None, map(find_main_content, node)), None)
    return None


def extract_reference_text(path: Path, suffix: str, whole_pages: bool) -> str:
    if suffix == "pdf":
        return subprocess.run(["pdftotext", path, "-"], capture_output=True, check=True).stdout.decode(errors="replace")
    command = ["pandoc", "--sandbox", "--from", PANDOC_READERS[suffix], "--to", "json", path]
    blocks = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["blocks"]
    return flatten_pandoc_node(blocks if whole_pages else find_main_content(blocks) or blocks)


def measure_format(paths: list[Path], suffix: str, arguments: argparse.Namespace) -> float:
    """Print one table row for the first `--files` paths with `--min-words` reference words, and return the recall."""
    recalls = []
    reference_total = kept_total = extracted_total = 0
    seconds = 0.0
    for path in paths:
        if len(recalls) == arguments.files:
            break
        try:
            reference = count_words(extract_reference_text(path, suffix, arguments.whole_pages))
        except subprocess.CalledProcessError:
            print(f"The reference extractor cannot read {path}.", file=sys.stderr)
            continue
        if reference.total() < max(1, arguments.min_words):
            continue
        start = time.process_time()
        try:
            text = extract_document(path).text
        except UnreadableDocument as error:
            print(f"{path}: {error}", file=sys.stderr)
            text = ""
        seconds += time.process_time() - start
        extracted = count_words(text)
        missing = reference - extracted
        recalls.append(1 - missing.total() / reference.total())
        reference_total += reference.total()
        kept_total += reference.total() - missing.total()
        extracted_total += extracted.total()
        if arguments.verbose and missing:
            print(f"{path.name}: {recalls[-1]:.2%}, missing {missing.most_common(10)}", file=sys.stderr)
    if not recalls:
        return 1.0
    recall = kept_total / reference_total
    print(
        f"| {suffix} | {len(recalls)} | {reference_total:,} | {recall:.2%} | {min(recalls):.2%} "
        f"| {extracted_total / reference_total:.2f} | {seconds:.1f} |",
        flush=True,
    )
    return recall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--files", type=int, default=20, help="files per format, sampled with a fixed seed")
    parser.add_argument("--min-words", type=int, default=20, help="skip files with fewer reference words")
    parser.add_argument("--whole-pages", action="store_true", help="count the menus of HTML pages too")
    parser.add_argument("--verbose", action="store_true", help="print each file's most frequent missing words")
    arguments = parser.parse_args()
    files = [arguments.directory / entry.id for entry in walk_directory(arguments.directory) if not entry.skip_reason]
    print("| Format | Files | Reference words | Kept | Worst file | Length ratio | CPU seconds |")
    print("| --- " * 7 + "|")
    recalls = []
    for suffix in SUFFIXES:
        paths = [path for path in files if path.suffix.lower() == f".{suffix}"]
        random.Random(0).shuffle(paths)
        recalls.append(measure_format(paths, suffix, arguments))
    sys.exit(min(recalls) < TARGET_RECALL)


if __name__ == "__main__":
    main()
