"""embedfit inside another program: threads, forks, process-wide state and access to the Hugging Face Hub."""

import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny
import transformers
from mock_hub import read_files, serve_files

import embedfit
from embedfit import Encoder


def test_threads_load_models_concurrently(bert, models):
    def encode_texts(model):
        return Encoder(model).encode(tiny.TEXTS)

    model_paths = [bert, models("llama")] * 3
    expected_embeddings = list(map(encode_texts, model_paths))
    initial_state = (sys.stdout, transformers.logging.get_verbosity())
    with ThreadPoolExecutor(3) as executor:
        np.testing.assert_equal(list(executor.map(encode_texts, model_paths)), expected_embeddings)
    assert (sys.stdout, transformers.logging.get_verbosity()) == initial_state


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
def test_forked_child_can_use_parent_encoders(bert, tmp_path):
    embedfit.export(bert, tmp_path)
    program = """
        import os, signal, sys, embedfit, numpy, torch
        del os.environ["ORT_DISABLE_TELEMETRY"]  # embedfit must set it: the telemetry thread would hang the child
        texts = [f"Question {n} is about the card that has not come yet. " * 4 for n in range(40)]
        encoders = [embedfit.Encoder(model) for model in sys.argv[1:]]

        def encode_all():
            return [encoder.encode(inputs) for encoder in encoders for inputs in (texts[0], texts[0] * 5, texts)]

        expected = encode_all()
        if not os.fork():
            signal.alarm(30)
            assert all(numpy.allclose(*pair, atol=1e-6) for pair in zip(encode_all(), expected))
            assert torch.get_num_threads() == 2
            sys.exit()
        assert os.wait()[1] == 0
        encode_all()
    """
    process = tiny.run_python(program, tiny.MINILM, tmp_path, OMP_NUM_THREADS="2")
    assert process.returncode == 0, process.stderr


def test_only_tune_process_changes_process_wide_settings(bert, tmp_path):
    table = tiny.write_csv(tmp_path / "task.csv", [*tiny.task_rows(), {"query": "bala", "document": "x" * 200_000}])
    program = """
        import csv, logging, os, sys, embedfit
        from embedfit.utils import process

        def get_state():
            return csv.field_size_limit(), logging.root.handlers[:], [name for name in os.environ if "CAPACITY" in name]

        libc_calls = []
        process.call_libc = lambda name, *_: libc_calls.append(name)
        initial_state = get_state()
        embedfit.fit(sys.argv[1], sys.argv[2], model=sys.argv[3], epochs=1)
        assert get_state() == initial_state
        assert "mallopt" not in libc_calls
        embedfit.tune_process()
        assert "mallopt" in libc_calls
    """
    process = tiny.run_python(program, table, tmp_path / "run", bert)
    assert process.returncode == 0, process.stderr


def test_overwriting_weights_file_does_not_change_loaded_model(bert, tmp_path):
    weights_path = shutil.copytree(bert, tmp_path / "model") / "model.safetensors"
    encoder = Encoder(weights_path.parent)
    expected_embeddings = encoder.encode(tiny.TEXTS)
    with weights_path.open("r+b") as file:
        file.write(bytes(weights_path.stat().st_size))
    np.testing.assert_array_equal(encoder.encode(tiny.TEXTS), expected_embeddings)


@pytest.fixture
def unresponsive_hub():
    """A socket that accepts connections and never replies."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def build_hub_environment(listener, cache_directory=None):
    environment = {"HF_ENDPOINT": f"http://127.0.0.1:{listener.getsockname()[1]}"}
    if cache_directory is not None:
        environment |= {"HF_HOME": str(cache_directory), "HF_HUB_CACHE": str(cache_directory)}
    return environment


def test_cached_model_contacts_hub_only_for_explicit_revision(unresponsive_hub):
    environment = build_hub_environment(unresponsive_hub)
    Encoder(tiny.MINILM)  # fills the cache
    program = "import sys; from embedfit.models.files import open_model; print(open_model(*sys.argv[1:]).revision)"
    commit = tiny.run_python(program, tiny.MINILM, **environment).stdout.strip()
    assert len(commit) == 40
    with pytest.raises(BlockingIOError):
        unresponsive_hub.accept()
    assert tiny.run_python(program, tiny.MINILM, "main", timeout=30, **environment).stdout.strip() == commit
    connection, _ = unresponsive_hub.accept()
    connection.close()


def test_audit_runs_without_hub_or_cache(unresponsive_hub, task, tmp_path):
    environment = build_hub_environment(unresponsive_hub, tmp_path)
    process = tiny.run_python("import embedfit.__main__", "audit", task, timeout=30, **environment)
    assert process.returncode == 0, process.stderr
    assert "train" in process.stdout
    assert "lengths are not checked" in process.stderr


def test_model_downloads_with_very_large_etag_timeout(bert, tmp_path):
    with serve_files(read_files(bert)) as server:
        process = tiny.run_python(
            "from embedfit.models.hub import download_model; print(download_model('owner/model', None))",
            HF_HUB_ETAG_TIMEOUT="1500000000",
            **build_hub_environment(server.socket, tmp_path),
        )
    assert process.returncode == 0, process.stderr
    downloaded_weights = Path(process.stdout.strip(), "model.safetensors")
    assert downloaded_weights.read_bytes() == Path(bert, "model.safetensors").read_bytes()
