"""The subcommands. Each calls the public function of the same name, which is imported only then, and prints its result.

A callback's docstring is the command's help text.
"""

import shlex
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import embedfit
from embedfit.config import options as option_classes
from embedfit.utils.console import format_count, is_main_process, logger, truncate_text
from embedfit.utils.files import PathLike, is_stream, write_rows
from embedfit.utils.process import tune_process
from embedfit.utils.serialization import to_json

if TYPE_CHECKING:
    from embedfit.metrics.results import Results

Callback = Callable[..., None]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@dataclass(frozen=True)
class Command:
    name: str
    callback: Callback
    """Receives each option as a keyword argument, which is None if the user did not pass it."""
    options_class: type
    examples: Sequence[str]
    positional_names: Sequence[str]
    """The options that are positional arguments. Every other option is a flag."""
    required_names: Collection[str]
    """The options that the command requires although the Python function does not."""
    setting_names: Collection[str] | None
    """If set, the command accepts only these of its inherited settings."""


def define_command(
    options_class: type,
    *positional_names: str,
    examples: Sequence[str],
    required_names: Collection[str] = (),
    setting_names: Collection[str] | None = None,
) -> Callable[[Callback], Command]:
    """Return a decorator that turns a callback `run_NAME` into the command `NAME`."""

    def decorate(callback: Callback) -> Command:
        name = callback.__name__.removeprefix("run_")
        return Command(name, callback, options_class, examples, positional_names, required_names, setting_names)

    return decorate


@define_command(option_classes.DemoOptions, setting_names=["device"], examples=["embedfit demo --out runs/demo"])
def run_demo(as_json: JsonFlag = False, **options: Any) -> None:
    """Fine-tune a model on a small, model-written dataset."""
    with _configure_training_process():
        results = embedfit.demo(**options)
    _print_results(results, as_json, options["out"] or option_classes.DemoOptions.out)


@define_command(
    option_classes.FitOptions,
    "data",
    examples=[
        "embedfit fit tickets.csv --out runs/tickets",
        "embedfit fit tickets.csv --corpus articles.csv --time 10m --out runs/kb",
    ],
)
def run_fit(as_json: JsonFlag = False, **options: Any) -> None:
    """Fine-tune a model on your data, and measure whether it improved.

    The command audits the data, fine-tunes, fits a hybrid retriever, and evaluates it on the test split. To resume an
    interrupted run, repeat the command.
    """
    with _configure_training_process():
        results = embedfit.fit(**options)
    _print_results(results, as_json, options["out"])


@define_command(
    option_classes.EvaluateOptions, "data", examples=["embedfit evaluate tickets.csv --model bm25 --model runs/tickets"]
)
def run_evaluate(as_json: JsonFlag = False, **options: Any) -> None:
    """Evaluate and compare models or long-text strategies."""
    _print_results(embedfit.evaluate(**options), as_json, options["out"])


@define_command(
    option_classes.IndexOptions,
    "documents",
    examples=["embedfit index articles.csv --model runs/tickets --out help-index"],
)
def run_index(as_json: JsonFlag = False, **options: Any) -> None:
    """Create or update a search index.

    An update encodes only the documents that are new or changed.
    """
    summary = embedfit.index(**options)
    if as_json:
        print(to_json(summary))
    else:
        changes = f"{summary.added:,} added, {summary.changed:,} changed, {summary.removed:,} removed"
        print(f"{options['out']}: {format_count(summary.documents, 'document')} ({changes})")


@define_command(
    option_classes.SearchOptions,
    "index",
    "query",
    setting_names=["columns", "encoding", "device"],
    examples=[
        'embedfit search help-index "how do I reset my PIN?" --top 3',
        "embedfit search help-index --queries queries.jsonl --out run.trec",
    ],
)
def run_search(as_json: JsonFlag = False, **options: Any) -> None:
    """Search an index with one query or a file of queries."""
    from embedfit.metrics.ranking import format_run

    results = embedfit.search(**options)
    if not isinstance(results, list):  # a ranking of --queries
        if options["out"] is None:
            sys.stdout.writelines(f"{line}\n" for line in format_run(results, "embedfit"))
    elif as_json:
        print(to_json(results))
    elif not results:
        print("no answer")
    else:
        for rank, hit in enumerate(results, 1):
            print(f"{rank:>2}. {hit.score:.4f}  {truncate_text(hit.id, 100)}")
            print(f"    {truncate_text(hit.passage, 300)}")


@define_command(option_classes.ServeOptions, "source", examples=["embedfit serve help-index --port 8080"])
def run_serve(**options: Any) -> None:
    """Serve search and OpenAI-compatible embeddings over HTTP."""
    embedfit.serve(**options)


@define_command(option_classes.AuditOptions, "data", examples=["embedfit audit tickets.csv --corpus articles.csv"])
def run_audit(as_json: JsonFlag = False, **options: Any) -> None:
    """Find leaks, duplicates, conflicting labels and missing documents."""
    from embedfit.report.audit import format_audit

    audit = embedfit.audit(**options)
    print(to_json(audit) if as_json else format_audit(audit).rstrip())


@define_command(
    option_classes.LabelOptions, "documents", examples=["embedfit label manuals --queries log.txt --out pairs.csv"]
)
def run_label(as_json: JsonFlag = False, **options: Any) -> None:
    """Create synthetic training data for unlabeled documents.

    The queries come from a search log, a language model, or excerpts of the documents.
    """
    summary = embedfit.label(**options)
    if summary is None:
        logger.info("Nothing was sent or written.")
        return
    output_path = options["out"]
    if options["review"]:
        row_description = "rows to review"
        next_step = f"Put x in the tick column of each relevant document. Then run fit with --test {output_path}"
    else:
        row_description = "model-labelled rows"
        fit_command = ["embedfit", "fit", output_path, "--corpus", options["documents"], "--out", "RUN"]
        next_step = f"Next: {shlex.join(fit_command)}"
    if as_json:
        print(to_json(summary))
    else:
        query_count = format_count(summary.queries, "query", "queries")
        print(f"{output_path}: {summary.rows:,} {row_description}, for {query_count}")
    logger.info(next_step)


@define_command(
    option_classes.SentencesOptions,
    "text",
    examples=["embedfit sentences wiki.jsonl --articles 1000 --out sentences.txt"],
)
def run_sentences(**options: Any) -> None:
    """Split articles into a corpus of sentences, for convert."""
    _print_file_summary(options["out"], format_count(embedfit.sentences(**options), "line"))


@define_command(
    option_classes.CompareOptions, "old", "new", examples=["embedfit compare runs/march runs/april --fail-if worse"]
)
def run_compare(as_json: JsonFlag = False, **options: Any) -> None:
    """Compare two runs, and list the queries that regressed.

    Queries that either run was trained or validated on are excluded.
    """
    comparison = embedfit.compare(**options)
    print(to_json(comparison) if as_json else comparison.to_text())
    raise typer.Exit(1 if comparison.failed else 0)


@define_command(option_classes.ScoreOptions, examples=["embedfit score qrels.txt old.trec new.trec -m nDCG@10 -m AP"])
def run_score(
    qrels: Annotated[Path, typer.Argument(help="Read the relevance judgments from this TREC or BEIR file.")],
    runs: Annotated[list[Path], typer.Argument(help="Score these TREC run files, and compare each with the first.")],
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Score and compare TREC run files, as trec_eval does."""
    _print_results(embedfit.score(qrels, *runs, **options), as_json)


@define_command(option_classes.VerifyOptions, "run", examples=["embedfit verify runs/tickets --rerun"])
def run_verify(as_json: JsonFlag = False, **options: Any) -> None:
    """Check a run against its receipt, and recompute its metrics.

    The exit status is 1 if there is a difference.
    """
    verification = embedfit.verify(**options)
    print(to_json(verification) if as_json else verification.to_text(options["run"]))
    raise typer.Exit(0 if verification.ok else 1)


@define_command(option_classes.MtebOptions, "model", examples=["embedfit mteb runs/tickets/model --task STSBenchmark"])
def run_mteb(as_json: JsonFlag = False, **options: Any) -> None:
    """Evaluate a model on MTEB tasks.

    As in MTEB's protocol, texts are truncated at max_seq_length unless you pass --long.
    """
    results = embedfit.mteb(**options)
    print(to_json(results) if as_json else results.to_text())


@define_command(
    option_classes.EncodeOptions,
    "texts",
    required_names=["out"],
    examples=["embedfit encode texts.txt --model runs/tickets/model --out vectors.npy"],
)
def run_encode(**options: Any) -> None:
    """Encode texts as normalized embeddings."""
    vector_count, dimension = embedfit.encode(**options).shape
    _print_file_summary(options["out"], f"{format_count(vector_count, 'vector')} of {dimension} dimensions")


@define_command(
    option_classes.MatchOptions,
    "left",
    "right",
    examples=["embedfit match ours.csv theirs.csv --one-to-one --out matches.csv"],
)
def run_match(as_json: JsonFlag = False, **options: Any) -> None:
    """Match each item of one list to its equivalent in another."""
    result = embedfit.match(**options)
    if as_json:
        print(to_json(result))
    elif options["out"] is None:
        write_rows(sys.stdout, result.iter_rows())
    matched_count = sum(match.right is not None for match in result.matches)
    logger.info(f"Matched {matched_count:,} of {format_count(len(result.matches), 'item')}.")


@define_command(
    option_classes.ExportOptions, "model", examples=["embedfit export runs/tickets/model --int8 --out tickets-onnx"]
)
def run_export(as_json: JsonFlag = False, **options: Any) -> None:
    """Export a model to ONNX, or with fewer dimensions.

    An ONNX export runs without PyTorch.
    """
    summary = embedfit.export(**options)
    if as_json:
        print(to_json(summary))
    else:
        agreement = f"maximum difference {summary.largest_difference:.2g}, minimum cosine {summary.least_cosine:.4f}"
        print(f"{options['out']}: {summary.megabytes:.1f} MB, checked against the model ({agreement})")
        _print_results(summary.validation, as_json)


@define_command(
    option_classes.ConvertOptions,
    "model",
    "text",
    examples=["embedfit convert HuggingFaceTB/SmolLM2-135M sentences.txt --out runs/smol"],
)
def run_convert(as_json: JsonFlag = False, **options: Any) -> None:
    """Convert a decoder language model into an encoder, as LLM2Vec does."""
    with _configure_training_process():
        results = embedfit.convert(**options)
    _print_results(results, as_json, options["out"])


COMMANDS_BY_HEADING = {
    "Everyday commands": [run_demo, run_fit, run_evaluate, run_index, run_search, run_serve],
    "Data commands": [run_audit, run_label, run_sentences],
    "Evaluation commands": [run_compare, run_score, run_verify, run_mteb],
    "Model commands": [run_encode, run_match, run_export, run_convert],
}
COMMANDS = {command.name: command for commands in COMMANDS_BY_HEADING.values() for command in commands}


@contextmanager
def _configure_training_process() -> Iterator[None]:
    """Tune the process for training, and redirect what DeepSpeed and trackers print, so stdout has only results."""
    tune_process(training=True)
    with redirect_stdout(sys.stderr):
        yield


def _print_results(results: "Results | None", as_json: bool, run_directory: PathLike | None = None) -> None:
    if results is None or not is_main_process():
        return
    print(to_json(results) if as_json else results)
    if run_directory is not None:
        output_paths = [Path(run_directory, name) for name in ("model", "results.json", "report.html")]
        logger.info(f"\nSaved: {', '.join(str(path) for path in output_paths if path.exists())}")


def _print_file_summary(output_path: str, summary: str) -> None:
    """Print to stderr if `output_path` is a stream, because it may be stdout itself."""
    print(f"{output_path}: {summary}", file=sys.stderr if is_stream(Path(output_path)) else sys.stdout)
