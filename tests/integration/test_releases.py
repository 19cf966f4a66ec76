"""Data stored by each release still opens, verifies and resumes. `releases/write.py` wrote the archives."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny

import embedfit
from embedfit.utils.errors import EmbedfitError, InputError

ARCHIVE_DIRECTORY = Path(__file__).parents[1] / "releases"
VERSIONS = sorted(archive.stem for archive in ARCHIVE_DIRECTORY.glob("*.zip"))
only_first_release = pytest.mark.parametrize("version", ["0.1.0"])
since_second_release = pytest.mark.parametrize("version", VERSIONS[1:])


@pytest.fixture(params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def expected(version, tmp_path, monkeypatch):
    """Unpack the release's archive as the working directory, and return the results that the release computed."""
    shutil.unpack_archive(ARCHIVE_DIRECTORY / f"{version}.zip", tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    return json.loads(Path("expected.json").read_text())


def search_index(index):
    return [[hit.id, pytest.approx(hit.score, abs=1e-5), hit.passage] for hit in embedfit.search(index, tiny.text(4))]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def encode_queries(model):
    return embedfit.Encoder(model).encode(tiny.TEXTS[2:], "query")


@pytest.mark.parametrize("run", ["fit", "evaluate"])
def test_finished_run_verifies_with_rerun(expected, version, run):
    systems = [system["name"] for system in json.loads(Path(run, "results.json").read_text())["systems"]]
    obsolete_systems = [name for name in systems if "bm25" in name and version == "0.1.0"]  # it tokenized differently
    verification = embedfit.verify(run, rerun=True)
    assert (verification.differences, verification.not_rerun) == ([], obsolete_systems)
    assert len(obsolete_systems) < len(systems)
    assert verification.figures > 100


def test_conversion_verifies_and_lists_the_stages_it_cannot_rerun(expected):
    stages = [system["name"] for system in json.loads(Path("convert/results.json").read_text())["systems"]]
    verification = embedfit.verify("convert", rerun=True)
    assert verification.differences == []
    assert verification.not_rerun[:2] == ["causal", "bidirectional"]
    assert len(verification.not_rerun) == len(stages) - 1


def test_repeated_call_returns_the_finished_run_unchanged(expected):
    assert embedfit.fit("task.csv", "fit", method="lora", lora_rank=2, **expected["fit"]).choice.step
    assert embedfit.evaluate("beir", ["bm25", "encoder"], long=["mean", "late"], fuse=True, out="evaluate").systems
    assert embedfit.convert("decoder", "text.txt", "convert", **expected["convert"]).systems
    assert all(embedfit.verify(run).ok for run in ("fit", "evaluate", "convert"))


def test_models_adapters_and_exports_give_the_stored_embeddings(expected):
    del expected["vectors"]["resumed/model"]  # the test that resumes the paused fit checks it
    assert len(expected["vectors"]) == 5
    for model, embeddings in expected["vectors"].items():
        np.testing.assert_allclose(encode_queries(model), embeddings, atol=1e-5)


@pytest.mark.parametrize(("option", "message"), [("seed", "was 0 and is now 1"), ("patience", "was not set")])
def test_paused_fit_rejects_a_changed_setting(expected, option, message):
    with pytest.raises(InputError, match=message) as error:
        embedfit.fit("task.csv", "paused", **{option: 1}, **expected["fit"])
    assert error.value.options == (option, "out")


def test_paused_fit_with_another_fingerprint_names_the_file_and_changes_nothing(expected):
    tiny.write_csv(Path("task.csv"), tiny.task_rows()[1:])
    files_before = read_files("paused")
    with pytest.raises(InputError, match=r"the train data changed \(task\.csv\)"):
        embedfit.fit("task.csv", "paused", **expected["fit"])
    assert read_files("paused") == files_before


def test_paused_fit_with_other_splits_names_the_split_and_changes_nothing(expected):
    audit = json.loads(Path("paused/audit.json").read_text())
    audit["splits"]["validation"]["pairs"] += 1
    Path("paused/audit.json").write_text(json.dumps(audit))
    files_before = read_files("paused")
    with pytest.raises(InputError, match="its validation split"):
        embedfit.fit("task.csv", "paused", **expected["fit"])
    assert read_files("paused") == files_before


def test_paused_fit_resumes_to_the_result_of_the_release(expected):
    results = embedfit.fit("task.csv", "paused", **expected["fit"])
    assert results["fitted"].measures == pytest.approx(expected["resumed"], abs=1e-3)
    np.testing.assert_allclose(encode_queries("paused/model"), expected["vectors"]["resumed/model"], atol=1e-3)
    assert embedfit.verify("paused", rerun=True).ok


def test_stored_recipe_repeats_its_fit(expected):
    embedfit.fit("task.csv", "repeated", recipe="fit/recipe.toml")
    np.testing.assert_allclose(encode_queries("repeated/model"), expected["vectors"]["fit/model"], atol=1e-3)


def test_stored_recipe_repeats_its_conversion(expected):
    embedfit.convert("decoder", "text.txt", "repeated", recipe="convert/recipe.toml")
    assert bool(list(Path("repeated/model").glob("*Dense"))) == bool(list(Path("convert/model").glob("*Dense")))


@only_first_release
def test_index_without_a_model_copy_searches_and_updates(expected):
    assert search_index("index") == expected["search"]
    Path("fit").rename("moved")
    with pytest.raises(EmbedfitError, match="`model`"):
        search_index("index")
    assert embedfit.index("beir", "index", "moved/model").encoded == 0
    shutil.rmtree("moved")
    assert search_index("index") == expected["search"]


@since_second_release
def test_index_searches_and_updates_without_its_run(expected):
    shutil.rmtree("fit")
    assert search_index("index") == expected["search"]
    assert embedfit.index("beir", "index").encoded == 0
    assert search_index("index") == expected["search"]


@pytest.mark.parametrize("value", [0, np.nan])
def test_corrupted_index_is_detected(expected, value):
    np.load("index/data-1/vectors.npy", mmap_mode="r+")[3] = value
    with pytest.raises(EmbedfitError, match=r"damaged|corrupt"):
        search_index("index")


@since_second_release
@pytest.mark.parametrize(("run", "data"), [("hybrid", "mixed.csv"), ("routing", "intents.csv")])
def test_hybrid_and_routing_runs_verify_and_compare(expected, run, data):
    verification = embedfit.verify(run, rerun=True)
    assert (verification.differences, verification.not_rerun) == ([], [])
    results = embedfit.fit(data, run, **expected[run])
    assert len(results.choice.hybrid) >= 3
    assert embedfit.compare(run, run).results["new"].measures == pytest.approx(results["hybrid"].measures)


@since_second_release
@pytest.mark.parametrize(
    ("name", "documents"), [("hybrid-index", "answers.csv"), ("binary-index", "beir"), ("routing-index", "intents.csv")]
)
def test_index_gives_the_stored_hits_before_and_after_an_update(expected, name, documents):
    for _ in range(2):
        index = embedfit.Index(name)
        for query, hits in expected["indexes"][name].items():
            assert [[hit.id, pytest.approx(hit.score, abs=1e-4)] for hit in index.search(query, top=5)] == hits
        assert embedfit.index(documents, name).encoded == 0
