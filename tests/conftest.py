import gc
import os
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel
os.environ["EMBEDFIT_CACHE_GB"] = "0"
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"  # the oracles download too, and fail under a huge one
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime themselves

import hypothesis
import pytest
import tiny

gc.set_threshold(10_000, 10, 100)  # as the command does
hypothesis.settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def public():
    """The directory of public datasets that docs/development.md describes."""
    directory = Path(os.environ.get("EMBEDFIT_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the public data sets are absent")
    return directory


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models("bert")` returns the directory of a tiny model with random weights."""
    root = tmp_path_factory.mktemp("models")
    paths = {}

    def get_model(model_type, **options):
        key = repr((model_type, options))
        if key not in paths:
            paths[key] = tiny.make_model(root / f"{model_type}-{len(paths)}", model_type, **options)
        return str(paths[key])

    return get_model


@pytest.fixture(scope="session")
def bert(models):
    return models("bert")


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    """A table of queries that have no word in common with their positives, so that only fine-tuning links them."""
    return str(tiny.write_csv(tmp_path_factory.mktemp("task") / "task.csv", tiny.task_rows()))


@pytest.fixture(scope="session")
def fitted(task, bert, tmp_path_factory):
    """A finished run. Tests that change it must copy it."""
    import embedfit

    run = tmp_path_factory.mktemp("fitted") / "run"
    embedfit.fit(task, run, model=bert, lr=5e-3, epochs=6)
    return run


@pytest.fixture(scope="session")
def prompted(task, bert, tmp_path_factory):
    """A finished run with role prompts."""
    import embedfit

    run = tmp_path_factory.mktemp("prompted") / "run"
    embedfit.fit(task, run, model=bert, lr=5e-3, epochs=3, role_prompts=True)
    return run


@pytest.fixture(params=[False, True], ids=["blas", "onednn"])
def onednn(request, monkeypatch):
    """Run a test with each library for float32 matrix multiplication, regardless of the default on this CPU."""
    import torch

    if request.param and not torch.backends.mkl.is_available():
        pytest.skip("oneDNN is used only on x86")
    monkeypatch.setattr("embedfit.encoding.torch.matmul.is_onednn_faster", lambda: request.param)
    return request.param


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command in this process, and return its exit status, standard output and standard error."""
    from embedfit.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["embedfit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code or 0, *capsys.readouterr())

    return run
