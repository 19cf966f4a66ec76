"""`embedfit.json` records a model's training data and base model, and earlier formats are migrated."""

import json
import logging
import shutil
from pathlib import Path

import pytest

import embedfit
from embedfit import Encoder, InputError
from embedfit.evaluation.contamination import TrainedQueries
from embedfit.models.files import open_model

RELEASES = Path(__file__).parents[1] / "releases"


def get_warning_arguments(caplog):
    return [record.args for record in caplog.records if record.levelno >= logging.WARNING]


def export_copy(model, output_directory):
    embedfit.export(model, output_directory, format="sentence-transformers")
    return open_model(output_directory)


def test_copied_model_warns_without_its_card(fitted, tmp_path, caplog):
    model = shutil.copytree(fitted / "model", tmp_path / "model", ignore=shutil.ignore_patterns("README.md"))
    assert json.loads((model / "embedfit.json").read_text())["supervised"] is True
    assert TrainedQueries.from_models([open_model(model)]).hashes == set()
    assert get_warning_arguments(caplog) == [("model", "was")]


def test_export_of_a_base_model_does_not_warn(bert, tmp_path, caplog):
    assert TrainedQueries.from_models([export_copy(bert, tmp_path / "export")]).hashes == set()
    assert get_warning_arguments(caplog) == []


def test_export_finds_its_run_until_the_run_changes(fitted, bert, tmp_path, caplog):
    run = shutil.copytree(fitted, tmp_path / "run")
    expected = set(json.loads((run / "used-queries.json").read_text())["hashes"])
    export_copy(run, tmp_path / "first")
    export = export_copy(tmp_path / "first", tmp_path / "second")
    assert TrainedQueries.from_models([export]).hashes == expected
    assert get_warning_arguments(caplog) == []

    contents = b"".join(path.read_bytes() for path in export.root.rglob("*.*"))
    assert not any(secret.encode() in contents for secret in [*expected, str(tmp_path)])

    shutil.copy(Path(bert, "model.safetensors"), run / "model")
    assert TrainedQueries.from_models([export]).hashes == set()
    assert get_warning_arguments(caplog) == [("second", "was")]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_format_1_models_are_migrated_on_load(release, tmp_path, caplog):
    shutil.unpack_archive(RELEASES / f"{release}.zip", tmp_path)
    (tmp_path / "fit/model").rename(tmp_path / "moved")
    models = [open_model(tmp_path / name) for name in ("moved", "convert/model", "export")]
    assert [model.saved.supervised for model in models] == [True, False, None]
    assert TrainedQueries.from_models(models).hashes == set()
    assert get_warning_arguments(caplog) == [("moved", "was"), ("export", "may have been")]
    assert json.loads((tmp_path / "moved/embedfit.json").read_text())["format"] == 1


def test_adapter_rejects_an_overwritten_base_model(bert, models, task, tmp_path):
    base = shutil.copytree(bert, tmp_path / "model")
    embedfit.fit(task, tmp_path / "run", model=base, method="affine", trial=True)
    shutil.copytree(models("bert", pooling="cls"), base, dirs_exist_ok=True)
    with pytest.raises(InputError, match="has changed since"):
        Encoder(tmp_path / "run" / "adapter")
