"""Delimiters, quoting and headers."""

import pytest
from data_samples import format_csv, read_texts, read_triples, write_file
from hypothesis import given
from hypothesis import strategies as st

CELLS = st.text('ab ,;|"\n\t', min_size=1, max_size=8).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;|"))
def test_quoted_table_round_trip(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("any") / "t.csv"
    path.write_bytes(format_csv([("query", "document"), *rows], delimiter).encode())
    assert [row[:2] for row in read_triples(path)] == rows


@pytest.mark.parametrize(
    "rows", [[('"Stop', "he said"), ("then", "left"), ('the end"', "came")], [('" Hi , " he said', 'a 5" nail')]]
)
def test_unquoted_tsv_keeps_unbalanced_quotes(tmp_path, rows):
    (tmp_path / "t.tsv").write_text("query\tdocument\n" + "".join(f"{a}\t{b}\n" for a, b in rows))
    assert [row[:2] for row in read_triples(tmp_path / "t.tsv")] == rows


@pytest.mark.parametrize("delimiter", ",\t")
@given(text=st.text('a ,"\\', max_size=6).map(lambda text: f'x{text}3" wide'))
def test_backslash_escaped_quotes(tmp_path_factory, delimiter, text):
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    content = f'"id"{delimiter}"text"\n"1"{delimiter}"{escaped}"\n2{delimiter}C:\\temp dir\n'
    path = write_file(tmp_path_factory.mktemp("escapes") / "products.csv", content)
    assert read_texts(path) == {"1": text, "2": "C:\\temp dir"}


def test_backslash_before_closing_quote_in_standard_csv(tmp_path):
    path = write_file(tmp_path / "paths.csv", 'id,text\n1,"Go to C:\\"\n2,"Go to D:\\"\n')
    assert read_texts(path) == {"1": "Go to C:\\", "2": "Go to D:\\"}


def test_shop_export_with_long_header_cell_and_variant_rows(tmp_path):
    header = "Handle,Title,Vendor,Size,Price,Google Shopping / Google Product Category\n"
    path = write_file(tmp_path / "shop.csv", f"{header}oak,Oak shelf,A,60,24,\noak,,,90,31,\npine,Pine stool,A,1,45,\n")
    assert read_texts(path, columns="id=1") == {"oak": "Oak shelf", "pine": "Pine stool"}
