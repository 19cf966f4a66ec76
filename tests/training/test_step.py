"""The gradient of one training step."""

import copy

import pytest
import torch
from torch.testing import assert_close
from training.support import PAIRS, build_dataset, build_first_batch, compute_loss_and_gradients

from embedfit import Encoder
from embedfit.encoding.torch import matmul
from embedfit.text.spans import Span
from embedfit.text.tokens import pack_token_ids


def test_gradient_matches_sentence_transformers(bert, onednn):
    from sentence_transformers import SentenceTransformer

    encoder = Encoder(bert, long="truncate")
    loss, gradients = compute_loss_and_gradients(encoder, build_first_batch(encoder, build_dataset(PAIRS)))

    reference = SentenceTransformer(bert, device="cpu").eval()
    queries, documents = (
        reference(reference.preprocess(list(texts)))["sentence_embedding"] for texts in zip(*PAIRS, strict=True)
    )
    scores = torch.cosine_similarity(queries[:, None], documents[None], dim=2)
    expected_loss = torch.nn.functional.cross_entropy(scores * 20, torch.arange(8))
    expected_loss.backward()
    parameters = reference[0].auto_model.named_parameters()
    expected_gradients = {name: parameter.grad for name, parameter in parameters if parameter.grad is not None}
    assert loss == pytest.approx(expected_loss.item(), abs=1e-5)
    assert_close(gradients, expected_gradients, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("settings", "thread_count"),
    [({"memory_tokens": 40}, 1), ({"memory_tokens": 330}, 1), ({"activation_checkpointing": True}, 1), ({}, 2)],
    ids=["recomputed", "partly-recomputed", "activation-checkpointing", "worker-threads"],
)
def test_micro_batches_give_gradient_of_single_batch(bert, settings, thread_count):
    reference_encoder = Encoder(bert)
    batch = build_first_batch(reference_encoder, build_dataset(PAIRS))
    expected = compute_loss_and_gradients(reference_encoder, batch)
    encoder = Encoder(bert)
    encoder.backend.batch_tokens = 64
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        assert_close(compute_loss_and_gradients(encoder, batch, **settings), expected, atol=1e-4, rtol=1e-4)
    finally:
        torch.set_num_threads(original_thread_count)


def test_both_forward_passes_use_same_dropout_masks(bert):
    encoder = Encoder(bert, query_prompt="query: ")
    batch = build_first_batch(encoder, build_dataset(PAIRS[:4]))
    loss_without_dropout, _ = compute_loss_and_gradients(copy.deepcopy(encoder), batch)
    outputs = []
    encoder.backend.model.register_forward_hook(lambda _module, _inputs, output: outputs.append(output.detach()))
    loss, _ = compute_loss_and_gradients(encoder, batch, memory_tokens=40, dropout=0.3)
    assert loss != pytest.approx(loss_without_dropout, abs=1e-3)
    assert len(outputs) >= 4
    assert_close(outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :], atol=1e-6, rtol=0)


def test_bfloat16_gradient_is_close_to_float32(bert):
    backend = Encoder(bert, deterministic=True).backend
    model = backend.model
    spans = [Span(pack_token_ids(range(5, 5 + length)), 0, length) for length in (7, 20)]

    def compute_gradient():
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        loss = model(backend.build_batches(spans)[0]).sin().sum()
        return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, parameters)])

    expected = compute_gradient()
    with model.patch_linear_layers(matmul.build_bfloat16_forward):
        assert 0 < (compute_gradient() - expected).norm() < 0.03 * expected.norm()
    assert torch.equal(compute_gradient(), expected)
