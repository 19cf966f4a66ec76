"""The `export` command, and the runtimes that load its output."""

import json
import logging
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file
from tiny import TEXTS

import embedfit
from embedfit import Encoder, InputError


@pytest.fixture(scope="module")
def exported(fitted, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    assert embedfit.export(fitted / "model", directory).fused_attention
    return directory


@pytest.mark.parametrize("long", ["truncate", "mean", "chunks", "late", "whole"])
def test_empty_short_and_long_texts_match_the_original_model(fitted, exported, long):
    texts = TEXTS + [tiny.text(20, seed) for seed in range(120)]

    def embed_texts(model):
        encoder = Encoder(model, long=long, chunk_tokens=9)
        [embeddings] = encoder.embed(texts, "query", [encoder.strategy])
        return embeddings.vectors

    assert_allclose(embed_texts(exported), embed_texts(fitted / "model"), atol=1e-5)


def test_graph_maps_padded_tokens_to_embeddings(fitted, exported):
    import onnx
    import onnxruntime
    import transformers

    operators = [node.op_type for node in onnx.load(exported / "onnx/model.onnx").graph.node]
    assert operators.count("MultiHeadAttention") == 2
    assert b"site-packages" not in (exported / "onnx/model.onnx").read_bytes()
    inputs = transformers.AutoTokenizer.from_pretrained(fitted / "model")(TEXTS[:6], padding=True, return_tensors="np")
    [vectors] = onnxruntime.InferenceSession(exported / "onnx/model.onnx").run(["sentence_embedding"], dict(inputs))
    assert_allclose(vectors, Encoder(fitted / "model", document_prompt="").encode(TEXTS[:6]), atol=1e-5)


def test_token_embeddings_is_the_first_output(exported):
    import onnx

    outputs = onnx.load(exported / "onnx/model.onnx").graph.output
    assert [output.name for output in outputs] == ["token_embeddings", "sentence_embedding"]


def test_evaluate_excludes_the_training_queries_of_an_export(fitted, exported, task, caplog):
    expected = embedfit.evaluate(task, model=fitted / "model")
    results = embedfit.evaluate(task, model=exported)
    assert (results.queries, results.left_out) == (expected.queries, expected.left_out)
    assert results.left_out > 100
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_commands_run_an_export_without_torch(exported, task, tmp_path):
    code = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; import embedfit.__main__"
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    for arguments in (
        ["evaluate", task, "--out", "run"],
        ["index", "texts.txt", "--out", "index"],
        ["search", "index", "bala"],
    ):
        process = subprocess.run(
            [sys.executable, "-c", code, *arguments, "--model", exported], cwd=tmp_path, capture_output=True
        )
        assert process.returncode == 0, process.stderr.decode()


@pytest.mark.parametrize(
    ("model_type", "model_options"),
    [
        ("mpnet", {"pooling": ("cls", "max"), "dense": True}),
        ("modernbert", {"pooling": "weightedmean", "prompts": {"query": "query: "}, "include_prompt": False}),
        ("llama", {"pooling": "lasttoken"}),
    ],
)
def test_other_architectures_export(models, tmp_path, model_type, model_options):
    assert not embedfit.export(models(model_type, **model_options), tmp_path).fused_attention
    original = Encoder(models(model_type, **model_options))
    assert_allclose(Encoder(tmp_path).encode(TEXTS, "query"), original.encode(TEXTS, "query"), atol=1e-5)
    if "NODE_PATH" in os.environ and model_options.get("include_prompt", True):
        expected = tiny.stock_vectors(models(model_type, **model_options), TEXTS[2:6])
        assert_allclose(run_transformers_js(tmp_path, TEXTS[2:6]), expected, atol=1e-5)


def test_int8_export_reports_the_change_in_score(fitted, task, tmp_path):
    summary = embedfit.export(fitted / "model", tmp_path, int8=True, validation=task)
    assert summary.largest_difference > 1e-4
    assert abs(summary.validation.comparisons[0].difference) < 0.05


def test_int8_export_keeps_layers_with_outlier_activations_in_float32(cli, bert, tmp_path):
    weights_path = shutil.copytree(bert, tmp_path / "outliers") / "model.safetensors"
    tensors = {name: tensor.copy() for name, tensor in load_file(weights_path).items()}
    for layer in range(2):
        tensors[f"encoder.layer.{layer}.intermediate.dense.bias"][0] = 1e4
        tensors[f"encoder.layer.{layer}.output.dense.weight"] *= 4 * (np.arange(64) > 0)
    save_file(tensors, weights_path)
    status, _, stderr = cli("export", weights_path.parent, "--int8", "--out", tmp_path / "out")
    assert status == 0
    assert "down-projections in float32" in stderr
    assert [path.name for path in (tmp_path / "out").rglob("*.onnx*")] == ["model.onnx"]
    actual = Encoder(tmp_path / "out").encode(TEXTS)
    expected = Encoder(weights_path.parent).encode(TEXTS)
    assert (actual * expected).sum(1).min() > 0.95
    assert abs(actual - expected).max() > 1e-4


def test_inaccurate_export_is_discarded(bert, tmp_path, monkeypatch):
    from embedfit.encoding.onnx.backend import OnnxBackend

    pool = OnnxBackend.pool
    monkeypatch.setattr(OnnxBackend, "pool", lambda *args: pool(*args) + np.float32(0.001))
    with pytest.raises(InputError, match="exceeds the tolerance"):
        embedfit.export(bert, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_int8_export_with_external_data_keeps_no_float32_data(bert, tmp_path, monkeypatch):
    monkeypatch.setattr("embedfit.encoding.onnx.export._MAX_SINGLE_FILE_BYTES", 1000)
    float32_summary = embedfit.export(bert, tmp_path / "float32")
    int8_summary = embedfit.export(bert, tmp_path / "int8", int8=True)
    assert sorted(path.name for path in (tmp_path / "int8").rglob("*.onnx*")) == ["model.onnx", "model.onnx_data"]
    assert int8_summary.least_cosine > 0.95
    assert float32_summary.largest_difference < 1e-5
    sizes = [(tmp_path / name / "onnx/model.onnx_data").stat().st_size for name in ("float32", "int8")]
    assert sizes[1] < 0.8 * sizes[0]


NODE_PROGRAM = """
const { env, pipeline } = require("@huggingface/transformers");
const [directory, name, texts] = process.argv.slice(1);
Object.assign(env, { allowRemoteModels: false, localModelPath: directory });
pipeline("feature-extraction", name)
  .then((extract) => extract(JSON.parse(texts), { pooling: "mean", normalize: true }))
  .then((vectors) => console.log(JSON.stringify(vectors.tolist())));
"""


def run_transformers_js(directory, texts):
    command = ["node", "-e", NODE_PROGRAM, directory.parent, directory.name, json.dumps(texts)]
    process = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.skipif("NODE_PATH" not in os.environ, reason="needs transformers.js; `make tools` installs it")
def test_transformers_js_loads_the_export(fitted, exported):
    import onnxruntime

    *embeddings, truncated = run_transformers_js(exported, [*TEXTS[2:6], TEXTS[8]])
    assert_allclose(embeddings, tiny.stock_vectors(fitted / "model", TEXTS[2:6]), atol=1e-5)
    # transformers.js truncates at max_seq_length after it has added the special tokens.
    inputs = {name: ids[:, :32] for name, ids in tiny.make_tokenizer()([TEXTS[8]], return_tensors="np").items()}
    [expected] = onnxruntime.InferenceSession(exported / "onnx/model.onnx").run(["sentence_embedding"], inputs)
    assert_allclose([truncated], expected, atol=1e-5)
