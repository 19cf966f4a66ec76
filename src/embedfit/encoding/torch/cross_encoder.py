"""A cross-encoder, which scores a query and a document in one forward pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from embedfit.encoding.torch import devices, loading, matmul
from embedfit.encoding.torch.devices import choose_device
from embedfit.models.config import find_unsupported_reranker_usage
from embedfit.models.files import ModelFiles
from embedfit.utils.arrays import FloatArray
from embedfit.utils.console import report_progress
from embedfit.utils.errors import InputError
from embedfit.utils.serialization import read_config

_MAX_PAIR_TOKENS = 512
_MAX_TEXT_CHARACTERS = 10_000  # More than `_MAX_PAIR_TOKENS` can cover. The limit saves tokenization time.
_CPU_BATCH_SIZE = 4
_GPU_BATCH_SIZE = 64


class CrossEncoder:
    """Scores (query, document) pairs. If a pair exceeds `max_seq_length`, its longer text is truncated."""

    def __init__(self, model_files: ModelFiles, device: str | None) -> None:
        _check_config(model_files)
        self.device = choose_device(device)
        with loading.suppress_transformers_logging():
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                model_files.config.transformer, trust_remote_code=False
            )
            self.model = _load_classifier(model_files)
        if self.device.type == "cpu":
            matmul.enable_onednn(self.model)
        self.model.to(self.device).eval()
        position_count = getattr(self.model.config.get_text_config(), "max_position_embeddings", _MAX_PAIR_TOKENS)
        self.max_seq_length = min(self.tokenizer.model_max_length, position_count, _MAX_PAIR_TOKENS)

    def score(self, pairs: Sequence[tuple[str, str]]) -> FloatArray:
        """Return the logit of each pair."""
        length_order = np.argsort([len(query) + len(document) for query, document in pairs], kind="stable")
        batch_size = _CPU_BATCH_SIZE if self.device.type == "cpu" else _GPU_BATCH_SIZE
        batch_rows = [length_order[start : start + batch_size] for start in range(0, len(pairs), batch_size)]
        batches = [self._tokenize([pairs[row] for row in rows.tolist()]) for rows in batch_rows]
        scores = np.empty(len(pairs), np.float32)
        with report_progress("Reranking", len(pairs)) as advance:
            outputs = devices.map_in_threads(self._score_batch, batches, devices.count_worker_threads(self.device))
            for rows, logits in zip(batch_rows, outputs, strict=True):
                scores[rows] = logits
                advance(len(rows))
        return scores

    def _tokenize(self, pairs: list[tuple[str, str]]) -> Any:
        queries = [query[:_MAX_TEXT_CHARACTERS] for query, _ in pairs]
        documents = [document[:_MAX_TEXT_CHARACTERS] for _, document in pairs]
        return self.tokenizer(
            queries, documents, padding=True, truncation=True, max_length=self.max_seq_length, return_tensors="pt"
        )

    @torch.no_grad()
    def _score_batch(self, batch: Any) -> FloatArray:
        logits: FloatArray = self.model(**batch.to(self.device)).logits[:, 0].cpu().numpy()
        return logits


def check_reranker(model_files: ModelFiles) -> None:
    """Reject a model whose config or weights `CrossEncoder` would not run as its authors intended."""
    _check_config(model_files)
    with loading.suppress_transformers_logging():
        _load_classifier(model_files)


def _load_classifier(model_files: ModelFiles) -> Any:
    return loading.load_transformer(model_files, torch.float32, transformers.AutoModelForSequenceClassification)


def _check_config(model_files: ModelFiles) -> None:
    config = read_config(model_files.config.transformer / "config.json")
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or [])
    if not is_classifier or len(config.get("id2label", ())) != 1:
        raise InputError(
            f"Found no cross-encoder with one label in {model_files.name}. For --reranker, pass a model such as "
            "cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    reason = next(find_unsupported_reranker_usage(model_files.config.transformer), None)
    if reason and not model_files.skip_usage_checks:
        raise InputError(f"{model_files.name} {reason}. Choose another --reranker.")
