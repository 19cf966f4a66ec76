"""The verdict: a headline with the main result and a recommendation, followed by details and caveats."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from embedfit.metrics.results import (
    BASE,
    BM25,
    FITTED,
    HYBRID,
    Comparison,
    ModelSelection,
    Rejections,
    Results,
    describe_test_set,
    format_interval,
)
from embedfit.utils.console import format_count

MIN_QUERY_CLUSTERS = 50
MIN_DOCUMENTS = 30
_INDEX_COMMAND = "embedfit index DOCS --model RUN --out INDEX"
_RELATIONS = {1: "is better than", -1: "is worse than", 0: "is not significantly different from"}
"""The phrase for each outcome of a comparison."""


class Caveat(NamedTuple):
    """A limit of the results, and what to try next. The verdict has the finding, and the HTML report has both."""

    finding: str
    remedy: str


def add_verdict(results: Results, *, trial: bool = False) -> Results:
    """Return a copy of `results` with `headline` and `verdict` filled in."""
    headline = _build_headline(results, is_trial=trial)
    return msgspec.structs.replace(results, headline=headline, verdict=[*headline, *_build_details(results)])


def has_synthetic_test_queries(results: Results) -> bool:
    return results.model_labelled is not None and "test" in results.model_labelled.queries


# The headline


def _build_headline(results: Results, *, is_trial: bool) -> list[str]:
    if not results.systems:
        return []
    comparison = results.get_main_comparison()
    summary = _summarize_main_result(results, comparison)
    if has_synthetic_test_queries(results):
        return [
            "These test queries are model-labelled, so the scores are no evidence about real ones.",
            summary,
            "Before you deploy, pass real queries with --test. To label some, use embedfit label --review.",
        ]
    if is_trial:
        return [summary, "Do not decide on this: a trial run uses a few rows, and only checks that the setup works."]
    if comparison is None:
        return [summary]
    if results.choice:
        return [summary, _format_deployment_advice(results, results.choice, comparison)]
    return [summary, _format_system_advice(comparison)]


def _summarize_main_result(results: Results, comparison: Comparison | None) -> str:
    """Describe the system's top-1 accuracy or Spearman correlation, and how it differs from the baseline's."""
    system = results[comparison.system] if comparison else results.systems[0]
    baseline = results[comparison.baseline] if comparison else system
    if results.primary_measure == "Spearman":
        value = round(system.measures.get("Spearman", 0), 3)
        baseline_value = round(baseline.measures.get("Spearman", 0), 3)
        summary = f"The Spearman correlation with the labels is {value:.3f}"
        baseline_text = f"{baseline_value:.3f}"
        counts_prefix = "Relative to the label order"
        nouns = ("pair", "pairs")
    else:
        value = system.right_first or 0
        baseline_value = baseline.right_first or 0
        nouns = ("message", "messages") if results.is_routing else ("query", "queries")
        statement = "The predicted class is correct" if results.is_routing else "The top result is relevant"
        summary = f"{statement} for {value:,} of {format_count(results.queries, *nouns)}"
        baseline_text = f"{baseline_value:,}"
        counts_prefix = f"On {results.primary_measure}"
    if comparison is None:
        return f"{summary}."

    if value == baseline_value:
        change = "the same as before" if results.choice else "the same as"
    else:
        change = f"{'up' if value > baseline_value else 'down'} from {baseline_text}"
    if results.choice:
        summary += f", {change}"
    else:
        summary += f" with {comparison.system}, {change} with {comparison.baseline}"
    counts = f"{format_count(comparison.better, *nouns)} improved and {comparison.worse:,} got worse"
    return f"{summary}. {counts_prefix}, {counts}."


def _format_deployment_advice(results: Results, selection: ModelSelection, comparison: Comparison) -> str:
    """Recommend the system that validation selected only if it beats the base model on the test split."""
    name = "the hybrid" if comparison.system == HYBRID else "the fine-tuned model"
    if comparison.system == FITTED and not selection.step:
        return "Do not deploy: nothing beat the base model on validation. Keep the base model."
    if comparison.get_outcome() < 0:
        return f"Do not deploy: {name} is significantly worse than the base model. Keep the base model."
    if comparison.get_outcome() == 0:
        return (
            f"Do not deploy yet: {name} is not significantly better than the base model. "
            "More test queries would narrow the confidence interval."
        )
    conditions = ""
    if comparison.get_outcome("unseen") < 0:
        conditions += ", but only if no new documents are added"
    bm25_score = results[BM25].measures.get(comparison.measure)
    if bm25_score is not None and bm25_score > results[comparison.system].measures[comparison.measure]:
        conditions += ", unless you can use BM25, which scores higher"
    needs_index = comparison.system == HYBRID or selection.keeps_base_vectors
    return f"Deploy {name}{conditions}: {_INDEX_COMMAND if needs_index else 'RUN/model'}"


def _format_system_advice(comparison: Comparison) -> str:
    if comparison.get_outcome() > 0:
        return f"Use {comparison.system}: it is significantly better than {comparison.baseline}."
    relation = "significantly worse" if comparison.get_outcome() < 0 else "not significantly better"
    return f"Keep {comparison.baseline}: {comparison.system} is {relation}."


# The details


def _build_details(results: Results) -> list[str]:
    if results.choice and (gain := results.compare(FITTED, BASE)):
        lines = [_describe_comparison(gain, results, "The fine-tuned model", "the base model")]
        lines += _describe_selection(results, results.choice)
    else:
        lines = [
            _describe_comparison(comparison, results, comparison.system, comparison.baseline)
            for comparison in results.get_primary_comparisons()
            if comparison.system not in results.compressed_systems  # these are in the table of sizes
        ]
    lines.append(f"Measured on {describe_test_set(results)}.")
    if results.left_out:
        queries = format_count(results.left_out, "query", "queries")
        lines.append(f"Left out {queries} that a model was trained or validated on, to avoid inflating its scores.")
    if results.model_labelled and (train_count := results.model_labelled.queries.get("train")):
        queries = format_count(train_count, "model-labelled query", "model-labelled queries")
        suffix = "" if has_synthetic_test_queries(results) else ", and tested only on real ones"
        lines.append(f"Trained on {queries}{suffix}.")
    for system in results.systems:
        if system.refusals:
            lines.append(_describe_rejections(system.name, system.refusals, results.queries))
    lines += [caveat.finding for caveat in find_caveats(results)]
    tie_counts = [
        f"{len(system.tied_queries):,} for {system.name}"
        for system in results.systems
        if system.tied_queries and system.name not in results.compressed_systems
    ]
    if tie_counts:
        lines.append(f"Queries whose score depends on tie-breaking: {', '.join(tie_counts)}.")
    return lines


def _describe_comparison(comparison: Comparison, results: Results, system_label: str, baseline_label: str) -> str:
    baseline_score = results[comparison.baseline].measures[comparison.measure]
    system_score = results[comparison.system].measures[comparison.measure]
    statistics = f"{comparison.difference:+.3f}, 95% interval {format_interval(comparison)}"
    low, high = comparison.interval
    if not comparison.direction and low * high > 0:  # the interval excludes 0, so only p explains the outcome
        statistics += f", p = {comparison.p:.2f}"
    return (
        f"{system_label} {_RELATIONS[comparison.get_outcome()]} {baseline_label}: "
        f"{comparison.measure} {baseline_score:.3f} -> {system_score:.3f} ({statistics})."
    )


def _describe_selection(results: Results, selection: ModelSelection) -> Iterator[str]:
    """Describe what was selected on validation: the base model, the document encoder and the fusion weights."""
    if selection.race:
        scores = ", ".join(f"{name} {score:.3f}" for name, score in selection.race.items())
        yield f"The base model was selected by validation {selection.measure}: {scores}."
    if selection.keeps_base_vectors:
        [stage] = selection.stages
        yield (
            "Only the query encoder was fine-tuned, so documents and existing indexes keep the base model's "
            f"embeddings. If documents are encoded by RUN/model too, validation {selection.measure} changes from "
            f"{stage.with_base_vectors:.3f} to {stage.value:.3f}."
        )
    weights = selection.hybrid or {}
    if len(weights) == 1:
        yield "No other signal improved the validation score, so the hybrid is the fine-tuned model alone."
    elif gain := results.compare(HYBRID, FITTED):
        yield _describe_comparison(gain, results, "The hybrid", "the fine-tuned model alone")
        if (unseen := gain.slices.get("unseen")) and "seen" in gain.slices:
            yield (
                f"On unseen documents, that difference is {unseen.difference:+.3f} "
                f"(95% interval {format_interval(unseen)})."
            )
        yield f"The hybrid's weights are {', '.join(f'{name} {weight:.2f}' for name, weight in weights.items())}."


def _describe_rejections(system_name: str, rejections: Rejections, in_scope_count: int) -> str:
    threshold = f'{system_name} returns "no answer" below a score of {rejections.threshold:.3f}, chosen on validation.'
    in_scope = f"{rejections.wrongly:,} of {format_count(in_scope_count, 'in-scope message')}"
    if not rejections.out_of_scope:
        return f"{threshold} It wrongly rejects {in_scope}. No test message is out of scope."
    out_of_scope = f"{rejections.rightly:,} of {format_count(rejections.out_of_scope, 'out-of-scope message')}"
    return f"{threshold} It rejects {out_of_scope}, and wrongly rejects {in_scope}."


# The caveats


def find_caveats(results: Results) -> Iterator[Caveat]:
    """Yield the limits that a reader must know before trusting the scores."""
    if results.clusters < MIN_QUERY_CLUSTERS:
        groups = f", in {results.clusters} independent groups," if results.clusters < results.queries else ""
        yield Caveat(
            f"Too few test queries: {results.queries}{groups} can only detect a large difference.",
            "Add queries that cover more documents or groups, or pass a larger test set with --test.",
        )
    if results.documents and results.documents < MIN_DOCUMENTS and not results.is_routing:
        yield Caveat(
            f"Too few documents: searching {results.documents} is easier than searching a real corpus.",
            "Pass the whole corpus with --corpus.",
        )
    if results.choice and (gain := results.compare(FITTED, BASE)):
        if not results.choice.step:
            yield Caveat(
                "No checkpoint beat the base model on validation, so the saved model is the unchanged base model.",
                "Check the labels with embedfit audit. Then try more data, a lower --lr, or --method lora.",
            )
        yield from _find_generalization_caveats(results.choice, gain)
        yield from _find_bm25_caveats(results, results.choice, gain.measure)
        yield from _find_runtime_caveats(results, gain.measure)
    for system in results.systems:
        if (lengths := system.lengths) and lengths.long == "truncate" and lengths.long_text_count:
            yield Caveat(
                f"{system.name}: {format_count(lengths.long_text_count, 'text')} truncated to {lengths.window} tokens.",
                "Compare the strategies with: embedfit evaluate DATA --long truncate --long mean --long chunks",
            )


def _find_generalization_caveats(selection: ModelSelection, gain: Comparison) -> Iterator[Caveat]:
    """Warn if `gain`, the fine-tuned model's gain over the base model, may not carry over to new documents."""
    if unseen := gain.slices.get("unseen"):
        statistics = f"{unseen.difference:+.3f}, 95% interval {format_interval(unseen)}"
        subject = "The fine-tuned model alone" if len(selection.hybrid or ()) > 1 else "The fine-tuned model"
        if gain.get_outcome("unseen") < 0:
            yield Caveat(
                f"{subject} is worse on unseen documents ({statistics}).",
                "If you keep adding documents, keep the base model, or train less with --epochs 1 or a lower --lr.",
            )
        elif gain.get_outcome("seen") > 0 and gain.get_outcome("unseen") == 0:
            yield Caveat(
                f"{subject} improves only on seen documents: "
                f"the change on unseen documents is not significant ({statistics}).",
                "Train on queries that cover more documents. With --protect answers, all test documents are unseen.",
            )
    elif "seen" in gain.slices and gain.get_outcome() > 0:
        yield Caveat(
            "Every test query has a relevant document that was seen in training, "
            "so the scores say nothing about new documents.",
            "Run fit again with --protect answers, so that all test documents are unseen.",
        )


def _find_bm25_caveats(results: Results, selection: ModelSelection, measure: str) -> Iterator[Caveat]:
    comparison = results.compare(FITTED, BM25)
    if not (comparison and comparison.difference < 0):
        return
    bm25_score = results[BM25].measures[measure]
    if not selection.hybrid:
        remedy = "try a larger --model, or combine the model with BM25 using embedfit evaluate --fuse"
    elif results[HYBRID].measures[measure] >= bm25_score:
        remedy = "deploy the hybrid, not the model alone"
    else:
        remedy = "try a larger --model"
    qualifier = "" if comparison.get_outcome() else ", though not significantly"
    yield Caveat(
        f"BM25 scores higher than the fine-tuned model{qualifier}: {measure} {bm25_score:.3f}.",
        f"Exact term matches matter in this data: {remedy}.",
    )


def _find_runtime_caveats(results: Results, measure: str) -> Iterator[Caveat]:
    """Warn if the saved model scores differently in a runtime that omits prompts or truncates texts."""
    if results.unprompted:
        yield Caveat(
            "The model was trained with query and document prompts: a runtime that leaves them out gets "
            f"{measure} {results.unprompted.measures[measure]:.3f}.",
            "The model card shows how to set them in LangChain, LlamaIndex and text-embeddings-inference.",
        )
    if results.truncated and (lengths := results[FITTED].lengths):
        yield Caveat(
            f"The model's limit of {lengths.window} tokens is exceeded by "
            f"{format_count(lengths.long_text_count, 'text')}: "
            "a runtime that truncates, as sentence-transformers does, gets "
            f"{measure} {results.truncated.measures[measure]:.3f} from the saved model.",
            "Use embedfit.Encoder to encode whole texts, or run fit with --long truncate for such a runtime.",
        )
