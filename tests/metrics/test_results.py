"""How `Results` is displayed in a terminal and in a notebook."""

import embedfit


def test_results_format_as_text_html_and_data_frame():
    results = embedfit.score({"q": {"a": 1}}, {"q": {"a": 0.2, "b": 0.9}}, measure=["RR", "P@1"])
    assert str(results) == repr(results)
    assert str(results).startswith("The top result is relevant for 0 of 1 query.")
    assert "RR: reciprocal rank" in str(results)
    assert "<td>run 1</td><td>0.500</td>" in results._repr_html_()
    assert results.to_pandas().to_dict("records") == [{"system": "run 1", "RR": 0.5, "P@1": 0}]


def test_system_name_is_escaped_in_html(tmp_path):
    (tmp_path / "<b>.trec").write_text("q Q0 a 1 1 x\n")
    assert "<td>&lt;b&gt;.trec" in embedfit.score({"q": {"a": 1}}, tmp_path / "<b>.trec")._repr_html_()
