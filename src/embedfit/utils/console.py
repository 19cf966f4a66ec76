"""Logging and progress bars. Both go to standard error, so that results can be piped."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PROGRESS_LOG_INTERVAL_SECONDS = 30
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar:24}| {elapsed} elapsed, {remaining} remaining"

ProgressCallback = Callable[[float], object]


class _ConsoleHandler(logging.Handler):
    """Writes above any progress bar, unless the application's own logging configuration writes to the console."""

    def emit(self, record: logging.LogRecord) -> None:
        root_streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
        if logger.propagate and (sys.stderr in root_streams or sys.stdout in root_streams):
            return
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)


def is_main_process() -> bool:
    """Return False in the processes of a distributed launch that neither write files nor log progress."""
    return os.environ.get("RANK", "0") == "0"


logger = logging.getLogger("embedfit")
logger.addHandler(_ConsoleHandler())
logger.addFilter(lambda record: record.levelno > logging.INFO or is_main_process())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def discard_progress(amount: float) -> None:
    """Ignore a progress update."""


@contextmanager
def report_progress(label: str | None, total: float, initial: float = 0) -> Iterator[ProgressCallback]:
    """Yield a callback that advances the progress by an amount. If `label` is None, nothing is shown.

    A terminal shows a progress bar after one second. Any other stream gets a log line every 30 seconds.
    """
    if label is None or not (is_main_process() and logger.isEnabledFor(logging.INFO)):
        yield discard_progress
        return
    from tqdm import tqdm

    if sys.stderr.isatty():
        with tqdm(desc=label, total=total, initial=initial, delay=1, bar_format=_BAR_FORMAT) as bar:
            yield lambda amount: bar.update(min(amount, total - bar.n))
        return
    start_time = last_log_time = time.monotonic()
    completed = initial

    def advance(amount: float) -> None:
        nonlocal completed, last_log_time
        completed = min(completed + amount, total)
        now = time.monotonic()
        if now - last_log_time > _PROGRESS_LOG_INTERVAL_SECONDS:
            elapsed = now - start_time
            line = tqdm.format_meter(completed, total, elapsed, prefix=label, bar_format=_BAR_FORMAT, initial=initial)
            logger.info(line)
            last_log_time = now

    yield advance


def format_count(number: float, noun: str, plural: str | None = None) -> str:
    """Format a number with its noun: `format_count(1200, "query", "queries")` returns "1,200 queries"."""
    inflected_noun = noun if number == 1 else plural or f"{noun}s"
    return f"{number:,.12g} {inflected_noun}"


def format_duration(seconds: float) -> str:
    """Format an estimated duration, rounded to 5 seconds, a minute or a tenth of an hour."""
    if seconds < 55:
        return format_count(max(round(seconds / 5) * 5, 5), "second")
    if seconds < 90 * 60:
        return format_count(round(seconds / 60), "minute")
    return f"{seconds / 3600:.1f} hours"


def truncate_text(text: str, width: int = 60) -> str:
    """Return `text` as one line of at most `width` characters, without control characters."""
    line = "".join(filter(str.isprintable, " ".join(text[: 4 * width].split())))
    return line if len(line) <= width else line[: width - 3] + "..."
