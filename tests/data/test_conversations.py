"""Chat transcripts."""

import pytest
from data_samples import FAQ_PAIRS, read_pairs, read_rows


@pytest.mark.parametrize(
    ("column", "role", "content", "speakers"),
    [("messages", "role", "content", ("user", "assistant")), ("conversations", "from", "value", ("human", "gpt"))],
)
def test_chat_transcripts(column, role, content, speakers):
    turns = [{role: speaker, content: text} for pair in FAQ_PAIRS for speaker, text in zip(speakers, pair, strict=True)]
    system = {role: "system", content: "Be brief."}
    assert read_pairs([{column: [system, *turns[:2]]}, {column: turns[2:]}]) == FAQ_PAIRS
    turns[0][content] = [{"type": "text", "text": FAQ_PAIRS[0][0]}, {"type": "image_url"}]
    assert read_pairs([{column: turns}]) == FAQ_PAIRS
    assert {row.group for row in read_rows([{column: turns}])} == {FAQ_PAIRS[0][0]}
