"""Selection among several base models."""

import shutil
import tomllib

import embedfit


def test_best_of_several_base_models_is_fine_tuned(task, bert, fitted, tmp_path):
    better_model = shutil.copytree(fitted / "model", tmp_path / "better")
    options = {"model": [bert, better_model], "epochs": 2}
    assert embedfit.fit(task, tmp_path / "run", stop_after_epoch=1, **options) is None
    results = embedfit.fit(task, tmp_path / "run", **options)
    bert_score, better_score = results.choice.race.values()
    assert better_score > bert_score
    assert tomllib.loads((tmp_path / "run/recipe.toml").read_text())["model"] == "../better"
