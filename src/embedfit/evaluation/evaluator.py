"""Run retrievers on a dataset, and score their rankings."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from embedfit.config.arguments import EncoderArguments, EvaluationArguments
from embedfit.data.types import Corpus, FileCorpus
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.encoding.encoder import Encoder
from embedfit.metrics.assessment import GroundTruth, SystemOutput, SystemScores
from embedfit.metrics.measures import Measure, get_required_top_k, parse_measures
from embedfit.metrics.ranking import Ranking
from embedfit.metrics.results import ScoringProtocol
from embedfit.retrieval.base import Documents, Retriever, SearchConstraints
from embedfit.retrieval.dense import DenseRetriever, encode_corpus, encode_corpus_variants
from embedfit.retrieval.pipeline import Router
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError

_MAX_UNKNOWN_TOKEN_FRACTION = 0.05
_MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class Evaluator:
    """Scores retrievers on one dataset. The constructor raises `InputError` if the measures do not apply to it."""

    def __init__(
        self, dataset: RetrievalDataset, arguments: EvaluationArguments, slices: dict[str, list[str]] | None = None
    ) -> None:
        self.dataset = dataset
        self.protocol = ScoringProtocol.from_arguments(arguments, dataset.task.default_measures)
        measures = parse_measures(self.protocol.measure)
        if dataset.task.predicts_classes and not all(measure.is_rank_based for measure in measures):
            raise InputError(
                "--task route ranks classes, so NLL and Spearman are undefined. Use Accuracy as --measure."
            )
        self.documents = get_documents(dataset)
        graded_pairs = _get_graded_pairs(dataset) if "Spearman" in self.protocol.measure else []
        if not dataset.qrels:
            raise InputError(
                "No query has a relevant document, so there is nothing to score. Check the labels and --columns."
            )
        self.ground_truth = GroundTruth(
            dataset.qrels_with_classes,
            _find_dependency_groups(dataset),
            slices or {},
            graded_pairs,
            len(dataset.corpus),
            is_routing=dataset.task.predicts_classes,
        )
        # Spearman also covers the queries that have only negatives, which are not in `qrels`.
        query_ids = dict.fromkeys([*dataset.qrels, *(query_id for query_id, _, _ in graded_pairs)])
        self.queries = [dataset.queries[query_id] for query_id in query_ids] + dataset.out_of_scope

    def build_dense_retrievers(
        self, encoders: Mapping[str, Encoder], progress_label: str | None = None
    ) -> dict[str, DenseRetriever]:
        """Return a retriever for each of `encoders`, which are one model with different long-text strategies."""
        return encode_corpus_variants(encoders, self.documents, self.queries, progress_label)

    def run(self, name: str, retriever: Retriever) -> SystemOutput:
        """Search all queries, and return what the measures are computed from. `name` is the system's name."""
        if self.dataset.task.predicts_classes:
            return self._run_routing(name, retriever)
        return self._run_retrieval(name, retriever)

    def run_all(self, retrievers: Mapping[str, Retriever]) -> list[SystemOutput]:
        return [self.run(name, retriever) for name, retriever in retrievers.items()]

    def compute_primary_score(self, output: SystemOutput) -> float:
        """Return the mean of the primary measure."""
        return SystemScores(output, self.ground_truth, self.protocol).means[Measure.parse(self.protocol.measure[0])]

    def compute_scores(self, retriever: Retriever) -> SystemScores:
        """Run `retriever`, and return its scores on all measures."""
        return SystemScores(self.run("", retriever), self.ground_truth, self.protocol)

    def score_retriever(self, retriever: Retriever) -> float:
        """Run `retriever`, and return its score on the primary measure."""
        return self.compute_primary_score(self.run("", retriever))

    def score_encoder(self, encoder: Encoder) -> float:
        """Encode the dataset with the encoder's current weights, and return its score on the primary measure."""
        return self.score_retriever(encode_corpus(encoder, self.documents, self.queries, None))

    def _run_retrieval(self, name: str, retriever: Retriever) -> SystemOutput:
        dataset = self.dataset
        relevant = dataset.relevant if "NLL" in self.protocol.measure else None
        top_k = get_required_top_k(parse_measures(self.protocol.measure))
        constraints = SearchConstraints(self.protocol.ties, dataset.exclusions, relevant)
        hits, log_masses = retriever.search(dataset.query_texts, top_k, constraints)
        masses = {}
        if log_masses is not None:
            for query_id, (relevant_mass, total_mass) in zip(dataset.qrels, log_masses.tolist(), strict=True):
                if relevant_mass > -np.inf:
                    masses[query_id] = (relevant_mass, total_mass)
        similarities = None
        if pairs := self.ground_truth.pairs:
            query_texts = [dataset.queries[query_id] for query_id, _, _ in pairs]
            document_indices = np.array([dataset.document_indices[document_id] for _, document_id, _ in pairs])
            similarities = retriever.score_pairs(query_texts, document_indices)
        ranking = Ranking(dataset.query_ids, dataset.document_ids, hits)
        return SystemOutput(name, ranking, masses or None, similarities, retriever.compute_length_statistics())

    def _run_routing(self, name: str, retriever: Retriever) -> SystemOutput:
        dataset = self.dataset
        router = Router(list(dataset.example_classes.values()))
        constraints = SearchConstraints(self.protocol.ties, dataset.exclusions)
        hits, _ = router.route(retriever, dataset.query_texts, len(router.classes), constraints)
        out_of_scope_scores = np.zeros(len(dataset.out_of_scope))
        if dataset.out_of_scope:
            top_hits = retriever.search(dataset.out_of_scope, 1).hits
            out_of_scope_scores[top_hits.queries] = top_hits.scores
        return SystemOutput(
            name,
            Ranking(dataset.query_ids, router.classes, hits),
            lengths=retriever.compute_length_statistics(),
            out_of_scope=out_of_scope_scores.tolist(),
        )


def get_documents(dataset: RetrievalDataset) -> Documents:
    return Documents(dataset.document_ids, dataset.document_texts, list(dataset.example_classes.values()))


def encode_datasets(
    encoder: Encoder,
    datasets: Mapping[str, RetrievalDataset],
    encoded: Mapping[str, DenseRetriever],
    progress_label: str,
) -> dict[str, DenseRetriever]:
    """Return `encoded` plus a retriever for each dataset. A corpus that several of them share is encoded once."""
    retrievers = dict(encoded)
    for name, dataset in datasets.items():
        documents = get_documents(dataset)
        existing = next((dense for dense in retrievers.values() if dense.documents == documents), None)
        retrievers[name] = existing or encode_corpus(encoder, documents, (), progress_label)
    return retrievers


def apply_passage_defaults[Options: EncoderArguments](options: Options, corpus: Corpus | None) -> Options:
    """Default to chunking at headings for a directory of documents, unless `long` or `boundaries` is set."""
    if not isinstance(corpus, FileCorpus) or options.long or options.boundaries:
        return options
    return replace(options, long="chunks", boundaries="headings")


def warn_on_unknown_tokens(encoder: Encoder, dataset: RetrievalDataset) -> None:
    """Warn if the tokenizer does not cover the data's script. Such a model scores poorly even after fine-tuning."""
    sample = []
    for texts in (dataset.query_texts, dataset.document_texts):
        stride = len(texts) // 100 + 1
        sample += [text[:500] for text in texts[::stride]]
    unknown_fraction = encoder.backend.tokenizer.compute_unknown_fraction(sample)
    if unknown_fraction > _MAX_UNKNOWN_TOKEN_FRACTION:
        logger.warning(
            "%s has no token for %.0f%% of this text. Choose a --model for its language, such as %s.",
            encoder.backend.model_files.name,
            100 * unknown_fraction,
            _MULTILINGUAL_MODEL,
        )


def _get_graded_pairs(dataset: RetrievalDataset) -> list[tuple[str, str, float]]:
    """Return the (query id, document id, grade) triples that Spearman is computed over."""
    pairs = [
        (query_id, document_id, grade)
        for query_id, document_id, grade in dataset.pairs
        if document_id in dataset.corpus
    ]
    if len({grade for _, _, grade in pairs}) < 2:
        raise InputError("Spearman needs pairs with at least two different labels. Choose another --measure.")
    return pairs


def _find_dependency_groups(dataset: RetrievalDataset) -> dict[str, list[str]]:
    """Return each query's group and class. Queries that share either are not statistically independent."""
    classes = dataset.paraphrase_graph.component_ids if dataset.paraphrase_graph else dataset.classes
    groups = defaultdict(list)
    for query_id in dataset.qrels:
        if query_id in dataset.groups:
            groups[query_id].append(f"group {dataset.groups[query_id]}")
        if query_id in classes:
            groups[query_id].append(f"class {classes[query_id]}")
    return dict(groups)
