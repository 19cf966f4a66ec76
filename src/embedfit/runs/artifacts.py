"""The outputs of a finished run: its rankings, results, report and receipt, and the upload of its model.

Every figure in `results.json` can be recomputed from `qrels.tsv` and `rankings/`.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

import embedfit
from embedfit.config.arguments import RuntimeArguments, TieBreaking
from embedfit.data_audit.findings import Audit
from embedfit.encoding.encoder import Encoder
from embedfit.evaluation.evaluator import Evaluator
from embedfit.metrics.assessment import GroundTruth, SystemOutput, build_per_query_rows
from embedfit.metrics.measures import Qrels
from embedfit.metrics.ranking import escape_trec_id, format_qrels, format_run, read_run
from embedfit.metrics.results import LengthStatistics, Results
from embedfit.report.html import Provenance, write_report
from embedfit.runs.directory import RunDirectory, RunRequest
from embedfit.runs.receipt import (
    PROTOCOL_RULES,
    ModelRecord,
    Receipt,
    SystemRecord,
    describe_environment,
    write_receipt,
)
from embedfit.utils.console import is_main_process, logger
from embedfit.utils.errors import EmbedfitError, InputError, ResourceError, require_extra, summarize_error
from embedfit.utils.files import write_csv, write_lines
from embedfit.utils.serialization import read_versioned_json, write_json

FORMAT = 1
_QUERIES_FILE = "rankings/queries.json"
_MAX_STEM_LENGTH = 100
_MAX_LISTED_CLASS_SIZE = 1000


class _QueryMetadata(msgspec.Struct, kw_only=True):
    """`rankings/queries.json`: the ground truth that the format of `qrels.tsv` cannot represent."""

    format: int = FORMAT
    query_ids: list[str] = msgspec.field(name="ids")
    groups: dict[str, list[str]]
    slices: dict[str, list[str]]
    classes: dict[str, int]
    pairs: list[tuple[str, str, float]]
    document_count: int | None = msgspec.field(name="documents")
    file_stems: dict[str, str] = msgspec.field(name="files")
    """The stem of each system's files, by system name."""
    class_names: list[str] = msgspec.field(default_factory=list, name="routes")
    """Empty unless the task is `route`."""


class _SystemMetadata(msgspec.Struct, kw_only=True):
    """`rankings/<system>.json`: the fields of a `SystemOutput` that a TREC file cannot represent."""

    format: int = FORMAT
    masses: dict[str, tuple[float, float]] | None = None
    similarities: list[float] | None = None
    lengths: LengthStatistics | None = None
    out_of_scope: list[float] | None = None
    threshold: float | None = None


@dataclass(frozen=True, kw_only=True)
class RunOutcome:
    """Everything that `publish_run` writes."""

    results: Results
    audit: Audit | None = None
    evaluator: Evaluator | None = None
    outputs: Sequence[SystemOutput] = ()
    systems: dict[str, SystemRecord] = field(default_factory=dict)
    input_encoders: dict[str, Encoder] = field(default_factory=dict)
    """The encoders of the input models, by the names in `systems`."""
    output_encoders: dict[str, Encoder] = field(default_factory=dict)
    """The encoders of the model that the run saved, by the names in `systems`."""


def publish_run(run: RunDirectory, request: RunRequest, outcome: RunOutcome) -> None:
    """Write the results, the report and, last, the receipt that marks the run as finished."""
    if run.processes.is_main:
        receipt = _build_receipt(run, request, outcome)
        _write_results(run.path, outcome, _build_provenance(receipt))
        write_receipt(run.path, receipt)
        run.clear_checkpoint()


def _write_results(run_path: Path, outcome: RunOutcome, provenance: Provenance) -> None:
    results = outcome.results
    evaluator = outcome.evaluator
    write_json(run_path / "results.json", results)
    if outcome.audit is not None:
        write_json(run_path / "audit.json", outcome.audit)
    dataset = None
    if evaluator is not None:
        dataset = evaluator.dataset
        save_rankings(run_path, evaluator.ground_truth, outcome.outputs)
        write_csv(run_path / "per-query.csv", build_per_query_rows(results, evaluator.ground_truth, dataset.queries))
    write_report(run_path, results, outcome.audit, dataset, outcome.outputs, provenance)


def _build_provenance(receipt: Receipt) -> Provenance:
    input_models = [record for record in receipt.models.values() if record.files]
    return Provenance(
        command=shlex.join(receipt.command),
        models={record.source.from_command: record.revision for record in input_models},
        data={
            role: source.from_command if source.remote else Path(source.from_command).name or "."
            for role, source in receipt.sources.items()
            if role != "model"
        },
        credit=receipt.credit,
        started=receipt.started,
        version=embedfit.__version__,
    )


def _build_receipt(run: RunDirectory, request: RunRequest, outcome: RunOutcome) -> Receipt:
    results = outcome.results
    counts = {"queries": results.queries, "documents": results.documents or 0}
    if outcome.audit is not None:
        counts |= {f"{name}_pairs": split.pairs for name, split in outcome.audit.splits.items()}
    length_statistics = {output.name: output.lengths for output in outcome.outputs}
    encoders = outcome.input_encoders | outcome.output_encoders
    file_stems = assign_file_stems(list({**length_statistics, **encoders}))
    model_records = {
        file_stems[name]: ModelRecord.from_encoder(
            encoder, run.path, length_statistics.get(name), is_run_output=name in outcome.output_encoders
        )
        for name, encoder in encoders.items()
    }
    return Receipt(
        command=request.build_command(run.path, run.state.resolved),
        settings=run.state.resolved,
        started=run.state.started,
        phases=run.state.phases,
        sources=request.get_sources(run.path),
        inputs=request.inputs.files,
        fingerprints=request.inputs.fingerprints,
        credit=request.options.credit,
        models=model_records,
        systems=outcome.systems,
        counts=counts,
        protocol={
            **PROTOCOL_RULES,
            "split": request.scored_split,
            "ties": results.protocol.ties,
            "gain": results.protocol.gain,
        },
        environment=describe_environment(run.processes),
        synthetic_labels=results.model_labelled,
    )


def assign_file_stems(names: Sequence[str]) -> dict[str, str]:
    """Return a unique file stem for each system name. An absolute path is reduced to its last component."""
    file_stems: dict[str, str] = {}
    for name in names:
        short_name = Path(name).name if Path(name).is_absolute() else name
        stem = re.sub(r"[^\w.-]+", "_", short_name).strip("._")[-_MAX_STEM_LENGTH:] or "system"
        while stem.lower() in {*map(str.lower, file_stems.values()), "queries"}:
            stem += "_"
        file_stems[name] = stem
    return file_stems


def save_rankings(run_path: Path, truth: GroundTruth, outputs: Sequence[SystemOutput]) -> None:
    """Write `qrels.tsv` and `rankings/`."""
    file_stems = assign_file_stems([output.name for output in outputs])
    for output, stem in zip(outputs, file_stems.values(), strict=True):
        write_lines(run_path / "rankings" / f"{stem}.trec", format_run(output.ranking, stem))
        system_metadata = _SystemMetadata(
            masses=output.masses,
            similarities=output.similarities,
            lengths=output.lengths,
            out_of_scope=output.out_of_scope,
            threshold=output.threshold,
        )
        if system_metadata != _SystemMetadata():
            write_json(run_path / "rankings" / f"{stem}.json", system_metadata)
    write_lines(run_path / "qrels.tsv", format_qrels(_expand_classes(truth.qrels)))
    query_metadata = _QueryMetadata(
        query_ids=list(truth.qrels.grades),
        groups=_anonymize_groups(truth.groups),
        slices=truth.slices,
        classes=truth.qrels.classes,
        pairs=truth.pairs,
        document_count=truth.documents,
        file_stems=file_stems,
        class_names=_list_class_names(truth, outputs) if truth.is_routing else [],
    )
    write_json(run_path / _QUERIES_FILE, query_metadata)


def load_rankings(run_path: Path, ties: TieBreaking) -> tuple[GroundTruth, dict[str, SystemOutput]]:
    """Read what `save_rankings` wrote. Return the ground truth, and the outputs by system name."""
    metadata = read_versioned_json(run_path / _QUERIES_FILE, _QueryMetadata)
    unescaped_ids = {
        escape_trec_id(text_id): text_id for text_id in [*metadata.query_ids, *metadata.classes, *metadata.class_names]
    }
    grades: dict[str, dict[str, float]] = {query_id: {} for query_id in metadata.query_ids}
    # An id may contain quotes or commas, so the lines are split on tabs rather than parsed as CSV.
    for line in (run_path / "qrels.tsv").read_text("utf-8").splitlines()[1:]:
        query_id, document_id, grade = line.split("\t")
        query_grades = grades.setdefault(unescaped_ids.get(query_id, query_id), {})
        query_grades[unescaped_ids.get(document_id, document_id)] = float(grade)
    truth = GroundTruth(
        Qrels(grades, metadata.classes),
        metadata.groups,
        metadata.slices,
        metadata.pairs,
        metadata.document_count,
        bool(metadata.class_names),
    )
    outputs = {}
    for name, stem in metadata.file_stems.items():
        ranking_path = run_path / "rankings" / f"{Path(stem).name}.trec"
        ranking = read_run(ranking_path, ties).rename_ids(unescaped_ids)
        metadata_path = ranking_path.with_suffix(".json")
        stored = read_versioned_json(metadata_path, _SystemMetadata) if metadata_path.exists() else _SystemMetadata()
        outputs[name] = SystemOutput(
            name,
            ranking,
            masses=stored.masses,
            similarities=stored.similarities,
            lengths=stored.lengths,
            out_of_scope=stored.out_of_scope,
            threshold=stored.threshold,
        )
    return truth, outputs


def _list_class_names(truth: GroundTruth, outputs: Sequence[SystemOutput]) -> list[str]:
    true_classes = {name for grades in truth.qrels.grades.values() for name in grades}
    return sorted({*true_classes, *outputs[0].ranking.documents})


def _anonymize_groups(groups: dict[str, list[str]]) -> dict[str, list[str]]:
    """Replace group names, which may identify customers, with numbers. Scoring needs only the membership."""
    numbers: dict[str, str] = {}
    return {
        query_id: [numbers.setdefault(name, str(len(numbers))) for name in names] for query_id, names in groups.items()
    }


def _expand_classes(qrels: Qrels) -> Iterator[tuple[str, str, float]]:
    """Yield (query id, document id, grade), with the members of a query's class as positives, for other TREC tools.

    The output is quadratic in the class size, so a class above `_MAX_LISTED_CLASS_SIZE` lists only two members.
    """
    members_by_class = defaultdict(list)
    for text_id, class_id in qrels.classes.items():
        members_by_class[class_id].append(text_id)
    for query_id, grades in qrels.grades.items():
        members = members_by_class[qrels.classes[query_id]] if query_id in qrels.classes else []
        class_grades = dict.fromkeys(members if len(members) <= _MAX_LISTED_CLASS_SIZE else members[:2], 1.0)
        class_grades.pop(query_id, None)
        for document_id, grade in (grades | class_grades).items():
            yield query_id, document_id, grade


def check_services(runtime: RuntimeArguments) -> None:
    """Raise an error before training if `log_to` or `push_to_hub` would fail, or would publish without `public`."""
    if runtime.log_to:
        require_extra(runtime.log_to, runtime.log_to)
    if runtime.push_to_hub:
        _check_hub_access(runtime.push_to_hub, allow_public=runtime.public)


def _check_hub_access(name: str, *, allow_public: bool) -> None:
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.utils._validators import validate_repo_id

    if not get_token():
        raise InputError("--push-to-hub needs a login. Run `hf auth login`, or set HF_TOKEN.")
    summary = f"Cannot push to {name}"
    with _wrap_hub_errors(InputError, summary, "Check the name in --push-to-hub."):
        validate_repo_id(name)
    with _wrap_hub_errors(ResourceError, summary, "Check the name, and log in again with `hf auth login`."):
        api = HfApi()
        account = api.whoami()
        owner, _, repository = name.rpartition("/")
        writable_owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise InputError("The Hub token is read-only, but --push-to-hub needs write access.")
        if owner and owner.lower() not in map(str.lower, writable_owners):
            raise InputError(f"The Hub account cannot write to {owner}. It can write to: {', '.join(writable_owners)}.")
        repo_id = f"{owner or account['name']}/{repository}"
        if not allow_public and api.repo_exists(repo_id) and api.model_info(repo_id).private is False:
            raise InputError(f"{repo_id} exists and is public. Pass --public to upload there, or choose a new name.")


def upload_model(run_path: Path, runtime: RuntimeArguments) -> None:
    """Upload `model/`, and no other file of the run, if `push_to_hub` is set. The Hub client handles the token."""
    if not (runtime.push_to_hub and is_main_process()):
        return
    from huggingface_hub import HfApi

    model_path = run_path / "model"
    summary = f"The model is saved in {model_path}, but its upload failed"
    with _wrap_hub_errors(ResourceError, summary, "Run the same command to try again."):
        api = HfApi()
        repo_id = api.create_repo(runtime.push_to_hub, private=not runtime.public, exist_ok=True).repo_id
        api.upload_folder(repo_id=repo_id, folder_path=model_path, commit_message="Upload the fitted model")
    logger.info(f"Uploaded the model to {repo_id}.")


@contextmanager
def _wrap_hub_errors(error_type: type[EmbedfitError], summary: str, remedy: str) -> Iterator[None]:
    """Convert any error of the Hub client to `error_type`, and redact the token in its message."""
    from huggingface_hub import get_token

    try:
        yield
    except EmbedfitError:
        raise
    except Exception as error:  # The Hub client raises errors of many unrelated types.
        cause = summarize_error(error).replace(get_token() or "***", "***")
        raise error_type(f"{summary}: {cause} {remedy}") from None
