import hypothesis
import hypothesis.strategies as st
import tiny

from embedfit.data.types import Document
from embedfit.labeling.passages import sample_passages


@hypothesis.given(st.lists(st.integers(5, 600), min_size=1, max_size=8), st.integers(1, 20))
def test_sample_covers_documents_and_is_a_prefix_of_a_larger_sample(word_counts, max_count):
    corpus = {str(n): Document(tiny.text(word_count, n)) for n, word_count in enumerate(word_counts)}
    sample = sample_passages(corpus, max_count, 0)
    assert sample_passages(corpus, max_count + 3, 0)[: len(sample)] == sample
    assert len({passage.document_id for passage in sample}) == min(max_count, len(word_counts))
