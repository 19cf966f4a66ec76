"""The defaults that the plan derives from the data, and the options that it rejects."""

import pytest
import tiny

import embedfit
from embedfit.utils.errors import InputError


@pytest.mark.parametrize(
    ("train_title", "test_title", "expected_probability"), [("", "T", 0.5), ("T", "T", 0), ("", "", 0)]
)
def test_stand_in_titles_are_enabled_if_only_test_documents_have_titles(
    bert, tmp_path, monkeypatch, train_title, test_title, expected_probability
):
    def build_rows(title, first_id):
        return [
            {"query": tiny.text(5, n), "document_id": n, "title": title, "document": tiny.text(9, -n)}
            for n in range(first_id, first_id + 30)
        ]

    plans = []
    monkeypatch.setattr("embedfit.training.timing.describe_plan", lambda plan, *_: plans.append(plan) or "")
    embedfit.fit(build_rows(train_title, 1), tmp_path, test=build_rows(test_title, 100), model=bert, check=True)
    assert [plan.settings.stand_in_titles for plan in plans] == [expected_probability]


@pytest.mark.parametrize(
    ("options", "expected_options"),
    [
        ({"method": "query", "loss": "cosent"}, {"method"}),
        ({"method": "query", "role_prompts": True}, {"method", "role_prompts"}),
        ({"method": "lora", "query_epochs": 1}, {"method", "query_epochs", "epochs"}),
        ({"time": "10"}, {"time"}),
    ],
)
def test_invalid_options_are_rejected_before_anything_is_written(task, bert, tmp_path, options, expected_options):
    with pytest.raises(InputError) as error:
        embedfit.fit(task, tmp_path / "run", model=bert, **options)
    assert set(error.value.options) == expected_options
    assert not (tmp_path / "run").exists()
