import json
import re

import hypothesis
import hypothesis.strategies as st
import pytest
import tiny
from labeling.support import LOG, read_rows

from embedfit.labeling.grading import build_grading_prompts
from embedfit.labeling.prompts import MAX_PROMPT_TOKENS, estimate_tokens


def test_grades_become_labels_and_probabilities(run_label, server, tmp_path):
    replies = {2: '{"1": 3}', 3: '{"1": 1, "2": 1, "3": 1}'}
    server.build_reply = lambda request: replies.get(request.number, '{"1": 0, "2": 3, "3": 1}')
    summary = run_label(queries=LOG[:6], candidates=3, llm_workers=1)
    assert (summary.queries, summary.dropped) == (4, {"malformed": 1, "no answer": 1})
    rows = read_rows(tmp_path / "pairs.csv")[:3]
    assert [(row["label"], float(row["teacher_score"])) for row in rows] == [("0", 0), ("2", 0.875), ("0", 0.125)]
    assert f'<text number="2">\n{rows[1]["document"]}' in server.requests[3].prompt


def test_grades_from_several_prompts_map_to_their_candidates(run_label, server, tmp_path, monkeypatch):
    monkeypatch.setattr("embedfit.labeling.grading.MAX_PROMPT_TOKENS", 280)
    documents = {f"d{n}": tiny.text(18, n) for n in range(6)}

    def build_reply(request):
        texts = re.findall(r'<text number="(\d+)">\n(.*)\n', request.prompt)
        return json.dumps({number: 3 if text == documents["d4"] else 0 for number, text in texts})

    server.build_reply = build_reply
    assert run_label(documents, queries=LOG[:3], candidates=6).calls >= 6
    assert [row["document_id"] for row in read_rows(tmp_path / "pairs.csv") if row["label"] == "2"] == ["d4"] * 3


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('Grades: {"2": 0, "1": "3"}', [3, 0]),
        ('{"1": 4, "2": 0}', None),
        ('{"1": 2.5, "2": 0}', None),
        ('{"1": 3, "2": 0, "3": 0}', None),
        ("Text 1: 3 perhaps, and text 2: 0, but", None),
    ],
)
def test_reply_must_grade_exactly_the_given_texts(cache, reply, expected):
    [prompt] = build_grading_prompts("query", ["first", "second"], cache)
    assert prompt.parse_reply(reply) == expected


@hypothesis.settings(max_examples=15, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(
    unit=st.sampled_from(["word ", "東京都", "1,2", "слово "]),
    lengths=st.lists(st.integers(1, 2000), min_size=1, max_size=12),
    query_length=st.integers(1, 5000),
)
def test_prompts_fit_the_token_budget_and_cover_every_passage(cache, unit, lengths, query_length):
    passages = [(unit * length)[:length] for length in lengths]
    prompts = build_grading_prompts(unit * query_length, passages, cache)
    assert all(estimate_tokens(prompt.text) <= MAX_PROMPT_TOKENS for prompt in prompts)
    assert [text for prompt in prompts for text in re.findall(r'">\n(.*)\n</text>', prompt.text)] == passages
