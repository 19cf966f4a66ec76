"""Overlap detection, compared with a brute-force implementation."""

from itertools import combinations
from random import Random

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from embedfit.text.normalization import NEAR_DUPLICATE, OVERLAP, find_matches, link_matches
from embedfit.utils.arrays import UnionFind


def extract_shingles(text):
    words = text.split()
    return {tuple(words[start : start + 5]) for start in range(len(words) - 4)}


def is_overlapping(left, right):
    left_shingles = extract_shingles(left)
    right_shingles = extract_shingles(right)
    min_size = min(len(left_shingles), len(right_shingles))
    return left == right or (min_size >= 20 and len(left_shingles & right_shingles) >= 0.85 * min_size - 1e-9)


def is_near_duplicate(left, right):
    left_words = set(left.split())
    right_words = set(right.split())
    max_word_count = max(len(left.split()), len(right.split()))
    return max_word_count < 24 and len(left_words & right_words) >= 0.8 * len(left_words | right_words) - 1e-9


def generate_similar_texts(seed, start_count, min_words, max_words):
    """Return 30 excerpts of 3 source texts, each with one word replaced."""
    rng = Random(seed)
    texts = []
    for _ in range(30):
        start = rng.randrange(start_count)
        words = tiny.text(90, rng.randrange(3)).split()[start : start + rng.randint(min_words, max_words)]
        words[rng.randrange(len(words))] = rng.choice(tiny.WORDS[:3])
        texts.append(" ".join(words))
    return texts


with_each_rule = pytest.mark.parametrize(
    ("rule", "is_match", "text_options"),
    [
        pytest.param(OVERLAP, is_overlapping, {"start_count": 12, "min_words": 20, "max_words": 70}, id="overlap"),
        pytest.param(NEAR_DUPLICATE, is_near_duplicate, {"start_count": 3, "min_words": 4, "max_words": 9}, id="near"),
    ],
)


@with_each_rule
@given(seed=st.integers(0, 10**6))
def test_find_matches_equals_brute_force(rule, is_match, text_options, seed):
    all_texts = generate_similar_texts(seed, **text_options)
    texts = all_texts[:20]
    references = all_texts[20:]
    for text, match_index in zip(texts, find_matches(texts, references, rule, "text"), strict=True):
        expected_indices = [index for index, reference in enumerate(references) if is_match(text, reference)]
        assert match_index in (expected_indices or [-1])


@with_each_rule
@given(seed=st.integers(0, 10**6))
def test_link_matches_equals_brute_force(rule, is_match, text_options, seed):
    texts = generate_similar_texts(seed, **text_options)
    actual = UnionFind(len(texts))
    link_matches(texts, rule, "text", actual)
    expected = UnionFind(len(texts))
    for left, right in combinations(range(len(texts)), 2):
        if is_match(texts[left], texts[right]):
            expected.union(left, right)
    assert actual.get_labels().tolist() == expected.get_labels().tolist()
