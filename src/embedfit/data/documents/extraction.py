"""The result and the error that the extractors share."""

from typing import NamedTuple

from embedfit.utils.errors import InputError


class Extraction(NamedTuple):
    text: str
    unread_part: str = ""
    """A description of the content that could not be read, or an empty string if the text is complete."""


class UnreadableDocument(InputError):
    """A file yields no text. It is listed, and the rest of its directory is still read."""


class EmptyDocument(UnreadableDocument):
    """A file was read without error and has no text, so an index does not keep its earlier version."""
