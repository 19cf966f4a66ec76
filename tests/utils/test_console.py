"""The `embedfit` logger, and its interaction with an application's logging configuration."""

import logging
import sys
from contextlib import contextmanager

import pytest

from embedfit.utils import console
from embedfit.utils.console import logger, report_progress


@pytest.fixture(autouse=True)
def default_logger(monkeypatch):
    """Start from the logger's initial settings, and log every progress update."""
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr(console, "_PROGRESS_LOG_INTERVAL_SECONDS", -1)
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    yield
    logger.setLevel(previous_level)


@contextmanager
def configure_root_logger(**options):
    """Call `logging.basicConfig` without pytest's root handlers, which would make it a no-op."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        logging.basicConfig(format="application: %(message)s", **options)
        try:
            yield
        finally:
            logging.root.handlers[0].close()


def log_progress_and_warning():
    logger.info("status message")
    with report_progress("encoding", total=2) as advance:
        advance(1)
    logger.warning("warning message")


def test_messages_and_progress_go_to_stderr(capsys):
    log_progress_and_warning()
    stdout, stderr = capsys.readouterr()
    status_line, progress_line, warning_line = stderr.splitlines()
    assert (stdout, status_line, warning_line) == ("", "status message", "warning message")
    assert progress_line.startswith("encoding:  50%")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_warning_level_silences_progress(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    logging.getLogger("embedfit").setLevel(logging.WARNING)
    log_progress_and_warning()
    assert capsys.readouterr() == ("", "warning message\n")
    with report_progress("encoding", total=2) as advance:
        assert advance is console.discard_progress  # a progress bar would appear only after a second


def test_other_ranks_log_only_warnings(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    log_progress_and_warning()
    assert capsys.readouterr() == ("", "warning message\n")


@pytest.mark.parametrize("stream_name", ["stderr", "stdout"])
def test_message_appears_once_after_basic_config(capsys, stream_name):
    with configure_root_logger(stream=getattr(sys, stream_name)):
        logger.info("status message")
    assert "".join(capsys.readouterr()) == "application: status message\n"


def test_log_file_does_not_replace_console_output(capsys, tmp_path):
    log_path = tmp_path / "application.log"
    with configure_root_logger(filename=log_path):
        logger.info("status message")
    assert capsys.readouterr() == ("", "status message\n")
    assert log_path.read_text() == "application: status message\n"
