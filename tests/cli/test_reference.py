import re
from pathlib import Path

from embedfit.cli.reference import build_reference

REFERENCE_PATH = Path(__file__).parents[2] / "docs" / "reference.md"


def test_reference_page_is_up_to_date():
    assert REFERENCE_PATH.read_text("utf-8") == build_reference(), (
        "Run: python -m embedfit.cli.reference > docs/reference.md"
    )


def test_each_internal_link_has_one_heading():
    page = REFERENCE_PATH.read_text("utf-8")
    headings = re.findall(r"^#{2,3} (.*)", page, re.MULTILINE)
    anchors = ["-".join(re.findall(r"[\w-]+", heading.lower())) for heading in headings]
    assert sorted(anchors) == sorted({*re.findall(r"\]\(#(.*?)\)", page), "shared-options"})
