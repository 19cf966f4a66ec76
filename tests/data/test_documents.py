"""Text extraction from each document format."""

import html
import shutil
import subprocess

import pytest
from document_files import SCANNED_PAGE, draw_lines, write_docx, write_odt, write_pdf
from hypothesis import given, settings
from hypothesis import strategies as st

from embedfit.data.documents import UnreadableDocument, extract_document
from embedfit.data.documents.hyphenation import resolve_hyphens
from embedfit.data.html_text import extract_html_text
from embedfit.text.spans import find_headings


def extract_source(directory, suffix, source):
    path = directory / f"page.{suffix}"
    path.write_text(source, "utf-8")
    return extract_document(path).text


def create_run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def test_pdf_keeps_capitals_lone_numbers_and_margin_lines_and_omits_metadata_title(tmp_path):
    lines = ["Ask McMahon about PollMaker, or dial", "112", "and call handlers[i](event) on wifi!"]
    page = draw_lines(*lines, top=775) + draw_lines("Checkout is at noon.", top=12)
    path = write_pdf(tmp_path / "a.pdf", page, title="Microsoft Word - draft.doc")
    assert extract_document(path) == ("\n".join([*lines, "Checkout is at noon."]), "")


def test_pdf_keeps_hyphens_of_codes_and_compounds_at_line_ends(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", draw_lines("For lactose-", "intolerant guests order RX-", "310 today."))
    assert extract_document(path).text == "For lactose-intolerant guests order RX-310 today."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("battery bat|tery", "battery battery"),
        ("battery bat|tery and thermo|stat", "battery battery and thermostat"),
        ("battery bat|tery and model RX|310", "battery battery and model RX-310"),
        ("re-sign resign re|sign", "re-sign resign re-sign"),
        ("state|of|the art", "state-of-the art"),
    ],
)
def test_resolve_hyphens_follows_spelling_elsewhere_in_document(text, expected):
    assert resolve_hyphens(text.replace("|", "\ufffe")) == expected


@pytest.mark.parametrize(
    "page",
    [
        SCANNED_PAGE,
        SCANNED_PAGE + draw_lines("Page 2", top=20),
        draw_lines("\x01\x02\x03\x04!\x05\x06\x02#\x07\x01"),
        draw_lines("".join(f"\0{chr(ord(letter) - 29)}" for letter in "sparekeysinthedrawer"), font="F2"),
    ],
    ids=["scan", "stamped scan", "control codes", "glyph numbers"],
)
def test_pdf_page_without_readable_text_is_reported(tmp_path, page):
    with pytest.raises(UnreadableDocument):
        extract_document(write_pdf(tmp_path / "only.pdf", page))
    extraction = extract_document(write_pdf(tmp_path / "mixed.pdf", draw_lines("Cover"), page, ""))
    assert extraction.text == "Cover"
    assert "page 2;" in extraction.unread_part


def test_pdf_headings_come_from_outline_or_else_font_size(tmp_path):
    from pypdf import PdfWriter

    page = draw_lines("Manual", size=20, top=750) + draw_lines("1.1 Cleaning", "Rinse the filter every week.")
    path = write_pdf(tmp_path / "a.pdf", page)
    assert extract_document(path).text == "## Manual\n\n1.1 Cleaning\nRinse the filter every week."
    writer = PdfWriter(clone_from=path)
    writer.add_outline_item(title="Cleaning", page_number=0)
    writer.write(tmp_path / "b.pdf")
    assert extract_document(tmp_path / "b.pdf").text == "Manual\n\n# 1.1 Cleaning\n\nRinse the filter every week."


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("<form><h1>Permits</h1><p>Forty euros.</p></form>", "# Permits\n\nForty euros."),
        ("<p><i>Listeria</i>, H<sub>2</sub>O, 10<sup>3</sup>, milk<sup>4</sup>", "Listeria, H2O, 10^3, milk 4"),
        ("<p>handlers[i](event)<script>a</script><style>b</style><!-- c -->", "handlers[i](event)"),
        ("<table><tr><td>red<td>green<tr><td>blue</table>", "red green\n\nblue"),
        ("<nav><a href=/>Home</a></nav><main><nav><a href=#a>Part</a></nav><img alt=Map></main>", "Part\n\nMap"),
        ("<font>" * 3000 + "deep", "deep"),
    ],
    ids=["form", "inline", "brackets", "table", "menu", "nesting"],
)
def test_html_text(source, expected):
    assert extract_html_text(source) == expected


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text("ab #`~-=<&[]()_*\n", max_size=20), max_size=5))
def test_preformatted_text_is_kept_and_never_changes_headings(blocks):
    body = "".join(f"<pre>{html.escape(block)}</pre>" for block in blocks)
    text = extract_html_text(f"<h1>Start</h1>{body}<h2>End</h2>")
    assert text.split() == ["#", "Start", *" ".join(blocks).split(), "##", "End"]
    assert [text[heading.start : heading.end] for heading in find_headings(text)] == ["# Start", "## End"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Title\n=====\n\n_Listeria_ in [milk](/dairy.html)", "# Title\n\nListeria in milk"),
        ("Call handlers[i](event) for 2*3*4 of List<String>", "Call handlers[i](event) for 2*3*4 of List<String>"),
        ("Use a <script> tag\n\n3. Then stop", "Use a <script> tag\n\n3. Then stop"),
        ("Text\n\n[^1]: Footnote", "Text\n\n[^1]: Footnote"),
        ("<div style='color: red'>Warning</div>\n\na<br>b<!-- c -->", "Warning\n\na b"),
    ],
)
def test_markdown_text(tmp_path, source, expected):
    assert extract_source(tmp_path, "md", source) == expected


def test_mdx_keeps_component_content_and_drops_code(tmp_path):
    source = """---
title: Colors
---
import Tabs from '@theme/Tabs';
export const limit = 3;

<Tabs onChange={() => { save() }} style={{margin: 0}}>
    <Tab label="Night mode">
    Pick a **dark** scheme. {/* draft */}
    </Tab>
</Tabs>

import duties are extra.

```js
import x from 'y';
```
"""
    expected = "# Colors Night mode Pick a dark scheme. import duties are extra. import x from 'y';"
    assert extract_source(tmp_path, "mdx", source).split() == expected.split()


def test_rst_keeps_directive_bodies_and_role_text(tmp_path):
    source = """Limits
======

.. |product| replace:: Acme

.. class:: Upload(size)
   :noindex:

   See :ref:`the quota <quota-label>` of |product|.

   .. method:: cancel()

      * .. note:: Stops :func:`~send`.

.. code-block:: sh
   :caption: Cleanup

   rm *.tmp *.bak

.. a comment

=== ===
malformed table
=== ===
"""
    text = extract_source(tmp_path, "rst", source)
    expected = "# Limits Upload(size) See the quota of Acme. cancel() Note: Stops send. Cleanup rm *.tmp *.bak"
    assert text.split() == f"{expected} === === malformed table === ===".split()


@pytest.mark.parametrize(
    "directive",
    ["include:: {}", "raw:: html\n   :file: {}", "csv-table::\n   :file: {}", "raw:: html\n   :url: file://{}"],
)
def test_rst_reads_no_other_file(tmp_path, directive):
    other_file = tmp_path / "other.txt"
    other_file.write_text("confidential")
    assert extract_source(tmp_path, "rst", f"Public\n\n.. {directive.format(other_file)}\n") == "Public"


def test_docx_keeps_fields_and_notes_and_drops_hidden_and_deleted_text(tmp_path):
    runs = [
        f'<w:fldSimple w:instr="TITLE">{create_run("Aurora ")}</w:fldSimple>',
        "<w:r><w:instrText>PAGEREF</w:instrText></w:r>",
        create_run("Listeria", "<w:i/>"),
        create_run(" H") + create_run("2", '<w:vertAlign w:val="subscript"/>'),
        f"<w:r><w:txbxContent><w:p>{create_run('Box')}</w:p></w:txbxContent></w:r>",
        create_run("O", '<w:vanish w:val="0"/>'),
        create_run("hidden", "<w:vanish/>") + create_run("styled", '<w:rStyle w:val="Derived"/>'),
        f"<w:del>{create_run('deleted')}</w:del><w:ins>{create_run(' a[i](b)')}</w:ins>",
    ]
    styles = (
        '<w:style w:styleId="Secret"><w:rPr><w:vanish/></w:rPr></w:style>'
        '<w:style w:styleId="Derived"><w:basedOn w:val="Secret"/></w:style>'
        '<w:style w:styleId="Titre2"><w:name w:val="heading 2"/></w:style>'
    )
    body = f'<w:p><w:pPr><w:pStyle w:val="Titre2"/></w:pPr>{create_run("Pumps")}</w:p><w:p>{"".join(runs)}</w:p>'
    footnotes = f"<w:footnote><w:p>{create_run('Footnote')}</w:p></w:footnote>"
    path = write_docx(tmp_path / "a.docx", body, styles=styles, footnotes=footnotes)
    assert extract_document(path).text == "## Pumps\n\nAurora Listeria H2O a[i](b)\n\nBox\n\nFootnote"


def test_odt_keeps_nested_spans_and_notes_and_drops_hidden_text(tmp_path):
    styles = '<style:style style:name="T1"><style:text-properties text:display="none"/></style:style>'
    body = (
        "<text:tracked-changes><text:p>deleted</text:p></text:tracked-changes>"
        '<text:h text:outline-level="2">Pumps</text:h>'
        "<text:p>One <text:span>two <text:span>three</text:span></text:span><text:s/>four"
        "<text:note><text:note-citation>1</text:note-citation><text:note-body><text:p>Footnote</text:p>"
        '</text:note-body></text:note><text:span text:style-name="T1">hidden</text:span> five</text:p>'
    )
    path = write_odt(tmp_path / "a.odt", body, styles=styles)
    assert extract_document(path).text == "## Pumps\n\nOne two three four five\n\nFootnote"


def test_xml_entities_are_not_expanded(tmp_path):
    prolog = '<!DOCTYPE root [<!ENTITY word "expanded">]>'
    docx_path = write_docx(tmp_path / "a.docx", f"<w:p>{create_run('&word;')}</w:p>", prolog)
    odt_path = write_odt(tmp_path / "a.odt", "<text:p>&word;</text:p>", prolog)
    for path in (docx_path, odt_path):
        with pytest.raises(UnreadableDocument, match="EntitiesForbidden"):
            extract_document(path)


@pytest.mark.skipif(not shutil.which("pandoc"), reason="pandoc is not installed")
@pytest.mark.parametrize("suffix", ["docx", "odt", "html", "rst"])
def test_file_written_by_pandoc_keeps_its_text(tmp_path, suffix):
    source = "# Kettles\n\nUse *citric* **acid** and [water](/a.html).\n\n## Parts\n\n- Lid\n- Filter\n"
    path = tmp_path / f"a.{suffix}"
    subprocess.run(["pandoc", "--output", path], input=source, text=True, check=True)
    assert extract_document(path).text == "# Kettles\n\nUse citric acid and water.\n\n## Parts\n\nLid\n\nFilter"


def test_pdf_keeps_form_field_values(tmp_path):
    from pypdf import PdfWriter
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject, RectangleObject

    writer = PdfWriter(clone_from=write_pdf(tmp_path / "blank.pdf", draw_lines("Applicant")))
    appearance = DecodedStreamObject()
    appearance.set_data(draw_lines("Okafor", top=5).encode())
    appearance[NameObject("/BBox")] = RectangleObject([0, 0, 200, 20])
    appearance[NameObject("/Resources")] = writer.pages[0]["/Resources"]
    appearances = DictionaryObject({NameObject("/N"): writer._add_object(appearance)})
    widget = {"/Subtype": "/Widget", "/Rect": [36, 600, 236, 620], "/AP": appearances}
    writer.add_annotation(page_number=0, annotation=widget)
    writer.write(tmp_path / "filled.pdf")
    assert extract_document(tmp_path / "filled.pdf").text.split() == ["Applicant", "Okafor"]
