"""Dynamic batching: concurrent requests share the model's forward passes."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from embedfit.encoding.encoder import Backend
from embedfit.text.spans import Span, group_by_sequence
from embedfit.text.tokens import BYTES_PER_TOKEN
from embedfit.utils.arrays import FloatArray
from embedfit.utils.console import discard_progress

_CPU_BATCH_TOKENS = 1536
_GPU_BATCH_TOKENS = 32_768


@dataclass(eq=False)
class _Job:
    """The spans of one request."""

    backend: Backend
    spans: list[Span]
    future: asyncio.Future[FloatArray]
    pooled: FloatArray
    pending_sequences: list[tuple[bytes, list[int]]]
    """The token sequences that have not run yet, each with the indices of its spans. They are popped from the end."""
    batch_rows: list[int] = field(default_factory=list)
    """The indices of the spans in the current batch."""


class Batcher:
    """Runs one batch at a time, built from the requests that are queued, so a single request is never delayed.

    A batch takes sequences from the requests round-robin, up to a token budget. A short request therefore waits for one
    or two batches however long the others are, and a long request is not starved.
    """

    def __init__(self) -> None:
        self.batch_count = 0
        self.token_count = 0
        self._jobs: list[_Job] = []
        self._batch_loop: asyncio.Task[None] | None = None
        self._executor = ThreadPoolExecutor(1, "embedfit-model")

    async def pool(self, backend: Backend, spans: list[Span]) -> FloatArray:
        """Return one pooled vector per span."""
        pooled = np.empty((len(spans), backend.dimension), np.float32)
        job = _Job(backend, spans, asyncio.get_running_loop().create_future(), pooled, group_by_sequence(spans))
        self._jobs.append(job)
        if self._batch_loop is None or self._batch_loop.done():
            self._batch_loop = asyncio.create_task(self._run_batches())
        return await job.future

    async def _run_batches(self) -> None:
        while self._jobs:
            backend = self._jobs[0].backend
            batch_jobs = self._fill_batch(backend)
            spans = [job.spans[row] for job in batch_jobs for row in job.batch_rows]
            try:
                pooled = await asyncio.get_running_loop().run_in_executor(
                    self._executor, backend.pool, spans, discard_progress
                )
            except Exception as error:  # it is raised in each request of the batch
                for job in batch_jobs:
                    if not job.future.done():
                        job.future.set_exception(error)
            else:
                _store_results(batch_jobs, pooled)
            # Unfinished jobs of this batch move to the end of the queue.
            self._jobs.sort(key=set(batch_jobs).__contains__)
            self._jobs = [job for job in self._jobs if not job.future.done()]

    def _fill_batch(self, backend: Backend) -> list[_Job]:
        """Set the `batch_rows` of jobs that use `backend`, and return the jobs that have some."""
        max_tokens = _CPU_BATCH_TOKENS if backend.device == "cpu" else _GPU_BATCH_TOKENS
        batch_tokens = 0
        jobs = [job for job in self._jobs if job.backend is backend]
        queue = deque(jobs)
        while queue and batch_tokens < max_tokens:
            job = queue.popleft()
            sequence, rows = job.pending_sequences.pop()
            job.batch_rows += rows
            batch_tokens += len(sequence) // BYTES_PER_TOKEN
            if job.pending_sequences:
                queue.append(job)
        self.batch_count += 1
        self.token_count += batch_tokens
        return [job for job in jobs if job.batch_rows]


def _store_results(jobs: list[_Job], pooled: FloatArray) -> None:
    """Copy each job's rows from the batch's output, and resolve the jobs that are complete."""
    start = 0
    for job in jobs:
        end = start + len(job.batch_rows)
        job.pooled[job.batch_rows] = pooled[start:end]
        job.batch_rows = []
        start = end
        if not (job.pending_sequences or job.future.done()):
            job.future.set_result(job.pooled)
