"""`search`: search an index."""

from pathlib import Path

from embedfit.config.arguments import EncoderArguments
from embedfit.config.options import SearchOptions
from embedfit.config.parsing import bind_options, get_explicit_options
from embedfit.indexes.index import Index, SearchResults
from embedfit.metrics.ranking import Ranking, format_run
from embedfit.utils.errors import InputError
from embedfit.utils.files import write_lines


@bind_options(SearchOptions)
def search(options: SearchOptions) -> SearchResults | Ranking:
    """Return the hits for one `query`, or a ranking for `queries`, which is written to `out` as a TREC run file."""
    if (options.query is None) == (options.queries is None):
        raise InputError("Pass either one QUERY or a file of queries in --queries.")
    top_argument = {} if options.top is None else {"top": options.top}
    if options.query is not None:
        if options.out is not None:
            raise InputError("--out writes a TREC run file, so it requires --queries instead of one QUERY.")
        return _open_index(options).search(options.query, fuse=options.fuse, **top_argument)

    # These imports are deferred, so that a search for one query starts faster.
    from embedfit.data.loading import DataReader
    from embedfit.data.types import QUERIES
    from embedfit.runs.outputs import check_output_path

    reader = DataReader(options.to_data_arguments())
    queries = reader.read_texts(options.queries, QUERIES)
    query_texts = {query_id: query.text for query_id, query in queries.items() if query.text}
    index = _open_index(options)
    check_output_path(options.out, [*reader.inputs, *index.encoder.backend.model_files.files.values()])
    ranking = index.rank(query_texts, fuse=options.fuse, **top_argument)
    if options.out is not None:
        write_lines(Path(options.out), format_run(ranking, "embedfit"))
    return ranking


def _open_index(options: SearchOptions) -> Index:
    encoder_options = get_explicit_options(EncoderArguments.from_object(options))
    return Index(options.index, options.model, threshold=options.threshold, **encoder_options)
