"""The zipped XML that DOCX and ODT files share."""

import io
import zipfile
from xml.etree.ElementTree import Element

from embedfit.data.documents.extraction import UnreadableDocument
from embedfit.utils.files import open_zip, read_bytes


def open_package(data: bytes) -> zipfile.Path:
    return open_zip(io.BytesIO(data), "the file")


def parse_part(package: zipfile.Path, name: str) -> Element:
    """Parse an XML member, and strip the namespaces of tags and attributes. Entity declarations raise an error."""
    from defusedxml.ElementTree import fromstring

    if not (package / name).exists():
        raise UnreadableDocument(f"{name} is missing from the archive")
    root: Element = fromstring(read_bytes(package / name))
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {key.rpartition("}")[2]: value for key, value in element.attrib.items()}
    return root
