"""A model's settings are applied as sentence-transformers applies them, or the model is rejected."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from tiny import edit_json

import embedfit
from embedfit import Encoder, InputError
from embedfit.encoding.torch.cross_encoder import CrossEncoder, check_reranker
from embedfit.models.files import ModelReference, open_model
from embedfit.utils.serialization import write_json

TEXTS = tiny.TEXTS[2:6]
MODULE_CONFIG = "sentence_bert_config.json"
MODEL_CONFIG = "config_sentence_transformers.json"
REMOTE_CODE = {"auto_map": {"AutoModel": "modeling_custom.BertModel"}}


@pytest.fixture
def model_directory(bert, tmp_path):
    return Path(shutil.copytree(bert, tmp_path / "model"))


def add_weight(directory, name):
    path = directory / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(path).items()} | {name: torch.ones(4, 32)}, path)


def save_random_model(directory, auto_class, model_type, **settings):
    tokenizer = tiny.make_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 64, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **settings)
    auto_class.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


@pytest.mark.parametrize(
    ("file_name", "changes", "expected"),
    [
        ("config.json", REMOTE_CODE, "modeling_custom.BertModel"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": [None, "custom.Fast"]}}, "custom.Fast"),
        (MODULE_CONFIG, {"config_args": {"hidden_act": "relu"}}, "hidden_act"),
        (MODULE_CONFIG, {"config_kwargs": {"is_causal": False}}, "is_causal"),
        (MODULE_CONFIG, {"model_args": {"variant": "ema"}}, "variant"),
        (MODULE_CONFIG, {"tokenizer_args": {"add_eos_token": True}}, "add_eos_token"),
        (MODULE_CONFIG, {"tokenizer_name_or_path": "owner/tokenizer"}, "tokenizer_name_or_path"),
        (MODULE_CONFIG, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        (MODULE_CONFIG, {"query_length": 8}, "query_length"),
        (MODULE_CONFIG, {"modality_config": {"message": {}}}, "chat template"),
        (MODEL_CONFIG, {"similarity_fn_name": "dot"}, "by dot similarity"),
        (MODEL_CONFIG, {"model_type": "CrossEncoder"}, "cross-encoder"),
        (MODEL_CONFIG, {"model_type": "MultiVectorEncoder"}, "MultiVectorEncoder"),
        (MODEL_CONFIG, {"prompts": {"code_query": "bala ", "legal_query": "bamo "}}, "code_query, legal_query"),
    ],
)
def test_unsupported_setting_is_rejected_unless_plain_usage(bert, model_directory, file_name, changes, expected):
    edit_json(model_directory / file_name, **changes)
    with pytest.raises(InputError, match=expected) as error:
        Encoder(model_directory)
    assert "plain_usage" in error.value.options
    assert_array_equal(Encoder(model_directory, plain_usage=True).encode(TEXTS), Encoder(bert).encode(TEXTS))


def test_dot_product_is_accepted_for_normalized_embeddings(fitted, tmp_path):
    model = shutil.copytree(fitted / "model", tmp_path / "model")
    edit_json(model / MODEL_CONFIG, similarity_fn_name="dot")
    assert Encoder(model).dimension == 32


def test_sequence_classification_model_is_rejected(bert, tmp_path):
    transformers.AutoModelForSequenceClassification.from_pretrained(bert, num_labels=1).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="cross-encoder"):
        Encoder(tmp_path)


def test_neutral_and_redundant_arguments_are_accepted(model_directory):
    edit_json(
        model_directory / MODULE_CONFIG,
        model_args={"add_pooling_layer": False, "trust_remote_code": True},
        config_args={"hidden_act": "gelu"},
        tokenizer_args={"padding_side": "right"},
    )
    assert_allclose(Encoder(model_directory).encode(TEXTS), tiny.stock_vectors(model_directory, TEXTS), atol=1e-5)


def test_ported_architecture_accepts_only_its_original_remote_class(tmp_path):
    save_random_model(tmp_path, transformers.AutoModel, "nomic_bert")
    edit_json(tmp_path / "config.json", auto_map={"AutoModel": "owner/code--modeling_hf_nomic_bert.NomicBertModel"})
    assert Encoder(tmp_path).dimension == 32
    edit_json(tmp_path / "config.json", auto_map={"AutoModel": "modeling_custom.ProjectedNomicBertModel"})
    with pytest.raises(InputError, match="auto_map"):
        Encoder(tmp_path)


@pytest.mark.parametrize("name", ["linear.weight", "encoder.layer.0.attention.self.gate.weight"])
def test_unused_weight_is_rejected_unless_plain_usage(model_directory, name):
    add_weight(model_directory, name)
    with pytest.raises(InputError, match=name):
        Encoder(model_directory)
    assert Encoder(model_directory, plain_usage=True).dimension == 32


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "electra", "albert", "modernbert"])
def test_masked_language_model_head_is_ignored(tmp_path, model_type):
    save_random_model(tmp_path, transformers.AutoModelForMaskedLM, model_type)
    assert Encoder(tmp_path).dimension == 32


def test_models_and_adapters_saved_from_a_rejected_base_load(model_directory, task, tmp_path):
    edit_json(model_directory / "config.json", **REMOTE_CODE)
    add_weight(model_directory, "linear.weight")
    embedfit.fit(task, tmp_path / "run", model=model_directory, method="affine", trial=True, plain_usage=True)
    expected = tiny.stock_vectors(tmp_path / "run/model", TEXTS)
    assert_allclose(Encoder(tmp_path / "run/model").encode(TEXTS), expected, atol=1e-5)
    assert_allclose(Encoder(tmp_path / "run/adapter").encode(TEXTS), expected, atol=1e-5)


@pytest.fixture
def reranker(tmp_path):
    save_random_model(tmp_path, transformers.AutoModelForSequenceClassification, "bert", num_labels=1)
    return tmp_path


@pytest.mark.parametrize(
    ("file_name", "changes", "expected"),
    [
        (MODEL_CONFIG, {"prompts": {"query": "bala "}, "default_prompt_name": "query"}, "prompt 'query'"),
        (MODULE_CONFIG, {"modality_config": {"message": {}}}, "chat template"),
        ("tokenizer_config.json", {"chat_template": "{{ messages[0].content }}"}, "chat template"),
        ("config.json", REMOTE_CODE, "auto_map"),
    ],
)
def test_reranker_with_unsupported_setting_is_rejected_unless_stored(reranker, file_name, changes, expected):
    pairs = [(TEXTS[0], TEXTS[1])]
    expected_scores = CrossEncoder(open_model(reranker), "cpu").score(pairs)
    if not (reranker / file_name).exists():
        write_json(reranker / file_name, {})
    edit_json(reranker / file_name, **changes)
    with pytest.raises(InputError, match=expected):
        check_reranker(open_model(reranker))
    stored = ModelReference.from_model_files(open_model(reranker))
    assert_array_equal(CrossEncoder(stored.open(), "cpu").score(pairs), expected_scores)


def test_reranker_with_unused_weight_is_rejected(reranker):
    check_reranker(open_model(reranker))
    add_weight(reranker, "linear.weight")
    with pytest.raises(InputError, match=r"linear\.weight"):
        check_reranker(open_model(reranker))


@pytest.mark.parametrize(
    ("prompts", "query_name", "document_name"),
    [
        ({"query": "", "document": "", "sts_query": "bari ", "web_search_query": "bala "}, "web_search_query", None),
        ({"s2s_query": "bari ", "s2p_query": "bala "}, "s2p_query", None),
        ({"retrieval.query": "bala ", "retrieval.passage": "bamo "}, "retrieval.query", "retrieval.passage"),
        ({"search_query": "bari ", "query": "bala ", "search_document": "bamo "}, "query", "search_document"),
        ({"classification": "bala "}, None, None),
    ],
)
def test_retrieval_prompts_are_selected_by_name(model_directory, prompts, query_name, document_name):
    edit_json(model_directory / MODEL_CONFIG, prompts=prompts)
    reference = SentenceTransformer(str(model_directory), device="cpu")
    encoder = Encoder(model_directory, long="truncate")
    for role, name in (("query", query_name), ("document", document_name)):
        expected = reference.encode(TEXTS, prompt_name=name, normalize_embeddings=True)
        assert_allclose(encoder.encode(TEXTS, role), expected, atol=1e-5)


def test_query_prompt_option_resolves_ambiguous_prompts(model_directory):
    edit_json(model_directory / MODEL_CONFIG, prompts={"code_query": "bala "})
    assert Encoder(model_directory, query_prompt="bala ").prompts == {"query": "bala ", "document": ""}


def test_legacy_module_config_name_sets_max_seq_length(model_directory):
    (model_directory / MODULE_CONFIG).unlink()
    (model_directory / "sentence_roberta_config.json").write_text('{"max_seq_length": 8}')
    actual = Encoder(model_directory, long="truncate").encode(TEXTS)
    assert_allclose(actual, tiny.stock_vectors(model_directory, TEXTS), atol=1e-5)
