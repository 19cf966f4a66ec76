"""`demo`: run `fit` on the small, model-written dataset that ships with the package."""

from importlib.resources import as_file, files
from typing import Any

from embedfit.config.options import DemoOptions
from embedfit.config.parsing import bind_options, get_explicit_options
from embedfit.metrics.results import Results
from embedfit.pipelines.fit import fit
from embedfit.utils.console import logger

_SHORT_SCHEDULE = {"query_epochs": 2, "epochs": 2, "negatives": 1}
"""Runs the same stages as the default schedule, in half the time."""


@bind_options(DemoOptions)
def demo(options: DemoOptions) -> Results | None:
    """Fine-tune a model on the help desk of a film-equipment rental company, whose customers use film-set slang."""
    logger.info("Demo: film crews search a rental company's help desk in their own slang. The data is model-written.\n")
    uses_default_schedule = options.method is None and options.epochs is None
    fit_options: dict[str, Any] = {
        **(_SHORT_SCHEDULE if uses_default_schedule else {}),
        "out": options.out,
        "credit": "the demo data of embedfit, model-written",
        **get_explicit_options(options),
        "recipe": None,  # its settings are among the explicit options already
    }
    data_directory = files("embedfit") / "demo_data"
    with (
        as_file(data_directory / "questions.csv") as questions_path,
        as_file(data_directory / "articles.csv") as articles_path,
    ):
        return fit(questions_path, corpus=articles_path, **fit_options)
