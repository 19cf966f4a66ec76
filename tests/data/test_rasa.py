"""Rasa's NLU format. The data is model-written."""

import pytest
from data_samples import read_rows, write_file

from embedfit.utils.errors import InputError

RASA = """nlu:
- intent: book
  examples: |
    - a table for [two](guests)
    - a table in [Bonn]{"entity": "city"}
- synonym: two
  examples: |
    - a couple
- intent: no
  examples:
  - text: |
      no, thanks
"""


def test_rasa_examples(tmp_path):
    rows = read_rows(write_file(tmp_path / "nlu.yml", RASA))
    assert [(row.location.rpartition(" ")[2], row.query, row.class_name) for row in rows] == [
        ("4", "a table for two", "book"),
        ("5", "a table in Bonn", "book"),
        ("11", "no, thanks", "no"),
    ]


@pytest.mark.parametrize(("content", "message"), [("a: [1", "line 1: not valid YAML"), ("a: 1", "no `nlu` list")])
def test_other_yaml_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_rows(write_file(tmp_path / "nlu.yml", content))
