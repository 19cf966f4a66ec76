"""The tokenization of very long texts in segments."""

import numpy as np
import pytest
import tiny
from numpy.testing import assert_array_equal

from embedfit.text import tokens as tokens_module
from embedfit.text.tokens import Tokenizer


def assert_tokens_equal(actual, expected):
    assert actual._replace(character_offsets=None) == expected._replace(character_offsets=None)
    assert_array_equal(actual.character_offsets, expected.character_offsets)


def test_segmentation_does_not_change_tokens(tokenizer, monkeypatch):
    text = tiny.text(300) + ".  One,\n two"
    [expected] = tokenizer([text], "query: ", characters=True)
    monkeypatch.setattr(tokens_module, "_SEGMENT_CHARACTERS", 100)
    [segmented] = tokenizer([text], "query: ", characters=True)
    assert_tokens_equal(segmented, expected)


@pytest.mark.parametrize("text", ["東京大阪。" * 200, "東京大阪" * 250], ids=["sentences", "no-boundaries"])
def test_text_without_spaces_is_segmented(monkeypatch, text):
    tokenizer = Tokenizer(tiny.make_tokenizer("wordpiece").backend_tokenizer, filler=0)
    [expected] = tokenizer([text], characters=True)
    monkeypatch.setattr(tokens_module, "_SEGMENT_CHARACTERS", 100)
    assert max(np.diff([*tokens_module._find_segment_starts(text), len(text)])) <= 200
    [segmented] = tokenizer([text], characters=True)
    assert_tokens_equal(segmented, expected)
