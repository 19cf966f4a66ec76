"""The run directory, and the request that identifies a run.

A directory belongs to one run. `RunDirectory` locks it, caches the result of each phase so that the run can resume,
and rejects a request whose data, models or settings differ from the stored ones.
"""

import hashlib
import io
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import filelock
import msgspec
import numpy as np

from embedfit.config.arguments import RuntimeArguments
from embedfit.config.options import ConvertOptions, DataSource, EvaluateOptions, FitOptions
from embedfit.config.parsing import get_explicit_options, get_setting_fields, serialize_recipe, to_list
from embedfit.data.loading import is_path
from embedfit.data.sources import iter_files
from embedfit.data.types import RawSplit, compute_fingerprints
from embedfit.data_audit.cleaning import AuditedDataset
from embedfit.data_audit.findings import Audit, SplitAudit
from embedfit.encoding.encoder import EmbeddingCache
from embedfit.metrics.results import Results
from embedfit.models.files import ModelFiles
from embedfit.runs.datasets import load_test_split
from embedfit.runs.receipt import RECEIPT_FILE, RECIPE_FILE, RUN_STATE_FILE, Phase, Source
from embedfit.utils.console import is_main_process, logger, truncate_text
from embedfit.utils.errors import InputError, ResourceError
from embedfit.utils.files import (
    PARTIAL_SUFFIX,
    PathLike,
    hash_file,
    remove_path,
    require_empty_directory,
    to_portable_path,
    write_atomically,
    write_lines,
)
from embedfit.utils.migrations import migrate_run_state_1, migrate_run_state_2
from embedfit.utils.process import ProcessGroup, RunPaused, pause_on_signal
from embedfit.utils.serialization import Json, read_versioned_json, write_json

RunOptions = FitOptions | ConvertOptions | EvaluateOptions

FORMAT = 3
DATA_ROLES = ("data", "validation", "test", "corpus", "queries")
"""The options that name a data source."""

_MIGRATIONS = [migrate_run_state_1, migrate_run_state_2]
_LOCK_FILE = "checkpoint/lock"
_COMMAND_NAMES = {FitOptions: "fit", ConvertOptions: "convert", EvaluateOptions: "evaluate"}
_SOURCE_FLAGS = ("validation", "test", "corpus", "queries", "reranker")
_HARDWARE_SETTINGS = ("device", "memory_tokens", "bfloat16_steps")
_MAX_REPORTED_CHANGES = 4


class InputRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Hashes of the data that a run read."""

    files: dict[str, str]
    """The SHA-256 of each file, by its path relative to the run directory."""
    fingerprints: dict[str, str]
    """The fingerprint of each split's parsed content."""
    source_digests: dict[str, str] | None = None
    """The result of `hash_sources`."""

    @classmethod
    def from_splits(
        cls,
        raw_splits: Mapping[str, RawSplit],
        files: Mapping[Path, str],
        run_path: Path,
        source_digests: dict[str, str] | None = None,
    ) -> Self:
        return cls(
            files={to_portable_path(path, run_path): digest for path, digest in files.items()},
            fingerprints=compute_fingerprints(raw_splits),
            source_digests=source_digests,
        )


def hash_sources(options: FitOptions) -> dict[str, str] | None:
    """Hash the bytes of each data source without parsing it. Return None unless all are local files or directories."""
    digests = {}
    for role in DATA_ROLES:
        if (source := getattr(options, role)) is None:
            continue
        if not is_path(source):
            return None
        path = Path(source).expanduser()
        try:
            files = dict(iter_files(path)) if path.is_dir() else {"".join(path.suffixes): path}
            if not all(file.is_file() for file in files.values()):
                return None
            file_digests = {name: hash_file(Path(str(file))) for name, file in files.items()}
        except OSError:  # `DataReader` reports the error.
            return None
        digests[role] = hashlib.sha256(msgspec.json.encode(file_digests)).hexdigest()
    return digests


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """A call of `fit`, `convert` or `evaluate`, with the hashes of its inputs."""

    options: RunOptions
    inputs: InputRecord
    identity_fields: Json
    """The values that identify the run in addition to its settings. A key that starts with "the " holds hashes."""
    scored_split: str = "test"

    @property
    def command_name(self) -> str:
        return _COMMAND_NAMES[type(self.options)]

    def build_identity(self) -> Json:
        """Return the values that must be equal for two requests to be the same run, as `run.json` stores them."""
        ignored_names = ["device", *get_setting_fields(RuntimeArguments)]  # These do not affect the result.
        settings = {
            name: value
            for name in get_setting_fields(type(self.options))
            if name not in ignored_names and (value := getattr(self.options, name)) is not None
        }
        encoded = msgspec.json.encode({"command": self.command_name, **self.identity_fields, **settings})
        identity: Json = msgspec.json.decode(encoded)
        return identity

    def find_default_settings(self) -> set[str]:
        """Return the names of the settings that the caller did not pass."""
        return get_setting_fields(type(self.options)).keys() - get_explicit_options(self.options).keys()

    def get_positional_arguments(self) -> dict[str, DataSource]:
        if isinstance(self.options, ConvertOptions):
            return {"model": self.options.model, "text": self.options.text}
        return {"data": self.options.data}

    def get_sources(self, run_path: Path) -> dict[str, Source]:
        """Return the location of each input, by option name."""
        values = self.get_positional_arguments() | {name: getattr(self.options, name, None) for name in _SOURCE_FLAGS}
        return {name: Source.from_value(value, run_path) for name, value in values.items() if value is not None}

    def build_command(self, run_path: Path, resolved_settings: Json) -> list[str]:
        """Return the command line that repeats the run when it is executed in `run_path`.

        The command loads the run's recipe, which holds the defaults of that time and the values that no flag can
        express. It omits `--time`, because the recipe has the resulting number of epochs.
        """
        values = {
            name: value
            for name, value in get_explicit_options(self.options).items()
            if name not in get_setting_fields(RuntimeArguments)
        }
        values["model"] = resolved_settings["model"]
        values["revision"] = resolved_settings.get("revision")
        values["credit"] = self.options.credit
        values |= {name: source.from_run for name, source in self.get_sources(run_path).items()}
        values |= {"recipe": RECIPE_FILE, "out": None, "time": None}
        command = ["embedfit", self.command_name, *(values.pop(name) for name in self.get_positional_arguments())]
        for name, value in values.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                command.append(f"--{flag}" if value else f"--no-{flag}")
            elif value is not None:
                for item in to_list(value):
                    command += [f"--{flag}", str(item)]
        return [*command, "--out", "."]


class RunState(msgspec.Struct, kw_only=True):
    """`checkpoint/run.json`: the identity and the progress of a run."""

    format: int = FORMAT
    identity: dict[str, Any]
    """The result of `RunRequest.build_identity`."""
    resolved: dict[str, Any] = {}
    """Every setting, with the defaults and automatic choices from the start of the run."""
    started: str
    phases: list[Phase] = []
    outdated_phases: list[str] = []
    """Phases whose cached results came from an earlier release's algorithm, and must be recomputed."""
    inputs: InputRecord | None = None
    model_scores: list[tuple[str, float]] = msgspec.field(default_factory=list, name="race")
    """The name and validation score of each base model, in argument order. Empty if there is only one."""


class RunDirectory:
    """The output directory of one run. The constructor only validates it: nothing is written before `claim`."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.processes = ProcessGroup()
        self.checkpoint_directory = self.path / "checkpoint"
        self._state_path = self.path / RUN_STATE_FILE
        self._lock_path = self.path / _LOCK_FILE
        if not self._state_path.exists() and not self._has_only_startup_files():
            require_empty_directory(self.path)
        if is_main_process() and self._lock_path.exists():
            with self._acquire_lock():  # Fail before any work is done.
                pass
        self.state = RunState(identity={}, started=_get_timestamp())

    @property
    def is_finished(self) -> bool:
        return (self.path / RECEIPT_FILE).exists()

    @property
    def embedding_cache(self) -> EmbeddingCache:
        """The run's embedding cache, from which a partly encoded corpus resumes."""
        return EmbeddingCache(self.checkpoint_directory / f"vectors-{self.processes.rank}.sqlite")

    def find_inputs(self, source_digests: dict[str, str] | None) -> InputRecord | None:
        """Return the stored hashes of the run's data if `source_digests` equal the stored digests."""
        inputs = self._read_state().inputs if self._state_path.exists() else None
        return inputs if inputs and source_digests and inputs.source_digests == source_digests else None

    def check_identity(self, request: RunRequest, pending: Collection[str] = ()) -> None:
        """Load the stored state, or record the identity of a new run. Raise `InputError` if the identities differ.

        `pending` lists the keys of `request.facts` that are not computed yet, and are therefore not compared.
        """
        identity = request.build_identity()
        self.state.identity = identity
        if not self._state_path.exists():
            return
        self.state = self._read_state()
        # A setting that a later release added is not a change, as long as it has its default value.
        ignored_names = {*pending, *(request.find_default_settings() - self.state.identity.keys())}
        changes = []
        for name in self.state.identity | identity:
            old_value = self.state.identity.get(name)
            new_value = identity.get(name)
            equals_resolved_value = name in self.state.resolved and new_value == self.state.resolved[name]
            if new_value != old_value and name not in ignored_names and not equals_resolved_value:
                changes.append(_describe_change(name, old_value, new_value, request.inputs))
        if changes:
            raise InputError(
                f"{self.path} contains a different run, which is never overwritten: "
                f"{'; '.join(changes[:_MAX_REPORTED_CHANGES])}. Undo the change to resume it, or choose another --out."
            )

    def check_splits(self, audited: AuditedDataset) -> None:
        """Raise `InputError` if an unfinished run without a snapshot was started on other splits than `audited`."""
        if self.is_finished or not (self.path / "audit.json").exists():
            return
        stored_splits = read_versioned_json(self.path / "audit.json", Audit).splits
        stored_test = load_test_split(self.path)
        for name, split in audited.audit.splits.items():
            has_other_sizes = _get_sizes(stored_splits[name]) != _get_sizes(split)
            has_other_queries = name == "test" and stored_test and stored_test.queries != audited.splits[name].queries
            if has_other_sizes or has_other_queries:
                raise InputError(
                    f"{self.path} cannot be resumed: its {name} split (see audit.json) differs from the one "
                    "that this release derives from the data. Resume it with the release that started it, or choose "
                    "another --out."
                )

    def restore_options[Options: (FitOptions, ConvertOptions)](self, options: Options) -> Options:
        """Return `options` with the settings that the run resolved at its start. Explicit hardware settings win."""
        setting_names = get_setting_fields(type(options))
        resolved = {name: value for name, value in self.state.resolved.items() if name in setting_names}
        overrides = {name: value for name, value in get_explicit_options(options).items() if name in _HARDWARE_SETTINGS}
        return replace(options, **resolved | overrides)

    def load_results(self) -> Results | None:
        """Return the stored results, or None if the run is unfinished."""
        if not self.is_finished:
            return None
        logger.info(f"The run in {self.path} is already finished.")
        if is_main_process():
            self.clear_checkpoint()
        return read_versioned_json(self.path / "results.json", Results)

    def format_model_name(self, model: ModelFiles) -> str:
        """Return the model's name for the run's recipe, with paths relative to the run directory."""
        return model.get_reference(partial(to_portable_path, start=self.path))

    @contextmanager
    def claim(self, request: RunRequest, resolved_settings: Json, processes: ProcessGroup) -> Iterator[None]:
        """Lock the directory, write the state and the recipe, and let signals pause the run.

        A pause by `stop_after_epoch` exits the block normally. A pause by a signal raises `RunPaused`.
        """
        self.processes = processes
        processes.barrier()  # Every process must have validated the directory before it changes.
        with ExitStack() as stack:
            if processes.is_main:
                self.checkpoint_directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(self._acquire_lock())
                self.check_identity(request)  # Another run may have written the directory before the lock was acquired.
                for partial_path in list(self.path.rglob(f".*{PARTIAL_SUFFIX}")):
                    remove_path(partial_path)
            self.state.resolved = resolved_settings
            self.state.inputs = request.inputs
            outdated_phases = self.state.outdated_phases
            self.state.outdated_phases = []
            if processes.is_main:
                for name in outdated_phases:
                    remove_path(self._get_phase_path(name))
                write_json(self._state_path, self.state)
                write_lines(self.path / RECIPE_FILE, serialize_recipe(resolved_settings).splitlines())
            processes.barrier()  # Wait until the main process has written the files.
            if not all(processes.all_gather(self._state_path.exists())):
                raise InputError(f"Every machine must have access to {self.path}. Put --out on a shared file system.")
            try:
                with pause_on_signal():
                    yield
            except RunPaused as pause:
                if pause.signal:
                    raise
                logger.info(str(pause))
        if processes.is_main:
            remove_path(self._lock_path)

    @contextmanager
    def record_phase(self, name: str) -> Iterator[None]:
        """Add the start time and the duration of the block to the stored state."""
        timestamp = _get_timestamp()
        start_time = time.perf_counter()
        yield
        self.state.phases.append(Phase(name, timestamp, round(time.perf_counter() - start_time, 2)))
        if self.processes.is_main:
            write_json(self._state_path, self.state)

    def run_cached_phase[T](self, name: str, result_type: type[T], compute: Callable[[], T]) -> T:
        """Return the cached result of the phase `name`, or call `compute` and cache its result."""
        path = self._get_phase_path(name)
        cached_result = _read_phase_result(path, result_type)
        if all(self.processes.all_gather(cached_result is not None)):
            return cast(T, cached_result)
        with self.record_phase(name):
            result = compute()
            if self.processes.is_main:
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(msgspec.msgpack.encode(result, enc_hook=_serialize_array))
        return result

    def clear_checkpoint(self) -> None:
        """Delete the files that are needed only for resuming."""
        for path in self.checkpoint_directory.iterdir():
            if path not in (self._state_path, self._lock_path):
                remove_path(path)

    def _has_only_startup_files(self) -> bool:
        """Return whether the directory has only what `claim` creates before it writes the state file."""
        startup_paths = {
            self.checkpoint_directory,
            self._lock_path,
            self.checkpoint_directory / f".run.json{PARTIAL_SUFFIX}",
        }
        return self.path.is_dir() and startup_paths.issuperset(self.path.rglob("*"))

    def _acquire_lock(self) -> AbstractContextManager[object]:
        try:
            return filelock.FileLock(self._lock_path).acquire(timeout=0)
        except filelock.Timeout:
            raise ResourceError(f"{self.path} is in use by another process. Choose another --out.") from None

    def _read_state(self) -> RunState:
        return read_versioned_json(self._state_path, RunState, _MIGRATIONS)

    def _get_phase_path(self, name: str) -> Path:
        return self.checkpoint_directory / f"{name}.msgpack"


def _get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _get_sizes(split: SplitAudit) -> tuple[int, int, int]:
    return split.pairs, split.queries, split.documents


def _describe_change(name: str, old_value: object, new_value: object, inputs: InputRecord) -> str:
    """Describe a difference in the identity key `name`. Hashes are not printed."""
    if name.startswith("the ") and name.endswith(" data"):
        file_names = ", ".join(Path(file).name for file in inputs.files)
        return f"{name} changed ({truncate_text(file_names, 200) or 'not read from a file'})"
    if name.startswith("the "):
        return f"{name} changed"
    label = name if name == "command" else f"--{name.replace('_', '-')}"
    old_text = "not set" if old_value is None else old_value
    new_text = "not set" if new_value is None else new_value
    return f"{label} was {old_text} and is now {new_text}"


def _read_phase_result[T](path: Path, result_type: type[T]) -> T | None:
    """Return the cached result, or None if the file is missing or corrupted."""
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=result_type, dec_hook=_deserialize_array)
    except FileNotFoundError:
        return None
    except (ValueError, EOFError, msgspec.DecodeError):
        logger.info(f"{path} is damaged, so its phase is recomputed.")
        return None


def _serialize_array(array: Any) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _deserialize_array(_: type, data: bytes) -> Any:
    return np.load(io.BytesIO(data), allow_pickle=False)
