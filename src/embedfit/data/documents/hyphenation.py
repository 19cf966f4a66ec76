"""Decide whether a hyphen at the end of a line splits one word or belongs to a compound."""

import re

_LINE_END_HYPHEN = "\ufffe"
"""The marker with which PDFium replaces such a hyphen and its line break."""
_SPLIT_WORD = re.compile(rf"(?<!\w)(\w*+){_LINE_END_HYPHEN}(?=(\w*))")
_WORD = re.compile(r"\w+")
_COMPOUND = re.compile(r"(?<!\w)(\w++)-(?=(\w+))")
_MIN_COMPONENT_LENGTH = 4


def resolve_hyphens(text: str) -> str:
    """Replace each marker by the spelling that the document uses elsewhere.

    Without such evidence the hyphen stays, unless the document demonstrably hyphenates its lines.
    """
    splits = _SPLIT_WORD.findall(text)
    if not splits:
        return text
    unsplit_text = re.sub(rf"(?<!\w)\w*+(?:{_LINE_END_HYPHEN}\w*+)+", " ", text).lower()
    words = set(_WORD.findall(unsplit_text))
    compounds = set(_COMPOUND.findall(unsplit_text))

    def classify_split(left: str, right: str) -> bool | None:
        """Return True for one word, False for a compound, and None without evidence."""
        if (left.lower(), right.lower()) in compounds or not (left[-1:].isalpha() and right[:1].isalpha()):
            return False
        if (left + right).lower() in words:
            return True
        are_words = all(len(half) >= _MIN_COMPONENT_LENGTH and half.lower() in words for half in (left, right))
        return False if are_words or left[-1].isupper() != right[0].isupper() else None

    decisions = {split: classify_split(*split) for split in splits}
    outcomes = list(decisions.values())
    hyphenates = outcomes.count(True) > outcomes.count(False)

    def replace_marker(match: re.Match[str]) -> str:
        decision = decisions[match[1], match[2]]
        return match[1] if decision or (decision is None and hyphenates) else f"{match[1]}-"

    return _SPLIT_WORD.sub(replace_marker, text)
