"""Model cards for `fit` and `convert`. A card names the training data, but never quotes it."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from embedfit.config.arguments import EncoderArguments, Role
from embedfit.config.options import DataSource
from embedfit.data.loading import describe_source
from embedfit.data_audit.findings import Audit
from embedfit.metrics.results import FITTED, Results, build_slice_rows, explain_terms, format_markdown_table
from embedfit.models.files import SavedSettings
from embedfit.utils.console import format_count

if TYPE_CHECKING:
    from embedfit.encoding.encoder import Encoder

# Placeholders in the code snippets
_MODEL_PATH_LITERAL = '"path/to/this/model"'
_BASE_MODEL_PATH = "path/to/base/model"
_QUERIES_LITERAL = '["a question"]'
_DOCUMENTS_LITERAL = '["a document"]'

_RECIPE_KEYS = ("method", "loss", "epochs", "batch_size", "lr", "long")
_BASE_ENCODER_ARGUMENTS = ("revision", "long", "chunk_tokens", "boundaries", "query_prompt", "document_prompt")


class ModelCardData(NamedTuple):
    """A model's origin, and the settings that a runtime needs to use it correctly."""

    base_model: str
    is_base_on_hub: bool
    dataset_name: str
    credit: str | None
    prompts: Mapping[Role, str]
    is_bidirectional: bool
    base_arguments: EncoderArguments
    """The settings with which the run used the base model."""

    @classmethod
    def from_encoder(
        cls,
        encoder: "Encoder",
        prompts: Mapping[Role, str],
        settings: SavedSettings,
        data: DataSource,
        credit: str | None,
    ) -> "ModelCardData":
        model_files = encoder.backend.model_files
        return cls(
            base_model=model_files.get_reference(lambda path: Path(path).resolve().name),
            is_base_on_hub=model_files.revision is not None,
            dataset_name=describe_source(data),
            credit=credit,
            prompts=prompts,
            is_bidirectional=settings.bidirectional,
            base_arguments=encoder.get_arguments(),
        )

    @property
    def scores_chunks(self) -> bool:
        """Whether a document has an embedding for each chunk, and gets the score of its best chunk."""
        return self.base_arguments.long in ("chunks", "late")


def build_fit_card(
    card: ModelCardData, test_name: str | None, audit: Audit, recipe: Mapping[str, Any], results: Results
) -> list[str]:
    """Return the Markdown lines of a fine-tuned model's card."""
    dataset_name = _to_inline_code(card.dataset_name)
    pairs = format_count(audit.splits["train"].pairs, "pair")
    settings = ", ".join(f"{key} {recipe[key]}" for key in _RECIPE_KEYS)
    rows = build_slice_rows(results)
    return [
        *_format_front_matter(card),
        f"# {_to_inline_code(card.base_model)}, fine-tuned on {dataset_name}",
        "",
        f"This model was fine-tuned with embedfit on {pairs} from {dataset_name} ({settings}).",
        "It is **supervised** on that data, so its scores on benchmarks derived from that data are not zero-shot.",
        *_format_synthetic_labels(results),
        *_format_credit(card),
        "",
        f"## Results on {_to_inline_code(test_name) if test_name else 'the test split'}",
        "",
        *format_markdown_table(rows),
        "",
        " ".join(explain_terms(rows, results)),
        "",
        *(f"- {line}" for line in results.verdict),
        "",
        *_format_usage(card, results),
    ]


def build_conversion_card(card: ModelCardData, stages: Sequence[str], results: Results) -> list[str]:
    """Return the Markdown lines of the card for a decoder that was converted to an encoder."""
    lines = [
        *_format_front_matter(card),
        f"# {_to_inline_code(card.base_model)} as an encoder",
        "",
        "This model was made bidirectional with embedfit, and trained without labels on "
        f"{_to_inline_code(card.dataset_name)}. Stages: {', '.join(stages)}.",
        *_format_credit(card),
        "",
    ]
    if results.systems:
        lines += ["## Validation after each stage", "", *format_markdown_table(build_slice_rows(results)), ""]
    return lines + _format_usage(card, results)


def _to_inline_code(text: str) -> str:
    """Wrap user-provided text in backticks, so that it cannot be interpreted as markup."""
    return "`" + re.sub(r"[`\s]+", " ", text).strip() + "`"


def _format_front_matter(card: ModelCardData) -> list[str]:
    lines = [
        "library_name: sentence-transformers",
        "pipeline_tag: sentence-similarity",
        "tags: [sentence-transformers, embedfit]",
    ]
    if card.is_base_on_hub:
        lines.append(f"base_model: {json.dumps(card.base_model)}")
    return ["---", *lines, "---", ""]


def _format_credit(card: ModelCardData) -> list[str]:
    return [f"Data: {_to_inline_code(card.credit)}"] if card.credit else []


def _format_synthetic_labels(results: Results) -> list[str]:
    if (labels := results.model_labelled) is None:
        return []
    counts = ", ".join(f"{count:,} in {split_name}" for split_name, count in labels.queries.items())
    return [f"Queries that are **model-labelled**: {counts} ({', '.join(map(_to_inline_code, labels.by))})."]


def _format_usage(card: ModelCardData, results: Results) -> list[str]:
    """Format the section on how to use the model. Its first snippet reproduces the score in the card's table."""
    lines = ["## Usage", ""]
    if results.choice and results.choice.keeps_base_vectors:
        query_prompt = _to_inline_code(json.dumps(card.prompts["query"]))
        document_prompt = _to_inline_code(json.dumps(card.prompts["document"]))
        return [
            *lines,
            "This model encodes **queries only**. Encode documents with the base model, "
            f"{_to_inline_code(card.base_model)}, to reproduce the `{FITTED}` row above:",
            "",
            *_format_encoder_snippet(card, base_encodes_documents=True),
            "",
            f"Other runtimes also need both models, with the prompt {query_prompt} for queries and {document_prompt} "
            "for documents. They truncate texts at `max_seq_length`.",
        ]
    if results.truncated or card.scores_chunks:
        lines += ["The scores above were measured on whole texts, which embedfit encodes as follows:", ""]
        lines += [*_format_encoder_snippet(card, base_encodes_documents=False), ""]
    lines += [
        "```python",
        "from sentence_transformers import SentenceTransformer",
        "",
        f"model = SentenceTransformer({_MODEL_PATH_LITERAL})",
        "scores = model.similarity("
        f"model.encode_query({_QUERIES_LITERAL}), model.encode_document({_DOCUMENTS_LITERAL}))",
        "```",
        "",
        "This requires sentence-transformers 5 or later, which truncates texts at `max_seq_length`. "
        "`embedfit.Encoder` encodes whole texts.",
    ]
    if card.is_bidirectional:
        lines += [
            "",
            "The model requires transformers 5.17 or later. "
            "Older releases ignore `is_causal`, and return incorrect embeddings.",
        ]
    if any(card.prompts.values()):
        lines += ["", *_format_prompt_instructions(card.prompts)]
    return lines


def _format_encoder_snippet(card: ModelCardData, *, base_encodes_documents: bool) -> list[str]:
    lines = ["import embedfit", "", f"model = embedfit.Encoder({_MODEL_PATH_LITERAL})"]
    document_encoder = "model"
    if base_encodes_documents:
        document_encoder = "base"
        arguments = [json.dumps(card.base_model if card.is_base_on_hub else _BASE_MODEL_PATH)]
        for name in _BASE_ENCODER_ARGUMENTS:
            if (value := getattr(card.base_arguments, name)) is not None:
                arguments.append(f"{name}={json.dumps(value, ensure_ascii=False)}")
        if card.base_arguments.plain_usage:
            arguments.append("plain_usage=True")
        lines += ["base = embedfit.Encoder(", *(f"    {argument}," for argument in arguments), ")"]
    lines.append(f'queries = model.encode({_QUERIES_LITERAL}, role="query")')
    if card.scores_chunks:
        lines.insert(0, "import numpy as np")
        lines += [
            f"chunks = {document_encoder}.encode_chunks({_DOCUMENTS_LITERAL})",
            "first_chunks = np.unique(chunks.owners, return_index=True)[1]",
            "scores = np.maximum.reduceat(queries @ chunks.vectors.T, first_chunks, axis=1)  # the best chunk's score",
        ]
    else:
        lines.append(f"scores = queries @ {document_encoder}.encode({_DOCUMENTS_LITERAL}).T")
    return ["```python", *lines, "```"]


def _format_prompt_instructions(prompts: Mapping[Role, str]) -> list[str]:
    query_prompt = json.dumps(prompts["query"])
    document_prompt = json.dumps(prompts["document"])
    return [
        f"The model expects the prompt {_to_inline_code(query_prompt)} before each query and "
        f"{_to_inline_code(document_prompt)} before each document. "
        "By default, most runtimes omit the prompts or use the wrong one for queries, so set them explicitly:",
        "",
        "```python",
        "from langchain_huggingface import HuggingFaceEmbeddings",
        "",
        "langchain = HuggingFaceEmbeddings(",
        f"    model_name={_MODEL_PATH_LITERAL},",
        '    query_encode_kwargs={"prompt_name": "query"},',
        '    encode_kwargs={"prompt_name": "document"},',
        ")",
        "```",
        "",
        "```python",
        "from llama_index.embeddings.huggingface import HuggingFaceEmbedding",
        "",
        f"llama_index = HuggingFaceEmbedding({_MODEL_PATH_LITERAL}, "
        f"query_instruction={query_prompt}, text_instruction={document_prompt})",
        "```",
        "",
        'With text-embeddings-inference, send `{"inputs": "a question", "prompt_name": "query"}` to `/embed`, '
        'and use `"prompt_name": "document"` for documents.',
    ]
