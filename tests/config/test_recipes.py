import zipfile
from pathlib import Path

import pytest

import embedfit
from embedfit import InputError
from embedfit.config.parsing import RECIPE_FORMAT, read_recipe, serialize_recipe


def load_recipe(directory, text):
    (directory / "recipe.toml").write_text(text)
    return read_recipe(directory / "recipe.toml")


def test_user_recipe_gets_no_implicit_settings(tmp_path):
    recipe = load_recipe(tmp_path, 'protect = "answers"\nvalidation_pool = 0\nmemory_tokens = 100')
    assert recipe == {"protect": "answers", "validation_pool": 0, "memory_tokens": 100}
    assert "standardise" not in load_recipe(tmp_path, "anchor = true\nmask_all = true\nmemory_tokens = 100")


@pytest.mark.parametrize(
    ("command", "name", "expected"), [("fit", "carve", "count"), ("convert", "standardise", False)]
)
def test_first_release_recipe_is_migrated_unless_it_has_a_format(tmp_path, command, name, expected):
    with zipfile.ZipFile(Path(__file__).parents[1] / "releases" / "0.1.0.zip") as archive:
        text = archive.read(f"{command}/recipe.toml").decode()
    assert load_recipe(tmp_path, text)[name] == expected
    assert name not in load_recipe(tmp_path, f"format = {RECIPE_FORMAT}\n{text}")


def test_serialized_recipe_has_format_and_round_trips(tmp_path):
    text = serialize_recipe({"lr": 0.1})
    assert text.startswith(f"format = {RECIPE_FORMAT}\n")
    assert load_recipe(tmp_path, text) == {"lr": 0.1}


@pytest.mark.parametrize("version", [RECIPE_FORMAT + 1, 0, '"1"', "true"])
def test_unsupported_format_is_rejected(tmp_path, version):
    with pytest.raises(InputError, match="format"):
        load_recipe(tmp_path, f"format = {version}")


def test_second_release_recipe_keeps_its_splits(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "releases" / "0.2.0.zip") as archive:
        text = archive.read("fit/recipe.toml").decode()
    assert load_recipe(tmp_path, text)["carve"] == "sorted-hash"
    assert load_recipe(tmp_path, f"format = {RECIPE_FORMAT}\n{text}")["carve"] == "hash"


def test_recipe_cannot_set_the_output_path(tmp_path):
    (tmp_path / "recipe.toml").write_text('out = "elsewhere"')
    with pytest.raises(InputError, match="out is not a setting"):
        embedfit.evaluate("data.csv", recipe=tmp_path / "recipe.toml")
