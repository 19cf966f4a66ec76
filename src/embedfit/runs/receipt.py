"""`receipt.json`: the inputs, settings and output hashes of a run.

A receipt contains no secret, user name or absolute path.
"""

import hashlib
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import msgspec

import embedfit
from embedfit.config.arguments import Boundaries, EncoderArguments, LongTextStrategy, Precision, Role, Storage
from embedfit.encoding.encoder import Encoder
from embedfit.metrics.results import LengthStatistics, SyntheticLabels
from embedfit.utils.files import hash_file, to_portable_path
from embedfit.utils.migrations import migrate_receipt_1
from embedfit.utils.process import ProcessGroup
from embedfit.utils.serialization import read_versioned_json, to_json, write_json

FORMAT = 2
RECEIPT_FILE = "receipt.json"
RECIPE_FILE = "recipe.toml"
RUN_STATE_FILE = "checkpoint/run.json"

_LIBRARIES = "accelerate bm25s numpy onnxruntime peft pystemmer safetensors scipy tokenizers torch transformers"
PROTOCOL_RULES = {
    "text": "A document is its title, one space and its text, stripped.",
    "exclusions": "A query never retrieves itself or, among paraphrases, its unlabelled equivalents. "
    "A judged answer is never excluded.",
    "missing": "A judged query with no results counts as 0. An answer that the corpus lacks stays in the denominator.",
    "scores": "Scores are compared as float32, and ties are broken before the cut.",
    "intervals": "95% percentile bootstrap over clusters of queries, 20,000 resamples, paired for a difference. "
    "p by sign flips, with Holm's adjustment over the systems that meet one baseline.",
}
LIMITATIONS = (
    "How these systems do on other data, or on queries unlike these.",
    "How much another seed would change a trained model: the intervals cover the choice of test queries only.",
    "That the judgments are complete: a right answer that nobody labelled counts as wrong.",
    "That a pretrained model never met these texts in its own training.",
    "Who made this run: hashes show that files are unchanged, but they are no signature.",
)


class Phase(msgspec.Struct, frozen=True):
    """The start time and duration of one phase of a run."""

    name: str
    started: str
    seconds: float


class Source(msgspec.Struct, frozen=True):
    """The location of an input, relative to the run directory and to the command's working directory."""

    from_run: str
    from_command: str
    remote: bool = False

    @classmethod
    def from_value(cls, value: object, run_path: Path) -> Self:
        if not isinstance(value, str | os.PathLike):
            return cls("<python>", "<python>")
        if not Path(value).expanduser().exists():
            return cls(str(value), str(value), remote=True)
        return cls(to_portable_path(value, run_path), to_portable_path(value, "."))


class ModelRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The model of one system, and its encoder settings."""

    source: Source
    revision: str | None
    files: dict[str, str]
    """The SHA-256 of each model file. Empty for the model that the run saved, whose hashes are in `Receipt.outputs`."""
    prompts: dict[Role, str]
    pooling: tuple[str, ...]
    pool_prompt: bool
    long: LongTextStrategy
    chunk_tokens: int | None
    boundaries: Boundaries
    max_seq_length: int = msgspec.field(name="window")
    max_position_embeddings: int = msgspec.field(name="context")
    device: str
    precision: Precision
    token_ids_sha256: str | None
    spans_sha256: str | None
    plain_usage: bool = True
    """The default is for receipts of release 0.1.0, which ignored a model's usage settings."""

    @classmethod
    def from_encoder(
        cls, encoder: Encoder, run_path: Path, lengths: LengthStatistics | None, *, is_run_output: bool
    ) -> Self:
        """Describe `encoder`. If `is_run_output` is true, it uses the model that the run saved in `model/`."""
        model_files = encoder.backend.model_files
        strategy = encoder.strategy
        from_run = model_files.get_reference(partial(to_portable_path, start=run_path))
        from_command = model_files.get_reference(partial(to_portable_path, start="."))
        is_remote = model_files.revision is not None and "+" not in from_run
        return cls(
            source=Source("model", "model") if is_run_output else Source(from_run, from_command, is_remote),
            revision=None if is_run_output else model_files.revision,
            files={} if is_run_output else model_files.hashes,
            prompts=encoder.prompts,
            pooling=model_files.config.pooling,
            pool_prompt=encoder.backend.tokenizer.pool_prompt,
            long=strategy.long,
            chunk_tokens=strategy.chunk_tokens,
            boundaries=strategy.boundaries,
            max_seq_length=strategy.max_seq_length,
            max_position_embeddings=strategy.max_position_embeddings,
            device=encoder.backend.device,
            precision=encoder.backend.precision,
            plain_usage=encoder.plain_usage,
            token_ids_sha256=lengths.token_ids_sha256 if lengths else None,
            spans_sha256=lengths.spans_sha256 if lengths else None,
        )

    def to_encoder_arguments(self, device: str | None) -> EncoderArguments:
        """Return the arguments that load the model with the recorded settings."""
        prompts = {f"{role}_prompt": prompt for role, prompt in self.prompts.items()}
        return EncoderArguments.from_object(self, **prompts, device=device, deterministic=False)


class SystemRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The models and the pipeline of one system, from which `verify --rerun` rebuilds it."""

    model: str | None = None
    """The query encoder's name. None for BM25."""
    document_model: str | None = None
    """The document encoder's name, if it differs."""
    hybrid: bool = False
    """Whether the system is the hybrid of the model's run."""
    fuse: bool = False
    dimensions: int | None = None
    storage: Storage | None = None
    """Set for the systems of `evaluate --sizes`."""
    dense_classifier: bool = False
    """Whether any routing classifier had dense weights, whatever its size."""


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    command: list[str]
    settings: dict[str, Any]
    started: str
    phases: list[Phase]
    sources: dict[str, Source]
    inputs: dict[str, str]
    """The SHA-256 of each input file."""
    fingerprints: dict[str, str] = msgspec.field(name="data")
    """The fingerprint of each split's parsed content."""
    credit: str | None
    models: dict[str, ModelRecord]
    """The keys are the file stems in `rankings/`."""
    systems: dict[str, SystemRecord] | None
    """The keys are system names. A system that cannot be rerun has no record. None in a receipt of release 0.1.0."""
    counts: dict[str, int]
    protocol: dict[str, Any]
    environment: dict[str, Any]
    synthetic_labels: SyntheticLabels | None = msgspec.field(default=None, name="model_labelled")
    limitations: tuple[str, ...] = msgspec.field(default=LIMITATIONS, name="not_shown")
    outputs: dict[str, str] = {}
    """The SHA-256 of each file in the run directory."""
    sha256: str = ""
    """The checksum: the hash of the receipt with this field empty. This must remain the last field."""

    def get_systems(self, file_stems: Mapping[str, str]) -> dict[str, SystemRecord]:
        """Return `systems`, or else a record for each system that is one of `models`."""
        if self.systems is not None:
            return self.systems
        return {name: SystemRecord(model=name) for name, stem in file_stems.items() if stem in self.models}


def read_receipt(run_path: Path) -> Receipt:
    return read_versioned_json(run_path / RECEIPT_FILE, Receipt, [migrate_receipt_1])


def write_receipt(run_path: Path, receipt: Receipt) -> None:
    """Add the hashes of the run's files and the checksum, and write the receipt. This marks the run as finished."""
    file_digests = {name: hash_file(path) for name, path in iter_run_files(run_path)}
    receipt = msgspec.structs.replace(receipt, outputs=file_digests, sha256="")
    write_json(run_path / RECEIPT_FILE, msgspec.structs.replace(receipt, sha256=_hash_json(receipt)))


def has_valid_checksum(run_path: Path, receipt: Receipt) -> bool:
    """Check `receipt.sha256` against the stored bytes. Serializing `receipt` would add the fields of later releases."""
    prefix, _, suffix = (run_path / RECEIPT_FILE).read_bytes().rpartition(f'"{receipt.sha256}"'.encode())
    return suffix == b"\n}\n" and hashlib.sha256(prefix + b'""\n}').hexdigest() == receipt.sha256


def iter_run_files(run_path: Path) -> Iterator[tuple[str, Path]]:
    """Yield the relative name and the path of each file that a receipt covers.

    `logs/` is excluded because the tracker owns it, and `checkpoint/` because only `run.json` outlasts the run.
    """
    for path in sorted(run_path.rglob("*")):
        name = path.relative_to(run_path).as_posix()
        if path.is_file() and (name == RUN_STATE_FILE or not name.startswith((RECEIPT_FILE, "logs/", "checkpoint/"))):
            yield name, path


def hash_source_code() -> str:
    """Return one hash of all of embedfit's Python files."""
    root = Path(embedfit.__file__).parent
    return _hash_json({path.relative_to(root).as_posix(): hash_file(path) for path in sorted(root.rglob("*.py"))})


def describe_environment(processes: ProcessGroup) -> dict[str, Any]:
    """Return the library versions, the platform, and the numbers of threads and processes."""
    installed = {package.name.lower(): package.version for package in metadata.distributions() if package.name}
    versions = {name: installed[name] for name in ["embedfit", *_LIBRARIES.split()] if name in installed}
    versions["python"] = platform.python_version()
    torch = sys.modules.get("torch")
    return {
        "versions": versions,
        "versions_sha256": _hash_json(versions),
        "code_sha256": hash_source_code(),
        "machine": f"{platform.system()} {platform.machine()}",
        "threads": torch.get_num_threads() if torch else os.cpu_count(),
        "processes": processes.size,
        "launch": processes.launch_type,
    }


def _hash_json(value: object) -> str:
    return hashlib.sha256(to_json(value).encode()).hexdigest()
