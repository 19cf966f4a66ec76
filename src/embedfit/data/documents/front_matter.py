"""The YAML or TOML front matter of a static site's page."""

import re
from collections.abc import Callable

_FRONT_MATTER = re.compile(r"\A(---|\+\+\+)\n(?P<fields>[\w-]+ *[:=].*?\n)\1\n", re.DOTALL)
_TITLE_FIELD = re.compile(r"""^title *[:=] *(["']?)(?P<title>[^\s>|].*?)\1\s*\n""", re.MULTILINE | re.IGNORECASE)


def promote_title(source: str, extract_body: Callable[[str], str] = str) -> str:
    """Move the title to the first line, which is encoded with every passage. The other fields follow it."""
    if not source.startswith(("---", "+++")):
        return extract_body(source)
    normalized = "\n".join(line.rstrip() for line in source.splitlines())
    if not (front_matter := _FRONT_MATTER.match(normalized)):
        return extract_body(source)
    fields = front_matter["fields"]
    body = extract_body(normalized[front_matter.end() :]).strip()
    if title_field := _TITLE_FIELD.search(fields):
        title = f"# {title_field['title']}"
        fields = fields.replace(title_field[0], "", 1)
    else:
        title, _, body = body.partition("\n")
    return "\n\n".join(filter(None, map(str.strip, (title, fields, body))))
