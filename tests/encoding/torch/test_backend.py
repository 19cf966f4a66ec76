"""`TorchBackend`: the embedding dimension, nested text configs, and saving."""

import builtins
from importlib.util import find_spec

import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose

import embedfit
from embedfit import Encoder
from embedfit.encoding.torch.backend import build_saved_settings, save_model
from embedfit.utils.serialization import write_json

TEXTS = tiny.TEXTS[2:6]


def save_projecting_model(directory, *, nested):
    """Save an EmbeddingGemma 2 with hidden_size=32 and token states of width 48."""
    tokenizer = tiny.make_tokenizer()
    settings = {"hidden_size": 32, "embedding_dim": 48, "intermediate_size": 64, "hidden_size_per_layer_input": 8}
    settings |= {"num_hidden_layers": 2, "head_dim": 8, "global_head_dim": 8, "sliding_window": 6}
    settings |= {"vocab_size": len(tokenizer), "pad_token_id": 1, "max_position_embeddings": 64}
    config = transformers.AutoConfig.for_model("embedding_gemma2_text", **settings)
    if nested:
        config = transformers.AutoConfig.for_model("embedding_gemma2", text_config=config)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def compute_mean_states(directory):
    model = transformers.AutoModel.from_pretrained(directory)
    tokenizer = tiny.make_tokenizer()
    with torch.no_grad():
        return torch.cat([model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in TEXTS])


@pytest.mark.parametrize("nested", [False, True])
def test_dimension_is_the_width_of_the_token_states(tmp_path, nested):
    encoder = Encoder(save_projecting_model(tmp_path, nested=nested))
    assert (encoder.dimension, encoder.backend.max_position_embeddings) == (48, 64)
    assert_allclose(encoder.encode(TEXTS), torch.nn.functional.normalize(compute_mean_states(tmp_path)), atol=1e-5)


def test_model_with_nested_text_config_is_fine_tuned_and_saved(task, tmp_path):
    base = save_projecting_model(tmp_path / "base", nested=True)
    embedfit.fit(task, tmp_path / "run", model=base, trial=True, lr=5e-3)
    expected = torch.nn.functional.normalize(compute_mean_states(tmp_path / "run/model"))
    assert_allclose(Encoder(tmp_path / "run/model").encode(TEXTS), expected, atol=1e-5)


def test_model_saved_with_truncated_embeddings_keeps_its_dimension(tmp_path):
    save_projecting_model(tmp_path, nested=False)
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    write_json(
        tmp_path / "modules.json",
        [{"path": path, "type": f"sentence_transformers.models.{name}"} for path, name in modules.items()],
    )
    write_json(tmp_path / "1_Pooling/config.json", {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True})
    write_json(tmp_path / "embedfit.json", {"format": 1})
    expected = torch.nn.functional.normalize(compute_mean_states(tmp_path)[:, :32])
    assert_allclose(Encoder(tmp_path).encode(TEXTS), expected, atol=1e-5)


@pytest.mark.skipif(find_spec("deepspeed") is None, reason="transformers imports DeepSpeed only if it is installed")
def test_save_model_does_not_import_deepspeed(bert, tmp_path, monkeypatch):
    encoder = Encoder(bert)
    import_module = builtins.__import__

    def import_unless_deepspeed(name, *args, **kwargs):
        if name.partition(".")[0] == "deepspeed":  # This also applies if an earlier test has imported it.
            pytest.fail("save_model imports DeepSpeed, which takes seconds")
        return import_module(name, *args, **kwargs)

    monkeypatch.setattr(builtins, "__import__", import_unless_deepspeed)
    save_model(encoder.backend, tmp_path, encoder.prompts, build_saved_settings(encoder.backend, encoder.strategy))
    assert (tmp_path / "model.safetensors").exists()
