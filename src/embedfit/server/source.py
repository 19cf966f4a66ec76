"""The model or index that is served, and the reloading of an index that was rewritten."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

from embedfit.config.arguments import EncoderArguments, Role
from embedfit.config.options import ServeOptions
from embedfit.config.parsing import get_explicit_options
from embedfit.encoding.encoder import Encoder
from embedfit.encoding.quick_start import prefer_accelerator
from embedfit.indexes.index import Index
from embedfit.indexes.reader import MANIFEST_FILE
from embedfit.models.files import open_model
from embedfit.retrieval.pipeline import open_document_model
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError, summarize_error
from embedfit.utils.files import redact_path

INITIAL_RETRY_DELAY_SECONDS = 1.0
MAX_RETRY_DELAY_SECONDS = 10.0

type _FileVersion = tuple[int, int, int]


@dataclass(frozen=True)
class Snapshot:
    """One version of what is served. A request uses a single snapshot throughout."""

    encoders: dict[Role, Encoder]
    index: Index | None = None

    @classmethod
    def from_index(cls, index: Index) -> "Snapshot":
        return cls({"query": index.encoder, "document": index.document_encoder}, index)

    @property
    def is_asymmetric(self) -> bool:
        """Whether queries and documents have different weights or prompts."""
        query_encoder = self.encoders["query"]
        document_encoder = self.encoders["document"]
        prompts_differ = query_encoder.prompts["query"] != document_encoder.prompts["document"]
        return prompts_differ or query_encoder.backend is not document_encoder.backend


class ServedSource:
    """Loads `options.source`. An index is reloaded when its manifest changes, and a failed reload is retried."""

    def __init__(self, options: ServeOptions) -> None:
        self._path = Path(options.source)
        self._loaded_version = self._get_manifest_version()
        self._failed_version: _FileVersion | None = None
        self._retry_delay = 0.0
        self._retry_time = 0.0
        self._reload_task: asyncio.Task[None] | None = None
        settings = EncoderArguments.from_object(options)
        if self._loaded_version:
            self.name = self._path.resolve().name
            with prefer_accelerator():
                index = Index(options.source, threshold=options.threshold, **get_explicit_options(settings))
                self.snapshot = Snapshot.from_index(index)
            return
        if options.threshold is not None:
            raise InputError(f"--threshold requires a routing index, and {options.source} is not an index.")
        model = open_model(options.source, options.revision)
        self.name = model.get_reference(redact_path)
        document_model = open_document_model(model)
        query_encoder = Encoder.from_model_files(model, settings)
        document_encoder = (
            query_encoder if document_model is model else Encoder.from_model_files(document_model, settings)
        )
        self.snapshot = Snapshot({"query": query_encoder, "document": document_encoder})

    async def refresh_snapshot(self) -> Snapshot:
        """Return the newest snapshot that loads.

        Every request waits for the first attempt to load a new version. Only one request waits for each retry.
        """
        while (index := self.snapshot.index) is not None:
            version = self._get_manifest_version()
            if version is None or version == self._loaded_version:
                break
            is_retry = version == self._failed_version
            if self._reload_task and not self._reload_task.done():
                if is_retry:
                    break
                await asyncio.shield(self._reload_task)  # it may be loading an older version, so check again
                continue
            if not is_retry or time.monotonic() >= self._retry_time:
                self._reload_task = asyncio.create_task(self._reload_index(index, version))
                await asyncio.shield(self._reload_task)  # a client's disconnect must not cancel the reload
            break
        return self.snapshot

    async def _reload_index(self, index: Index, version: _FileVersion) -> None:
        try:
            with prefer_accelerator():
                self.snapshot = await asyncio.to_thread(lambda: Snapshot.from_index(index.reopen()))
        except Exception as error:  # whatever the cause, the loaded index stays in service
            delay = 2 * self._retry_delay if version == self._failed_version else INITIAL_RETRY_DELAY_SECONDS
            self._retry_delay = min(delay, MAX_RETRY_DELAY_SECONDS)
            self._retry_time = time.monotonic() + self._retry_delay
            self._failed_version = version
            logger.warning(
                "Cannot reload the index, so its previous version is served. Retrying after %g s. %s",
                self._retry_delay,
                summarize_error(error),
            )
        else:
            self._loaded_version = version
            logger.info("Reloaded the index.")

    def _get_manifest_version(self) -> _FileVersion | None:
        try:
            status = (self._path / MANIFEST_FILE).stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size
