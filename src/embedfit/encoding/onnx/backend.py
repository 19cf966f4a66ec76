"""Run an exported model in ONNX Runtime, and read a model's tokenizer, without importing torch."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import tokenizers

from embedfit.config.arguments import EncoderArguments, Precision
from embedfit.models.files import ExportConfig, ModelFiles
from embedfit.text.spans import PackedBatch, Span, pack_spans
from embedfit.text.tokens import Tokenizer
from embedfit.utils.arrays import FloatArray, compute_offsets, expand_segment_ids
from embedfit.utils.console import ProgressCallback
from embedfit.utils.errors import CorruptFileError, InputError, require_extra, summarize_error
from embedfit.utils.serialization import read_config

_BATCH_TOKENS = 384
_MAX_WORKER_THREADS = 8
_open_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def _suppress_session_cleanup() -> None:
    """Leak the inherited sessions in a forked child. Freeing one would wait for threads that the child lacks."""
    for session in _open_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session._sess))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_suppress_session_cleanup)


def import_runtime() -> Any:
    """Import ONNX Runtime with its telemetry off. By default, it starts a thread that reports usage to Microsoft."""
    require_extra("onnxruntime", "onnx")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def load_standalone_tokenizer(model_files: ModelFiles, filler: int = 0) -> Tokenizer:
    """Load `tokenizer.json` without transformers. `filler` is the token id that stands for an empty sequence."""
    try:
        backend = tokenizers.Tokenizer.from_file(str(model_files.config.transformer / "tokenizer.json"))
    except Exception as error:  # tokenizers raises no more specific type.
        error_type = CorruptFileError if model_files.exported else InputError
        raise error_type(f"Cannot read the tokenizer.json of {model_files.name}: {summarize_error(error)}") from None
    return Tokenizer(backend, filler=filler, pool_prompt=model_files.config.pool_prompt)


def read_max_seq_length(model_files: ModelFiles) -> int:
    """Read `max_seq_length` from the config files, without loading the model."""
    directory = model_files.config.transformer
    config = read_config(directory / "config.json")
    limits = [
        model_files.config.max_seq_length or read_config(directory / "tokenizer_config.json").get("model_max_length"),
        (config.get("text_config") or config).get("max_position_embeddings"),
    ]
    return int(min((limit for limit in limits if limit), default=512))


class OnnxBackend:
    """Runs an export on the CPU. Many batches are spread over worker threads; a few batches each use all cores."""

    device = "cpu"
    precision: Precision = "float32"

    def __init__(self, model_files: ModelFiles, export_config: ExportConfig, arguments: EncoderArguments) -> None:
        if arguments.device not in (None, "cpu") or arguments.precision not in (None, "float32"):
            raise InputError(
                f"{model_files.name} is an ONNX export, which runs on the CPU in the precision that it was exported "
                "with. Omit --device and --precision."
            )
        self.model_files = model_files
        self.tokenizer = load_standalone_tokenizer(model_files, export_config.filler_token_id)
        self.max_position_embeddings = export_config.max_position_embeddings
        self.max_seq_length = model_files.config.max_seq_length or self.max_position_embeddings
        self.dimension = export_config.dimension
        self.pad_token_id = export_config.pad_token_id
        self.graph_path = model_files.root / export_config.graph_file
        self.core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._sessions: dict[tuple[int, int], Any] = {}
        self._get_session(self.core_count)

    def _get_session(self, thread_count: int) -> Any:
        """Return this process's session with `thread_count` threads. A session's threads do not survive a fork."""
        key = (os.getpid(), thread_count)
        if key not in self._sessions:
            self._sessions[key] = self._create_session(thread_count)
            _open_sessions.add(self._sessions[key])
        return self._sessions[key]

    def _create_session(self, thread_count: int) -> Any:
        onnxruntime = import_runtime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 3  # Errors only.
        try:
            return onnxruntime.InferenceSession(self.graph_path, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no common base class.
            raise CorruptFileError(f"Cannot load {self.graph_path}: {summarize_error(error)}") from None

    def pool(self, spans: Sequence[Span], advance: ProgressCallback) -> FloatArray:
        """Return one row for each span."""
        pooled = np.empty((len(spans), self.dimension), np.float32)
        batches = pack_spans(spans, _BATCH_TOKENS, padded=True)
        worker_count = min(self.core_count, _MAX_WORKER_THREADS) if len(batches) > 2 * self.core_count else 1
        threads_per_worker = max(self.core_count // _MAX_WORKER_THREADS, 1) if worker_count > 1 else self.core_count
        pool_batch = partial(self._pool_batch, self._get_session(threads_per_worker))
        with ThreadPoolExecutor(worker_count) as executor:
            outputs = executor.map(pool_batch, batches) if worker_count > 1 else map(pool_batch, batches)
            for batch, output in zip(batches, outputs, strict=True):
                pooled[batch.span_indices] = output
                advance(len(output))
        return pooled

    def _pool_batch(self, session: Any, batch: PackedBatch) -> FloatArray:
        input_ids, attention_mask = batch.to_padded(self.pad_token_id)
        # For each span, the row of its sequence and its bounds within that row.
        rows = expand_segment_ids(batch.lengths)[batch.starts]
        row_offsets = compute_offsets(batch.lengths)[rows]
        starts = batch.starts - row_offsets
        ends = batch.ends - row_offsets

        inputs = {"input_ids": input_ids, "attention_mask": attention_mask.astype(np.int64)}
        pooling_starts = np.zeros(len(input_ids), np.int64)
        if not self.tokenizer.pool_prompt:
            pooling_starts[rows[::-1]] = starts[::-1]  # Reversed, so that the first span of each row is written last.
            is_after_prompt = np.arange(attention_mask.shape[1]) >= pooling_starts[:, None]
            inputs["pooling_mask"] = (attention_mask & is_after_prompt).astype(np.int64)

        # The graph pools whole sequences. A span that covers only part of one is averaged from the token states.
        partial_spans = np.flatnonzero((starts != pooling_starts[rows]) | (ends != batch.lengths[rows]))
        if not len(partial_spans):
            [sequence_embeddings] = session.run(["sentence_embedding"], inputs)
            return np.asarray(sequence_embeddings[rows])
        if self.model_files.config.dense:
            raise InputError("An exported model with dense layers cannot run --long late or --long whole.")
        sequence_embeddings, token_states = session.run(["sentence_embedding", "token_embeddings"], inputs)
        pooled: FloatArray = sequence_embeddings[rows]
        for index in partial_spans:
            pooled[index] = token_states[rows[index], starts[index] : ends[index]].mean(0)[: self.dimension]
        return pooled

    def compute_fingerprint(self) -> str:
        return self.model_files.digest
