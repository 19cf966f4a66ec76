"""`verify --rerun`: encode the test data again, and compare the new scores with the stored ones."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from embedfit.config.arguments import DataArguments, EvaluationArguments
from embedfit.config.options import DataSource, VerifyOptions
from embedfit.config.parsing import get_setting_fields
from embedfit.data.loading import DataReader
from embedfit.data.types import compute_fingerprints
from embedfit.data_audit.cleaning import prepare_for_training, run_audit
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.encoding.encoder import Encoder
from embedfit.evaluation.compression import CompressedRetriever
from embedfit.evaluation.evaluator import Evaluator
from embedfit.metrics.assessment import SystemOutput
from embedfit.metrics.ranking import Ranking, escape_trec_id
from embedfit.metrics.results import Results
from embedfit.models.files import open_model
from embedfit.retrieval.base import Retriever
from embedfit.retrieval.dense import DenseRetriever, encode_corpus
from embedfit.retrieval.lexical import Bm25Retriever
from embedfit.retrieval.pipeline import DEFAULT_FUSION_WEIGHTS, PipelineConfig, SearchPipeline
from embedfit.retrieval.rescorers import Classifier
from embedfit.runs.artifacts import assign_file_stems, load_rankings
from embedfit.runs.datasets import load_test_split
from embedfit.runs.directory import DATA_ROLES
from embedfit.runs.receipt import Receipt, Source, SystemRecord
from embedfit.utils.errors import InputError
from embedfit.utils.files import resolve_reference, resolve_stored_path

_TOLERANCES = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 3e-2, "int8": 3e-2}


class _ChangedInputError(Exception):
    """The data or a model differs from what the run used. The arguments describe the differences."""


class _RankedScore(NamedTuple):
    rank: int
    score: float


class _ScoreGap(NamedTuple):
    size: float
    """The absolute difference, divided by the stored score's magnitude if that exceeds 1."""
    location: str


class Rerun:
    """Rebuilds a run's systems from its receipt. It uses no embedding cache, so every embedding is recomputed."""

    def __init__(self, receipt: Receipt, options: VerifyOptions) -> None:
        self.run_path = Path(options.run)
        self.receipt = receipt
        self.options = options
        model_tolerances = [_TOLERANCES[record.precision] for record in receipt.models.values()]
        default_tolerance = max(model_tolerances, default=_TOLERANCES["float32"])
        self.tolerance = default_tolerance if options.tolerance is None else options.tolerance
        self.largest_gap = 0.0
        self.skipped_systems: list[str] = []
        """The systems that cannot be rerun, because their model, algorithm or parsed data is no longer available."""
        self._file_stems: dict[str, str] = {}
        self._dense_retrievers: dict[tuple[str, str | None], DenseRetriever] = {}

    def find_differences(self, stored: Results) -> list[str]:
        """Rerun each system. Return a message for each changed input, and for each system outside the tolerance."""
        if not stored.systems:
            raise InputError("This run scored no system, so there is nothing for --rerun to compare.")
        truth, stored_outputs = load_rankings(self.run_path, stored.protocol.ties)
        records = self.receipt.get_systems(assign_file_stems(list(stored_outputs)))
        document_models = [record.document_model for record in records.values() if record.document_model]
        self._file_stems = assign_file_stems(list(dict.fromkeys([*stored_outputs, *document_models])))
        differences: list[str] = []
        try:
            dataset = load_test_split(self.run_path)
            if dataset is None or any(getattr(self.options, role) is not None for role in DATA_ROLES):
                dataset = self._read_test_split() or dataset
            if dataset is None:
                self.skipped_systems = list(stored_outputs)
                return []
            if stored.left_out:
                scored_query_ids = {*truth.qrels.grades, *(query_id for query_id, _, _ in truth.pairs)}
                dataset = dataset.exclude_queries(dataset.labeled_query_ids - scored_query_ids)
            evaluator = Evaluator(dataset, EvaluationArguments.from_object(stored.protocol))
            for name, stored_output in stored_outputs.items():
                retriever = self._build_retriever(records[name], evaluator) if name in records else None
                if retriever is None:
                    self.skipped_systems.append(name)
                else:
                    differences += self._compare_outputs(stored_output, evaluator.run(name, retriever))
        except _ChangedInputError as error:
            differences += error.args
        return differences

    def _read_test_split(self) -> RetrievalDataset | None:
        """Parse the run's data sources. Return None if the files are unchanged, but now parse to different data."""
        receipt = self.receipt
        is_fit = receipt.command[1] == "fit"
        setting_names = get_setting_fields(DataArguments) & receipt.settings.keys()
        arguments = DataArguments(**{name: receipt.settings[name] for name in setting_names})
        sources = {
            role: self._locate_source(role, source) for role, source in receipt.sources.items() if role in DATA_ROLES
        }
        main_source = sources.pop("data" if "data" in sources else "validation")
        default_split = "train" if is_fit or "test" in sources else receipt.protocol["split"]
        reader = DataReader(arguments)
        raw_splits = reader.read(main_source, **sources, unsplit=default_split)
        fingerprints = compute_fingerprints(raw_splits)
        changed_splits = [name for name, expected in receipt.fingerprints.items() if fingerprints.get(name) != expected]
        if changed_splits:
            if reader.inputs and set(reader.inputs.values()) == set(receipt.inputs.values()):
                return None
            raise _ChangedInputError(*(f"The {name} data differs from what the run read." for name in changed_splits))
        if is_fit:
            return prepare_for_training(raw_splits, arguments, trial=receipt.settings["trial"]).splits["test"]
        return run_audit(raw_splits, arguments, repair=False).splits[receipt.protocol["split"]]

    def _build_retriever(self, record: SystemRecord, evaluator: Evaluator) -> Retriever | None:
        """Return None if the system had a dense routing classifier, but this release would build a sparse one."""
        if record.model is None:
            return Bm25Retriever(evaluator.documents)
        dense = self._get_dense_retriever(record.model, record.document_model, evaluator)
        if record.storage:
            return CompressedRetriever(dense, record.dimensions, record.storage)
        if not record.hybrid:
            return SearchPipeline(dense, PipelineConfig(weights=DEFAULT_FUSION_WEIGHTS) if record.fuse else None)
        pipeline = SearchPipeline.from_run(dense.query_encoder.backend.model_files.root.parent, dense)
        needs_dense_classifier = record.dense_classifier and Classifier.name in pipeline.config.weights
        return None if needs_dense_classifier and pipeline.context.get_signal(Classifier).is_sparse else pipeline

    def _get_dense_retriever(self, model: str, document_model: str | None, evaluator: Evaluator) -> DenseRetriever:
        """Return the retriever for a pair of query and document models. Each pair encodes the data once."""
        if (model, document_model) not in self._dense_retrievers:
            encoder = self._load_encoder(model)
            if document_model:
                document_retriever = self._get_dense_retriever(document_model, None, evaluator)
                dense = document_retriever.cache_queries(evaluator.queries, encoder)
            else:
                dense = encode_corpus(encoder, evaluator.documents, evaluator.queries, "Encoding again")
            self._dense_retrievers[model, document_model] = dense
        return self._dense_retrievers[model, document_model]

    def _load_encoder(self, name: str) -> Encoder:
        record = self.receipt.models[self._file_stems[name]]
        location = self._locate_source("model", record.source) if record.files else self.run_path / "model"
        model_files = open_model(location, record.revision)
        if record.files and (changed_files := dict(record.files.items() ^ model_files.hashes.items())):
            raise _ChangedInputError(
                f"The model {model_files.name} is not the one that the run used: {min(changed_files)} differs."
            )
        arguments = record.to_encoder_arguments(self.options.device)
        return Encoder.from_model_files(replace(model_files, skip_usage_checks=True), arguments)

    def _locate_source(self, role: str, source: Source) -> DataSource:
        """Return the location that the caller passed for `role`, or else the recorded one."""
        override = getattr(self.options, role)
        if override is not None and (role != "model" or not source.remote):
            return override
        if source.remote:
            return source.from_run
        for base_directory, reference in ((self.run_path, source.from_run), (Path(), source.from_command)):
            adapter_reference = reference.rpartition("+")[2]  # A model may be written as BASE+ADAPTER.
            if resolve_stored_path(base_directory, reference) or resolve_stored_path(base_directory, adapter_reference):
                return resolve_reference(base_directory, reference)
        raise InputError(f"--rerun cannot find the run's {role} at {source.from_run}. Pass its location as --{role}.")

    def _compare_outputs(self, stored: SystemOutput, current: SystemOutput) -> Iterator[str]:
        """Update `largest_gap`, and yield a message if a score differs by more than the tolerance."""
        gaps = [
            *_iter_ranking_gaps(stored.ranking, current.ranking),
            *_iter_score_gaps("pair", stored.similarities, current.similarities),
            *_iter_score_gaps("out-of-scope query", stored.out_of_scope, current.out_of_scope),
        ]
        gap = max(gaps)
        self.largest_gap = max(self.largest_gap, gap.size)
        if gap.size > self.tolerance:
            yield (
                f"{stored.name}: scores differ by up to {gap.size:.2g} ({gap.location}); "
                f"the tolerance is {self.tolerance:g}."
            )


def _iter_ranking_gaps(stored: Ranking, current: Ranking) -> Iterator[_ScoreGap]:
    """Compare each stored score with the current scores of the same document and of the same rank.

    Nearly tied documents may therefore change order. A document that is no longer returned is compared with the
    query's lowest score.
    """
    stored_hits = _index_hits(stored)
    current_hits = _index_hits(current)
    scores_by_rank = {(query_id, hit.rank): hit.score for (query_id, _), hit in current_hits.items()}
    lowest_scores = {query_id: hit.score for (query_id, _), hit in current_hits.items()}
    yield _ScoreGap(0.0 if len(stored_hits) == len(current_hits) else 1.0, "the number of results")
    for (query_id, document_id), hit in stored_hits.items():
        current_hit = current_hits.get((query_id, document_id))
        same_document_score = current_hit.score if current_hit else lowest_scores.get(query_id, 0)
        same_rank_score = scores_by_rank.get((query_id, hit.rank), 0)
        size = max(_compute_gap(hit.score, same_document_score), _compute_gap(hit.score, same_rank_score))
        yield _ScoreGap(size, f"query {query_id}, document {document_id}")


def _index_hits(ranking: Ranking) -> dict[tuple[str, str], _RankedScore]:
    return {
        (query_id, escape_trec_id(document_id)): _RankedScore(rank, score)
        for query_id, document_id, rank, score in ranking
    }


def _iter_score_gaps(label: str, stored: list[float] | None, current: list[float] | None) -> Iterator[_ScoreGap]:
    for number, (stored_score, current_score) in enumerate(zip(stored or [], current or [], strict=True), 1):
        yield _ScoreGap(_compute_gap(stored_score, current_score), f"{label} {number}")


def _compute_gap(stored_score: float, current_score: float) -> float:
    return abs(stored_score - current_score) / max(abs(stored_score), 1)
