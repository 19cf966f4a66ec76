"""Write minimal PDF, DOCX and ODT files."""

import zipfile

SCANNED_PAGE = "q 612 0 0 792 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q\n"
WORD_NAMESPACE = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
RELATIONSHIP_TYPES = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def draw_lines(*lines, top=720, size=11, font="F1"):
    """Return the content stream that shows `lines`. The font F2 has no Unicode mapping."""
    return f"BT /{font} {size} Tf 36 {top} Td 14 TL {' T* '.join(f'({line}) Tj' for line in lines)} ET\n"


def write_pdf(path, *pages, title=""):
    page_references = " ".join(f"{6 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{page_references}]/Count {len(pages)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
        "<</Type/Font/Subtype/Type0/BaseFont/Subset/Encoding/Identity-H/DescendantFonts[<</Type/Font/BaseFont/Subset"
        "/Subtype/CIDFontType2/CIDSystemInfo<</Registry(Adobe)/Ordering(Identity)/Supplement 0>>>>]>>",
        f"<</Title({title})>>",
    ]
    for content in pages:
        resources = "/Resources<</Font<</F1 3 0 R/F2 4 0 R>>>>"
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents {len(objects) + 2} 0 R{resources}>>")
        objects.append(f"<</Length {len(content)}>>\nstream\n{content}\nendstream")
    body = "%PDF-1.4\n"
    cross_references = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, item in enumerate(objects, 1):
        cross_references += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{item}\nendobj\n"
    trailer = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R/Info 5 0 R>>\nstartxref\n{len(body)}\n%%EOF\n"
    path.write_bytes(f"{body}{cross_references}{trailer}".encode("latin-1"))
    return path


def write_docx(path, body, prolog="", **parts):
    """`parts` maps a relationship type, such as `styles` or `footnotes`, to the content of its root element."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {"document": f"<w:body>{body}</w:body>", **parts}.items():
            archive.writestr(f"word/{name}.xml", f'{prolog}<w:{name} xmlns:w="{WORD_NAMESPACE}">{content}</w:{name}>')
        links = "".join(f'<Relationship Type="{RELATIONSHIP_TYPES}/{name}" Target="{name}.xml"/>' for name in parts)
        archive.writestr("word/_rels/document.xml.rels", f"<Relationships>{links}</Relationships>")
    return path


def write_odt(path, body, prolog="", styles=""):
    prefixes = ("office", "text", "style")
    namespaces = " ".join(f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in prefixes)
    content = f"<office:automatic-styles>{styles}</office:automatic-styles>"
    content += f"<office:body><office:text>{body}</office:text></office:body>"
    with zipfile.ZipFile(path, "w") as archive:
        root = f"<office:document-content {namespaces}>{content}</office:document-content>"
        archive.writestr("content.xml", prolog + root)
    return path
