"""A run that is paused, killed or damaged resumes to the same weights."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import time
from random import Random

import numpy as np
import pytest
import torch
from tiny import weights_of

import embedfit
from embedfit import EmbedfitError
from embedfit.encoding import encoder
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.training import trainer
from embedfit.training.step import GradCacheStep
from embedfit.utils.console import discard_progress
from embedfit.utils.errors import CorruptFileError, InputError

OPTIONS = {"lr": 5e-3, "epochs": 3, "batch_size": 16, "dropout": 0.2, "checkpoint_every": 2, "deterministic": True}


@pytest.fixture(scope="module")
def uninterrupted_run(bert, task, tmp_path_factory):
    run = tmp_path_factory.mktemp("uninterrupted")
    embedfit.fit(task, run, model=bert, **OPTIONS)
    return run


def assert_same_run(run, expected_run):
    np.testing.assert_equal(weights_of(run), weights_of(expected_run))
    for name in ("history.jsonl", "results.json"):
        assert (run / name).read_text() == (expected_run / name).read_text()
    assert json.loads((run / "results.json").read_text())["choice"]["step"] > 0  # these are not the base weights


def read_checkpoint_step(run):
    return json.loads((run / "checkpoint" / "training" / "position.json").read_text())["step"]


def call_before_step(monkeypatch, target_step, callback):
    """Call `callback` with the `GradCacheStep` before it runs `target_step`."""
    original_accumulate = GradCacheStep.accumulate

    def accumulate(self, batch, step):
        if step == target_step:
            callback(self)
        return original_accumulate(self, batch, step)

    monkeypatch.setattr(GradCacheStep, "accumulate", accumulate)


def fit_in_child(started_event, thread_count, data, run, options):
    torch.set_num_threads(thread_count)
    started_event.set()
    embedfit.fit(data, run, **options)


@pytest.mark.parametrize(
    ("method_options", "thread_count"),
    [
        ({"method": "full"}, 1),
        ({"method": "lora", "lora_dropout": 0.1}, 1),
        ({"method": "affine"}, 1),
        ({"method": "full", "dropout": 0}, 2),
    ],
    ids=["full", "lora", "affine", "worker-threads"],
)
@pytest.mark.parametrize("kill_count", [3, pytest.param(10, marks=pytest.mark.slow)])
def test_run_killed_at_random_times_resumes_to_identical_weights(
    bert, task, tmp_path, method_options, thread_count, kill_count
):
    context = multiprocessing.get_context("forkserver")  # so that the children skip the slow imports
    context.set_forkserver_preload(
        ["embedfit.training.stages", "peft", "bm25s", "transformers.models.bert.modeling_bert"]
    )
    options = {**OPTIONS, "model": bert, "epochs": 2 * kill_count, **method_options}

    def start_fit(run_name):
        started_event = context.Event()
        arguments = (started_event, thread_count, task, tmp_path / run_name, options)
        child = context.Process(target=fit_in_child, args=arguments)
        child.start()
        assert started_event.wait(120)
        return child

    start_fit("uninterrupted").join()
    rng = Random(0)
    history_path = tmp_path / "killed" / "history.jsonl"
    for step in sorted(rng.sample(range(12 * kill_count - 6), kill_count)):
        child = start_fit("killed")
        while child.is_alive() and (not history_path.exists() or history_path.read_text().count("\n") < step):
            time.sleep(0.002)
        time.sleep(rng.random() * 0.04)
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    start_fit("killed").join()
    assert_same_run(tmp_path / "killed", tmp_path / "uninterrupted")
    assert embedfit.verify(tmp_path / "killed").ok


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_pauses_after_current_step(cli, uninterrupted_run, task, tmp_path, monkeypatch, signal_number):
    command = ["fit", task, "--out", tmp_path, "--recipe", uninterrupted_run / "recipe.toml"]
    call_before_step(monkeypatch, 5, lambda _: os.kill(os.getpid(), signal_number))
    status, _, stderr = cli(*command)
    assert status == 128 + signal_number
    assert read_checkpoint_step(tmp_path) == 5
    assert "same command" in stderr
    assert not [path for path in (tmp_path / "checkpoint").rglob("*.*") if path.suffix in (".pt", ".bin", ".pkl")]
    assert cli(*command, "--stop-after-epoch", 2)[0] == 0
    assert read_checkpoint_step(tmp_path) == 14
    assert cli(*command)[0] == 0
    assert_same_run(tmp_path, uninterrupted_run)


def test_partly_encoded_corpus_is_not_encoded_again(bert, task, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "_MAX_BLOCK_TEXTS", 5)
    original_pool = TorchBackend.pool
    encoded_spans = []
    pending_errors = [RuntimeError("simulated crash")]

    def pool(self, spans, advance):
        if (tmp_path / "recipe.toml").exists() and advance is not discard_progress:  # skip benchmarks and probes
            if len(encoded_spans) == 10 and pending_errors:
                raise pending_errors.pop()
            encoded_spans.extend(spans)
        return original_pool(self, spans, advance)

    monkeypatch.setattr(TorchBackend, "pool", pool)
    with pytest.raises(RuntimeError, match="simulated crash"):
        embedfit.fit(task, tmp_path, model=bert, epochs=1, role_prompts=True)
    embedfit.fit(task, tmp_path, model=bert, epochs=1, role_prompts=True, stop_after_epoch=1)
    assert len(encoded_spans) > 16
    assert not set(encoded_spans[:10]) & set(encoded_spans[10:])


def test_full_disk_preserves_last_checkpoint(uninterrupted_run, bert, task, tmp_path, monkeypatch):
    def save_to_full_disk(tensors, path):
        path.write_bytes(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        call_before_step(patch, 9, lambda _: patch.setattr(trainer, "save_file", save_to_full_disk))
        with pytest.raises(EmbedfitError, match="No space left"):
            embedfit.fit(task, tmp_path, model=bert, **OPTIONS)
    assert read_checkpoint_step(tmp_path) == 8
    embedfit.fit(task, tmp_path, model=bert, **OPTIONS)
    assert_same_run(tmp_path, uninterrupted_run)


def test_nan_loss_preserves_last_checkpoint(uninterrupted_run, bert, task, tmp_path, monkeypatch):
    def fill_weight_with_nan(training_step):
        next(iter(training_step.strategy.weights.values())).data.fill_(torch.nan)

    with monkeypatch.context() as patch:
        call_before_step(patch, 10, fill_weight_with_nan)
        with pytest.raises(InputError, match="not finite at step 10"):
            embedfit.fit(task, tmp_path, model=bert, **OPTIONS)
    assert read_checkpoint_step(tmp_path) == 8
    embedfit.fit(task, tmp_path, model=bert, **OPTIONS)
    assert_same_run(tmp_path, uninterrupted_run)


def test_truncated_file_of_paused_run_is_rebuilt_or_reported(uninterrupted_run, task, tmp_path):
    paused_run = tmp_path / "paused"
    recipe = uninterrupted_run / "recipe.toml"
    embedfit.fit(task, paused_run, recipe=recipe, stop_after_epoch=1)
    relative_paths = [path.relative_to(paused_run) for path in paused_run.rglob("*.*")]
    assert len(relative_paths) > 10
    assert {"position.json", "run.json"} <= {path.name for path in relative_paths}
    for index, relative_path in enumerate(relative_paths):
        run = shutil.copytree(paused_run, tmp_path / str(index))
        path = run / relative_path
        os.truncate(path, path.stat().st_size // 2)
        if path.name == "run.json":
            with pytest.raises(EmbedfitError, match=r"run\.json"):
                embedfit.fit(task, run, recipe=recipe)
            continue
        if path.parent.name == "training":
            with pytest.raises(CorruptFileError) as error:
                embedfit.fit(task, run, recipe=recipe)
            assert str(path.parent) in str(error.value)
            shutil.rmtree(path.parent)  # as the message advises
        embedfit.fit(task, run, recipe=recipe)
        np.testing.assert_equal(weights_of(run), weights_of(uninterrupted_run), err_msg=str(relative_path))
