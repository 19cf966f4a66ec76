"""Masked next-token prediction."""

from random import Random

import pytest
import tiny
import torch
import transformers

from embedfit.config.arguments import ConversionArguments, ConversionStageConfig, EncoderArguments
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.encoding.torch.bidirectional import is_bidirectional, set_causal
from embedfit.models.files import open_model
from embedfit.text.tokens import unpack_token_ids
from embedfit.training.text_objectives import MaskedNextToken, build_prediction_spans
from embedfit.utils.console import discard_progress


def test_masked_token_is_predicted_from_previous_position():
    [span] = build_prediction_spans(b"0123" * 4, [2])
    assert (span.start, span.end) == (1, 2)


def test_masked_next_token_loss_matches_transformers(models):
    backend = TorchBackend(open_model(models("llama")), EncoderArguments(), language_head=True)
    assert not is_bidirectional(backend)
    set_causal(backend, False)
    text = tiny.text(16, 8)
    stage_config = ConversionStageConfig(steps=1, batch_size=1, tokens=64, lr=1e-3)
    objective = MaskedNextToken([text], backend, ConversionArguments(mask_all=True), stage_config, seed=0)
    batch = objective.build_batch([text], Random(1))
    masked_ids = torch.tensor(unpack_token_ids(batch.spans[0].sequence)[None]).long()
    assert (masked_ids == backend.hf_tokenizer.convert_tokens_to_ids("_")).sum() == len(batch.spans) > 1

    reference = transformers.AutoModelForCausalLM.from_pretrained(models("llama"))
    reference.config.is_causal = False
    original_ids = torch.tensor([backend.hf_tokenizer(text)["input_ids"]])
    expected = reference(masked_ids, labels=original_ids.masked_fill(masked_ids == original_ids, -100)).loss
    loss = batch.compute_loss(torch.tensor(backend.pool(batch.spans, discard_progress)))
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
