"""The `audit` command: find leaks, duplicates and contradictions, and optionally write the cleaned data."""

from collections.abc import Callable
from pathlib import Path

from embedfit.config.arguments import DEFAULT_MODEL
from embedfit.config.options import AuditOptions
from embedfit.config.parsing import bind_options
from embedfit.data.loading import DataReader
from embedfit.data_audit.cleaning import run_audit
from embedfit.data_audit.findings import Audit
from embedfit.data_audit.writing import write_audited_dataset
from embedfit.encoding.onnx.backend import load_standalone_tokenizer, read_max_seq_length
from embedfit.models.files import open_model
from embedfit.utils.console import logger
from embedfit.utils.errors import EmbedfitError
from embedfit.utils.files import PathLike, require_empty_directory, write_atomically


@bind_options(AuditOptions)
def audit(options: AuditOptions) -> Audit:
    """Audit the data's splits without creating new ones. Data without splits is treated as training data."""
    if options.out is not None:
        require_empty_directory(Path(options.out))
    raw_splits = DataReader(options).read(
        options.data, validation=options.validation, test=options.test, corpus=options.corpus, queries=options.queries
    )
    flag_long_texts = _create_length_check(options.model)
    audited = run_audit(raw_splits, options)
    if flag_long_texts:
        audited = audited.add_length_statistics(flag_long_texts)
    if options.out is not None:
        with write_atomically(Path(options.out).resolve()) as temporary_directory:
            write_audited_dataset(temporary_directory, audited)
    return audited.audit


def _create_length_check(model: PathLike | None) -> Callable[[list[str]], list[bool]] | None:
    """Return a function that flags the texts that exceed the model's `max_seq_length`.

    Return None if `model` is None and the default model is unavailable, since the audit does not require it.
    """
    try:
        model_files = open_model(model or DEFAULT_MODEL, optional=model is None)
        tokenizer = load_standalone_tokenizer(model_files)
        max_seq_length = read_max_seq_length(model_files)
    except EmbedfitError as error:
        if model is not None:
            raise
        logger.warning("Text lengths are not checked. %s", error)
        return None
    return lambda texts: [tokens.size > max_seq_length for tokens in tokenizer(texts)]
