"""`label`: build a training table from an unlabeled corpus."""

import math
from collections import Counter
from itertools import chain, islice
from pathlib import Path
from random import Random

import msgspec

from embedfit.config.arguments import EncoderArguments
from embedfit.config.options import LabelOptions
from embedfit.config.parsing import bind_options
from embedfit.data.loading import DataReader
from embedfit.data.types import Corpus
from embedfit.encoding.encoder import Encoder
from embedfit.evaluation.evaluator import apply_passage_defaults
from embedfit.labeling.chat import FailureReason
from embedfit.labeling.grading import build_graded_list, build_grading_prompts
from embedfit.labeling.llm import LanguageModel
from embedfit.labeling.passages import Query, sample_excerpts, sample_passages
from embedfit.labeling.pooling import CandidatePool
from embedfit.labeling.questions import QUESTIONS_PER_PASSAGE, build_question_prompt, filter_questions
from embedfit.labeling.search_log import read_queries
from embedfit.labeling.table import (
    GradedList,
    OutputRow,
    build_training_rows,
    iter_review_rows,
    should_include_text,
    validate_output_path,
    write_table,
)
from embedfit.models.files import ModelFiles, ModelReference, open_model
from embedfit.retrieval.base import Documents
from embedfit.retrieval.pipeline import SearchPipeline
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError
from embedfit.utils.files import PathLike, redact_path

_DEFAULT_QUERY_COUNT = 1000
_DEFAULT_LOG_QUERY_COUNT = 5000
_EXCERPT_NOTICE = (
    "Without --queries or --llm, the queries are titles and sentences of the documents, and fine-tuning on them may "
    "not improve the model. Most of the gain is then from hybrid search, which index --fuse provides without training."
)


class LabelSummary(msgspec.Struct, frozen=True, kw_only=True):
    queries: int
    rows: int
    dropped: dict[str, int]
    """The number of unusable questions, replies and calls, by reason."""
    calls: int
    """The number of completions that the language model returned in this run."""
    tokens: int


@bind_options(LabelOptions)
def label(options: LabelOptions) -> LabelSummary | None:
    """Write model-labelled rows to `out`, which `fit` and `evaluate` read like any other table.

    Return None if `check=True`.
    """
    _validate_options(options)
    reader = DataReader(options.to_data_arguments())
    output_path = Path(options.out)
    corpus = reader.read_texts(options.documents)
    log_queries = read_queries(reader, options.queries)
    examples = read_queries(reader, options.examples)
    if len(corpus) < 2:
        raise InputError("Ranking needs at least 2 documents. Pass a table of passages, or a directory of files.")
    validate_output_path(output_path, reader.inputs)
    model_files = open_model(options.model, options.revision)
    reranker = None if options.reranker is None else _open_reranker(options.reranker)
    llm = LanguageModel(options, output_path.with_name(f".{output_path.name}.replies")) if options.llm else None
    dropped = Counter[str]()

    if log_queries:
        queries = _select_log_queries(options, log_queries)
    elif llm:
        queries = _generate_queries(options, corpus, examples, llm, dropped)
    else:
        queries = _extract_queries(options, corpus)
    grader = llm if log_queries else None
    if options.check and not grader:
        return None

    pool = _build_pool(apply_passage_defaults(options, corpus), corpus, model_files, reranker, queries)
    if options.review:
        rows = _build_review_rows(pool, corpus)
    else:
        graded_lists = _grade_candidates(options, pool, grader, dropped) if grader else list(pool.iter_graded_lists())
        if options.check:
            return None
        rows = build_training_rows(graded_lists, corpus, _describe_labeler(options, model_files))
    _report_dropped(dropped, has_output=bool(rows))
    write_table(output_path, rows)
    return LabelSummary(
        queries=len({row["query"] for row in rows}),
        rows=len(rows),
        dropped=dict(dropped),
        calls=llm.call_count if llm else 0,
        tokens=llm.token_count if llm else 0,
    )


def _validate_options(options: LabelOptions) -> None:
    if bool(options.llm) != bool(options.llm_model):
        raise InputError("--llm URL and --llm-model NAME must be passed together.")
    if options.examples is not None and (not options.llm or options.queries is not None):
        raise InputError(
            "--examples sets the style of generated queries, so it requires --llm and excludes --queries. "
            "To label a search log, pass it as --queries."
        )
    if options.review and bool(options.llm) == (options.queries is not None):
        raise InputError("--review requires exactly one of --queries (real queries) and --llm (generated queries).")


def _get_max_queries(options: LabelOptions) -> int:
    default = _DEFAULT_QUERY_COUNT if options.llm or options.queries is None else _DEFAULT_LOG_QUERY_COUNT
    return options.review or options.count or default


def _select_log_queries(options: LabelOptions, log_queries: list[str]) -> list[Query]:
    if options.review:
        log_queries = Random(options.seed).sample(log_queries, len(log_queries))
    queries = [Query(text) for text in log_queries[: _get_max_queries(options)]]
    logger.info(f"Using {len(queries):,} of the log's {len(log_queries):,} distinct queries.")
    return queries


def _extract_queries(options: LabelOptions, corpus: Corpus) -> list[Query]:
    logger.info(_EXCERPT_NOTICE)
    queries = sample_excerpts(corpus, _get_max_queries(options), options.seed)
    if not queries:
        raise InputError("The documents are too short for excerpts. Pass --queries or --llm, or use index --fuse.")
    return queries


def _generate_queries(
    options: LabelOptions, corpus: Corpus, examples: list[str], llm: LanguageModel, dropped: Counter[str]
) -> list[Query]:
    max_queries = _get_max_queries(options)
    passages = sample_passages(corpus, math.ceil(max_queries / QUESTIONS_PER_PASSAGE), options.seed)
    if not passages:
        raise InputError("The documents are too short to generate queries from. Pass a search log as --queries.")
    prompts = [build_question_prompt(passage, examples, llm.cache) for passage in passages]
    llm.log_estimate(prompts)
    if options.check:
        return []
    queries = filter_questions(passages, llm.run_prompts(prompts), examples, dropped)
    if not queries:
        _report_dropped(dropped, has_output=False)
    return queries[:max_queries]


def _open_reranker(name: PathLike) -> ModelReference:
    from embedfit.encoding.torch.cross_encoder import check_reranker

    model_files = open_model(name)
    check_reranker(model_files)
    return ModelReference.from_model_files(model_files)


def _build_pool(
    options: LabelOptions,
    corpus: Corpus,
    model_files: ModelFiles,
    reranker: ModelReference | None,
    queries: list[Query],
) -> CandidatePool:
    encoder = Encoder.from_model_files(model_files, EncoderArguments.from_object(options))
    encoder.enable_cache()
    query_texts = [query.text for query in queries]
    documents = Documents(list(corpus), [document.text for document in corpus.values()])
    dense = SearchPipeline.from_model(encoder, documents, query_texts).dense
    uses_excerpts = options.queries is None and not options.llm
    return CandidatePool(dense, reranker, queries, options.candidates, exclude_sources=uses_excerpts)


def _build_review_rows(pool: CandidatePool, corpus: Corpus) -> list[OutputRow]:
    include_text = should_include_text(corpus)
    return [
        row
        for index, query in enumerate(pool.queries)
        for row in iter_review_rows(query, pool.get_passages(index), corpus, include_text=include_text)
    ]


def _grade_candidates(
    options: LabelOptions, pool: CandidatePool, llm: LanguageModel, dropped: Counter[str]
) -> list[GradedList]:
    prompts_by_query = [
        build_grading_prompts(query.text, list(pool.get_passages(index).values()), llm.cache)
        for index, query in enumerate(pool.queries)
    ]
    all_prompts = list(chain.from_iterable(prompts_by_query))
    llm.log_estimate(all_prompts)
    if options.check:
        return []
    results = iter(llm.run_prompts(all_prompts))
    graded_lists = (
        build_graded_list(query, list(candidates), list(islice(results, len(prompts))), dropped)
        for query, candidates, prompts in zip(pool.queries, pool.probabilities, prompts_by_query, strict=True)
    )
    return [graded_list for graded_list in graded_lists if graded_list]


def _describe_labeler(options: LabelOptions, model_files: ModelFiles) -> str:
    has_log = options.queries is not None
    if has_log and options.llm:
        return f"graded by {options.llm_model}"
    model_names = [Path(model).name for model in (model_files.get_reference(redact_path), options.reranker) if model]
    origin = "" if has_log else f"written by {options.llm_model}, " if options.llm else "an excerpt, "
    return f"{origin}graded by a hybrid of {' and '.join(model_names)}"


def _report_dropped(dropped: Counter[str], *, has_output: bool) -> None:
    reasons = ", ".join(f"{reason} {number:,}" for reason, number in dropped.most_common())
    if not has_output:
        raise InputError(f"Every query was dropped ({reasons}). Try a larger --llm-model.")
    if dropped:
        hint = " Rerun the command to retry the failed calls." if FailureReason.FAILED_CALL in dropped else ""
        logger.info(f"Dropped: {reasons}.{hint}")
