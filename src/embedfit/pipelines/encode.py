"""The `encode` command, which turns texts into an array of embeddings."""

import os
from pathlib import Path

import numpy as np

from embedfit.config.arguments import EncoderArguments
from embedfit.config.options import EncodeOptions
from embedfit.config.parsing import bind_options
from embedfit.data.loading import DataReader, is_path
from embedfit.data.types import ALL_ROWS
from embedfit.encoding.encoder import Encoder
from embedfit.encoding.quick_start import load_low_latency_encoder
from embedfit.models.files import open_model
from embedfit.runs.outputs import check_output_path
from embedfit.utils.arrays import FloatArray, write_array
from embedfit.utils.console import format_count, logger, truncate_text
from embedfit.utils.errors import InputError
from embedfit.utils.files import is_stream, open_output, write_csv

_MAX_LOW_LATENCY_CHARACTERS = 100_000  # Encoding this many takes less time than importing torch.


@bind_options(EncodeOptions)
def encode(options: EncodeOptions) -> FloatArray:
    """Encode texts, and return one normalized row for each, in order.

    With the long-text strategies `chunks` and `late`, documents get a row for each chunk. A `.spans.csv` file next to
    `out` then lists each row's text index and character range.
    """
    output_path = None if options.out is None else Path(options.out)
    if output_path is not None and output_path.suffix != ".npy" and not is_stream(output_path):
        raise InputError(f"--out must name a .npy file, not {output_path}.")
    if isinstance(options.texts, str) and is_path(options.texts) and not _is_existing_path(options.texts):
        raise InputError(
            f"No file or directory {truncate_text(options.texts)}. A string is interpreted as a path. "
            'To encode one text in Python, pass a list: embedfit.encode(["a text"])[0]'
        )
    reader = DataReader(options.to_data_arguments())
    texts = [document.text for document in reader.read_texts(options.texts, ALL_ROWS).values()]
    check_output_path(output_path, reader.inputs)

    is_small_input = sum(map(len, texts)) <= _MAX_LOW_LATENCY_CHARACTERS
    load_encoder = load_low_latency_encoder if is_small_input else Encoder.from_model_files
    encoder = load_encoder(open_model(options.model, options.revision), EncoderArguments.from_object(options))
    strategy = encoder.strategy if options.role == "document" else encoder.strategy.to_single_vector()
    spans_path = None
    if output_path is not None and strategy.is_multi_vector:
        if output_path.suffix != ".npy":
            raise InputError(
                f"With --long {strategy.long}, --out must end in .npy, because a .spans.csv file is written next to it."
            )
        spans_path = output_path.with_suffix(".spans.csv")
        check_output_path(spans_path, reader.inputs)

    [embeddings] = encoder.embed(texts, options.role, [strategy], "Encoding")
    truncated_count = int(embeddings.exceeds_max_seq_length.sum())
    if strategy.long == "truncate" and truncated_count:
        logger.info(f"Truncated {format_count(truncated_count, 'text')} to {strategy.max_seq_length} tokens.")
    if output_path is not None:
        with open_output(output_path) as file:
            write_array(file, (len(embeddings.vectors), encoder.dimension), [embeddings.vectors])
    if spans_path is not None:
        span_rows = np.column_stack([embeddings.owners, embeddings.spans]).tolist()
        write_csv(spans_path, [["text", "start", "end"], *span_rows])
    return embeddings.vectors


def _is_existing_path(path: str) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, this accepts a string that is too long for a file name."""
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111
