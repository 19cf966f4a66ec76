"""Groups of settings that commands share, and the resolved configs that training receives.

Each setting is declared once, with its type, bounds, default and help text. Command-line flags, keyword arguments,
recipes and docs/reference.md are all derived from these declarations. A setting that defaults to None is chosen from
the model, the data or the device. The docstring of an `ArgumentGroup` subclass is its heading in `--help`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

LongTextStrategy = Literal["truncate", "mean", "chunks", "late", "whole"]
Boundaries = Literal["tokens", "sentences", "headings"]
Role = Literal["query", "document"]
Precision = Literal["float32", "bfloat16", "float16", "int8"]
TieBreaking = Literal["descending", "ascending", "corpus"]
Gain = Literal["linear", "exponential"]
TextEquality = Literal["text", "words"]
Loss = Literal["contrastive", "listwise", "cosent", "online-contrastive"]
TaskName = Literal["search", "route", "paraphrase", "similarity"]
Storage = Literal["float32", "int8", "binary"]
ConversionStage = Literal["mntp", "simcse"]
Method = Literal["full", "lora", "affine", "query"]

NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveInt = Annotated[int, Meta(ge=1)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e9)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e9)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
DropoutRate = Annotated[float, Meta(ge=0, lt=1)]


def describe_option(description: str, *flags: str, metavar: str | None = None) -> Meta:
    """Return an option's help metadata. By default, `flags` follow from its name and `metavar` from its type."""
    return Meta(description=description, extra={"flags": flags, "metavar": metavar})


# Some commands take these settings without the rest of their group.
Columns = Annotated[
    str | None,
    describe_option(
        "Assign roles to a table's columns, as in query=A,document=B+C,label=D,ignore=E.", metavar="MAPPING"
    ),
]
Labels = Annotated[
    str | None,
    describe_option(
        "Map labels to relevance grades, as in Exact=2,Partial=1,Irrelevant=0. Grade 0 means not relevant.",
        metavar="MAPPING",
    ),
]
FileEncoding = Annotated[
    str | None,
    describe_option(
        "Read files in this character encoding, such as cp1250. By default, it is detected.", metavar="NAME"
    ),
]
Revision = Annotated[
    str | None, describe_option("Load this commit, tag or branch of a Hugging Face Hub model.", metavar="REVISION")
]
Device = Annotated[
    str | None,
    describe_option("Run on cpu, mps, cuda or cuda:N. The default is the best available device.", metavar="DEVICE"),
]
PlainUsage = Annotated[
    bool,
    describe_option("Use the model as a plain cosine-similarity embedder, even if it declares unsupported features."),
]
Credit = Annotated[
    str | None, describe_option("Record the data's license and attribution in the receipt and the model card.")
]


def get_explicit_names(options: object) -> frozenset[str]:
    """Return the names of the options that the caller passed."""
    return getattr(options, "_explicit_names", frozenset())


def record_explicit_names[Options](options: Options, names: Iterable[str]) -> Options:
    """Attach `names` to `options`. They are not a field, so they are neither serialized nor compared."""
    object.__setattr__(options, "_explicit_names", frozenset(names))
    return options


@dataclass(frozen=True, kw_only=True)
class ArgumentGroup:
    @classmethod
    def from_object(cls, source: object, **values: Any) -> Self:
        """Copy this group's fields from `source`, overridden by `values`. Copied fields stay explicit if they were."""
        copied = {field.name: getattr(source, field.name) for field in fields(cls) if field.name not in values}
        return record_explicit_names(cls(**copied, **values), get_explicit_names(source) & copied.keys())


@dataclass(frozen=True, kw_only=True)
class DataArguments(ArgumentGroup):
    """Data loading and cleaning"""

    columns: Columns = None
    task: Annotated[
        TaskName | None, describe_option("Set the task. By default, it is inferred from the columns and labels.")
    ] = None
    labels: Labels = None
    none: Annotated[str | None, describe_option("For routing, treat this class as out of scope.", metavar="CLASS")] = (
        None
    )
    encoding: FileEncoding = None
    symmetric: Annotated[
        bool, describe_option("Let either text of a pair be the query. This is the same as --task paraphrase.")
    ] = False
    equivalents: Annotated[
        Literal["exclude", "answer"],
        describe_option(
            "With --symmetric, exclude a query's unlabeled paraphrases from its results (exclude), "
            "or count them as relevant (answer)."
        ),
    ] = "exclude"
    protect: Annotated[
        Literal["queries", "answers"],
        describe_option(
            "Keep the held-out queries out of training (queries), or their relevant documents too (answers)."
        ),
    ] = "queries"
    carve: Annotated[
        Literal["hash", "sorted-hash", "count"],
        describe_option(
            "Choose how missing splits are created: stable when rows are appended (hash), "
            "independent of the row order (sorted-hash), or with exact sizes (count)."
        ),
    ] = "hash"
    same: Annotated[
        TextEquality,
        describe_option(
            "Choose how texts are compared for equality: ignoring case and spacing (text), "
            "or punctuation and symbols too (words)."
        ),
    ] = "text"


@dataclass(frozen=True, kw_only=True)
class TextInputArguments(ArgumentGroup):
    """Text input"""

    columns: Annotated[
        str | None,
        describe_option(
            "Assign roles to a table's columns, as in id=A,text=B+C,metadata=D,ignore=E.", metavar="MAPPING"
        ),
    ] = None
    encoding: FileEncoding = None

    def to_data_arguments(self, **settings: Any) -> DataArguments:
        return DataArguments(columns=self.columns, encoding=self.encoding, **settings)


@dataclass(frozen=True, kw_only=True)
class EncoderArguments(ArgumentGroup):
    """Encoder"""

    long: Annotated[
        LongTextStrategy | None,
        describe_option(
            "Choose how texts longer than max_seq_length are encoded. The default is the model's saved strategy, "
            "or else mean. A directory of documents uses chunks."
        ),
    ] = None
    chunk_tokens: Annotated[
        PositiveInt | None, describe_option("Set the number of content tokens per chunk, for --long chunks or late.")
    ] = None
    boundaries: Annotated[
        Boundaries | None,
        describe_option("Choose where chunks end. With headings, each chunk is encoded with its title and heading."),
    ] = None
    query_prompt: Annotated[
        str | None, describe_option("Prepend this text to queries, instead of the model's prompt.")
    ] = None
    document_prompt: Annotated[
        str | None, describe_option("Prepend this text to documents, instead of the model's prompt.")
    ] = None
    revision: Revision = None
    device: Device = None
    precision: Annotated[
        Precision | None,
        describe_option(
            "Set the numeric precision. The default is half precision on CUDA and float32 elsewhere. "
            "On a CPU, int8 speeds up everything except training steps."
        ),
    ] = None
    plain_usage: PlainUsage = False
    deterministic: Annotated[bool, describe_option("Make results bitwise reproducible on the same hardware.")] = False


@dataclass(frozen=True, kw_only=True)
class EvaluationArguments(ArgumentGroup):
    """Evaluation"""

    measure: Annotated[
        Sequence[str],
        describe_option(
            "Report this metric, such as nDCG@10. Repeat the option for more; the first is the primary metric.",
            "--measure",
            "-m",
            metavar="METRIC",
        ),
    ] = ()
    ties: Annotated[
        TieBreaking, describe_option("Break score ties by descending or ascending document id, or by corpus order.")
    ] = "descending"
    gain: Annotated[
        Gain, describe_option("Choose the gain of nDCG: the grade (linear), or 2^grade - 1 (exponential).")
    ] = "linear"
    seed: Annotated[NonNegativeInt, describe_option("Set the random seed. It does not affect the splits.")] = 0


@dataclass(frozen=True, kw_only=True)
class TrainingArguments(ArgumentGroup):
    """Fine-tuning (defaults depend on the data, the model and the device)"""

    method: Annotated[
        Method | None,
        describe_option(
            "Choose what is fine-tuned: all weights (full), a LoRA adapter (lora), "
            "an affine transform of the word embeddings (affine), or only the query encoder (query)."
        ),
    ] = None
    time: Annotated[
        str | PositiveFloat | None,
        describe_option("Plan the run to take at most this long, such as 90s, 10m or 1.5h.", metavar="DURATION"),
    ] = None
    query_epochs: Annotated[
        NonNegativeFloat | None,
        describe_option(
            "Set the number of epochs of query-encoder fine-tuning, whose result decides whether full fine-tuning "
            "follows. Pass 0 to skip that stage."
        ),
    ] = None
    loss: Annotated[
        Loss | None,
        describe_option(
            "Choose the loss function. The default is cosent for graded pairs, listwise for a teacher's scores, "
            "and contrastive otherwise."
        ),
    ] = None
    epochs: Annotated[
        NonNegativeFloat | None,
        describe_option("Set the number of epochs. With --patience and --schedule constant, 0 means no limit."),
    ] = None
    lr: Annotated[PositiveFloat | None, describe_option("Set the peak learning rate.")] = None
    batch_size: Annotated[
        PositiveInt | None, describe_option("Set the number of examples per step, summed over all processes.")
    ] = None
    negatives: Annotated[
        NonNegativeInt | None, describe_option("Set the number of hard negatives per example, labeled or mined.")
    ] = None
    role_prompts: Annotated[
        bool | None,
        describe_option(
            "Add the prompts 'query: ' and 'passage: ' to a model that has none. "
            "By default, they are added if most queries are also documents of the corpus."
        ),
    ] = None
    stand_in_titles: Annotated[
        Fraction | None,
        describe_option(
            "Give this fraction of the training documents a synthetic title. "
            "The default is 0.5 if only the test documents have titles, and 0 otherwise."
        ),
    ] = None
    select: Annotated[
        str | None,
        describe_option(
            "Select the best checkpoint by this validation metric. The default is the primary metric.", metavar="METRIC"
        ),
    ] = None
    validation_pool: Annotated[
        NonNegativeInt | None,
        describe_option("Validate against at most this many documents. Pass 0 to use the whole corpus."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class SamplingArguments(ArgumentGroup):
    """Training examples"""

    mining_depth: Annotated[
        PositiveInt, describe_option("Sample hard negatives from this many of the base model's top results.")
    ] = 30
    answers: Annotated[
        NonNegativeInt,
        describe_option("Use at most this many positives per example. Pass 0 to make each pair a separate example."),
    ] = 4
    margin: Annotated[PositiveFloat, describe_option("Set the margin of the online-contrastive loss.")] = 0.5


@dataclass(frozen=True, kw_only=True)
class ModelSelectionArguments(ArgumentGroup):
    """Model selection"""

    blend: Annotated[
        Sequence[Fraction],
        describe_option(
            "Also validate an interpolation of the fine-tuned and base weights, with this fraction for the "
            "fine-tuned ones. Repeat the option to try several."
        ),
    ] = (0.7, 0.5)
    validate_every: Annotated[
        PositiveInt | None, describe_option("Validate every N steps, as well as after each epoch.")
    ] = None
    patience: Annotated[
        PositiveInt | None, describe_option("Stop early after this many validations without improvement.")
    ] = None
    min_epochs: Annotated[NonNegativeInt, describe_option("Train this many epochs before stopping early.")] = 0
    trial: Annotated[bool, describe_option("Run a few steps on a few rows, to test a setup in seconds.")] = False


@dataclass(frozen=True, kw_only=True)
class OptimizerArguments(ArgumentGroup):
    """Optimization"""

    schedule: Annotated[
        Literal["linear", "constant"], describe_option("Choose the learning rate schedule after the warmup.")
    ] = "linear"
    warmup: Annotated[Fraction, describe_option("Warm up the learning rate over this fraction of the steps.")] = 0.1
    weight_decay: Annotated[NonNegativeFloat, describe_option("Set AdamW's weight decay for matrices.")] = 0.0
    epsilon: Annotated[PositiveFloat, describe_option("Set AdamW's epsilon.")] = 1e-8
    clip: Annotated[
        NonNegativeFloat, describe_option("Clip the gradient norm at this value. Pass 0 to disable clipping.")
    ] = 1.0
    dropout: Annotated[DropoutRate, describe_option("Set the dropout probability throughout the model.")] = 0.0
    temperature: Annotated[PositiveFloat, describe_option("Divide the cosines in the loss by this value.")] = 0.05
    lora_rank: Annotated[PositiveInt, describe_option("Set the LoRA rank. The LoRA alpha is twice the rank.")] = 16
    lora_dropout: Annotated[DropoutRate, describe_option("Set the dropout probability of LoRA's input.")] = 0.0
    activation_checkpointing: Annotated[
        bool, describe_option("Save memory by recomputing each layer's activations in the backward pass.")
    ] = False
    checkpoint_every: Annotated[
        PositiveInt | None, describe_option("Save a checkpoint every N steps. The default is every two minutes.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class RuntimeArguments(ArgumentGroup):
    """Runtime (these may change when a run resumes)"""

    check: Annotated[
        bool, describe_option("Validate the data, the model and the settings, print the plan, and exit.")
    ] = False
    memory_tokens: Annotated[
        PositiveInt | None,
        describe_option("Keep the activations of at most this many tokens. A larger batch uses gradient caching."),
    ] = None
    bfloat16_steps: Annotated[
        bool | None,
        describe_option(
            "On a CPU, use bfloat16 for the matrix multiplications of training steps. "
            "This is the default if the CPU has bfloat16 instructions."
        ),
    ] = None
    stop_after_epoch: Annotated[PositiveInt | None, describe_option("Pause the run after this epoch.")] = None
    log_to: Annotated[
        Literal["wandb", "tensorboard"] | None, describe_option("Send the training metrics to an experiment tracker.")
    ] = None
    push_to_hub: Annotated[
        str | None, describe_option("Upload the model to this Hugging Face Hub repository.", metavar="REPOSITORY")
    ] = None
    public: Annotated[bool, describe_option("With --push-to-hub, create a public repository.")] = False
    credit: Credit = None


@dataclass(frozen=True, kw_only=True)
class ConversionArguments(ArgumentGroup):
    """Conversion"""

    stage: Annotated[
        Sequence[ConversionStage],
        describe_option(
            "Run this stage: masked next-token prediction (mntp) or SimCSE (simcse). Repeat the option for both."
        ),
    ] = ("mntp", "simcse")
    pooling: Annotated[
        Literal["mean", "weightedmean", "lasttoken"],
        describe_option("Choose how the hidden states are pooled into an embedding."),
    ] = "mean"
    anchor: Annotated[
        bool,
        describe_option("Add an attention-sink token at the start if bidirectional attention would lose the sink."),
    ] = True
    standardise: Annotated[
        bool, describe_option("Before SimCSE, add a dense layer that centers and scales each dimension.")
    ] = True
    text_columns: Annotated[
        str | None, describe_option("Name the column of TEXT that holds the texts, as in text=A.", metavar="MAPPING")
    ] = None
    least_characters: Annotated[
        PositiveInt, describe_option("Skip lines and sentences that have fewer characters than this.")
    ] = 20
    mask_share: Annotated[Fraction, describe_option("Predict this fraction of the tokens in MNTP.")] = 0.2
    mask_all: Annotated[
        bool,
        describe_option("Mask every predicted token. By default, 80% are masked, 10% randomized and 10% unchanged."),
    ] = False
    attention_dropout: Annotated[
        DropoutRate, describe_option("Set the attention dropout that creates SimCSE's two views of a sentence.")
    ] = 0.3


@dataclass(frozen=True, kw_only=True)
class ConversionStageArguments(ArgumentGroup):
    """Conversion stages (defaults depend on the model and the device)"""

    mntp_steps: Annotated[PositiveInt | None, describe_option("Set the number of MNTP steps.")] = None
    mntp_batch_size: Annotated[PositiveInt | None, describe_option("Set the number of passages per MNTP step.")] = None
    mntp_tokens: Annotated[PositiveInt | None, describe_option("Limit each MNTP passage to N tokens.")] = None
    mntp_lr: Annotated[PositiveFloat | None, describe_option("Set the peak learning rate of MNTP.")] = None
    simcse_steps: Annotated[PositiveInt | None, describe_option("Set the number of SimCSE steps.")] = None
    simcse_batch_size: Annotated[
        PositiveInt | None, describe_option("Set the number of sentences per SimCSE step.")
    ] = None
    simcse_tokens: Annotated[PositiveInt | None, describe_option("Limit each SimCSE sentence to N tokens.")] = None
    simcse_lr: Annotated[PositiveFloat | None, describe_option("Set the peak learning rate of SimCSE.")] = None


@dataclass(frozen=True, kw_only=True)
class SentenceSamplingArguments(ArgumentGroup):
    """Sampling"""

    articles: Annotated[PositiveInt | None, describe_option("Sample N articles. By default, all are used.")] = None
    titles: Annotated[bool, describe_option("Write each title as a line, whatever its length.")] = True
    least_characters: Annotated[PositiveInt, describe_option("Skip sentences that have fewer than N characters.")] = 20
    duplicates: Annotated[bool, describe_option("Keep lines that duplicate an earlier line.")] = False
    seed: Annotated[NonNegativeInt, describe_option("Set the random seed of the sample.")] = 0


@dataclass(frozen=True, kw_only=True)
class LabelingArguments(ArgumentGroup):
    """Labeling"""

    count: Annotated[
        PositiveInt | None,
        describe_option("Label at most N queries. The default is 1,000, or 5,000 for a search log without --llm."),
    ] = None
    candidates: Annotated[
        Annotated[int, Meta(ge=2, le=100)], describe_option("Grade this many documents per query, from 2 to 100.")
    ] = 10
    review: Annotated[
        PositiveInt | None,
        describe_option("Instead of training data, write a review sheet of N queries for a person to label."),
    ] = None
    seed: Annotated[NonNegativeInt, describe_option("Set the random seed that samples passages and queries.")] = 0
    check: Annotated[
        bool, describe_option("Print an estimate of the calls and tokens that --llm would use, and exit.")
    ] = False


@dataclass(frozen=True, kw_only=True)
class LLMClientArguments(ArgumentGroup):
    """Language model client"""

    llm_workers: Annotated[
        Annotated[int, Meta(ge=1, le=256)], describe_option("Set the number of concurrent requests, from 1 to 256.")
    ] = 4
    llm_tokens: Annotated[
        PositiveInt | None,
        describe_option("Limit each reply to N tokens. By default, the limit is chosen from a probe request."),
    ] = None
    llm_timeout: Annotated[
        PositiveFloat, describe_option("Set the timeout per request, in seconds.", metavar="SECONDS")
    ] = 120.0


@dataclass(frozen=True, kw_only=True)
class MatchingArguments(ArgumentGroup):
    """Matching"""

    one_to_one: Annotated[bool, describe_option("Use each item of RIGHT at most once.")] = False
    threshold: Annotated[
        Annotated[float, Meta(ge=-1, le=1)] | None,
        describe_option("Report no match for an item whose best score is below this value."),
    ] = None
    target_precision: Annotated[
        Fraction, describe_option("Calibrate the threshold so that the --pairs reach this precision.")
    ] = 0.9


# The configs below have no unresolved settings. They are created once, before training starts.


@dataclass(frozen=True, kw_only=True)
class TrainerConfig(OptimizerArguments):
    method: Method
    lr: float
    batch_size: int
    memory_tokens: int
    seed: int
    bfloat16_steps: bool = False


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(SamplingArguments):
    loss: Loss
    negatives: int
    stand_in_titles: float

    @property
    def ranks_documents(self) -> bool:
        """Whether the loss ranks several documents per query, rather than comparing the scores of pairs."""
        return self.loss in ("contrastive", "listwise")


@dataclass(frozen=True, kw_only=True)
class FitConfig(TrainerConfig, SamplingConfig, ModelSelectionArguments):
    epochs: float
    query_epochs: float
    role_prompts: bool
    select: str
    validation_pool: int


@dataclass(frozen=True, kw_only=True)
class ConversionStageConfig:
    """The training budget and learning rate of one conversion stage."""

    steps: int
    batch_size: int
    tokens: int
    lr: float
