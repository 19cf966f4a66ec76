"""`--time`."""

import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import embedfit
from embedfit.config.parsing import parse_seconds
from embedfit.training import timing


@pytest.fixture
def fixed_throughput(monkeypatch):
    """Replace the benchmarks with constants, so that the plan does not depend on the machine's speed."""
    monkeypatch.setattr(timing, "benchmark_forward", lambda *_: 0.01)
    monkeypatch.setattr(timing, "_benchmark_step", lambda *_: 0.03)


@given(st.integers(0, 9), st.integers(1, 99), st.sampled_from(["{}h{}m", "{} hours {} min", " {}H {}M "]))
def test_time_limit_accepts_common_duration_formats(hours, minutes, template):
    assert parse_seconds(template.format(hours, minutes)) == 3600 * hours + 60 * minutes


def test_time_limit_is_resolved_to_stored_epochs(beir_data, bert, tmp_path, fixed_throughput, monkeypatch):
    def resolve_recipe(time):
        embedfit.fit(beir_data.directory, tmp_path / time, model=bert, time=time, lr=3e-3, stop_after_epoch=1)
        return tomllib.loads((tmp_path / time / "recipe.toml").read_text())

    recipes = {time: resolve_recipe(time) for time in ("10h", "50m", "40m", "15m")}
    assert recipes["10h"]["epochs"] > recipes["50m"]["epochs"] > 0
    assert recipes["10h"]["blend"] == [0.7, 0.5]
    assert recipes["40m"]["blend"] == []
    assert recipes["50m"]["method"] == "full"
    assert recipes["15m"]["method"] == "query"

    # A resumed run keeps its settings, even on a slower machine.
    monkeypatch.setattr(timing, "_benchmark_step", lambda *_: 3.0)
    embedfit.fit(beir_data.directory, tmp_path / "50m", model=bert, time="50m", lr=3e-3)
    receipt = json.loads((tmp_path / "50m/receipt.json").read_text())
    assert {"format": recipes["50m"]["format"], **receipt["settings"]} == recipes["50m"]
    assert "--time" not in receipt["command"]


def test_time_limit_below_corpus_encoding_time_logs_warning(beir_data, bert, tmp_path, fixed_throughput, caplog):
    embedfit.fit(beir_data.directory, tmp_path / "run", model=bert, time="1m", check=True)
    assert "the corpus alone needs about 3 minutes" in caplog.text
