"""Read JSON that holds a whole dataset in SQuAD's or LlamaIndex's nested layout."""

from collections.abc import Mapping
from pathlib import Path

from embedfit.data.objects import detect_layout
from embedfit.data.tables import parse_text
from embedfit.data.tasks import Task
from embedfit.data.types import Corpus, Document, InputSummary, RawSplit, Row
from embedfit.utils.console import format_count, truncate_text
from embedfit.utils.errors import InputError
from embedfit.utils.serialization import Json


def parse_layout_split(value: Json, name: str) -> tuple[RawSplit, InputSummary]:
    """Return the rows and the corpus of a value for which `detect_layout` finds a layout."""
    layout = detect_layout(value)
    try:
        rows, corpus = _parse_squad(value, name) if layout == "SQuAD" else _parse_llama_index(value, name)
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{name} starts in {layout}'s layout, but departs from it: {error!r}.") from None
    if not rows or not corpus:
        raise InputError(f"{name} is empty: it has no questions or no documents.")
    first_document = corpus.get(rows[0].document_id or "", Document(""))
    summary = InputSummary(
        name=Path(name).name,
        rows=len(rows),
        example={"query": truncate_text(rows[0].query, 80), "document": truncate_text(first_document.text, 80)},
        notes=[f"in {layout}'s layout, with {format_count(len(corpus), 'document')}"],
    )
    return RawSplit(rows, Task.SEARCH, corpus), summary


def parse_layout_texts(value: Json, name: str, *, queries: bool) -> tuple[Corpus, InputSummary]:
    """Return the dataset's documents or, with `queries`, its queries."""
    split, summary = parse_layout_split(value, name)
    if queries:
        return {row.query_id or str(number): Document(row.query) for number, row in enumerate(split.rows, 1)}, summary
    return split.corpus or {}, summary


def _parse_squad(value: Json, name: str) -> tuple[list[Row], Corpus]:
    """Group each paragraph's questions, so that an automatic test split has no paragraph that was trained on."""
    rows = []
    corpus = Corpus()
    for article in value["data"]:
        for paragraph in article["paragraphs"]:
            paragraph_id = str(len(corpus) + 1)
            location = f"{name}, paragraph {paragraph_id}"
            text = parse_text(paragraph["context"], location)
            corpus[paragraph_id] = Document(text.replace(" [SEP] ", " "))  # JSQuAD puts this marker after the title
            for question in paragraph["qas"]:
                document_id = None if question.get("is_impossible") else paragraph_id
                query = parse_text(question["question"], location)
                rows.append(Row(location, query, document_id=document_id, group=paragraph_id))
    return rows, corpus


def _parse_llama_index(value: Json, name: str) -> tuple[list[Row], Corpus]:
    """Parse the three dictionaries that sentence-transformers' `InformationRetrievalEvaluator` also takes."""
    corpus = {
        str(document_id): Document(parse_text(text, f"{name}, document {document_id}"))
        for document_id, text in value["corpus"].items()
    }
    rows = []
    for query_id, text in value["queries"].items():
        location = f"{name}, query {query_id}"
        query = parse_text(text, location)
        grades = value["relevant_docs"].get(query_id) or {None: 1}
        if not isinstance(grades, Mapping):
            grades = dict.fromkeys([grades] if isinstance(grades, str) else grades, 1)
        for relevant_id, grade in grades.items():
            document_id = parse_text(relevant_id, location) or None
            rows.append(Row(location, query, grade=float(grade), query_id=str(query_id), document_id=document_id))
    return rows, corpus
