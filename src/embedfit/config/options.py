"""One options class per command. It defines both the Python signature and the command-line flags.

A class declares the command's specific options, and inherits groups of settings from `config.arguments`.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from embedfit.config.arguments import (
    DEFAULT_MODEL,
    Columns,
    ConversionArguments,
    ConversionStageArguments,
    Credit,
    DataArguments,
    Device,
    EncoderArguments,
    EvaluationArguments,
    FileEncoding,
    LabelingArguments,
    Labels,
    LLMClientArguments,
    LongTextStrategy,
    MatchingArguments,
    ModelSelectionArguments,
    NonNegativeFloat,
    OptimizerArguments,
    PlainUsage,
    PositiveFloat,
    PositiveInt,
    Revision,
    Role,
    RuntimeArguments,
    SamplingArguments,
    SentenceSamplingArguments,
    Storage,
    TextInputArguments,
    TrainingArguments,
    describe_option,
)
from embedfit.utils.files import PathLike

DataSource = Any
"""A path, `hf:owner/name`, a list of rows, a data frame, a `datasets` object, or a dictionary of those by split."""

Texts = Annotated[
    DataSource,
    describe_option("Read texts from a .txt file with one text per line, a table, or a directory.", metavar="TEXTS"),
]
LabeledData = Annotated[
    DataSource,
    describe_option(
        "Read labeled data from a table, a directory or zip archive of tables or BEIR files, or hf:owner/name."
    ),
]
DocumentData = Annotated[
    DataSource, describe_option("Read the documents from a table, a BEIR dataset or a directory of files.")
]
Model = Annotated[
    PathLike, describe_option("Load this model: a Hugging Face Hub name or a directory.", metavar="MODEL")
]
RunPath = Annotated[PathLike, describe_option("Write the model and the results to this run directory.", metavar="RUN")]
Validation = Annotated[DataSource, describe_option("Use this validation split if the labeled data has none.")]
Test = Annotated[DataSource, describe_option("Use this test split if the labeled data has none.")]
CorpusData = Annotated[DataSource, describe_option("Use these documents as the corpus to search.")]
Queries = Annotated[
    DataSource, describe_option("Read the query texts from here if the labeled data has only query ids.")
]
Recipe = Annotated[
    PathLike | None,
    describe_option("Read settings from a built-in recipe or a TOML file. Options override them.", metavar="RECIPE"),
]
KeepTrained = Annotated[bool, describe_option("Also evaluate on the queries that a model was trained or validated on.")]
IndexPath = Annotated[PathLike, describe_option("Open the index in this directory.")]
Threshold = Annotated[
    float | None,
    describe_option(
        "For a routing index, reject a query whose best cosine similarity is below this value. "
        "The default is the model's threshold."
    ),
]
IndexModel = Annotated[
    PathLike | None,
    describe_option("Load the index's model from here, if it was moved and the index has no copy.", metavar="MODEL"),
]


_MOVED_INPUT_HELP = "With --rerun, read the run's {} from this new location."


@dataclass(frozen=True)
class EncoderOptions(EncoderArguments):
    model: Model = DEFAULT_MODEL


@dataclass(frozen=True)
class OpenIndexOptions(EncoderArguments):
    folder: IndexPath
    model: IndexModel = None
    _: KW_ONLY
    threshold: Threshold = None


@dataclass(frozen=True)
class FitOptions(
    TrainingArguments,
    DataArguments,
    EncoderArguments,
    EvaluationArguments,
    SamplingArguments,
    ModelSelectionArguments,
    OptimizerArguments,
    RuntimeArguments,
):
    data: LabeledData
    out: RunPath
    _: KW_ONLY
    model: Annotated[
        Sequence[PathLike] | PathLike,
        describe_option(
            "Fine-tune this base model: a Hugging Face Hub name or a directory. "
            "If the option is repeated, the model with the best validation score is fine-tuned.",
            metavar="MODEL",
        ),
    ] = DEFAULT_MODEL
    reranker: Annotated[
        PathLike | None,
        describe_option(
            "Try this cross-encoder as a reranker in the hybrid. With --loss listwise, it is also distilled.",
            metavar="MODEL",
        ),
    ] = None
    corpus: CorpusData = None
    queries: Queries = None
    test: Test = None
    validation: Validation = None
    recipe: Recipe = None


@dataclass(frozen=True)
class DemoOptions(
    TrainingArguments,
    DataArguments,
    EncoderArguments,
    EvaluationArguments,
    SamplingArguments,
    ModelSelectionArguments,
    OptimizerArguments,
    RuntimeArguments,
):
    out: RunPath = "runs/demo"
    _: KW_ONLY
    model: Model = DEFAULT_MODEL
    recipe: Recipe = None


@dataclass(frozen=True)
class LabelOptions(LabelingArguments, LLMClientArguments, TextInputArguments, EncoderArguments):
    documents: DocumentData
    out: Annotated[PathLike, describe_option("Write the labeled rows to this .csv or .jsonl file.", metavar="FILE")]
    _: KW_ONLY
    queries: Annotated[
        DataSource, describe_option("Label the real queries of this search log, which has one per line or row.")
    ] = None
    llm: Annotated[
        str | None,
        describe_option(
            "Use the language model at this OpenAI-compatible endpoint to generate queries or, with --queries, "
            "to grade documents. Its API key is read from EMBEDFIT_LLM_API_KEY.",
            metavar="URL",
        ),
    ] = None
    llm_model: Annotated[str | None, describe_option("Request this model from the --llm endpoint.", metavar="NAME")] = (
        None
    )
    examples: Annotated[DataSource, describe_option("Generate queries in the style of these real queries.")] = None
    reranker: Annotated[
        PathLike | None,
        describe_option("Add this cross-encoder to the hybrid that grades the documents.", metavar="MODEL"),
    ] = None
    model: Model = DEFAULT_MODEL


@dataclass(frozen=True)
class AuditOptions(DataArguments):
    data: LabeledData
    _: KW_ONLY
    out: Annotated[
        PathLike | None, describe_option("Write the cleaned splits to this new directory.", metavar="DIRECTORY")
    ] = None
    corpus: CorpusData = None
    queries: Queries = None
    test: Test = None
    validation: Validation = None
    model: Annotated[
        PathLike | None, describe_option("Check the text lengths against this model's max_seq_length.", metavar="MODEL")
    ] = None


@dataclass(frozen=True)
class EvaluateOptions(DataArguments, EncoderArguments, EvaluationArguments):
    data: LabeledData
    model: Annotated[
        Sequence[Any] | Any,
        describe_option(
            "Evaluate this model: a Hugging Face Hub name, a directory, bm25 or, in Python, an Encoder. "
            "Repeat the option to compare models.",
            metavar="MODEL",
        ),
    ] = DEFAULT_MODEL
    _: KW_ONLY
    long: Annotated[
        Sequence[LongTextStrategy] | LongTextStrategy,
        describe_option(
            "Choose how texts longer than max_seq_length are encoded. Repeat the option to compare strategies."
        ),
    ] = ()  # type: ignore[assignment]
    split: Annotated[
        str | None,
        describe_option("Evaluate on this split. The default is test, or else the last split.", metavar="NAME"),
    ] = None
    keep_trained: KeepTrained = False
    fuse: Annotated[bool, describe_option("Also evaluate each system fused with BM25.")] = False
    sizes: Annotated[
        bool, describe_option("Also evaluate and time each model with fewer dimensions, and int8 and binary vectors.")
    ] = False
    corpus: CorpusData = None
    queries: Queries = None
    test: Test = None
    out: Annotated[PathLike | None, describe_option("Write the results to this run directory.", metavar="RUN")] = None
    recipe: Recipe = None
    credit: Credit = None


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(EvaluationArguments):
    shared_queries: Annotated[
        bool, describe_option("Compare the runs only on the queries that all of them have. No run is then recommended.")
    ] = False


@dataclass(frozen=True)
class VerifyOptions:
    run: Annotated[PathLike, describe_option("Verify this run directory.")]
    _: KW_ONLY
    rerun: Annotated[
        bool, describe_option("Also encode the test split again, and compare the scores with the stored ones.")
    ] = False
    tolerance: Annotated[
        NonNegativeFloat | None,
        describe_option(
            "With --rerun, accept score differences up to this value. "
            "The default is 1e-5 for float32, and larger for lower precisions."
        ),
    ] = None
    data: Annotated[DataSource, describe_option(_MOVED_INPUT_HELP.format("labeled data"), metavar="DATA")] = None
    validation: Annotated[DataSource, describe_option(_MOVED_INPUT_HELP.format("validation split"), metavar="DATA")] = (
        None
    )
    test: Annotated[DataSource, describe_option(_MOVED_INPUT_HELP.format("test split"), metavar="DATA")] = None
    corpus: Annotated[DataSource, describe_option(_MOVED_INPUT_HELP.format("corpus"), metavar="DATA")] = None
    queries: Annotated[DataSource, describe_option(_MOVED_INPUT_HELP.format("query texts"), metavar="DATA")] = None
    model: Annotated[DataSource, describe_option(_MOVED_INPUT_HELP.format("input model"), metavar="MODEL")] = None
    device: Device = None


@dataclass(frozen=True)
class ConvertOptions(
    ConversionArguments,
    ConversionStageArguments,
    DataArguments,
    EncoderArguments,
    EvaluationArguments,
    OptimizerArguments,
    RuntimeArguments,
):
    model: Annotated[
        PathLike, describe_option("Convert this decoder language model: a Hugging Face Hub name or a directory.")
    ]
    text: Texts
    out: RunPath
    _: KW_ONLY
    validation: Annotated[
        DataSource, describe_option("Evaluate each stage on these graded pairs or this retrieval dataset.")
    ] = None
    recipe: Recipe = None
    # A conversion has no training pairs and no epochs, so these settings are not options.
    protect: Literal["queries"] = field(default="queries", init=False)
    stop_after_epoch: None = field(default=None, init=False)


@dataclass(frozen=True)
class SentencesOptions(SentenceSamplingArguments, TextInputArguments):
    text: Texts
    out: Annotated[PathLike, describe_option("Write the sentences to this text file, one per line.", metavar="FILE")]


@dataclass(frozen=True)
class MtebOptions(EncoderArguments):
    model: Model
    tasks: Annotated[
        Sequence[Any] | Any,
        describe_option("Run this MTEB task or benchmark. Repeat the option for more.", "--task", "-t", metavar="NAME"),
    ] = ()
    _: KW_ONLY
    data: Annotated[
        Sequence[DataSource], describe_option("Run this local dataset as an MTEB task. Repeat the option for more.")
    ] = ()
    keep_trained: KeepTrained = False
    columns: Columns = None
    labels: Labels = None
    encoding: FileEncoding = None


@dataclass(frozen=True)
class EncodeOptions(TextInputArguments, EncoderArguments):
    texts: Texts
    model: Model = DEFAULT_MODEL
    _: KW_ONLY
    out: Annotated[PathLike | None, describe_option("Write the embeddings to this .npy file.", metavar="FILE")] = None
    role: Annotated[Role, describe_option("Encode the texts with the model's prompt for this role.")] = "document"


@dataclass(frozen=True)
class IndexOptions(TextInputArguments, EncoderArguments):
    documents: DocumentData
    out: Annotated[PathLike, describe_option("Create or update the index in this directory.", metavar="INDEX")]
    model: Annotated[
        PathLike | None,
        describe_option(
            "Load this model: a Hugging Face Hub name or a directory. A run directory includes its hybrid. "
            f"The default is the index's model, or {DEFAULT_MODEL} for a new index.",
            metavar="MODEL",
        ),
    ] = None
    _: KW_ONLY
    add: Annotated[bool, describe_option("Keep the indexed documents that are not in DOCUMENTS.")] = False
    replace: Annotated[
        bool, describe_option("Allow an update that removes over half of the documents, or rebuild a corrupt index.")
    ] = False
    vectors: Annotated[
        Storage | None,
        describe_option("Store the embeddings in this format. The default is the index's format, or else float32."),
    ] = None
    to: Annotated[
        str | None,
        describe_option(
            "Also write the embeddings to pgvector (postgresql://HOST/DB?table=T) "
            "or Qdrant (http://HOST:6333?collection=C).",
            metavar="URL",
        ),
    ] = None
    detach: Annotated[
        bool, describe_option("Stop using the index's database, and search the locally stored embeddings.")
    ] = False
    fuse: Annotated[
        bool, describe_option("Build a hybrid index, with a weight of 0.7 for the model and 0.3 for BM25.")
    ] = False
    task: Annotated[
        Literal["search", "route"] | None,
        describe_option(
            "Return documents (search) or classes (route). "
            "The default is route if the table has only texts and classes, or if the model was fine-tuned for routing."
        ),
    ] = None
    none: Annotated[
        str | None,
        describe_option(
            "For routing, omit this out-of-scope class. The default is the class saved with the model.",
            metavar="CLASS",
        ),
    ] = None


@dataclass(frozen=True)
class SearchOptions(TextInputArguments, EncoderArguments):
    index: IndexPath
    query: Annotated[str | None, describe_option("Search for this text.")] = None
    _: KW_ONLY
    queries: Annotated[
        DataSource, describe_option("Search for each query in this file instead, and output a TREC run.")
    ] = None
    out: Annotated[
        PathLike | None,
        describe_option("With --queries, write the TREC run to this file instead of standard output.", metavar="FILE"),
    ] = None
    top: Annotated[
        PositiveInt | None,
        describe_option("Return N results per query. The default is 10, or 100 with --queries.", "--top", "-k"),
    ] = None
    threshold: Threshold = None
    fuse: Annotated[
        bool, describe_option("Use hybrid search, with a weight of 0.7 for the model and 0.3 for BM25.")
    ] = False
    model: IndexModel = None


@dataclass(frozen=True)
class MatchOptions(MatchingArguments, TextInputArguments, EncoderArguments):
    left: Annotated[
        DataSource, describe_option("Find a match for each item of this .txt file, table or directory of texts.")
    ]
    right: Annotated[
        DataSource, describe_option("Choose the matches from this .txt file, table or directory of texts.")
    ]
    model: Model = DEFAULT_MODEL
    _: KW_ONLY
    pairs: Annotated[
        DataSource,
        describe_option("Use these known pairs of ids or texts to evaluate the matches and calibrate the threshold."),
    ] = None
    labels: Labels = None
    out: Annotated[
        PathLike | None,
        describe_option("Write the matches to this CSV file instead of standard output.", metavar="FILE"),
    ] = None


@dataclass(frozen=True)
class ExportOptions(DataArguments):
    model: Model
    out: Annotated[PathLike, describe_option("Write the export to this new directory.", metavar="DIRECTORY")]
    _: KW_ONLY
    format: Annotated[Literal["onnx", "sentence-transformers"], describe_option("Choose the output format.")] = "onnx"
    dimensions: Annotated[
        PositiveInt | None,
        describe_option("Reduce the embeddings to N dimensions, with a projection that is fitted on --corpus."),
    ] = None
    int8: Annotated[
        bool, describe_option("Quantize the weights. The model becomes smaller and faster, and slightly less accurate.")
    ] = False
    validation: Annotated[
        DataSource, describe_option("Compare the export with the original model on this labeled data.")
    ] = None
    corpus: CorpusData = None
    queries: Queries = None
    revision: Revision = None
    plain_usage: PlainUsage = False


@dataclass(frozen=True)
class ServeOptions(EncoderArguments):
    source: Annotated[
        PathLike, describe_option("Serve this model at /v1/embeddings, or this index at /search as well.")
    ]
    _: KW_ONLY
    host: Annotated[
        str,
        describe_option(
            "Listen on this address. A non-loopback address requires a key in EMBEDFIT_API_KEY.", metavar="ADDRESS"
        ),
    ] = "127.0.0.1"
    port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)], describe_option("Listen on this port. Pass 0 to use any free port.")
    ] = 8000
    max_requests: Annotated[
        PositiveInt, describe_option("Process at most N requests at once. Further requests get status 429.")
    ] = 256
    max_megabytes: Annotated[
        PositiveFloat, describe_option("Limit the size of a request body. A larger body gets status 413.")
    ] = 16
    threshold: Threshold = None


@dataclass(frozen=True)
class CompareOptions(DataArguments, EvaluationArguments):
    old: Annotated[PathLike, describe_option("Use this run directory as the baseline.")]
    new: Annotated[PathLike, describe_option("Compare this run directory with the baseline.")]
    _: KW_ONLY
    test: Annotated[
        DataSource, describe_option("Evaluate on these labeled queries. The default is the test split of NEW.")
    ] = None
    corpus: Annotated[
        DataSource, describe_option("With --test, search these documents. The default is the corpus of NEW.")
    ] = None
    queries: Queries = None
    fail_if: Annotated[
        Literal["worse", "not-better"] | None,
        describe_option("Exit with status 1 if NEW is significantly worse, or if it is not significantly better."),
    ] = None
    device: Device = None
