"""JinaBERT v2, compared with a NumPy reference implementation and with llama.cpp."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request

import numpy as np
import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose
from safetensors.numpy import save_file
from scipy.special import erf, softmax

import embedfit
from embedfit import Encoder, InputError
from embedfit.encoding.torch.jina import JinaBertModel
from embedfit.text.spans import Span, pack_spans
from embedfit.text.tokens import pack_token_ids

HIDDEN_SIZE = 96
INTERMEDIATE_SIZE = 128
LAYER_COUNT = 2
SLOPES = {8: [2.0**-n for n in range(1, 9)], 6: [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]}
TOKEN_IDS = np.random.default_rng(1).integers(5, 300, 600).tolist()


def save_jina_model(directory, head_count, prefix="", **config_overrides):
    """Save a model with random weights under the published state-dict keys, and return the weights."""
    tokenizer = tiny.make_tokenizer()
    rng = np.random.default_rng(0)
    shapes = {
        "embeddings.word_embeddings": (len(tokenizer), HIDDEN_SIZE),
        "embeddings.token_type_embeddings": (2, HIDDEN_SIZE),
    }
    shapes["embeddings.LayerNorm"] = (HIDDEN_SIZE,)
    for layer in range(LAYER_COUNT):
        projections = ("self.query", "self.key", "self.value", "output.dense")
        layer_shapes = {f"attention.{name}": (HIDDEN_SIZE, HIDDEN_SIZE) for name in projections}
        layer_shapes |= {"attention.output.LayerNorm": (HIDDEN_SIZE,), "mlp.layernorm": (HIDDEN_SIZE,)}
        layer_shapes |= {
            "mlp.gated_layers": (2 * INTERMEDIATE_SIZE, HIDDEN_SIZE),
            "mlp.wo": (HIDDEN_SIZE, INTERMEDIATE_SIZE),
        }
        shapes |= {f"encoder.layer.{layer}.{name}": shape for name, shape in layer_shapes.items()}
    tensors = {f"{name}.weight": rng.normal(len(shape) == 1, 0.1, shape) for name, shape in shapes.items()}
    names_with_bias = [name for name in shapes if not name.endswith(("_embeddings", "gated_layers"))]
    tensors |= {f"{name}.bias": rng.normal(0, 0.1, shapes[name][0]) for name in names_with_bias}
    tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    config = {"model_type": "bert", "position_embedding_type": "alibi", "feed_forward_type": "geglu", "pad_token_id": 1}
    config |= {
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": INTERMEDIATE_SIZE,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": head_count,
    }
    config |= {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "auto_map": {"AutoModel": "a/b--c.D"}}
    tokenizer.save_pretrained(directory)
    (directory / "config.json").write_text(json.dumps(config | config_overrides))
    save_file({prefix + name: tensor for name, tensor in tensors.items()}, directory / "model.safetensors")
    return tensors


def compute_states(directory, token_ids):
    [batch] = pack_spans([Span(pack_token_ids(token_ids), 0, 1), Span(pack_token_ids(token_ids[:7]), 0, 1)], 10_000)[:1]
    with torch.no_grad():
        return Encoder(directory).backend.model.compute_states(batch).numpy()[: len(token_ids)]


def compute_reference_states(tensors, head_count, token_ids):
    def apply_linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def apply_layer_norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-12)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    x = tensors["embeddings.word_embeddings.weight"][token_ids] + tensors["embeddings.token_type_embeddings.weight"][0]
    x = apply_layer_norm(x.astype(float), "embeddings.LayerNorm")
    distance = abs(np.subtract.outer(range(len(token_ids)), range(len(token_ids))))
    for name in (f"encoder.layer.{layer}" for layer in range(LAYER_COUNT)):
        projections = [
            np.hsplit(apply_linear(x, f"{name}.attention.self.{projection}"), head_count)
            for projection in ("query", "key", "value")
        ]
        head_outputs = [
            softmax(q @ k.T / np.sqrt(q.shape[1]) - slope * distance, 1) @ v
            for slope, q, k, v in zip(SLOPES[head_count], *projections, strict=True)
        ]
        attention_output = apply_linear(np.hstack(head_outputs), f"{name}.attention.output.dense")
        x = apply_layer_norm(x + attention_output, f"{name}.attention.output.LayerNorm")
        gate, value = np.hsplit(apply_linear(x, f"{name}.mlp.gated_layers"), 2)
        gelu = gate * (1 + erf(gate / 2**0.5)) / 2
        x = apply_layer_norm(x + apply_linear(gelu * value, f"{name}.mlp.wo"), f"{name}.mlp.layernorm")
    return x


@pytest.mark.parametrize(("head_count", "prefix"), [(8, ""), (6, "bert.")])
def test_states_match_the_reference_implementation(tmp_path, head_count, prefix):
    tensors = save_jina_model(tmp_path, head_count, prefix)
    assert_allclose(
        compute_states(tmp_path, TOKEN_IDS), compute_reference_states(tensors, head_count, TOKEN_IDS), atol=5e-5
    )


def test_small_english_model_has_its_published_parameter_count():
    sizes = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "intermediate_size": 2048}
    with torch.device("meta"):
        model = JinaBertModel(transformers.BertConfig(vocab_size=30528, **sizes))
    assert model.num_parameters() + 512 * 513 == 32_690_688  # The checkpoint also has an unused pooler.


def test_export_is_rejected_and_writes_nothing(tmp_path):
    save_jina_model(tmp_path / "jina", 8)
    with pytest.raises(InputError, match="cannot be exported"):
        embedfit.export(tmp_path / "jina", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_code_variant_is_rejected(tmp_path):
    save_jina_model(
        tmp_path, 8, auto_map={"AutoModel": "jinaai/jina-bert-v2-qk-post-norm--modeling_bert.JinaBertModel"}
    )
    with pytest.raises(InputError, match="variant of JinaBERT"):
        Encoder(tmp_path)


def test_fine_tuned_model_is_saved_and_reloaded(task, tmp_path):
    save_jina_model(tmp_path / "jina", 8)
    results = embedfit.fit(task, tmp_path / "run", model=tmp_path / "jina", lr=3e-3, epochs=3, method="lora")
    assert results.choice.step
    assert embedfit.verify(tmp_path / "run", rerun=True).ok


LLAMA_CPP_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "encoder.layer": "blk",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "mlp.wo": "ffn_down",
    "mlp.layernorm": "layer_output_norm",
}


def write_gguf(path, tensors, head_count):
    writer = pytest.importorskip("gguf").GGUFWriter(path, "jina-bert-v2")
    metadata = {
        "context_length": 8192,
        "embedding_length": HIDDEN_SIZE,
        "feed_forward_length": INTERMEDIATE_SIZE,
        "block_count": LAYER_COUNT,
    }
    metadata |= {"head_count": head_count, "layer_norm_eps": 1e-12, "causal_attention": False, "token_type_count": 2}
    metadata |= {"bos_token_id": 0, "pad_token_id": 1, "sep_token_id": 2, "unk_token_id": 3, "mask_token_id": 4}
    vocabulary = tiny.make_tokenizer().get_vocab()
    metadata |= {"tokenizer_model": "bert", "token_list": sorted(vocabulary, key=vocabulary.get)}
    for name, value in metadata.items():
        getattr(writer, f"add_{name}")(value)
    for name, tensor in tensors.items():
        for hf_name, llama_cpp_name in LLAMA_CPP_NAMES.items():
            name = name.replace(hf_name, llama_cpp_name)
        gguf_tensors = (
            {"ffn_gate": tensor[:INTERMEDIATE_SIZE], "ffn_up": tensor[INTERMEDIATE_SIZE:]}
            if "gated" in name
            else {"": tensor}
        )
        for gguf_name, weights in gguf_tensors.items():
            writer.add_tensor(name.replace("mlp.gated_layers", gguf_name), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
@pytest.mark.parametrize("head_count", [8, 6])
def test_states_match_llama_cpp(tmp_path, head_count):
    write_gguf(tmp_path / "model.gguf", save_jina_model(tmp_path, head_count), head_count)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = f"llama-server --embeddings --pooling none -fa off -t 1 -c 1024 --host 127.0.0.1 --port {port} -m"
    body = json.dumps({"content": TOKEN_IDS[:200], "embd_normalize": -1}).encode()
    with subprocess.Popen([*command.split(), tmp_path / "model.gguf"]) as server:
        try:
            for _ in range(60):
                try:
                    response = json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/embeddings", body, 30))
                    break
                except OSError:
                    time.sleep(0.5)
        finally:
            server.kill()
    assert_allclose(compute_states(tmp_path, TOKEN_IDS[:200]), response[0]["embedding"], atol=5e-3)
