"""`--out FILE` never destroys data, and a failed write raises a clear error."""

import io
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny

import embedfit

COMMANDS = {
    "match": ["match", "texts.txt", "texts.txt", "--model", "model"],
    "search": ["search", "index", "--queries", "texts.txt"],
    "encode": ["encode", "texts.txt", "--model", "model"],
    "sentences": ["sentences", "texts.txt"],
}


@pytest.fixture
def working_directory(bert, fitted, tmp_path, monkeypatch):
    """The current directory, which contains texts.txt, a model, a run and an index."""
    monkeypatch.chdir(tmp_path)
    Path("texts.txt").write_text(f"{tiny.text(6)}\n{tiny.text(7, 1)}\n")
    shutil.copytree(fitted, "run")
    embedfit.index("texts.txt", "index", shutil.copytree(bert, "model"))
    return tmp_path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("command", COMMANDS)
def test_out_rejects_inputs_directories_and_files_of_runs_and_indexes(cli, working_directory, command):
    Path("symlink.npy").symlink_to("run/per-query.csv")
    os.link("texts.txt", "hardlink.npy")
    targets = [
        ".",
        "texts.txt",
        "index/index.json",
        "index/data-1/vectors.npy",
        "run/results.json",
        "run/model/a.npy",
        "symlink.npy",
        "hardlink.npy",
    ]
    if command != "search":
        targets.append("model/config.json")
    original_files = read_files(working_directory)
    for target in targets:
        status, _, stderr = cli(*COMMANDS[command], "--out", target)
        assert status == 2, target
        assert stderr.splitlines()[-1].startswith("error: "), target
    assert read_files(working_directory) == original_files


@pytest.mark.parametrize("command", COMMANDS)
def test_out_writes_through_symlinks_and_pipes(cli, working_directory, command):
    Path("symlink.npy").symlink_to("run/output.npy")
    assert cli(*COMMANDS[command], "--out", "symlink.npy")[0] == 0
    assert Path("symlink.npy").is_symlink()
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(Path("pipe").read_bytes)
        assert cli(*COMMANDS[command], "--out", "pipe")[0] == 0
    piped_bytes = future.result()
    assert piped_bytes == Path("run/output.npy").read_bytes() != b""
    assert Path("pipe").is_fifo()
    if command == "encode":
        assert np.load(io.BytesIO(piped_bytes)).shape == (2, 32)


def test_out_appends_to_open_file_descriptor(cli, working_directory):
    with Path("log").open("a") as log_file:
        print("earlier", file=log_file, flush=True)
        assert cli(*COMMANDS["search"], "--out", f"/dev/fd/{log_file.fileno()}")[0] == 0
    assert Path("log").read_text().startswith("earlier\n1 Q0 1 1")


def test_new_files_follow_umask_and_replaced_files_keep_their_mode(cli, working_directory, fitted):
    assert {get_mode(path) for path in fitted.rglob("*.*")} == {get_mode("texts.txt")}
    Path("private.csv").touch(0o600)
    assert cli(*COMMANDS["match"], "--out", "private.csv")[0] == 0
    assert get_mode("private.csv") == 0o600


def test_fit_raises_resource_error_on_full_disk_and_resumes(bert, task, tmp_path):
    """RLIMIT_FSIZE makes writes fail as on a full disk, including those of Rust extensions."""
    program = """
        import resource, sys, embedfit
        task, run_directory, model = sys.argv[1:]
        options = {"model": model, "method": "affine", "trial": True}
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, -1))
        try:
            embedfit.fit(task, run_directory, **options)
        except embedfit.ResourceError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        embedfit.fit(task, run_directory, **options)
    """
    process = tiny.run_python(program, task, tmp_path, bert)
    assert f"Cannot write {tmp_path / 'model'}" in process.stdout, process.stderr
    assert embedfit.verify(tmp_path).ok
