"""`mteb`: score a model on MTEB tasks, or on local data with MTEB's protocols."""

from statistics import fmean
from typing import Any

import msgspec

from embedfit.config.arguments import DataArguments, EncoderArguments
from embedfit.config.options import DataSource, MtebOptions
from embedfit.config.parsing import bind_options, to_list
from embedfit.data.loading import DataReader, describe_source
from embedfit.data_audit.cleaning import prepare_for_scoring
from embedfit.encoding.encoder import Encoder
from embedfit.evaluation.contamination import TrainedQueries
from embedfit.metrics.results import format_score, format_table
from embedfit.models.files import open_model
from embedfit.utils.console import format_count, logger
from embedfit.utils.errors import InputError, ResourceError, require_extra, summarize_error
from embedfit.utils.network import clip_hub_timeout


class TaskScore(msgspec.Struct, frozen=True):
    name: str
    type: str
    measure: str
    score: float
    splits: tuple[str, ...] = ()
    """The splits that `score` is the mean of."""


class MtebScores(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `mteb`."""

    format: int = 1
    tasks: list[TaskScore]
    types: dict[str, float]
    """The mean score of each task type."""
    mean: float

    def to_text(self) -> str:
        task_rows = [[task.name, task.type, task.measure, format_score(task.score)] for task in self.tasks]
        mean_rows = [[name, format_score(mean)] for name, mean in [*self.types.items(), ("all tasks", self.mean)]]
        task_table = format_table([["task", "type", "measure", "score"], *task_rows])
        mean_table = format_table([["type", "mean"], *mean_rows])
        return f"{task_table}\n\n{mean_table}"


@bind_options(MtebOptions)
def mteb(options: MtebOptions) -> MtebScores:
    """Score a model on `tasks` (task names, collection names or MTEB task objects) and on the datasets in `data`."""
    require_extra("mteb", "mteb")
    is_single_task = isinstance(options.tasks, str) or hasattr(options.tasks, "metadata")
    requested_tasks = [options.tasks] if is_single_task else list(options.tasks)
    sources = to_list(options.data)
    if not requested_tasks and not sources:
        raise InputError("Pass an MTEB task or collection with --task, or local data with --data.")
    from embedfit.evaluation.mteb import get_named_tasks, select_test_split

    clip_hub_timeout()
    tasks: list[Any] = []
    for task in requested_tasks:
        tasks += get_named_tasks(task) if isinstance(task, str) else [select_test_split(task)]
    data_arguments = DataArguments(columns=options.columns, labels=options.labels, encoding=options.encoding)
    model_files = open_model(options.model, options.revision)
    trained_queries = TrainedQueries.from_models([model_files] if sources and not options.keep_trained else [])
    tasks += [_load_local_task(source, data_arguments, trained_queries) for source in sources]

    encoder_arguments = EncoderArguments.from_object(options, long=options.long or "truncate")
    encoder = Encoder.from_model_files(model_files, encoder_arguments)
    encoder.enable_cache()
    scores = [_score_task(encoder, task, options) for task in tasks]
    type_means = {
        task_type: fmean(task.score for task in scores if task.type == task_type)
        for task_type in sorted({task.type for task in scores})
    }
    return MtebScores(tasks=scores, types=type_means, mean=fmean(task.score for task in scores))


def _load_local_task(source: DataSource, arguments: DataArguments, trained_queries: TrainedQueries) -> Any:
    """Read `source` as an MTEB task whose scored split excludes `trained_queries`."""
    from embedfit.evaluation.mteb import build_local_task

    name = describe_source(source)
    raw_splits = DataReader(arguments).read(source, unsplit="test")
    audited, split_name = prepare_for_scoring(raw_splits, arguments, None, source)
    audited, excluded_count = trained_queries.exclude_from_split(audited, split_name)
    if excluded_count:
        count_text = format_count(excluded_count, "query", "queries")
        logger.info(f"Excluded from {name}: {count_text} that the model was trained or selected on.")
    # A classification task is built from the raw rows, so they are filtered too.
    scored_split = audited.raw_splits[split_name]
    filtered_split = scored_split.replace_rows(trained_queries.exclude_from_rows(scored_split.rows))
    return build_local_task(name, {**audited.raw_splits, split_name: filtered_split}, audited.splits[split_name])


def _score_task(encoder: Encoder, task: Any, arguments: EncoderArguments) -> TaskScore:
    from embedfit.evaluation.mteb import run_task

    metadata = task.metadata
    try:
        score = run_task(encoder, task, arguments)
    except OSError as error:
        raise ResourceError(f"Cannot load the data of {metadata.name}: {summarize_error(error)}") from None
    logger.info(f"{metadata.name} ({', '.join(task.eval_splits)}): {score:.4f}")
    return TaskScore(metadata.name, metadata.type, metadata.main_score, score, tuple(task.eval_splits))
