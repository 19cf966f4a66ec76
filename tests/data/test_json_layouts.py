"""The same four questions in the layouts of SQuAD, LlamaIndex, DPR, Tevatron and RAGAS."""

import json

import pytest
import tiny
from data_samples import ANSWERS, NUMBERED_PAIRS, read_relevant_pairs

import embedfit

LAYOUTS = {
    "squad.json": {
        "data": [
            {
                "title": "T",
                "paragraphs": [
                    {"context": answer, "qas": [{"question": question}]} for _, (question, answer) in NUMBERED_PAIRS
                ],
            }
        ]
    },
    "llamaindex.json": {
        "queries": {f"q{n}": question for n, (question, _) in NUMBERED_PAIRS},
        "corpus": {f"n{n}": answer for n, (_, answer) in NUMBERED_PAIRS},
        "relevant_docs": {f"q{n}": [f"n{n}"] for n, _ in NUMBERED_PAIRS},
        "mode": "text",
    },
    "dpr.json": [
        {
            "question": question,
            "answers": ["yes"],
            "positive_ctxs": [{"title": "", "text": answer}],
            "hard_negative_ctxs": [{"title": "", "text": ANSWERS[n - 1]}],
        }
        for n, (question, answer) in NUMBERED_PAIRS
    ],
    "tevatron.json": [
        {
            "query_id": n,
            "query": question,
            "positive_passages": [{"docid": f"p{n}", "title": "", "text": answer}],
            "negative_passages": [],
        }
        for n, (question, answer) in NUMBERED_PAIRS
    ],
    "ragas.csv": [
        {
            "user_input": question,
            "reference_contexts": repr([answer]),
            "reference": "yes",
            "synthesizer_name": f"hop {n % 2}",
        }
        for n, (question, answer) in NUMBERED_PAIRS
    ],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_read_without_options(tmp_path, name):
    if name.endswith(".csv"):
        tiny.write_csv(tmp_path / name, LAYOUTS[name])
    else:
        (tmp_path / name).write_text(json.dumps(LAYOUTS[name]))
    assert read_relevant_pairs(tmp_path / name) == [pair for _, pair in NUMBERED_PAIRS]
    results = embedfit.evaluate(tmp_path / name, model="bm25")
    assert (results.documents, results["bm25"].measures["nDCG@10"]) == (4, 1)
