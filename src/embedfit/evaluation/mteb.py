"""Adapters for MTEB: an `Encoder` as an MTEB model, and local data as MTEB tasks."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import datasets
import mteb
import numpy as np
from mteb import abstasks
from mteb.abstasks.task_metadata import TaskMetadata
from mteb.models.abs_encoder import get_prompt_name
from mteb.models.model_meta import ModelMeta

from embedfit.config.arguments import EncoderArguments, Role
from embedfit.data.types import RawSplit
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.encoding.encoder import Encoder
from embedfit.utils.arrays import FloatArray
from embedfit.utils.errors import InputError
from embedfit.utils.serialization import read_config

_REPORTED_SPLITS = {"MSMARCO": "dev"}  # BEIR and MTEB report this task on its development split


class MtebEncoder:
    """Implements MTEB's encoder protocol. It selects prompts as MTEB does for a sentence-transformers model."""

    def __init__(self, encoder: Encoder, arguments: EncoderArguments) -> None:
        self.encoder = encoder
        self.arguments = arguments
        self._model_config = read_config(encoder.backend.model_files.root / "config_sentence_transformers.json")
        model_metadata = {
            "name": "embedfit/model",
            "revision": encoder.backend.model_files.digest,
            "embed_dim": encoder.dimension,
        }
        self.mteb_model_meta = ModelMeta.create_empty(model_metadata)

    def encode(
        self, inputs: Iterable[Mapping[str, Any]], *, task_metadata: TaskMetadata, prompt_type: Any = None, **_: Any
    ) -> FloatArray:
        texts = [text for batch in inputs for text in batch["text"]]
        role: Role = "document" if prompt_type == "document" else "query"
        prompt = self._select_prompt(task_metadata, prompt_type, role)
        encoder = self.encoder.copy_with(prompts={**self.encoder.prompts, role: prompt})
        return encoder.embed(texts, role, [encoder.strategy.to_single_vector()], "Encoding")[0].vectors

    def _select_prompt(self, task_metadata: TaskMetadata, prompt_type: Any, role: Role) -> str:
        """Return the caller's prompt, else the model's prompt for the task, else its prompt for the role.

        A task without roles gets the model's default prompt.
        """
        override = self.arguments.query_prompt if role == "query" else self.arguments.document_prompt
        if override is not None:
            return override
        prompts: dict[str, str] = self._model_config.get("prompts") or {}
        name = get_prompt_name(prompts, task_metadata, prompt_type)
        if name is not None and name != role:
            return prompts[name]
        if prompt_type is None:
            return prompts.get(self._model_config.get("default_prompt_name") or "", "")
        return self.encoder.prompts[role]

    def similarity(self, embeddings1: Any, embeddings2: Any) -> Any:
        import torch

        return torch.as_tensor(np.atleast_2d(embeddings1) @ np.atleast_2d(embeddings2).T)

    def similarity_pairwise(self, embeddings1: Any, embeddings2: Any) -> Any:
        return (np.asarray(embeddings1) * np.asarray(embeddings2)).sum(-1)


def get_named_tasks(name: str) -> list[Any]:
    """Return a task on its test split, or the tasks of a collection on the splits that it prescribes."""
    try:
        return [select_test_split(mteb.get_task(name))]
    except KeyError as error:
        try:
            return list(mteb.get_benchmark(name).tasks)
        except KeyError:
            raise InputError(f"MTEB has no task or collection {name!r}. {error.args[0]}") from None


def select_test_split(task: Any) -> Any:
    """Return a copy of `task` that scores only its test split, unless it has none or its splits were filtered."""
    split = _REPORTED_SPLITS.get(task.metadata.name, "test")
    if split not in task.eval_splits or list(task.eval_splits) != list(task.metadata.eval_splits):
        return task
    return copy.copy(task).filter_eval_splits([split])


def build_local_task(name: str, raw_splits: Mapping[str, RawSplit], dataset: RetrievalDataset) -> Any:
    """Return an STS task for graded pairs, a classification task for texts with classes, or a retrieval task."""
    if dataset.task.scores_pairs:
        return _build_sts_task(name, dataset)
    if dataset.by_class:
        return _build_classification_task(name, raw_splits)
    return _build_retrieval_task(name, dataset)


def run_task(encoder: Encoder, task: Any, arguments: EncoderArguments) -> float:
    """Return the task's main score.

    MTEB's result cache is disabled: it is keyed by model name, so a retrained model would get its old scores.
    """
    model: Any = MtebEncoder(encoder, arguments)
    result = mteb.evaluate(model, task, cache=None, show_progress_bar=False, co2_tracker=False)
    return float(result.task_results[0].get_score())


def _build_sts_task(name: str, dataset: RetrievalDataset) -> Any:
    rows = [
        {"sentence1": dataset.queries[query_id], "sentence2": dataset.corpus[document_id], "score": grade}
        for query_id, document_id, grade in dataset.pairs
    ]
    grades = [grade for _, _, grade in dataset.pairs]
    data = _to_dataset_dict(test=rows)
    return _create_task(
        abstasks.AbsTaskSTS, name, "STS", "cosine_spearman", data, min_score=min(grades), max_score=max(grades)
    )


def _build_classification_task(name: str, raw_splits: Mapping[str, RawSplit]) -> Any:
    if len(raw_splits) < 2 or "train" not in raw_splits:
        raise InputError(f"A classification task needs a training split and a held-out split, but {name} lacks one.")
    label_ids: dict[str, int] = {}

    def convert_rows(raw_split: RawSplit) -> list[dict[str, Any]]:
        return [
            {"text": row.query, "label": label_ids.setdefault(row.class_name, len(label_ids))}
            for row in raw_split.rows
            if row.class_name
        ]

    held_out_split = list(raw_splits.values())[-1]
    data = _to_dataset_dict(train=convert_rows(raw_splits["train"]), test=convert_rows(held_out_split))
    return _create_task(abstasks.AbsTaskClassification, name, "Classification", "accuracy", data)


def _build_retrieval_task(name: str, dataset: RetrievalDataset) -> Any:
    tables = _to_dataset_dict(
        corpus=[{"id": document_id, "text": text} for document_id, text in dataset.corpus.items()],
        queries=[{"id": query_id, "text": dataset.queries[query_id]} for query_id in dataset.query_ids],
    )
    qrels = {
        query_id: {document_id: int(grade) for document_id, grade in grades.items()}
        for query_id, grades in dataset.qrels.items()
    }
    data = {"default": {"test": {**tables, "relevant_docs": qrels, "top_ranked": None}}}
    return _create_task(
        abstasks.AbsTaskRetrieval,
        name,
        "Retrieval",
        "ndcg_at_10",
        data,
        ignore_identical_ids=bool(dataset.self_matches),
    )


def _to_dataset_dict(**tables: list[dict[str, Any]]) -> Any:
    return datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in tables.items()})


def _create_task(base_class: Any, name: str, task_type: Any, main_score: str, data: Any, **attributes: Any) -> Any:
    """Subclass `base_class` with the class attributes `attributes`, and return an instance with `data` loaded."""
    metadata = TaskMetadata(
        name=name,
        description="Local data.",
        dataset={"path": "local", "revision": "local"},
        type=task_type,
        eval_splits=["test"],
        eval_langs=["eng-Latn"],  # MTEB requires a language. It does not affect the score.
        main_score=main_score,
    )
    task = type("LocalTask", (base_class,), {"metadata": metadata, **attributes})()
    task.dataset = data
    task.data_loaded = True
    return task
