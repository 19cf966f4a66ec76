import pytest
import tiny

from embedfit.text.tokens import Tokenizer


@pytest.fixture(scope="session", params=["wordpiece", "bpe", "unigram"])
def tokenizer(request):
    return Tokenizer(tiny.make_tokenizer(request.param).backend_tokenizer, filler=0)
