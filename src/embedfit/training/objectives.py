"""Supervised training objectives. An objective maps a step to a `Batch`: spans to pool, and a loss over the result.

`ContrastiveObjective` and `PairwiseObjective` encode both queries and documents. `QueryEncoderObjective` encodes the
queries, and scores them against the base model's frozen corpus embeddings.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from embedfit.config.arguments import Role, SamplingConfig, TrainerConfig
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.encoding.encoder import Encoder
from embedfit.retrieval.dense import CorpusEmbeddings, DenseRetriever
from embedfit.text.normalization import normalize_text, split_words
from embedfit.text.spans import Span, SpanLayout, build_span_layout, count_tokens
from embedfit.text.tokens import Tokens
from embedfit.training.mining import MinedNegatives
from embedfit.utils.arrays import (
    FloatArray,
    IntArray,
    compute_offsets,
    concatenate_ranges,
    deduplicate,
    expand_segment_ids,
)

LENGTH_SAMPLE_SIZE = 200  # texts from which the mean length is estimated

# Query-encoder fine-tuning. Above this many corpus vectors, a step scores only each query's top candidates and a
# random sample (sampled softmax).
MAX_FULL_SOFTMAX_VECTORS = 50_000
_TOP_CANDIDATE_COUNT = 100
_SAMPLED_DOCUMENT_COUNT = 4096

# The drift loss keeps the embeddings of a sample of documents, the drift documents, close to the base model's.
DRIFT_LOSS_WEIGHT = 5
_MIN_DRIFT_DOCUMENTS_PER_STEP = 2
_MAX_DRIFT_DOCUMENTS_PER_STEP = 8
_MAX_DRIFT_DOCUMENTS = 1000
_MAX_DRIFT_DOCUMENT_CHARACTERS = 2000


def compute_contrastive_loss(scores: Tensor, is_positive: Tensor, is_ignored: Tensor, temperature: float) -> Tensor:
    """Compute multi-positive InfoNCE: the negative log of the summed probability of each query's positives."""
    logits = (scores / temperature).masked_fill(is_ignored & ~is_positive, -torch.inf)
    return (logits.logsumexp(1) - logits.masked_fill(~is_positive, -torch.inf).logsumexp(1)).mean()


def compute_listwise_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Compute the cross-entropy against each query's target distribution."""
    return -(logits.log_softmax(1).masked_fill(targets == 0, 0) * targets).sum(1).mean()


def compute_cosent_loss(scores: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Compute the CoSENT loss, under which a pair must score higher than every pair with a lower label."""
    differences = (scores[:, None] - scores)[labels[:, None] < labels] / temperature
    return torch.cat([scores.new_zeros(1), differences]).logsumexp(0)


def compute_online_contrastive_loss(scores: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Sum the squared-distance contrastive loss over hard pairs only.

    A positive pair is hard if it is more distant than some negative pair, and a negative pair if it is closer than
    some positive pair.
    """
    positive_distances = 1 - scores[labels > 0]
    negative_distances = 1 - scores[labels <= 0]
    negative_cutoff = positive_distances.max() if len(positive_distances) else negative_distances.mean()
    hard_negatives = negative_distances[negative_distances < negative_cutoff]
    positive_cutoff = negative_distances.min() if len(negative_distances) else positive_distances.mean()
    hard_positives = positive_distances[positive_distances > positive_cutoff]
    return hard_positives.square().sum() + (margin - hard_negatives).relu().square().sum()


@dataclass(frozen=True)
class Batch:
    spans: list[Span]
    compute_loss: Callable[[Tensor], Tensor]
    """Takes the pooled hidden states, one row per span."""


class Objective[E]:
    """The base class. A batch depends only on the seed and the step, so any process can resume at any step."""

    def __init__(self, examples: Sequence[E], batch_size: int, seed: int) -> None:
        self.examples = examples
        self.batch_size = batch_size
        self.seed = seed
        self.steps_per_epoch = math.ceil(len(examples) / batch_size)
        self._epoch = -1
        self._permutation: list[int] = []

    def get_batch(self, step: int) -> Batch:
        """Return the batch of the zero-based `step`."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._permutation = list(range(len(self.examples)))
            Random(self.seed + epoch + 1).shuffle(self._permutation)
        indices = self._permutation[batch_index * self.batch_size : (batch_index + 1) * self.batch_size]
        return self.build_batch([self.examples[index] for index in indices], Random(f"{self.seed} {step}"))

    def build_batch(self, examples: list[E], rng: Random) -> Batch:
        raise NotImplementedError


class CosineScorer:
    """Scores queries against documents differentiably, with the encoder's spans. Tokenizes each text only once."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self._token_cache: dict[Role, dict[str, Tokens]] = {"query": {}, "document": {}}

    def prepare(self, queries: list[str], documents: list[str]) -> tuple[list[Span], Callable[[Tensor], Tensor]]:
        """Return the spans to pool, and a function that maps the pooled rows to the cosine similarity matrix."""
        query_layout = self.build_layout(queries, "query")
        document_layout = self.build_layout(documents, "document")

        def compute_scores(pooled: Tensor) -> Tensor:
            query_span_count = len(query_layout.spans)
            query_embeddings = _combine_spans(query_layout, pooled[:query_span_count])
            document_embeddings = _combine_spans(document_layout, pooled[query_span_count:])
            return _pool_max_scores(
                query_embeddings @ document_embeddings.T, document_layout.text_indices, len(documents)
            )

        return query_layout.spans + document_layout.spans, compute_scores

    def build_layout(self, texts: list[str], role: Role) -> SpanLayout:
        strategy = self.encoder.strategy if role == "document" else self.encoder.strategy.to_single_vector()
        cache = self._token_cache[role]
        if new_texts := list(dict.fromkeys(text for text in texts if text not in cache)):
            tokens = self.encoder.tokenize(new_texts, role, characters=strategy.is_multi_vector)
            cache.update(zip(new_texts, tokens, strict=True))
        return build_span_layout(texts, [cache[text] for text in texts], strategy)


def _combine_spans(layout: SpanLayout, pooled: Tensor) -> Tensor:
    """Combine pooled spans into normalized embeddings. This is a differentiable `SpanLayout.combine`."""
    if len(layout.spans) > len(layout.text_indices):
        weights = torch.as_tensor(layout.weights, device=pooled.device)
        vector_indices = torch.as_tensor(layout.vector_indices, device=pooled.device)
        weighted = (normalize(pooled) if layout.normalize_spans else pooled) * weights[:, None]
        pooled = pooled.new_zeros(len(layout.text_indices), pooled.shape[1]).index_add(0, vector_indices, weighted)
    return normalize(pooled)


def _pool_max_scores(scores: Tensor, document_indices: IntArray, document_count: int) -> Tensor:
    """Reduce a column per vector to a column per document, which gets the maximum score of its vectors."""
    if len(document_indices) == document_count:
        return scores
    columns = torch.as_tensor(document_indices, device=scores.device).expand_as(scores)
    return scores.new_full((len(scores), document_count), -2).scatter_reduce(1, columns, scores, "amax")


class QueryExample(NamedTuple):
    query_index: int
    positive_index: int | None = None
    """If None, positives are sampled each time that the example is used."""


class LabeledPair(NamedTuple):
    query: str
    document: str
    label: float


class ExampleSampler:
    """Samples a query's positives and hard negatives, as document indices."""

    def __init__(self, dataset: RetrievalDataset, mined: MinedNegatives | None, settings: SamplingConfig) -> None:
        self.dataset = dataset
        self.mined = mined
        self.max_positives = settings.answers
        self.negative_count = settings.negatives
        self.title_probability = settings.stand_in_titles
        self.is_listwise = settings.loss == "listwise"
        indices = dataset.document_indices
        self._positives = [
            [indices[document_id] for document_id in dataset.get_positives(query_id)] for query_id in dataset.qrels
        ]
        self._class_members = {
            class_id: [indices[document_id] for document_id in document_ids]
            for class_id, document_ids in dataset.class_members.items()
        }
        # The key is a query id, or a class id, because the members of a class share their negatives.
        self._labeled_negatives: dict[str | int, list[int]] = {}
        for query_id, judgments in dataset.qrels.items():
            self._labeled_negatives.setdefault(dataset.classes.get(query_id, query_id), []).extend(
                indices[document_id]
                for document_id, grade in judgments.items()
                if grade <= 0 and document_id in indices
            )

    def list_examples(self) -> list[QueryExample]:
        """Return one epoch's examples. They cover about 2 * sqrt(n) of a query's n positives."""
        examples = []
        for row, (query_id, positives) in enumerate(zip(self.dataset.qrels, self._positives, strict=True)):
            if query_id in self.dataset.classes:
                examples.append(QueryExample(row))
            elif not self.max_positives:
                examples += [QueryExample(row, positive) for positive in positives]
            else:
                positives_per_epoch = min(len(positives), 2 * math.sqrt(len(positives)))
                examples += [QueryExample(row)] * math.ceil(positives_per_epoch / self.max_positives)
        return examples

    def sample_positives(self, example: QueryExample, rng: Random) -> list[int]:
        if example.positive_index is not None:
            return [example.positive_index]
        dataset = self.dataset
        query_id = dataset.query_ids[example.query_index]
        if query_id in dataset.classes:  # every member of a class is also a query, so one positive is enough
            members = rng.sample(self._class_members[dataset.classes[query_id]], 2)
            return [next(index for index in members if index != dataset.document_indices[query_id])]
        return _sample_up_to(self._positives[example.query_index], self.max_positives, rng)

    def sample_hard_negatives(self, example: QueryExample, rng: Random) -> list[int]:
        """Sample labeled negatives, or a teacher's non-relevant candidates, and fill up with mined negatives."""
        dataset = self.dataset
        query_id = dataset.query_ids[example.query_index]
        candidates = self._labeled_negatives[dataset.classes.get(query_id, query_id)]
        if self.is_listwise and query_id in dataset.targets:
            candidates = [
                dataset.document_indices[document_id]
                for document_id in dataset.get_target_distribution(query_id)
                if not dataset.qrels[query_id].get(document_id)
            ]
        labeled_negatives = _sample_up_to(candidates, self.negative_count, rng)
        mined_negatives = self.mined.negatives[example.query_index] if self.mined else []
        return labeled_negatives + _sample_up_to(mined_negatives, self.negative_count - len(labeled_negatives), rng)

    def sample_document_text(self, document_index: int, rng: Random) -> str:
        """Return a document's text. With `title_probability`, prepend a stand-in title of a few of its words."""
        text = self.dataset.document_texts[document_index]
        if not self.title_probability or rng.random() >= self.title_probability:
            return text
        words = split_words(normalize_text(text, "words"))
        content_words = [word for word in words if len(word) > 3] or words
        title_rng = Random(document_index)  # a document always gets the same title, so its tokens can be cached
        title_words = _sample_up_to(content_words, title_rng.randint(2, 12), title_rng)
        return " ".join([*title_words, text])


def _sample_up_to[T](items: list[T], max_count: int, rng: Random) -> list[T]:
    return rng.sample(items, min(max_count, len(items)))


class ContrastiveObjective(Objective[QueryExample]):
    """Scores each query against all documents of the batch. Each of its known positives counts as a positive.

    Under the listwise loss, documents are weighted by the query's target distribution.
    """

    def __init__(
        self, sampler: ExampleSampler, scorer: CosineScorer, temperature: float, batch_size: int, seed: int
    ) -> None:
        super().__init__(sampler.list_examples(), batch_size, seed)
        self.sampler = sampler
        self.scorer = scorer
        self.temperature = temperature

    def build_batch(self, examples: list[QueryExample], rng: Random) -> Batch:
        sampler = self.sampler
        dataset = sampler.dataset
        sampled_indices = []
        for example in examples:
            sampled_indices += sampler.sample_positives(example, rng)
            sampled_indices += sampler.sample_hard_negatives(example, rng)
        document_indices = list(dict.fromkeys(sampled_indices))
        rows = np.array([example.query_index for example in examples])
        columns = np.array(document_indices)
        is_positive = dataset.positives.get_block(rows, columns)
        is_ignored = dataset.exclusions.get_block(rows, columns)
        for index, row in enumerate(rows):
            if sampler.mined and (false_negatives := sampler.mined.false_negatives[row]):
                is_ignored[index] |= np.isin(columns, false_negatives)
        queries = [dataset.query_texts[row] for row in rows]
        documents = [sampler.sample_document_text(index, rng) for index in document_indices]
        spans, compute_scores = self.scorer.prepare(queries, documents)
        targets = dataset.build_target_block(rows, columns, graded=True) if sampler.is_listwise else None

        def compute_loss(pooled: Tensor) -> Tensor:
            as_tensor = partial(torch.as_tensor, device=pooled.device)
            scores = compute_scores(pooled)
            if targets is None:
                return compute_contrastive_loss(scores, as_tensor(is_positive), as_tensor(is_ignored), self.temperature)
            logits = (scores / self.temperature).masked_fill(as_tensor(is_ignored & (targets == 0)), -torch.inf)
            return compute_listwise_loss(logits, as_tensor(targets))

        return Batch(spans, compute_loss)


class PairwiseObjective(Objective[LabeledPair | QueryExample]):
    """Trains on labeled pairs and the pairs that they imply. If all labels are positive, pairs are sampled instead."""

    def __init__(
        self,
        sampler: ExampleSampler,
        scorer: CosineScorer,
        loss_function: Callable[[Tensor, Tensor], Tensor],
        batch_size: int,
        seed: int,
    ) -> None:
        dataset = sampler.dataset
        examples = _list_labeled_pairs(dataset) if has_distinct_labels(dataset) else sampler.list_examples()
        super().__init__(examples, batch_size, seed)
        self.sampler = sampler
        self.scorer = scorer
        self.loss_function = loss_function

    def build_batch(self, examples: list[LabeledPair | QueryExample], rng: Random) -> Batch:
        pairs = [pair for example in examples for pair in self._expand_example(example, rng)]
        queries, rows = deduplicate([pair.query for pair in pairs])
        documents, columns = deduplicate([pair.document for pair in pairs])
        spans, compute_scores = self.scorer.prepare(queries, documents)
        labels = torch.tensor([pair.label for pair in pairs])

        def compute_loss(pooled: Tensor) -> Tensor:
            return self.loss_function(compute_scores(pooled)[rows, columns], labels.to(pooled.device))

        return Batch(spans, compute_loss)

    def _expand_example(self, example: LabeledPair | QueryExample, rng: Random) -> list[LabeledPair]:
        if isinstance(example, LabeledPair):
            return [example]
        sampler = self.sampler
        query = sampler.dataset.query_texts[example.query_index]
        positives = sampler.sample_positives(example, rng)
        negatives = sampler.sample_hard_negatives(example, rng)
        return [
            LabeledPair(query, sampler.sample_document_text(index, rng), label)
            for indices, label in ((positives, 1.0), (negatives, 0.0))
            for index in indices
        ]


def _list_labeled_pairs(dataset: RetrievalDataset) -> list[LabeledPair]:
    """Return the labeled and the implied pairs. A pair with conflicting labels keeps only the positive one."""
    implied_pairs = dataset.paraphrase_graph.iter_implied_pairs() if dataset.paraphrase_graph else ()
    pairs = []
    for query_id, document_id, grade in [*dataset.pairs, *implied_pairs]:
        is_contradicted = grade <= 0 < dataset.qrels.get(query_id, {}).get(document_id, 0)
        if document_id in dataset.corpus and (dataset.task.scores_pairs or not is_contradicted):
            pairs.append(LabeledPair(dataset.queries[query_id], dataset.corpus[document_id], grade))
    return pairs


def create_objective(
    dataset: RetrievalDataset,
    encoder: Encoder,
    mined: MinedNegatives | None,
    settings: SamplingConfig,
    batch_size: int,
    temperature: float,
    seed: int,
) -> Objective[Any]:
    """Create the objective for `settings.loss` that encodes both queries and documents."""
    sampler = ExampleSampler(dataset, mined, settings)
    scorer = CosineScorer(encoder)
    if settings.ranks_documents:
        return ContrastiveObjective(sampler, scorer, temperature, batch_size, seed)
    if settings.loss == "cosent":
        loss_function = partial(compute_cosent_loss, temperature=temperature)
    else:
        loss_function = partial(compute_online_contrastive_loss, margin=settings.margin)
    return PairwiseObjective(sampler, scorer, loss_function, batch_size, seed)


def should_mine_negatives(dataset: RetrievalDataset, settings: SamplingConfig) -> bool:
    """Return whether the objective needs mined negatives.

    A teacher's candidate lists already contain negatives. The pairwise losses need them only if all labels are equal.
    """
    if settings.loss == "listwise" and dataset.qrels.keys() <= dataset.targets.keys():
        return False
    return bool(settings.negatives) and (settings.ranks_documents or not has_distinct_labels(dataset))


def has_distinct_labels(dataset: RetrievalDataset) -> bool:
    return len({grade for *_, grade in dataset.pairs}) > 1


@dataclass(frozen=True)
class FrozenCorpus:
    """The base model's outputs that query-encoder fine-tuning needs. They are computed before any weight changes."""

    embeddings: CorpusEmbeddings
    top_candidates: list[IntArray] | None
    """Each query's top documents, if the corpus is too large for a full softmax."""
    drift_texts: list[str]
    drift_embeddings: FloatArray


class QueryStepSize(NamedTuple):
    """The size of a step of query-encoder fine-tuning."""

    drift_document_count: int
    token_count: float
    """The estimated total of the queries and the drift documents."""


def freeze_corpus(
    base_retriever: DenseRetriever, dataset: RetrievalDataset, max_drift_documents: int, seed: int
) -> FrozenCorpus:
    top_candidates = None
    if len(base_retriever.embeddings.vectors) > MAX_FULL_SOFTMAX_VECTORS:
        hits = base_retriever.search(dataset.query_texts, _TOP_CANDIDATE_COUNT).hits
        top_candidates = np.split(hits.documents, compute_offsets(np.bincount(hits.queries))[1:-1])
    drift_texts = _sample_drift_texts(dataset, min(max_drift_documents, _MAX_DRIFT_DOCUMENTS), seed)
    encoder = base_retriever.query_encoder
    [drift_embeddings] = encoder.embed(drift_texts, "document", [encoder.get_strategy("truncate")])
    return FrozenCorpus(base_retriever.embeddings, top_candidates, drift_texts, drift_embeddings.vectors)


def find_queries_with_positives(dataset: RetrievalDataset) -> list[int]:
    """Return the indices of the queries that have a relevant document or belong to a class."""
    return [
        row
        for row, query_id in enumerate(dataset.qrels)
        if query_id in dataset.classes or dataset.get_positives(query_id)
    ]


def estimate_query_step_size(dataset: RetrievalDataset, encoder: Encoder, batch_size: int) -> QueryStepSize:
    """Choose the number of drift documents per step, so that they have about as many tokens as the queries."""
    query_tokens = batch_size * estimate_mean_tokens(encoder, dataset.query_texts)
    mean_document_tokens = estimate_mean_tokens(encoder, _sample_drift_texts(dataset, 100, seed=0))
    document_tokens = min(mean_document_tokens, encoder.strategy.max_seq_length)
    document_count = round(query_tokens / document_tokens)
    document_count = min(max(document_count, _MIN_DRIFT_DOCUMENTS_PER_STEP), _MAX_DRIFT_DOCUMENTS_PER_STEP)
    return QueryStepSize(document_count, query_tokens + document_count * document_tokens)


def _sample_drift_texts(dataset: RetrievalDataset, max_count: int, seed: int) -> list[str]:
    texts = _sample_up_to(dataset.document_texts, max_count, Random(seed))
    return [text[:_MAX_DRIFT_DOCUMENT_CHARACTERS] for text in texts]


class QueryEncoderObjective(Objective[int]):
    """A softmax over the frozen corpus embeddings. Every other document is a negative, so none are mined.

    The drift loss keeps the embeddings of a few documents per step close to the base model's, so that the fine-tuned
    model can still encode both queries and documents. An example is a query index.
    """

    def __init__(
        self,
        dataset: RetrievalDataset,
        encoder: Encoder,
        corpus: FrozenCorpus,
        settings: TrainerConfig,
        *,
        graded: bool = False,
    ) -> None:
        super().__init__(find_queries_with_positives(dataset), settings.batch_size, settings.seed)
        self.dataset = dataset
        self.corpus = corpus
        self.temperature = settings.temperature
        self.graded = graded
        self.query_scorer = CosineScorer(encoder)
        self.drift_scorer = CosineScorer(encoder.copy_with(strategy=encoder.get_strategy("truncate")))
        step_size = estimate_query_step_size(dataset, encoder, settings.batch_size)
        self.drift_documents_per_step = min(step_size.drift_document_count, len(corpus.drift_texts))

    def build_batch(self, examples: list[int], rng: Random) -> Batch:
        dataset = self.dataset
        corpus = self.corpus
        rows = np.array(examples)
        columns, importance_weights = self._sample_documents(examples, rng)
        targets = dataset.build_target_block(rows, columns, graded=self.graded)
        is_ignored = dataset.exclusions.get_block(rows, columns) & (targets == 0)
        sampling_correction = np.where(targets > 0, 0, np.log(importance_weights))
        logit_bias = np.where(is_ignored, -np.inf, sampling_correction).astype(np.float32)
        starts = corpus.embeddings.bounds[columns]
        ends = corpus.embeddings.bounds[columns + 1]
        vector_indices = slice(None) if corpus.top_candidates is None else concatenate_ranges(starts, ends)
        vectors = corpus.embeddings.vectors[vector_indices]

        drift_indices = rng.sample(range(len(corpus.drift_texts)), self.drift_documents_per_step)
        drift_texts = [corpus.drift_texts[index] for index in drift_indices]
        query_layout = self.query_scorer.build_layout([dataset.query_texts[row] for row in examples], "query")
        drift_layout = self.drift_scorer.build_layout(drift_texts, "document")

        def compute_loss(pooled: Tensor) -> Tensor:
            as_tensor = partial(torch.as_tensor, device=pooled.device)
            query_span_count = len(query_layout.spans)
            vector_scores = _combine_spans(query_layout, pooled[:query_span_count]) @ as_tensor(vectors).T
            scores = _pool_max_scores(vector_scores, expand_segment_ids(ends - starts), len(columns))
            logits = scores / self.temperature + as_tensor(logit_bias)
            drift_embeddings = _combine_spans(drift_layout, pooled[query_span_count:])
            drift = 1 - (drift_embeddings * as_tensor(corpus.drift_embeddings[drift_indices])).sum(1)
            return compute_listwise_loss(logits, as_tensor(targets)) + DRIFT_LOSS_WEIGHT * drift.mean()

        return Batch(query_layout.spans + drift_layout.spans, compute_loss)

    def _sample_documents(self, rows: Sequence[int], rng: Random) -> tuple[IntArray, FloatArray]:
        """Return the indices of the documents to score, and the number of corpus documents that each represents."""
        dataset = self.dataset
        top_candidates = self.corpus.top_candidates
        corpus_size = len(self.corpus.embeddings.ids)
        if top_candidates is None:
            return np.arange(corpus_size), np.ones(corpus_size)
        positives = [
            dataset.document_indices[document_id]
            for row in rows
            for document_id in dataset.get_target_distribution(dataset.query_ids[row])
        ]
        required = np.unique(np.concatenate([np.array(positives, np.int64), *(top_candidates[row] for row in rows)]))
        sampled = np.setdiff1d(rng.sample(range(corpus_size), min(_SAMPLED_DOCUMENT_COUNT, corpus_size)), required)
        sample_weight = (corpus_size - len(required)) / max(len(sampled), 1)
        return np.concatenate([required, sampled]), np.repeat([1, sample_weight], [len(required), len(sampled)])


def estimate_mean_tokens(encoder: Encoder, texts: Sequence[str]) -> float:
    """Estimate from a sample how many tokens the model processes per text."""
    return count_tokens(sample_spans(encoder, texts, LENGTH_SAMPLE_SIZE)) / min(len(texts), LENGTH_SAMPLE_SIZE)


def sample_spans(encoder: Encoder, texts: Sequence[str], sample_size: int) -> list[Span]:
    """Return the spans of a deterministic sample of `texts`, encoded as documents."""
    sample = Random(0).sample(texts, min(len(texts), sample_size))
    return build_span_layout(sample, encoder.tokenize(sample, "document"), encoder.strategy.to_single_vector()).spans
