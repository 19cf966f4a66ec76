"""Tokenization without truncation, which keeps a text's tokens separate from its prompt and special tokens."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import tokenizers

from embedfit.utils.arrays import IntArray
from embedfit.utils.files import check_text_length

BYTES_PER_TOKEN = 4
"""Token ids are stored as the bytes of an int32 array, which are fast to slice, concatenate and hash."""

_SEGMENT_CHARACTERS = 200_000  # a longer text is tokenized in segments
_BLOCK_CHARACTERS = 1_000_000  # the approximate input size of one call to the tokenizer
_SEGMENT_BOUNDARY_PATTERNS = [
    re.compile(r"(?<=[^\W_]) (?=[^\W_])"),  # preferred: before a space between two words
    re.compile(r"(?<=[。！？\n])(?=[^\W_])"),  # otherwise: after the end of a sentence or line
]


def pack_token_ids(ids: Sequence[int]) -> bytes:
    return array("i", ids).tobytes()


def unpack_token_ids(packed_ids: bytes) -> IntArray:
    return np.frombuffer(packed_ids, np.int32)


class Tokens(NamedTuple):
    """The packed token ids of one text. `head + content + tail` is the model input without truncation."""

    head: bytes
    """The leading special tokens and the prompt."""
    content: bytes
    tail: bytes
    """The trailing special tokens."""
    pooling_start: int
    """The number of leading tokens that are attended to but excluded from pooling."""
    character_offsets: IntArray | None
    """The start and end character offsets of each content token, if they were requested."""

    @property
    def length(self) -> int:
        """The number of content tokens."""
        return len(self.content) // BYTES_PER_TOKEN

    @property
    def overhead(self) -> int:
        """The number of special tokens and prompt tokens."""
        return (len(self.head) + len(self.tail)) // BYTES_PER_TOKEN

    @property
    def size(self) -> int:
        """The total number of tokens."""
        return self.length + self.overhead

    def build_sequence(self, start: int, end: int) -> bytes:
        """Return the model input for the content tokens `start:end`, including special tokens and prompt."""
        return self.head + self.content[start * BYTES_PER_TOKEN : end * BYTES_PER_TOKEN] + self.tail


class Tokenizer:
    """Wraps a Hugging Face tokenizer, with padding and truncation disabled."""

    def __init__(self, backend: tokenizers.Tokenizer, *, filler: int, pool_prompt: bool = True) -> None:
        """`filler` is the token id that represents an empty text if the model has no special tokens."""
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        self.filler_token_id = filler
        self.pool_prompt = pool_prompt
        probe = backend.encode("a")
        content_positions = [index for index, sequence_id in enumerate(probe.sequence_ids) if sequence_id is not None]
        self.leading_special_tokens = pack_token_ids(probe.ids[: content_positions[0]])
        self.trailing_special_tokens = pack_token_ids(probe.ids[content_positions[-1] + 1 :])

    def __call__(self, texts: Sequence[str], prompt: str = "", *, characters: bool = False) -> list[Tokens]:
        """Tokenize `prompt + text` as sentence-transformers does, and then separate the prompt's tokens.

        With `characters`, the results include character offsets.
        """
        prompt_ids = pack_token_ids(self.backend.encode(prompt, add_special_tokens=False).ids) if prompt else b""
        pooling_start = (
            0 if self.pool_prompt or not prompt else len(self.leading_special_tokens + prompt_ids) // BYTES_PER_TOKEN
        )
        results = []
        for ids, offsets in self._encode([prompt + text for text in texts], with_offsets=characters):
            # The prompt's trailing space may merge with the first word, so only the common prefix is the prompt.
            prompt_bytes = len(prompt_ids)
            while ids[:prompt_bytes] != prompt_ids[:prompt_bytes]:
                prompt_bytes -= BYTES_PER_TOKEN
            head = self.leading_special_tokens + ids[:prompt_bytes]
            if not (head or ids or self.trailing_special_tokens):
                head = pack_token_ids([self.filler_token_id])
            if offsets is not None:
                offsets = np.maximum(offsets[prompt_bytes // BYTES_PER_TOKEN :] - len(prompt), 0)
            results.append(Tokens(head, ids[prompt_bytes:], self.trailing_special_tokens, pooling_start, offsets))
        return results

    def compute_unknown_fraction(self, texts: Sequence[str]) -> float:
        """Return the fraction of tokens that are out of vocabulary. It is 0 for byte-level vocabularies."""
        candidate_ids = (self.backend.token_to_id(token) for token in ("[UNK]", "<unk>"))
        unknown_ids = [token_id for token_id in candidate_ids if token_id is not None]
        ids = unpack_token_ids(b"".join(tokens.content for tokens in self(texts)))
        return float(np.isin(ids, unknown_ids).sum() / max(len(ids), 1))

    def _encode(self, texts: list[str], *, with_offsets: bool) -> Iterator[tuple[bytes, IntArray | None]]:
        """Yield each text's packed token ids and, with `with_offsets`, their character offsets.

        The backend uses hundreds of bytes of memory per token, so each call to it gets a bounded amount of text.
        """
        encode_batch = self.backend.encode_batch if with_offsets else self.backend.encode_batch_fast
        starts_by_text = [_find_segment_starts(text) for text in texts]
        segments = (
            text[start:end]
            for text, segment_starts in zip(texts, starts_by_text, strict=True)
            for start, end in pairwise([*segment_starts, len(text)])
        )
        encodings = (
            encoding
            for block in split_blocks(segments, _BLOCK_CHARACTERS)
            for encoding in encode_batch(block, add_special_tokens=False)
        )
        for segment_starts in starts_by_text:
            ids = []
            offsets = []
            for start, encoding in zip(segment_starts, encodings, strict=False):  # consumes only this text's encodings
                ids.append(pack_token_ids(encoding.ids))
                if with_offsets:
                    offsets.append(np.array(encoding.offsets, np.int64).reshape(-1, 2) + start)
            yield b"".join(ids), np.concatenate(offsets) if with_offsets else None


def split_blocks(texts: Iterable[str], target_characters: int, max_texts: int | None = None) -> Iterator[list[str]]:
    """Split `texts` into blocks, each ending once it exceeds `target_characters` or has `max_texts` texts.

    At least one block is yielded, even if it is empty.
    """
    block: list[str] = []
    character_count = 0
    for text in texts:
        if character_count > target_characters or len(block) == max_texts:
            yield block
            block = []
            character_count = 0
        block.append(text)
        character_count += len(text)
    yield block


def _find_segment_starts(text: str) -> list[int]:
    """Return the character offsets at which a very long text is split for tokenization.

    Each split is at a token boundary if one is near. Otherwise it is arbitrary, which may split one token.
    """
    starts = [0]
    if len(text) > _SEGMENT_CHARACTERS:
        check_text_length(text, "A text")
    while (search_start := starts[-1] + _SEGMENT_CHARACTERS) < len(text):
        search_end = search_start + _SEGMENT_CHARACTERS
        matches = (pattern.search(text, search_start, search_end) for pattern in _SEGMENT_BOUNDARY_PATTERNS)
        boundary = next(filter(None, matches), None)
        if boundary is None and search_end >= len(text):
            break
        starts.append(boundary.start() if boundary else search_start)
    return starts
