"""A fine-tuned model keeps its prompts and settings, and other libraries load it correctly."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import tiny
from numpy.testing import assert_allclose
from tiny import TEXTS, edit_json, stock_vectors

import embedfit
from embedfit import Encoder

MODEL_CONFIG = "config_sentence_transformers.json"
SHORT_TEXTS = TEXTS[2:6]


def test_builtin_prompts_are_logged_and_apply_to_base_and_fine_tuned_models(bert, task, tmp_path, capsys):
    model = shutil.copytree(bert, tmp_path / "e5-small-v2")
    embedfit.fit(task, tmp_path / "run", model=model, trial=True, role_prompts=True)
    assert "'query: ' for queries, 'passage: ' for documents" in capsys.readouterr().err
    recorded = json.loads((tmp_path / "run" / "receipt.json").read_text())["models"]
    assert recorded["base"]["prompts"] == recorded["fitted"]["prompts"] == {"query": "query: ", "document": "passage: "}
    assert Encoder(model, query_prompt="").prompts == {"query": "", "document": "passage: "}
    edit_json(model / MODEL_CONFIG, prompts={"query": "bala "})
    assert Encoder(model).prompts == {"query": "bala ", "document": ""}


def test_truncate_dim_is_applied_trained_saved_and_exported(bert, task, tmp_path):
    base = shutil.copytree(bert, tmp_path / "model")
    edit_json(base / MODEL_CONFIG, truncate_dim=12)
    assert_allclose(Encoder(base).encode(SHORT_TEXTS), stock_vectors(base, SHORT_TEXTS), atol=1e-5)
    embedfit.fit(task, tmp_path / "run", model=base, lr=5e-3, epochs=2)
    embedfit.export(tmp_path / "run" / "model", tmp_path / "onnx")
    expected = stock_vectors(tmp_path / "run" / "model", SHORT_TEXTS)
    assert expected.shape == (4, 12)
    for model in ("run/model", "onnx"):
        assert_allclose(Encoder(tmp_path / model).encode(SHORT_TEXTS), expected, atol=1e-5)
    assert Encoder(tmp_path / "onnx", long="whole").encode(TEXTS).shape[1] == 12


def test_role_prompts_are_added_only_if_queries_are_also_documents(fitted, bert, task, tmp_path, capsys):
    assert Encoder(fitted / "model").prompts == {"query": "", "document": ""}
    rows = tiny.task_rows()
    corpus = list(dict.fromkeys(text for row in rows for text in row.values()))
    embedfit.fit(task, tmp_path, model=bert, corpus=corpus, check=True)
    assert "query prompt 'query: ', document prompt 'passage: '" in capsys.readouterr().err


def test_verdict_reports_the_score_without_role_prompts(prompted):
    results = json.loads((prompted / "results.json").read_text())
    without_prompts = results["unprompted"]["measures"]
    with_prompts = results["systems"][2]["measures"]
    assert without_prompts["NLL"] != with_prompts["NLL"]
    expected = f"nDCG@10 {without_prompts['nDCG@10']:.3f}"
    assert any("prompt" in line and expected in line for line in results["verdict"])
    recorded = json.loads((prompted / "receipt.json").read_text())["models"]["fitted-without-prompts"]
    assert recorded["prompts"] == {"query": "", "document": ""}
    assert embedfit.verify(prompted, rerun=True).ok


@pytest.mark.parametrize("run", ["prompted", "fitted"])
def test_langchain_and_llama_index_give_the_same_embeddings(request, run):
    """A model with prompts uses the code in its model card. A model without prompts uses the libraries' defaults."""
    from langchain_huggingface import HuggingFaceEmbeddings
    from llama_index.embeddings.huggingface import HuggingFaceEmbedding

    model = request.getfixturevalue(run) / "model"
    code = "\n".join(re.findall(r"```python\n(.*?)```", (model / "README.md").read_text(), re.DOTALL))
    namespace = {
        "langchain": HuggingFaceEmbeddings(model_name=str(model)),
        "llama_index": HuggingFaceEmbedding(str(model)),
    }
    exec(code.replace("path/to/this/model", str(model)), namespace)
    encoder = Encoder(model)
    queries = encoder.encode(SHORT_TEXTS, "query")
    documents = encoder.encode(SHORT_TEXTS, "document")
    assert_allclose([namespace["langchain"].embed_query(text) for text in SHORT_TEXTS], queries, atol=1e-5)
    assert_allclose(namespace["langchain"].embed_documents(SHORT_TEXTS), documents, atol=1e-5)
    assert_allclose([namespace["llama_index"].get_query_embedding(text) for text in SHORT_TEXTS], queries, atol=1e-5)
    assert_allclose(namespace["llama_index"].get_text_embedding_batch(SHORT_TEXTS), documents, atol=1e-5)


def test_chat_template_of_a_plain_decoder_is_not_applied_to_the_saved_model(models, task, tmp_path):
    model = shutil.copytree(models("llama"), tmp_path / "instruct")
    edit_json(model / "tokenizer_config.json", chat_template="bala {{ messages[0].content }}")
    embedfit.fit(task, tmp_path / "run", model=model, trial=True)
    saved = tmp_path / "run" / "model"
    assert_allclose(stock_vectors(saved, SHORT_TEXTS), Encoder(saved).encode(SHORT_TEXTS), atol=1e-5)


def fit_with_custom_rope(models, task, directory, model_type):
    model = shutil.copytree(models(model_type, pooling="lasttoken"), directory / model_type)
    rope = json.loads((model / "config.json").read_text())["rope_parameters"]
    for index, parameters in enumerate([rope] if "rope_theta" in rope else rope.values()):
        parameters["rope_theta"] = 50.0 + index
    edit_json(model / "config.json", rope_parameters=rope)
    edit_json(model / "tokenizer_config.json", extra_special_tokens=["[MASK]"])
    embedfit.fit(task, directory / f"{model_type}-run", model=model, trial=True)
    return directory / f"{model_type}-run" / "model"


@pytest.mark.parametrize(
    ("model_type", "legacy_keys"),
    [
        ("modernbert", {"global_rope_theta": 50, "local_rope_theta": 51, "global_attn_every_n_layers": 2}),
        ("gemma3_text", {"rope_theta": 50, "rope_local_base_freq": 51}),
        ("qwen3", {"rope_theta": 50}),
    ],
)
def test_saved_model_has_legacy_config_keys(models, task, tmp_path, model_type, legacy_keys):
    saved = fit_with_custom_rope(models, task, tmp_path, model_type)
    assert json.loads((saved / "config.json").read_text()).items() >= legacy_keys.items()
    assert json.loads((saved / "tokenizer_config.json").read_text())["tokenizer_class"] != "TokenizersBackend"
    assert_allclose(Encoder(saved).encode(SHORT_TEXTS), stock_vectors(saved, SHORT_TEXTS), atol=1e-5)


@pytest.mark.slow
def test_saved_models_load_correctly_in_transformers_4(models, task, tmp_path):
    requirements = [
        "transformers==4.57.*",
        "huggingface-hub<1",
        "tokenizers==0.22.1",
        "sentence-transformers==5.1.*",
        "datasets==4.1.*",
    ]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", tmp_path / "packages", *requirements],
        check=True,
    )
    saved = [
        fit_with_custom_rope(models, task, tmp_path, model_type)
        for model_type in ("modernbert", "qwen2", "qwen3", "gemma3_text")
    ]
    program = f"""
        import json, sys
        sys.modules.update(dict.fromkeys(["kernels", "peft", "deepspeed"]))
        from sentence_transformers import SentenceTransformer
        print(json.dumps([SentenceTransformer(name).encode({SHORT_TEXTS}).tolist() for name in sys.argv[1:]]))
    """
    process = tiny.run_python(program, *saved, PYTHONPATH=os.fspath(tmp_path / "packages"))
    assert process.returncode == 0, process.stderr
    assert_allclose(
        json.loads(process.stdout), [Encoder(model, long="truncate").encode(SHORT_TEXTS) for model in saved], atol=1e-5
    )
