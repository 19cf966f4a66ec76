"""`fit` with LoRA and with the affine adapter, and the loading and merging of adapters."""

import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose
from tiny import TEXTS, stock_vectors, weights_of

import embedfit
from embedfit import EmbedfitError, Encoder
from embedfit.config.arguments import EncoderArguments
from embedfit.encoding.torch.adapters import AffineAdapter
from embedfit.encoding.torch.backend import TorchBackend, build_saved_settings, save_model
from embedfit.models.files import open_model
from embedfit.training.trainer import Trainer


@pytest.mark.parametrize("method", ["lora", "affine"])
def test_adapter_leaves_base_frozen_and_is_merged_into_saved_model(bert, task, tmp_path, method, monkeypatch):
    original_train = Trainer.train
    frozen_checks = []

    def train(trainer):
        parameters = dict(trainer.training_step.backend.model.named_parameters())
        initial_weights = {name: weight.clone() for name, weight in parameters.items() if not weight.requires_grad}
        groups = trainer.training_step.strategy.optimizer.param_groups
        optimized_ids = {id(weight) for group in groups for weight in group["params"]}
        result = original_train(trainer)
        for name, initial_weight in initial_weights.items():
            frozen_checks.append(parameters[name].equal(initial_weight) and id(parameters[name]) not in optimized_ids)
        return result

    monkeypatch.setattr(Trainer, "train", train)
    run = tmp_path / "first"
    assert embedfit.fit(task, run, model=bert, method=method, lr=1e-2, epochs=2).choice.step
    assert frozen_checks == [True] * len(weights_of(run))
    texts = TEXTS[:6]
    embeddings = Encoder(run / "adapter").encode(texts)
    assert_allclose(stock_vectors(run / "model", texts), embeddings, atol=1e-5)
    assert_allclose(Encoder(f"{bert}+{run / 'adapter'}").encode(texts), embeddings, atol=1e-6)
    assert abs(Encoder(bert).encode(texts) - embeddings).max() > 0.01

    stacked_run = tmp_path / "stacked"
    results = embedfit.fit(task, stacked_run, model=run / "adapter", method="lora", lr=1e-2, epochs=4, select="NLL")
    assert results.choice.step
    expected = stock_vectors(stacked_run / "model", texts)
    assert_allclose(Encoder(stacked_run / "adapter").encode(texts), expected, atol=1e-5)


def test_adapter_saved_by_peft_loads(models, tmp_path):
    import peft

    base_model = models("llama")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base_model), config)
    model.save_pretrained(tmp_path)
    inputs = transformers.AutoTokenizer.from_pretrained(base_model)(TEXTS[5], return_tensors="pt")
    expected = torch.nn.functional.normalize(model(**inputs, output_hidden_states=True).hidden_states[-1].mean(1))
    assert_allclose(Encoder(tmp_path).encode(TEXTS[5:6]), expected.detach(), atol=1e-5)
    with pytest.raises(EmbedfitError, match="does not fit"):
        Encoder(f"{models('bert')}+{tmp_path}")


def test_affine_adapter_on_minilm_merges_without_changing_embeddings(tmp_path):
    backend = TorchBackend(open_model(tiny.MINILM), EncoderArguments(), training=True)
    encoder = Encoder.from_backend(backend, EncoderArguments())
    texts = ["A stinger is an extension cable.", "Where is my card?"]
    base_embeddings = encoder.encode(texts)
    adapter = AffineAdapter(backend.model)
    trainable_weights = [weight for weight in backend.model.parameters() if weight.requires_grad]
    assert sum(weight.numel() for weight in trainable_weights) == 147_840
    for weight in trainable_weights:
        weight.data += 0.02 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    unmerged_embeddings = encoder.encode(texts)
    adapter.merge_adapter()
    save_model(backend, tmp_path, encoder.prompts, build_saved_settings(backend, encoder.strategy))
    assert_allclose(stock_vectors(tmp_path, texts), unmerged_embeddings, atol=1e-5)
    assert abs(unmerged_embeddings - base_embeddings).max() > 0.01
