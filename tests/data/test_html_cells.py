"""HTML in table cells."""

import json

import pytest
from data_samples import read_pairs, read_texts


def test_html_cells_are_read_as_text():
    html = (
        '<p style="color: red">We take <a href="https://shop.example/refund">most cards</a> at the cr&ecirc;perie.</p>'
    )
    assert read_texts([{"id": 1, "body": html}]) == {"1": "We take most cards at the crêperie."}
    assert read_pairs([{"query": "cards", "answer": html}]) == [("cards", "We take most cards at the crêperie.")]
    assert read_texts([{"id": 1, "body": html}], columns="raw=body") == {"1": html}


def test_inline_tags_are_removed_only_in_html_columns():
    texts = ["Close it with </div> or <br>", "if a < b and b > c", "List<String> names"]
    assert list(read_texts(texts).values()) == texts
    texts = ["An <b>oak</b> shelf", "A <i>pine</i> stool", "Salt &amp; pepper"]
    assert list(read_texts(texts).values()) == ["An oak shelf", "A pine stool", "Salt & pepper"]


@pytest.mark.parametrize("serialize", [list, json.dumps])
def test_html_items_of_a_list_stay_separate(serialize):
    rows = [{"query": "cards", "positive": serialize(["<p>By post</p>", "<p>In a shop</p>"])}]
    assert read_pairs(rows) == [("cards", "By post"), ("cards", "In a shop")]


def test_html_with_json_escapes_is_converted():
    rows = [{"query": "cards", "positive": r'["\u003cp\u003eBy post\u003c/p\u003e"]'}]
    assert read_pairs(rows) == [("cards", "By post")]
