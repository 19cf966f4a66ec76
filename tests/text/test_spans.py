"""Markdown headings and span layouts."""

import re

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from embedfit.text.spans import ChunkingStrategy, build_span_layout, find_headings
from embedfit.text.tokens import BYTES_PER_TOKEN, Tokens, unpack_token_ids


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("~~~sh\n# comment\n~~~\n## Real", ["## Real"]),
        ("````\n```\n# comment\n```\n````\n# Real", ["# Real"]),
        ("- item\n\n  ```\n  # comment\n  ```\n\n#hashtag", []),
        ("One\n===\n\ntext\n\nTwo\n---\n\n---\n", ["One", "Two"]),
        ("```\nunclosed\n---\n# comment", []),
    ],
)
def test_find_headings(text, expected, line_break):
    text = text.replace("\n", line_break)
    assert [text[heading.start : heading.end] for heading in find_headings(text)] == expected


def test_underlined_headings_start_passages_and_fenced_comments_do_not():
    passages = ["Backups\n=======\n\nNightly\n-------\n\n~~~sh\n# purge\nrm a\n~~~", "Weekly\n------\n\nCopy all."]
    text = "\n\n".join(passages)
    offsets = np.array([word.span() for word in re.finditer(r"\S+", text)])
    tokens = Tokens(
        head=b"", content=bytes(BYTES_PER_TOKEN * len(offsets)), tail=b"", pooling_start=0, character_offsets=offsets
    )
    layout = build_span_layout([text], [tokens], ChunkingStrategy("chunks", 64, 64, boundaries="headings"))
    assert [text[start:end] for start, end in layout.character_ranges] == passages


@given(
    text=st.sampled_from(["One. Two. Three", "東京です。大阪です", tiny.text(40) + ". " + tiny.text(3)])
    | st.text("ab .東。\n", max_size=80),
    strategy_name=st.sampled_from(["mean", "chunks", "late", "whole"]),
    chunk_tokens=st.integers(1, 9),
    boundaries=st.sampled_from(["tokens", "sentences"]),
)
def test_every_content_token_is_in_exactly_one_span(tokenizer, text, strategy_name, chunk_tokens, boundaries):
    [tokens] = tokenizer([text], "query: ", characters=True)
    full_sequence = unpack_token_ids(tokens.build_sequence(0, tokens.length))
    assert full_sequence.tolist() == tokenizer.backend.encode("query: " + text).ids

    layout = build_span_layout([text], [tokens], ChunkingStrategy(strategy_name, 20, 24, chunk_tokens, boundaries))
    head_length = len(unpack_token_ids(tokens.head))
    pooled_content = [
        unpack_token_ids(span.sequence)[:-1][max(span.start, head_length) : span.end] for span in layout.spans
    ]
    assert np.concatenate(pooled_content).tolist() == unpack_token_ids(tokens.content).tolist()
    assert all(0 <= start <= end <= len(text) for start, end in layout.character_ranges)
    chunk_starts = layout.character_ranges[:, 0].tolist()
    assert chunk_starts == sorted(chunk_starts)
