"""The Python API as it is used in a notebook."""

import pytest
import tiny

import embedfit
from embedfit.utils.errors import InputError

ROWS = tiny.task_rows(6, 2)
DOCUMENTS = list(dict.fromkeys(row["document"] for row in ROWS))


def test_search_results_and_matches_convert_to_data_frames(bert, tmp_path):
    records = [{"id": f"d{number}", "text": text, "shop": "a"} for number, text in enumerate(DOCUMENTS)]
    embedfit.index(records, tmp_path, bert)
    index = embedfit.Index(tmp_path)
    hits_by_query = index.search(DOCUMENTS[:2], top=3)
    assert [hits[0].id for hits in hits_by_query] == ["d0", "d1"]
    assert list(hits_by_query[1].to_pandas().iloc[0][["rank", "id", "shop"]]) == [1, "d1", "a"]
    assert list(index.rank({"q": DOCUMENTS[2]}, top=2).to_pandas().iloc[0])[:3] == ["q", "d2", 1]
    matches = embedfit.match([DOCUMENTS[3], ""], DOCUMENTS, bert).to_pandas()
    assert list(matches["result"]) == ["match", "no match"]
    assert matches["score"].sum() == pytest.approx(1, abs=1e-4)


def test_evaluate_accepts_encoders_with_their_settings(bert, tmp_path):
    encoders = [embedfit.Encoder(bert), embedfit.Encoder(bert, query_prompt="bala bala ")]
    unprompted, prompted = embedfit.evaluate(ROWS, encoders, out=tmp_path).systems
    assert unprompted.measures == embedfit.evaluate(ROWS, bert).systems[0].measures != prompted.measures
    assert prompted.measures == embedfit.evaluate(ROWS, bert, query_prompt="bala bala ").systems[0].measures
    with pytest.raises(InputError, match="encoders"):
        embedfit.evaluate(ROWS, encoders[:1] * 2, out=tmp_path)
    with pytest.raises(InputError, match="not a dict"):
        embedfit.evaluate(ROWS, {})


@pytest.mark.parametrize("text", ["a text", "long " * 999], ids=["short", "long"])
def test_encode_rejects_a_single_string_and_suggests_a_list(text):
    with pytest.raises(InputError, match="pass a list"):
        embedfit.encode(text)


def test_command_prints_the_package_version(cli):
    assert cli("--version")[:2] == (0, f"embedfit {embedfit.__version__}\n")
