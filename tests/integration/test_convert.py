"""The `convert` command."""

import json
import shutil
import tomllib

import numpy as np
import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose
from tiny import TEXTS, stock_vectors, weights_of

import embedfit
from embedfit import EmbedfitError, Encoder
from embedfit.config.arguments import EncoderArguments
from embedfit.encoding.torch import devices, sink_token
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.encoding.torch.bidirectional import find_required_sink_token, is_bidirectional
from embedfit.models.files import open_model
from embedfit.training.step import GradCacheStep
from embedfit.utils.errors import InputError
from embedfit.utils.process import RunPaused

LINES = [tiny.text(8 + n % 9, n) for n in range(60)]
GRADED_PAIRS = [
    (tiny.text(6, n), tiny.text(6 - n % 5, n) + " " + tiny.text(n % 5, -n - 99), 4.5 - n % 5) for n in range(30)
]
FAST_OPTIONS = {"mntp_steps": 3, "simcse_steps": 3, "simcse_batch_size": 8, "mntp_lr": 1e-2, "simcse_lr": 1e-2}


def get_best_stage(results):
    """Return the stage with the best validation score. The last one wins ties."""
    return max(["simcse", "standardised", "mntp"], key=lambda stage: results[stage].measures["Spearman"])


def check_adapters(run, results, texts):
    """Check that each adapter reproduces its stage's score, and that only the best one matches the saved model."""
    saved_embeddings = Encoder(run / "model").encode(texts)
    for stage in ("mntp", "simcse"):
        encoder = Encoder(run / "adapters" / stage)
        [system] = embedfit.evaluate(GRADED_PAIRS, encoder).systems
        assert system.measures == pytest.approx(results[stage].measures, abs=1e-4)
        if stage == get_best_stage(results):
            assert_allclose(encoder.encode(texts), saved_embeddings, atol=1e-5)
        else:
            assert abs(encoder.encode(texts) - saved_embeddings).max() > 1e-3


def test_best_stage_on_validation_is_saved(models, tmp_path):
    """Reversing the grades turns the best stage into the worst one, so the two runs must save different stages."""
    reversed_pairs = [(left, right, 5 - grade) for left, right, grade in GRADED_PAIRS]
    best_stages = set()
    for run, pairs in ((tmp_path / "original", GRADED_PAIRS), (tmp_path / "reversed", reversed_pairs)):
        results = embedfit.convert(models("llama"), LINES, run, validation=pairs, **FAST_OPTIONS)
        best_stage = get_best_stage(results)
        [saved_system] = embedfit.evaluate(pairs, run / "model").systems
        assert saved_system.measures == pytest.approx(results[best_stage].measures, abs=1e-4)
        assert f"{best_stage}.\n" in (run / "model" / "README.md").read_text()
        assert embedfit.verify(run, rerun=True, validation=pairs).ok
        best_stages.add(best_stage)
    assert len(best_stages) == 2


def test_standardization_removes_effect_of_outlier_dimensions(models, tmp_path):
    """The last layer norm gets a few very large weights, as in GPT-2."""
    outlier_model = shutil.copytree(models("gpt2"), tmp_path / "outliers")
    decoder = transformers.AutoModelForCausalLM.from_pretrained(outlier_model)
    decoder.transformer.ln_f.weight.data[:2] *= 100
    decoder.transformer.ln_f.bias.data[:2] += 500
    decoder.save_pretrained(outlier_model)

    def compute_similarities(run_name, model, **options):
        run = tmp_path / run_name
        embedfit.convert(model, LINES, run, stage=["simcse"], simcse_steps=1, simcse_lr=1e-9, **options)
        embeddings = stock_vectors(run / "model", LINES)
        return embeddings @ embeddings.T

    assert compute_similarities("unstandardized", outlier_model, standardise=False).mean() > 0.95
    expected = compute_similarities("reference", models("gpt2"))
    assert abs(expected.mean()) < 0.05
    assert_allclose(compute_similarities("standardized", outlier_model), expected, atol=0.01)


@pytest.mark.parametrize("architecture", tiny.DECODERS)
def test_converted_model_is_bidirectional_and_matches_sentence_transformers(models, tmp_path, architecture):
    base_model = models(architecture)
    results = embedfit.convert(base_model, LINES, tmp_path, validation=GRADED_PAIRS, **FAST_OPTIONS)
    assert [system.name for system in results.systems] == ["causal", "bidirectional", "mntp", "standardised", "simcse"]
    assert results["causal"].measures == embedfit.evaluate(GRADED_PAIRS, base_model).systems[0].measures
    encoder = Encoder(tmp_path / "model")
    assert encoder.backend.model.attention == "grouped"
    assert is_bidirectional(encoder.backend)
    texts = [*TEXTS[:6], tiny.text(8)]
    embeddings = encoder.encode(texts)
    unbatched_embeddings = [stock_vectors(tmp_path / "model", [text])[0] for text in texts[5:7]]
    assert_allclose(unbatched_embeddings, embeddings[5:7], atol=1e-5)
    assert_allclose(stock_vectors(tmp_path / "model", texts), embeddings, atol=1e-5)
    check_adapters(tmp_path, results, texts)
    assert embedfit.verify(tmp_path, rerun=True, validation=GRADED_PAIRS).ok


@pytest.mark.parametrize(
    ("architecture", "template"), [("llama", "$A"), ("gpt2", "$A [SEP]"), ("gemma3_text", "[CLS] $A")]
)
def test_sink_token_starts_every_text_in_model_and_adapters(models, tmp_path, monkeypatch, architecture, template):
    """A tiny random model has no attention sink, so the probe is patched to find one while the model is causal."""
    monkeypatch.setattr(sink_token, "has_sink", lambda model, _: model.transformer.config.is_causal)
    base_model = models(architecture, template=template)
    saved_model = tmp_path / "model"
    texts = TEXTS[2:6]
    results = embedfit.convert(base_model, LINES, tmp_path, validation=GRADED_PAIRS, **FAST_OPTIONS)
    assert results["causal"].measures == embedfit.evaluate(GRADED_PAIRS, base_model).systems[0].measures
    sink_token_id = json.loads((saved_model / "embedfit.json").read_text())["anchor"]
    token_ids = transformers.AutoTokenizer.from_pretrained(saved_model)(texts[1])["input_ids"]
    assert token_ids[0] == sink_token_id
    assert token_ids.count(sink_token_id) == 1
    assert (token_ids[-1] == tiny.SPECIALS.index("[SEP]")) == ("[SEP]" in template)

    base_transformer = transformers.AutoModel.from_pretrained(base_model)
    saved_embeddings = transformers.AutoModel.from_pretrained(saved_model).get_input_embeddings()
    with torch.no_grad():
        hidden_states = base_transformer(torch.tensor([[sink_token_id]]), output_hidden_states=True).hidden_states
        assert_allclose(saved_embeddings(torch.tensor(sink_token_id)), hidden_states[1][0, 0], atol=1e-5)
    assert_allclose(stock_vectors(saved_model, texts), Encoder(saved_model).encode(texts), atol=1e-5)
    check_adapters(tmp_path, results, texts)
    assert embedfit.verify(tmp_path, rerun=True, validation=GRADED_PAIRS).ok


def test_model_without_attention_sink_gets_no_sink_token(models):
    backend = TorchBackend(open_model(models("llama")), EncoderArguments(), training=True)
    assert find_required_sink_token(backend, LINES[8]) is None


@pytest.mark.slow
def test_sink_token_preserves_attention_sink_of_smollm2():
    backend = TorchBackend(open_model("HuggingFaceTB/SmolLM2-135M-Instruct"), EncoderArguments(), training=True)
    text = "A man is doing a card trick in the middle of a busy street."
    backend.install_sink_token(find_required_sink_token(backend, text))
    assert is_bidirectional(backend)
    assert find_required_sink_token(backend, text) is None
    assert sink_token.has_sink(backend.model, backend.hf_tokenizer(text)["input_ids"])


def test_identical_simcse_views_are_rejected(models, tmp_path):
    with pytest.raises(InputError, match="two views"):
        embedfit.convert(models("llama"), LINES, tmp_path, attention_dropout=0.0)
    assert not list(tmp_path.iterdir())


def test_model_that_stays_causal_is_rejected(models, tmp_path, monkeypatch):
    original_attention = torch.nn.functional.scaled_dot_product_attention

    def apply_causal_attention(query, key, value, *_args, **_kwargs):
        return original_attention(query, key, value, is_causal=True, enable_gqa=True)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", apply_causal_attention)
    with pytest.raises(InputError, match="stays causal"):
        embedfit.convert(models("llama"), LINES, tmp_path)
    assert not list(tmp_path.iterdir())


def test_minimum_length_above_passage_length_is_rejected(models, tmp_path):
    long_lines = [tiny.text(300, seed) for seed in range(4)]
    with pytest.raises(InputError) as error:
        embedfit.convert(models("llama"), long_lines, tmp_path, least_characters=1100, mntp_tokens=64)
    assert error.value.options == ("least_characters",)


def test_stages_run_separately_and_result_can_be_fine_tuned(cli, models, task, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(LINES))
    arguments = [tmp_path / "text.txt", "--mntp-steps", 2, "--simcse-steps", 2, "--pooling", "weightedmean"]
    mntp_run = tmp_path / "mntp"
    simcse_run = tmp_path / "simcse"
    assert cli("convert", models("qwen3"), *arguments, "--out", mntp_run, "--stage", "mntp")[0] == 0
    simcse_arguments = ["--out", simcse_run, "--stage", "simcse", "--query-prompt", "query: "]
    assert cli("convert", mntp_run / "model", *arguments, *simcse_arguments)[0] == 0
    assert [path.name for path in (simcse_run / "adapters").iterdir()] == ["simcse"]
    assert embedfit.verify(simcse_run).ok

    model = simcse_run / "model"
    assert json.loads((model / "1_Pooling" / "config.json").read_text())["include_prompt"] is False
    assert_allclose(Encoder(model).encode(TEXTS[2:7], "query"), stock_vectors(model, TEXTS[2:7], "query"), atol=1e-5)
    assert embedfit.fit(task, tmp_path / "fit", model=model, lr=3e-3, epochs=2).choice.step
    assert is_bidirectional(Encoder(tmp_path / "fit" / "model").backend)


def test_conversion_resumes_in_second_stage(models, tmp_path, monkeypatch):
    options = {**FAST_OPTIONS, "checkpoint_every": 1, "memory_tokens": 50, "validation": GRADED_PAIRS}
    embedfit.convert(models("llama"), LINES, tmp_path / "uninterrupted", **options)
    original_accumulate = GradCacheStep.accumulate
    started_steps = []

    def accumulate(self, batch, step):
        started_steps.append(step)
        if len(started_steps) == 5:
            raise RunPaused("in the test", 2)
        return original_accumulate(self, batch, step)

    monkeypatch.setattr(GradCacheStep, "accumulate", accumulate)
    run = tmp_path / "interrupted"
    with pytest.raises(RunPaused):
        embedfit.convert(models("llama"), LINES, run, **options)
    with pytest.raises(EmbedfitError, match="the text changed"):
        embedfit.convert(models("llama"), LINES[1:], run, **options)
    embedfit.convert(models("llama"), LINES, run, **options)
    assert started_steps == [1, 2, 3, 1, 2, 2, 3]
    np.testing.assert_equal(weights_of(run), weights_of(tmp_path / "uninterrupted"))
    logged_steps = [json.loads(line)["step"] for line in (run / "history.jsonl").read_text().splitlines()]
    assert logged_steps == [1, 2, 3, 4, 5, 6]


def test_adapters_in_llm2vec_layout_load_as_bidirectional(models, tmp_path):
    embedfit.convert(models("llama"), LINES, tmp_path / "run", standardise=False, **FAST_OPTIONS)
    for stage in ("mntp", "simcse"):
        (tmp_path / stage).mkdir()
        source = tmp_path / "run" / "adapters" / stage
        shutil.copy(source / "adapter_model.safetensors", tmp_path / stage)
        config = json.loads((source / "adapter_config.json").read_text()) | {"base_model_name_or_path": models("llama")}
        config["auto_mapping"] = {
            "base_model_class": "LlamaBiModel",
            "parent_library": "llm2vec.models.bidirectional_llama",
        }
        (tmp_path / stage / "adapter_config.json").write_text(json.dumps(config))
    encoder = Encoder(f"{tmp_path / 'mntp'}+{tmp_path / 'simcse'}")
    assert_allclose(encoder.encode(TEXTS), Encoder(tmp_path / "run" / "model").encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("recipe", ["llm2vec", "llm2vec-japanese"])
def test_llm2vec_recipes_run(models, tmp_path, recipe):
    embedfit.convert(models("llama"), LINES, tmp_path, recipe=recipe, mntp_steps=1, simcse_steps=1)
    assert tomllib.loads((tmp_path / "recipe.toml").read_text())["simcse_lr"] == 3e-5


def test_large_model_keeps_its_checkpoint_precision(models, tmp_path, monkeypatch):
    shutil.copytree(models("llama"), tmp_path, dirs_exist_ok=True)
    transformers.AutoModelForCausalLM.from_pretrained(models("llama"), dtype=torch.bfloat16).save_pretrained(tmp_path)
    monkeypatch.setattr(devices, "_LARGE_CHECKPOINT_BYTES", 1000)
    embedfit.convert(tmp_path, LINES, tmp_path / "run", **FAST_OPTIONS)
    assert json.loads((tmp_path / "run" / "model" / "config.json").read_text())["dtype"] == "bfloat16"
